// Storage types, and vectors of them in registers. Arithmetic is always float32.
#pragma once
#include <ptx.cuh>

#define PRAGMA(text) _Pragma(#text)
#define UNROLL PRAGMA(unroll)
#define UNROLL_BY(count) PRAGMA(unroll(count))
#define INFINITE __uint_as_float(0x7F800000)
#define NOT_A_NUMBER __uint_as_float(0x7FFFFFFF)

using i8 = signed char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

// A type as a run-time value, in the order of TYPES in arguments.py.
enum Type : i64 { F32, F16, BF16, F64, I8, I16, I32, I64 };

// A type as a template argument. The first three promise dense, aligned rows of whole vectors.
struct f32 { static constexpr Type type = F32; };
struct f16 { static constexpr Type type = F16; };
struct bf16 { static constexpr Type type = BF16; };
struct Any {};   // any float type and stride, an element at a time
struct None {};  // an absent operand

template <class A, class B> constexpr bool is = false;
template <class A> constexpr bool is<A, A> = true;

template <class T> T least(T a, T b) { return b < a ? b : a; }
template <class T> T most(T a, T b) { return a < b ? b : a; }
inline i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

// N values, aligned so that they move in as few accesses as can be.
template <class T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Vector {
    T at[N];
    T& operator[](int i) { return at[i]; }
    const T& operator[](int i) const { return at[i]; }
};
template <int N> using Floats = Vector<float, N>;
template <int N> using Words = Vector<u32, N>;

#ifndef HAS_BF16_PAIR
inline u32 bf16_pair(float first, float second) {
    auto narrow = [](float value) {
        const u32 bits = __float_as_uint(value);
        return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    };
    return narrow(first) | narrow(second) << 16;
}
#endif

// For the two 16-bit types.
inline u32 pair_of(Type type, float a, float b) { return type == F16 ? f16_pair(a, b) : bf16_pair(a, b); }
inline float first_of(Type type, u32 pair) { return type == F16 ? widen_f16(pair) : __uint_as_float(pair << 16); }
inline float second_of(Type type, u32 pair) {
    return type == F16 ? widen_f16(pair >> 16) : __uint_as_float(pair & 0xFFFF0000);
}

// The value that `type` would store.
inline float rounded(Type type, float value) {
    return type == F16 || type == BF16 ? first_of(type, pair_of(type, value, 0)) : value;
}

// V elements as they were loaded. Widening waits for the load, so a kernel asks for all of its packets first.
template <class T, int V>
struct Packet {
    static constexpr bool IS_NARROW = is<T, f16> || is<T, bf16>;
    Words<IS_NARROW ? V / 2 : V> words;

    Floats<V> widen() const {
        Floats<V> values;
        UNROLL for (int i = 0; i < V; i++) {
            if constexpr (!IS_NARROW) values[i] = __uint_as_float(words[i]);
            else values[i] = i % 2 ? second_of(T::type, words[i / 2]) : first_of(T::type, words[i / 2]);
        }
        return values;
    }

    static Packet of(const Floats<V>& values) {
        Packet packet;
        UNROLL for (int i = 0; i < V; i += 1 + IS_NARROW) {
            if constexpr (IS_NARROW) packet.words[i / 2] = pair_of(T::type, values[i], values[i + 1]);
            else packet.words[i] = __float_as_uint(values[i]);
        }
        return packet;
    }
};
