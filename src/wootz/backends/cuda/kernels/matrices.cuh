// Readers of a matrix. Each fetches a Chunk of CHUNK columns of a row, which then yields its values eight at a time.
// Columns from `columns` on are zeros.
#pragma once
#include "arrays.cuh"

constexpr int BLOCK = 32;

template <class T>
struct Dense {
    Row first;
    i64 pitch, columns;

    static constexpr int CHUNK = 8;
    struct Chunk {
        Packet<T, 8> packet;
        Floats<8> octet(int) const { return packet.widen(); }
    };
    Chunk fetch(i64 row, i64 column) const { return {first.moved(row * pitch).fetch<T, 8>(column, columns)}; }
};

// The planes that a matrix may have besides its codes: only float16 scales, any but mins, or any.
enum Extras { SCALES, NO_MINS, MINS };

// Values `scale * factor * (code - zero) - min * min_factor`, in the planes that gpu/layouts.py describes.
// Its rows are whole blocks, and no reader goes past them.
template <int BITS, Extras EXTRAS>
struct Coded {
    const u32 *codes, *high_bits;
    const u16* scales;
    const float* wide_scales;  // instead of `scales`
    const i8 *factors, *zeros;
    const u16* mins;
    const i8* min_factors;
    i64 columns, spans;
    i64 span_inverse;  // 2^32 over a span's blocks, rounded up
    i64 zero;

    static constexpr int CHUNK = BLOCK, LOW = BITS == 8 ? 8 : 4, HIGH = BITS - LOW;
    static constexpr int GROUPS = BITS == 6 ? 2 : 1;  // factors in a block

    // All of a block but its low bits, as it was loaded.
    struct Header {
        Words<HIGH == 2 ? 2 : 1> high{};
        u16 scale = 0x3C00, min = 0;  // float16 1 and 0
        float wide_scale = 1;
        int zero = 0, factors[2] = {1, 1}, min_factor = 1;

        float step(int half) const { return widen_f16(scale) * wide_scale * factors[half % GROUPS]; }
        float offset() const { return EXTRAS == MINS ? widen_f16(min) * min_factor : 0; }
    };

    // The codes of quad n, one in each byte, from the words that hold them. `half` is n % 2.
    static u32 quad(u32 low, u32 high, int n, int half) {
        if constexpr (BITS == 8) return low;
        constexpr u32 HIGH_BITS = ((1 << HIGH) - 1) * 0x01010101;
        return (low >> 4 * half & 0x0F0F0F0F) | (high >> n * HIGH % 8 & HIGH_BITS) << 4;
    }

    struct Chunk {
        Words<LOW> low;
        Header header;

        Floats<8> octet(int n) const {
            const float step = header.step(n / 2), offset = header.offset();
            Floats<8> values;
            UNROLL for (int e = 0; e < 8; e++) {
                const int which = e / 2 * 2 + n / 2;
                const u32 codes = quad(low[which * LOW / 8], header.high[which * HIGH / 8], which, n / 2);
                // A code in the low byte of 2^23 is that float plus the code: far cheaper than a conversion.
                const float code = __uint_as_float(__byte_perm(codes, 0x4B000000, 0x7440 + n % 2 * 2 + e % 2));
                values[e] = (code - float(0x800000 + header.zero)) * step - offset;
            }
            return values;
        }
    };

    i64 block(i64 row, i64 column) const { return row * (u64(columns) / BLOCK) + u64(column) / BLOCK; }

    Header header(i64 row, i64 column) const {
        const i64 here = block(row, column), span = row * spans + (u64(column) / BLOCK * span_inverse >> 32);
        Header header;
        if constexpr (HIGH > 0) header.high = reinterpret_cast<const Words<HIGH>*>(high_bits)[here];
        header.zero = zero;
        if (EXTRAS == SCALES || scales) header.scale = scales[span];
        if constexpr (EXTRAS != SCALES) {
            if (wide_scales) header.wide_scale = wide_scales[span];
            if (zeros) header.zero = zeros[span];
            UNROLL for (int group = 0; group < GROUPS; group++)
                if (factors) header.factors[group] = factors[here * GROUPS + group];
        }
        if constexpr (EXTRAS == MINS) {
            header.min = mins[span];
            if (min_factors) header.min_factor = min_factors[here];
        }
        return header;
    }

    Chunk fetch(i64 row, i64 column) const {
        return {reinterpret_cast<const Words<LOW>*>(codes)[block(row, column)], header(row, column)};
    }
};
