// Elementary functions, with the CPU backend's polynomials. WGSL's own are too loose, and Metal's tanh overflows.

fn unless_nan(x: vec4<f32>, value: vec4<f32>) -> vec4<f32> { return select(value, x, is_nan(x)); }

// exp(x) is 2 * half_power * (1 + rest).
struct Exponential {
    half_power: vec4<f32>,
    rest: vec4<f32>,
}

fn exponential(x: vec4<f32>) -> Exponential {
    let n = round(x * 1.442695f);
    let r = (x - n * 0.693359375f) + n * 2.1219444e-4f;
    let tail = (((0.0013882515f * r + 0.008366538f) * r + 0.0416672f) * r + 0.16666543f) * r + 0.49999997f;
    return Exponential(floats(vec4<u32>(n + 126f) << vec4(23u)), r * r * tail + r);
}

// exp(-|x|), which is 0 below 2^-125.5.
fn exp_of_negative(x: vec4<f32>) -> vec4<f32> {
    let e = exponential(-floats(min(size_bits(x), to_float32(vec4(87.3f)))));
    return unless_nan(x, (2f + 2f * e.rest) * e.half_power);
}

// exp(x), which is infinite from 89 on.
fn exp_of(x: vec4<f32>) -> vec4<f32> {
    let size = floats(min(size_bits(x), to_float32(vec4(89f))));
    let e = exponential(select(size, max(-size, vec4(-87.3f)), bits_of(x) >= vec4(SIGN)));
    return unless_nan(x, (2f + 2f * e.rest) * e.half_power);
}

fn sigmoid(x: vec4<f32>) -> vec4<f32> {
    let e = exp_of_negative(x);
    return select(vec4(1f), e, x < vec4(0f)) / (1f + e);
}

fn relu(x: vec4<f32>) -> vec4<f32> { return unless_nan(x, select(x, vec4(0f), x < vec4(0f))); }

// log(1 + exp(x)) is max(x, 0) + 2 atanh(s), where s is at most a third.
fn softplus(x: vec4<f32>) -> vec4<f32> {
    let e = exp_of_negative(x);
    let twice = e / (0.5f * e + 1f);
    var series = vec4(0f);
    for (var odd = 15f; odd > 0f; odd -= 2f) { series = series * (0.25f * twice * twice) + 1f / odd; }
    return relu(x) + twice * series;
}

fn normal_cdf(x: vec4<f32>) -> vec4<f32> {
    let t = 1f / (min(abs(x), vec4(100f)) * 0.25f + 1f);
    var fit = 0.026295671f * t - 0.15563747f;
    #for coefficient in (0.30207828, -0.21275054, 0.20669836, 0.03075827, 0.10432199, 0.09843277, 0.09980266)
    fit = fit * t + {{ coefficient }}f;
    #endfor
    let tail = exp_of_negative(0.5f * x * x) * t * fit;
    return select(1f - tail, tail, x < vec4(0f));
}

// cap * tanh(x / cap)
fn softcap(x: vec4<f32>, cap: f32) -> vec4<f32> {
    let ratio = floats(min(size_bits(x / cap), to_float32(vec4(10f))));
    let e = exponential(2f * ratio);
    // Half of exp - 1. Near 0 it would cancel if fast math regrouped the sum.
    let excess = select(e.half_power * e.rest + (e.half_power - 0.5f), 0.5f * e.rest, e.half_power == vec4(0.5f));
    let size = excess / (excess + 1f) * cap;
    return unless_nan(x, select(select(size, -size, x < vec4(0f)), x, ratio < vec4(0x1p-13f)));
}
