// Reading a slab of a weight: `fetch` takes CHUNK columns of a row, and `octet` gives eight of their values.

#if not bits
const CHUNK = 8u;
alias Chunk = mat2x4<f32>;

fn weight_start(number: u32) -> u32 { return row(p.weight, number); }

fn fetch(start: u32, column: u32) -> Chunk {
    let i = column / 4u;
    let second = load_weight(start, min(i + 1u, p.stored / 4u - 1u));
    return Chunk(load_weight(start, i), select(vec4(0f), second, column + 4u < p.stored));
}

fn octet(chunk: Chunk, n: u32) -> mat2x4<f32> { return chunk; }
#else
// Values `unit * scale * factor * (level - zero) - min * min_factor`, in the planes that `CodedRows` describes.
#set types = dict(planes)
const CHUNK = 32u;

// Each half of the block has its own quads, step and offset.
struct Chunk {
    first: vec4<u32>,
    second: vec4<u32>,
    steps: vec2<f32>,
    offsets: vec2<f32>,
    zero: f32,
}

// The bits from element i of a plane on.
fn element(plane: u32, i: u32, size: u32) -> u32 {
    let byte = p.weight.base + plane + i * size;
    return weight_data[byte / 4u] >> (byte % 4u * 8u);
}

fn from_e4m3(codes: vec4<u32>) -> vec4<f32> {
    let size = codes & vec4(0x7Fu);
    let subnormal = to_float32(floats(size | vec4(bitcast<u32>(0x1p14f))) - 0x1p14f);
    return floats(select((size << vec4(20u)) + (120u << 23u), subnormal, size < vec4(8u)) | ((codes >> vec4(7u)) << vec4(31u)));
}

fn read_int8(plane: u32, i: u32) -> f32 { return f32(bitcast<i32>(element(plane, i, 1u) << 24u) >> 24u); }
fn read_uint8(plane: u32, i: u32) -> f32 { return f32(element(plane, i, 1u) & 255u); }
fn read_float8_e4m3fnuz(plane: u32, i: u32) -> f32 { return 0.5f * from_e4m3(vec4(element(plane, i, 1u))).x; }
fn read_float16(plane: u32, i: u32) -> f32 { return from_float16(vec2(element(plane, i, 2u))).x; }
fn read_bfloat16(plane: u32, i: u32) -> f32 { return bitcast<f32>(element(plane, i, 2u) << 16u); }
fn read_float32(plane: u32, i: u32) -> f32 { return bitcast<f32>(element(plane, i, 4u)); }
#macro read(plane, i)
read_{{ types[plane] }}(p.{{ plane }}, {{ i }})
#endmacro

// The quads of one half of a block, from a plane that has one or two bits of each code.
fn bit_fields(plane: u32, block: u32, bits: u32, side: u32) -> vec4<u32> {
    if bits == 1u { return (vec4(element(plane, block, 4u)) >> (vec4(0u, 2u, 4u, 6u) + side)) & vec4(0x01010101u); }
    let words = vec2(element(plane, 2u * block, 4u), element(plane, 2u * block + 1u, 4u));
    return (words.xxyy >> (vec4(0u, 4u, 0u, 4u) + 2u * side)) & vec4(0x03030303u);
}

fn weight_start(number: u32) -> u32 { return number; }

fn fetch(number: u32, column: u32) -> Chunk {
    let block = number * (p.stored / 32u) + column / 32u;
    let span = number * p.spans + column / 32u / p.span_blocks;
    let codes = (p.quads.base + p.codes) / 16u;
    var chunk: Chunk;
    #if bits == 8
    let words = array(quads_data[codes + 2u * block], quads_data[codes + 2u * block + 1u]);
    chunk.first = vec4(words[0].xz, words[1].xz);
    chunk.second = vec4(words[0].yw, words[1].yw);
    #else
    #set low = 4 if bits >= 4 else 2
    #if low == 4
    let words = quads_data[codes + block];
    #endif
    #for half in ("first", "second")
    #set side = "%du" % loop.index0
    chunk.{{ half }} = {{ "(words >> vec4(4u * %s)) & vec4(0x0F0F0F0Fu)" % side if low == 4 else "bit_fields(p.codes, block, 2u, %s)" % side }};
    #if bits > low
    chunk.{{ half }} |= bit_fields(p.high_bits, block, {{ bits - low }}u, {{ side }}) << vec4({{ low }}u);
    #endif
    #endfor
    #endif

    chunk.steps = vec2({{ read("scales", "span") }});
    chunk.zero = {{ read("zeros", "span") if "zeros" in types else "p.zero" }};
    #if "mins" in types
    chunk.offsets = vec2({{ read("mins", "span") }});
    #endif
    let groups = {{ factors_per_block }}u * block + vec2(0u, {{ factors_per_block - 1 }}u);
    #if factor_bits == 4
    let nibbles = vec2(element(p.factors, groups.x, 1u), element(p.factors, groups.y, 1u));
    chunk.steps *= vec2<f32>(nibbles & vec2(15u));
    chunk.offsets *= vec2<f32>((nibbles >> vec2(4u)) & vec2(15u));
    #else
    #for plane, field in (("factors", "steps"), ("min_factors", "offsets")) if plane in types
    chunk.{{ field }} *= vec2({{ read(plane, "groups.x") }}, {{ read(plane, "groups.y") }});
    #endfor
    #endif
    #if "unit" in given
    chunk.steps *= p.unit;
    #endif
    return chunk;
}

// The levels, less the zero, of the codes in the two low bytes of two words. A code goes into the mantissa of a power
// of two whose last place there is worth 1: converting an integer would be several times slower.
fn levels(pairs: vec2<u32>, zero: f32) -> vec4<f32> {
    let codes = pairs.xxyy >> vec4(0u, 8u, 0u, 8u);
    #if is_e4m3
    return from_e4m3(codes);
    #elif table
    let is_odd = (codes & vec4(4u)) != vec4(0u);
    let low = select(vec4({{ table[0] }}u), vec4({{ table[1] }}u), is_odd);
    let high = select(vec4({{ table[2] }}u), vec4({{ table[3] }}u), is_odd);
    let entries = select(low, high, (codes & vec4(8u)) != vec4(0u)) >> ((codes & vec4(3u)) * 8u);
    return floats((entries & vec4(255u)) | to_float32(vec4(0x1p23f))) - (0x1p23f + zero);
    #else
    let powers = settled(vec4(0x1p23f, 0x1p15f, 0x1p23f, 0x1p15f));  // in registers, so that one instruction masks and joins
    return floats((pairs.xxyy & vec4(0xFFu, 0xFF00u, 0xFFu, 0xFF00u)) | to_float32(powers)) - (powers + zero);
    #endif
}

fn octet(chunk: Chunk, n: u32) -> mat2x4<f32> {
    let pairs = select(chunk.first, chunk.second, n >= 2u) >> vec4(n % 2u * 16u);
    let step = select(chunk.steps.x, chunk.steps.y, n >= 2u);
    #set offset = " - select(chunk.offsets.x, chunk.offsets.y, n >= 2u)" if "mins" in types else ""
    return mat2x4(levels(pairs.xy, chunk.zero) * step{{ offset }}, levels(pairs.zw, chunk.zero) * step{{ offset }});
}
#endif
