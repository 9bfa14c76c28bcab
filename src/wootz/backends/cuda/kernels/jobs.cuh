// How gemv.cu finds its work. A slot is a row of the output, and a job is up to `height` slots of one expert.
#pragma once
#include "arrays.cuh"

// The jobs of linear, whose one expert has all slots.
struct Bands {
    i64 number, height;

    static constexpr i64 experts = 1, weight_pitch = 0, bias_pitch = 0;

    // Gives -1 past the job's last.
    i64 slot(i64 job, int i, i64 slots) const { return job * height + i < slots ? job * height + i : -1; }
    i64 id(i64) const { return 0; }
    i64 row_of_x(i64 slot) const { return slot; }
};

// The jobs of expert_linear.
struct Routing {
    i64 number, height;
    const i64* lists;  // as `list_jobs` makes them. Without them, each slot is a job
    Rows ids;
    i64 sharers;  // of a row of x
    i64 experts, weight_pitch, bias_pitch;

    i64 slot(i64 job, int i, i64) const { return lists ? lists[job * height + i] : i ? -1 : job; }
    i64 id(i64 slot) const { return ids[slot].index(0); }
    i64 row_of_x(i64 slot) const { return u64(slot) / u64(sharers); }
};
