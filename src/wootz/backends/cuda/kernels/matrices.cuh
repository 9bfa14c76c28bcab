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

// Values `scale * factor * (code - zero) - min * min_factor`, in the planes that matrix.py describes.
// A PLAIN matrix has only codes and float16 scales. Its rows are whole blocks, and no reader goes past them.
template <int BITS, bool PLAIN>
struct Coded {
    const u32 *codes, *high_bits;
    const u16* scales;
    const float* wide_scales;  // instead of `scales`
    const i8 *factors, *zeros;
    const u16* mins;
    const i8* min_factors;
    i64 columns, spans;
    i64 span_inverse;  // 2^32 over a span's blocks, rounded up
    i64 groups;        // in a block: 1 or 2
    i64 zero;

    static constexpr int CHUNK = BLOCK, LOW = BITS == 8 ? 8 : 4, HIGH = BITS - LOW;

    struct Chunk {
        Words<LOW> low;
        Words<HIGH == 2 ? 2 : 1> high;
        u16 scale = 0x3C00, min = 0;  // float16 1 and 0
        float wide_scale = 1;
        int zero, factors[2] = {1, 1}, min_factors[2] = {1, 1};

        // The codes of columns 4 * n and on, one in each byte.
        u32 quad(int n) const {
            if constexpr (BITS == 8) return low[n];
            const u32 nibbles = low[n / 2] >> n % 2 * 4 & 0x0F0F0F0F;
            if constexpr (HIGH == 1) return nibbles | (high[0] >> n & 0x01010101) << 4;
            if constexpr (HIGH == 2) return nibbles | (high[n / 4] >> n % 4 * 2 & 0x03030303) << 4;
            return nibbles;
        }

        Floats<8> octet(int n) const {
            const float step = widen_f16(scale) * wide_scale * factors[n / 2];
            const float offset = widen_f16(min) * min_factors[n / 2];
            Floats<8> values;
            UNROLL for (int e = 0; e < 8; e++) {
                // A code in the low byte of 2^23 is that float plus the code: far cheaper than a conversion.
                const float code = __uint_as_float(__byte_perm(quad(2 * n + e / 4), 0x4B000000, 0x7440 + e % 4));
                values[e] = (code - float(0x800000 + zero)) * step - offset;
            }
            return values;
        }
    };

    Chunk fetch(i64 row, i64 column) const {
        const u32 in_row = u64(column) / BLOCK;
        const i64 block = row * (u64(columns) / BLOCK) + in_row, span = row * spans + (in_row * u64(span_inverse) >> 32);
        Chunk chunk;
        chunk.low = reinterpret_cast<const Words<LOW>*>(codes)[block];
        if constexpr (HIGH > 0) chunk.high = reinterpret_cast<const Words<HIGH>*>(high_bits)[block];
        chunk.zero = zero;
        if (PLAIN || scales) chunk.scale = scales[span];
        if constexpr (!PLAIN) {
            if (wide_scales) chunk.wide_scale = wide_scales[span];
            if (zeros) chunk.zero = zeros[span];
            if (mins) chunk.min = mins[span];
            UNROLL for (int half = 0; half < 2; half++) {
                const i64 group = block * groups + half * (groups - 1);
                if (factors) chunk.factors[half] = factors[group];
                if (min_factors) chunk.min_factors[half] = min_factors[group];
            }
        }
        return chunk;
    }
};
