// write_kv. A block has a token.
#include "rope.cuh"
#include "teams.cuh"

// New keys or values, and where they go.
struct Written {
    Heads source, cache;
    Heads scales;  // of an int8 cache; else null
    i64 dim, run;  // so many channels share a scale
};

// Eight lanes have a run of channels.
inline void quantize(const Written& w, i64 token, i64 heads, i64 page, i64 offset) {
    constexpr int LANES = 8;
    constexpr float LARGEST_CODE = 127;
    const i64 runs = w.dim / w.run;
    for (i64 base = 0; base < heads * runs; base += blockDim.x / LANES) {
        const i64 item = base + threadIdx.x / LANES, head = item / runs, number = item % runs;
        const i64 first = number * w.run + threadIdx.x % LANES, end = head < heads ? (number + 1) * w.run : 0;
        const Row source = w.source.at(0, token, head), codes = w.cache.at(page, offset, head);
        u32 largest = 0;  // as bits, among which a NaN is the largest
        UNROLL_BY(4) for (i64 i = first; i < end; i += LANES)
            largest = most(largest, __float_as_uint(source.number(i)) & 0x7FFFFFFF);
        largest = reduce_lanes(largest, LANES, [](u32 a, u32 b) { return most(a, b); });
        const float scale = __uint_as_float(largest) / LARGEST_CODE;
        if (end && threadIdx.x % LANES == 0) w.scales.at(page, offset, head).element<float>(number) = scale;
        UNROLL_BY(4) for (i64 i = first; i < end; i += LANES) {
            const float quotient = source.number(i) / scale;
            const float code = fminf(fmaxf(rintf(quotient), -LARGEST_CODE), LARGEST_CODE);
            codes.element<i8>(i) = fabsf(quotient) < INFINITE ? int(code) : 0;
        }
    }
}

// Only `Any` writes int8.
template <class X, class C, int V>
void write_token(const Written& k, const Written& v, Row slots, i64 tokens, i64 heads, i64 pages, i64 page_size) {
    const i64 token = block_number();
    if (token >= tokens) return;
    const i64 slot = slots.index(token);
    if (u64(slot) >= u64(pages * page_size)) return;
    bool is_overwritten = false;  // of tokens with the same slot, only the last writes
    for (i64 later = token + 1 + threadIdx.x; later < tokens; later += blockDim.x)
        is_overwritten |= slots.index(later) == slot;
    if (__syncthreads_or(is_overwritten)) return;

    const i64 page = slot / page_size, offset = slot % page_size;
    auto floats_in = [&](const Written& w) {
        if (!is<C, Any> || !w.scales.first) return w.dim;
        quantize(w, token, heads, page, offset);
        return 0LL;
    };
    const i64 dim = floats_in(k), value_dim = floats_in(v), vectors = most(dim, value_dim) / V;
    for (i64 item = threadIdx.x; item < heads * vectors; item += blockDim.x) {
        const i64 head = item / vectors, i = item % vectors * V;
        const Floats<V> key = k.source.at(0, token, head).load<X, V>(i, dim);
        const Floats<V> value = v.source.at(0, token, head).load<X, V>(i, value_dim);
        k.cache.at(page, offset, head).store<C, V>(i, dim, key);
        v.cache.at(page, offset, head).store<C, V>(i, value_dim, value);
    }
}

template <class X, class C, int V>
__global__ void __launch_bounds__(256) write_kv(
    Written k, Written v, Row slots, i64 tokens, i64 heads, i64 pages, i64 page_size
) {
    write_token<X, C, V>(k, v, slots, tokens, heads, pages, page_size);
}

// A rope and the write_kv after it, which fusion.py joins. The arguments are the former's and then the latter's.
template <class RX, class RT, class RO, int RV, bool INTERLEAVED, class X, class C, int V>
__global__ void __launch_bounds__(512, 1) rope_and_write_kv(
    Rotation rotation, Written k, Written v, Row slots, i64 tokens, i64 heads, i64 pages, i64 page_size
) {
    if (block_number() >= tokens) return;
    const i64 items = rotation.heads / tokens * ceil_div(rotation.dim, 2 * RV);
    for (i64 item = threadIdx.x; item < items; item += blockDim.x)
        rotate<RX, RT, RO, RV, INTERLEAVED>(rotation, block_number() * items + item);
    __syncthreads();
    write_token<X, C, V>(k, v, slots, tokens, heads, pages, page_size);
}
