// linear for few rows. A workgroup streams four rows of the weight past a band of x; its threads take the chunks in turn.
#include "product.wgsl"
#include "reduce.wgsl"

fn run(group: u32) {
    let bands = (p.m + {{ band - 1 }}u) / {{ band }}u;
    let top = group % bands * {{ band }}u;
    let left = group / bands * 4u;
    if left >= p.n { return; }
    // Past an edge the last row is read again, and its sums are dropped.
    #for r in range(band)
    let x{{ r }} = row(p.x, min(top + {{ r }}u, p.m - 1u));
    var sums{{ r }} = vec4(0f);
    #endfor
    for (var k = thread * CHUNK; k < p.stored; k += THREADS * CHUNK) {
        #for s in range(4)
        let chunk{{ s }} = fetch(min(left + {{ s }}u, p.n - 1u), k);
        #endfor
        for (var n = 0u; n < CHUNK / 8u; n++) {
            #for s in range(4)
            let values{{ s }} = octet(chunk{{ s }}, n);
            #endfor
            #for side in (0, 1)
            let weights{{ side }} = mat4x4(values0[{{ side }}], values1[{{ side }}], values2[{{ side }}], values3[{{ side }}]);
            #for r in range(band)
            sums{{ r }} += x_vector(x{{ r }}, k / 4u + 2u * n + {{ side }}u) * weights{{ side }};
            #endfor
            #endfor
        }
    }
    #for r in range(band)
    sums{{ r }} = sum_of(sums{{ r }});
    if thread == 0u { finish(top + {{ r }}u, left / 4u, sums{{ r }}); }
    #endfor
}
