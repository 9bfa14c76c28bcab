// Copies between any strides and alignments. A thread has an element.
#include "arrays.wgsl"

// Up to four bytes, in the low bits.
fn read_bytes(byte: u32, size: u32) -> u32 {
    let shift = byte % 4u * 8u;
    let low = source_data[byte / 4u] >> shift;
    return select(low, low | (source_data[(byte + size - 1u) / 4u] << (32u - shift)), shift != 0u);
}

// Other threads may have the rest of the word, so a part of one is changed atomically.
fn merge(word: u32, bits: u32, mask: u32) {
    if mask == ~0u {
        atomicStore(&sink_data[word], bits);
    } else if mask != 0u {
        atomicAnd(&sink_data[word], ~mask);
        atomicOr(&sink_data[word], bits & mask);
    }
}

fn write_bytes(byte: u32, size: u32, bits: u32) {
    let shift = byte % 4u * 8u;
    let mask = ~0u >> (32u - 8u * size);
    merge(byte / 4u, bits << shift, mask << shift);
    if shift != 0u { merge(byte / 4u + 1u, bits >> (32u - shift), mask >> (32u - shift)); }
}

fn run(group: u32) {
    let item = group * THREADS + thread;
    let number = item / p.columns;
    if number >= p.rows { return; }
    var columns = vec2(item % p.columns);  // of the source and the sink
    #if "order" in given
    columns[{{ puts | int }}] = order_data[p.order.base / 4u + columns.x];
    if columns.y == ~0u { return; }
    #endif
    var bits = vec2(0u);
    if columns.x < p.width {
        let byte = row(p.source, number) + columns.x * p.source.step;
        bits.x = read_bytes(byte, min(p.source_size, 4u));
        bits.y = select(0u, ~0u, bits.x >= SIGN);
        if p.source_size == 8u { bits.y = read_bytes(byte + 4u, 4u); }
    }
    let byte = row(p.sink, number) + columns.y * p.sink.step;
    write_bytes(byte, min(p.sink_size, 4u), bits.x);
    if p.sink_size == 8u { write_bytes(byte + 4u, 4u, bits.y); }
}
