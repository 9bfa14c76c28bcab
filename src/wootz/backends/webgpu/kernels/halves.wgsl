// Compares WGSL's own conversions of float16 with ours: of every float16, and of floats of every size around the ties.
#include "arrays.wgsl"

fn differ(a: vec4<f32>, b: vec4<f32>) -> bool { return any((bits_of(a) != bits_of(b)) & !(is_nan(a) & is_nan(b))); }

fn run(group: u32) {
    let bits = 4u * (group * THREADS + thread) + vec4(0u, 1u, 2u, 3u);
    let pairs = paired(bits);
    var is_wrong = differ(vec4(unpack2x16float(pairs.x), unpack2x16float(pairs.y)), from_float16(pairs));
    for (var low = 0u; low < 0x10000u; low += 0x1000u) {
        for (var step = -1; step <= 1; step++) {
            let x = floats((bits << vec4(16u)) + low + u32(step));
            is_wrong |= differ(from_float16(vec2(pack2x16float(x.xy), pack2x16float(x.zw))), from_float16(to_float16(x)));
        }
    }
    if is_wrong { atomicStore(&faults_data[p.faults.base / 4u], 1u); }
}
