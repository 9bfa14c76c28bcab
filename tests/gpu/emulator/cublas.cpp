// cublasGemmEx by its definition: C = alpha op(A) op(B) + beta C, on matrices stored by columns.
#include <library_types.h>

#include <functional>

#include "machine.h"
#include "ptx.cuh"

CUresult submit_library_call(CUstream stream, std::function<void()> work);

namespace {
enum Status { SUCCESS = 0, INVALID_VALUE = 7, EXECUTION_FAILED = 13, NOT_SUPPORTED = 15 };
struct Handle {
    CUstream stream = nullptr;
    int math = 0;
};

struct Matrix {
    void* data;
    cudaDataType type;
    long leading;

    bool fits(long rows, long columns) const {
        return leading >= rows &&
               emulator::is_allocated(data, ((columns - 1) * leading + rows) * (type == CUDA_R_32F ? 4 : 2));
    }

    float at(long row, long column) const {
        const long i = column * leading + row;
        if (type == CUDA_R_32F) return ((float*)data)[i];
        return widen(type == CUDA_R_16BF, ((unsigned short*)data)[i]);
    }

    void set(long row, long column, float value) const {
        const long i = column * leading + row;
        const unsigned bits = __builtin_bit_cast(unsigned, value);
        if (type == CUDA_R_32F) ((float*)data)[i] = value;
        else if (type == CUDA_R_16F) ((unsigned short*)data)[i] = f16_pair(value, 0);
        else ((unsigned short*)data)[i] = value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    }
};
}  // namespace

extern "C" {
Status cublasCreate_v2(Handle** handle) { return *handle = new Handle, SUCCESS; }
Status cublasSetMathMode(Handle* handle, int math) { return handle->math = math, SUCCESS; }
Status cublasSetStream_v2(Handle* handle, CUstream stream) { return handle->stream = stream, SUCCESS; }
Status cublasSetWorkspace_v2(Handle*, void* start, size_t size) {
    return size_t(start) % 256 || !emulator::is_allocated(start, size) ? INVALID_VALUE : SUCCESS;
}

Status cublasGemmEx(
    Handle* handle, int transposes_a, int transposes_b, int m, int n, int k, const float* alpha, void* a_data,
    cudaDataType a_type, int lda, void* b_data, cudaDataType b_type, int ldb, const float* beta, void* c_data,
    cudaDataType c_type, int ldc, int compute, int
) {
    const Matrix a{a_data, a_type, lda}, b{b_data, b_type, ldb}, c{c_data, c_type, ldc};
    // Only float32 sums are modelled, so any setting that allows less is refused.
    const bool sums_in_float32 = handle->math == 16 && compute == (a_type == CUDA_R_32F ? 69 : 68);
    if (a_type != b_type || (c_type != a_type && c_type != CUDA_R_32F) || !sums_in_float32) return NOT_SUPPORTED;
    if (!(transposes_a ? a.fits(k, m) : a.fits(m, k)) || !(transposes_b ? b.fits(n, k) : b.fits(k, n)) || !c.fits(m, n))
        return INVALID_VALUE;
    const auto multiply = [=, alpha = *alpha, beta = *beta] {
        for (long j = 0; j < n; j++)
            for (long i = 0; i < m; i++) {
                float sum = 0;
                for (long p = 0; p < k; p++)
                    sum += (transposes_a ? a.at(p, i) : a.at(i, p)) * (transposes_b ? b.at(j, p) : b.at(p, j));
                c.set(i, j, alpha * sum + (beta ? beta * c.at(i, j) : 0));
            }
    };
    return submit_library_call(handle->stream, multiply) ? EXECUTION_FAILED : SUCCESS;
}
}
