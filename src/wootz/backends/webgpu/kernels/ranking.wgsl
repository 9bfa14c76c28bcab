// The order of logits: as keys in which NaN is -inf, and of equal ones the lowest id first.
#include "arrays.wgsl"
#include "reduce.wgsl"

fn ranked(logits: vec4<f32>) -> vec4<u32> { return select(keys_of(logits), vec4(MINUS_INFINITY_KEY), is_nan(logits)); }

// A rank is a logit's key and the complement of its id, compared in that order.
alias Rank = vec2<u32>;

fn is_below(a: Rank, b: Rank) -> bool { return a.x < b.x || (a.x == b.x && a.y < b.y); }
fn higher(a: Rank, b: Rank) -> Rank { return select(a, b, is_below(a, b)); }

// The highest of the workgroup's `a`, and of its `b`.
fn highest(a: Rank, b: Rank) -> vec4<u32> {
    let keys = max_of(vec4(a.x, b.x, 0u, 0u));
    let ids = max_of(vec4(select(0u, a.y, a.x == keys.x), select(0u, b.y, b.x == keys.y), 0u, 0u));
    return vec4(keys.x, ids.x, keys.y, ids.y);
}
