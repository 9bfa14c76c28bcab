// sample. A workgroup has a row, and for it `stride` words each of `keys` and `survivors`.
#include "ranking.wgsl"
#include "functions.wgsl"

var<private> keys: u32;  // where the row's begin
var<private> survivors: u32;
var<private> best: Rank;
var<private> temperature: f32;
var<workgroup> piece_sums: array<f32, THREADS>;

// As int32, which a move then widens.
fn answer(number: u32, id: u32) {
    if thread == 0u { out_data[p.out.base / 4u + number] = id; }
}

fn rank_of(id: u32) -> Rank { return Rank(keys_data[keys + id], ~id); }
fn logit_of(key: u32) -> f32 { return from_keys(vec4(key)).x; }

fn weight(rank: Rank) -> f32 {
    if rank.x == best.x { return 1f; }
    if rank.x == MINUS_INFINITY_KEY || best.x == (SIGN | INFINITY) { return 0f; }
    return exp_of_negative(vec4((logit_of(rank.x) - logit_of(best.x)) / temperature)).x;
}

// Of the ranks from `lowest` up: the last of the fewest best whose number, or weight, reaches `count` or `amount`.
// This bisects instead of sorting. Each thread keeps a list of its ids still in question, so passes get cheaper.
fn cut(lowest: Rank, count: u32, amount: f32, weighs: bool) -> Rank {
    var low = lowest;
    var high = best;
    var wanted = amount;
    var wanted_count = count;
    var end = p.size;
    for (var turn = 0u; is_below(low, high); turn++) {
        // Halving the logits' range drops more ids than halving the keys', so the first turns try that.
        var pivot = Rank(keys_of(vec4(logit_of(low.x) / 2f + logit_of(high.x) / 2f)).x, 0u);
        if turn >= 8u || pivot.x <= low.x || pivot.x > high.x { pivot.x = high.x - (high.x - low.x) / 2u; }
        if low.x == high.x { pivot.y = high.y - (high.y - low.y) / 2u; }
        var above = 0f;
        var count_above = 0u;
        var lowest_above = Rank();  // as its complement
        var highest_below = Rank();
        var kept = thread;
        for (var i = thread; i < end; i += THREADS) {
            let id = select(survivors_data[survivors + i], i, turn == 0u);
            let rank = rank_of(id);
            if is_below(rank, low) || is_below(high, rank) { continue; }
            survivors_data[survivors + kept] = id;
            kept += THREADS;
            if is_below(rank, pivot) {
                highest_below = higher(highest_below, rank);
            } else {
                lowest_above = higher(lowest_above, ~rank);
                if weighs { above += weight(rank); } else { count_above++; }
            }
        }
        end = kept;
        if weighs { above = sum_of(vec4(above)).x; } else { count_above = count_of(vec4(count_above)).x; }
        let ends = highest(lowest_above, highest_below);
        if select(count_above >= wanted_count, above >= wanted, weighs) {
            low = ~ends.xy;
        } else {
            high = ends.zw;
            wanted -= above;
            wanted_count -= count_above;
        }
    }
    return low;
}

fn kept_weight(id: u32, low: Rank, min_p: f32) -> f32 {
    if is_below(rank_of(id), low) { return 0f; }
    let own = weight(rank_of(id));
    return select(0f, own, own >= min_p);
}

// The id at which the running weight, in order of id, passes the share u of all. Each thread weighs a piece of the
// range in which it lies, and the piece that holds it becomes the next range.
fn draw(low: Rank, min_p: f32, u: f32) -> u32 {
    var first = 0u;
    var end = p.size;
    var goal = -1f;
    while end - first > 1u {
        let piece = (end - first + THREADS - 1u) / THREADS;
        var weight_sum = 0f;
        for (var id = first + thread * piece; id < min(first + (thread + 1u) * piece, end); id++) {
            weight_sum += kept_weight(id, low, min_p);
        }
        workgroupBarrier();
        piece_sums[thread] = weight_sum;
        goal = select(goal, u * sum_of(vec4(weight_sum)).x, goal < 0f);
        // Sums round differently in each round, so the last piece with any weight takes what is left over.
        var chosen = 0u;
        var before = 0f;
        var running = 0f;
        for (var other = 0u; other < THREADS && running <= goal; other++) {
            if piece_sums[other] > 0f {
                chosen = other;
                before = running;
            }
            running += piece_sums[other];
        }
        goal -= before;
        first += chosen * piece;
        end = min(first + piece, end);
    }
    return first;
}

fn high_product(a: u32, b: u32) -> u32 {
    let lows = (a & 0xFFFFu) * vec2(b & 0xFFFFu, b >> 16u);
    let middle = (a >> 16u) * (b & 0xFFFFu) + (lows.x >> 16u);
    return (a >> 16u) * (b >> 16u) + (middle >> 16u) + (((middle & 0xFFFFu) + lows.y) >> 16u);
}

// Philox-4x32-10, as in core/philox.py.
fn random(seed: vec2<u32>, step_number: vec2<u32>, number: u32) -> f32 {
    var key = seed;
    var c = vec4(step_number, number, 0u);
    for (var turn = 0; turn < 10; turn++) {
        let highs = vec2(high_product(0xCD9E8D57u, c.z), high_product(0xD2511F53u, c.x)) ^ c.yw ^ key;
        c = vec4(highs.x, 0xCD9E8D57u * c.z, highs.y, 0xD2511F53u * c.x);
        key += vec2(0x9E3779B9u, 0xBB67AE85u);
    }
    return f32(c.x) * 0x1p-32f;
}

// The row's options lie side by side, as two words each. One that is absent has the kind ABSENT.
const ABSENT = 99u;

fn option_bits(number: u32, which: u32) -> vec2<u32> {
    let word = row(p.options, number) / 4u + 2u * which;
    return vec2(options_data[word], options_data[word + 1u]);
}

fn run(group: u32) {
    if group >= p.rows { return; }
    let number = p.first + group;
    #for name, default, if_nan in (("temperature", "1f", "0f"), ("top_p", "1f", "1f"), ("min_p", "0f", "0f"), ("repetition_penalty", "1f", "1f"))
    let {{ name }}_bits = option_bits(number, {{ order.index(name) }}u);
    let own_{{ name }} = select(as_number({{ name }}_bits, p.{{ name }}), {{ default }}, p.{{ name }} == ABSENT);
    let given_{{ name }} = select(own_{{ name }}, {{ if_nan }}, is_nan(vec4(own_{{ name }})).x);
    #endfor
    #for name in ("top_k", "seed", "step")
    let given_{{ name }} = select(option_bits(number, {{ order.index(name) }}u), vec2(0u), p.{{ name }} == ABSENT);
    #endfor
    keys = p.keys.base / 4u + group * p.stride;
    survivors = p.survivors.base / 4u + group * p.stride;

    let start = row(p.logits, number);
    for (var i = thread; 4u * i < p.size; i += THREADS) {
        let own = ranked(load_logits(start, i));
        #for e in range(4)
        keys_data[keys + 4u * i + {{ e }}u] = own[{{ e }}];
        #endfor
    }
    storageBarrier();
    #if "history" in given
    // An id that repeats is given the same value again.
    for (var i = thread; i < p.history_size && given_repetition_penalty > 0f; i += THREADS) {
        let id = u32(index_history(row(p.history, number), i));
        if id < p.size {
            let logits = from_keys(ranked(load_logits(start, id / 4u)));
            let changed = select(logits * given_repetition_penalty, logits / given_repetition_penalty, logits > vec4(0f));
            keys_data[keys + id] = ranked(changed)[id % 4u];
        }
    }
    storageBarrier();
    #endif

    var worst = Rank();  // as its complement
    for (var id = thread; id < p.size; id += THREADS) {
        best = higher(best, rank_of(id));
        worst = higher(worst, ~rank_of(id));
    }
    let ends = highest(best, worst);
    best = ends.xy;
    // A float64 too small for float32 is still no 0: ties are then drawn among.
    let is_tiny = p.temperature == FLOAT64 && any(temperature_bits != vec2(0u)) && temperature_bits.y < 896u << 20u;
    temperature = select(given_temperature, 0x1p-126f, is_tiny);
    if keys_of(vec4(temperature)).x - (SIGN + 1u) >= INFINITY || best.x == MINUS_INFINITY_KEY {
        answer(number, ~best.y);
        return;
    }

    var low = ~ends.zw;
    let top_k = u32(as_index(given_top_k, p.top_k));
    if 0u < top_k && top_k < p.size { low = cut(low, top_k, 0f, false); }
    if given_top_p < 1f {
        var weight_sum = 0f;
        for (var id = thread; id < p.size; id += THREADS) { weight_sum += kept_weight(id, low, 0f); }
        low = cut(low, 0u, given_top_p * sum_of(vec4(weight_sum)).x, true);
    }
    let u = random(given_seed, given_step, number * p.seed_is_shared);
    answer(number, draw(low, min(given_min_p, 1f), u));
}
