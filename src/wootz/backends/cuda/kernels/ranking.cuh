// The order in which ids rank: by their value, with NaN as -inf, and ties to the lowest id.
#pragma once
#include "teams.cuh"

// A value and its id as one number, which is the larger the better they rank. No id has the key 0.
using Key = u64;

inline float ranked(float value) { return value != value ? -INFINITE : value + 0; }  // the sum turns -0 into 0

inline Key key_of(float value, u32 id) {
    const u32 bits = __float_as_uint(value);
    return Key(bits ^ (bits >> 31 ? 0xFFFFFFFF : 0x80000000)) << 32 | ~id;
}

inline float value_of(Key key) { return __uint_as_float(u32(key >> 32) ^ (key >> 63 ? 0x80000000 : 0xFFFFFFFF)); }
inline u32 id_of(Key key) { return ~u32(key); }

struct Best {
    Key operator()(Key a, Key b) const { return most(a, b); }
};

struct Worst {
    Key operator()(Key a, Key b) const { return least(a, b); }
};
