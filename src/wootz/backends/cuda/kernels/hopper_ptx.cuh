// The inline PTX that only compute capability 9.0 has. The tests' emulator has its own version of this file.
#pragma once

// Dynamic shared memory at the alignment that swizzled tiles need, in a kernel without arrays of its own.
inline char* aligned_shared() {
    extern __shared__ __align__(1024) char aligned_bytes[];
    return aligned_bytes;
}

inline unsigned shared_address(const void* at) { return __cvta_generic_to_shared(at); }

// A barrier in shared memory, at which arriving and waiting are separate. So many arrivals end a phase.
struct Barrier {
    unsigned long long state;

    void expect(int arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(shared_address(this)), "r"(arrivals) : "memory");
    }

    void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(shared_address(this)) : "memory"); }

    // The phase also lasts until this thread's asynchronous copies so far have landed.
    void arrive_with_copies() {
        asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" :: "r"(shared_address(this)) : "memory");
        arrive();
    }

    // The whole warp waits for the end of the latest phase of this parity. At first, an odd one has just ended.
    void wait(int parity) {
        asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra AGAIN; }"
                     :: "r"(shared_address(this)), "r"(parity) : "memory");
    }
};

// A warpgroup, which is four adjacent warps, gives up registers or takes those that another gave up.
template <int COUNT> void lower_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT)); }
template <int COUNT> void raise_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT)); }

// A warpgroup's products run in the background. They read what was written to shared memory before a `show_shared`,
// and to registers before a `begin_products`. Neither may be touched again until they are committed and waited for.
inline void show_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// For all but the latest PENDING commits.
template <int PENDING>
void wait_for_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory"); }

// Keeps the compiler from moving work on a register across the instructions above.
inline void pin(float& value) { asm volatile("" : "+f"(value) :: "memory"); }
inline void pin(unsigned& value) { asm volatile("" : "+r"(value) :: "memory"); }

#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_OF_64 SUMS_16(0), SUMS_16(16)
#define SUMS_OF_128 SUMS_OF_64, SUMS_16(32), SUMS_16(48)
#define NAMES_OF_64                                                           \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_OF_128                                                                                 \
    NAMES_OF_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
                "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA_OF(type, n, operands, ...)                                                                            \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" NAMES_OF_##n "}, " operands ";" \
                 : SUMS_OF_##n : __VA_ARGS__)
#define WGMMA(...)                                        \
    if constexpr (IS_BF16) WGMMA_OF("bf16", __VA_ARGS__); \
    else WGMMA_OF("f16", __VA_ARGS__)

// Each warp has 16 rows of `sums` and of an `a` in registers, laid out as for `multiply`. N is 64 or 128.
// A matrix in shared memory is given by its descriptor.

// sums[64, N] = a[64, 16] b[N, 16]^T, or with ADDS +=.
template <bool IS_BF16, int N, bool ADDS>
void start_product(float* sums, unsigned long long a, unsigned long long b) {
    if constexpr (N == 64) { WGMMA(64, "%32, %33, %34, 1, 1, 0, 0", "l"(a), "l"(b), "n"(int(ADDS))); }
    else { WGMMA(128, "%64, %65, %66, 1, 1, 0, 0", "l"(a), "l"(b), "n"(int(ADDS))); }
}

// sums[64, N] += a[64, 16] b[16, N].
template <bool IS_BF16, int N>
void start_product(float* sums, const unsigned (&a)[4], unsigned long long b) {
#define OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
    if constexpr (N == 64) { WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1", OPERANDS); }
    else { WGMMA(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1", OPERANDS); }
}
