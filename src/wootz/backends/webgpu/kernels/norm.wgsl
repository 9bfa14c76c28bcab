// rms_norm, add_rms_norm and layer_norm. A workgroup has a row. A thread keeps up to four vectors in registers, and
// finds any others in the cache.
//
// Fast math may fold any test for an overflow that has happened. So none happens: the row is first scaled by a power of
// two, which the bits of its largest element choose.
#include "arrays.wgsl"
#include "reduce.wgsl"

#set source = "sum" if "sum" in given else "x"
#macro each_vector()
    #for n in range(kept)
    if thread + {{ n }}u * THREADS < p.vectors {
        let i = thread + {{ n }}u * THREADS;
        let values = kept{{ n }};
        {{ caller() }}
    }
    #endfor
    #if has_more
    for (var i = thread + {{ kept }}u * THREADS; i < p.vectors; i += THREADS) {
        let values = load_{{ source }}({{ source }}, i);
        {{ caller() }}
    }
    #endif
#endmacro

fn power_of_two(exponent: i32) -> f32 { return bitcast<f32>((exponent + 127) << 23u); }

fn summed(number: u32, i: u32) -> vec4<f32> {
    #if "sum" in given
    return rounded_for_sum(load_x(row(p.x, number), i) + load_residual(row(p.residual, number), i));
    #else
    return load_x(row(p.x, number), i);
    #endif
}

fn run(group: u32) {
    if group >= p.rows { return; }
    let {{ source }} = row(p.{{ source }}, group);
    let out = row(p.out, group);
    // No store comes between these loads, so they are all under way at once.
    #for n in range(kept)
    var kept{{ n }} = vec4(0f);
    if thread + {{ n }}u * THREADS < p.vectors { kept{{ n }} = summed(group, thread + {{ n }}u * THREADS); }
    #endfor
    #if "sum" in given
    #if has_more
    for (var i = thread + {{ kept }}u * THREADS; i < p.vectors; i += THREADS) { store_sum(sum, i, summed(group, i)); }
    #endif
    #for n in range(kept)
    if thread + {{ n }}u * THREADS < p.vectors { store_sum(sum, thread + {{ n }}u * THREADS, kept{{ n }}); }
    #endfor
    #endif

    var sizes = vec4(0u);
    #call each_vector()
        sizes = max(sizes, size_bits(values));
    #endcall
    // The larger of that element and the root of eps becomes about 2^30, so an element that underflows does not matter.
    let exponent = max(max_of(vec4(largest(sizes))).x >> 23u, p.eps_exponent);
    let shift = min(30 + 127 - i32(exponent), 126);
    let prescale = power_of_two(shift);
    let eps = p.eps_fraction * power_of_two(max(2 * (i32(p.eps_exponent) - 127 + shift), -120));

    #set centered = "settled(values * prescale)"
    #if centers
    var sums = vec4(0f);
    #call each_vector()
        sums += {{ centered }};
    #endcall
    let mean = sum_of(vec4(total(sums))).x / f32(p.width);
    #set centered = "select(vec4(0f), settled(%s - mean), within(i, p.width))" % centered
    #endif
    var squares = vec4(0f);
    #call each_vector()
        let own = {{ centered }};
        squares += own * own;
    #endcall
    let scale = inverseSqrt(sum_of(vec4(total(squares))).x / f32(p.width) + eps);

    #call each_vector()
        var y = {{ centered }} * scale;
        #if "weight" in given and centers
        y *= load_weight(p.weight.base, i);
        #elif "weight" in given
        y = {{ "rounded(y, p.round_normed)" if "round_normed" in given else "y" }} * (load_weight(p.weight.base, i) + p.weight_offset);
        #endif
        store_out(out, i, y{{ " + load_bias(p.bias.base, i)" if "bias" in given else "" }});
    #endcall
}
