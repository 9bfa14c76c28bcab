// Moving values without arithmetic. A thread has an element.
#include "arrays.cuh"

// Copies elements of one size bit for bit, or between the two index types.
__global__ void move(Rows sources, Rows targets, i64 rows, i64 width) {
    const i64 row = thread_number() / width, i = thread_number() % width;
    if (row >= rows) return;
    const Row source = sources[row], target = targets[row];
    if (source.type == I8) target.element<i8>(i) = source.element<i8>(i);
    else if (source.type == I16) target.element<u16>(i) = source.element<u16>(i);
    else target.set_index(i, source.index(i));
}

template <int N>
struct Payload { u64 words[N]; };

// Host values travel as a launch's arguments. Unlike a copy from pageable memory, that never waits for the
// stream, and a graph keeps the values themselves.
template <int N>
__global__ void fill(u64* target, i64 count, Payload<N> payload) {
    if (thread_number() < count) target[thread_number()] = payload.words[thread_number()];
}
