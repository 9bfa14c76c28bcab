// argmax. A workgroup has a row.
#include "ranking.wgsl"

fn run(group: u32) {
    if group >= p.rows { return; }
    let start = row(p.logits, group);
    var best = Rank();
    for (var i = thread; 4u * i < p.size; i += THREADS) {
        let keys = select(vec4(0u), ranked(load_logits(start, i)), within(i, p.size));
        #for e in range(4)
        if keys[{{ e }}] > best.x { best = Rank(keys[{{ e }}], ~(4u * i + {{ e }}u)); }
        #endfor
    }
    answer(group, ~highest(best, best).y);
}
