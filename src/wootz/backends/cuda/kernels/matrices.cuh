// The reader of a dense matrix. Columns from `columns` on are zeros.
//
// Like the reader in coded.cuh, it gives a warp a Part of 16 rows and some blocks. Lane 4g + q has the rows g and
// g + 8, and four columns of each half of a block. A product does not mind which, if x is read in the same way.
#pragma once
#include "teams.cuh"

constexpr int BLOCK = 32, TILE_ROWS = 16;

template <class T>
struct Dense {
    Row first;
    i64 pitch, columns;

    static constexpr bool IS_DENSE = true, HAS_MINS = false;
    static constexpr int BLOCKS = 2, GROUPS = 1;

    Row row(i64 number) const { return first.moved(number * pitch); }
    Packet<T, 8> fetch(i64 number, i64 column) const { return row(number).template fetch<T, 8>(column, columns); }

    struct Part {
        Packet<T, 8> packets[2][BLOCKS];

        Floats<8> values(int r, int block) const { return packets[r][block].widen(); }

        template <class>
        Words<4> fragment(int block, int half) const {
            const auto &upper = packets[0][block].words, &lower = packets[1][block].words;
            return {upper[2 * half], lower[2 * half], upper[2 * half + 1], lower[2 * half + 1]};
        }
    };

    template <int TILES>
    struct Strip {
        Row rows[2 * TILES];  // from the lane's first column on
        i64 columns;

        // Of the step, x has `left` columns from the lane's first on, in whole vectors.
        Part part(int tile, u32 step, int left) const {
            Part part{};
            UNROLL for (int i = 0; i < 2 * BLOCKS; i++) {
                const Row& own = rows[2 * tile + i / BLOCKS];
                const i64 column = i64(step) * (BLOCKS * BLOCK) + i % BLOCKS * BLOCK;
                Packet<T, 8>& packet = part.packets[i / BLOCKS][i % BLOCKS];
                if (i % BLOCKS * BLOCK >= left) continue;
                if constexpr (Packet<T, 8>::IS_NARROW) load_once(packet.words.at, own.packet_at<T, 8>(column));
                else packet = own.fetch<T, 8>(column, is<T, Any> ? columns : column + 8);
            }
            return part;
        }
    };

    // So many tiles, from row `top` on. Past the row `last`, that one is read again.
    template <int TILES>
    Strip<TILES> strip(i64 top, i64 last, int lane) const {
        Strip<TILES> strip;
        strip.columns = columns - lane % 4 * 8;
        UNROLL for (int i = 0; i < 2 * TILES; i++)
            strip.rows[i] = row(least(top + 8 * i + lane / 4, last)).moved(lane % 4 * 8 * first.step);
        return strip;
    }
};

// Where in a block the four columns of a half begin that a lane has.
template <int GROUPS>
int column_of(int lane, int half) { return GROUPS == 1 ? lane % 4 * 8 + 4 * half : 16 * half + lane % 4 * 4; }
