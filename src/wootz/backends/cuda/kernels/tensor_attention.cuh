// What the attention kernels on tensor cores share. They take fewer than 2^30 keys, and so count them in 32 bits.
//
// A warp has 16 pairs of a query and a head. A lane has two of them, 8 apart, and for each two of every eight keys or
// channels. Scores are in units of log 2.
#pragma once
#include "attention.cuh"
#include "fragments.cuh"

constexpr float LOG2_E = 1.44269504f, LOG_2 = 0.693147181f;

struct Span {
    int first, last;

    Span() = default;
    Span(Keys keys) : first(keys.first), last(keys.last) {}
    bool holds(int key) const { return u32(key - first) < u32(last - first); }
    bool holds(int key, int count) const { return first <= key && key + count <= last; }
    int first_tile() const { return first & -ALIGNED_KEYS; }
    int tiles(int keys) const { return (last - first_tile() + keys - 1) / keys; }
};

// The keys that any of a job's pairs sees, and those that all see but for the mask.
struct Horizon {
    Span any, all;

    Horizon() = default;
    Horizon(const Attention& a, const Job& job, int pairs) {
        const Keys earliest = a.visible(job.sequence, job.pair(0).token);
        const Keys latest = a.visible(job.sequence, job.pair(pairs - 1).token);
        any = Keys{earliest.first, latest.last}, all = Keys{latest.first, earliest.last};
    }
};

// Stands for a row whose page is out of range. These bits are NaN in every type, and no row is longer.
struct alignas(16) LostRow {
    u32 words[1024];
    constexpr LostRow() : words() {
        for (u32& word : words) word = 0x7FFF7FFF;
    }
};
__device__ const LostRow LOST_ROW;

template <int ROWS, int PIECES>
Piece& piece_of(Tile<ROWS, PIECES>& tile, int row, int piece) { return tile.at[row][piece]; }

// A warp starts copying ROWS rows of so many pieces into a tile that is PIECES wide, from its row `top` on. A lane has
// the address of row `lane % ROWS`, or null for zeros. Eight lanes copy a row together.
template <int ROWS, int PIECES, class Target>
void copy_rows(Target& tile, int top, const char* address, int pieces) {
    const int line = lane() / 8, member = lane() % 8;
    UNROLL for (int row = 0; row < ROWS; row += 4) {
        const Piece* source = (const Piece*)from_lane(address, row + line);
        // Any tile's layout repeats after 8 rows and after 8 pieces, so the rest of the way is a constant.
        Piece* corner = &piece_of(tile, top + row % 8 + line, member);
        UNROLL for (int piece = 0; piece < PIECES; piece += 8) {
            if (PIECES % 8 && piece + member >= PIECES) continue;
            Piece* target = corner + (&piece_of(tile, row / 8 * 8, piece) - &piece_of(tile, 0, 0));
            copy_async(target, source + member + piece, source && piece + member < pieces);
        }
    }
}

// Where a lane's key lies, if it is wanted.
struct Key {
    Slot slot;
    bool is_wanted;

    Key(const Attention& a, const Sequence& s, Span wanted, int key) : slot(), is_wanted(wanted.holds(key)) {
        if (is_wanted) slot = a.slot_of(s, key);
    }

    // For `copy_rows`.
    const char* in(const Attention& a, const Heads& array, i64 head) const {
        const char* address = a.holds(slot) ? array.at(slot.page, slot.offset, head).data : (const char*)&LOST_ROW;
        return is_wanted ? address : nullptr;
    }
};

// Visits each of a lane's scores with its row, 0 or 1, and its number.
template <int EIGHTS, class Visit>
void each_score(Floats<4> (&scores)[EIGHTS], Visit visit) {
    UNROLL for (int j = 0; j < EIGHTS; j++)
        UNROLL for (int e = 0; e < 4; e++) visit(scores[j][e], e / 2, 4 * j + e);
}

// How far the key of the score with this number lies behind the lane's first.
constexpr int key_of(int number) { return number / 4 * 8 + number % 2; }

// Two products' sums side by side are laid out as the left operand of the next.
template <class T>
Words<4> as_operand(const Floats<4>& left, const Floats<4>& right) {
    return {pair_of(T::type, left[0], left[1]), pair_of(T::type, left[2], left[3]),
            pair_of(T::type, right[0], right[1]), pair_of(T::type, right[2], right[3])};
}

// A bit for each of a lane's scores with the KEYS keys from `base` on: whether it is seen. Its first pair is `line`.
template <int KEYS>
u32 seen_keys(const Attention& a, const Job& job, int line, int base) {
    const int first = base + lane() % 4 * 2;
    u32 seen = 0;
    UNROLL_BY(1) for (int r = 0; r < 2; r++) {
        const Pair pair = job.pair(line + 8 * r);
        const Span span = a.visible(job.sequence, pair.token);
        u32 bits = 0;
        UNROLL for (int n = 0; n < KEYS / 2; n++)
            if (!(n & 2)) bits |= u32(span.holds(first + key_of(n))) << n;
        if (a.mask.first) {
            UNROLL_BY(4) for (int i = 0; i < KEYS / 4; i++) {
                const int n = i / 2 * 4 + i % 2;
                if (bits >> n & 1 && !a.allows(job.sequence, pair, first + key_of(n))) bits ^= 1u << n;
            }
        }
        seen |= bits << 2 * r;
    }
    return seen;
}

// The online softmax of a lane's two pairs, and their weighted sums of CHANNELS channels.
template <int CHANNELS>
struct Softmax {
    float row_maxes[2] = {-INFINITE, -INFINITE}, totals[2];
    Floats<4> sums[CHANNELS / 8] = {};

    Softmax(const Sequence& s) : totals{no_total(s), no_total(s)} {}

    // Turns products into weights. Unless it `is_partial`, all are seen.
    template <int EIGHTS>
    void weigh(Floats<4> (&scores)[EIGHTS], bool is_partial, u32 seen, float scale, float cap) {
        if (cap) each_score(scores, [&](float& score, int, int) { score = capped(score * scale, cap); });
        const float unit = cap ? LOG2_E : scale * LOG2_E;
        each_score(scores, [&](float& score, int, int) { score *= unit; });
        auto set_unseen = [&](float value) {
            if (is_partial) each_score(scores, [&](float& own, int, int n) { own = seen >> n & 1 ? own : value; });
        };
        set_unseen(-INFINITE);

        float raised[2] = {row_maxes[0], row_maxes[1]}, rescales[2];
        each_score(scores, [&](float score, int r, int) { raised[r] = fmaxf(raised[r], score); });
        UNROLL for (int r = 0; r < 2; r++) {
            raised[r] = reduce_lanes(raised[r], 4, Max());
            rescales[r] = fast_exp2(row_maxes[r] - shift_for(raised[r]));
            row_maxes[r] = raised[r];
            totals[r] *= rescales[r];
        }
        rescale(rescales);
        each_score(scores, [&](float& score, int r, int) { score = fast_exp2(score - shift_for(row_maxes[r])); });
        set_unseen(UNSEEN);
        each_score(scores, [&](float weight, int r, int) { totals[r] += weight; });
    }

    void rescale(const float (&factors)[2]) {
        each_score(sums, [&](float& sum, int r, int) { sum *= factors[r]; });
    }

    // sums += weights values, of the 16 rows from `row` on and the channels from `piece` on. Zero times a NaN or an
    // infinity is not zero, so where some keys are unseen it takes CARE: such values count as zeros, and a second
    // product finds the sums that did see one.
    template <class T, bool CARE, class Values>
    void add_values(const Words<4>& weights, const Values& tile, int row, int piece) {
        constexpr u32 EXPONENT = (is<T, bf16> ? 0x7F80 : 0x7C00) * IN_BOTH, CARRY = 0x8000 * IN_BOTH - EXPONENT;
        UNROLL for (int c = 0; c < CHANNELS / 16; c++) {
            Words<4> values = tile.template square<true>(row, piece + 2 * c), nonfinite;
            u32 any = 0;
            if constexpr (CARE) {
                UNROLL for (int i = 0; i < 4; i++)
                    any |= nonfinite[i] = ((values[i] & EXPONENT) + CARRY) >> 15 & IN_BOTH;
            }
            if (CARE && __any_sync(WHOLE_WARP, any)) {
                Words<4> seen;
                UNROLL for (int i = 0; i < 4; i++) {
                    seen[i] = (~weights[i] >> 15 & IN_BOTH) * ONE<T>;
                    values[i] &= ~(nonfinite[i] * 0xFFFF), nonfinite[i] *= ONE<T>;
                }
                UNROLL for (int half = 0; half < 2; half++) {
                    Floats<4> met{};
                    multiply<T>(met, seen, nonfinite, half);
                    UNROLL for (int e = 0; e < 4; e++)
                        if (met[e]) sums[2 * c + half][e] = NOT_A_NUMBER;
                }
            }
            UNROLL for (int half = 0; half < 2; half++) multiply<T>(sums[2 * c + half], weights, values, half);
        }
    }

    // The whole warp calls these two.
    Denominator denominator(int r) const { return {row_maxes[r] * LOG_2, reduce_lanes(totals[r], 4, Sum())}; }

    // Neighbours swap halves first, so that four lanes write a whole sector.
    template <class T>
    void store(int r, Result result, int dim) const {
        const bool is_odd = lane() % 2;
        UNROLL for (int c = 0; c < CHANNELS / 8; c += 2) {
            auto pair = [&](int i) {
                return pair_of(T::type, sums[i][2 * r] * result.factor, sums[i][2 * r + 1] * result.factor);
            };
            const u32 left = pair(c), right = pair(c + 1), other = exchange(is_odd ? left : right, 1);
            const int channel = 8 * (c + is_odd) + (lane() & 2) * 2;
            const Words<2> four = {is_odd ? other : left, is_odd ? right : other};
            if (channel < dim) result.row.packet_at<T, 4>(channel)->words = four;
        }
    }
};
