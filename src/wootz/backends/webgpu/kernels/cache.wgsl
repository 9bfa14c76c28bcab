// write_kv. A workgroup has a token.
#include "arrays.wgsl"
#include "reduce.wgsl"

fn run(token: u32) {
    if token >= p.tokens { return; }
    let slot = u32(index_slots(p.slots.base, token));
    var is_overwritten = false;  // of tokens with the same slot, only the last writes
    for (var later = token + 1u + thread; later < p.tokens; later += THREADS) {
        is_overwritten |= u32(index_slots(p.slots.base, later)) == slot;
    }
    if max_of(vec4(u32(is_overwritten))).x != 0u || slot >= p.capacity { return; }
    for (var item = thread; item < p.heads * p.vectors; item += THREADS) {
        let head = item / p.vectors;
        let i = item % p.vectors;
        #for name in "kv"
        store_{{ name }}_cache(
            at(p.{{ name }}_cache, slot / p.page_size, slot % p.page_size, head), i, load_{{ name }}(at(p.{{ name }}, 0u, token, head), i)
        );
        #endfor
    }
}
