// What the attention kernels share. Dense keys are a cache with one page for each sequence.
#pragma once
#include "sequences.cuh"

struct Keys { i64 first, last; };
struct Pair { i64 token, head; };

// A run of a sequence's pairs that share a KV head. Past the last pair, that one is computed again and dropped.
struct Job {
    Sequence sequence;
    Divisor group;
    i64 kv_head, top;
    i64 number, split;

    bool has(int line) const { return top + line < sequence.queries * group; }

    Pair pair(int line) const {
        const i64 number = least(top + line, sequence.queries * group - 1), token = group.into(number);
        return {token, kv_head * group + number - token * group};
    }
};

inline float capped(float score, float cap) { return cap ? cap * tanhf(score / cap) : score; }

// The weight of a key that is not seen. It adds nothing, and a sum keeps this sign only while no key has been seen.
constexpr float UNSEEN = -0.0f;
inline bool is_unseen(float weight) { return __float_as_uint(weight) == 0x80000000; }
inline float no_total(const Sequence& s) { return s.keys < 0 ? NOT_A_NUMBER : UNSEEN; }

// What to take off scores with this max: while all are -inf, their weights are 0 and not NaN.
inline float shift_for(float row_max) { return row_max == -INFINITE ? 0 : row_max; }
inline float weight_of(float score, float row_max) { return expf(score - shift_for(row_max)); }

// A softmax's denominator is `total` times exp(`row_max`).
struct alignas(8) Denominator {
    float row_max, total;

    float inverse() const { return is_unseen(total) ? 0 : 1 / total; }
    float lse() const { return is_unseen(total) ? -INFINITE : total ? row_max + logf(total) : NOT_A_NUMBER; }
};

// Where a pair's weighted sums of values go, and what they are multiplied by first.
struct Result {
    Row row;
    float factor;
};

struct Slot { i64 page, offset; };

// The keys or the values.
struct Cache {
    Heads rows;
    Heads scales;  // of int8 rows; else null
    i64 dim, run;  // so many channels share a scale

    // Eight channels, as Row::fetch gives them. Only `Any` reads int8.
    template <class T>
    Packet<T, 8> fetch(Slot slot, i64 head, i64 channel, bool wanted) const {
        const Row row = rows.at(slot.page, slot.offset, head);
        const i64 end = wanted ? dim : 0;
        if constexpr (is<T, Any>) {
            if (scales.first) {
                const Row own = scales.at(slot.page, slot.offset, head);
                Floats<8> values{};
                i64 number = u64(channel) / u64(run);
                UNROLL for (int e = 0; e < 8; e++) {
                    number += channel + e == (number + 1) * run;
                    if (channel + e < end) values[e] = row.element<i8>(channel + e) * own.element<float>(number);
                }
                return Packet<Any, 8>::of(values);
            }
        }
        return row.fetch<T, 8>(channel, end);
    }
};

// Tiles of keys start at a multiple of this, so that with the usual sizes of pages a warp's rows lie on one page.
constexpr int ALIGNED_KEYS = 16;
inline i64 first_tile(Keys keys) { return keys.first & -ALIGNED_KEYS; }

// The keys of one of the blocks among which a job is split.
struct Split {
    Keys keys;
    int number, count;
};
constexpr Split UNSPLIT = {{}, 0, 1};

struct Attention {
    Heads q;
    Cache k, v;
    Heads out, lse;
    Heads mask;        // [sequence, query, head, key]
    Heads page_table;  // [sequence, 1, 1, page]
    Row sinks;
    Lengths lengths;
    i64 pages;
    Divisor page_size, kv_heads, group;
    i64 causal, window;
    i64 jobs;         // or at least as many
    Divisor splits;   // of a job's keys, at most
    i64 unsplit;      // so many keys are not worth splitting
    i64 fan_in;       // a block joins at most so many splits
    Heads partials;   // float32 [sequence, query, head, split × partial_width()]
    u32* counters;    // [job, KV head, split]

    // The whole warp calls it. Blocks are numbered through the KV heads, the splits, and then backwards through the
    // jobs: late queries see the most keys, so they start first.
    Job job_of(i64 block, int pairs) const {
        const i64 share = kv_heads.into(block), turn = splits.into(share);
        auto jobs_of = [&](i64 queries) { return i64(u64(queries * group + pairs - 1) / pairs); };
        const Sequence s = turn < jobs ? lengths.find(jobs - 1 - turn, jobs_of) : Sequence{};
        const i64 kv_head = block - share * kv_heads;
        return {s, group, kv_head, s.job * pairs, turn * kv_heads + kv_head, share - turn * splits};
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

    // The keys that any of a job's pairs can see.
    Keys visible(const Job& job, int pairs) const {
        return {visible(job.sequence, job.pair(0).token).first, visible(job.sequence, job.pair(pairs - 1).token).last};
    }

    // Splits take whole tiles, so a short context has few. A block whose number is not below the count has no work.
    Split split_of(const Job& job, Keys keys, int tile) const {
        if (splits == 1 || keys.last - keys.first <= unsplit) return {keys, int(job.split), 1};
        const i64 base = first_tile(keys), tiles = u64(keys.last - base + tile - 1) / tile;
        auto start = [&](i64 number) { return base + (tiles < splits ? number : splits.into(tiles * number)) * tile; };
        const Keys own = {most(start(job.split), keys.first), least(start(job.split + 1), keys.last)};
        return {own, int(job.split), int(least<i64>(splits, tiles))};
    }

    // Where key j and its value lie.
    Slot slot_of(const Sequence& s, i64 j) const {
        if (!page_table.first) return {s.number, j};
        const i64 entry = page_size.into(j);
        return {page_table.at(s.number, 0, 0).index(entry), j - entry * page_size};
    }

    bool holds(Slot slot) const { return u64(slot.page) < u64(pages); }

    // A split leaves its Denominator, and 16 bytes on its sums, padded to whole vectors.
    i64 partial_width() const { return 4 + (v.dim + 3) / 4 * 4; }
    Row partial(const Sequence& s, Pair pair, i64 split) const {
        return query(partials, s, pair).moved(4 * split * partial_width() + 16);
    }
    static Denominator& denominator_of(Row partial) { return *(Denominator*)(partial.data - 16); }

    // Ends a pair's softmax over a split. Of the threads that share the pair, one `leads`.
    Result finish(const Sequence& s, Pair pair, const Split& split, Denominator own, bool leads) const {
        if (split.count > 1) {
            const Row row = partial(s, pair, split.number);
            if (leads) denominator_of(row) = own;
            return {row, 1};
        }
        float factor = 1;
        const float sink = sinks && s.number < lengths.sequences ? sinks.number(pair.head) : -INFINITE;
        if (sink != -INFINITE) {
            const float row_max = fmaxf(own.row_max, sink);
            factor = weight_of(own.row_max, row_max);
            own = {row_max, own.total * factor + weight_of(sink, row_max)};
        }
        if (leads && lse.first) query(lse, s, pair).element<float>(0) = own.lse();
        return {query(out, s, pair), factor * own.inverse()};
    }
};
