// Finds the sequence that a job of attention belongs to. Lengths are read on the device, so a graph follows them.
#pragma once
#include "teams.cuh"

// A number that the planner knows, so that dividing by it is one product. Exact while (dividend + 1) × value ≤ 2^64.
struct Divisor {
    i64 value;
    u64 inverse;  // (2^64 - 1) / value

    operator i64() const { return value; }
    i64 into(i64 dividend) const { return __umul64hi(dividend + 1, inverse); }
};

struct Sequence {
    i64 number, first_token, queries;  // it has no queries where there is no such job
    i64 keys;                          // -1 if a length is out of range
    i64 job;                           // the one that was asked for, counted from the sequence's first
};

struct Lengths {
    Row q_lens, kv_lens;
    i64 sequences, capacity;
    i64 queries;  // of each sequence; with `q_lens`, of all together
    Divisor jobs;  // of each sequence, without `q_lens`

    i64 keys_of(i64 number) const {
        if (number >= sequences) return 0;
        const i64 keys = kv_lens ? kv_lens.index(number) : capacity;
        return u64(keys) <= u64(capacity) ? keys : -1;
    }

    // The whole warp calls it. `jobs_of` tells how many jobs so many queries make. Tokens after the last sequence's
    // count as one more sequence, without keys.
    template <class JobsOf>
    Sequence find(i64 job, JobsOf jobs_of) const {
        if (!q_lens) {
            const i64 number = jobs.into(job);
            return {number, 0, queries, keys_of(number), job - number * jobs};
        }
        // Each lane counts a run of sequences, and then the warp divides the run that has the job.
        i64 first = 0, last = sequences, token = 0;
        UNROLL_BY(1) for (bool is_all = true;; is_all = false) {
            const i64 run = u64(last - first + WARP - 1) / WARP, start = first + lane() * run;
            Counts own{};
            UNROLL_BY(1) for (i64 s = start; s < least(start + run, last); s++) {
                const i64 tokens = least<u64>(q_lens.index(s), queries + 1);  // a negative count is too many
                own = own + Counts{tokens, jobs_of(tokens)};
            }
            Counts earlier{}, all = own;
            UNROLL for (int bit = 1; bit < WARP; bit *= 2) {
                const Counts other = exchange(all, bit);
                if (lane() & bit) earlier = earlier + other;
                all = all + other;
            }
            if (is_all && (all.tokens > queries || job >= all.jobs)) {
                // If the counts do not fit, no token has a known sequence.
                const bool fits = all.tokens <= queries;
                if (!fits) all = {};
                const i64 rest = queries - all.tokens, later = job - all.jobs;
                return {sequences, all.tokens, later < jobs_of(rest) ? rest : 0, fits ? 0 : -1, later};
            }
            const int owner = reduce_lanes(u64(job - earlier.jobs) < u64(own.jobs) ? lane() : 0, WARP, Sum());
            earlier = from_lane(earlier, owner);
            first += owner * run, last = least(first + run, last), token += earlier.tokens, job -= earlier.jobs;
            if (run == 1) return {first, token, from_lane(own.tokens, owner), keys_of(first), job};
        }
    }

    struct Counts {
        i64 tokens, jobs;
        Counts operator+(Counts other) const { return {tokens + other.tokens, jobs + other.jobs}; }
    };
};
