// Finds a sequence's tokens and slot for a recurrent op. All of a workgroup's threads ask for the same sequence.
#include "arrays.wgsl"
#include "functions.wgsl"
#include "reduce.wgsl"

struct Span {
    first: u32,  // token
    end: u32,
    slot: u32,
    is_run: bool,  // else its state is left alone, and its rows get the filling
    filling: vec4<f32>,
}

// A negative length is too long.
fn length_of(sequence: u32) -> u32 {
    return {{ "min(u32(index_q_lens(p.q_lens.base, sequence)), p.tokens + 1u)" if "q_lens" in given else "1u" }};
}

fn slot_of(sequence: u32) -> u32 { return {{ "u32(index_slots(p.slots.base, sequence))" if "slots" in given else "sequence" }}; }

// After the last sequence come the spare rows, or all the rows if the lengths do not fit them.
fn span_of(sequence: u32) -> Span {
    var slot = 0u;
    if sequence < p.sequences { slot = slot_of(sequence); }
    #if "q_lens" in given or "slots" in given
    var counts = vec4(0u);  // of the tokens before it, of all tokens, and of the slot's users
    for (var other = thread; other < p.sequences; other += THREADS) {
        let own = vec4(select(0u, length_of(other), other < sequence), length_of(other), u32(slot_of(other) == slot), 0u);
        counts = min(counts + own, vec4(p.tokens + 2u));
    }
    counts = count_of(counts);
    #else
    let counts = vec4(sequence, p.sequences, 1u, 0u);
    #endif
    if counts.y > p.tokens { return Span(0u, select(0u, p.tokens, sequence == p.sequences), 0u, false, not_a_number()); }
    if sequence == p.sequences { return Span(counts.y, p.tokens, 0u, false, vec4(0f)); }
    return Span(counts.x, counts.x + length_of(sequence), slot, slot < p.states && counts.z == 1u, not_a_number());
}
