// linear for many rows without tensor cores, and what prepares any product. Each takes x in whole, aligned vectors.
#include "coded.cuh"
#include "product.cuh"

// Makes such an x: padded with zeros, and in the weight's order of columns if it has one. A thread has an element.
__global__ void arrange(Rows xs, Row order, Rows outs, i64 rows, i64 width, i64 padded) {
    const i64 row = thread_number() / padded, i = thread_number() % padded;
    if (row >= rows) return;
    const i64 column = order ? order.index(i) : i;
    outs[row].set(i, u64(column) < u64(width) ? xs[row].number(column) : 0);
}

// Makes a dense matrix of `rows` rows from `top` on, a multiple of 32. A warp has a tile.
template <class Weight, class T>
__global__ void __launch_bounds__(256) dequantize(Weight weight, Dense<T> out, i64 top, i64 rows) {
    const i64 steps = weight.columns / (Weight::BLOCKS * BLOCK), warp = thread_number() / WARP;
    const i64 first = u64(warp) / u64(steps) * TILE_ROWS, step = warp - first / TILE_ROWS * steps;
    if (first >= rows) return;
    const auto part = weight.template strip<1>(top + first, top + first, lane()).part(0, step);
    UNROLL for (int r = 0; r < 2; r++) {
        const i64 row = first + 8 * r + lane() / 4, end = row < rows ? out.columns : 0;
        UNROLL for (int block = 0; block < Weight::BLOCKS; block++) {
            constexpr int GROUPS = Weight::GROUPS, V = 8 / GROUPS;
            const Floats<8> values = part.values(r, block);
            UNROLL for (int group = 0; group < GROUPS; group++) {
                Floats<V> own;
                UNROLL for (int e = 0; e < V; e++) own[e] = values[V * group + e];
                const i64 column = (step * Weight::BLOCKS + block) * BLOCK + column_of<GROUPS>(lane(), group);
                out.row(row).template store<T, V>(column, end, own);
            }
        }
    }
}

// Decodes a block of a row into a column of shared memory.
template <class T>
void stage(const Dense<T>& matrix, i64 row, i64 k, float* column, int pitch) {
    Packet<T, 8> packets[BLOCK / 8];
    UNROLL for (int n = 0; n < BLOCK / 8; n++) packets[n] = matrix.fetch(row, k + 8 * n);
    UNROLL for (int n = 0; n < BLOCK / 8; n++) {
        const Floats<8> values = packets[n].widen();
        UNROLL for (int e = 0; e < 8; e++) column[(8 * n + e) * pitch] = values[e];
    }
}

// A block has a TILE × TILE piece of the output, and a thread 8 rows of 4 columns in every 64.
// For each 32 of K, half of the threads stage a row of x each, and half a row of the weight.
template <class X, class W, int TILE>
__global__ void __launch_bounds__(2 * TILE, 256 / TILE) gemm(Dense<X> x, Dense<W> weight, Product product) {
    constexpr int GROUPS = TILE / 64;
    __shared__ Floats<4> xs[BLOCK][TILE / 4], weights[BLOCK][TILE / 4];
    const i64 bands = ceil_div(product.m, TILE);
    const i64 top = block_number() % bands * TILE, left = block_number() / bands * TILE;
    if (left >= product.n) return;
    const int line = threadIdx.x % TILE, across = threadIdx.x % 16, down = threadIdx.x / 16;

    float sums[8][GROUPS][4] = {};
    for (i64 k = 0; k < weight.columns; k += BLOCK) {
        if (threadIdx.x < TILE) stage(x, least(top + line, product.m - 1), k, (float*)xs + line, TILE);
        else stage(weight, least(left + line, product.n - 1), k, (float*)weights + line, TILE);
        __syncthreads();
        UNROLL_BY(8) for (int i = 0; i < BLOCK; i++) {
            const Floats<4> a[2] = {xs[i][2 * down], xs[i][2 * down + 1]};
            UNROLL for (int g = 0; g < GROUPS; g++) {
                const Floats<4> b = weights[i][16 * g + across];
                UNROLL for (int r = 0; r < 8; r++)
                    UNROLL for (int e = 0; e < 4; e++) sums[r][g][e] += a[r / 4][r % 4] * b[e];
            }
        }
        __syncthreads();
    }
    UNROLL for (int r = 0; r < 8; r++) {
        if (top + 8 * down + r >= product.m) break;
        const Row out = product.out[top + 8 * down + r];
        UNROLL for (int g = 0; g < GROUPS; g++)
            UNROLL for (int e = 0; e < 4; e++) product.write(out, left + 64 * g + 4 * across + e, sums[r][g][e]);
    }
}
