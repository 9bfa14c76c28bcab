// Attention of many queries without tensor cores. A job is 64 pairs of a query and a head that share a KV head.
// A block has a job, a KV head, a split and up to 64 × CHUNKS output channels, and takes 64 keys at a time.
// A thread has 4 of the pairs; for them 4 keys, 16 apart, and then 4 adjacent channels of each chunk.
#include "splits.cuh"

constexpr int TILE = 64, THREADS = 256;
using Tile = Floats<4>[TILE][TILE / 4 + 1];  // the spare vector puts successive rows in other banks

// A thread brings eight channels of two rows into a tile, and learns whether they are all finite.
inline bool stage(Tile& tile, int turn, const Floats<8>& values) {
    const int line = threadIdx.x / 8 + 32 * turn, place = threadIdx.x % 8;
    tile[line][2 * place] = {values[0], values[1], values[2], values[3]};
    tile[line][2 * place + 1] = {values[4], values[5], values[6], values[7]};
    float zero = 0;
    UNROLL for (int e = 0; e < 8; e++) zero += values[e] * 0;
    return zero == 0;
}

// Zero times a NaN or an infinity is not zero, so near one, unseen keys have to be skipped with CARE.
template <bool CARE>
void add_values(float (&sums)[4][4], const Tile& weights, const Tile& values, int down, int across) {
    UNROLL_BY(2) for (int j = 0; j < TILE / 4; j++) {
        Floats<4> p[4];
        UNROLL for (int r = 0; r < 4; r++) p[r] = weights[4 * down + r][j];
        UNROLL for (int i = 0; i < 4; i++) {
            const Floats<4> value = values[4 * j + i][across];
            UNROLL for (int r = 0; r < 4; r++)
                UNROLL for (int e = 0; e < 4; e++)
                    if (!CARE || !is_unseen(p[r][i])) sums[r][e] += p[r][i] * value[e];
        }
    }
}

template <class Q, class KV, int CHUNKS>
__global__ void __launch_bounds__(THREADS) prefill(Attention a, float scale, float cap) {
    __shared__ Tile left, right;  // queries and keys; then weights and values
    const i64 slices = most(1LL, ceil_div(a.v.dim, TILE * CHUNKS));
    const i64 first_channel = block_number() % slices * TILE * CHUNKS;
    const Job job = a.job_of(block_number() / slices, TILE);
    const Sequence& s = job.sequence;
    if (!s.queries) return;
    const Split split = a.split_of(job, a.visible(job, TILE), TILE);
    if (split.number >= split.count) return;

    const int down = threadIdx.x / 16, across = threadIdx.x % 16, staged = threadIdx.x % 8 * 8;
    Row queries[2];
    UNROLL for (int n = 0; n < 2; n++) queries[n] = a.query(a.q, s, job.pair(threadIdx.x / 8 + 32 * n));
    Pair pairs[4];
    float row_maxes[4], totals[4], sums[CHUNKS][4][4] = {};
    UNROLL for (int r = 0; r < 4; r++)
        pairs[r] = job.pair(4 * down + r), row_maxes[r] = -INFINITE, totals[r] = no_total(s);

    const Keys keys = split.keys;
    for (i64 base = first_tile(keys); base < keys.last; base += TILE) {
        Slot slots[2];
        bool is_lost[2];
        UNROLL for (int n = 0; n < 2; n++) {
            const i64 j = base + threadIdx.x / 8 + 32 * n;
            const bool exists = keys.first <= j && j < keys.last;
            slots[n] = exists ? a.slot_of(s, j) : Slot{-1, 0};
            is_lost[n] = exists && !a.holds(slots[n]);
        }
        auto read = [&](const Cache& cache, int n, i64 channel) {
            return cache.fetch<KV>(slots[n], job.kv_head, channel + staged, a.holds(slots[n])).widen();
        };

        float scores[4][4] = {};
        for (i64 channel = 0; channel < a.k.dim; channel += TILE) {
            __syncthreads();
            UNROLL for (int n = 0; n < 2; n++) {
                stage(left, n, queries[n].template load<Q, 8>(channel + staged, a.k.dim));
                Floats<8> key = read(a.k, n, channel);
                if (is_lost[n]) key[0] = NOT_A_NUMBER;
                stage(right, n, key);
            }
            __syncthreads();
            const int vectors = least<i64>(TILE, a.k.dim - channel + 3) / 4;
            UNROLL_BY(2) for (int c = 0; c < vectors; c++) {
                Floats<4> key[4];
                UNROLL for (int i = 0; i < 4; i++) key[i] = right[across + 16 * i][c];
                UNROLL for (int r = 0; r < 4; r++) {
                    const Floats<4> query = left[4 * down + r][c];
                    UNROLL for (int i = 0; i < 4; i++)
                        UNROLL for (int e = 0; e < 4; e++) scores[r][i] += query[e] * key[i][e];
                }
            }
        }

        __syncthreads();
        UNROLL for (int r = 0; r < 4; r++) {
            const Keys range = a.visible(s, pairs[r].token);
            bool sees[4];
            float row_max = row_maxes[r];
            UNROLL for (int i = 0; i < 4; i++) {
                const i64 j = base + across + 16 * i;
                sees[i] = range.first <= j && j < range.last && a.allows(s, pairs[r], j);
                scores[r][i] = capped(scores[r][i] * scale, cap);
                if (sees[i]) row_max = fmaxf(row_max, scores[r][i]);
            }
            row_max = reduce_lanes(row_max, 16, Max());
            const float rescale = weight_of(row_maxes[r], row_max);
            row_maxes[r] = row_max;
            totals[r] *= rescale;
            UNROLL for (int c = 0; c < CHUNKS; c++)
                UNROLL for (int e = 0; e < 4; e++) sums[c][r][e] *= rescale;
            UNROLL for (int i = 0; i < 4; i++) {
                const float weight = sees[i] ? weight_of(scores[r][i], row_max) : UNSEEN;
                ((float*)left[4 * down + r])[across + 16 * i] = weight;
                totals[r] += weight;
            }
        }

        UNROLL for (int c = 0; c < CHUNKS; c++) {
            if (c) __syncthreads();
            bool is_finite = true;
            UNROLL for (int n = 0; n < 2; n++) is_finite &= stage(right, n, read(a.v, n, first_channel + c * TILE));
            if (__syncthreads_or(!is_finite)) add_values<true>(sums[c], left, right, down, across);
            else add_values<false>(sums[c], left, right, down, across);
        }
    }

    UNROLL for (int r = 0; r < 4; r++) {
        const float total = reduce_lanes(totals[r], 16, Sum());
        if (!job.has(4 * down + r)) continue;
        const Result result = a.finish(s, pairs[r], split, {row_maxes[r], total}, !across && !first_channel);
        UNROLL for (int c = 0; c < CHUNKS; c++) {
            const float* own = sums[c][r];
            store<Q>(a, result, split, first_channel + c * TILE + 4 * across, {own[0], own[1], own[2], own[3]});
        }
    }
    join_splits<Q, 8>(a, job, TILE, split, slices);
}
