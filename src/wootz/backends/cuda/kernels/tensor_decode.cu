// Attention on tensor cores that is bound by reading the cache. A job is 16 pairs of a query and a head that share a KV
// head: in decoding, a group's heads. It takes any number of queries, for the caches that flash.cu cannot read.
//
// A block has a job, a KV head and a split of the keys, which pass through a ring of buffers. A warp has 16 keys of
// each buffer and up to 128 channels of their values, and keeps a softmax of its own until the end.
#include "splits.cuh"
#include "tensor_attention.cuh"

constexpr int PAIRS = 16, WARPS = 4;

// The bytes 0 and 2 of a word, which are int8, as a pair of floats.
template <class T>
u32 widen_codes(u32 word) {
    // 128 and the low seven bits, less 128 or, with the sign, 256.
    if (is<T, bf16>) return subtract_pairs<true>(word & 0x007F007F | 0x43004300, word & 0x00800080 | 0x43004300);
    return subtract_pairs<false>(word & 0x00FF00FF ^ 0x64806480, 0x64806480);  // 1152 and the code, less 1152
}

template <class T, int DIM, int VALUE_DIM, int KEYS>
struct FloatBuffer {
    static constexpr bool IS_INTERLEAVED = false;
    // Latent attention's values are the first channels of its keys, and are not read again.
    static constexpr bool IS_LATENT = DIM > VALUE_DIM && VALUE_DIM > 128;
    Tile<KEYS, DIM / 8> keys;
    Tile<KEYS, (IS_LATENT ? DIM : VALUE_DIM) / 8> values;

    static bool are_values_keys(const Attention& a) {
        const Heads &k = a.k.rows, &v = a.v.rows;
        const bool has_same_strides = k.outer == v.outer && k.token == v.token && k.head == v.head;
        return IS_LATENT && k.first.data == v.first.data && has_same_strides;
    }

    template <int ROWS>
    void start_copies(const Attention& a, const Key& key, i64 head, int top) {
        copy_rows<ROWS, DIM / 8>(keys, top, key.in(a, a.k.rows, head), a.k.dim / 8);
        if (!are_values_keys(a)) copy_rows<ROWS, VALUE_DIM / 8>(values, top, key.in(a, a.v.rows, head), a.v.dim / 8);
    }

    void add_scores(Floats<4> (&scores)[2], const Tile<PAIRS, DIM / 8>& queries, int row) const {
        UNROLL_BY(4) for (int piece = 0; piece < DIM / 8; piece += 4) {
            const Words<4> halves[2] = {queries.square(0, piece), queries.square(0, piece + 2)};
            UNROLL for (int j = 0; j < 2; j++) {
                const Words<4> eight = keys.wide(row + 8 * j, piece);
                UNROLL for (int half = 0; half < 2; half++) multiply<T>(scores[j], halves[half], eight, half);
            }
        }
    }

    template <int CHANNELS>
    void add_values(
        const Attention& a, Softmax<CHANNELS>& softmax, Floats<4> (&weights)[2], bool is_partial, int row, int channel
    ) const {
        const auto* tile = &values;
        if constexpr (IS_LATENT) tile = are_values_keys(a) ? &keys : tile;
        const Words<4> operand = as_operand<T>(weights[0], weights[1]);
        if (is_partial) softmax.template add_values<T, true>(operand, *tile, row, channel / 8);
        else softmax.template add_values<T, false>(operand, *tile, row, channel / 8);
    }
};

// Codes enter the products as exact integers. A key's scale meets its run's sum, and a value's the key's weight.
// A lane's word holds four codes, so of 16 channels the even ones come first, in the queries and in the sums.
template <class T, int DIM, int VALUE_DIM, int KEYS, int RUN>
struct CodedBuffer {
    static constexpr bool IS_INTERLEAVED = true;
    Tile<KEYS, DIM / 16> keys;
    Tile<KEYS, VALUE_DIM / 16> values;
    alignas(8) float key_scales[(DIM + RUN - 1) / RUN][KEYS], value_scales[(VALUE_DIM + RUN - 1) / RUN][KEYS];

    template <int ROWS>
    void start_copies(const Attention& a, const Key& key, i64 head, int top) {
        auto copy_scales = [&](auto& tile, const Cache& cache) {
            const char* source = key.in(a, cache.scales, head);
            const i64 step = a.holds(key.slot) ? cache.scales.first.step : 0;
            constexpr int RUNS = sizeof(tile) / sizeof(tile[0]);
            UNROLL for (int first = 0; first < RUNS; first += WARP / ROWS) {
                const int run = RUNS > 1 ? first + lane() / ROWS : 0;
                if (first + lane() / ROWS >= RUNS) break;
                float& target = tile[run][top + lane() % ROWS];
                if (source && run * RUN < cache.dim) copy_word_async(&target, source + run * step);
                else target = 0;
            }
        };
        copy_rows<ROWS, DIM / 16>(keys, top, key.in(a, a.k.rows, head), a.k.dim / 16);
        copy_rows<ROWS, VALUE_DIM / 16>(values, top, key.in(a, a.v.rows, head), a.v.dim / 16);
        copy_scales(key_scales, a.k);
        copy_scales(value_scales, a.v);
    }

    static Floats<2> scales_at(const float* scales, int row) { return ((const Floats<2>*)(scales + row))[lane() % 4]; }

    void add_scores(Floats<4> (&scores)[2], const Tile<PAIRS, DIM / 8>& queries, int row) const {
        Floats<4> runs[2] = {};
        Words<4> codes;
        UNROLL for (int piece = 0; piece < DIM / 16; piece++) {
            if (piece % 2 == 0) codes = keys.square(row, piece);
            const Words<4> sixteen = queries.square(0, 2 * piece);
            UNROLL for (int j = 0; j < 2; j++) {
                const u32 word = codes[piece % 2 * 2 + j];
                multiply<T>(runs[j], sixteen, {widen_codes<T>(word), widen_codes<T>(word >> 8)}, 0);
                if (16 * (piece + 1) % RUN && piece + 1 < DIM / 16) continue;
                const Floats<2> scales = scales_at(key_scales[16 * piece / RUN], row + 8 * j);
                UNROLL for (int e = 0; e < 4; e++) scores[j][e] += runs[j][e] * scales[e % 2];
                runs[j] = {};
            }
        }
    }

    // Scaled weights need bfloat16's range. For float16's precision, what their rounding leaves is a second operand.
    template <int CHANNELS>
    void add_values(
        const Attention&, Softmax<CHANNELS>& softmax, Floats<4> (&weights)[2], bool, int row, int channel
    ) const {
        Words<4> rounded, rest, codes;
        UNROLL for (int piece = 0; piece < CHANNELS / 16; piece++) {
            if (16 * piece % RUN == 0) {
                UNROLL for (int i = 0; i < 4; i++) {
                    Floats<2> scaled = scales_at(value_scales[(channel + 16 * piece) / RUN], row + i / 2 * 8);
                    UNROLL for (int e = 0; e < 2; e++) {
                        const float weight = weights[i / 2][i % 2 * 2 + e];
                        scaled[e] = is_unseen(weight) ? 0 : scaled[e] * weight;
                    }
                    const u32 pair = rounded[i] = bf16_pair(scaled[0], scaled[1]);
                    rest[i] = bf16_pair(scaled[0] - first_of(BF16, pair), scaled[1] - second_of(BF16, pair));
                }
            }
            if (piece % 2 == 0) codes = values.template square<true>(row, channel / 16 + piece);
            UNROLL for (int odd = 0; odd < 2; odd++) {
                auto widened = [&](int j) { return widen_codes<bf16>(codes[piece % 2 * 2 + j] >> 8 * odd); };
                const Words<4> eight = {widened(0), widened(1)};
                multiply<bf16>(softmax.sums[2 * piece + odd], rounded, eight, 0);
                if (is<T, f16>) multiply<bf16>(softmax.sums[2 * piece + odd], rest, eight, 0);
            }
        }
    }
};

template <class T, int DIM, int VALUE_DIM, int KEYS, int RUN>
struct BufferOf { using Type = CodedBuffer<T, DIM, VALUE_DIM, KEYS, RUN>; };
template <class T, int DIM, int VALUE_DIM, int KEYS>
struct BufferOf<T, DIM, VALUE_DIM, KEYS, 0> { using Type = FloatBuffer<T, DIM, VALUE_DIM, KEYS>; };

// Starts bringing in a job's queries, 16 channels to a thread.
template <class T, bool IS_INTERLEAVED, int PIECES>
void stage_queries(const Attention& a, const Job& job, Tile<PAIRS, PIECES>& tile) {
    const int line = threadIdx.x / 8;
    const Row query = a.query(a.q, job.sequence, job.pair(line));
    UNROLL for (int first = 0; first < PIECES; first += 16) {
        const int piece = first + threadIdx.x % 8 * 2;
        if (piece >= PIECES) break;
        Piece given[2], even, odd;
        UNROLL for (int i = 0; i < 2; i++) given[i] = query.fetch<T, 8>(8 * (piece + i), a.k.dim).words;
        UNROLL for (int i = 0; i < 4; i++) {
            const u32 low = given[i / 2][i % 2 * 2], high = given[i / 2][i % 2 * 2 + 1];
            even[i] = __byte_perm(low, high, 0x5410), odd[i] = __byte_perm(low, high, 0x7632);
        }
        tile.at[line][piece] = IS_INTERLEAVED ? even : given[0];
        tile.at[line][piece + 1] = IS_INTERLEAVED ? odd : given[1];
    }
}

// Where the warps' softmaxes meet. Those of one number have the same keys, and different channels.
template <int SOFTMAXES, int VALUE_DIM>
struct Meeting {
    alignas(16) float sums[SOFTMAXES][PAIRS][VALUE_DIM + 8];
    Denominator denominators[SOFTMAXES][PAIRS];

    template <bool IS_INTERLEAVED, int CHANNELS>
    void bring(const Job& job, const Softmax<CHANNELS>& softmax, int number, int channel) {
        UNROLL for (int r = 0; r < 2; r++) {
            const int line = lane() / 4 + 8 * r, member = lane() % 4;
            const Denominator denominator = softmax.denominator(r);
            if (!job.has(line)) continue;
            if (!channel && !member) denominators[number][line] = denominator;
            float* own = sums[number][line] + channel;
            UNROLL for (int c = 0; c < CHANNELS / 8; c += 2) {
                const float *left = softmax.sums[c].at + 2 * r, *right = softmax.sums[c + 1].at + 2 * r;
                if (IS_INTERLEAVED) {
                    *(Floats<4>*)(own + 8 * c + 4 * member) = {left[0], right[0], left[1], right[1]};
                } else {
                    *(Floats<2>*)(own + 8 * c + 2 * member) = {left[0], left[1]};
                    *(Floats<2>*)(own + 8 * c + 8 + 2 * member) = {right[0], right[1]};
                }
            }
        }
    }

    // A warp takes a pair at a time.
    template <class T>
    void finish(const Attention& a, const Job& job, const Split& split) const {
        UNROLL_BY(1) for (int line = threadIdx.x / WARP; line < PAIRS && job.has(line); line += WARPS) {
            Denominator all = {-INFINITE, UNSEEN};
            float weights[SOFTMAXES];
            UNROLL for (int n = 0; n < SOFTMAXES; n++) all.row_max = fmaxf(all.row_max, denominators[n][line].row_max);
            UNROLL for (int n = 0; n < SOFTMAXES; n++) {
                weights[n] = weight_of(denominators[n][line].row_max, all.row_max);
                all.total += denominators[n][line].total * weights[n];
            }
            const Result result = a.finish(job.sequence, job.pair(line), split, all, !lane());
            for (int channel = 4 * lane(); channel < a.v.dim; channel += 4 * WARP) {
                Floats<4> joined{};
                UNROLL for (int n = 0; n < SOFTMAXES; n++) {
                    const Floats<4> own = *(const Floats<4>*)&sums[n][line][channel];
                    UNROLL for (int e = 0; e < 4; e++) joined[e] += own[e] * weights[n];
                }
                store<T>(a, result, split, channel, joined);
            }
        }
    }
};

// RUN channels of an int8 cache share a scale. It is 0 for a cache of the queries' type.
template <class T, int DIM, int VALUE_DIM, int RUN, int STAGES>
__global__ void __launch_bounds__(WARPS * WARP, 4) tensor_decode(Attention a, float scale, float cap) {
    constexpr int CHANNELS = VALUE_DIM < 128 ? VALUE_DIM : 128, SLICES = VALUE_DIM / CHANNELS;
    constexpr int KEYS = 16 * WARPS / SLICES, ROWS = KEYS / WARPS;
    using Buffer = typename BufferOf<T, DIM, VALUE_DIM, KEYS, RUN>::Type;
    struct Tiles {
        Tile<PAIRS, DIM / 8> queries;
        Buffer ring[STAGES];
    };
    struct Shared {
        Job job;  // which would crowd the registers
        Split split;
        Horizon horizon;  // within the split
        union {
            Tiles tiles;
            Meeting<WARPS / SLICES, VALUE_DIM> meeting;
        };
    }& shared = *(Shared*)dynamic_shared();
    const Job found = a.job_of(block_number(), PAIRS);
    if (!found.sequence.queries) return;
    Horizon horizon(a, found, PAIRS);
    const Split own = a.split_of(found, {horizon.any.first, horizon.any.last}, KEYS);
    if (own.number >= own.count) return;
    horizon.any = own.keys;
    if (!threadIdx.x) shared.job = found, shared.split = own, shared.horizon = horizon;
    __syncthreads();
    const Job& job = shared.job;
    Tiles& tiles = shared.tiles;
    const Span& keys = shared.horizon.any;
    const int warp = threadIdx.x / WARP, row = warp / SLICES * 16, channel = warp % SLICES * CHANNELS;

    auto start_copies = [&](int stage, int base) {
        if (base < keys.last) {
            const Key key(a, job.sequence, keys, base + ROWS * warp + lane() % ROWS);
            tiles.ring[stage].template start_copies<ROWS>(a, key, job.kv_head, ROWS * warp);
        }
        commit_copies();
    };
    UNROLL_BY(1) for (int stage = 0; stage < STAGES - 1; stage++) start_copies(stage, keys.first_tile() + stage * KEYS);
    stage_queries<T, Buffer::IS_INTERLEAVED>(a, job, tiles.queries);

    Softmax<CHANNELS> softmax(job.sequence);
    for (int base = keys.first_tile(), stage = 0; base < keys.last; base += KEYS, stage = (stage + 1) % STAGES) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        start_copies(stage ? stage - 1 : STAGES - 1, base + (STAGES - 1) * KEYS);

        const bool is_partial = a.mask.first || !shared.horizon.all.holds(base + row, 16);
        const u32 seen = is_partial ? seen_keys<16>(a, job, lane() / 4, base + row) : ~0u;
        if (!__any_sync(WHOLE_WARP, seen)) continue;
        Floats<4> scores[2] = {};
        tiles.ring[stage].add_scores(scores, tiles.queries, row);
        softmax.weigh(scores, is_partial, seen, scale, cap);
        tiles.ring[stage].add_values(a, softmax, scores, is_partial, row, channel);
    }

    __syncthreads();
    shared.meeting.template bring<Buffer::IS_INTERLEAVED>(job, softmax, warp / SLICES, channel);
    __syncthreads();
    shared.meeting.template finish<T>(a, job, shared.split);
    join_splits<T, 12>(a, job, PAIRS, shared.split);
}
