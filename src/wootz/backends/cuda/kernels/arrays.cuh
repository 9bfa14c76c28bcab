// Strided arrays. Every struct that a kernel takes has a twin in Python, and fields of 64 bits. Strides count bytes.
#pragma once
#include "numbers.cuh"

struct Row {
    char* data;  // null for an absent operand
    i64 step;
    Type type;

    explicit operator bool() const { return data; }
    Row moved(i64 bytes) const { return {data + bytes, step, type}; }
    template <class T> T& element(i64 i) const { return *reinterpret_cast<T*>(data + i * step); }

    float number(i64 i) const { return type == F32 ? element<float>(i) : first_of(type, element<u16>(i)); }
    double setting(i64 i) const { return type == F64 ? element<double>(i) : number(i); }
    i64 index(i64 i) const { return type == I32 ? element<int>(i) : element<i64>(i); }

    void set(i64 i, float value) const {
        if (type == F32) element<float>(i) = value;
        else element<u16>(i) = pair_of(type, value, 0);
    }

    void set_index(i64 i, i64 value) const {
        if (type == I32) element<int>(i) = value;
        else element<i64>(i) = value;
    }

    // V elements from i on. Those from `end` on are not touched, and read as zeros.
    template <class T, int V>
    Packet<T, V> fetch(i64 i, i64 end) const {
        Packet<T, V> packet{};
        if constexpr (is<T, Any>) {
            UNROLL for (int e = 0; e < V; e++)
                if (i + e < end) packet.words[e] = __float_as_uint(number(i + e));
        } else if (i < end) {
            packet = *packet_at<T, V>(i);
        }
        return packet;
    }

    template <class T, int V>
    Floats<V> load(i64 i, i64 end) const { return fetch<T, V>(i, end).widen(); }

    template <class T, int V>
    void store(i64 i, i64 end, const Floats<V>& values) const {
        if constexpr (is<T, Any>) {
            UNROLL for (int e = 0; e < V; e++)
                if (i + e < end) set(i + e, values[e]);
        } else if (i < end) {
            *packet_at<T, V>(i) = Packet<T, V>::of(values);
        }
    }

    template <class T, int V>
    Packet<T, V>* packet_at(i64 i) const {
        return reinterpret_cast<Packet<T, V>*>(data + i * i64(sizeof(Packet<T, V>) / V));
    }
};

constexpr int MAX_AXES = 8;

// The rows of an array, numbered through its other axes, which are listed fastest first.
struct Rows {
    Row first;
    i64 axes, sizes[MAX_AXES], strides[MAX_AXES];

    explicit operator bool() const { return bool(first); }

    Row operator[](i64 row) const {
        i64 bytes = 0;
        int axis = 0;
        UNROLL_BY(1) for (; axis + 1 < axes; axis++) {
            const i64 above = u64(row) / u64(sizes[axis]);
            bytes += (row - above * sizes[axis]) * strides[axis];
            row = above;
        }
        return first.moved(bytes + row * strides[axis]);
    }
};

// An array [outer, token, head, channel], where outer is a sequence or a page.
struct Heads {
    Row first;
    i64 outer, token, head;

    Row at(i64 o, i64 t, i64 h) const { return first.moved(o * outer + t * token + h * head); }
};

// A grid may be folded into two axes and rounded up, so every kernel checks its numbers.
inline i64 block_number() { return i64(blockIdx.y) * gridDim.x + blockIdx.x; }
inline i64 thread_number() { return block_number() * blockDim.x + threadIdx.x; }
