// Reads q_lens on the device, so that a graph follows their changes. For each sequence, for the tokens after them, and
// for nothing, one thread lists the first job, the first token, and the number of keys, or -1 if a length is out of range.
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
        var count = p.queries - start.y;
        var keys = 0u;
        if s < p.sequences {
            count = select(0u, u32(index_q_lens(p.q_lens.base, s)), fits);
            keys = u32(index_kv_lens(p.kv_lens.base, s));
        }
        starts_data[starts + 3u * s] = start.x;
        starts_data[starts + 3u * s + 1u] = start.y;
        starts_data[starts + 3u * s + 2u] = select(~0u, keys, fits && keys <= p.capacity);
        start += vec2((count * p.group + p.pairs - 1u) / p.pairs, count);
    }
}
