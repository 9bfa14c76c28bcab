// Attention of few queries without tensor cores, which takes its parallelism from splitting the keys. A job is PAIRS
// pairs of a query and a head that share a KV head.
#include "splits.cuh"

// A block is a warp, and has a job, a KV head and a split. A run of `lanes` lanes, each with eight channels, has a key.
// The runs keep softmaxes of their own until the end.
template <class KV, int PAIRS>
__global__ void __launch_bounds__(WARP) decode(Attention a, i64 lanes, float scale, float cap) {
    constexpr int AHEAD = is<KV, Any> ? 2 : 4;  // keys that a lane loads before it uses the first
    const Job job = a.job_of(block_number(), PAIRS);
    const Sequence& s = job.sequence;
    if (!s.queries) return;
    const int runs = WARP / int(lanes), run = lane() / int(lanes), channel = lane() % int(lanes) * 8;
    const int step = runs * AHEAD;
    const Split split = a.split_of(job, a.visible(job, PAIRS), most(step, ALIGNED_KEYS));
    if (split.number >= split.count) return;

    Pair pairs[PAIRS];
    Floats<8> queries[PAIRS], sums[PAIRS] = {};
    float row_maxes[PAIRS], totals[PAIRS];
    UNROLL for (int h = 0; h < PAIRS; h++) {
        pairs[h] = job.pair(h);
        queries[h] = a.query(a.q, s, pairs[h]).template load<Any, 8>(channel, a.k.dim);
        row_maxes[h] = -INFINITE, totals[h] = no_total(s);
    }
    auto raise_max = [&](int h, float row_max) {
        const float rescale = weight_of(row_maxes[h], row_max);
        row_maxes[h] = row_max;
        totals[h] *= rescale;
        UNROLL for (int e = 0; e < 8; e++) sums[h][e] *= rescale;
    };

    const Keys range = split.keys;
    for (i64 base = range.first; base < range.last; base += step) {
        Slot slots[AHEAD];
        Packet<KV, 8> keys[AHEAD], values[AHEAD];
        // Past the end the last key is read again, and not seen.
        UNROLL for (int n = 0; n < AHEAD; n++) slots[n] = a.slot_of(s, least(base + n * runs + run, range.last - 1));
        UNROLL for (int n = 0; n < AHEAD; n++) {
            keys[n] = a.k.template fetch<KV>(slots[n], job.kv_head, channel, a.holds(slots[n]));
            values[n] = a.v.template fetch<KV>(slots[n], job.kv_head, channel, a.holds(slots[n]));
        }

        Floats<PAIRS * AHEAD> scores;
        UNROLL for (int n = 0; n < AHEAD; n++) {
            const Floats<8> wide = keys[n].widen();
            UNROLL for (int h = 0; h < PAIRS; h++) {
                float& score = scores[h * AHEAD + n] = a.holds(slots[n]) ? 0 : NOT_A_NUMBER;
                UNROLL for (int e = 0; e < 8; e++) score += queries[h][e] * wide[e];
            }
        }
        scores = reduce_lanes(scores, lanes, Sum());

        UNROLL for (int h = 0; h < PAIRS; h++) {
            const Keys own = a.visible(s, pairs[h].token);
            bool sees[AHEAD];
            float row_max = row_maxes[h];
            UNROLL for (int n = 0; n < AHEAD; n++) {
                const i64 j = base + n * runs + run;
                sees[n] = own.first <= j && j < least(own.last, range.last) && a.allows(s, pairs[h], j);
                scores[h * AHEAD + n] = capped(scores[h * AHEAD + n] * scale, cap);
                if (sees[n]) row_max = fmaxf(row_max, scores[h * AHEAD + n]);
            }
            raise_max(h, row_max);
            UNROLL for (int n = 0; n < AHEAD; n++) {
                if (!sees[n]) continue;
                const float weight = weight_of(scores[h * AHEAD + n], row_max);
                const Floats<8> wide = values[n].widen();
                totals[h] += weight;
                UNROLL for (int e = 0; e < 8; e++) sums[h][e] += weight * wide[e];
            }
        }
    }

    UNROLL for (int h = 0; h < PAIRS; h++) {
        float row_max = row_maxes[h];
        for (int bit = lanes; bit < WARP; bit *= 2) row_max = fmaxf(row_max, exchange(row_max, bit));
        raise_max(h, row_max);
        for (int bit = lanes; bit < WARP; bit *= 2) {
            totals[h] += exchange(totals[h], bit);
            sums[h] = Sum()(sums[h], exchange(sums[h], bit));
        }
        if (run || !job.has(h)) continue;
        const Result result = a.finish(s, pairs[h], split, {row_maxes[h], totals[h]}, !channel);
        UNROLL for (int e = 0; e < 8; e += 4)
            store<Any>(a, result, split, channel + e, {sums[h][e], sums[h][e + 1], sums[h][e + 2], sums[h][e + 3]});
    }
    join_splits<Any, 8>(a, job, PAIRS, split);
}
