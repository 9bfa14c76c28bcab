// weighted_sum. A thread has a vector of the output.
#include "arrays.wgsl"

fn run(group: u32) {
    let item = group * THREADS + thread;
    let token = item / p.vectors;
    if token >= p.tokens { return; }
    let i = item - token * p.vectors;
    var sum = vec4(0f);
    for (var n = 0u; n < p.top_k; n++) {
        sum += load_x(at(p.x, 0u, token, n), i) * number_weights(row(p.weights, token), n);
    }
    store_out(row(p.out, token), i, sum);
}
