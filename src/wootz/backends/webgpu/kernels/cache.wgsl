// write_kv. A workgroup has a token.
#include "arrays.wgsl"
#include "reduce.wgsl"
#from "scales.wgsl" import scales_of

fn run(token: u32) {
    if token >= p.tokens { return; }
    let slot = u32(index_slots(p.slots.base, token));
    var is_overwritten = false;  // of tokens with the same slot, only the last writes
    for (var later = token + 1u + thread; later < p.tokens; later += THREADS) {
        is_overwritten |= u32(index_slots(p.slots.base, later)) == slot;
    }
    if max_of(vec4(u32(is_overwritten))).x != 0u || slot >= p.capacity { return; }
    let page = slot / p.page_size;
    let offset = slot % p.page_size;
    #for name, run in (("k", k_run), ("v", v_run))
    #if run
    let {{ name }}_runs = p.{{ name }}_width / {{ run }}u;
    for (var item = thread; item < p.heads * {{ name }}_runs; item += THREADS) {
        let head = item / {{ name }}_runs;
        let first = item % {{ name }}_runs * {{ run }}u;
        var sizes = vec4(0u);
        for (var i = first / 4u; 4u * i < first + {{ run }}u; i++) {
            let own = size_bits(load_{{ name }}(at(p.{{ name }}, 0u, token, head), i));
            sizes = select(sizes, max(sizes, own), within(i, first + {{ run }}u) & !within(i, first));
        }
        store_word_{{ name }}_scales(at(p.{{ name }}_scales, page, offset, head), item % {{ name }}_runs, scale_for(largest(sizes)));
    }
    storageBarrier();
    #endif
    let {{ name }}_vectors = (p.{{ name }}_width + 3u) / 4u;
    for (var item = thread; item < p.heads * {{ name }}_vectors; item += THREADS) {
        let head = item / {{ name }}_vectors;
        let i = item % {{ name }}_vectors;
        var values = load_{{ name }}(at(p.{{ name }}, 0u, token, head), i);
        #if run
        let scales = at(p.{{ name }}_scales, page, offset, head);
        values = codes_of(values, {{ scales_of(name, run, "scales") }});
        #endif
        store_{{ name }}_cache(at(p.{{ name }}_cache, page, offset, head), i, values);
    }
    #endfor
}

// The bits of a run's scale, from those of its largest size. A subnormal scale could not be divided by, and becomes 0.
fn scale_for(size: u32) -> u32 {
    if size >= INFINITY { return size; }
    return select(bitcast<u32>(bitcast<f32>(size) * (1f / 127f)), 0u, size < bitcast<u32>(127f * 0x1p-126f));
}

// A scale of 0, infinity or NaN speaks for its whole run.
fn codes_of(values: vec4<f32>, scales: vec4<f32>) -> vec4<f32> {
    return select(vec4(0f), clamp(round(values / scales), vec4(-127f), vec4(127f)), size_bits(scales) - 1u < vec4(INFINITY - 1u));
}
