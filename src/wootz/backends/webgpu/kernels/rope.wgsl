// rope. A thread has a vector of `a`: four first channels of pairs, two interleaved pairs, or four that pass through.
#include "arrays.wgsl"

fn run(group: u32) {
    let item = group * THREADS + thread;
    let head = item / p.vectors;
    if head >= p.heads { return; }
    let i = item - head * p.vectors;
    let position = u32(index_positions(row(p.positions, head), 0u));
    let is_known = position < p.max_positions;
    var a = load_a(row(p.a, head), i);
    #if "b" in given
    let b = load_b(row(p.b, head), i);
    let cosine = load_cos(row(p.cos, position), i);
    let sine = load_sin(row(p.sin, position), i);
    store_out_b(row(p.out_b, head), i, select(not_a_number(), b * cosine + a * sine, is_known));
    a = a * cosine - b * sine;
    #elif "cos" in given
    let cosines = load_cos(row(p.cos, position), i / 2u);
    let sines = load_sin(row(p.sin, position), i / 2u);
    let sine = select(sines.xxyy, sines.zzww, i % 2u == 1u);
    a = a * select(cosines.xxyy, cosines.zzww, i % 2u == 1u) + vec4(-a.y, a.x, -a.w, a.z) * sine;
    #endif
    store_out_a(row(p.out_a, head), i, select(not_a_number(), a, is_known));
}
