#include "warp.h"

#include <algorithm>
#include <cmath>

#include "machine.h"
#include "ptx.cuh"

namespace emulator {
void shuffle_words(Operands* lanes) {
    unsigned before[WARP];
    for (int lane = 0; lane < WARP; lane++) before[lane] = lanes[lane].words[0];
    for (int lane = 0; lane < WARP; lane++) lanes[lane].words[0] = before[lanes[lane].words[1] % WARP];
}

void vote_any(Operands* lanes) {
    const bool any = std::any_of(lanes, lanes + WARP, [](const Operands& lane) { return lane.words[0]; });
    for (int lane = 0; lane < WARP; lane++) lanes[lane].words[0] = any;
}

// A tensor core does not round to nearest. By the measurements of Fasi, Higham, Mikaitis and Pranesh ("Numerical
// behavior of NVIDIA tensor cores", 2021), an A100 adds eight exact products and the sum so far at once: it cuts each
// off one bit below float32's last place in the largest of them, and the result toward zero.
static float add_eight(float sum, const float* a, const float* b) {
    double terms[9] = {sum}, largest = 0, total = 0;
    for (int k = 0; k < 8; k++) terms[k + 1] = double(a[k]) * b[k];
    for (double term : terms) largest = std::max(largest, std::abs(term)), total += term;
    if (!std::isfinite(total) || !largest) return total;
    const double unit = __builtin_bit_cast(double, __builtin_bit_cast(long, largest) & 0x7FFL << 52) * 0x1p-24;
    const double inverse = 1 / unit;
    total = 0;
    for (double term : terms) total += __builtin_trunc(term * inverse) * unit;
    const float nearest = total;
    const bool overshoots = std::abs(nearest) > std::abs(total) && std::abs(total) < 0x1p128;
    return __builtin_bit_cast(float, __builtin_bit_cast(unsigned, nearest) - overshoots);
}

template <bool IS_BF16>
void mma_m16n8k16(Operands* lanes) {
    float a[16][16], b[8][16];
    for (int lane = 0; lane < WARP; lane++) {
        const int group = lane / 4, member = lane % 4;
        auto element = [&](int i) { return widen(IS_BF16, lanes[lane].words[i / 2] >> i % 2 * 16); };
        for (int i = 0; i < 8; i++) a[group + (i & 2 ? 8 : 0)][2 * member + (i & 1) + (i >= 4 ? 8 : 0)] = element(i);
        for (int i = 0; i < 4; i++) b[group][2 * member + (i & 1) + (i >= 2 ? 8 : 0)] = element(8 + i);
    }
    for (int lane = 0; lane < WARP; lane++) {
        for (int i = 0; i < 4; i++) {
            const float *row = a[lane / 4 + (i >= 2 ? 8 : 0)], *column = b[2 * (lane % 4) + (i & 1)];
            lanes[lane].sums[i] = add_eight(add_eight(lanes[lane].sums[i], row, column), row + 8, column + 8);
        }
    }
}

template <bool TRANSPOSED>
void ldmatrix_x4(Operands* lanes) {
    for (int matrix = 0; matrix < 4; matrix++) {
        auto element = [&](int row, int column) -> unsigned {
            if (TRANSPOSED) std::swap(row, column);
            return static_cast<const unsigned short*>(lanes[8 * matrix + row].address)[column];
        };
        for (int lane = 0; lane < WARP; lane++)
            lanes[lane].words[matrix] = element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1) << 16;
    }
}

// The layouts are those that CUTLASS documents at make_gmma_desc, for the 128-byte swizzle alone.
void wgmma(const Product* lanes, int quarter, const unsigned short* (*piece)(unsigned address)) {
    const Product& first = lanes[0];
    // Eight elements of a matrix whose rows have 64 of them in each panel.
    auto read = [&](unsigned long long descriptor, int row, int column, float* values, int step) {
        auto bytes = [&](int bit) { return unsigned(descriptor >> bit & 0x3FFF) * 16; };
        const unsigned at = bytes(0) + column / 64 * bytes(16) + row / 8 * bytes(32) + row % 8 * 128 + column % 64 * 2;
        const unsigned short* bits = piece(descriptor >> 62 == 1 ? at ^ (at >> 3 & 0x70) : ~0u);
        for (int i = 0; i < 8; i++) values[i * step] = widen(first.is_bf16, bits[i]);
    };
    static float a[16][16], b[256][16];
    if (first.a) {
        for (int lane = 0; lane < WARP; lane++)
            for (int i = 0; i < 8; i++)
                a[lane / 4 + (i & 2) * 4][lane % 4 * 2 + i % 2 + (i & 4) * 2] =
                    widen(first.is_bf16, lanes[lane].a[i / 2] >> i % 2 * 16);
        for (int k = 0; k < 16; k++)
            for (int n = 0; n < first.columns; n += 8) read(first.b_descriptor, k, n, &b[n][k], 16);
    } else {
        for (int k = 0; k < 16; k += 8) {
            for (int m = 0; m < 16; m++) read(first.a_descriptor, 16 * quarter + m, k, &a[m][k], 1);
            for (int n = 0; n < first.columns; n++) read(first.b_descriptor, n, k, &b[n][k], 1);
        }
    }
    for (int lane = 0; lane < WARP; lane++) {
        for (int i = 0; i < first.columns / 2; i++) {
            const float *row = a[lane / 4 + (i & 2) * 4], *column = b[i / 4 * 8 + lane % 4 * 2 + i % 2];
            float& sum = lanes[lane].sums[i];
            sum = add_eight(add_eight(first.adds ? sum : 0, row, column), row + 8, column + 8);
        }
    }
}

template void mma_m16n8k16<false>(Operands*);
template void mma_m16n8k16<true>(Operands*);
template void ldmatrix_x4<false>(Operands*);
template void ldmatrix_x4<true>(Operands*);
}  // namespace emulator
