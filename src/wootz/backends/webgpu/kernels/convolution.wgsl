// causal_conv1d. A thread takes a vector of channels through a sequence's tokens, so the output may replace x.
#include "spans.wgsl"

const TAPS = {{ taps }}u;

fn run(group: u32) {
    let sequence = group / p.slices;
    if sequence >= p.spans { return; }
    let span = span_of(sequence);
    let i = group % p.slices * THREADS + thread;
    if i >= p.vectors || span.first == span.end { return; }
    if !span.is_run {
        for (var t = span.first; t < span.end; t++) { store_out(row(p.out, t), i, span.filling); }
        return;
    }

    var weights: array<vec4<f32>, TAPS>;
    var inputs: array<vec4<f32>, TAPS>;  // the oldest first
    for (var j = 0u; j < TAPS; j++) {
        weights[j] = vec4(
            #for e in range(4)
            number_weight(row(p.weight, min(4u * i + {{ e }}u, p.channels - 1u)), j),
            #endfor
        );
        if j > 0u { inputs[j] = load_state(at(p.state, 0u, span.slot, j - 1u), i); }
    }
    let bias = {{ "load_bias(p.bias.base, i)" if "bias" in given else "vec4(0f)" }};
    var next = load_x(row(p.x, span.first), i);
    for (var t = span.first; t < span.end; t++) {
        var y = next * weights[TAPS - 1u] + bias;
        for (var j = 1u; j < TAPS; j++) {
            inputs[j - 1u] = inputs[j];
            y += inputs[j] * weights[j - 1u];
        }
        inputs[TAPS - 1u] = next;
        next = load_x(row(p.x, min(t + 1u, span.end - 1u)), i);
        store_out(row(p.out, t), i, {{ "y * sigmoid(y)" if activation else "y" }});
    }
    for (var j = 1u; j < TAPS; j++) { store_state(at(p.state, 0u, span.slot, j - 1u), i, inputs[j]); }
}
