// softmax and log_softmax. A workgroup has a row.
#include "arrays.wgsl"
#include "functions.wgsl"
#include "reduce.wgsl"

fn run(group: u32) {
    if group >= p.rows { return; }
    let x = row(p.x, group);
    let out = row(p.out, group);
    var keys = vec4(0u);
    for (var i = thread; i < p.vectors; i += THREADS) {
        keys = select(keys, max(keys, keys_of(load_x(x, i))), within(i, p.width));
    }
    let row_max = from_keys(vec4(largest(max_of(keys))));
    var sums = vec4(0f);
    for (var i = thread; i < p.vectors; i += THREADS) {
        sums += select(vec4(0f), exp_of_negative(load_x(x, i) - row_max), within(i, p.width));
    }
    let sum = vec4(total(sum_of(sums)));
    for (var i = thread; i < p.vectors; i += THREADS) {
        let shifted = settled(load_x(x, i) - row_max);
        let y = {{ "shifted - log(sum)" if logarithmic else "exp_of_negative(shifted) / sum" }};
        store_out(out, i, unless_nan(sum, y));
    }
}
