// embedding. An id out of range gives a row of NaN.
#include "coded.cuh"

// A thread has eight columns of a row.
template <class T, class O>
__global__ void __launch_bounds__(256) embedding(Dense<T> table, Rows ids, Rows outs, i64 rows, i64 size, i64 width) {
    const i64 chunks = ceil_div(table.columns, 8), row = u64(thread_number()) / u64(chunks);
    if (row >= rows) return;
    const i64 id = ids[row].index(0), first = (thread_number() - row * chunks) * 8;
    Floats<8> values;
    UNROLL for (int e = 0; e < 8; e++) values[e] = NOT_A_NUMBER;
    if (u64(id) < u64(size)) values = table.fetch(id, first).widen();
    outs[row].store<O, 8>(first, width, values);
}

// A thread has what a lane has of a row of a tile. `order`, if there is one, gives each of the `stored` columns its
// place in the output, or -1.
template <class Table, class O>
__global__ void __launch_bounds__(256) coded_embedding(
    Table table, Row order, Rows ids, Rows outs, i64 rows, i64 size, i64 stored
) {
    const i64 steps = table.columns / (Table::BLOCKS * BLOCK), row = u64(thread_number() / 4) / u64(steps);
    if (row >= rows) return;
    const i64 id = ids[row].index(0), step = thread_number() / 4 - row * steps;
    const bool is_known = u64(id) < u64(size);
    const int lane = (id & 7) * 4 + threadIdx.x % 4;
    typename Table::Part part{};
    if (is_known) part = table.template strip<1>(id / TILE_ROWS * TILE_ROWS, id, lane).part(0, step);
    const Row out = outs[row];
    UNROLL for (int block = 0; block < Table::BLOCKS; block++) {
        const Floats<8> both[2] = {part.values(0, block), part.values(1, block)};
        UNROLL for (int half = 0; half < 2; half++) {
            const i64 first = (step * Table::BLOCKS + block) * BLOCK + column_of<Table::GROUPS>(lane, half);
            Floats<4> values;
            UNROLL for (int e = 0; e < 4; e++)
                values[e] = !is_known ? NOT_A_NUMBER : id & 8 ? both[1][4 * half + e] : both[0][4 * half + e];
            if (!is<O, Any> || !order) {
                out.store<O, 4>(first, stored, values);
            } else if (first < stored) {
                UNROLL for (int e = 0; e < 4; e++)
                    if (const i64 place = order.index(first + e); place >= 0) out.set(place, values[e]);
            }
        }
    }
}
