// merge_attention.
#include "attention.cuh"

// A team within a warp has a row. Only its first thread touches the logarithms, since `lse` may be one of them.
template <class T, int V>
__global__ void __launch_bounds__(128) merge_attention(
    Rows out_a, Rows lse_a, Rows out_b, Rows lse_b, Rows out, Rows lse, i64 rows, i64 dim
) {
    const Team<> team;
    Floats<2> weights{};
    if (team.row < rows && !team.rank) {
        const float logs[2] = {lse_a[team.row].number(0), lse_b[team.row].number(0)}, top = fmaxf(logs[0], logs[1]);
        UNROLL for (int i = 0; i < 2; i++) weights[i] = logs[i] == -INFINITE ? UNSEEN : expf(logs[i] - top);
        const Denominator both = {top, weights[0] + weights[1]};
        lse[team.row].element<float>(0) = both.lse();
        UNROLL for (int i = 0; i < 2; i++) weights[i] = is_unseen(weights[i]) ? UNSEEN : weights[i] / both.total;
    }
    weights = from_lane(weights, threadIdx.y * team.size % WARP);
    if (team.row >= rows) return;
    const Row a = out_a[team.row], b = out_b[team.row], merged = out[team.row];
    for (i64 i = team.rank * V; i < dim; i += team.size * V) {
        Floats<V> values = a.load<T, V>(i, is_unseen(weights[0]) ? 0 : dim);
        const Floats<V> others = b.load<T, V>(i, is_unseen(weights[1]) ? 0 : dim);
        UNROLL for (int e = 0; e < V; e++) values[e] = values[e] * fabsf(weights[0]) + others[e] * fabsf(weights[1]);
        merged.store<T, V>(i, dim, values);
    }
}
