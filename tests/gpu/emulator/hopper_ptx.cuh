// Takes the place of the kernels' own hopper_ptx.cuh.
#pragma once

inline char* aligned_shared() { return emulator::dynamic_shared(); }
inline unsigned shared_address(const void* at) { return (const char*)at - emulator::dynamic_shared(); }

struct Barrier {
    unsigned long long state;

    void expect(int arrivals) { emulator::expect(this, arrivals); }
    void arrive() { emulator::arrive(this, false); }
    void arrive_with_copies() { emulator::arrive(this, true); }
    void wait(int parity) { emulator::wait(this, parity); }
};

// Registers and fences are not modelled.
template <int COUNT> void lower_registers() {}
template <int COUNT> void raise_registers() {}
template <class T> void pin(T&) {}
inline void show_shared() {}
inline void begin_products() {}

using emulator::commit_products;
template <int PENDING> void wait_for_products() { emulator::wait_for_products(PENDING); }

template <bool IS_BF16, int N, bool ADDS>
void start_product(float* sums, unsigned long long a, unsigned long long b) {
    emulator::start_product({IS_BF16, ADDS, N, sums, nullptr, a, b});
}

template <bool IS_BF16, int N>
void start_product(float* sums, const unsigned (&a)[4], unsigned long long b) {
    emulator::start_product({IS_BF16, true, N, sums, a, 0, b});
}
