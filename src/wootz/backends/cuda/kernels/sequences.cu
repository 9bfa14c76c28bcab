// Reads q_lens on the device, so that a graph follows their changes. One warp; a lane has a run of sequences.
#include "attention.cuh"

inline i64 sum_of_earlier_lanes(i64 value) {
    i64 earlier = 0;
    for (int bit = 1; bit < WARP; bit *= 2) {
        const i64 other = exchange(value, bit);
        earlier += threadIdx.x & bit ? other : 0;
        value += other;
    }
    return earlier;
}

__global__ void list_starts(Attention a, Row q_lens) {
    const i64 run = ceil_div(a.sequences, WARP), first = threadIdx.x * run, last = least(first + run, a.sequences);
    i64 tokens = 0, jobs = 0;
    for (i64 s = first; s < last; s++) {
        const i64 queries = least<u64>(q_lens.index(s), a.queries + 1);  // a negative count is too many
        tokens += queries;
        jobs += a.jobs_of(queries);
    }
    // If the counts do not fit, no token has a known sequence.
    const bool fits = reduce_lanes(tokens, WARP, Sum()) <= a.queries;
    i64 job = sum_of_earlier_lanes(fits ? jobs : 0), token = sum_of_earlier_lanes(fits ? tokens : 0);
    for (i64 s = first; s < last; s++) {
        const i64 queries = fits ? q_lens.index(s) : 0;
        a.starts[s] = {job, token, a.keys_of(s)};
        job += a.jobs_of(queries);
        token += queries;
    }
    if (threadIdx.x == WARP - 1) {
        a.starts[a.sequences] = {job, token, fits ? 0 : -1};
        a.starts[a.sequences + 1] = {job + a.jobs_of(a.queries - token), a.queries, 0};
    }
}
