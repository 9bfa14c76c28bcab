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
void set_usable(const char* start, bool is_usable);  // an allocation is usable at first
bool is_usable(const void* start, size_t size);

struct Launch {
    const Module* module;
    Dim grid, block;
    size_t dynamic_shared;
    std::vector<std::vector<char>> parameters;
};

struct Fault {
    CUresult status = CUDA_SUCCESS;
    std::string reason;
};

// Bytes for a block: unless a kernel is allowed more, and then at most, with compute capability 8.6 and with 9.0.
constexpr size_t USUAL_SHARED = 48 << 10, MOST_SHARED = 99 << 10, HOPPER_SHARED = 227 << 10;
extern size_t most_shared;  // one of the last two

bool is_within_limits(const Launch& launch, size_t allowed_dynamic_shared);
Fault execute(Launch& launch);
}  // namespace emulator
