// All inline PTX. The tests' emulator has its own definition of each function here.
#pragma once

// A pair is two 16-bit floats in a word, the first in the low half. Narrowing rounds to nearest-even.

inline float widen_f16(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

inline unsigned f16_pair(float first, float second) {
    unsigned pair;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
#else
    asm("{ .reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
        : "=r"(pair) : "f"(first), "f"(second));
#endif
    return pair;
}

#if __CUDA_ARCH__ >= 800
#define HAS_BF16_PAIR
inline unsigned bf16_pair(float first, float second) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
}
#endif
