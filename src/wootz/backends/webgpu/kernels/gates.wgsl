// Gathers the numbers that recurrence.wgsl needs for each token and head, which saves it bindings and serial work.
#include "arrays.wgsl"
#include "functions.wgsl"
#include "reduce.wgsl"

#if "beta" in given
// The delta rule has the decay, beta, and the factors of k and q. A workgroup has one head of a token.
fn run(group: u32) {
    let token = group / p.heads;
    let head = group % p.heads;
    if token >= p.tokens { return; }
    var factors = vec2(1f);
    #if "eps" in given
    var squares = vec4(0f);
    for (var i = thread; i < p.depth_vectors; i += THREADS) {
        let k = load_k(at(p.k, 0u, token, head / p.group), i);
        let q = load_q(at(p.q, 0u, token, head / p.group), i);
        squares += vec4(dot(k, k), dot(q, q), 0f, 0f);
    }
    factors = inverseSqrt(sum_of(squares).xy + p.eps);
    #endif
    let decay = exp_of(vec4(number_g(row(p.g, token), head))).x;
    if thread == 0u { store_gates(p.gates.base, group, vec4(decay, number_beta(row(p.beta, token), head), factors)); }
}
#else
// The scan has the decay, dt and d. A thread has one head of a token.
fn run(group: u32) {
    let item = group * THREADS + thread;
    let head = item % p.heads;
    if item / p.heads >= p.tokens { return; }
    let dt = number_dt(row(p.dt, item / p.heads), head);
    let decay = exp_of(vec4(dt * number_a(p.a.base, head))).x;
    store_gates(p.gates.base, item, vec4(decay, dt, {{ "number_d(p.d.base, head)" if "d" in given else "0f" }}, 0f));
}
#endif
