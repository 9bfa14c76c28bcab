// Ops on one element of each input. A thread has a few vectors, a block's width apart.
#include "arrays.cuh"

// In the order of _FUNCTIONS in elementwise.py. All but ADD are then multiplied by b, if there is one.
enum Function { IDENTITY, ADD, SILU, CLAMPED_SILU, GELU_TANH, GELU_ERF, SOFTCAP, SIGMOID, SOFTPLUS, RELU, RELU_SQUARED };

struct Repeated {};  // the type of a b that has one value for a whole row

constexpr int THREADS = 256, TURNS = 2;

// x / (1 + exp(-argument)). By this form, both activations keep their precision for negative x.
inline float gate(float x, float argument) { return x / (1 + expf(-argument)); }

template <class A, class B, class O, int V>
__global__ void __launch_bounds__(THREADS) elementwise(
    Rows as, Rows bs, Rows outs, i64 rows, i64 width, i64 function, float cap, float alpha, float up_offset
) {
    const i64 vectors = ceil_div(width, V);
    i64 row[TURNS], column[TURNS], end[TURNS];
    Floats<V> a[TURNS], b[TURNS];
    UNROLL for (int t = 0; t < TURNS; t++) {
        const i64 item = (block_number() * TURNS + t) * THREADS + threadIdx.x;
        row[t] = rows == 1 ? 0 : u64(item) / u64(vectors);
        column[t] = (item - row[t] * vectors) * V;
        end[t] = row[t] < rows ? width : 0;
    }
    Row a_rows[TURNS], b_rows[TURNS];
    UNROLL for (int t = 0; t < TURNS; t++) {
        a_rows[t] = as[row[t]];
        if constexpr (!is<B, None>) b_rows[t] = bs[row[t]];
    }
    UNROLL for (int t = 0; t < TURNS; t++) a[t] = a_rows[t].template load<A, V>(column[t], end[t]);
    UNROLL for (int t = 0; t < TURNS; t++) {
        if constexpr (is<B, Repeated>) {
            const float value = end[t] ? b_rows[t].setting(0) : 0;
            UNROLL for (int e = 0; e < V; e++) b[t][e] = value;
        } else if constexpr (!is<B, None>) {
            b[t] = b_rows[t].template load<B, V>(column[t], end[t]);
        }
    }

    auto apply = [&](auto f) {
        UNROLL for (int t = 0; t < TURNS; t++)
            UNROLL for (int e = 0; e < V; e++) a[t][e] = f(a[t][e]);
    };
    switch (function) {
        case SILU: apply([](float x) { return gate(x, x); }); break;
        case CLAMPED_SILU:  // comparisons let NaN through
            apply([=](float x) { return x = x > cap ? cap : x, gate(x, alpha * x); });
            if constexpr (!is<B, None>) {
                UNROLL for (Floats<V>& ups : b)
                    UNROLL for (float& up : ups.at) up = (up > cap ? cap : up < -cap ? -cap : up) + up_offset;
            }
            break;
        case GELU_TANH: apply([](float x) { return gate(x, x * (1.59576912f + 0.0713548163f * x * x)); }); break;
        case GELU_ERF: apply([](float x) { return x / 2 * (1 + erff(x * 0.707106781f)); }); break;
        case SIGMOID: apply([](float x) { return gate(1, x); }); break;
        case SOFTPLUS: apply([](float x) { return (x < 0 ? 0 : x) + log1pf(expf(-fabsf(x))); }); break;
        case RELU: apply([](float x) { return x < 0 ? 0 : x; }); break;
        case RELU_SQUARED: apply([](float x) { return x < 0 ? 0 : x * x; }); break;
        case SOFTCAP: apply([=](float x) { return cap * tanhf(x / cap); }); break;
    }
    UNROLL for (int t = 0; t < TURNS; t++) {
        if constexpr (!is<B, None>) {
            UNROLL for (int e = 0; e < V; e++) a[t][e] = function == ADD ? a[t][e] + b[t][e] : a[t][e] * b[t][e];
        }
        outs[row[t]].template store<O, V>(column[t], end[t], a[t]);
    }
}
