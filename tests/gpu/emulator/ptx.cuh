// Takes the place of the kernels' own ptx.cuh.
#pragma once

#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif

inline float widen_f16(unsigned short bits) { return __builtin_bit_cast(Half, bits); }

inline unsigned f16_pair(float first, float second) {
    return __builtin_bit_cast(unsigned short, Half(first)) | unsigned(__builtin_bit_cast(unsigned short, Half(second)))
                                                                 << 16;
}

inline float widen(bool is_bf16, unsigned short bits) {
    return is_bf16 ? __builtin_bit_cast(float, unsigned(bits) << 16) : widen_f16(bits);
}

#ifndef IS_MACHINE
template <bool IS_BF16>
void multiply(float (&sums)[4], const unsigned (&a)[4], unsigned b_left, unsigned b_right) {
    emulator::multiply(IS_BF16, sums, a, b_left, b_right);
}

template <bool TRANSPOSED>
void load_matrices(unsigned (&pairs)[4], const void* row) {
    emulator::load_matrices(TRANSPOSED, pairs, row);
}

// Kernels only subtract where that is exact, so a bfloat16 difference needs no rounding.
template <bool IS_BF16>
unsigned subtract_pairs(unsigned a, unsigned b) {
    const float first = widen(IS_BF16, a) - widen(IS_BF16, b),
                second = widen(IS_BF16, a >> 16) - widen(IS_BF16, b >> 16);
    return IS_BF16 ? __float_as_uint(first) >> 16 | (__float_as_uint(second) & 0xFFFF0000) : f16_pair(first, second);
}

// The same goes for products.
template <bool IS_BF16>
unsigned multiply_pairs(unsigned a, unsigned b) {
    const float first = widen(IS_BF16, a) * widen(IS_BF16, b),
                second = widen(IS_BF16, a >> 16) * widen(IS_BF16, b >> 16);
    return IS_BF16 ? __float_as_uint(first) >> 16 | (__float_as_uint(second) & 0xFFFF0000) : f16_pair(first, second);
}

inline unsigned masked(unsigned word, unsigned mask, unsigned others) { return (word & mask) | others; }
inline const char* settled(const char* address) { return address; }

template <int N>
void load_once(unsigned (&words)[N], const void* source) {
    struct alignas(4 * N) Loaded { unsigned at[N]; } loaded = *static_cast<const Loaded*>(source);
    for (int n = 0; n < N; n++) words[n] = loaded.at[n];
}

inline float fast_exp2(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }

using emulator::commit_copies, emulator::copy_async, emulator::copy_word_async, emulator::dynamic_shared;
template <int PENDING> void wait_for_copies() { emulator::wait_for_copies(PENDING); }
#endif
