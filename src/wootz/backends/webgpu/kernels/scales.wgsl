// The scales of vector i of a row in an int8 cache, where each run of so many channels has one.
#macro scales_of(name, run, start)
    #if run % 4 == 0
    vec4(bitcast<f32>(bits_of_{{ name }}_scales({{ start }}, i / {{ run // 4 }}u).x))
    #else
    floats(vec4(
        #for e in range(4)
        bits_of_{{ name }}_scales({{ start }}, min(4u * i + {{ e }}u, p.{{ name }}_width - 1u) / {{ run }}u).x,
        #endfor
    ))
    #endif
#endmacro
