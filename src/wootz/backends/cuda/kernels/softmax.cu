// softmax and log_softmax. A team has a row, and reads it once if it fits the registers.
#include "teams.cuh"

template <class X, class O, int V, bool ACROSS>
__global__ void __launch_bounds__(512, 1) softmax(Rows xs, Rows outs, i64 rows, i64 width, i64 logarithmic) {
    const Share<V, ACROSS> share(rows, width);
    constexpr int HELD = Share<V, ACROSS>::HELD;
    const i64 end = share.end;
    const Row x = xs[share.row], out = outs[share.row];

    Floats<V> held[HELD];
    UNROLL for (int n = 0; n < HELD; n++) held[n] = x.load<X, V>(share.held(n), end);
    auto for_each = [&](auto visit) {
        UNROLL for (int n = 0; n < HELD; n++)
            if (share.held(n) < end) visit(share.held(n), held[n]);
        share.for_the_rest([&](i64 i) { visit(i, x.load<X, V>(i, end)); });
    };

    float row_max = -INFINITE, total = 0;
    for_each([&](i64, const Floats<V>& values) {
        UNROLL for (int e = 0; e < V; e++) row_max = fmaxf(row_max, values[e]);
    });
    row_max = share.reduce(row_max, Max());
    for_each([&](i64, const Floats<V>& values) {
        UNROLL for (int e = 0; e < V; e++) total += expf(values[e] - row_max);
    });
    total = share.reduce(total, Sum());

    const float inverse = 1 / total, logarithm = logf(total);
    for_each([&](i64 i, Floats<V> values) {
        UNROLL for (int e = 0; e < V; e++)
            values[e] = logarithmic ? values[e] - row_max - logarithm : expf(values[e] - row_max) * inverse;
        out.store<O, V>(i, end, values);
    });
}
