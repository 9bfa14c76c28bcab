// linear without tensor cores. Every product takes x in whole, aligned vectors.
#include "matrices.cuh"
#include "product.cuh"
#include "teams.cuh"

// Makes such an x: padded with zeros, and in the weight's order of columns if it has one. A thread has an element.
__global__ void arrange(Rows xs, Row order, Rows outs, i64 rows, i64 width, i64 padded) {
    const i64 row = thread_number() / padded, i = thread_number() % padded;
    if (row >= rows) return;
    const i64 column = order ? order.index(i) : i;
    outs[row].set(i, u64(column) < u64(width) ? xs[row].number(column) : 0);
}

// For few rows. A team streams STREAMS rows of the weight past M rows of x; its threads take the chunks in turn.
template <class X, class Weight, int M>
__global__ void __launch_bounds__(256) gemv(Dense<X> x, Weight weight, Product product) {
    constexpr int STREAMS = 4;
    const Team<> team;
    const i64 bands = ceil_div(product.m, M), top = team.row % bands * M, left = team.row / bands * STREAMS;
    const i64 end = left < product.n ? weight.columns : 0;
    Floats<M * STREAMS> sums{};
    for (i64 k = team.rank * Weight::CHUNK; k < end; k += team.size * Weight::CHUNK) {
        // Past an edge the last row is read again, and its sums are dropped.
        typename Weight::Chunk chunks[STREAMS];
        UNROLL for (int s = 0; s < STREAMS; s++) chunks[s] = weight.fetch(least(left + s, product.n - 1), k);
        UNROLL for (int n = 0; n < Weight::CHUNK / 8; n++) {
            Floats<8> weights[STREAMS];
            UNROLL for (int s = 0; s < STREAMS; s++) weights[s] = chunks[s].octet(n);
            UNROLL for (int r = 0; r < M; r++) {
                const Floats<8> values = x.fetch(least(top + r, product.m - 1), k + 8 * n).octet(0);
                UNROLL for (int s = 0; s < STREAMS; s++)
                    UNROLL for (int e = 0; e < 8; e++) sums[r * STREAMS + s] += values[e] * weights[s][e];
            }
        }
    }
    sums = team.reduce(sums, Sum());
    float own = 0;
    UNROLL for (int i = 0; i < M * STREAMS; i++) own = team.rank == i ? sums[i] : own;
    if (const i64 row = top + team.rank / STREAMS; team.rank < M * STREAMS && row < product.m)
        product.write(product.out[row], left + team.rank % STREAMS, own);
}

// Decodes a block of a row into a column of shared memory.
template <class Matrix>
void stage(const Matrix& matrix, i64 row, i64 k, float* column, int pitch) {
    typename Matrix::Chunk chunks[BLOCK / Matrix::CHUNK];
    UNROLL for (int c = 0; c < BLOCK / Matrix::CHUNK; c++) chunks[c] = matrix.fetch(row, k + c * Matrix::CHUNK);
    UNROLL for (int n = 0; n < BLOCK / 8; n++) {
        const Floats<8> values = chunks[8 * n / Matrix::CHUNK].octet(n);
        UNROLL for (int e = 0; e < 8; e++) column[(8 * n + e) * pitch] = values[e];
    }
}

// For many rows. A block has a TILE × TILE piece of the output, and a thread 8 rows of 4 columns in every 64.
// For each 32 of K, half of the threads stage a row of x each, and half a row of the weight.
template <class X, class Weight, int TILE>
__global__ void __launch_bounds__(2 * TILE, 256 / TILE) gemm(Dense<X> x, Weight weight, Product product) {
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
