// rope. A thread has two vectors of a head: V pairs, or channels that pass through.
#include "arrays.cuh"

// `positions` has a row of one element for each head. T is the type of both tables.
template <class X, class T, class O, int V, bool INTERLEAVED>
__global__ void __launch_bounds__(256) rope(
    Rows xs, Rows cosines, Rows sines, Rows positions, Rows outs, i64 heads, i64 dim, i64 pairs, i64 max_positions
) {
    const i64 per_head = ceil_div(dim, 2 * V), head = u64(thread_number()) / u64(per_head);
    if (head >= heads) return;
    const i64 pair = (thread_number() - head * per_head) * V, position = positions[head].index(0);
    const bool turns = pair < pairs, is_known = u64(position) < u64(max_positions);
    const i64 first = turns && !INTERLEAVED ? pair : 2 * pair, second = first + (turns && !INTERLEAVED ? pairs : V);

    const Row x = xs[head], out = outs[head];
    Floats<V> halves[2] = {x.load<X, V>(first, dim), x.load<X, V>(second, dim)};
    if (!is_known) {
        UNROLL for (int e = 0; e < V; e++) halves[0][e] = halves[1][e] = NOT_A_NUMBER;
    } else if (turns) {
        const Floats<V> cos = cosines[position].load<T, V>(pair, pairs), sin = sines[position].load<T, V>(pair, pairs);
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
