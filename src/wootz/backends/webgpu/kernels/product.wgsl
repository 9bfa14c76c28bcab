// The two ends of out[M, N] = x[M, K] weight[N, K]^T + bias, with one weight or with an expert for each row.
// Past an edge the last row is read again, and its sums are dropped.
#include "arrays.wgsl"
#include "matrices.wgsl"

// A job is some rows of the output that meet the same matrix.
struct Job {
    top: u32,
    rows: u32,
    expert: u32,  // as ids.wgsl numbers them
}

// Past the row's end, zeros.
fn x_vector(start: u32, i: u32) -> vec4<f32> {
    return select(vec4(0f), load_x(start, min(i, p.vectors - 1u)), i < p.vectors);
}

#if "experts" not in given
fn job_of(number: u32, band: u32) -> Job { return Job(number * band, min(band, p.m - number * band), 0u); }
fn has_work(job: Job, left: u32, width: u32) -> bool { return left < p.n; }
fn depth(job: Job) -> u32 { return p.stored; }
fn x_row(job: Job, r: u32) -> u32 { return row(p.x, job.top + min(r, job.rows - 1u)); }
fn weight_row(job: Job, column: u32) -> u32 { return min(column, p.n - 1u); }

// Four adjacent outputs of a row.
fn finish(job: Job, r: u32, i: u32, sums: vec4<f32>) {
    if r < job.rows && 4u * i < p.n {
        store_out(row(p.out, job.top + r), p.first + i, sums{{ " + load_bias(p.bias.base, p.first + i)" if "bias" in given else "" }});
    }
}
#else
#if "sorted" in given
fn job_of(number: u32, band: u32) -> Job {
    let word = p.sorted.base / 4u + 3u * number;
    return Job(sorted_data[word], sorted_data[word + 1u], sorted_data[word + 2u]);
}

fn entry(job: Job, r: u32) -> u32 { return sorted_data[p.sorted.base / 4u + 3u * p.jobs + job.top + r]; }
#else
#include "ids.wgsl"
fn job_of(number: u32, band: u32) -> Job { return Job(number, 1u, expert_of(number)); }
fn entry(job: Job, r: u32) -> u32 { return job.top; }
#endif

// The row of this slab that gives a column of the output. It may lie before the slab, or after it.
fn in_slab(job: Job, column: u32) -> i32 { return i32(job.expert * p.n + column - p.first); }

// The first slab also answers for the ids that name no expert.
fn has_work(job: Job, left: u32, width: u32) -> bool {
    let meets_slab = in_slab(job, left) < i32(p.slab_rows) && in_slab(job, min(left + width, p.n)) > 0;
    return job.rows > 0u && left < p.n && select(p.first == 0u, meets_slab, job.expert < p.experts);
}

fn depth(job: Job) -> u32 { return select(0u, p.stored, job.expert < p.experts); }
fn x_row(job: Job, r: u32) -> u32 { return row(p.x, entry(job, min(r, job.rows - 1u)) / p.sharing); }
fn weight_row(job: Job, column: u32) -> u32 { return u32(clamp(in_slab(job, column), 0, i32(p.slab_rows) - 1)); }

fn finish(job: Job, r: u32, i: u32, sums: vec4<f32>) {
    if r >= job.rows || 4u * i >= p.n { return; }
    let out = row(p.out, entry(job, r));
    var values = select(not_a_number(), vec4(0f), job.expert == p.experts);
    if job.expert < p.experts {
        values = sums{{ " + load_bias(row(p.bias, job.expert), i)" if "bias" in given else "" }};
        // A slab may end within the vector, whose other elements are then another dispatch's.
        let is_own = vec4<u32>(in_slab(job, 4u * i) + vec4(0, 1, 2, 3)) < vec4(p.slab_rows);
        if !all(is_own) { values = select(load_out(out, i), values, is_own); }
    }
    store_out(out, i, values);
}
#endif
