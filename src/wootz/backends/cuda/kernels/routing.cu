// route and weighted_sum.
#include "ranking.cuh"

struct Routing {
    i64 experts, top_k, groups, top_groups, is_sigmoid, normalize;
};

// The best of the keys that rank below `limit`. The whole warp calls it.
inline Key best_below(Key limit, const Key* keys, i64 count) {
    Key best = 0;
    for (i64 i = lane(); i < count; i += WARP)
        if (keys[i] < limit) best = most(best, keys[i]);
    return reduce_lanes(best, WARP, Best());
}

// A block is one warp, and has a row. `all_keys` has room for each row's experts and groups.
__global__ void __launch_bounds__(WARP) route(
    Rows all_logits, Row bias, Rows all_ids, Rows all_weights, Key* all_keys, Routing r, i64 rows, float scale
) {
    const i64 row = block_number();
    if (row >= rows) return;
    const Row logits = all_logits[row], ids = all_ids[row], weights = all_weights[row];
    Key *keys = all_keys + row * (r.experts + r.groups), *group_keys = keys + r.experts;

    float max = -INFINITE, sum = 0;
    UNROLL_BY(4) for (i64 e = lane(); e < r.experts; e += WARP) max = fmaxf(max, logits.number(e));
    max = reduce_lanes(max, WARP, Max());
    auto unnormalized = [&](i64 e) {
        return r.is_sigmoid ? 1 / (1 + expf(-logits.number(e))) : expf(logits.number(e) - max);
    };
    UNROLL_BY(4) for (i64 e = lane(); e < r.experts; e += WARP) sum += unnormalized(e);
    sum = reduce_lanes(sum, WARP, Sum());
    // A NaN among the scores has reached the sum, and so reaches every weight.
    auto score = [&](i64 e) { return unnormalized(e) / (r.is_sigmoid ? 1 : sum); };
    auto biased = [&](i64 e) { return ranked(score(e) + (bias ? bias.number(e) : 0)); };
    // Both scores rise with the logit, which tells experts apart even where their scores round to 0 or 1.
    for (i64 e = lane(); e < r.experts; e += WARP) keys[e] = key_of(bias ? biased(e) : ranked(logits.number(e)), e);

    if (r.top_groups < r.groups) {
        const i64 size = r.experts / r.groups;
        for (i64 group = 0; group < r.groups; group++) {
            __syncthreads();
            const Key first = best_below(~0ULL, keys + group * size, size);
            const Key second = best_below(first, keys + group * size, size);
            const float both = biased(id_of(first)) + (second ? biased(id_of(second)) : 0);
            if (!lane()) group_keys[group] = key_of(ranked(both), group);
        }
        __syncthreads();
        Key last = ~0ULL;
        for (i64 place = 0; place < r.top_groups; place++) last = best_below(last, group_keys, r.groups);
        for (i64 e = lane(); e < r.experts; e += WARP)
            if (group_keys[e / size] < last) keys[e] = 0;
    }

    Key chosen = ~0ULL;
    for (i64 place = 0; place < r.top_k; place++) {
        chosen = best_below(chosen, keys, r.experts);
        if (place % WARP == lane()) ids.set_index(place, id_of(chosen));
    }
    float total = 0;
    for (i64 place = lane(); place < r.top_k; place += WARP) total += score(ids.index(place));
    total = sum != sum ? sum : r.normalize ? reduce_lanes(total, WARP, Sum()) : 1;
    for (i64 place = lane(); place < r.top_k; place += WARP) weights.set(place, score(ids.index(place)) / total * scale);
}

// A thread has a vector of a token's result. `xs` is [token, expert, channel].
template <class X, class O, int V>
__global__ void __launch_bounds__(256) weighted_sum(Heads xs, Rows weights, Rows outs, i64 tokens, i64 count, i64 width) {
    const i64 vectors = width / V, token = u64(thread_number()) / u64(vectors);
    if (token >= tokens) return;
    const i64 i = (thread_number() - token * vectors) * V;
    const Row own = weights[token];
    Floats<V> sums = {};
    UNROLL_BY(4) for (i64 k = 0; k < count; k++) {
        const Floats<V> values = xs.at(0, token, k).load<X, V>(i, width);
        const float weight = own.number(k);
        UNROLL for (int e = 0; e < V; e++) sums[e] += values[e] * weight;
    }
    outs[token].store<O, V>(i, width, sums);
}
