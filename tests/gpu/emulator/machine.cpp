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
#include <array>
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <set>

#include "warp.h"

namespace emulator {
size_t most_shared = MOST_SHARED;

namespace {
constexpr int MOST_THREADS = 1024;
constexpr size_t STACK = 64 << 10, MOST_PARAMETERS = 4096, MOST_POISONED = 8 << 20;
constexpr int POISON = 0xFF;  // NaN in every float type

struct Range {
    const char *start = nullptr, *end = nullptr;
    bool holds(const char* at, size_t size) const { return start <= at && at + size <= end; }
};

std::map<const char*, size_t> allocations;
std::set<const char*> unusable;
size_t in_use = 0;

Range allocation_at(const char* at) {
    auto after = allocations.upper_bound(at);
    return after == allocations.begin() ? Range{} : (--after, Range{after->first, after->first + after->second});
}

enum State { WITH_WARP, AT_BARRIER, WAITING, DONE };

struct Copy {
    char* target;
    const void* source;  // null for zeros
    size_t commit, size;
};

struct Fiber {
    jmp_buf context;
    State state;
    Instruction instruction;
    int line;  // of its barrier
    bool vote;
    std::vector<Copy> copies;  // in flight
    size_t commits;
    std::vector<std::pair<Product, size_t>> products;  // in flight, each with its commit
    size_t product_commits;
} fibers[MOST_THREADS];
Operands operands[MOST_THREADS];

// Hopper's barriers order some warps and not others. So each warp counts its arrivals, and learns others' counts.
using Clock = std::array<unsigned long, MOST_THREADS / WARP>;
Clock clocks[MOST_THREADS / WARP];
struct Barrier {
    int expected, arrived, phases;
    Clock arriving, ended;
};
std::map<const void*, Barrier> barriers;
unsigned long arrivals = 1;
Clock reads[HOPPER_SHARED / 4];  // each warp's latest of each word, in a kernel that has such barriers

// The latest accesses to a word of shared memory. A phase lasts from one barrier to the next.
struct Shadow {
    unsigned long written = 0, read = 0;
    int writer = 0, reader = 0;  // the reader is -1 if there were several
    unsigned long write_time = 0;
    bool is_in_flight = false;
} shadows[HOPPER_SHARED / 4];
alignas(1024) char dynamic_memory[HOPPER_SHARED];

jmp_buf scheduler;
Range stacks, shared, dynamic, image, recent[4];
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

[[noreturn]] void fail(CUresult status, const std::string& reason) {
    fault = {status, reason + ", in thread " + std::to_string(thread) + " of block " + std::to_string(block_index.x)};
    _longjmp(scheduler, 1);
}

Operands& with_warp(Instruction instruction, const Operands& own) {
    fibers[thread].instruction = instruction, operands[thread] = own;
    pause(WITH_WARP);
    return operands[thread];
}

void fiber_main() {
    for (;;) {
        pause(DONE);
        launch->module->run(parameters.data());
        if (!fibers[thread].copies.empty()) fail(CUDA_ERROR_LAUNCH_FAILED, "an asynchronous copy outlives its thread");
        if (!fibers[thread].products.empty()) fail(CUDA_ERROR_LAUNCH_FAILED, "a product outlives its thread");
    }
}

// Also after a fault, which leaves fibers in the middle of a kernel.
void start_fibers() {
    static char* memory =
        (char*)mmap(nullptr, MOST_THREADS * STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    stacks = {memory, memory + MOST_THREADS * STACK};
    for (thread = 0; thread < MOST_THREADS; thread++) {
        fibers[thread].copies.clear(), fibers[thread].products.clear();
        static ucontext_t context;
        getcontext(&context);
        // Stacks a power of two apart would all compete for the same cache sets.
        context.uc_stack = {memory + thread * STACK, 0, STACK - thread % 61 * 256};
        makecontext(&context, fiber_main, 0);
        if (!_setjmp(scheduler)) setcontext(&context);
    }
    std::fill(std::begin(shadows), std::end(shadows), Shadow{});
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
            waiting += fibers[first + lane].state == WITH_WARP;
        }
        if (!waiting) return;
        auto differs = [&](const Fiber& other) { return other.instruction != fibers[first].instruction; };
        if (waiting < WARP || std::any_of(fibers + first, fibers + first + WARP, differs))
            return void(fault = {CUDA_ERROR_ILLEGAL_INSTRUCTION, "only part of a warp reached an instruction for all"});
        fibers[first].instruction(operands + first);
    }
}

void run_block() {
    for (const Range& range : {shared, dynamic})
        memset(const_cast<char*>(range.start), POISON, range.end - range.start);
    barriers.clear();
    for (;;) {
        phase++, arrivals++;
        for (int warp = 0; warp * WARP < threads; warp++)
            clocks[warp].fill(arrivals - 1), clocks[warp][warp] = arrivals;
        const std::vector<int> lanes = shuffled(WARP);
        for (std::vector<int> warps = shuffled((threads + WARP - 1) / WARP); !warps.empty();) {
            const unsigned long before = arrivals;
            std::vector<int> waiting;
            for (int warp : warps) {
                if (run_warp(warp * WARP, lanes); fault.status) return;
                if (fibers[warp * WARP].state == WAITING) waiting.push_back(warp);
            }
            if (waiting.size() == warps.size() && arrivals == before)
                return void(fault = {CUDA_ERROR_LAUNCH_TIMEOUT, "warps wait for each other forever"});
            std::shuffle(waiting.begin(), waiting.end(), order);
            warps = waiting;
        }
        bool vote = false;
        for (int other = 0; other < threads; other++) {
            const Fiber &a = fibers[0], &b = fibers[other];
            if (a.state != b.state || (a.state == AT_BARRIER && a.line != b.line))
                return void(fault = {CUDA_ERROR_ILLEGAL_INSTRUCTION, "only part of a block reached a barrier"});
            vote |= b.vote;
        }
        if (fibers[0].state == DONE) return;
        for (int other = 0; other < threads; other++) fibers[other].vote = vote;
    }
}

Shadow* shadow_of(const char* at) {
    return &shadows[(shared.holds(at, 1) ? at - shared.start : at - dynamic.start + (shared.end - shared.start)) / 4];
}

void check_shared(const char* at, size_t size, bool writes) {
    for (Shadow *word = shadow_of(at), *last = shadow_of(at + size - 1); word <= last; word++) {
        Shadow& shadow = *word;
        if (shadow.is_in_flight) fail(CUDA_ERROR_LAUNCH_FAILED, "an access to a copy that has not been waited for");
        bool races = shadow.written == phase && shadow.writer != thread;
        if (barriers.empty()) {
            races |= writes && shadow.read == phase && shadow.reader != thread;
        } else {
            const int warp = thread / WARP, writer = shadow.writer / WARP;
            const Clock& known = clocks[warp];
            Clock& read = reads[word - shadows];
            races &= writer == warp ? shadow.write_time == known[warp] : shadow.write_time > known[writer];
            for (int other = 0; writes && other * WARP < threads; other++) races |= read[other] > known[other];
            (writes ? shadow.write_time : read[warp]) = known[warp];
        }
        if (races) fail(CUDA_ERROR_LAUNCH_FAILED, "a race in shared memory, where a barrier is missing");
        if (writes) {
            shadow.written = phase, shadow.writer = thread;
        } else {
            shadow.reader = shadow.read == phase && shadow.reader != thread ? -1 : thread;
            shadow.read = phase;
        }
    }
}

void check_elsewhere(const char* at, size_t size, bool writes) {
    if (shared.holds(at, size) || dynamic.holds(at, size)) return check_shared(at, size, writes);
    for (const Range& range : recent)
        if (range.holds(at, size)) return;
    if (!writes) {
        if (image.holds(at, size) || Range{(char*)&parameters.front(), (char*)(&parameters.back() + 1)}.holds(at, size))
            return;
        for (const auto& bytes : launch->parameters)
            if (Range{bytes.data(), bytes.data() + bytes.size()}.holds(at, size)) return;
    }
    if (unusable.count(allocation_at(at).start)) fail(CUDA_ERROR_ILLEGAL_ADDRESS, "an access before its allocation");
    static unsigned oldest = 0;
    if (!(recent[oldest++ % 4] = allocation_at(at)).holds(at, size))
        fail(
            CUDA_ERROR_ILLEGAL_ADDRESS,
            std::string("an out-of-bounds ") + (writes ? "write" : "read") + " of " + std::to_string(size) + " bytes"
        );
}

inline void check(const void* at, size_t size, bool writes) {
    if (!stacks.holds((const char*)at, size)) check_elsewhere((const char*)at, size, writes);
}

void check_piece(const void* at, bool is_shared, bool writes) {
    if (size_t(at) % 16) fail(CUDA_ERROR_MISALIGNED_ADDRESS, "a misaligned access");
    if (is_shared != (shared.holds((const char*)at, 16) || dynamic.holds((const char*)at, 16)))
        fail(CUDA_ERROR_ILLEGAL_ADDRESS, "an out-of-bounds access, or one to the wrong kind of memory");
    check_elsewhere((const char*)at, 16, writes);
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

void set_usable(const char* start, bool is_usable) {
    is_usable ? void(unusable.erase(start)) : void(unusable.insert(start));
}
bool is_usable(const void* start, size_t size) {
    return is_allocated(start, size) && !unusable.count(allocation_at((const char*)start).start);
}

size_t allocated() { return in_use; }
bool is_allocated(const void* start, size_t size) {
    return allocation_at((const char*)start).holds((const char*)start, size);
}

bool is_within_limits(const Launch& launch, size_t allowed_dynamic_shared) {
    const auto& [module, grid, block, dynamic_shared, values] = launch;
    const size_t own = module->shared_end - module->shared;
    if (own > USUAL_SHARED || own + dynamic_shared > most_shared) return false;
    if (dynamic_shared > (allowed_dynamic_shared ? allowed_dynamic_shared : USUAL_SHARED - own)) return false;
    size_t bytes = 0;
    for (const auto& value : values) bytes += (value.size() + 7) / 8 * 8;
    const size_t count = size_t(block.x) * block.y * block.z;
    return 0 < count && count <= MOST_THREADS && block.z <= 64 && grid.x && grid.y && grid.z && grid.x < 1u << 31 &&
           grid.y <= 65535 && grid.z <= 65535 && bytes <= MOST_PARAMETERS;
}

Fault execute(Launch& given) {
    if (!stacks.start || fault.status) start_fibers();
    launch = &given, fault = {}, threads = given.block.x * given.block.y * given.block.z;
    parameters.clear();
    for (auto& bytes : given.parameters) parameters.push_back(bytes.data());
    Dl_info library;
    dladdr(given.module, &library);
    image = {(char*)library.dli_fbase, given.module->shared}, shared = {given.module->shared, given.module->shared_end};
    dynamic = {dynamic_memory, dynamic_memory + given.dynamic_shared};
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

int lane() { return thread % WARP; }
char* dynamic_shared() { return dynamic_memory; }

bool barrier(bool vote, int line) {
    fibers[thread].vote = vote, fibers[thread].line = line;
    pause(AT_BARRIER);
    return fibers[thread].vote;
}

unsigned shuffle(unsigned mask, unsigned value, int lane) {
    if (mask != ~0u || unsigned(lane) >= WARP) fail(CUDA_ERROR_NOT_SUPPORTED, "a shuffle of less than a warp");
    return with_warp(shuffle_words, {{value, unsigned(lane)}}).words[0];
}

bool any(unsigned mask, bool vote) {
    if (mask != ~0u) fail(CUDA_ERROR_NOT_SUPPORTED, "a vote of less than a warp");
    return with_warp(vote_any, {{vote}}).words[0];
}

void multiply(bool is_bf16, float* sums, const unsigned* a, unsigned b_left, unsigned b_right) {
    const Operands own{{a[0], a[1], a[2], a[3], b_left, b_right}, {sums[0], sums[1], sums[2], sums[3]}};
    std::copy_n(with_warp(is_bf16 ? mma_m16n8k16<true> : mma_m16n8k16<false>, own).sums, 4, sums);
}

void load_matrices(bool transposed, unsigned* pairs, const void* row) {
    check_piece(row, true, false);
    std::copy_n(with_warp(transposed ? ldmatrix_x4<true> : ldmatrix_x4<false>, {{}, {}, row}).words, 4, pairs);
}

// A copy counts as a write both when it starts and when it lands, and nothing may touch its target in between.
void copy_async(void* target, const void* source, bool wanted) {
    if (wanted) check_piece(source, false, false);
    check_piece(target, true, true);
    for (int word = 0; word < 4; word++) shadow_of((char*)target)[word].is_in_flight = true;
    fibers[thread].copies.push_back({(char*)target, wanted ? source : nullptr, fibers[thread].commits, 16});
}

void copy_word_async(void* target, const void* source) {
    if ((size_t(target) | size_t(source)) % 4) fail(CUDA_ERROR_MISALIGNED_ADDRESS, "a misaligned access");
    check_elsewhere((const char*)source, 4, false), check_elsewhere((const char*)target, 4, true);
    shadow_of((char*)target)->is_in_flight = true;
    fibers[thread].copies.push_back({(char*)target, source, fibers[thread].commits, 4});
}

void commit_copies() { fibers[thread].commits++; }

void wait_for_copies(int pending) {
    auto& copies = fibers[thread].copies;
    auto copy = copies.begin();
    for (; copy != copies.end() && copy->commit + pending < fibers[thread].commits; ++copy) {
        for (int word = 0; word < copy->size / 4; word++) shadow_of(copy->target)[word].is_in_flight = false;
        check_shared(copy->target, copy->size, true);
        copy->source ? memcpy(copy->target, copy->source, copy->size) : memset(copy->target, 0, copy->size);
    }
    copies.erase(copies.begin(), copy);
}

void expect(void* barrier, int count) {
    check_elsewhere((const char*)barrier, 8, true);
    barriers[barrier] = {count};
}

void arrive(void* at, bool with_copies) {
    if (with_copies) commit_copies(), wait_for_copies(0);
    Barrier& barrier = barriers[at];
    Clock& own = clocks[thread / WARP];
    for (size_t warp = 0; warp < own.size(); warp++)
        barrier.arriving[warp] = std::max(barrier.arriving[warp], own[warp]);
    own[thread / WARP] = ++arrivals;
    if (++barrier.arrived == barrier.expected) barrier.arrived = 0, barrier.phases++, barrier.ended = barrier.arriving;
}

void wait(void* at, int parity) {
    const Barrier& barrier = barriers[at];
    while (any(~0u, barrier.phases % 2 == parity)) pause(WAITING);
    Clock& own = clocks[thread / WARP];
    for (size_t warp = 0; warp < own.size(); warp++) own[warp] = std::max(own[warp], barrier.ended[warp]);
}

// A product reads its operands and writes its sums as late as it may: when it is waited for.
void start_product(const Product& product) {
    fibers[thread].products.emplace_back(product, fibers[thread].product_commits);
}

void commit_products() { fibers[thread].product_commits++; }

void wait_for_products(int pending) {
    any(~0u, false);
    Fiber* warp = fibers + thread / WARP * WARP;
    auto piece = [](unsigned address) {
        check_piece(dynamic_memory + address, true, false);
        return (const unsigned short*)(dynamic_memory + address);
    };
    while (!lane() && !warp->products.empty() && warp->products[0].second + pending < warp->product_commits) {
        Product lanes[WARP];
        for (int lane = 0; lane < WARP; lane++) {
            auto& products = warp[lane].products;
            lanes[lane] = products[0].first, products.erase(products.begin());
        }
        wgmma(lanes, thread / WARP % 4, piece);
    }
    any(~0u, false);
}
}  // namespace emulator

#define HOOKS(size)                                                        \
    void __tsan_read##size(void* at) { emulator::check(at, size, false); } \
    void __tsan_write##size(void* at) { emulator::check(at, size, true); }

extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16) void __tsan_read_range(void* at, size_t size) {
    emulator::check(at, size, false);
}
void __tsan_write_range(void* at, size_t size) { emulator::check(at, size, true); }
void __tsan_init() {}
void emulator_be_hopper(bool is_hopper) {
    emulator::most_shared = is_hopper ? emulator::HOPPER_SHARED : emulator::MOST_SHARED;
}
void __ubsan_handle_type_mismatch_v1_abort(void*, void*) {
    emulator::fail(CUDA_ERROR_MISALIGNED_ADDRESS, "a misaligned access");
}
}
