// The two ends of out[M, N] = x[M, K] weight[N, K]^T + bias.
#include "arrays.wgsl"
#include "matrices.wgsl"

// Past the row's end, zeros.
fn x_vector(start: u32, i: u32) -> vec4<f32> {
    return select(vec4(0f), load_x(start, min(i, p.vectors - 1u)), i < p.vectors);
}

// Four adjacent outputs of a row.
fn finish(number: u32, i: u32, sums: vec4<f32>) {
    if number < p.m && 4u * i < p.n {
        store_out(row(p.out, number), p.first + i, sums{{ " + load_bias(p.bias.base, p.first + i)" if "bias" in given else "" }});
    }
}
