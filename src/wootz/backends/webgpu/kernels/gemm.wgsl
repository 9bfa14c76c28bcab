// linear for many rows. A workgroup has a 64 × 64 piece of the output, and a thread 4 × 4 of that. For each 32 of K,
// every thread stages eight values of x and eight of the weight, which fills the 16 KiB that every adapter has.
#include "product.wgsl"

var<workgroup> xs: array<array<vec4<f32>, 64>, 8>;
var<workgroup> weights: array<array<vec4<f32>, 64>, 8>;  // a thread's four rows lie 16 apart, in other banks

fn run(group: u32) {
    let job = job_of(group % p.jobs, 64u);
    let left = group / p.jobs * 64u;
    if !has_work(job, left, 64u) { return; }
    let line = thread / 4u;
    let n = thread % 4u;
    let x = x_row(job, line);
    let weight = weight_start(weight_row(job, left + line));
    let across = thread % 16u;
    let down = thread / 16u * 4u;

    var sums = mat4x4<f32>();
    for (var k = 0u; k < depth(job); k += 32u) {
        let column = k + 8u * n;
        var values = mat2x4<f32>();
        if column < p.stored { values = octet(fetch(weight, column / CHUNK * CHUNK), n); }
        #for side in (0, 1)
        xs[2u * n + {{ side }}u][line] = x_vector(x, column / 4u + {{ side }}u);
        weights[2u * n + {{ side }}u][line % 4u * 16u + line / 4u] = values[{{ side }}];
        #endfor
        workgroupBarrier();
        for (var i = 0u; i < 8u; i++) {
            let four = mat4x4(weights[i][across], weights[i][across + 16u], weights[i][across + 32u], weights[i][across + 48u]);
            #for r in range(4)
            sums[{{ r }}] += xs[i][down + {{ r }}u] * four;
            #endfor
        }
        workgroupBarrier();
    }
    #for r in range(4)
    finish(job, down + {{ r }}u, left / 4u + across, sums[{{ r }}]);
    #endfor
}
