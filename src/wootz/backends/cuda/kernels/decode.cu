// Attention of few queries, which takes its parallelism from splitting the keys. A job is a query.
#include "attention.cuh"

// Softmaxes over parts of the keys, as float32 [job, head, part, dim + 2]: sums of values, then peak and total.
struct Parts {
    float* data;
    i64 splits;

    float* at(const Attention& a, i64 job, i64 head, i64 part) const {
        return data + ((job * a.kv_heads * a.group + head) * splits + part) * (a.dim + 2);
    }
};

// A warp has a job, a part of its keys, and HEADS heads that share them. A run of `lanes` lanes, each with eight
// channels, has a key. The runs keep softmaxes of their own until the end, so no barrier is needed.
template <class KV, int HEADS>
__global__ void __launch_bounds__(128) decode(Attention a, Parts parts, i64 lanes, float scale, float cap) {
    constexpr int AHEAD = 4;  // keys that a lane loads before it uses the first
    const i64 per_group = divide_up(a.group, HEADS), teams = a.kv_heads * per_group, warp = thread_number() / WARP;
    const i64 kv_head = warp % teams / per_group, member = warp % per_group * HEADS;
    const i64 part = warp / teams % parts.splits, job = warp / teams / parts.splits;
    const Sequence s = a.sequence_of(job);
    if (!s.queries) return;
    const int runs = WARP / int(lanes), run = lane() / int(lanes), channel = lane() % int(lanes) * 8;
    auto pair = [&](int h) { return Pair{s.job, kv_head * a.group + least(member + h, a.group - 1)}; };

    Floats<8> queries[HEADS], sums[HEADS] = {};
    float peaks[HEADS], totals[HEADS];
    UNROLL for (int h = 0; h < HEADS; h++) {
        queries[h] = a.query(a.q, s, pair(h)).template load<Any, 8>(channel, a.dim);
        peaks[h] = -INFINITE, totals[h] = no_total(s);
    }
    auto raise_peak = [&](int h, float peak) {
        const float fading = weight_of(peaks[h], peak);
        peaks[h] = peak;
        totals[h] *= fading;
        UNROLL for (int e = 0; e < 8; e++) sums[h][e] *= fading;
    };

    const Keys range = a.visible(s, s.job);
    const i64 step = runs * AHEAD, length = divide_up(range.last - range.first, parts.splits * step) * step;
    const i64 start = range.first + part * length, end = least(start + length, range.last);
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
            float peak = peaks[h];
            UNROLL for (int n = 0; n < AHEAD; n++) {
                const i64 j = base + n * runs + run;
                sees[n] = j < end && a.allows(s, pair(h), j);
                scores[h * AHEAD + n] = capped(scores[h * AHEAD + n] * scale, cap);
                if (sees[n]) peak = fmaxf(peak, scores[h * AHEAD + n]);
            }
            raise_peak(h, peak);
            UNROLL for (int n = 0; n < AHEAD; n++) {
                if (!sees[n]) continue;
                const float weight = weight_of(scores[h * AHEAD + n], peak);
                const Floats<8> wide = values[n].widen();
                totals[h] += weight;
                UNROLL for (int e = 0; e < 8; e++) sums[h][e] += weight * wide[e];
            }
        }
    }

    UNROLL for (int h = 0; h < HEADS; h++) {
        float peak = peaks[h];
        for (int bit = lanes; bit < WARP; bit *= 2) peak = fmaxf(peak, exchange(peak, bit));
        raise_peak(h, peak);
        for (int bit = lanes; bit < WARP; bit *= 2) {
            totals[h] += exchange(totals[h], bit);
            sums[h] = Sum()(sums[h], exchange(sums[h], bit));
        }
        if (run || member + h >= a.group) continue;
        if (parts.splits == 1) {
            UNROLL for (int e = 0; e < 8; e++) sums[h][e] = mean(sums[h][e], totals[h]);
            a.query(a.out, s, pair(h)).template store<Any, 8>(channel, a.dim, sums[h]);
        } else {
            float* result = parts.at(a, job, pair(h).head, part);
            UNROLL for (int e = 0; e < 8; e++)
                if (channel + e < a.dim) result[channel + e] = sums[h][e];
            if (!channel) result[a.dim] = peak, result[a.dim + 1] = totals[h];
        }
    }
}

// A team has one output element, and its threads take the parts in turn.
__global__ void __launch_bounds__(512) merge(Attention a, Parts parts) {
    const Team<true> team;
    const i64 heads = a.kv_heads * a.group, channel = team.row % a.dim;
    const i64 head = team.row / a.dim % heads, job = team.row / a.dim / heads;
    const Sequence s = a.sequence_of(job);
    const i64 count = s.queries ? parts.splits : 0;

    float peak = -INFINITE;
    for (i64 part = team.rank; part < count; part += team.size) peak = fmaxf(peak, parts.at(a, job, head, part)[a.dim]);
    peak = team.reduce(peak, Max());
    Floats<2> sum_and_total = {0, UNSEEN};
    for (i64 part = team.rank; part < count; part += team.size) {
        const float* result = parts.at(a, job, head, part);
        const float fading = weight_of(result[a.dim], peak);
        sum_and_total[0] += result[channel] * fading;
        sum_and_total[1] += result[a.dim + 1] * fading;
    }
    sum_and_total = team.reduce(sum_and_total, Sum());
    if (count && !team.rank) a.query(a.out, s, {s.job, head}).set(channel, mean(sum_and_total[0], sum_and_total[1]));
}
