// Runs a kernel's threads as fibers, in a new random order each time, and checks every access that they make.
//
// Kernels are compiled with GCC's thread and alignment sanitizers, and the hooks at the end of this file take the
// place of those libraries. A warp runs on until it meets a barrier, so warps drift as far apart as they may.
#include "machine.h"

#include <dlfcn.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>
#include <random>

namespace emulator {
namespace {
constexpr int WARP = 32, MOST_THREADS = 1024;
constexpr size_t STACK = 64 << 10, MOST_SHARED = 48 << 10, MOST_PARAMETERS = 4096, MOST_POISONED = 8 << 20;
constexpr int POISON = 0xFF;  // NaN in every float type

struct Range {
    const char *start = nullptr, *end = nullptr;
    bool holds(const char* at, size_t size) const { return start <= at && at + size <= end; }
};

std::map<const char*, size_t> allocations;
size_t in_use = 0;

Range allocation_at(const char* at) {
    auto after = allocations.upper_bound(at);
    return after == allocations.begin() ? Range{} : (--after, Range{after->first, after->first + after->second});
}

enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE };

struct Fiber {
    jmp_buf context;
    State state;
    unsigned value, result;  // of a shuffle or a vote
    int detail;              // a shuffle's lane bits, or a barrier's line
} fibers[MOST_THREADS];

// The latest accesses to a word of shared memory. A phase lasts from one barrier to the next.
struct Shadow {
    unsigned long written = 0, read = 0;
    int writer = 0, reader = 0;  // the reader is -1 if there were several
} shadows[MOST_SHARED / 4];

jmp_buf scheduler;
Range stacks, shared, image, recent[4];
Launch* launch;
std::vector<void*> parameters;
Dim block_index;
int thread, threads;
unsigned long phase = 0;
Fault fault;
std::mt19937 order(0);

void pause(State state) {
    fibers[thread].state = state;
    if (!_setjmp(fibers[thread].context)) _longjmp(scheduler, 1);
}

void resume(int number) {
    thread = number;
    if (!_setjmp(scheduler)) _longjmp(fibers[number].context, 1);
}

void fiber_main() {
    for (;;) {
        pause(DONE);
        launch->module->run(parameters.data());
    }
}

// Also after a fault, which leaves fibers in the middle of a kernel.
void start_fibers() {
    static char* memory = (char*)mmap(nullptr, MOST_THREADS * STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    stacks = {memory, memory + MOST_THREADS * STACK};
    for (thread = 0; thread < MOST_THREADS; thread++) {
        static ucontext_t context;
        getcontext(&context);
        // Stacks a power of two apart would all compete for the same cache sets.
        context.uc_stack = {memory + thread * STACK, 0, STACK - thread % 61 * 256};
        makecontext(&context, fiber_main, 0);
        if (!_setjmp(scheduler)) setcontext(&context);
    }
}

[[noreturn]] void fail(CUresult status, const std::string& reason) {
    fault = {status, reason + ", in thread " + std::to_string(thread) + " of block " + std::to_string(block_index.x)};
    _longjmp(scheduler, 1);
}

std::vector<int> shuffled(size_t count) {
    std::vector<int> numbers(count);
    std::iota(numbers.begin(), numbers.end(), 0);
    std::shuffle(numbers.begin(), numbers.end(), order);
    return numbers;
}

void run_warp(int first, const std::vector<int>& lanes) {
    for (;;) {
        int waiting = 0;
        for (int lane : lanes) {
            if (first + lane >= threads) continue;
            resume(first + lane);
            if (fault.status) return;
            waiting += fibers[first + lane].state == AT_SHUFFLE;
        }
        if (!waiting) return;
        if (waiting < WARP) return void(fault = {CUDA_ERROR_ILLEGAL_INSTRUCTION, "only part of a warp reached a shuffle"});
        for (int lane = 0; lane < WARP; lane++)
            fibers[first + lane].result = fibers[first + (lane ^ fibers[first + lane].detail)].value;
    }
}

void run_block() {
    memset(const_cast<char*>(shared.start), POISON, shared.end - shared.start);
    for (;;) {
        phase++;
        const std::vector<int> lanes = shuffled(WARP);
        for (int warp : shuffled((threads + WARP - 1) / WARP))
            if (run_warp(warp * WARP, lanes); fault.status) return;
        bool vote = false;
        for (int other = 0; other < threads; other++) {
            const Fiber &a = fibers[0], &b = fibers[other];
            if (a.state != b.state || (a.state == AT_BARRIER && a.detail != b.detail))
                return void(fault = {CUDA_ERROR_ILLEGAL_INSTRUCTION, "only part of a block reached a barrier"});
            vote |= b.value;
        }
        if (fibers[0].state == DONE) return;
        for (int other = 0; other < threads; other++) fibers[other].result = vote;
    }
}

void check_shared(const char* at, size_t size, bool writes) {
    for (size_t word = (at - shared.start) / 4; word <= (at + size - 1 - shared.start) / 4; word++) {
        Shadow& shadow = shadows[word];
        if ((shadow.written == phase && shadow.writer != thread) || (writes && shadow.read == phase && shadow.reader != thread))
            fail(CUDA_ERROR_LAUNCH_FAILED, "a race in shared memory, where a barrier is missing");
        if (writes) {
            shadow.written = phase, shadow.writer = thread;
        } else {
            shadow.reader = shadow.read == phase && shadow.reader != thread ? -1 : thread;
            shadow.read = phase;
        }
    }
}

void check_elsewhere(const char* at, size_t size, bool writes) {
    if (shared.holds(at, size)) return check_shared(at, size, writes);
    for (const Range& range : recent)
        if (range.holds(at, size)) return;
    if (!writes) {
        if (image.holds(at, size) || Range{(char*)&parameters.front(), (char*)(&parameters.back() + 1)}.holds(at, size)) return;
        for (const auto& bytes : launch->parameters)
            if (Range{bytes.data(), bytes.data() + bytes.size()}.holds(at, size)) return;
    }
    static unsigned oldest = 0;
    if (!(recent[oldest++ % 4] = allocation_at(at)).holds(at, size))
        fail(CUDA_ERROR_ILLEGAL_ADDRESS, std::string("an out-of-bounds ") + (writes ? "write" : "read") + " of " + std::to_string(size) + " bytes");
}

inline void check(const void* at, size_t size, bool writes) {
    if (!stacks.holds((const char*)at, size)) check_elsewhere((const char*)at, size, writes);
}
}  // namespace

char* allocate(size_t size) {
    if (size > CAPACITY - in_use) return nullptr;
    void* start = size > MOST_POISONED
        ? mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
        : memset(aligned_alloc(256, size / 256 * 256 + 512), POISON, size);
    if (start == MAP_FAILED) return nullptr;
    in_use += allocations[(char*)start] = size;
    return (char*)start;
}

bool release(char* start) {
    const auto found = allocations.find(start);
    if (found == allocations.end()) return false;
    found->second > MOST_POISONED ? void(munmap(start, found->second)) : free(start);
    in_use -= found->second;
    allocations.erase(found);
    return true;
}

size_t allocated() { return in_use; }
bool is_allocated(const void* start, size_t size) { return allocation_at((const char*)start).holds((const char*)start, size); }

bool is_within_limits(const Launch& launch) {
    const auto &[module, grid, block, values] = launch;
    size_t bytes = 0;
    for (const auto& value : values) bytes += (value.size() + 7) / 8 * 8;
    const size_t count = size_t(block.x) * block.y * block.z;
    return 0 < count && count <= MOST_THREADS && block.z <= 64 && grid.x && grid.y && grid.z && grid.x < 1u << 31 &&
           grid.y <= 65535 && grid.z <= 65535 && bytes <= MOST_PARAMETERS && size_t(module->shared_end - module->shared) <= MOST_SHARED;
}

Fault execute(Launch& given) {
    if (!stacks.start || fault.status) start_fibers();
    launch = &given, fault = {}, threads = given.block.x * given.block.y * given.block.z;
    parameters.clear();
    for (auto& bytes : given.parameters) parameters.push_back(bytes.data());
    Dl_info library;
    dladdr(given.module, &library);
    image = {(char*)library.dli_fbase, given.module->shared}, shared = {given.module->shared, given.module->shared_end};
    std::fill(std::begin(recent), std::end(recent), Range{});
    const Dim grid = given.grid;
    for (unsigned number : shuffled(size_t(grid.x) * grid.y * grid.z)) {
        block_index = {number % grid.x, number / grid.x % grid.y, number / grid.x / grid.y};
        if (run_block(); fault.status) break;
    }
    return fault;
}

Dim builtin(Builtin which) {
    const Dim size = launch->block;
    if (which == THREAD) return {thread % size.x, thread / size.x % size.y, thread / size.x / size.y};
    return which == BLOCK ? block_index : which == BLOCK_SIZE ? size : launch->grid;
}

bool barrier(bool vote, int line) {
    fibers[thread].value = vote, fibers[thread].detail = line;
    pause(AT_BARRIER);
    return fibers[thread].result;
}

unsigned shuffle(unsigned mask, unsigned value, int lane_bits) {
    if (mask != ~0u || unsigned(lane_bits) >= WARP) fail(CUDA_ERROR_NOT_SUPPORTED, "a shuffle of less than a warp");
    fibers[thread].value = value, fibers[thread].detail = lane_bits;
    pause(AT_SHUFFLE);
    return fibers[thread].result;
}
}  // namespace emulator

#define HOOKS(size)                                                                     \
    void __tsan_read##size(void* at) { emulator::check(at, size, false); }              \
    void __tsan_write##size(void* at) { emulator::check(at, size, true); }

extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* at, size_t size) { emulator::check(at, size, false); }
void __tsan_write_range(void* at, size_t size) { emulator::check(at, size, true); }
void __tsan_init() {}
void __ubsan_handle_type_mismatch_v1_abort(void*, void*) { emulator::fail(CUDA_ERROR_MISALIGNED_ADDRESS, "a misaligned access"); }
}
