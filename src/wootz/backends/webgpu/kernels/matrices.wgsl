// Reading a slab of a weight: `fetch` takes CHUNK columns of a row, and `octet` gives eight of their values.

#if not bits
const CHUNK = 8u;
alias Chunk = mat2x4<f32>;

fn fetch(number: u32, column: u32) -> Chunk {
    let start = row(p.weight, number);
    let i = column / 4u;
    let second = load_weight(start, min(i + 1u, p.stored / 4u - 1u));
    return Chunk(load_weight(start, i), select(vec4(0f), second, column + 4u < p.stored));
}

fn octet(chunk: Chunk, n: u32) -> mat2x4<f32> { return chunk; }
#else
// Values `scale * factor * (code - zero) - min * min_factor`, in the planes that gpu/layouts.py describes.
const CHUNK = 32u;

struct Chunk {
    quads: array<vec4<u32>, 2>,  // of each half of the block
    steps: vec2<f32>,
    zero: f32,
    offset: f32,
}

// The bits from element i of a plane on.
fn element(plane: u32, i: u32, size: u32) -> u32 {
    let byte = p.weight.base + plane + i * size;
    return weight_data[byte / 4u] >> (byte % 4u * 8u);
}

fn small_integer(plane: u32, i: u32) -> f32 { return f32(bitcast<i32>(element(plane, i, 1u) << 24u) >> 24u); }
fn narrow_float(plane: u32, i: u32) -> f32 { return from_float16(vec2(element(plane, i, 2u))).x; }

fn fetch(number: u32, column: u32) -> Chunk {
    let block = (number * p.stored + column) / 32u;
    let span = number * p.spans + column / 32u / p.span_blocks;
    let codes = (p.quads.base + p.codes) / 16u;
    var chunk: Chunk;
    #if bits == 8
    let first = quads_data[codes + 2u * block];
    let second = quads_data[codes + 2u * block + 1u];
    chunk.quads = array(vec4(first.xz, second.xz), vec4(first.yw, second.yw));
    #else
    let low = quads_data[codes + block];
    #for side in (0, 1)
    chunk.quads[{{ side }}] = (low >> vec4({{ 4 * side }}u)) & vec4(0x0F0F0F0Fu);
    #if bits == 5
    let high{{ side }} = vec4(element(p.high_bits, block, 4u)) >> (vec4(0u, 2u, 4u, 6u) + {{ side }}u);
    chunk.quads[{{ side }}] |= (high{{ side }} & vec4(0x01010101u)) << vec4(4u);
    #elif bits == 6
    let words{{ side }} = vec2(element(p.high_bits, 2u * block, 4u), element(p.high_bits, 2u * block + 1u, 4u));
    let high{{ side }} = words{{ side }}.xxyy >> (vec4(0u, 4u, 0u, 4u) + {{ 2 * side }}u);
    chunk.quads[{{ side }}] |= (high{{ side }} & vec4(0x03030303u)) << vec4(4u);
    #endif
    #endfor
    #endif
    chunk.steps = vec2({{ "bitcast<f32>(element(p.scales, span, 4u))" if wide_scales else "narrow_float(p.scales, span)" }});
    #if "factors" in planes
    let group = {{ factors_per_block }}u * block;
    chunk.steps *= vec2(small_integer(p.factors, group), small_integer(p.factors, group + {{ factors_per_block - 1 }}u));
    #endif
    chunk.zero = {{ "small_integer(p.zeros, span)" if "zeros" in planes else "p.zero" }};
    #if "mins" in planes
    chunk.offset = narrow_float(p.mins, span){{ " * small_integer(p.min_factors, block)" if "min_factors" in planes else "" }};
    #endif
    return chunk;
}

fn octet(chunk: Chunk, n: u32) -> mat2x4<f32> {
    let pairs = select(chunk.quads[0], chunk.quads[1], n >= 2u) >> vec4(n % 2u * 16u);
    let scale = select(chunk.steps.x, chunk.steps.y, n >= 2u);
    var values: mat2x4<f32>;
    #for lanes in ("xxyy", "zzww")
    let codes{{ loop.index0 }} = (pairs.{{ lanes }} >> vec4(0u, 8u, 0u, 8u)) & vec4(255u);
    values[{{ loop.index0 }}] = (vec4<f32>(codes{{ loop.index0 }}) - chunk.zero) * scale - chunk.offset;
    #endfor
    return values;
}
#endif
