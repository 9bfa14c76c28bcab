// What the tensor-core kernels share: tiles in shared memory, and products of fragments in registers.
#pragma once
#include "teams.cuh"

using Piece = Words<4>;  // the 16 bytes that are copied at a time, and that make a row of an 8 × 8 matrix

// Rows of so many pieces. With a spare piece each, eight successive rows lie in different banks.
template <int ROWS, int PIECES>
struct Tile {
    Piece at[ROWS][PIECES + 1];

    // Four matrices side by side: 8 rows of 32 columns.
    Words<4> wide(int row, int piece) const { return load<false>(row + lane() % 8, piece + lane() / 8); }

    // Four matrices down and then across: 16 rows of 16 columns.
    template <bool TRANSPOSED = false>
    Words<4> square(int row, int piece) const { return load<TRANSPOSED>(row + lane() % 16, piece + lane() / 16); }

    template <bool TRANSPOSED>
    Words<4> load(int row, int piece) const {
        Words<4> pairs;
        load_matrices<TRANSPOSED>(pairs.at, &at[row][piece]);
        return pairs;
    }
};

template <class T> constexpr u32 ONE = is<T, bf16> ? 0x3F80 : 0x3C00;
constexpr u32 IN_BOTH = 0x00010001;

// sums += a times the left or the right half of `b`.
template <class T>
void multiply(Floats<4>& sums, const Words<4>& a, const Words<4>& b, int half) {
    multiply<is<T, bf16>>(sums.at, a.at, b[2 * half], b[2 * half + 1]);
}
