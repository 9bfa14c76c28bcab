// layer_norm. A team has a row, and reads it once if it fits the registers.
#include "teams.cuh"

// A power of two that brings a magnitude to where no sum of squares overflows or loses bits.
inline float prescale_for(float magnitude) {
    return magnitude > 0x1p80f ? 0x1p-90f : magnitude > 0x1p40f ? 0x1p-50f : magnitude > 0x1p-25f ? 1
         : magnitude > 0x1p-80f ? 0x1p60f : 0x1p120f;
}

// X, W and O are the types of x, the weight and the bias, and the output.
template <class X, class W, class O, int V, bool ACROSS>
__global__ void __launch_bounds__(512, 1) layer_norm(
    Rows xs, Row weight, Row bias, Rows outs, i64 rows, i64 width, float eps
) {
    const Share<V, ACROSS> share(rows, width);
    constexpr int HELD = Share<V, ACROSS>::HELD;
    const i64 end = share.end;
    const Row x = xs[share.row], out = outs[share.row];
    Floats<V> held[HELD];
    UNROLL for (int n = 0; n < HELD; n++) held[n] = x.load<X, V>(share.held(n), end);
    auto for_each_vector = [&](auto visit) {
        UNROLL for (int n = 0; n < HELD; n++)
            if (share.held(n) < end) visit(share.held(n), held[n]);
        share.for_the_rest([&](i64 i) { visit(i, x.load<X, V>(i, end)); });
    };
    auto reduced = [&](auto combine, auto term) {
        float result = 0;
        for_each_vector([&](i64, const Floats<V>& values) {
            UNROLL for (int e = 0; e < V; e++) result = combine(result, term(values[e]));
        });
        return share.reduce(result, combine);
    };

    const float prescale = prescale_for(fmaxf(reduced(Max(), [](float value) { return fabsf(value); }), sqrtf(eps)));
    const float mean = reduced(Sum(), [=](float value) { return value * prescale; }) / width;
    auto centered = [=](float value) { return value * prescale - mean; };
    const float squares = reduced(Sum(), [=](float value) { return centered(value) * centered(value); });
    const float scaled_eps = eps > 0 ? fmaxf(eps * prescale * prescale, 0x1p-126f) : 0;
    const float inverse = 1 / sqrtf(squares / width + scaled_eps);
    for_each_vector([&](i64 i, Floats<V> values) {
        const Floats<V> factors = weight.load<W, V>(i, weight ? end : 0), terms = bias.load<W, V>(i, bias ? end : 0);
        UNROLL for (int e = 0; e < V; e++)
            values[e] = centered(values[e]) * inverse * (weight ? factors[e] : 1) + terms[e];
        out.store<O, V>(i, end, values);
    });
}
