// CUDA C++ as far as our kernels use it, for a host compiler. It includes no header, so it compiles quickly.
#pragma once

#define __global__
#define __device__
#define __launch_bounds__(...)
// A module has one kernel and no other zeroed data, so its .bss is the block's shared memory.
#define __shared__ static

namespace emulator {
struct Dim {
    unsigned x, y, z;
};
enum Builtin { THREAD, BLOCK, BLOCK_SIZE, GRID_SIZE };

Dim builtin(Builtin which);
bool barrier(bool vote, int line);
unsigned shuffle(unsigned mask, unsigned value, int lane);
int lane();
bool any(unsigned mask, bool vote);

// For ptx.cuh.
void multiply(bool is_bf16, float* sums, const unsigned* a, unsigned b_left, unsigned b_right);
void load_matrices(bool transposed, unsigned* pairs, const void* row);
void copy_async(void* target, const void* source, bool wanted);
void copy_word_async(void* target, const void* source);
void commit_copies();
void wait_for_copies(int pending);
char* dynamic_shared();

// For hopper_ptx.cuh.
struct Product {
    bool is_bf16, adds;
    int columns;
    float* sums;
    const unsigned* a;  // null if it is in shared memory
    unsigned long long a_descriptor, b_descriptor;
};
void expect(void* barrier, int arrivals);
void arrive(void* barrier, bool with_copies);
void wait(void* barrier, int parity);
void start_product(const Product& product);
void commit_products();
void wait_for_products(int pending);

// What a module gives the driver.
struct Module {
    void (*run)(void** parameters);
    const unsigned long* sizes;  // of the parameters, ending in 0
    char *shared, *shared_end;
};

template <auto KERNEL> struct Entry;
template <class... Parameters, void (*KERNEL)(Parameters...)>
struct Entry<KERNEL> {
    static constexpr unsigned long sizes[] = {sizeof(Parameters)..., 0};

    template <int... I> static void call(void** parameters) { KERNEL(*static_cast<Parameters*>(parameters[I])...); }
    static void run(void** parameters) { call<__integer_pack(sizeof...(Parameters))...>(parameters); }
};
}  // namespace emulator

extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];
#define EXPORT_KERNEL(...)                                                                        \
    extern "C" __attribute__((visibility("default"))) const emulator::Module module{              \
        emulator::Entry<__VA_ARGS__>::run, emulator::Entry<__VA_ARGS__>::sizes, __bss_start, _end \
    };

#ifndef IS_MACHINE
#define threadIdx emulator::builtin(emulator::THREAD)
#define blockIdx emulator::builtin(emulator::BLOCK)
#define blockDim emulator::builtin(emulator::BLOCK_SIZE)
#define gridDim emulator::builtin(emulator::GRID_SIZE)
#define __syncthreads() emulator::barrier(false, __LINE__)
#define __syncthreads_or(vote) emulator::barrier(vote, __LINE__)
#define __shfl_sync emulator::shuffle
#define __shfl_xor_sync(mask, value, bits) emulator::shuffle(mask, value, emulator::lane() ^ (bits))
#define __any_sync emulator::any
#define __syncwarp() emulator::any(~0u, false)
#define __threadfence()  // blocks run one after another

#define memcpy __builtin_memcpy
#define expf __builtin_expf
#define logf __builtin_logf
#define log1pf __builtin_log1pf
#define tanhf __builtin_tanhf
#define erff __builtin_erff
#define sqrtf __builtin_sqrtf
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define fmaf __builtin_fmaf
#define rintf __builtin_rintf

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return __uint128_t(a) * b >> 64; }

inline unsigned atomicInc(unsigned* counter, unsigned most) {
    const unsigned old = *counter;
    return *counter = old < most ? old + 1 : 0, old;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    const unsigned long long bytes = (unsigned long long)high << 32 | low;
    auto pick = [=](int n) { return unsigned(bytes >> 8 * (selector >> 4 * n & 7) & 255) << 8 * n; };
    return pick(0) | pick(1) | pick(2) | pick(3);
}
#endif
