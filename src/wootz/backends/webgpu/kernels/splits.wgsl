// Folds the splits of attention.wgsl in their order, and then the sink. A thread has a vector of the output.
#include "arrays.wgsl"
#include "functions.wgsl"

fn run(group: u32) {
    let item = group * THREADS + thread;
    let number = item / max(1u, p.vectors);
    if number >= p.rows { return; }
    let i = item - number * max(1u, p.vectors);
    #if "sinks" in given
    let sink = vec4(number_sinks(p.sinks.base, number % p.heads));
    let is_spare = load_parts(row(p.parts, number * p.splits), p.vectors).w > 0f;
    let has_sink = keys_of(sink).x != MINUS_INFINITY_KEY && !is_spare;
    #else
    let sink = vec4(0f);
    let has_sink = false;
    #endif
    var row_max = select(0u, keys_of(sink).x, has_sink);
    var has_seen = has_sink;
    for (var split = 0u; split < p.splits; split++) {
        let summary = load_parts(row(p.parts, number * p.splits + split), p.vectors);  // max, total and state
        has_seen |= summary.z > 0f;
        if summary.z == 2f { row_max = max(row_max, keys_of(summary).x); }
    }
    let top = from_keys(vec4(row_max));
    var sum = vec4(0f);
    var total = vec4(0f);
    for (var split = 0u; split < p.splits; split++) {
        let start = row(p.parts, number * p.splits + split);
        let summary = load_parts(start, p.vectors);
        let rescale = select(vec4(0f), exp_of_negative(summary.xxxx - top), summary.z == 2f);
        sum += load_parts(start, i) * rescale;
        total += summary.y * rescale;
    }
    if has_sink { total += exp_of_negative(sink - top); }
    if i < p.vectors { store_out(row(p.out, number), i, select(vec4(0f), sum / total, has_seen)); }
    #if "lse" in given
    let lse = select(minus_infinity(), unless_nan(total, top + log(total)), has_seen);
    if i == 0u { store_word_lse(row(p.lse, number), 0u, to_float32(lse).x); }
    #endif
}
