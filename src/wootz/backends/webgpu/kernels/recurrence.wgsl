// gated_delta_rule and ssm_scan. The scan's b, c and x go by the names k, q and v. A workgroup takes 16 of a head's output
// channels through a sequence's tokens, with their state in registers. Sixteen threads share a vector of those
// channels, and each has every sixteenth 4 × 4 block along the depth, which is the axis that is summed over.
#include "spans.wgsl"

#set blocks = range(blocks)
// Adjacent threads take adjacent vectors of the state, whose last axis is the delta rule's channels and the scan's depth.
fn part() -> u32 { return thread {{ "/ 4u" if is_delta else "% 16u" }}; }
fn lane() -> u32 { return thread {{ "% 4u" if is_delta else "/ 16u" }}; }

// Successive sums use the two halves in turn, so each needs only one barrier.
var<workgroup> parts: array<array<vec4<f32>, 64>, 2>;

fn along_depth(own: vec4<f32>, turn: u32) -> vec4<f32> {
    parts[turn][4u * part() + lane()] = own;
    workgroupBarrier();
    var sum = parts[turn][lane()];
    #for n in range(1, 16)
    sum += parts[turn][{{ 4 * n }}u + lane()];
    #endfor
    return sum;
}

// A token's inputs. Past the depth, k and q are zeros.
struct Token {
    gates: vec4<f32>,
    v: vec4<f32>,
    #for b in blocks
    k{{ b }}: vec4<f32>,
    q{{ b }}: vec4<f32>,
    #endfor
}

fn token_at(t: u32, head: u32, i: u32) -> Token {
    var token: Token;
    token.gates = load_gates(p.gates.base, t * p.heads + head);
    token.v = load_v(at(p.v, 0u, t, head), min(i, p.vectors - 1u));
    #for b in blocks
    if {{ 16 * b }}u + part() < p.depth_vectors {
        token.k{{ b }} = load_k(at(p.k, 0u, t, head / p.group), {{ 16 * b }}u + part());
        token.q{{ b }} = load_q(at(p.q, 0u, t, head / p.group), {{ 16 * b }}u + part());
    }
    #endfor
    return token;
}

// Column j of block b is one vector of the state in memory.
#macro each_vector()
    #for b in blocks
    #for j in range(4)
    {
        let deep = {{ 16 * b }}u + part();
        let line = 4u * {{ "deep" if is_delta else "i" }} + {{ j }}u;
        let vector = {{ "i" if is_delta else "deep" }};
        if line < p.state_rows && vector < p.state_vectors { {{ caller("state%d[%d]" % (b, j)) }} }
    }
    #endfor
    #endfor
#endmacro

fn run(group: u32) {
    let head = group / p.slices % p.heads;
    let sequence = group / p.slices / p.heads;
    if sequence >= p.spans { return; }
    let span = span_of(sequence);
    if span.first == span.end { return; }
    let i = group % p.slices * 4u + lane();
    if !span.is_run {
        for (var t = span.first + part(); t < span.end && i < p.vectors; t += 16u) {
            store_out(at(p.out, 0u, t, head), i, span.filling);
        }
        return;
    }

    #for b in blocks
    var state{{ b }} = mat4x4<f32>();
    #endfor
    #call(own) each_vector()
        {{ own }} = load_state(at(p.state, span.slot, head, line), vector);
    #endcall
    var next = token_at(span.first, head, i);
    for (var t = span.first; t < span.end; t++) {
        let token = next;
        next = token_at(min(t + 1u, span.end - 1u), head, i);  // its loads are under way during this token
        var y = vec4(0f);
        #if is_delta
        var recalled = vec4(0f);
        #for b in blocks
        let k{{ b }} = token.k{{ b }} * token.gates.z;
        state{{ b }} *= token.gates.x;
        recalled += state{{ b }} * k{{ b }};
        #endfor
        let delta = token.gates.y * (token.v - along_depth(recalled, 0u));
        #for b in blocks
        state{{ b }} += mat4x4(k{{ b }}.x * delta, k{{ b }}.y * delta, k{{ b }}.z * delta, k{{ b }}.w * delta);
        y += state{{ b }} * (token.q{{ b }} * token.gates.w);
        #endfor
        y = along_depth(y, 1u) * p.scale;
        #else
        let step = token.gates.y * token.v;
        #for b in blocks
        #set k = "token.k%d" % b
        state{{ b }} = state{{ b }} * token.gates.x + mat4x4(step.x * {{ k }}, step.y * {{ k }}, step.z * {{ k }}, step.w * {{ k }});
        y += token.q{{ b }} * state{{ b }};
        #endfor
        y = along_depth(y, t % 2u){{ " + token.gates.z * token.v" if skips else "" }};
        #endif
        if part() == 0u && i < p.vectors { store_out(at(p.out, 0u, t, head), i, y); }
    }
    #call(own) each_vector()
        store_state(at(p.state, span.slot, head, line), vector, {{ own }});
    #endcall
}
