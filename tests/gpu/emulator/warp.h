// The instructions that a whole warp executes together, after the PTX manual.
#pragma once

namespace emulator {
constexpr int WARP = 32;

// What one lane brings to such an instruction, and takes from it.
struct Operands {
    unsigned words[6];
    float sums[4];
    const void* address;
};

using Instruction = void (*)(Operands* lanes);

void shuffle_words(Operands* lanes);  // words[0] from the lane words[1]
void vote_any(Operands* lanes);
template <bool IS_BF16> void mma_m16n8k16(Operands* lanes);  // words: four of A, then two of B
template <bool TRANSPOSED> void ldmatrix_x4(Operands* lanes);

// A warp's quarter of a wgmma, from its lanes' products. `piece` finds the 16 bytes at a shared address.
struct Product;
void wgmma(const Product* lanes, int quarter, const unsigned short* (*piece)(unsigned address));
}  // namespace emulator
