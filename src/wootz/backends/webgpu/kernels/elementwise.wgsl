// Ops on one element of each input. A thread has a vector.
#include "arrays.wgsl"
#include "functions.wgsl"

fn run(group: u32) {
    let item = group * THREADS + thread;
    let number = item / p.vectors;
    if number >= p.rows { return; }
    let i = item - number * p.vectors;
    var y = load_a(row(p.a, number), i);
    #if "limit" in given
    y = unless_nan(y, min(y, vec4(p.limit)));
    #endif
    #if function == "silu"
    y *= sigmoid({{ "p.alpha * y" if "alpha" in given else "y" }});
    #elif function == "tanh"
    y *= sigmoid(y * (1.59576912f + 0.0713548163f * y * y));
    #elif function == "none"
    y *= normal_cdf(y);
    #elif function == "sigmoid"
    y = sigmoid(y);
    #elif function == "softplus"
    y = softplus(y);
    #elif function == "relu"
    y = relu(y);
    #elif function == "relu_squared"
    y = relu(y) * relu(y);
    #elif function == "softcap"
    y = softcap(y, p.cap);
    #endif

    #if "b" in given or "repeated" in given
    var b = {{ "load_b(row(p.b, number), i)" if "b" in given else "vec4(number_repeated(row(p.repeated, number), 0u))" }};
    #if "limit" in given
    b = unless_nan(b, clamp(b, vec4(-p.limit), vec4(p.limit)));
    #endif
    #if "up_offset" in given
    b += p.up_offset;
    #endif
    y {{ "+" if function == "add" else "*" }}= b;
    #endif
    store_out(row(p.out, number), i, y);
}
