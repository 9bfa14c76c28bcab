// Attention of many queries on tensor cores. A job is 64 pairs of a query and a head that share a KV head.
//
// A block has a job and a KV head, and a warp 16 of the pairs. Scores and weights stay in registers. The values of a
// step are copied while its scores are computed, and the next step's keys while the values are added.
#include "attention.cuh"
#include "fragments.cuh"

constexpr int PAIRS = 64, WARPS = 4;

// Stand for the address of a row that is all zeros, or all NaN.
constexpr u64 ABSENT = 0, LOST = 1;

// Each warp starts copying its quarter of a tile. A lane has the address of row `lane % QUARTER` of that.
template <int ROWS, int PIECES>
void copy_rows(Tile<ROWS, PIECES>& tile, u64 address, i64 dim) {
    constexpr int QUARTER = ROWS / WARPS, AT_ONCE = WARP / PIECES;
    const int piece = lane() % PIECES;
    UNROLL for (int turn = 0; turn < QUARTER / AT_ONCE; turn++) {
        const int row = turn * AT_ONCE + lane() / PIECES;
        const u64 source = from_lane(address, row);
        const u32 filling = source == LOST ? 0x7FFF7FFF : 0;
        Piece& target = tile.at[threadIdx.x / WARP * QUARTER + row][piece];
        if (source > LOST && 8 * piece < dim) copy_async(&target, (const Piece*)source + piece, true);
        else target = Piece{{filling, filling, filling, filling}};
    }
    commit_copies();
}

// A bit for each of a lane's scores, which are those of two pairs with the keys `first`, the next, and every eighth on.
template <int KEYS>
u32 seen_keys(const Attention& a, const Job& job, int line, i64 first) {
    u32 seen = 0;
    UNROLL_BY(1) for (int r = 0; r < 2; r++) {
        const Pair pair = job.pair(line + 8 * r);
        const Keys range = a.visible(job.sequence, pair.token);
        UNROLL_BY(2) for (int i = 0; i < KEYS / 4; i++) {
            const i64 j = first + 8 * (i / 2) + i % 2;
            const bool sees = range.first <= j && j < range.last && a.allows(job.sequence, pair, j);
            seen |= u32(sees) << (4 * (i / 2) + 2 * r + i % 2);
        }
    }
    return seen;
}

template <class T, int KEYS, int DIM>
void add_scores(
    Floats<4> (&scores)[KEYS / 8], const Tile<PAIRS, DIM / 8>& queries, int row, const Tile<KEYS, DIM / 8>& keys
) {
    UNROLL for (int piece = 0; piece < DIM / 8; piece += 4) {
        const Words<4> halves[2] = {queries.square(row, piece), queries.square(row, piece + 2)};
        UNROLL for (int j = 0; j < KEYS / 8; j++) {
            const Words<4> eight = keys.wide(8 * j, piece);
            UNROLL for (int half = 0; half < 2; half++) multiply<T>(scores[j], halves[half], eight, half);
        }
    }
}

// sums += weights values. Zero times a NaN or an infinity is not zero, so where some keys are unseen it takes CARE:
// such values count as zeros, and a second product finds the sums that did see one.
template <class T, bool CARE, int KEYS, int DIM>
void add_values(Floats<4> (&sums)[DIM / 8], const Words<4> (&weights)[KEYS / 16], const Tile<KEYS, DIM / 8>& tile) {
    constexpr u32 EXPONENT = (is<T, bf16> ? 0x7F80 : 0x7C00) * IN_BOTH, CARRY = 0x8000 * IN_BOTH - EXPONENT;
    UNROLL for (int j = 0; j < KEYS / 16; j++) {
        Words<4> seen;
        UNROLL for (int i = 0; i < 4; i++) seen[i] = (~weights[j][i] >> 15 & IN_BOTH) * ONE<T>;
        UNROLL for (int c = 0; c < DIM / 16; c++) {
            Words<4> values = tile.template square<true>(16 * j, 2 * c), nonfinite;
            u32 any = 0;
            if constexpr (CARE) {
                UNROLL for (int i = 0; i < 4; i++)
                    any |= nonfinite[i] = ((values[i] & EXPONENT) + CARRY) >> 15 & IN_BOTH;
            }
            if (CARE && __any_sync(WHOLE_WARP, any)) {
                UNROLL for (int i = 0; i < 4; i++) values[i] &= ~(nonfinite[i] * 0xFFFF), nonfinite[i] *= ONE<T>;
                UNROLL for (int half = 0; half < 2; half++) {
                    Floats<4> met{};
                    multiply<T>(met, seen, nonfinite, half);
                    UNROLL for (int e = 0; e < 4; e++)
                        if (met[e]) sums[2 * c + half][e] = NOT_A_NUMBER;
                }
            }
            UNROLL for (int half = 0; half < 2; half++) multiply<T>(sums[2 * c + half], weights[j], values, half);
        }
    }
}

template <class T, int DIM, int KEYS>
__global__ void __launch_bounds__(WARPS * WARP, 1) flash(Attention a, float scale, float cap) {
    struct Tiles {
        Tile<PAIRS, DIM / 8> queries;
        Tile<KEYS, DIM / 8> keys, values;
    }& tiles = *(Tiles*)dynamic_shared();
    const Job job = a.job_of(block_number(), PAIRS);
    const Sequence& s = job.sequence;
    if (!s.queries) return;
    const int own = threadIdx.x / WARP * 16;
    // Every pair sees the keys from `latest.first` to `earliest.last`, and none those outside the two other ends.
    const Keys earliest = a.visible(s, job.pair(0).token), latest = a.visible(s, job.pair(PAIRS - 1).token);

    u64 next_value;
    auto start_keys = [&](i64 base) {
        const i64 j = base + threadIdx.x / WARP * (KEYS / WARPS) + lane() % (KEYS / WARPS);
        Row key, value;
        const bool exists = j < latest.last, is_found = exists && a.locate(s, j, job.kv_head, key, value);
        next_value = is_found ? u64(value.data) : ABSENT;
        copy_rows(tiles.keys, is_found ? u64(key.data) : exists ? LOST : ABSENT, a.dim);
    };
    if (earliest.first < latest.last) {
        copy_rows(tiles.queries, u64(a.query(a.q, s, job.pair(own + lane() % 16)).data), a.dim);
        start_keys(earliest.first);
    }

    // A lane has two pairs, 8 apart, and for each two of every eight keys or channels.
    float row_maxes[2] = {-INFINITE, -INFINITE}, totals[2] = {no_total(s), no_total(s)};
    Floats<4> sums[DIM / 8] = {};
    for (i64 base = earliest.first; base < latest.last; base += KEYS) {
        wait_for_copies<0>();
        __syncthreads();
        copy_rows(tiles.values, next_value, a.dim);

        const bool is_partial = a.mask.first || base < latest.first || base + KEYS > earliest.last;
        const u32 seen = is_partial ? seen_keys<KEYS>(a, job, own + lane() / 4, base + lane() % 4 * 2) : ~0u;
        const bool is_hidden = !__any_sync(WHOLE_WARP, seen);

        Floats<4> scores[KEYS / 8] = {};
        if (!is_hidden) add_scores<T, KEYS, DIM>(scores, tiles.queries, own, tiles.keys);
        wait_for_copies<0>();
        __syncthreads();
        if (base + KEYS < latest.last) start_keys(base + KEYS);
        if (is_hidden) continue;

        auto each = [&](auto visit) {  // with a score, its row, and whether its key is seen
            UNROLL for (int j = 0; j < KEYS / 8; j++)
                UNROLL for (int e = 0; e < 4; e++) visit(scores[j][e], e / 2, seen >> (4 * j + e) & 1);
        };
        each([&](float& score, int, bool) { score *= scale; });
        if (cap) each([&](float& score, int, bool) { score = capped(score, cap); });
        if (is_partial) each([&](float& score, int, bool sees) { score = sees ? score : -INFINITE; });

        float raised[2] = {row_maxes[0], row_maxes[1]};
        each([&](float score, int r, bool) { raised[r] = fmaxf(raised[r], score); });
        UNROLL for (int r = 0; r < 2; r++) {
            raised[r] = reduce_lanes(raised[r], 4, Max());
            const float rescale = weight_of(row_maxes[r], raised[r]);
            row_maxes[r] = raised[r];
            totals[r] *= rescale;
            UNROLL for (int c = 0; c < DIM / 8; c++) sums[c][2 * r] *= rescale, sums[c][2 * r + 1] *= rescale;
        }
        each([&](float& score, int r, bool) { score = fast_exp2((score - shift_for(row_maxes[r])) * 1.44269504f); });
        if (is_partial) each([&](float& weight, int, bool sees) { weight = sees ? weight : UNSEEN; });
        each([&](float weight, int r, bool) { totals[r] += weight; });

        // Two products' sums side by side are laid out as the left operand of the next.
        Words<4> weights[KEYS / 16];
        UNROLL for (int j = 0; j < KEYS / 8; j++)
            UNROLL for (int r = 0; r < 2; r++)
                weights[j / 2][j % 2 * 2 + r] = pair_of(T::type, scores[j][2 * r], scores[j][2 * r + 1]);
        if (is_partial) add_values<T, true, KEYS, DIM>(sums, weights, tiles.values);
        else add_values<T, false, KEYS, DIM>(sums, weights, tiles.values);
    }

    UNROLL for (int r = 0; r < 2; r++) {
        const int line = own + 8 * r + lane() / 4;
        const float total = reduce_lanes(totals[r], 4, Sum()), inverse = mean(1, total);
        const Row out = a.query(a.out, s, job.pair(line));
        UNROLL for (int c = 0; c < DIM / 8; c++) {
            const Floats<2> means = {sums[c][2 * r] * inverse, sums[c][2 * r + 1] * inverse};
            out.store<T, 2>(8 * c + lane() % 4 * 2, job.has(line) ? a.dim : 0, means);
        }
    }
}
