// rope. A thread has an item.
#include "rope.cuh"

template <class X, class T, class O, int V, bool INTERLEAVED>
__global__ void __launch_bounds__(256) rope(Rotation rotation) {
    rotate<X, T, O, V, INTERLEAVED>(rotation, thread_number());
}
