// Merges the splits of attention.wgsl in their order. A thread has a vector of the output.
#include "arrays.wgsl"
#include "functions.wgsl"

fn run(group: u32) {
    let item = group * THREADS + thread;
    let number = item / p.vectors;
    if number >= p.rows { return; }
    let i = item - number * p.vectors;
    var row_max = 0u;
    var has_seen = false;
    for (var split = 0u; split < p.splits; split++) {
        let summary = load_parts(row(p.parts, number * p.splits + split), p.vectors);  // max, total and state
        has_seen |= summary.z > 0f;
        if summary.z == 2f { row_max = max(row_max, keys_of(summary).x); }
    }
    var sum = vec4(0f);
    var total = vec4(0f);
    for (var split = 0u; split < p.splits; split++) {
        let start = row(p.parts, number * p.splits + split);
        let summary = load_parts(start, p.vectors);
        let rescale = select(vec4(0f), exp_of_negative(summary.xxxx - from_keys(vec4(row_max))), summary.z == 2f);
        sum += load_parts(start, i) * rescale;
        total += summary.y * rescale;
    }
    store_out(row(p.out, number), i, select(vec4(0f), sum / total, has_seen));
}
