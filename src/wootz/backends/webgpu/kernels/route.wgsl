// route. A workgroup has a row, and for it a word of `keys` for each expert and each group of experts.
#include "ranking.wgsl"
#include "functions.wgsl"

var<private> logits: u32;  // where the row begins
var<private> row_max: f32;
var<private> row_sum: f32;

fn logit_of(expert: u32) -> vec4<f32> { return vec4(number_logits(logits, expert)); }

fn score_of(expert: u32) -> vec4<f32> {
    return {{ "exp_of_negative(logit_of(expert) - row_max) / row_sum" if score == "softmax" else "sigmoid(logit_of(expert))" }};
}

fn biased(expert: u32) -> vec4<f32> { return score_of(expert){{ " + number_bias(p.bias.base, expert)" if "bias" in given else "" }}; }

// The highest rank below the previous one, among `count` keys from `first` on. A thread reads only keys that it wrote.
fn next_best(first: u32, count: u32, previous: Rank) -> Rank {
    var best = Rank();
    for (var i = thread; i < count; i += THREADS) {
        let rank = Rank(keys_data[first + i], ~i);
        if is_below(rank, previous) { best = higher(best, rank); }
    }
    return highest(best, best).xy;
}

fn run(group: u32) {
    if group >= p.rows { return; }
    logits = row(p.logits, group);
    let keys = p.keys.base / 4u + group * (p.experts + p.groups);
    var tops = vec4(0u);  // of the logits' keys, and of whether one is NaN
    for (var e = thread; e < p.experts; e += THREADS) {
        tops = max(tops, vec4(keys_of(logit_of(e)).x, u32(is_nan(logit_of(e)).x), 0u, 0u));
    }
    tops = max_of(tops);
    #if score == "softmax"
    row_max = from_keys(tops).x;
    var sums = vec4(0f);
    for (var e = thread; e < p.experts; e += THREADS) { sums += exp_of_negative(logit_of(e) - row_max); }
    row_sum = sum_of(sums).x;
    #endif

    #if "top_groups" in given
    let size = p.experts / p.groups;
    let group_keys = keys + p.experts;
    for (var g = thread; g < p.groups; g += THREADS) {
        var best = vec2(0u);
        for (var e = g * size; e < (g + 1u) * size; e++) {
            let key = ranked(biased(e)).x;
            best = vec2(max(best.x, key), max(best.y, min(best.x, key)));
        }
        let two = from_keys(best.xyxy);
        keys_data[group_keys + g] = ranked(two + select(0f, two.y, size > 1u)).x;
    }
    storageBarrier();
    var last_group = Rank(~0u);
    for (var n = 0u; n < p.top_groups; n++) { last_group = next_best(group_keys, p.groups, last_group); }
    #endif

    // Both scores rise with the logit, which tells experts apart even where their scores round to 0 or 1.
    for (var e = thread; e < p.experts; e += THREADS) {
        var key = ranked({{ "biased" if "bias" in given else "logit_of" }}(e)).x;
        #if "top_groups" in given
        if is_below(Rank(keys_data[group_keys + e / size], ~(e / size)), last_group) { key = 0u; }
        #endif
        keys_data[keys + e] = key;
    }
    let ids = row(p.ids, group);
    var chosen = Rank(~0u);
    for (var n = 0u; n < p.top_k; n++) {
        chosen = next_best(keys, p.experts, chosen);
        if n % THREADS == thread { store_word_ids(ids, n, ~chosen.y); }
    }

    var chosen_sum = vec4(1f);
    if p.normalize == 1u {
        var own = vec4(0f);
        for (var n = thread; n < p.top_k; n += THREADS) { own += score_of(bits_of_ids(ids, n).x); }
        chosen_sum = sum_of(own);
    }
    for (var n = thread; n < p.top_k; n += THREADS) {
        let weight = settled(score_of(bits_of_ids(ids, n).x) / chosen_sum) * p.scale;
        store_word_weights(row(p.weights, group), n, select(to_float32(weight).x, NAN, tops.y == 1u));
    }
}
