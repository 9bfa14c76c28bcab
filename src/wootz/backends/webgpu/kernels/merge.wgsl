// merge_attention. A workgroup has a row.
#include "arrays.wgsl"
#include "functions.wgsl"

fn run(group: u32) {
    if group >= p.rows { return; }
    let logs = vec2(number_lse_a(row(p.lse_a, group), 0u), number_lse_b(row(p.lse_b, group), 0u)).xyxy;
    storageBarrier();  // the lse may take the place of one of these
    let keys = keys_of(logs);
    let is_empty = keys == vec4(MINUS_INFINITY_KEY);
    let top = from_keys(max(keys, keys.yxyx));
    let shifted = logs - top;
    let weights = select(exp_of_negative(shifted), vec4(0f), is_empty);
    let shares = weights / (weights.x + weights.y);
    for (var i = thread; i < p.vectors; i += THREADS) {
        let a = select(load_out_a(row(p.out_a, group), i) * shares.x, vec4(0f), is_empty.x);
        let b = select(load_out_b(row(p.out_b, group), i) * shares.y, vec4(0f), is_empty.y);
        store_out(row(p.out, group), i, a + b);
    }
    let lse = select(top + softplus(settled(shifted) + settled(shifted).yxyx), minus_infinity(), all(is_empty));
    if thread == 0u { store_word_lse(row(p.lse, group), 0u, to_float32(lse).x); }
}
