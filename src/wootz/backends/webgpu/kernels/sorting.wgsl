// One workgroup sorts the entries of `ids` by expert, and cuts each expert's into jobs of up to a band. `sorted` gets
// product.wgsl's jobs, and then the entries. Their order varies from run to run, but no result depends on it.
#include "arrays.wgsl"
#include "ids.wgsl"

fn run(group: u32) {
    let counts = p.counts.base / 4u;  // of each expert, and then of the entries and the jobs that have a place
    let placed = counts + p.experts + 2u;
    let jobs = p.sorted.base / 4u;
    for (var i = thread; i < p.experts + 4u; i += THREADS) { atomicStore(&counts_data[counts + i], 0u); }
    for (var i = thread; i < 3u * p.jobs; i += THREADS) { sorted_data[jobs + i] = 0u; }
    storageBarrier();
    for (var i = thread; i < p.entries; i += THREADS) { atomicAdd(&counts_data[counts + expert_of(i)], 1u); }
    storageBarrier();
    for (var expert = thread; expert < p.experts + 2u; expert += THREADS) {
        let count = atomicLoad(&counts_data[counts + expert]);
        let first = atomicAdd(&counts_data[placed], count);
        atomicStore(&counts_data[counts + expert], first);
        var word = jobs + 3u * atomicAdd(&counts_data[placed + 1u], (count + p.band - 1u) / p.band);
        for (var top = 0u; top < count; top += p.band) {
            sorted_data[word] = first + top;
            sorted_data[word + 1u] = min(p.band, count - top);
            sorted_data[word + 2u] = expert;
            word += 3u;
        }
    }
    storageBarrier();
    for (var i = thread; i < p.entries; i += THREADS) {
        sorted_data[jobs + 3u * p.jobs + atomicAdd(&counts_data[counts + expert_of(i)], 1u)] = i;
    }
}
