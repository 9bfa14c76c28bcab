// The reader of a quantized matrix, whose values are `scale * factor * (level - zero) - min * min_factor`.
// tiles.py draws its layout, and matrices.cuh says what a reader does.
#pragma once
#include "fragments.cuh"
#include "matrices.cuh"

// What a code stands for: itself, its entry in a table of levels below 128 or up to 255, or an 8-bit float.
enum Levels { CODES, TABLE, WIDE_TABLE, E4M3 };
// How a factor is stored. A NIBBLE shares its byte with the min factor.
enum Factor { ABSENT, INT8, NIBBLE, FLOAT8 };

constexpr u32 EACH_BYTE = 0x01010101, EACH_NIBBLE = 0x11111111;

// An instruction takes one constant, and the compiler would load a second anew each time. A block has only one axis.
inline u32 in_register(u32 constant) { return constant + threadIdx.y; }

inline u32 shifted(u32 word, int left) { return left < 0 ? word >> -left : word << left; }

// An E4M3 with a bias of 8 and no sign, from the low byte.
inline float widen_float8(u32 bits) { return widen_f16((bits & 127) << 7) * 128; }

// A lane's share of so many bits of each code of a tile.
template <int WIDTH>
struct Codes {
    static constexpr int BYTES = 256 * WIDTH, WORDS = WIDTH == 1 ? 2 : 4;  // the latter of one load
    u32 loaded[(WIDTH + 1) / 2][WORDS];

    void load(const char* start, u32 lane, u64 offset) {
        const char* own = settled(start + lane * WORDS * 4) + offset;
        UNROLL for (int n = 0; n < (WIDTH + 1) / 2; n++) load_once(loaded[n], own + n * WARP * WORDS * 4);
    }
    u32 word(int n) const { return loaded[n / WORDS][n % WORDS]; }

    // A fragment's nibbles, moved to the left, among other bits.
    u32 nibbles(int fragment, int left) const {
        return shifted(word(fragment * WIDTH / 4), left - fragment * WIDTH % 4);
    }
};

template <>
struct Codes<0> {
    static constexpr int BYTES = 0;
    void load(const char*, u32, u64) {}
};

// COUNT entries of SIZE bytes for each of a lane's two rows.
template <int SIZE, int COUNT>
struct Entries {
    static constexpr int BYTES = TILE_ROWS * SIZE * COUNT, OWN = 2 * SIZE * COUNT;
    Words<OWN < 4 ? 1 : OWN / 4> words;

    void load(const char* start, u32 lane, u64 offset) {
        const char* own = settled(start + lane / 4 * OWN) + offset;
        if constexpr (OWN == 2) words[0] = *reinterpret_cast<const u16*>(own);
        else if constexpr (OWN > 0) words = *reinterpret_cast<const decltype(words)*>(own);
    }

    static int first_byte(int r, int block, int half) { return (r * COUNT + (2 * block + half) * COUNT / 8) * SIZE; }

    // The entry of a half of a block, in the low bits.
    u32 at(int r, int block, int half) const {
        const int byte = first_byte(r, block, half);
        return words[byte / 4] >> byte % 4 * 8;
    }

    // `scale` times such an entry: a signed byte, or its nibble so many bits up. A byte within 2^15 is that float
    // plus the byte, which is far cheaper than a conversion.
    template <class Scale, bool IS_SIGNED>
    float times(float scale, int r, int block, int half, int right = 0) const {
        constexpr float ORIGIN = IS_SIGNED ? 32768 + 128 : 32768;
        const int byte = first_byte(r, block, half);
        const u32 word = IS_SIGNED ? words[byte / 4] ^ 128 * EACH_BYTE : words[byte / 4] >> right & 15 * EACH_BYTE;
        const float biased = __uint_as_float(__byte_perm(word, in_register(0x47000000), 0x7404 + byte % 4 * 16));
        return is<Scale, f16> ? fmaf(biased, scale, -ORIGIN * scale) : (biased - ORIGIN) * scale;  // the first is exact
    }
};

// A row of a tile has SPANS scales, 1 or 4, and a block has GROUPS factors.
template <int BITS, Levels LEVELS, class Scale, int SPANS, int GROUPS_, Factor FACTOR, Factor MIN_FACTOR, bool MINS,
          bool ZEROS>
struct Coded {
    const char* tiles;
    i64 columns;  // whole tiles
    i64 zero;
    u64 table[2];

    static constexpr bool IS_DENSE = false, HAS_MINS = MINS;
    static constexpr int BLOCKS = 4, GROUPS = GROUPS_, LOW = BITS < 4 ? 2 : BITS < 8 ? 4 : 8, HIGH = BITS - LOW;

    // Whether the next half of a block has another step.
    static constexpr bool ends_group(int block, int half) {
        return GROUPS == 2 || (half && (block == BLOCKS - 1 || SPANS > 1 || FACTOR || MIN_FACTOR));
    }

    struct Part {
        Codes<LOW> low;
        Codes<HIGH> high;
        Entries<is<Scale, f32> ? 4 : 2, SPANS> scales;
        Entries<2, MINS ? SPANS : 0> mins;
        Entries<1, FACTOR ? BLOCKS * GROUPS : 0> factors;
        Entries<1, MIN_FACTOR == INT8 ? BLOCKS * GROUPS : 0> min_factors;
        Entries<1, ZEROS ? SPANS : 0> zeros;
        u32 common_zero, table[4];

        static constexpr int BYTES = (256 * BITS + decltype(scales)::BYTES + decltype(mins)::BYTES +
            decltype(factors)::BYTES + decltype(min_factors)::BYTES + decltype(zeros)::BYTES + 31) / 32 * 32;

        float step(int r, int block, int half) const {
            const u32 bits = scales.at(r, block, half);
            const float scale = is<Scale, f32> ? __uint_as_float(bits) : first_of(Scale::type, bits);
            if constexpr (FACTOR == ABSENT) return scale;
            else if constexpr (FACTOR == FLOAT8) return scale * widen_float8(factors.at(r, block, half));
            else return factors.template times<Scale, FACTOR == INT8>(scale, r, block, half);
        }

        float offset(int r, int block, int half) const {
            const float min = MINS ? widen_f16(mins.at(r, block, half)) : 0;
            if constexpr (MIN_FACTOR == ABSENT) return min;
            else if constexpr (MIN_FACTOR == NIBBLE) return factors.template times<f16, false>(min, r, block, half, 4);
            else return min_factors.template times<f16, true>(min, r, block, half);
        }

        // The levels less their zero, which both 16-bit types hold exactly, as the left operand of `multiply`.
        template <class T>
        Words<4> fragment(int block, int half) const {
            const int n = 2 * block + half;
            Words<4> pairs;
            UNROLL for (int i = 0; i < 4; i++) {
                const u32 zero = ZEROS ? zeros.at(i % 2, block, half) & 255 : common_zero;
                if constexpr (BITS <= 4 && LEVELS == CODES) pairs[i] = of_nibbles<T>(nibbles(n), i, zero);
                else pairs[i] = of_bytes<T>(bytes(n, i % 2), i / 2, zero);
            }
            return pairs;
        }

        Floats<8> values(int r, int block) const {
            Floats<8> values;
            UNROLL for (int e = 0; e < 8; e++) {
                const u32 pair = fragment<f16>(block, e / 4)[(e & 2) + r];
                const float level = e % 2 ? second_of(F16, pair) : first_of(F16, pair);
                values[e] = level * step(r, block, e / 4) - offset(r, block, e / 4);
            }
            return values;
        }

        // Without a table, the bits above a code may be anything.
        u32 nibbles(int fragment) const {
            const u32 word = low.nibbles(fragment, 0);
            if constexpr (BITS == 3) return (word & 3 * EACH_NIBBLE) | (high.nibbles(fragment, 2) & 4 * EACH_NIBBLE);
            return BITS == 2 && LEVELS != CODES ? word & 3 * EACH_NIBBLE : word;
        }

        // The levels of one row of a fragment.
        u32 bytes(int fragment, int r) const {
            if constexpr (BITS == 8) {
                return low.word(2 * fragment + r);
            } else if constexpr (BITS > 4) {
                const u32 upper = high.nibbles(fragment, 4 - 4 * r) & ((1 << BITS) - 16) * EACH_BYTE;
                return (low.word(fragment) >> 4 * r & 15 * EACH_BYTE) | upper;
            } else {
                const u32 codes = nibbles(fragment);
                return __byte_perm(looked_up(codes, 0), looked_up(codes, 16), r ? 0x7531 : 0x6420);
            }
        }

        // The levels of four nibbles. One shuffle reaches eight entries.
        u32 looked_up(u32 nibbles, int first) const {
            const u32 within = (nibbles & 7 * EACH_NIBBLE) >> first, lower = __byte_perm(table[0], table[1], within);
            if constexpr (BITS < 4) return lower;
            const u32 sides = masked(nibbles >> 1, 4 * EACH_NIBBLE, in_register(0x32103210));
            return __byte_perm(lower, __byte_perm(table[2], table[3], within), sides >> first);
        }
    };

    // In the low bits of 1024 or 128, a level is that number plus itself.
    template <class T> static constexpr u32 BASE = (is<T, bf16> ? 0x4300 : 0x6400) * IN_BOTH;

    template <class T>
    static u32 of_nibbles(u32 nibbles, int pair, u32 zero) {
        // Four bits further up, the same goes for 64 in float16, which saves a shift.
        const int place = is<T, f16> ? pair % 2 * 4 : 0;
        const u32 base = place ? 0x5400 * IN_BOTH : BASE<T>, mask = ((1 << BITS) - 1) * IN_BOTH << place;
        const u32 biased = masked(nibbles >> (4 * pair - place), mask, in_register(base));
        return subtract_pairs<is<T, bf16>>(biased, base + zero * (IN_BOTH << place));
    }

    template <class T>
    static u32 of_bytes(u32 bytes, int pair, u32 zero) {
        constexpr bool IS_BF16 = is<T, bf16>;
        if constexpr (LEVELS == E4M3) {  // its bits, moved into place, are too small by a power of two
            const u32 upper = pair ? bytes : bytes << 8;
            const u32 small = (upper & 0x7F007F00) >> (IS_BF16 ? 4 : 1) | (upper & 0x80008000);
            return multiply_pairs<IS_BF16>(small, (IS_BF16 ? 0x7B80 : 0x5C00) * IN_BOTH);
        }
        const u32 biased = __byte_perm(bytes, in_register(BASE<T>), pair ? 0x5351 : 0x5250);
        const u32 origin = BASE<T> + zero * IN_BOTH;
        if constexpr (IS_BF16 && (BITS == 8 || LEVELS == WIDE_TABLE)) {
            // bfloat16 has room for only 7 bits. The eighth decides between taking off 128 and 256.
            auto less_128 = [](u32 x) { return subtract_pairs<true>(x & 0xFF7FFF7F, (x & 0xFF80FF80) ^ 0x00800080); };
            return subtract_pairs<true>(less_128(biased), less_128(origin));
        }
        return subtract_pairs<IS_BF16>(biased, origin);
    }

    // The first step of the two tiles that have this row.
    const char* pair_at(i64 row) const {
        return tiles + u64(row) / (2 * TILE_ROWS) * (u64(columns) / (BLOCKS * BLOCK)) * (2 * Part::BYTES);
    }

    template <int TILES>
    struct Strip {
        const Coded& matrix;
        u32 lane;
        const char* pairs[(TILES + 1) / 2];

        Part part(int tile, u32 step, int = 0) const {
            Part part;
            u64 offset = u64(step) * (2 * Part::BYTES) + tile % 2 * Part::BYTES;
            auto load = [&](auto&... fields) {
                ((fields.load(pairs[tile / 2], lane, offset), offset += fields.BYTES), ...);
            };
            load(part.low, part.high, part.scales, part.mins, part.factors, part.min_factors, part.zeros);
            part.common_zero = matrix.zero;
            memcpy(part.table, matrix.table, sizeof(table));
            return part;
        }
    };

    // So many tiles from row `top` on, which for several is a multiple of 32. The matrix has the row `last`.
    template <int TILES>
    Strip<TILES> strip(i64 top, i64 last, int lane) const {
        Strip<TILES> strip{*this, u32(lane)};
        UNROLL for (int t = 0; t < TILES; t += 2)
            strip.pairs[t / 2] = pair_at(t ? least(top + t * TILE_ROWS, last) : top);
        if (TILES == 1 && top & TILE_ROWS) strip.pairs[0] += Part::BYTES;
        return strip;
    }
};
