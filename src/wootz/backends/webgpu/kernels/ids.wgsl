// The expert that an entry of `ids` names. Past the last, first comes id -1, and then any that is out of range.
fn expert_of(entry: u32) -> u32 {
    let id = u32(index_ids(row(p.ids, entry / p.top_k), entry % p.top_k));
    return select(p.experts + u32(id != ~0u), id, id < p.experts);
}
