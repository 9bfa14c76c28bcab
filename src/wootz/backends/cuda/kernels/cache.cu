// write_kv. A block has a token.
#include "arrays.cuh"

template <class X, class C, int V>
__global__ void __launch_bounds__(256) write_kv(
    Heads k, Heads v, Heads k_cache, Heads v_cache, Row slots, i64 tokens, i64 heads, i64 dim, i64 pages, i64 page_size
) {
    const i64 token = block_number();
    if (token >= tokens) return;
    const i64 slot = slots.index(token);
    if (u64(slot) >= u64(pages * page_size)) return;
    bool is_overwritten = false;  // of tokens with the same slot, only the last writes
    for (i64 later = token + 1 + threadIdx.x; later < tokens; later += blockDim.x)
        is_overwritten |= slots.index(later) == slot;
    if (__syncthreads_or(is_overwritten)) return;

    const i64 page = slot / page_size, offset = slot % page_size, vectors = dim / V;
    for (i64 item = threadIdx.x; item < heads * vectors; item += blockDim.x) {
        const i64 head = item / vectors, i = item % vectors * V;
        const Floats<V> key = k.at(0, token, head).load<X, V>(i, dim), value = v.at(0, token, head).load<X, V>(i, dim);
        k_cache.at(page, offset, head).store<C, V>(i, dim, key);
        v_cache.at(page, offset, head).store<C, V>(i, dim, value);
    }
}
