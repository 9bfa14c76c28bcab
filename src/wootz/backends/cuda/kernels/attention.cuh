// What the attention kernels share. Dense keys are a cache with one page for each sequence.
#pragma once
#include "teams.cuh"

// Where a sequence starts, when sequences differ in their number of queries.
struct Start { i64 job, token, keys; };

struct Sequence {
    i64 number, first_token, queries;
    i64 keys;  // -1 if a length is out of range
    i64 job;   // the one that was asked for, counted from the sequence's first
};

struct Keys { i64 first, last; };
struct Pair { i64 token, head; };

// A run of a sequence's pairs that share a KV head. Past the last pair, that one is computed again and dropped.
struct Job {
    Sequence sequence;
    i64 kv_head, group, top;

    bool has(int line) const { return top + line < sequence.queries * group; }

    Pair pair(int line) const {
        const i64 number = least(top + line, sequence.queries * group - 1), token = u64(number) / u64(group);
        return {token, kv_head * group + number - token * group};
    }
};

struct Attention {
    Heads q, k, v, out;
    Heads mask;        // [sequence, query, head, key]
    Heads page_table;  // [sequence, 1, 1, page]
    Row kv_lens;
    Start* starts;     // of each sequence, of the tokens after them, and of nothing; else null
    i64 sequences, capacity;
    i64 queries;       // of each sequence; with `starts`, of all together
    i64 pages, page_size, kv_heads, group, dim;
    i64 causal, window;
    i64 jobs;          // or at least as many
    i64 per_query, per_job;  // a query has so many rows of work, and a job takes so many

    i64 jobs_of(i64 count) const { return ceil_div(count * per_query, per_job); }

    i64 keys_of(i64 number) const {
        if (number >= sequences) return 0;
        const i64 keys = kv_lens ? kv_lens.index(number) : capacity;
        return u64(keys) <= u64(capacity) ? keys : -1;
    }

    // A sequence without queries where there is no such job.
    Sequence sequence_of(i64 job) const {
        if (job >= (starts ? starts[sequences + 1].job : jobs)) return {};
        if (!starts) {
            const i64 each = jobs_of(queries), number = job / each;
            return {number, 0, queries, keys_of(number), job - number * each};
        }
        i64 low = 0, high = sequences;
        while (low < high) {
            const i64 middle = (low + high + 1) / 2;
            if (starts[middle].job <= job) low = middle;
            else high = middle - 1;
        }
        const Start start = starts[low];
        return {low, start.token, starts[low + 1].token - start.token, start.keys, job - start.job};
    }

    // Numbered through the KV heads and then backwards: late queries see the most keys, so they start first.
    Job job_of(i64 number, int pairs) const {
        const i64 turn = number / kv_heads;
        const Sequence s = turn < jobs ? sequence_of(jobs - 1 - turn) : Sequence{};
        return {s, number % kv_heads, group, s.job * pairs};
    }

    Row query(const Heads& array, const Sequence& s, Pair pair) const {
        return array.at(s.number, s.first_token + pair.token, pair.head);
    }

    // The keys that query t can see, but for the mask.
    Keys visible(const Sequence& s, i64 t) const {
        const i64 last = most(0LL, causal ? s.keys - s.queries + t + 1 : s.keys);
        return {most(0LL, last - window), last};
    }

    bool allows(const Sequence& s, Pair pair, i64 key) const {
        return !mask.first || mask.at(s.number, pair.token, pair.head).element<i8>(key);
    }

    // Finds a key and its value. False if their page is out of range.
    bool locate(const Sequence& s, i64 j, i64 kv_head, Row& key, Row& value) const {
        i64 page = s.number;
        if (page_table.first) {
            const i64 entry = u64(j) / u64(page_size);
            page = page_table.at(s.number, 0, 0).index(entry);
            j -= entry * page_size;
        }
        key = k.at(page, j, kv_head);
        value = v.at(page, j, kv_head);
        return u64(page) < u64(pages);
    }
};

inline float capped(float score, float cap) { return cap ? cap * tanhf(score / cap) : score; }

// The weight of a key that is not seen. It adds nothing, and a sum keeps this sign only while no key has been seen.
constexpr float UNSEEN = -0.0f;
inline bool is_unseen(float weight) { return __float_as_uint(weight) == 0x80000000; }

// What to take off scores with this max: while all are -inf, their weights are 0 and not NaN.
inline float shift_for(float row_max) { return row_max == -INFINITE ? 0 : row_max; }
inline float weight_of(float score, float row_max) { return expf(score - shift_for(row_max)); }
inline float no_total(const Sequence& s) { return s.keys < 0 ? NOT_A_NUMBER : UNSEEN; }
inline float mean(float sum, float total) { return is_unseen(total) ? 0 : sum / total; }
