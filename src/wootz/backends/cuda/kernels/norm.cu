// rms_norm and add_rms_norm. A team has a row, and reads it once if it fits the registers.
#include "teams.cuh"

// A row whose squares overflow or underflow is scaled by this, or its inverse. It is read only once, so the squares
// are summed at all three scales.
constexpr float RESCALE = 0x1p90f;

struct Squares {
    float plain, shrunk, grown;
    Squares operator+(Squares other) const { return {plain + other.plain, shrunk + other.shrunk, grown + other.grown}; }
};

// X, R, W and O are the types of x, the residual and its sum, the weight, and the output.
template <class X, class R, class W, class O, int V, bool ACROSS>
__global__ void __launch_bounds__(512, 1) rms_norm(
    Rows xs, Rows residuals, Row weight, Rows outs, Rows sums, i64 rows, i64 width,
    float eps, float weight_offset, i64 round_normed
) {
    const Share<V, ACROSS> share(rows, width);
    constexpr int HELD = Share<V, ACROSS>::HELD;
    constexpr bool ADDS = !is<R, None>;
    const i64 end = share.end;
    const Row x = xs[share.row], out = outs[share.row];
    const Row residual = ADDS ? residuals[share.row] : x, sum = ADDS ? sums[share.row] : x;

    auto summed = [&](i64 i) {
        Floats<V> values = x.load<X, V>(i, end);
        if constexpr (ADDS) {
            values = Sum()(values, residual.load<R, V>(i, end));
            if constexpr (is<R, Any>) values[0] = rounded(sum.type, values[0]);
            else values = Packet<R, V>::of(values).widen();
        }
        return values;
    };
    Squares squares = {};
    auto count = [&](i64 i, const Floats<V>& values) {
        if constexpr (ADDS) sum.store<R, V>(i, end, values);
        UNROLL for (int e = 0; e < V; e++) {
            const float shrunk = values[e] * (1 / RESCALE), grown = values[e] * RESCALE;
            squares = squares + Squares{values[e] * values[e], shrunk * shrunk, grown * grown};
        }
    };
    // An output may be an input, so no load can pass a store: the loads come first.
    Floats<V> held[HELD];
    UNROLL for (int n = 0; n < HELD; n++) held[n] = summed(share.held(n));
    UNROLL for (int n = 0; n < HELD; n++) count(share.held(n), held[n]);
    share.for_the_rest([&](i64 i) { count(i, summed(i)); });

    squares = share.reduce(squares, Sum());
    const float mean = squares.plain / width + eps;
    const float prescale = mean > 0x1p120f ? 1 / RESCALE : mean < 0x1p-100f ? RESCALE : 1;
    const float total = prescale < 1 ? squares.shrunk : prescale > 1 ? squares.grown : squares.plain;
    const float scale = 1 / sqrtf(total / width + eps * prescale * prescale);
    auto normed = [&](Floats<V> values) {
        UNROLL for (int e = 0; e < V; e++) values[e] = values[e] * prescale * scale;
        if (round_normed != F32) {
            UNROLL for (int e = 0; e < V; e++) values[e] = rounded(Type(round_normed), values[e]);
        }
        return values;
    };
    auto weighted = [&](i64 i, Floats<V> values) {
        const Floats<V> factors = weight.load<W, V>(i, weight ? end : 0);
        UNROLL for (int e = 0; e < V; e++) values[e] *= factors[e] + weight_offset;  // 0 + 1 without a weight
        return values;
    };
    UNROLL for (int n = 0; n < HELD; n++) held[n] = normed(held[n]);
    UNROLL for (int n = 0; n < HELD; n++) held[n] = weighted(share.held(n), held[n]);
    UNROLL for (int n = 0; n < HELD; n++) out.store<O, V>(share.held(n), end, held[n]);
    share.for_the_rest([&](i64 i) {
        if constexpr (ADDS) out.store<O, V>(i, end, weighted(i, normed(sum.load<R, V>(i, end))));
        else out.store<O, V>(i, end, weighted(i, normed(x.load<X, V>(i, end))));
    });
}
