// Reads q_lens on the device, so that a graph follows their changes. For each sequence, for the tokens after them, and
// for nothing, one thread lists the first job and the first token. The last word is 1 if the counts fit.
#include "arrays.wgsl"

fn run(group: u32) {
    let starts = p.starts.base / 4u;
    var tokens = 0u;
    for (var s = 0u; s < p.sequences && tokens <= p.queries; s++) {
        tokens += min(u32(index_q_lens(p.q_lens.base, s)), p.queries + 1u);  // a negative count is too many
    }
    let fits = tokens <= p.queries;
    var start = vec2(0u);
    for (var s = 0u; s <= p.sequences + 1u; s++) {
        starts_data[starts + 2u * s] = start.x;
        starts_data[starts + 2u * s + 1u] = start.y;
        var count = p.queries - start.y;
        if s < p.sequences { count = u32(index_q_lens(p.q_lens.base, s)) * u32(fits); }
        start += vec2((count * p.group + p.pairs - 1u) / p.pairs, count);
    }
    starts_data[starts + 2u * p.sequences + 4u] = u32(fits);
}
