// Takes the place of the kernels' own ptx.cuh.
#pragma once

#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif

inline float widen_f16(unsigned short bits) { return __builtin_bit_cast(Half, bits); }

inline unsigned f16_pair(float first, float second) {
    return __builtin_bit_cast(unsigned short, Half(first)) | unsigned(__builtin_bit_cast(unsigned short, Half(second))) << 16;
}
