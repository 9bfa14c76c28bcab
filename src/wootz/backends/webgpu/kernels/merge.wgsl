// Merges the splits of attention.wgsl in their order. A thread has a vector of the output.
#include "arrays.wgsl"
#include "functions.wgsl"

fn run(group: u32) {
    let item = group * THREADS + thread;
    let number = item / p.vectors;
    if number >= p.rows { return; }
    let i = item - number * p.vectors;
    var peak = 0u;
    var has_seen = false;
    for (var split = 0u; split < p.splits; split++) {
        let summary = load_parts(row(p.parts, number * p.splits + split), p.vectors);  // peak, total and state
        has_seen |= summary.z > 0f;
        if summary.z == 2f { peak = max(peak, keys_of(summary).x); }
    }
    var sum = vec4(0f);
    var total = vec4(0f);
    for (var split = 0u; split < p.splits; split++) {
        let start = row(p.parts, number * p.splits + split);
        let summary = load_parts(start, p.vectors);
        let fading = select(vec4(0f), decay(summary.xxxx - from_keys(vec4(peak))), summary.z == 2f);
        sum += load_parts(start, i) * fading;
        total += summary.y * fading;
    }
    store_out(row(p.out, number), i, select(vec4(0f), sum / total, has_seen));
}
