// Attention of few queries, which takes its parallelism from splitting the keys. A job is a query.
#include "attention.cuh"

// Softmaxes over splits of the keys, as float32 [job, head, split, dim + 2]: sums of values, then max and total.
struct Partials {
    float* data;
    i64 splits;

    float* at(const Attention& a, i64 job, i64 head, i64 split) const {
        return data + ((job * a.kv_heads * a.group + head) * splits + split) * (a.dim + 2);
    }
};

// A warp has a job, a split of its keys, and HEADS heads that share them. A run of `lanes` lanes, each with eight
// channels, has a key. The runs keep softmaxes of their own until the end, so no barrier is needed.
template <class KV, int HEADS>
__global__ void __launch_bounds__(128) decode(Attention a, Partials partials, i64 lanes, float scale, float cap) {
    constexpr int AHEAD = 4;  // keys that a lane loads before it uses the first
    const i64 per_group = ceil_div(a.group, HEADS), teams = a.kv_heads * per_group, warp = thread_number() / WARP;
    const i64 kv_head = warp % teams / per_group, member = warp % per_group * HEADS;
    const i64 split = warp / teams % partials.splits, job = warp / teams / partials.splits;
    const Sequence s = a.sequence_of(job);
    if (!s.queries) return;
    const int runs = WARP / int(lanes), run = lane() / int(lanes), channel = lane() % int(lanes) * 8;
    auto pair = [&](int h) { return Pair{s.job, kv_head * a.group + least(member + h, a.group - 1)}; };

    Floats<8> queries[HEADS], sums[HEADS] = {};
    float row_maxes[HEADS], totals[HEADS];
    UNROLL for (int h = 0; h < HEADS; h++) {
        queries[h] = a.query(a.q, s, pair(h)).template load<Any, 8>(channel, a.dim);
        row_maxes[h] = -INFINITE, totals[h] = no_total(s);
    }
    auto raise_max = [&](int h, float row_max) {
        const float rescale = weight_of(row_maxes[h], row_max);
        row_maxes[h] = row_max;
        totals[h] *= rescale;
        UNROLL for (int e = 0; e < 8; e++) sums[h][e] *= rescale;
    };

    const Keys range = a.visible(s, s.job);
    const i64 step = runs * AHEAD, length = ceil_div(range.last - range.first, partials.splits * step) * step;
    const i64 start = range.first + split * length, end = least(start + length, range.last);
    for (i64 base = start; base < end; base += step) {
        Row key[AHEAD], value[AHEAD];
        bool is_found[AHEAD];
        Packet<KV, 8> keys[AHEAD], values[AHEAD];
        // Past the end the last key is read again, and not seen.
        UNROLL for (int n = 0; n < AHEAD; n++)
            is_found[n] = a.locate(s, least(base + n * runs + run, end - 1), kv_head, key[n], value[n]);
        UNROLL for (int n = 0; n < AHEAD; n++) {
            keys[n] = key[n].template fetch<KV, 8>(channel, is_found[n] ? a.dim : 0);
            values[n] = value[n].template fetch<KV, 8>(channel, is_found[n] ? a.dim : 0);
        }

        Floats<HEADS * AHEAD> scores;
        UNROLL for (int n = 0; n < AHEAD; n++) {
            const Floats<8> wide = keys[n].widen();
            UNROLL for (int h = 0; h < HEADS; h++) {
                float& score = scores[h * AHEAD + n] = is_found[n] ? 0 : NOT_A_NUMBER;
                UNROLL for (int e = 0; e < 8; e++) score += queries[h][e] * wide[e];
            }
        }
        scores = reduce_lanes(scores, lanes, Sum());

        UNROLL for (int h = 0; h < HEADS; h++) {
            bool sees[AHEAD];
            float row_max = row_maxes[h];
            UNROLL for (int n = 0; n < AHEAD; n++) {
                const i64 j = base + n * runs + run;
                sees[n] = j < end && a.allows(s, pair(h), j);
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

    UNROLL for (int h = 0; h < HEADS; h++) {
        float row_max = row_maxes[h];
        for (int bit = lanes; bit < WARP; bit *= 2) row_max = fmaxf(row_max, exchange(row_max, bit));
        raise_max(h, row_max);
        for (int bit = lanes; bit < WARP; bit *= 2) {
            totals[h] += exchange(totals[h], bit);
            sums[h] = Sum()(sums[h], exchange(sums[h], bit));
        }
        if (run || member + h >= a.group) continue;
        if (partials.splits == 1) {
            UNROLL for (int e = 0; e < 8; e++) sums[h][e] = mean(sums[h][e], totals[h]);
            a.query(a.out, s, pair(h)).template store<Any, 8>(channel, a.dim, sums[h]);
        } else {
            float* result = partials.at(a, job, pair(h).head, split);
            UNROLL for (int e = 0; e < 8; e++)
                if (channel + e < a.dim) result[channel + e] = sums[h][e];
            if (!channel) result[a.dim] = row_max, result[a.dim + 1] = totals[h];
        }
    }
}

// A team has one output element, and its threads take the splits in turn.
__global__ void __launch_bounds__(512) merge(Attention a, Partials partials) {
    const Team<true> team;
    const i64 heads = a.kv_heads * a.group, channel = team.row % a.dim;
    const i64 head = team.row / a.dim % heads, job = team.row / a.dim / heads;
    const Sequence s = a.sequence_of(job);
    const i64 count = s.queries ? partials.splits : 0;

    float row_max = -INFINITE;
    for (i64 split = team.rank; split < count; split += team.size)
        row_max = fmaxf(row_max, partials.at(a, job, head, split)[a.dim]);
    row_max = team.reduce(row_max, Max());
    Floats<2> sum_and_total = {0, UNSEEN};
    for (i64 split = team.rank; split < count; split += team.size) {
        const float* result = partials.at(a, job, head, split);
        const float rescale = weight_of(result[a.dim], row_max);
        sum_and_total[0] += result[channel] * rescale;
        sum_and_total[1] += result[a.dim + 1] * rescale;
    }
    sum_and_total = team.reduce(sum_and_total, Sum());
    if (count && !team.rank) a.query(a.out, s, {s.job, head}).set(channel, mean(sum_and_total[0], sum_and_total[1]));
}
