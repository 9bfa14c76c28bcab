// Ops on one element of each input. A thread has a vector.
#include "arrays.wgsl"
#include "functions.wgsl"

fn run(group: u32) {
    let item = group * THREADS + thread;
    let number = item / p.vectors;
    if number >= p.rows { return; }
    let i = item - number * p.vectors;
    var y = load_a(row(p.a, number), i);
    #if function == "silu"
    y *= sigmoid(y);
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

    #set operator = "+" if function == "add" else "*"
    #if "b" in given
    y {{ operator }}= load_b(row(p.b, number), i);
    #elif "repeated" in given
    y {{ operator }}= vec4(as_number(bits_of_repeated(row(p.repeated, number), 0u), p.repeated.kind));
    #endif
    store_out(row(p.out, number), i, y);
}
