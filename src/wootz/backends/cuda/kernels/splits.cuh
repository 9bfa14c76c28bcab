// Joins the softmaxes of a job's splits without a second launch: the block that ends last does it. It takes them in the
// order of their keys, so the bits do not depend on which block that is.
#pragma once
#include "attention.cuh"

// Stores four of a pair's sums, for an `out` of type T.
template <class T>
void store(const Attention& a, const Result& result, const Split& split, i64 channel, Floats<4> sums) {
    UNROLL for (int e = 0; e < 4; e++) sums[e] *= result.factor;
    if (split.count > 1) result.row.store<f32, 4>(channel, a.v.dim, sums);
    else result.row.store<T, 4>(channel, a.v.dim, sums);
}

// Joins four channels of so many splits.
template <int AHEAD>
Denominator join(const Attention& a, Row first, int count, i64 channel, Floats<4>& sums) {
    Denominator all = {-INFINITE, UNSEEN};
    const i64 bytes = 4 * a.partial_width();
    UNROLL_BY(1) for (int base = 0; base < count; base += AHEAD) {
        Denominator denominators[AHEAD];
        Floats<4> parts[AHEAD];
        UNROLL for (int n = 0; n < AHEAD; n++) {
            const Row partial = first.moved((base + n) * bytes);
            denominators[n] = base + n < count ? a.denominator_of(partial) : Denominator{-INFINITE, UNSEEN};
            parts[n] = partial.load<f32, 4>(channel, base + n < count ? a.v.dim : 0);
        }
        float row_max = all.row_max;
        UNROLL for (int n = 0; n < AHEAD; n++) row_max = fmaxf(row_max, denominators[n].row_max);
        const float rescale = weight_of(all.row_max, row_max);
        all = {row_max, all.total * rescale};
        UNROLL for (int e = 0; e < 4; e++) sums[e] *= rescale;
        UNROLL for (int n = 0; n < AHEAD; n++) {
            const float weight = weight_of(denominators[n].row_max, row_max);
            all.total += denominators[n].total * weight;
            UNROLL for (int e = 0; e < 4; e++) sums[e] += parts[n][e] * weight;
        }
    }
    return all;
}

// The whole block calls it, after its `finish`. A split may be `slices` blocks. Where there are more than `fan_in`
// splits, runs of so many are first joined into one more each, which come after the others.
template <class T, int AHEAD>
void join_splits(const Attention& a, const Job& job, int pairs, const Split& split, int slices = 1) {
    if (split.count == 1) return;
    const Sequence& s = job.sequence;
    const u32 runs = u32(split.count + a.fan_in - 1) / u32(a.fan_in), run = u32(split.number) / u32(a.fan_in);
    const u32 lines = least<i64>(pairs, s.queries * a.group - job.top), vectors = most(1LL, (a.v.dim + 3) / 4);
    int first = run * a.fan_in, count = least<int>(a.fan_in, split.count - first);
    u32* counters = a.counters + job.number * a.splits;
    if (!is_last_to_arrive(counters + run, count * slices)) return;
    for (Split target = {{}, int(a.splits + run), int(runs)};; target = UNSPLIT, first = a.splits, count = runs) {
        UNROLL_BY(1) for (u32 item = threadIdx.x; item < lines * vectors; item += blockDim.x) {
            const Pair pair = job.pair(item / vectors);
            const i64 channel = item % vectors * 4;
            Floats<4> sums{};
            const Denominator all = join<AHEAD>(a, a.partial(s, pair, first), count, channel, sums);
            store<T>(a, a.finish(s, pair, target, all, !channel), target, channel, sums);
        }
        if (target.count == 1 || !is_last_to_arrive(counters + runs, runs)) return;
    }
}
