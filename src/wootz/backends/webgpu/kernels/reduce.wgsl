// Reductions over the workgroup, in a fixed order. All its threads call them, and all get the result.

#set adding = "subgroupAdd", "(%s + %s)"
#for name, type, (native, combine) in (("sum_of", "f32", adding), ("count_of", "u32", adding), ("max_of", "u32", ("subgroupMax", "max(%s, %s)")))
var<workgroup> {{ name }}_parts: array<vec4<{{ type }}>, THREADS>;

fn {{ name }}(value: vec4<{{ type }}>) -> vec4<{{ type }}> {
    #if has_subgroups
    // Nothing is assumed of a subgroup's size, or of which threads it has.
    workgroupBarrier();  // first, so that threads which took different branches have come together
    let own = {{ native }}(value);
    if subgroup.z == 0u { {{ name }}_parts[subgroup.x] = own; }
    workgroupBarrier();
    var result = {{ name }}_parts[0];
    for (var i = 1u; i < subgroup.y; i++) { result = {{ combine % ("result", name ~ "_parts[i]") }}; }
    return result;
    #else
    workgroupBarrier();
    {{ name }}_parts[thread] = value;
    workgroupBarrier();
    if thread < 8u {
        var own = value;
        for (var i = thread + 8u; i < THREADS; i += 8u) { own = {{ combine % ("own", name ~ "_parts[i]") }}; }
        {{ name }}_parts[thread] = own;
    }
    workgroupBarrier();
    var result = {{ name }}_parts[0];
    #for i in range(1, 8)
    result = {{ combine % ("result", name ~ "_parts[" ~ i ~ "]") }};
    #endfor
    return result;
    #endif
}
#endfor

fn total(v: vec4<f32>) -> f32 { return (v.x + v.y) + (v.z + v.w); }
fn largest(v: vec4<u32>) -> u32 { return max(max(v.x, v.y), max(v.z, v.w)); }
