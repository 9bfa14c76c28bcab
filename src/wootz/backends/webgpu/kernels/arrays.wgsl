// Every shader starts with this: its parameters, a binding and functions for each array, and `main`, which calls `run`.
#include "numbers.wgsl"

// Strides count bytes, and a negative one wraps around. The axes before the last are listed fastest first.
struct Array {
    sizes: vec4<u32>,
    strides: vec4<u32>,
    step: u32,
    kind: u32,
    axes: u32,
    base: u32,
}

struct Parameters {
    #for name, _, _, _ in arrays
    {{ name }}: Array,
    #endfor
    #for name, type in numbers
    {{ name }}: {{ type }},
    #endfor
    first_group: u32,
    nothing: u32,  // always 0, which no compiler can know
}

@group(0) @binding(0) var<uniform> p: Parameters;

// Where a row starts.
fn row(a: Array, number: u32) -> u32 {
    if a.axes == 1u { return a.base + number * a.strides.x; }
    let second = number / a.sizes.x;
    let third = second / a.sizes.y;
    return a.base + dot(vec4(number, second, third, third / a.sizes.z) % a.sizes, a.strides);
}

// The same in an array [outer, token, head, channel].
fn at(a: Array, outer: u32, token: u32, head: u32) -> u32 {
    return a.base + dot(vec3(head, token, outer), a.strides.xyz);
}

#for name, access, type, is_constant in arrays
#set element, size = {"float32": ("vec4<u32>", "16u"), "int8": ("u32", "4u")}.get(type, ("vec2<u32>", "8u"))
#set elements = {"bits": "atomic<u32>", "quads": "vec4<u32>", "vectors": element}
@group(0) @binding({{ loop.index }})
var<storage, {{ "read" if is_constant else "read_write" }}> {{ name }}_data: array<{{ elements.get(access, "u32") }}>;

#if access == "vectors"
// Vector i of a row. A thread writes whole words, so it never shares one with another.
fn load_{{ name }}(start: u32, i: u32) -> vec4<f32> { return from_{{ type }}({{ name }}_data[start / {{ size }} + i]); }
fn rounded_for_{{ name }}(values: vec4<f32>) -> vec4<f32> { return from_{{ type }}(to_{{ type }}(values)); }
#if not is_constant
fn store_{{ name }}(start: u32, i: u32, values: vec4<f32>) { {{ name }}_data[start / {{ size }} + i] = to_{{ type }}(values); }
#endif
#elif access == "numbers"
// The words from element i of a row on.
fn bits_of_{{ name }}(start: u32, i: u32) -> vec2<u32> {
    let byte = start + i * p.{{ name }}.step;
    let is_long = p.{{ name }}.kind == FLOAT64 || p.{{ name }}.kind == INT64;
    return vec2({{ name }}_data[byte / 4u] >> (byte % 4u * 8u), {{ name }}_data[byte / 4u + u32(is_long)]);
}
fn index_{{ name }}(start: u32, i: u32) -> i32 { return as_index(bits_of_{{ name }}(start, i), p.{{ name }}.kind); }
fn number_{{ name }}(start: u32, i: u32) -> f32 { return as_number(bits_of_{{ name }}(start, i), p.{{ name }}.kind); }
fn store_word_{{ name }}(start: u32, i: u32, bits: u32) { {{ name }}_data[(start + i * p.{{ name }}.step) / 4u] = bits; }
#endif
#endfor

const THREADS = {{ threads }}u;
var<private> thread: u32;
#if has_subgroups
var<private> subgroup: vec3<u32>;  // its number, how many there are, and this thread's place in it
#endif

// The grid is folded into two axes and rounded up, so every shader checks its group's number.
@compute @workgroup_size({{ threads }})
fn main(
    @builtin(workgroup_id) place: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
    @builtin(local_invocation_index) rank: u32,
    #if has_subgroups
    @builtin(subgroup_id) number: u32,
    @builtin(num_subgroups) count: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    #endif
) {
    thread = rank;
    #if has_subgroups
    subgroup = vec3(number, count, lane);
    #endif
    run(p.first_group + place.y * grid.x + place.x);
}
