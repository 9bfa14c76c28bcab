// Threads that work on one row together. Every reduction has a fixed order, so results repeat.
#pragma once
#include "arrays.cuh"

constexpr int WARP = 32;
constexpr u32 WHOLE_WARP = 0xFFFFFFFF;

struct Sum {
    template <class T> T operator()(T a, T b) const { return a + b; }

    template <int N>
    Floats<N> operator()(Floats<N> a, const Floats<N>& b) const {
        UNROLL for (int i = 0; i < N; i++) a[i] += b[i];
        return a;
    }
};

struct Max {
    float operator()(float a, float b) const { return fmaxf(a, b); }  // passes over NaN
};

inline int lane() { return threadIdx.x % WARP; }  // in a block of one axis

template <class T, class Shuffle>
T word_by_word(T value, Shuffle shuffle) {
    u32 words[sizeof(T) / 4];
    memcpy(words, &value, sizeof(T));
    UNROLL for (u32& word : words) word = shuffle(word);
    memcpy(&value, words, sizeof(T));
    return value;
}

template <class T>
T from_lane(T value, int lane) {
    return word_by_word(value, [=](u32 word) { return __shfl_sync(WHOLE_WARP, word, lane); });
}

// The value of the lane whose number differs from ours in these bits.
template <class T>
T exchange(T value, int bits) {
    return word_by_word(value, [=](u32 word) { return __shfl_xor_sync(WHOLE_WARP, word, bits); });
}

// Within each run of `lanes` lanes, a power of two. The whole warp calls it, and each lane gets its run's result.
template <class T, class Combine>
T reduce_lanes(T value, int lanes, Combine combine) {
    for (int bit = lanes / 2; bit; bit /= 2) value = combine(value, exchange(value, bit));
    return value;
}

// Each of so many blocks calls this, whole, once it has written its part of some work. It tells the last of them, which
// may then read all the parts, though not through `__ldg`. That spares a second launch.
inline bool is_last_to_arrive(u32* counter, u32 blocks) {
    __syncthreads();
    bool is_last = false;
    if (!threadIdx.x && !threadIdx.y) {
        __threadfence();
        is_last = atomicInc(counter, blocks - 1) == blocks - 1;  // which wraps around to 0
        __threadfence();
    }
    return __syncthreads_or(is_last);
}

// A block is a few teams, of a power of two threads each: part of a warp for a short row, many warps for a long one.
// A team lies along x. ACROSS it lies along y, so that adjacent threads have adjacent rows.
template <bool ACROSS = false>
struct Team {
    const int rank = ACROSS ? threadIdx.y : threadIdx.x;
    const int size = ACROSS ? blockDim.y : blockDim.x;
    const i64 row = ACROSS ? thread_number() : block_number() * blockDim.y + threadIdx.y;

    // The whole block calls it, and each thread gets its team's result.
    template <class T, class Combine>
    T reduce(T value, Combine combine) const {
        const int thread = threadIdx.y * blockDim.x + threadIdx.x;
        if constexpr (ACROSS) {
            __shared__ T parts[512];
            __syncthreads();  // an earlier call may still be reading
            parts[thread] = value;
            __syncthreads();
            value = parts[threadIdx.x];
            for (int other = 1; other < size; other++) value = combine(value, parts[other * blockDim.x + threadIdx.x]);
            return value;
        } else {
            __shared__ T parts[WARP];
            value = reduce_lanes(value, least(size, WARP), combine);
            if (size <= WARP) return value;
            const int warps = size / WARP;
            __syncthreads();
            if (thread % WARP == 0) parts[thread / WARP] = value;
            __syncthreads();
            return reduce_lanes(parts[threadIdx.y * warps + (rank & (warps - 1))], warps, combine);
        }
    }
};

// A team's threads take a row's vectors in turn, and each keeps its first few in registers.
template <int V, bool ACROSS>
struct Share : Team<ACROSS> {
    static constexpr int HELD = V == 1 ? 8 : 32 / V;
    const i64 end;  // the row's width, or 0 for a team past the last row

    Share(i64 rows, i64 width) : end(this->row < rows ? width : 0) {}
    int held(int n) const { return (n * this->size + this->rank) * V; }

    // For the vectors of a row too long for the registers.
    template <class Visit>
    void for_the_rest(Visit visit) const {
        UNROLL_BY(2) for (i64 i = held(HELD); i < end; i += this->size * V) visit(i);
    }
};
