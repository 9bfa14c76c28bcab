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
    let id = ~highest(best, best).y;
    if thread == 0u { out_data[p.out.base / 4u + group] = id; }  // as int32, which a move then widens
}
