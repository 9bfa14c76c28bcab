// Attention of many queries on tensor cores. A job is 16 × WARPS pairs of a query and a head that share a KV head.
//
// A block has a job and a KV head. Queries, scores and weights stay in registers. Keys and values have two buffers, so
// a step's are copied during the whole step before, and a step has one barrier.
#include "tensor_attention.cuh"

template <class T, int DIM, int VALUE_DIM, int KEYS, int WARPS>
__global__ void __launch_bounds__(WARPS * WARP, 1) flash(Attention a, float scale, float cap) {
    struct Buffer {
        Tile<KEYS, DIM / 8> keys;
        Tile<KEYS, VALUE_DIM / 8> values;
    };
    struct Shared {
        Job job;  // which would crowd the registers
        Horizon horizon;
        Buffer buffers[2];
    }& shared = *(Shared*)dynamic_shared();
    const Job found = a.job_of(block_number(), 16 * WARPS);
    if (!found.sequence.queries) return;
    if (!threadIdx.x) shared.job = found, shared.horizon = Horizon(a, found, 16 * WARPS);
    __syncthreads();
    const Job& job = shared.job;
    const Sequence& s = job.sequence;
    const Horizon& horizon = shared.horizon;
    const int warp = threadIdx.x / WARP, line = 16 * warp + lane() / 4;

    auto start_copies = [&](Buffer& buffer, int base) {
        constexpr int ROWS = KEYS / WARPS;
        if (base >= horizon.any.last) return;
        const Key key(a, s, horizon.any, base + ROWS * warp + lane() % ROWS);
        copy_rows<ROWS, DIM / 8>(buffer.keys, ROWS * warp, key.in(a, a.k.rows, job.kv_head), a.k.dim / 8);
        copy_rows<ROWS, VALUE_DIM / 8>(buffer.values, ROWS * warp, key.in(a, a.v.rows, job.kv_head), a.v.dim / 8);
        commit_copies();
    };
    start_copies(shared.buffers[0], horizon.any.first_tile());

    Words<4> queries[DIM / 16];
    UNROLL for (int r = 0; r < 2; r++) {
        const Row query = a.query(a.q, s, job.pair(line + 8 * r));
        UNROLL for (int c = 0; c < DIM / 8; c++)
            queries[c / 2][c % 2 * 2 + r] = query.fetch<T, 2>(8 * c + lane() % 4 * 2, a.k.dim).words[0];
    }

    Softmax<VALUE_DIM> softmax(s);
    for (int base = horizon.any.first_tile(), turn = 0; base < horizon.any.last; base += KEYS, turn ^= 1) {
        wait_for_copies<0>();
        __syncthreads();
        start_copies(shared.buffers[turn ^ 1], base + KEYS);
        const Buffer& buffer = shared.buffers[turn];

        const bool is_partial = a.mask.first || !horizon.all.holds(base, KEYS);
        const u32 seen = is_partial ? seen_keys<KEYS>(a, job, line, base) : ~0u;
        if (!__any_sync(WHOLE_WARP, seen)) continue;

        Floats<4> scores[KEYS / 8] = {};
        UNROLL for (int c = 0; c < DIM / 16; c += 2) {
            UNROLL for (int j = 0; j < KEYS / 8; j++) {
                const Words<4> eight = buffer.keys.wide(8 * j, 2 * c);
                UNROLL for (int half = 0; half < 2; half++) multiply<T>(scores[j], queries[c + half], eight, half);
            }
        }
        softmax.weigh(scores, is_partial, seen, scale, cap);
        Words<4> weights[KEYS / 16];
        UNROLL for (int j = 0; j < KEYS / 16; j++) weights[j] = as_operand<T>(scores[2 * j], scores[2 * j + 1]);
        if (is_partial) {
            UNROLL for (int j = 0; j < KEYS / 16; j++)
                softmax.template add_values<T, true>(weights[j], buffer.values, 16 * j, 0);
        } else {
            UNROLL for (int j = 0; j < KEYS / 16; j++)
                softmax.template add_values<T, false>(weights[j], buffer.values, 16 * j, 0);
        }
    }

    UNROLL for (int r = 0; r < 2; r++) {
        const bool exists = job.has(line + 8 * r), leads = exists && lane() % 4 == 0;
        const Result result = a.finish(s, job.pair(line + 8 * r), UNSPLIT, softmax.denominator(r), leads);
        softmax.template store<T>(r, result, exists ? a.v.dim : 0);
    }
}
