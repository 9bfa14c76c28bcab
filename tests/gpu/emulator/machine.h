// The emulated GPU, as its driver sees it.
#pragma once
#include <cuda.h>

#include <string>
#include <vector>

#define IS_MACHINE
#include "language.h"

namespace emulator {
constexpr size_t CAPACITY = size_t(256) << 30;  // of address space: pages that nothing touches take no memory

char* allocate(size_t size);  // null if it does not fit
bool release(char* start);
size_t allocated();
bool is_allocated(const void* start, size_t size);

struct Launch {
    const Module* module;
    Dim grid, block;
    std::vector<std::vector<char>> parameters;
};

struct Fault {
    CUresult status = CUDA_SUCCESS;
    std::string reason;
};

bool is_within_limits(const Launch& launch);
Fault execute(Launch& launch);
}  // namespace emulator
