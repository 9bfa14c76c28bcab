// embedding, from one slab of the table. A thread has a vector. The first slab also answers for ids out of range.
#include "arrays.wgsl"
#include "matrices.wgsl"

fn run(group: u32) {
    let item = group * THREADS + thread;
    let number = item / p.vectors;
    if number >= p.rows { return; }
    let i = item - number * p.vectors;
    let id = u32(index_ids(row(p.ids, number), 0u));
    if id - p.first < p.n {
        let values = octet(fetch(weight_start(id - p.first), 4u * i / CHUNK * CHUNK), i / 2u % 4u);
        store_out(row(p.out, number), i, select(values[0], values[1], i % 2u == 1u));
    } else if id >= p.size && p.first == 0u {
        store_out(row(p.out, number), i, not_a_number());
    }
}
