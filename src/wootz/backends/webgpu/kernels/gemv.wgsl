// A product for few rows. A workgroup streams some fours of the weight's rows past a band of x, and its threads take
// the chunks in turn. Only the outer loop is left to the compiler, since wgpu's guard against endless loops can keep it
// from unrolling one.
#include "product.wgsl"
#include "reduce.wgsl"

fn run(group: u32) {
    let job = job_of(group % p.jobs, {{ band }}u);
    let left = group / p.jobs * {{ 4 * fours }}u;
    if !has_work(job, left, {{ 4 * fours }}u) { return; }
    #for r in range(band)
    let x{{ r }} = x_row(job, {{ r }}u);
    var sums{{ r }}: array<vec4<f32>, {{ fours }}>;
    #endfor
    #for s in range(4 * fours)
    let weight{{ s }} = weight_start(weight_row(job, left + {{ s }}u));
    #endfor
    for (var k = thread * CHUNK; k < depth(job); k += THREADS * CHUNK) {
        #for s in range(4 * fours)
        let chunk{{ s }} = fetch(weight{{ s }}, k);
        #endfor
        #for n in range(4 if bits else 1)
        {
            #for r in range(band)
            let inputs{{ r }} = mat2x4(x_vector(x{{ r }}, k / 4u + {{ 2 * n }}u), x_vector(x{{ r }}, k / 4u + {{ 2 * n + 1 }}u));
            #endfor
            #for s in range(4 * fours)
            let values{{ s }} = octet(chunk{{ s }}, {{ n }}u);
            #for r in range(band)
            sums{{ r }}[{{ s // 4 }}][{{ s % 4 }}] = add_products(sums{{ r }}[{{ s // 4 }}][{{ s % 4 }}], inputs{{ r }}, values{{ s }});
            #endfor
            #endfor
        }
        #endfor
    }
    #for r in range(band)
    #for f in range(fours)
    sums{{ r }}[{{ f }}] = sum_of(sums{{ r }}[{{ f }}]);
    if thread == 0u { finish(job, {{ r }}u, left / 4u + {{ f }}u, sums{{ r }}[{{ f }}]); }
    #endfor
    #endfor
}

fn add_products(sum: f32, a: mat2x4<f32>, b: mat2x4<f32>) -> f32 {
    return sum{% for e in range(8) %} + a[{{ e // 4 }}][{{ e % 4 }}] * b[{{ e // 4 }}][{{ e % 4 }}]{% endfor %};
}
