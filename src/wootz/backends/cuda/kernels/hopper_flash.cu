// Attention of many queries on compute capability 9.0, in the manner of FlashAttention-3. It takes neither a mask nor a
// softcap, and only a positive scale. A job is 64 × CONSUMERS pairs of a query and a head that share a KV head.
//
// A block stays for many jobs. One warpgroup copies queries, keys and values into rings of buffers, and runs ahead into
// the next job. Each of the others has 64 pairs, and computes a step's weights while the tensor cores add the values
// of the step before.
#include <hopper_ptx.cuh>

#include "tensor_attention.cuh"

constexpr int WARPGROUP = 4 * WARP;

// Panels of 64 channels. Each row's pieces are permuted by its number, which is the tensor cores' 128-byte swizzle.
template <int ROWS, int CHANNELS>
struct alignas(1024) Swizzled {
    Piece at[CHANNELS / 64][ROWS][8];

    // In pieces: the address, the step from panel to panel, and that from eight rows to the next. Then the swizzle.
    u64 descriptor(int row, int channel) const {
        const u32 start = shared_address(this) / 16 + (channel / 64 * ROWS + row) * 8 + channel % 64 / 8;
        return u64(64 | 1 << 30) << 32 | start + (ROWS * 8 << 16);
    }
};

template <int ROWS, int CHANNELS>
Piece& piece_of(Swizzled<ROWS, CHANNELS>& tile, int row, int piece) {
    return tile.at[piece / 8][row][piece % 8 ^ row % 8];
}

// The barriers of a ring of buffers. Its turns are counted from the block's start.
template <int STAGES>
struct Ring {
    Barrier filled[STAGES], emptied[STAGES];

    void set_up(int consumers) {
        for (int n = 0; n < STAGES; n++) filled[n].expect(WARPGROUP), emptied[n].expect(4 * consumers);
    }

    void wait_for_room(u32 turn) { emptied[turn % STAGES].wait(~(turn / STAGES) & 1); }
    void fill(u32 turn) { filled[turn % STAGES].arrive_with_copies(); }
    void wait_for_data(u32 turn) { filled[turn % STAGES].wait(turn / STAGES & 1); }

    // The warp's lanes have to have met since they last read the buffer.
    void release(u32 turn) {
        if (!lane()) emptied[turn % STAGES].arrive();
    }
};

// A warp computes one pair's result without tensor cores. A lane scores a key, and then sums 1/32 of the channels.
template <class T, int VALUE_DIM>
void attend_with_care(const Attention& a, const Job& job, Pair pair, float scale) {
    constexpr int V = VALUE_DIM / WARP;
    const Sequence& s = job.sequence;
    const Span keys = a.visible(s, pair.token);
    const Row query = a.query(a.q, s, pair);
    Denominator own = {-INFINITE, no_total(s)};
    Floats<V> sums{};
    UNROLL_BY(1) for (int base = keys.first; base < keys.last; base += WARP) {
        const int count = least(WARP, keys.last - base);
        const Slot slot = a.slot_of(s, base + least(lane(), count - 1));  // past the end, the last key again
        float score = a.holds(slot) ? 0 : NOT_A_NUMBER;
        UNROLL_BY(2) for (int c = 0; c < a.k.dim; c += 8) {
            const Floats<8> left = query.load<T, 8>(c, a.k.dim);
            const Floats<8> right = a.k.fetch<T>(slot, job.kv_head, c, a.holds(slot)).widen();
            UNROLL for (int e = 0; e < 8; e++) score += left[e] * right[e];
        }
        score *= scale;
        const float row_max = fmaxf(own.row_max, reduce_lanes(score, WARP, Max()));
        const float rescale = weight_of(own.row_max, row_max), weight = weight_of(score, row_max);
        own = {row_max, own.total * rescale};
        UNROLL for (int e = 0; e < V; e++) sums[e] *= rescale;
        UNROLL_BY(4) for (int j = 0; j < count; j++) {
            const Slot its = from_lane(slot, j);
            const float share = from_lane(weight, j);
            const Row row = a.v.rows.at(its.page, its.offset, job.kv_head);
            const Floats<V> value = row.load<T, V>(V * lane(), a.holds(its) ? a.v.dim : 0);
            own.total += share;
            UNROLL for (int e = 0; e < V; e++) sums[e] += share * value[e];
        }
    }
    const Result result = a.finish(s, pair, UNSPLIT, own, !lane());
    UNROLL for (int e = 0; e < V; e++) sums[e] *= result.factor;
    result.row.store<T, V>(V * lane(), a.v.dim, sums);
}

template <class T, int DIM, int VALUE_DIM, int KEYS, int CONSUMERS, int STAGES, int VALUE_STAGES, int JOBS>
struct Block {
    static constexpr int PAIRS = 64 * CONSUMERS;
    static constexpr bool IS_BF16 = is<T, bf16>;

    // The producer does a job's divisions, so that the consumers need not.
    struct Plan {
        Job job;
        Horizon horizon;
        int tokens[PAIRS], heads[PAIRS];

        Pair pair(int line) const { return {tokens[line], heads[line]}; }
        Span keys(const Attention& a, int line) const { return a.visible(job.sequence, tokens[line]); }
    };

    Swizzled<PAIRS, DIM> queries[JOBS];
    Swizzled<KEYS, DIM> keys[STAGES];
    Swizzled<KEYS, VALUE_DIM> values[VALUE_STAGES];
    Plan plans[JOBS];
    Ring<JOBS> job_ring;
    Ring<STAGES> key_ring;
    Ring<VALUE_STAGES> value_ring;
    Barrier batons[CONSUMERS];  // consumers start their products in turn, so that one weighs while another multiplies

    // Jobs get ever shorter, so the blocks take them back and forth.
    static i64 job_number(u32 turn) {
        return i64(turn) * gridDim.x + (turn % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    }

    void produce(const Attention& a) {
        constexpr int ROWS = KEYS / 4;
        const int top = threadIdx.x / WARP * ROWS;
        u32 step = 0;
        for (u32 turn = 0; job_number(turn) < a.jobs * a.kv_heads; turn++) {
            const Job job = a.job_of(job_number(turn), PAIRS);
            const Horizon horizon = job.sequence.queries ? Horizon(a, job, PAIRS) : Horizon{};
            begin_job(a, job, horizon, turn);
            // Values are needed a step later than their keys.
            const char* value = nullptr;
            const int steps = horizon.any.tiles(KEYS), first = horizon.any.first_tile() + top + lane() % ROWS;
            UNROLL_BY(1) for (int n = 0; n <= steps; n++) {
                const Key key(a, job.sequence, horizon.any, first + n * KEYS);
                if (n < steps) {
                    const char* address = key.in(a, a.k.rows, job.kv_head);
                    key_ring.wait_for_room(step + n);
                    copy_rows<ROWS, DIM / 8>(keys[(step + n) % STAGES], top, address, a.k.dim / 8);
                    key_ring.fill(step + n);
                }
                if (n) {
                    value_ring.wait_for_room(step + n - 1);
                    copy_rows<ROWS, VALUE_DIM / 8>(values[(step + n - 1) % VALUE_STAGES], top, value, a.v.dim / 8);
                    value_ring.fill(step + n - 1);
                }
                value = key.in(a, a.v.rows, job.kv_head);
            }
            step += steps;
        }
        commit_copies();
        wait_for_copies<0>();
    }

    void begin_job(const Attention& a, const Job& job, const Horizon& horizon, u32 turn) {
        constexpr int ROWS = PAIRS / 4;
        Plan& plan = plans[turn % JOBS];
        job_ring.wait_for_room(turn);
        if (!threadIdx.x) plan.job = job, plan.horizon = horizon;
        if (job.sequence.queries) {
            const int top = threadIdx.x / WARP * ROWS, own = top + lane() % ROWS;
            const Pair pair = job.pair(own);
            copy_rows<ROWS, DIM / 8>(queries[turn % JOBS], top, a.query(a.q, job.sequence, pair).data, a.k.dim / 8);
            if (lane() < ROWS) plan.tokens[own] = pair.token, plan.heads[own] = pair.head;
        }
        job_ring.fill(turn);
    }

    void start_scores(Floats<4> (&scores)[KEYS / 8], u32 turn, u32 step, int consumer) {
        const auto& left = queries[turn % JOBS];
        const auto& right = keys[step % STAGES];
        begin_products();
        UNROLL for (int c = 0; c < DIM; c += 16) {
            const u64 a = left.descriptor(64 * consumer, c), b = right.descriptor(0, c);
            if (c) start_product<IS_BF16, KEYS, true>(scores[0].at, a, b);
            else start_product<IS_BF16, KEYS, false>(scores[0].at, a, b);
        }
        commit_products();
    }

    void start_values(Softmax<VALUE_DIM>& softmax, Words<4> (&weights)[KEYS / 16], u32 step) {
        constexpr int N = VALUE_DIM < 128 ? VALUE_DIM : 128;
        const auto& tile = values[step % VALUE_STAGES];
        pin_all(softmax.sums);
        value_ring.wait_for_data(step), show_shared();
        begin_products();
        UNROLL for (int j = 0; j < KEYS / 16; j++)
            UNROLL for (int c = 0; c < VALUE_DIM; c += N)
                start_product<IS_BF16, N>(softmax.sums[c / 8].at, weights[j].at, tile.descriptor(16 * j, c));
        commit_products();
    }

    template <class Vector, int COUNT>
    static void pin_all(Vector (&vectors)[COUNT]) {
        UNROLL for (Vector& vector : vectors)
            UNROLL for (auto& value : vector.at) pin(value);
    }

    void consume(const Attention& a, float scale, int consumer) {
        const int line = threadIdx.x % WARPGROUP / WARP * 16 + 64 * consumer + lane() / 4;
        const float unit = scale * LOG2_E;
        u32 step = 0;
        for (u32 turn = 0; job_number(turn) < a.jobs * a.kv_heads; turn++) {
            job_ring.wait_for_data(turn);
            const Plan& plan = plans[turn % JOBS];
            const Sequence& s = plan.job.sequence;
            const Span all = plan.horizon.all;
            const int steps = from_lane(plan.horizon.any.tiles(KEYS), 0);
            const u32 first_step = step;
            int base = plan.horizon.any.first_tile();

            Softmax<VALUE_DIM> softmax(s);
            Floats<4> scores[KEYS / 8];
            Words<4> weights[KEYS / 16];
            float rescales[2], farthest = 0;  // of any max from 0
            // Unlike Softmax::weigh, this scales and shifts a score in one instruction, and leaves the sums for later.
            auto weigh = [&] {
                pin_all(scores);
                key_ring.release(step);
                auto hide = [&](int Span::*end, auto is_beyond) {
                    int limits[2];
                    UNROLL for (int r = 0; r < 2; r++)
                        limits[r] = plan.keys(a, line + 8 * r).*end - base - lane() % 4 * 2;
                    each_score(scores, [&](float& score, int r, int n) {
                        if (is_beyond(key_of(n), limits[r])) score = -INFINITE;
                    });
                };
                if (base < all.first) hide(&Span::first, [](int key, int first) { return key < first; });
                if (base + KEYS > all.last) hide(&Span::last, [](int key, int last) { return key >= last; });
                float largest[2][2] = {{-INFINITE, -INFINITE}, {-INFINITE, -INFINITE}}, shifts[2];
                each_score(scores, [&](float score, int r, int n) {
                    largest[r][n % 2] = fmaxf(largest[r][n % 2], score);  // in two chains, which overlap
                });
                UNROLL for (int r = 0; r < 2; r++) {
                    const float here = reduce_lanes(fmaxf(largest[r][0], largest[r][1]), 4, Max()) * unit;
                    const float raised = fmaxf(softmax.row_maxes[r], here);
                    shifts[r] = shift_for(raised);
                    farthest = fmaxf(farthest, fabsf(shifts[r]));
                    rescales[r] = fast_exp2(softmax.row_maxes[r] - shifts[r]);
                    softmax.row_maxes[r] = raised;
                    softmax.totals[r] *= rescales[r];
                }
                each_score(scores, [&](float& score, int r, int) {
                    softmax.totals[r] += score = fast_exp2(fmaf(score, unit, -shifts[r]));
                });
                pin_all(scores);
            };
            auto narrow = [&] {
                UNROLL for (int j = 0; j < KEYS / 16; j++) weights[j] = as_operand<T>(scores[2 * j], scores[2 * j + 1]);
                pin_all(weights);
            };
            auto take_baton = [&] { if (CONSUMERS > 1) batons[consumer].wait((step ^ !consumer) & 1); };
            auto pass_baton = [&] { if (CONSUMERS > 1 && !lane()) batons[(consumer + 1) % CONSUMERS].arrive(); };

            // As a branch, this also keeps the compiler from waiting for the values' product before it weighs.
            auto wait_for_keys = [&](int n) {
                if (n < steps) key_ring.wait_for_data(first_step + n), show_shared();
            };

            if (steps) {
                wait_for_keys(0);
                take_baton();
                start_scores(scores, turn, step, consumer);
                pass_baton();
                wait_for_products<0>();
                weigh();
                narrow();
                wait_for_keys(1);
                UNROLL_BY(1) for (int n = 1; n < steps; n++) {
                    step++, base += KEYS;
                    take_baton();
                    start_scores(scores, turn, step, consumer);
                    softmax.rescale(rescales);
                    start_values(softmax, weights, step - 1);
                    pass_baton();
                    wait_for_products<1>();
                    weigh();
                    wait_for_keys(n + 1);
                    wait_for_products<0>();
                    pin_all(softmax.sums);
                    value_ring.release(step - 1);
                    narrow();
                }
                softmax.rescale(rescales);
                start_values(softmax, weights, step);
                wait_for_products<0>();
                pin_all(softmax.sums);
                value_ring.release(step++);
            }
            if (s.queries) finish(a, plan, softmax, line, scale, farthest);
            __syncwarp();
            job_ring.release(turn);
        }
    }

    // The steps take two shortcuts, and a warp that they may have misled starts over. An unseen key's weight of 0
    // does not cancel a value that is not finite. And the rounding of a huge max can put all weights out of range.
    void finish(
        const Attention& a, const Plan& plan, const Softmax<VALUE_DIM>& softmax, int line, float scale, float farthest
    ) {
        const Job& job = plan.job;
        bool is_doubtful = farthest > 0x1p20f;
        Denominator denominators[2];
        UNROLL for (int r = 0; r < 2; r++) {
            float zero = 0;
            UNROLL for (int c = 0; c < VALUE_DIM / 8; c++)
                UNROLL for (int e = 0; e < 2; e++) zero += softmax.sums[c][2 * r + e] * 0;
            Denominator& own = denominators[r] = softmax.denominator(r);
            is_doubtful |= zero != 0 && own.total == own.total;  // else a score was NaN, and so is the result
            const Span seen = plan.keys(a, line + 8 * r);
            if (seen.first == seen.last) own.total = no_total(job.sequence);
        }
        if (__any_sync(WHOLE_WARP, is_doubtful)) {
            UNROLL_BY(1) for (int own = line / 16 * 16; own <= (line | 15) && job.has(own); own++)
                attend_with_care<T, VALUE_DIM>(a, job, plan.pair(own), scale);
            return;
        }
        UNROLL for (int r = 0; r < 2; r++) {
            const bool exists = job.has(line + 8 * r), leads = exists && lane() % 4 == 0;
            const Result result = a.finish(job.sequence, plan.pair(line + 8 * r), UNSPLIT, denominators[r], leads);
            softmax.template store<T>(r, result, exists ? a.v.dim : 0);
        }
    }
};

// There are STAGES buffers for keys, VALUE_STAGES for values, and JOBS for queries.
template <class T, int DIM, int VALUE_DIM, int KEYS, int CONSUMERS, int STAGES, int VALUE_STAGES, int JOBS>
__global__ void __launch_bounds__((1 + CONSUMERS) * WARPGROUP, 1) hopper_flash(Attention a, float scale) {
    auto& block = *(Block<T, DIM, VALUE_DIM, KEYS, CONSUMERS, STAGES, VALUE_STAGES, JOBS>*)aligned_shared();
    if (!threadIdx.x) {
        block.job_ring.set_up(CONSUMERS), block.key_ring.set_up(CONSUMERS), block.value_ring.set_up(CONSUMERS);
        for (Barrier& baton : block.batons) baton.expect(4);
    }
    __syncthreads();
    const int warpgroup = from_lane(threadIdx.x / WARPGROUP, 0);  // which tells the compiler that the lanes agree
    if (warpgroup == 0) {
        if constexpr (CONSUMERS > 1) lower_registers<CONSUMERS == 2 ? 72 : 56>();
        block.produce(a);
    } else {
        if constexpr (CONSUMERS > 1) raise_registers<CONSUMERS == 2 ? 216 : 152>();
        block.consume(a, scale, warpgroup - 1);
    }
}
