// The inline PTX for any GPU. The tests' emulator has its own definition of each function here.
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

// Tensor cores, from compute capability 8.0 on. The whole warp calls `multiply` and `load_matrices` together.
// Lane 4g + q holds of each 8 × 8 matrix the pair in row g at columns 2q and 2q + 1.

// sums[16, 8] += a[16, 16] b[8, 16]^T. The matrices of `a` go down and then across; those of `sums` down, as floats.
template <bool IS_BF16>
void multiply(float (&sums)[4], const unsigned (&a)[4], unsigned b_left, unsigned b_right) {
#define MMA(type)                                                                                              \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "     \
        "{%8, %9}, {%0, %1, %2, %3};"                                                                          \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                           \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_left), "r"(b_right))
    if constexpr (IS_BF16) MMA("bf16");
    else MMA("f16");
}

// Four matrices from shared memory. Lane 8i + r gives the address of row r of matrix i.
template <bool TRANSPOSED>
void load_matrices(unsigned (&pairs)[4], const void* row) {
#define LDMATRIX(option)                                                                          \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];"     \
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])                 \
                 : "r"(unsigned(__cvta_generic_to_shared(row))) : "memory")
    if constexpr (TRANSPOSED) LDMATRIX(".trans");
    else LDMATRIX("");
}

template <bool IS_BF16>
unsigned subtract_pairs(unsigned a, unsigned b) {
    unsigned pair;
    if constexpr (IS_BF16) asm("fma.rn.bf16x2 %0, %2, %3, %1;" : "=r"(pair) : "r"(a), "r"(b), "r"(0xBF80BF80));
    else asm("sub.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
    return pair;
}

template <bool IS_BF16>
unsigned multiply_pairs(unsigned a, unsigned b) {
    unsigned pair;
    if constexpr (IS_BF16) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(0x80008000));
    else asm("mul.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
    return pair;
}

// `word & mask | others` as one instruction. Of two constants the compiler would make two.
inline unsigned masked(unsigned word, unsigned mask, unsigned others) {
    asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(word) : "r"(mask), "r"(others));
    return word;
}

// Hides how an address in global memory was made, or the compiler would make it again in every turn of a loop.
inline const char* settled(const char* address) {
    asm("" : "+l"(address));
    __builtin_assume(__isGlobal(address));
    return address;
}

// From global memory that this kernel does not write, without taking room in the L1 cache.
template <int N>
void load_once(unsigned (&words)[N], const void* source) {
    if constexpr (N == 2)
        asm volatile("ld.global.nc.L1::no_allocate.v2.b32 {%0, %1}, [%2];"
                     : "=r"(words[0]), "=r"(words[1]) : "l"(source));
    else
        asm volatile("ld.global.nc.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(source));
}

// Good to 2 units in the last place; a subnormal result is 0.
inline float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// 16 bytes from global to shared memory, or zeros if they are not `wanted`. They have landed once this thread has
// committed them and waited, and other threads see them after a barrier that follows.
inline void copy_async(void* target, const void* source, bool wanted) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :: "r"(unsigned(__cvta_generic_to_shared(target))), "l"(source), "r"(wanted ? 16 : 0) : "memory");
}

// The same for 4 bytes.
inline void copy_word_async(void* target, const void* source) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
                 :: "r"(unsigned(__cvta_generic_to_shared(target))), "l"(source) : "memory");
}

inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// For all but the latest PENDING commits.
template <int PENDING>
void wait_for_copies() { asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory"); }

// What the launch asked for, which may be more than the 48 KiB of a kernel's own arrays.
inline char* dynamic_shared() {
    extern __shared__ __align__(16) char bytes[];
    return bytes;
}
