// Attention, dense and paged, with an online softmax. A job is 4, 8 or 16 pairs of a query and a head that share a KV
// head. A workgroup has a job, a KV head, a split of the keys and up to 256 channels, and takes 64 keys at a time:
// first a thread has a key, and scores it for every pair; then it has a vector of channels, and adds values to it.
#include "arrays.wgsl"
#include "functions.wgsl"
#include "reduce.wgsl"
#from "scales.wgsl" import scales_of

#set fours = range(pairs // 4)
const PAIRS = {{ pairs }}u;
const UNSEEN = -1f;  // as a weight

#if query_vectors
var<workgroup> queries: array<vec4<f32>, {{ query_vectors }}>;
#endif
var<workgroup> weights: array<array<vec4<f32>, THREADS>, {{ pairs // 4 }}>;
var<workgroup> value_rows: array<vec2<u32>, THREADS>;

// A key's or a value's row is where its channels start, and where its scales do if it is in an int8 cache.
#for name, run in (("k", k_run), ("v", v_run))
fn {{ name }}_row(page: u32, offset: u32, head: u32) -> vec2<u32> {
    return vec2(at(p.{{ name }}, page, offset, head), {{ "at(p.%s_scales, page, offset, head)" % name if run else "0u" }});
}

fn {{ name }}_vector(starts: vec2<u32>, i: u32) -> vec4<f32> {
    #if run
    return load_{{ name }}(starts.x, i) * {{ scales_of(name, run, "starts.y") }};
    #else
    return load_{{ name }}(starts.x, i);
    #endif
}
#endfor

struct Job {
    sequence: u32,
    first_token: u32,
    queries: u32,  // 0 if there is no such job
    keys: i32,     // -1 if a length is out of range
    top: u32,      // the first pair
}

#if "starts" in given
fn start_of(sequence: u32) -> vec3<u32> {
    let word = p.starts.base / 4u + 3u * sequence;
    return vec3(starts_data[word], starts_data[word + 1u], starts_data[word + 2u]);
}

fn find(job: u32) -> Job {
    if job >= start_of(p.sequences + 1u).x { return Job(); }
    var range = vec2(0u, p.sequences);
    while range.x < range.y {
        let middle = (range.x + range.y + 1u) / 2u;
        range = select(vec2(range.x, middle - 1u), vec2(middle, range.y), start_of(middle).x <= job);
    }
    let start = start_of(range.x);
    return Job(range.x, start.y, start_of(range.x + 1u).y - start.y, i32(start.z), (job - start.x) * PAIRS);
}
#else
fn keys_in(sequence: u32) -> i32 {
    if sequence >= p.sequences { return 0; }
    #if "kv_lens" in given
    let keys = index_kv_lens(p.kv_lens.base, sequence);
    return select(-1, keys, u32(keys) <= p.capacity);
    #else
    return i32(p.capacity);
    #endif
}

fn find(job: u32) -> Job {
    if job >= p.jobs { return Job(); }
    let each = (p.queries * p.group + PAIRS - 1u) / PAIRS;
    return Job(job / each, 0u, p.queries, keys_in(job / each), job % each * PAIRS);
}
#endif

// Four pairs. Past the sequence's last, that one is computed again and dropped.
struct Pairs {
    tokens: vec4<u32>,
    heads: vec4<u32>,
    first: vec4<i32>,  // the keys that they can see, but for the mask
    last: vec4<i32>,
}

fn pairs_from(job: Job, kv_head: u32, line: u32) -> Pairs {
    let numbers = min(job.top + line + vec4(0u, 1u, 2u, 3u), vec4(job.queries * p.group - 1u));
    let tokens = numbers / p.group;
    let last = max(vec4(0), select(vec4(job.keys), job.keys - vec4<i32>(job.queries - 1u - tokens), p.causal == 1u));
    return Pairs(tokens, kv_head * p.group + numbers % p.group, max(vec4(0), last - i32(p.window)), last);
}

fn sees(job: Job, pairs: Pairs, key: i32) -> vec4<bool> {
    var seen = (pairs.first <= vec4(key)) & (vec4(key) < pairs.last);
    #if "mask" in given
    #for r in range(4)
    seen[{{ r }}] &= (bits_of_mask(at(p.mask, job.sequence, pairs.tokens[{{ r }}], pairs.heads[{{ r }}]), u32(key)).x & 255u) != 0u;
    #endfor
    #endif
    return seen;
}

// What to take off scores with these maxima: while all are -inf, their weights are 0 and not NaN.
fn shift_for(row_maxes: vec4<u32>) -> vec4<f32> {
    return select(from_keys(row_maxes), vec4(0f), row_maxes <= vec4(MINUS_INFINITY_KEY));
}

fn run(group: u32) {
    let split = group / p.slices % p.splits;
    let kv_head = group / p.slices / p.splits % p.kv_heads;
    let job = find(group / p.slices / p.splits / p.kv_heads);
    if job.queries == 0u { return; }
    let outer = {{ "0u" if "starts" in given else "job.sequence" }};
    #if query_vectors
    for (var item = thread; item < PAIRS * p.vectors; item += THREADS) {
        let own = pairs_from(job, kv_head, item % PAIRS);
        queries[item] = load_q(at(p.q, outer, job.first_token + own.tokens.x, own.heads.x), item / PAIRS);
    }
    #endif

    #for f in fours
    let pairs{{ f }} = pairs_from(job, kv_head, {{ 4 * f }}u);
    var row_maxes{{ f }} = vec4(0u);  // as keys; 0 while no key has been seen
    var totals{{ f }} = vec4(0f);
    var sums{{ f }} = mat4x4<f32>();
    #endfor
    // With fewer vectors than threads, several threads take a vector's keys in turn.
    let vector = group % p.slices * THREADS + thread % p.lanes;
    let span = u32(max(0, pairs{{ fours[-1] }}.last.w - pairs0.first.x));
    let length = i32((span + p.splits * THREADS - 1u) / (p.splits * THREADS) * THREADS);
    let start = pairs0.first.x + i32(split) * length;
    let end = min(start + length, pairs{{ fours[-1] }}.last.w);
    for (var base = start; base < end; base += i32(THREADS)) {
        let key = min(base + i32(thread), end - 1);
        #if "page_table" in given
        let page = u32(index_page_table(row(p.page_table, job.sequence), u32(key) / p.page_size));
        #else
        let page = job.sequence;
        #endif
        let k = k_row(select(0u, page, page < p.pages), u32(key) % p.page_size, kv_head);
        workgroupBarrier();
        value_rows[thread] = v_row(select(0u, page, page < p.pages), u32(key) % p.page_size, kv_head);
        #for f in fours
        var scores{{ f }} = select(not_a_number(), vec4(0f), page < p.pages);
        #endfor
        for (var first = 0u; first < p.vectors; first += {{ unrolled }}u) {
            #for n in range(unrolled)
            let channels{{ n }} = k_vector(k, min(first + {{ n }}u, p.vectors - 1u));
            #endfor
            #for n in range(unrolled)
            if first + {{ n }}u < p.vectors {
                let i = first + {{ n }}u;
                #for f in fours
                scores{{ f }} += channels{{ n }} * mat4x4(
                    #for r in range(4)
                    #if query_vectors
                    queries[i * PAIRS + {{ 4 * f + r }}u],
                    #else
                    load_q(at(p.q, outer, job.first_token + pairs{{ f }}.tokens[{{ r }}], pairs{{ f }}.heads[{{ r }}]), i),
                    #endif
                    #endfor
                );
                #endfor
            }
            #endfor
        }

        #for f in fours
        {
            var scores = scores{{ f }} * p.scale;
            if p.cap > 0f { scores = softcap(scores, p.cap); }
            let seen = sees(job, pairs{{ f }}, key) & vec4(base + i32(thread) < end);
            let row_maxes = max(row_maxes{{ f }}, max_of(select(vec4(0u), max(keys_of(scores), vec4(1u)), seen)));
            let had_weight = row_maxes{{ f }} > vec4(MINUS_INFINITY_KEY);
            let fall = shift_for(row_maxes{{ f }}) - shift_for(row_maxes);
            let rescale = select(vec4(0f), exp_of_negative(fall), had_weight);
            let own = exp_of_negative(scores - shift_for(row_maxes));
            weights[{{ f }}][thread] = select(vec4(UNSEEN), own, seen);
            row_maxes{{ f }} = row_maxes;
            totals{{ f }} = totals{{ f }} * rescale + select(vec4(0f), own, seen);
            #for r in range(4)
            sums{{ f }}[{{ r }}] *= rescale[{{ r }}];
            #endfor
        }
        #endfor
        workgroupBarrier();

        let count = min(THREADS, u32(end - base));
        let step = THREADS / p.lanes;
        for (var j = thread / p.lanes; j < count; j += {{ unrolled }}u * step) {
            #for n in range(unrolled)
            let values{{ n }} = v_vector(value_rows[min(j + {{ n }}u * step, count - 1u)], min(vector, p.value_vectors - 1u));
            #endfor
            #for n in range(unrolled)
            if j + {{ n }}u * step < count {
                #for f in fours
                let w{{ f }} = weights[{{ f }}][j + {{ n }}u * step];
                let is_unseen{{ f }} = bits_of(w{{ f }}) == vec4(bitcast<u32>(UNSEEN));
                #for r in range(4)
                sums{{ f }}[{{ r }}] += select(w{{ f }}[{{ r }}] * values{{ n }}, vec4(0f), is_unseen{{ f }}[{{ r }}]);
                #endfor
                #endfor
            }
            #endfor
        }
    }

    #for f in fours
    totals{{ f }} = select(sum_of(totals{{ f }}), not_a_number(), job.keys < 0);
    for (var r = 0u; r < 4u; r++) {
        workgroupBarrier();
        weights[0][thread] = sums{{ f }}[r];
        workgroupBarrier();
        if thread < p.lanes && vector < max(1u, p.value_vectors) && job.top + {{ 4 * f }}u + r < job.queries * p.group {
            let token = outer * p.queries + job.first_token + pairs{{ f }}.tokens[r];
            let number = token * p.kv_heads * p.group + pairs{{ f }}.heads[r];
            finish(job, number, split, vector, select(row_maxes{{ f }}[r], ~0u, job.keys < 0), totals{{ f }}[r]);
        }
    }
    #endfor
}

// Adds up what the threads have for one vector of one pair. With several splits, sinks or an lse, splits.wgsl follows.
fn finish(job: Job, number: u32, split: u32, vector: u32, row_max: u32, sum_of_weights: f32) {
    var sum = vec4(0f);
    for (var other = thread; other < THREADS; other += p.lanes) { sum += weights[0][other]; }
    #if is_split
    let start = row(p.out, number * p.splits + split);
    store_out(start, vector, sum);
    let state = f32(row_max > 0u) + f32(row_max > MINUS_INFINITY_KEY);  // nothing seen; nothing but -inf; more
    let is_spare = f32(job.sequence >= p.sequences);  // such a row has no sink either
    if vector == 0u { store_out(start, p.value_vectors, vec4(shift_for(vec4(row_max)).x, sum_of_weights, state, is_spare)); }
    #else
    store_out(row(p.out, number), vector, select(sum / sum_of_weights, vec4(0f), row_max == 0u));
    #endif
}
