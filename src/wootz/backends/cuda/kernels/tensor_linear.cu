// linear of many rows on tensor cores, for x and a dense weight of one 16-bit type. The weight is the left operand.
//
// A block has 128 rows of the weight, 32 for each warp, a band of rows of x, and one split of K. It walks through
// that in steps of DEPTH columns, and copies the next STAGES - 1 steps into shared memory while it multiplies one.
#include "fragments.cuh"
#include "matrices.cuh"
#include "product.cuh"

[[maybe_unused]] constexpr int THREADS = 128, WIDTH = 128;  // add_splits is compiled alone too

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

// With several splits, `product.out` has M rows of float32 for each, and `add_splits` follows.
template <class T, int BAND, int DEPTH, int STAGES>
__global__ void __launch_bounds__(THREADS, 1) tensor_gemm(Dense<T> x, Dense<T> weight, Product product, i64 splits) {
    struct Stage {
        Tile<BAND, DEPTH / 8> x;
        Tile<WIDTH, DEPTH / 8> weight;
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
            const i64 piece = (first + step) * (DEPTH / 8);
            copy_tile(stage.x, x.first.data, x.pitch, top, product.m, piece, x.columns / 8);
            copy_tile(stage.weight, weight.first.data, weight.pitch, left, product.n, piece, weight.columns / 8);
        }
        commit_copies();  // even of nothing, so that every wait has the same count
    };

    UNROLL for (int step = 0; step < STAGES - 1; step++) start(step);
    Floats<4> sums[BAND / 8][2] = {};
    UNROLL_BY(1) for (int step = 0; step < steps; step++) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();  // this step has landed, and the last one's stage is free
        start(step + STAGES - 1);
        const Stage& stage = stages[step % STAGES];
        UNROLL for (int block = 0; block < DEPTH / BLOCK; block++) {
            Words<4> fragments[2][2];
            UNROLL for (int i = 0; i < 4; i++)
                fragments[i / 2][i % 2] = stage.weight.square(own + 16 * (i / 2), 4 * block + 2 * (i % 2));
            UNROLL for (int r = 0; r < BAND / 8; r++) {
                const Words<4> values = stage.x.wide(8 * r, 4 * block);
                UNROLL for (int i = 0; i < 4; i++) multiply<T>(sums[r][i / 2], fragments[i / 2][i % 2], values, i % 2);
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
