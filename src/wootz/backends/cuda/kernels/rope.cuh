// RoPE's arithmetic. An item is two vectors of a head: V pairs, or channels that pass through.
#pragma once
#include "arrays.cuh"

// `positions` has a row of one element for each head.
struct Rotation {
    Rows xs, cosines, sines, positions, outs;
    i64 heads, dim, pairs, max_positions;
};

// T is the type of both tables.
template <class X, class T, class O, int V, bool INTERLEAVED>
void rotate(const Rotation& r, i64 item) {
    const i64 per_head = ceil_div(r.dim, 2 * V), head = u64(item) / u64(per_head), dim = r.dim, pairs = r.pairs;
    if (head >= r.heads) return;
    const i64 pair = (item - head * per_head) * V, position = r.positions[head].index(0);
    const bool turns = pair < pairs, is_known = u64(position) < u64(r.max_positions);
    const i64 first = turns && !INTERLEAVED ? pair : 2 * pair, second = first + (turns && !INTERLEAVED ? pairs : V);

    const Row x = r.xs[head], out = r.outs[head];
    Floats<V> halves[2] = {x.load<X, V>(first, dim), x.load<X, V>(second, dim)};
    if (!is_known) {
        UNROLL for (int e = 0; e < V; e++) halves[0][e] = halves[1][e] = NOT_A_NUMBER;
    } else if (turns) {
        const Floats<V> cos = r.cosines[position].load<T, V>(pair, pairs);
        const Floats<V> sin = r.sines[position].load<T, V>(pair, pairs);
        UNROLL for (int e = 0; e < V; e++) {
            float& a = INTERLEAVED ? halves[2 * e / V][2 * e % V] : halves[0][e];
            float& b = INTERLEAVED ? halves[(2 * e + 1) / V][(2 * e + 1) % V] : halves[1][e];
            const float turned = a * cos[e] - b * sin[e];
            b = b * cos[e] + a * sin[e];
            a = turned;
        }
    }
    out.store<O, V>(first, dim, halves[0]);
    out.store<O, V>(second, dim, halves[1]);
}
