// Conversions and tests of floats, all on their bits: WGSL leaves rounding to 16 bits open, and Metal compiles as if
// there were no NaN and no infinity.

// An array's kind, in the order of KINDS in program.py.
const FLOAT32 = 0u;
const FLOAT16 = 1u;
const BFLOAT16 = 2u;
const FLOAT64 = 3u;
const INT32 = 4u;
const INT64 = 5u;

const SIGN = 0x80000000u;
const INFINITY = 0x7F800000u;
const NAN = 0x7FC00000u;

fn floats(bits: vec4<u32>) -> vec4<f32> { return bitcast<vec4<f32>>(bits); }

// Every test of a float's bits reads them here. Given a plain cast, a compiler would see that it is a test for NaN or
// infinity, and fast math would fold it.
fn bits_of(x: vec4<f32>) -> vec4<u32> { return bitcast<vec4<u32>>(x) ^ vec4(p.nothing); }

// The same value, but fast math cannot regroup the arithmetic that made it with what follows.
fn settled(x: vec4<f32>) -> vec4<f32> { return floats(bits_of(x)); }

fn size_bits(x: vec4<f32>) -> vec4<u32> { return bits_of(x) & vec4(~SIGN); }
fn is_nan(x: vec4<f32>) -> vec4<bool> { return size_bits(x) > vec4(INFINITY); }

// WGSL refuses these as constants.
fn not_a_number() -> vec4<f32> { return floats(vec4(NAN ^ p.nothing)); }
fn minus_infinity() -> vec4<f32> { return floats(vec4((SIGN | INFINITY) ^ p.nothing)); }

fn halves(pairs: vec2<u32>) -> vec4<u32> { return (pairs.xxyy >> vec4(0u, 16u, 0u, 16u)) & vec4(0xFFFFu); }
fn paired(halves: vec4<u32>) -> vec2<u32> { return halves.xz | (halves.yw << vec2(16u)); }

fn from_float32(bits: vec4<u32>) -> vec4<f32> { return floats(bits); }
fn to_float32(x: vec4<f32>) -> vec4<u32> { return bitcast<vec4<u32>>(x); }

fn from_int8(bytes: u32) -> vec4<f32> { return vec4<f32>(bitcast<vec4<i32>>(vec4(bytes) << vec4(24u, 16u, 8u, 0u)) >> vec4(24u)); }
fn to_int8(whole: vec4<f32>) -> u32 { return dot(bitcast<vec4<u32>>(vec4<i32>(whole)) & vec4(255u), vec4(1u, 0x100u, 0x10000u, 0x1000000u)); }

fn from_bfloat16(pairs: vec2<u32>) -> vec4<f32> { return floats(halves(pairs) << vec4(16u)); }
fn to_bfloat16(x: vec4<f32>) -> vec2<u32> {
    let bits = to_float32(x);
    let nearest = bits + 0x7FFFu + ((bits >> vec4(16u)) & vec4(1u));
    return paired(select(nearest, vec4(NAN), is_nan(x)) >> vec4(16u));
}

#if converts_halves
fn from_float16(pairs: vec2<u32>) -> vec4<f32> { return vec4(unpack2x16float(pairs.x), unpack2x16float(pairs.y)); }

// A compiler would drop a rounding that it saw undone.
fn to_float16(x: vec4<f32>) -> vec2<u32> { return vec2(pack2x16float(x.xy), pack2x16float(x.zw)) ^ vec2(p.nothing); }
#else
fn from_float16(pairs: vec2<u32>) -> vec4<f32> {
    let bits = halves(pairs);
    let size = bits & vec4(0x7FFFu);
    let normal = (size << vec4(13u)) + select(vec4(112u << 23u), vec4(224u << 23u), size >= vec4(0x7C00u));
    let subnormal = to_float32(vec4<f32>(size) * 0x1p-24f);
    return floats(select(normal, subnormal, size < vec4(0x400u)) | ((bits ^ size) << vec4(16u)));
}

fn to_float16(x: vec4<f32>) -> vec2<u32> {
    let size = size_bits(x);
    let exponent = size >> vec4(23u);
    let is_normal = exponent >= vec4(113u);
    let exact = select((size & vec4(0x7FFFFFu)) | vec4(0x800000u), size - (112u << 23u), is_normal);
    let dropped = select(min(126u - exponent, vec4(25u)), vec4(13u), is_normal);
    let nearest = (exact + (vec4(1u) << (dropped - 1u)) - 1u + ((exact >> dropped) & vec4(1u))) >> dropped;
    return paired(select(min(nearest, vec4(0x7C00u)), vec4(0x7E00u), is_nan(x)) | ((to_float32(x) ^ size) >> vec4(16u)));
}
#endif

// The value that an array of this kind would store.
fn rounded(x: vec4<f32>, kind: u32) -> vec4<f32> {
    if kind == FLOAT16 { return from_float16(to_float16(x)); }
    if kind == BFLOAT16 { return from_bfloat16(to_bfloat16(x)); }
    return x;
}

fn as_number(bits: vec2<u32>, kind: u32) -> f32 {
    if kind == FLOAT32 { return bitcast<f32>(bits.x); }
    if kind == FLOAT16 { return from_float16(bits).x; }
    if kind == BFLOAT16 { return from_bfloat16(bits).x; }
    let exponent = (bits.y >> 20u) & 0x7FFu;
    let cut = ((bits.y - (896u << 20u)) << 3u) | (bits.x >> 29u);
    var size = cut + u32((bits.x & 0x1FFFFFFFu) + (cut & 1u) > 0x10000000u);
    if exponent <= 896u { size = 0u; }
    if exponent >= 1151u { size = INFINITY; }
    if (bits.y & ~SIGN) + u32(bits.x != 0u) > 0x7FF00000u { size = NAN; }
    return bitcast<f32>(size | (bits.y & SIGN));
}

// An int64 that 32 bits cannot hold stays out of every range.
fn as_index(bits: vec2<u32>, kind: u32) -> i32 {
    let low = bitcast<i32>(bits.x);
    let high = bitcast<i32>(bits.y);
    return select((high >> 31u) ^ 0x7FFFFFFF, low, kind == INT32 || high == low >> 31u);
}

// Keys are in the order of their floats, and none is 0 but a NaN's.
fn keys_of(x: vec4<f32>) -> vec4<u32> {
    let bits = bits_of(x);
    return select(bits | vec4(SIGN), ~bits, bits > vec4(SIGN));
}

fn from_keys(keys: vec4<u32>) -> vec4<f32> { return floats(select(~keys, keys ^ vec4(SIGN), keys >= vec4(SIGN))); }

const MINUS_INFINITY_KEY = ~(SIGN | INFINITY);

// Which elements of vector i lie in a row of this width.
fn within(i: u32, width: u32) -> vec4<bool> { return 4u * i + vec4(0u, 1u, 2u, 3u) < vec4(width); }
