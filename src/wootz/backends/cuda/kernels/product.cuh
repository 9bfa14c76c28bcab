// Where the kernels of linear put out[M, N] = x[M, K] weight[N, K]^T + bias.
#pragma once
#include "arrays.cuh"

struct Product {
    Rows out;
    Row bias;
    i64 m, n;

    void write(const Row& row, i64 column, float sum) const {
        if (column < n) row.set(column, bias ? sum + bias.number(column) : sum);
    }
};
