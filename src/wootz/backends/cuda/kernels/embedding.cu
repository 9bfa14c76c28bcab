// embedding. A thread has a chunk of a row.
#include "matrices.cuh"

// `order`, if there is one, gives each stored column's place in the output, or -1.
template <class Table, class O>
__global__ void __launch_bounds__(256) embedding(
    Table table, Row order, Rows ids, Rows outs, i64 rows, i64 size, i64 width
) {
    const i64 chunks = ceil_div(table.columns, Table::CHUNK), row = u64(thread_number()) / u64(chunks);
    if (row >= rows) return;
    const i64 id = ids[row].index(0), first = (thread_number() - row * chunks) * Table::CHUNK;
    const bool is_known = u64(id) < u64(size);
    const Row out = outs[row];
    typename Table::Chunk chunk{};
    if (is_known) chunk = table.fetch(id, first);
    UNROLL for (int n = 0; n < Table::CHUNK / 8; n++) {
        Floats<8> values = chunk.octet(n);
        UNROLL for (int e = 0; e < 8; e++) values[e] = is_known ? values[e] : NOT_A_NUMBER;
        if (is<O, Any> && order) {
            UNROLL for (int e = 0; e < 8; e++)
                if (const i64 place = order.index(first + 8 * n + e); place >= 0) out.set(place, values[e]);
        } else {
            out.store<O, 8>(first + 8 * n, width, values);
        }
    }
}
