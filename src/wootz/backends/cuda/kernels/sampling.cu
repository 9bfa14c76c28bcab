// argmax and sample. With few rows, several blocks take a slice of one each, and the last to finish does the rest.
#include "ranking.cuh"

// A team has a slice of a row. If a row has several, a block is one team.
template <class X, int V>
__global__ void __launch_bounds__(1024) argmax(
    Rows logits, Rows outs, Key* slice_keys, u32* counters, i64 rows, i64 size, i64 slices
) {
    const Team<> team;
    const i64 row = team.row / slices, slice = team.row % slices, end = row < rows ? size : 0;
    const Row own = logits[row];
    float max_logit = -INFINITE;
    u32 id = 0;
    UNROLL_BY(4) for (i64 i = (slice * team.size + team.rank) * V; i < end; i += slices * team.size * V) {
        const Floats<V> values = own.load<X, V>(i, end);
        UNROLL for (int e = 0; e < V; e++)
            if (values[e] > max_logit) max_logit = values[e], id = i + e;
    }
    Key best = team.reduce(key_of(ranked(max_logit), id), Best());
    if (slices > 1) {
        if (!team.rank) slice_keys[team.row] = best;
        if (!is_last_to_arrive(counters + row, slices)) return;
        best = team.reduce(team.rank < slices ? slice_keys[row * slices + team.rank] : 0, Best());
    }
    if (end && !team.rank) outs[row].set_index(0, id_of(best));
}

// Philox-4x32-10, as in core/philox.py.
inline double uniform(u64 seed, u64 step, u64 row) {
    u32 k0 = seed, k1 = seed >> 32, c0 = step, c1 = step >> 32, c2 = row, c3 = row >> 32;
    for (int round = 0; round < 10; round++, k0 += 0x9E3779B9, k1 += 0xBB67AE85) {
        const u64 p0 = u64(0xD2511F53) * c0, p1 = u64(0xCD9E8D57) * c2;
        c0 = p1 >> 32 ^ c1 ^ k0, c1 = p1, c2 = p0 >> 32 ^ c3 ^ k1, c3 = p0;
    }
    return c0 * 0x1p-32;
}

// What a search knows of the keys on either side of a pivot.
struct Sides {
    double sum_above;
    Key lowest_above, highest_below;

    static Sides none() { return {0, ~0ULL, 0}; }
    static Sides join(const Sides& a, const Sides& b) {
        const double both = a.sum_above + b.sum_above;
        return {both, least(a.lowest_above, b.lowest_above), most(a.highest_below, b.highest_below)};
    }
};

// A logit's probability, over that of the largest.
struct Weights {
    float max_logit, temperature;

    float operator()(float logit) const {
        return logit == max_logit ? 1 : logit == -INFINITE ? 0 : expf((logit - max_logit) / temperature);
    }
    // A key below all that have this weight, with room for rounding.
    Key floor(float weight) const { return key_of(ranked(max_logit + temperature * logf(weight / 2)), ~0u); }
};

// A row is cut into a run of ids for each thread of a block.
struct Run {
    Key best;
    float weight;  // of all its ids, where that of the best is 1
};

// The ids that may still be drawn. Each thread lists those of its run, in order, in its column of `keys`.
struct Candidates {
    Key* keys;
    Team<> team;
    int count = 0;

    Key operator[](int i) const { return keys[i64(i) * team.size + team.rank]; }

    void list(const float* logits, i64 first, i64 end, Key floor) {
        constexpr int AT_ONCE = 16;
        for (i64 id = first; id < end; id += AT_ONCE) {
            const Floats<AT_ONCE> values = *reinterpret_cast<const Floats<AT_ONCE>*>(logits + id);
            UNROLL for (int e = 0; e < AT_ONCE; e++)
                if (const Key key = key_of(values[e], id + e); key >= floor && id + e < end)
                    keys[i64(count++) * team.size + team.rank] = key;
        }
    }

    template <class Measure>
    Sides sides_of(Key pivot, Key low, Key high, Measure measure) const {
        Sides sides = Sides::none();
        float above = 0;
        UNROLL_BY(4) for (int i = 0; i < count; i++) {
            const Key own = (*this)[i];
            if (own < low || own > high) continue;
            if (own >= pivot) above += measure(own), sides.lowest_above = least(sides.lowest_above, own);
            else sides.highest_below = most(sides.highest_below, own);
        }
        sides.sum_above = above;
        return team.reduce(sides, Sides::join);
    }

    // Of the keys from `low` to `high`, both of which occur: the last of the fewest best whose measure reaches `wanted`.
    // This bisects instead of sorting. The whole block calls it.
    template <class Measure>
    Key cut(Key low, Key high, double wanted, Measure measure) const {
        while (low < high) {
            // Halving the logits' range drops more ids than halving the keys', where it makes progress at all.
            Key pivot = key_of(value_of(low) / 2 + value_of(high) / 2, ~0u);
            if (pivot <= low || pivot > high) pivot = high - (high - low) / 2;
            const Sides sides = sides_of(pivot, low, high, measure);
            if (sides.sum_above >= wanted) low = sides.lowest_above;
            else high = sides.highest_below, wanted -= sides.sum_above;
        }
        return low;
    }
};

// A key that at least so many ids reach: each warp vouches for an equal share, by the bests of its threads' runs.
inline Key floor_for_top_k(const Team<>& team, Key own_best, i64 top_k) {
    const i64 share = ceil_div(top_k, team.size / WARP);
    if (share > WARP) return 0;
    int better = 0;
    for (int other = 0; other < WARP; other++) better += from_lane(own_best, other) > own_best;
    return team.reduce(better < share ? own_best : ~0ULL, Worst());
}

// Finds the thread in whose weight the share u of all falls, and gives it the part of its weight that lies below.
// The others get a negative number.
inline double choose_thread(const Team<>& team, double weight, double u) {
    __shared__ double warp_sums[WARP];
    double running = weight;
    for (int distance = 1; distance < WARP; distance *= 2)
        if (const double earlier = from_lane(running, most(lane() - distance, 0)); lane() >= distance) running += earlier;
    __syncthreads();
    if (lane() == WARP - 1) warp_sums[team.rank / WARP] = running;
    __syncthreads();
    const double earlier_lanes = from_lane(running, most(lane() - 1, 0));
    double before = lane() ? earlier_lanes : 0, total = 0;
    for (int warp = 0; warp < team.size / WARP; warp++) {
        if (warp == team.rank / WARP) before += total;
        total += warp_sums[warp];
    }
    // Sums round, so the last thread with any weight takes what is left over.
    const Key chosen = team.reduce(Key(weight > 0 && before <= u * total ? team.rank + 1 : 0), Best());
    return chosen == team.rank + 1 ? u * total - before : -1;
}

// Each has a row for every row of logits, or is absent.
struct Settings {
    Rows temperature, top_k, top_p, min_p, penalty, history, seed, step;
    i64 history_size, seed_is_shared;
};

// The scratch of the rows in progress. Each has `run` ids for each thread, a multiple of 16.
struct Workspace {
    float* logits;
    Key* keys;
    Run* runs;
    u32* counters;
    i64 run, slices;
};

// Copies a slice's logits, after the penalty, and has a warp sum up each of its runs. The whole block calls it.
inline void summarize(
    Row given, Row history, i64 history_size, float penalty, float temperature, float* logits, Run* runs, i64 size,
    i64 run, int first_run, int end_run
) {
    const Team<> team;
    const i64 first = first_run * run, end = least(end_run * run, size);
    UNROLL_BY(4) for (i64 id = first + team.rank; id < end; id += team.size) logits[id] = ranked(given.number(id));
    __syncthreads();
    for (i64 i = team.rank; penalty > 0 && i < history_size; i += team.size) {
        // An id that repeats is given the same value again.
        if (const i64 id = history.index(i); first <= id && id < end) {
            const float logit = ranked(given.number(id));
            logits[id] = ranked(logit > 0 ? logit / penalty : logit * penalty);
        }
    }
    __syncthreads();
    for (int r = first_run + team.rank / WARP; r < end_run && r * run < size; r += team.size / WARP) {
        const i64 run_end = least((r + 1) * run, size);
        Key best = 0;
        UNROLL_BY(4) for (i64 id = r * run + lane(); id < run_end; id += WARP) best = most(best, key_of(logits[id], id));
        best = reduce_lanes(best, WARP, Best());
        const Weights weights{value_of(best), temperature};
        float weight = 0;
        UNROLL_BY(4) for (i64 id = r * run + lane(); id < run_end; id += WARP) weight += weights(logits[id]);
        weight = reduce_lanes(weight, WARP, Sum());
        if (!lane()) runs[r] = {best, weight};
    }
}

// A block is one team. With one slice a row, it takes rows in turn.
__global__ void __launch_bounds__(1024) sample(
    Rows all_logits, Settings settings, Rows outs, Workspace space, i64 rows, i64 size
) {
    const Team<> team;
    const int place = blockIdx.x / space.slices, slice = blockIdx.x % space.slices, share = team.size / space.slices;
    float* logits = space.logits + place * team.size * space.run;
    Run* runs = space.runs + place * team.size;
    for (i64 row = place; row < rows; row += gridDim.x / space.slices) {
        auto number = [&](const Rows& values, double otherwise) { return values ? values[row].setting(0) : otherwise; };
        auto integer = [&](const Rows& values) { return values ? values[row].index(0) : 0; };
        const double temperature = number(settings.temperature, 1), top_p = number(settings.top_p, 1);
        __syncthreads();
        summarize(
            all_logits[row], settings.history[row], settings.history_size, number(settings.penalty, 1), temperature,
            logits, runs, size, space.run, slice * share, (slice + 1) * share
        );
        __syncthreads();
        if (space.slices > 1 && !is_last_to_arrive(space.counters + place, space.slices)) return;

        const i64 first = team.rank * space.run, end = least(first + space.run, size);
        const Run own = first < size ? runs[team.rank] : Run{};
        const Key best = team.reduce(own.best, Best());
        if (!(temperature > 0) || value_of(best) == -INFINITE) {
            if (!team.rank) outs[row].set_index(0, id_of(best));
            continue;
        }

        const Weights weights{value_of(best), float(temperature)};
        const i64 top_k = integer(settings.top_k);
        const float min_p = fminf(number(settings.min_p, 0), 1);
        const bool has_top_k = 0 < top_k && top_k < size, is_filtered = has_top_k || top_p < 1 || min_p > 0;
        auto weight_of = [&](Key key) { return weights(value_of(key)); };
        Candidates candidates{space.keys + place * team.size * space.run};
        double own_weight = own.best ? double(own.weight) * weight_of(own.best) : 0;
        Key low = 0;
        auto kept_weight = [&](Key key) { return key >= low && !(weight_of(key) < min_p) ? weight_of(key) : 0; };
        if (is_filtered) {
            double total = has_top_k ? 0 : team.reduce(own_weight, Sum());
            // Together, the ids with less than this weight have too little to be needed for top-p.
            const float negligible = top_p < 1 ? (1 - most(top_p, 0.0)) * total / size : min_p;
            low = has_top_k ? floor_for_top_k(team, own.best, top_k) : weights.floor(negligible);
            if (own.best >= low) candidates.list(logits, first, end, low);
            low = candidates.sides_of(0, 0, best, weight_of).lowest_above;
            if (has_top_k) low = candidates.cut(low, best, top_k, [](Key) { return 1.0f; });
            if (has_top_k && top_p < 1) total = candidates.sides_of(0, low, best, weight_of).sum_above;
            if (top_p < 1) low = candidates.cut(low, best, top_p * total, weight_of);
            float kept = 0;
            for (int i = 0; i < candidates.count; i++) kept += kept_weight(candidates[i]);
            own_weight = kept;
        }

        // The draw is the id at which the running weight, in order of id, passes the share u of all.
        const double u = uniform(integer(settings.seed), integer(settings.step), settings.seed_is_shared ? row : 0);
        double left = choose_thread(team, own_weight, u);
        if (left < 0) continue;
        u32 drawn = id_of(own.best);
        UNROLL_BY(4) for (i64 i = 0; i < (is_filtered ? candidates.count : end - first); i++) {
            const Key key = is_filtered ? candidates[i] : key_of(logits[first + i], first + i);
            if (const float weight = kept_weight(key); weight > 0 && left >= 0) drawn = id_of(key), left -= weight;
        }
        outs[row].set_index(0, drawn);
    }
}
