// rms_norm and add_rms_norm. A workgroup has a row, which its second pass finds in the cache.
#include "arrays.wgsl"
#include "reduce.wgsl"

fn run(group: u32) {
    if group >= p.rows { return; }
    let x = row(p.x, group);
    let out = row(p.out, group);
    #if "sum" in given
    let residual = row(p.residual, group);
    let sum = row(p.sum, group);
    #endif
    var squares = vec4(0f);
    for (var i = thread; i < p.vectors; i += THREADS) {
        #if "sum" in given
        let values = rounded_for_sum(load_x(x, i) + load_residual(residual, i));
        store_sum(sum, i, values);
        #else
        let values = load_x(x, i);
        #endif
        squares += values * values;
    }
    let scale = inverseSqrt(total(sum_of(squares)) / p.width + p.eps);
    for (var i = thread; i < p.vectors; i += THREADS) {
        var y = {{ "load_sum(sum, i)" if "sum" in given else "load_x(x, i)" }} * scale;
        #if "weight" in given
        y = rounded(y, p.round_normed) * (load_weight(p.weight.base, i) + p.weight_offset);
        #endif
        store_out(out, i, y);
    }
}
