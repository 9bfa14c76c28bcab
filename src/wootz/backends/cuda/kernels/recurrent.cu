// causal_conv1d, gated_delta_rule and ssm_scan. A block has a piece of one sequence's state, which it keeps in
// registers while it takes that sequence's tokens in order.
#include "teams.cuh"

constexpr int THREADS = 128;

// A sequence's rows. Without a slot, they get `filler`.
struct Span {
    i64 first, end, slot;
    float filler;
};

// The indices are read on the device, so that a graph follows their changes.
struct Sequences {
    Row q_lens, slots;
    i64 batch, tokens, states;

    // The whole block calls it. Sequence number `batch` stands for the rows past the others'.
    Span find(i64 sequence) const {
        const Team<> team;
        const i64 slot = sequence == batch ? -1 : slots ? slots.index(sequence) : sequence;
        auto length = [&](i64 s) -> i64 { return q_lens ? least<u64>(q_lens.index(s), tokens + 1) : 1; };
        i64 first = 0, total = 0;
        bool is_shared = false;
        for (i64 other = team.rank; other < batch; other += team.size) {
            first += other < sequence ? length(other) : 0, total += length(other);
            is_shared |= slots && other != sequence && slots.index(other) == slot;
        }
        first = team.reduce(first, Sum()), total = team.reduce(total, Sum());
        is_shared = __syncthreads_or(is_shared);
        if (total > tokens) return {0, sequence == batch ? tokens : 0, -1, NOT_A_NUMBER};  // or a length is negative
        if (sequence == batch) return {total, tokens, -1, 0};
        return {first, first + length(sequence), is_shared || u64(slot) >= u64(states) ? -1 : slot, NOT_A_NUMBER};
    }
};

// A thread has a channel, and W is the number of taps.
template <int W>
__global__ void __launch_bounds__(THREADS) causal_conv1d(
    Rows xs, Rows weights, Heads state, Row bias, Rows outs, Sequences sequences, i64 channels, i64 has_silu
) {
    constexpr int TURN = 16;  // tokens that are loaded at once: the output may be x, so no load can pass a store
    const i64 pieces = ceil_div(channels, THREADS), sequence = block_number() / pieces;
    if (sequence > sequences.batch) return;
    const Span span = sequences.find(sequence);
    const i64 c = block_number() % pieces * THREADS + threadIdx.x;
    if (c >= channels) return;
    if (span.slot < 0) {
        for (i64 t = span.first; t < span.end; t++) outs[t].set(c, span.filler);
        return;
    }
    float taps[W], window[W], inputs[TURN];
    UNROLL for (int j = 0; j < W; j++) taps[j] = weights[c].number(j);
    UNROLL for (int j = 1; j < W; j++) window[j] = state.at(0, span.slot, j - 1).element<float>(c);
    const float offset = bias ? bias.number(c) : 0;
    for (i64 first = span.first; first < span.end; first += TURN) {
        UNROLL for (int t = 0; t < TURN; t++) inputs[t] = first + t < span.end ? xs[first + t].number(c) : 0;
        UNROLL for (int t = 0; t < TURN; t++) {
            if (first + t >= span.end) break;
            float y = 0;
            UNROLL for (int j = 0; j < W; j++) y += taps[j] * (window[j] = j + 1 < W ? window[j + 1] : inputs[t]);
            y += offset;
            outs[first + t].set(c, has_silu ? y / (1 + expf(-y)) : y);
        }
    }
    UNROLL for (int j = 1; j < W; j++) state.at(0, span.slot, j - 1).element<float>(c) = window[j];
}

// Both other ops add `key ⊗ something` to a decayed matrix, and read it with a query. For the scan these are b and c.
struct Recurrence {
    Heads queries, keys, values, state, outs;  // the state is [slot, head, key channel, value channel]
    Rows steps, betas;                         // g and beta, or dt
    Row rates, skips;                          // the scan's a and d
    i64 heads, key_heads, key_dim, value_dim, normalize;
};

// A value channel's column of the state changes on its own. PARTS lanes share one, with EACH key channels each.
template <bool IS_DELTA_RULE, int PARTS, int EACH>
__global__ void __launch_bounds__(THREADS) recurrence(
    Recurrence r, Sequences sequences, float scale, float norm_eps
) {
    constexpr int COLUMNS = THREADS / PARTS, DIM = PARTS * EACH;
    constexpr int TURN = DIM <= 256 ? 16 : 4096 / DIM;  // tokens that pass through shared memory at once
    struct Token {
        Floats<4> vectors[2][PARTS][EACH / 4 + 1];  // the key and the query; the padding spreads parts over the banks
        float values[COLUMNS], decay, gain;
    };
    __shared__ Token tokens[TURN];

    const i64 pieces = ceil_div(r.value_dim, COLUMNS), sequence = block_number() / pieces / r.heads;
    if (sequence > sequences.batch) return;
    const Span span = sequences.find(sequence);
    const i64 head = block_number() / pieces % r.heads, key_head = head / (r.heads / r.key_heads);
    const i64 first_column = block_number() % pieces * COLUMNS, column = first_column + threadIdx.x / PARTS;
    const int part = threadIdx.x % PARTS;
    const bool has_column = column < r.value_dim, writes = has_column && !part;
    if (span.slot < 0) {
        for (i64 t = span.first; writes && t < span.end; t++) r.outs.at(0, t, head).set(column, span.filler);
        return;
    }
    auto for_each_cell = [&](auto visit) {
        UNROLL for (int i = 0; i < EACH; i++)
            if (has_column && i * PARTS + part < r.key_dim)
                visit(i, r.state.at(span.slot, head, i * PARTS + part).template element<float>(column));
    };
    float s[EACH] = {};
    for_each_cell([&](int i, float& cell) { s[i] = cell; });
    const float skip = r.skips ? r.skips.number(head) : 0;

    // A warp brings a token into shared memory.
    auto stage = [&](i64 t, Token& token) {
        constexpr int PER_LANE = (DIM + WARP - 1) / WARP;
        float own[2][PER_LANE];
        UNROLL for (int which = 0; which < 2; which++)
            UNROLL for (int n = 0; n < PER_LANE; n++) {
                const Row row = (which ? r.queries : r.keys).at(0, t, key_head);
                own[which][n] = n * WARP + lane() < r.key_dim ? row.number(n * WARP + lane()) : 0;
            }
        const bool has_value = lane() < COLUMNS && first_column + lane() < r.value_dim;
        const float value = has_value ? r.values.at(0, t, head).number(first_column + lane()) : 0;
        const float step = r.steps[t].number(head), gain = IS_DELTA_RULE ? r.betas[t].number(head) : step;
        UNROLL for (int which = 0; which < 2; which++) {
            float squares = 0;
            UNROLL for (float channel : own[which]) squares += channel * channel;
            const float inverse = r.normalize ? 1 / sqrtf(reduce_lanes(squares, WARP, Sum()) + norm_eps) : 1;
            UNROLL for (int n = 0; n < PER_LANE; n++)
                if (const int d = n * WARP + lane(); d < DIM)
                    token.vectors[which][d % PARTS][d / PARTS / 4][d / PARTS % 4] = own[which][n] * inverse;
        }
        if (lane() < COLUMNS) token.values[lane()] = value;
        if (!lane()) token.decay = expf(IS_DELTA_RULE ? step : step * r.rates.number(head)), token.gain = gain;
    };
    auto dot_with_state = [&](const Floats<4>* vector) {
        Floats<4> sums = {};
        UNROLL for (int i = 0; i < EACH; i++) sums[i % 4] += vector[i / 4][i % 4] * s[i];
        return reduce_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]), PARTS, Sum());
    };

    for (i64 first = span.first; first < span.end; first += TURN) {
        const int count = least<i64>(TURN, span.end - first);
        __syncthreads();
        for (int t = threadIdx.x / WARP; t < count; t += THREADS / WARP) stage(first + t, tokens[t]);
        __syncthreads();
        for (int t = 0; t < count; t++) {
            const Token& token = tokens[t];
            const Floats<4>* key = token.vectors[0][part];
            const float value = token.values[threadIdx.x / PARTS];
            UNROLL for (float& cell : s) cell *= token.decay;
            const float change = token.gain * (IS_DELTA_RULE ? value - dot_with_state(key) : value);
            UNROLL for (int i = 0; i < EACH; i++) s[i] += key[i / 4][i % 4] * change;
            const float y = dot_with_state(token.vectors[1][part]) * scale;
            if (writes) r.outs.at(0, first + t, head).set(column, r.skips ? y + skip * value : y);
        }
    }
    for_each_cell([&](int i, float& cell) { cell = s[i]; });
}
