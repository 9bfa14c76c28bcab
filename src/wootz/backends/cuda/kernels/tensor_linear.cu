// linear on tensor cores, for 16-bit x. The weight is the left operand, so that 8 rows of x already fill a product.
//
// A block has 128 rows of the weight, 32 for each warp, a band of rows of x, and one split of K. It walks through
// that in steps of DEPTH columns, and copies the next STAGES - 1 steps into shared memory while it multiplies one.
#include "fragments.cuh"
#include "matrices.cuh"
#include "product.cuh"

constexpr int THREADS = 128, WIDTH = 128;

// Starts copying a tile from the rows `top` on of a matrix. Past its last row that one is copied again, and past
// `end`, which like `first` counts the pieces of a row, zeros.
template <int ROWS, int PIECES>
void copy_tile(Tile<ROWS, PIECES>& tile, const char* matrix, i64 pitch, i64 top, i64 rows, i64 first, i64 end) {
    constexpr int AT_ONCE = THREADS / PIECES;
    const int piece = threadIdx.x % PIECES, last = least<i64>(rows - top, ROWS) - 1;
    const bool wanted = first + piece < end;
    const char* source = matrix + top * pitch + (wanted ? first + piece : 0) * sizeof(Piece);
    UNROLL for (int turn = 0; turn < (ROWS + AT_ONCE - 1) / AT_ONCE; turn++) {
        const int row = turn * AT_ONCE + threadIdx.x / PIECES;
        if (ROWS % AT_ONCE == 0 || row < ROWS)
            copy_async(&tile.at[row][piece], source + least(row, last) * pitch, wanted);
    }
}

// A loader copies a step of the weight into a Stage, and yields from it a Fragment of 16 rows and 32 columns. What
// is too small to be copied in pieces, it fetches into registers a step ahead.
template <class T, class Weight, int DEPTH>
struct Loader;

template <class T, int DEPTH>
struct Loader<T, Dense<T>, DEPTH> {
    using Stage = Tile<WIDTH, DEPTH / 8>;
    struct Fetched {};

    struct Fragment {
        Words<4> halves[2];

        void add_product(Floats<4>& sums, const Words<4>& x) const {
            UNROLL for (int half = 0; half < 2; half++) multiply<T>(sums, halves[half], x, half);
        }
    };

    static void copy(Stage& stage, const Dense<T>& weight, i64 left, i64 n, i64 k) {
        copy_tile(stage, weight.first.data, weight.pitch, left, n, k / 8, weight.columns / 8);
    }
    static Fetched fetch(const Dense<T>&, i64, i64, i64) { return {}; }
    static Fragment fragment(const Stage& stage, const Fetched&, int row, int block) {
        return {stage.square(row, 4 * block), stage.square(row, 4 * block + 2)};
    }
};

// Codes less their zero are small integers, which both 16-bit types hold exactly. They meet x as they are, and the
// scale meets each block's sum in float32: so no weight is rounded.
template <class T, int BITS, Extras EXTRAS, int DEPTH>
struct Loader<T, Coded<BITS, EXTRAS>, DEPTH> {
    static_assert(DEPTH == 4 * BLOCK, "the four lanes of a row fetch a block's header each");
    using Weight = Coded<BITS, EXTRAS>;
    static constexpr int PIECES = Weight::LOW / 4;  // of a block
    static constexpr bool IS_BF16 = is<T, bf16>;
    using Stage = Tile<WIDTH, 4 * PIECES>;
    struct Fetched { typename Weight::Header rows[2]; };

    struct Fragment {
        Words<4> halves[2];
        float steps[2][2], offsets[2];  // by row, and by half of the block

        void add_product(Floats<4>& sums, const Words<4>& x) const {
            Floats<4> part{};
            UNROLL for (int half = 0; half < 2; half++) {
                multiply<T>(part, halves[half], x, half);
                if (half || Weight::GROUPS == 2) {
                    UNROLL for (int e = 0; e < 4; e++) sums[e] += part[e] * steps[e / 2][half];
                    part = {};
                }
            }
            if constexpr (EXTRAS == MINS) {  // a product with ones gives the sums of x
                constexpr u32 ONES = ONE<T> * IN_BOTH;
                UNROLL for (int half = 0; half < 2; half++) multiply<T>(part, {ONES, ONES, ONES, ONES}, x, half);
                UNROLL for (int e = 0; e < 4; e++) sums[e] -= part[e] * offsets[e / 2];
            }
        }
    };

    static void copy(Stage& stage, const Weight& weight, i64 left, i64 n, i64 k) {
        const i64 end = weight.columns / BLOCK * PIECES;
        copy_tile(stage, (const char*)weight.codes, end * sizeof(Piece), left, n, k / BLOCK * PIECES, end);
    }

    static Fetched fetch(const Weight& weight, i64 row, i64 n, i64 k) {
        const i64 column = least(k + lane() % 4 * BLOCK, weight.columns - BLOCK), own = row + lane() / 4;
        return {weight.header(least(own, n - 1), column), weight.header(least(own + 8, n - 1), column)};
    }

    // Two of a quad's codes, less `zero`. In the low bits of 1024 or 128, a code is that number plus itself.
    static u32 decode(u32 quad, int which, int zero) {
        constexpr u32 BASE = IS_BF16 ? 0x43004300 : 0x64006400;
        const u32 pair = __byte_perm(quad, BASE, which ? 0x5352 : 0x5150);
        // bfloat16 has room for only 7 bits. The eighth, at a zero of 128, decides between taking off 128 and 256.
        if constexpr (IS_BF16 && BITS == 8)
            return subtract_pairs<true>(pair & 0xFF7FFF7F, (pair & 0xFF80FF80) ^ 0x00800080);
        else
            return subtract_pairs<IS_BF16>(pair, BASE + zero * IN_BOTH);
    }

    static Fragment fragment(const Stage& stage, const Fetched& fetched, int row, int block) {
        const int q = lane() % 4;
        auto of_block = [=](auto value) { return from_lane(value, lane() - q + block); };
        Fragment result;
        UNROLL for (int r = 0; r < 2; r++) {
            const auto& header = fetched.rows[r];
            const auto low = ((const Words<PIECES>*)stage.at[row + 8 * r + lane() / 4])[4 * block + q];
            const int zero = EXTRAS == SCALES ? header.zero : of_block(header.zero);
            u32 high = 0;
            if constexpr (Weight::HIGH > 0) {
                const auto words = of_block(header.high);
                high = q / 2 ? words[Weight::HIGH - 1] : words[0];
            }
            UNROLL for (int half = 0; half < 2; half++) {
                const u32 quad = Weight::quad(low[half % PIECES], high, 2 * q + half, half);
                UNROLL for (int which = 0; which < 2; which++)
                    result.halves[half][2 * which + r] = decode(quad, which, zero);
                if (half || Weight::GROUPS == 2) result.steps[r][half] = of_block(header.step(half));
            }
            if constexpr (EXTRAS == MINS) result.offsets[r] = of_block(header.offset());
        }
        return result;
    }
};

// With several splits, `product.out` has M rows of float32 for each, and `add_splits` follows.
template <class T, class Weight, int BAND, int DEPTH, int STAGES>
__global__ void __launch_bounds__(THREADS, 1) tensor_gemm(Dense<T> x, Weight weight, Product product, i64 splits) {
    using Load = Loader<T, Weight, DEPTH>;
    struct Stage {
        Tile<BAND, DEPTH / 8> x;
        typename Load::Stage weight;
    };
    Stage* stages = (Stage*)dynamic_shared();
    const i64 bands = ceil_div(product.m, BAND), top = block_number() % bands * BAND;
    const i64 split = block_number() / bands % splits, left = block_number() / bands / splits * WIDTH;
    if (left >= product.n) return;
    const i64 all_steps = ceil_div(weight.columns, DEPTH), first = all_steps * split / splits;
    const int steps = all_steps * (split + 1) / splits - first, own = threadIdx.x / WARP * 32;

    auto start = [&](int step) {
        if (step < steps) {
            Stage& stage = stages[step % STAGES];
            copy_tile(stage.x, x.first.data, x.pitch, top, product.m, (first + step) * (DEPTH / 8), x.columns / 8);
            Load::copy(stage.weight, weight, left, product.n, (first + step) * DEPTH);
        }
        commit_copies();  // even of nothing, so that every wait has the same count
    };
    using Fetched = Vector<typename Load::Fetched, 2>;
    auto fetch = [&](int step) {
        const i64 k = (first + step) * DEPTH, row = left + own;
        return Fetched{Load::fetch(weight, row, product.n, k), Load::fetch(weight, row + 16, product.n, k)};
    };

    UNROLL for (int step = 0; step < STAGES - 1; step++) start(step);
    Fetched next = fetch(0);
    Floats<4> sums[BAND / 8][2] = {};
    UNROLL_BY(1) for (int step = 0; step < steps; step++) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();  // this step has landed, and the last one's stage is free
        start(step + STAGES - 1);
        const Fetched fetched = next;
        next = fetch(step + 1);
        const Stage& stage = stages[step % STAGES];
        // Unrolled for a tall band, the decoding of all blocks would be hoisted until registers spill.
        UNROLL_BY(BAND < 32 || DEPTH < 128 ? 4 : 1) for (int block = 0; block < DEPTH / BLOCK; block++) {
            typename Load::Fragment fragments[2];
            UNROLL for (int f = 0; f < 2; f++)
                fragments[f] = Load::fragment(stage.weight, fetched[f], own + 16 * f, block);
            UNROLL for (int r = 0; r < BAND / 8; r++) {
                const Words<4> values = stage.x.wide(8 * r, 4 * block);
                UNROLL for (int f = 0; f < 2; f++) fragments[f].add_product(sums[r][f], values);
            }
        }
    }

    // Through shared memory, so that adjacent threads write adjacent columns.
    auto* results = (float(*)[WIDTH + 4])dynamic_shared();
    __syncthreads();
    UNROLL for (int r = 0; r < BAND / 8; r++)
        UNROLL for (int f = 0; f < 2; f++)
            UNROLL for (int e = 0; e < 4; e++)
                results[8 * r + lane() % 4 * 2 + e % 2][own + 16 * f + 8 * (e / 2) + lane() / 4] = sums[r][f][e];
    __syncthreads();
    for (int r = 0; r < least<i64>(BAND, product.m - top); r++)
        product.write(product.out[split * product.m + top + r], left + threadIdx.x, results[r][threadIdx.x]);
}

// A thread has an element, and adds its splits in their order.
__global__ void add_splits(const float* parts, Product product, i64 splits) {
    const i64 size = product.m * product.n, i = thread_number();
    if (i >= size) return;
    float sum = parts[i];
    UNROLL_BY(8) for (i64 split = 1; split < splits; split++) sum += parts[split * size + i];
    product.write(product.out[i / product.n], i % product.n, sum);
}
