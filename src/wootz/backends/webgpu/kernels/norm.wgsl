// rms_norm and add_rms_norm. A workgroup has a row, which its second pass finds in the cache.
#include "arrays.wgsl"
#include "reduce.wgsl"

// For a usual row, one whose squares overflow, and one whose squares underflow.
const PRESCALES = vec4(1f, 0x1p-90f, 0x1p90f, 0f);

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
        #for e in range(4)
        let scaled{{ e }} = values[{{ e }}] * PRESCALES;
        squares += scaled{{ e }} * scaled{{ e }};
        #endfor
    }
    let means = sum_of(squares) / p.width + vec4(p.eps, p.shrunk_eps, p.grown_eps, 0f);
    let bits = size_bits(means).x;
    let chosen = select(select(0u, 2u, bits < bitcast<u32>(0x1p-100f)), 1u, bits > bitcast<u32>(0x1p120f));
    let scale = inverseSqrt(means[chosen]);
    for (var i = thread; i < p.vectors; i += THREADS) {
        var y = {{ "load_sum(sum, i)" if "sum" in given else "load_x(x, i)" }} * PRESCALES[chosen] * scale;
        #if "weight" in given
        y = rounded(y, p.round_normed) * (load_weight(p.weight.base, i) + p.weight_offset);
        #endif
        store_out(out, i, y);
    }
}
