// argmax and sample. A team has a row of logits.
#include "teams.cuh"

// A logit and its id as one number, which is the larger the better they rank. No id has the key 0.
using Key = u64;

inline float ranked(float logit) { return logit != logit ? -INFINITE : logit + 0; }  // the sum turns -0 into 0

inline Key key_of(float logit, u32 id) {
    const u32 bits = __float_as_uint(logit);
    return Key(bits ^ (bits >> 31 ? 0xFFFFFFFF : 0x80000000)) << 32 | ~id;
}

inline float logit_of(Key key) { return __uint_as_float(u32(key >> 32) ^ (key >> 63 ? 0x80000000 : 0xFFFFFFFF)); }
inline u32 id_of(Key key) { return ~u32(key); }

template <class X, int V>
__global__ void __launch_bounds__(1024) argmax(Rows logits, Rows outs, i64 rows, i64 size) {
    const Team<> team;
    const Row row = logits[team.row];
    const i64 end = team.row < rows ? size : 0;
    float max_logit = -INFINITE;
    u32 id = 0;
    UNROLL_BY(4) for (i64 i = team.rank * V; i < end; i += team.size * V) {
        const Floats<V> values = row.load<X, V>(i, end);
        UNROLL for (int e = 0; e < V; e++)
            if (values[e] > max_logit) max_logit = values[e], id = i + e;
    }
    const Key best = team.reduce(key_of(ranked(max_logit), id), [](Key a, Key b) { return most(a, b); });
    if (end && !team.rank) outs[team.row].set_index(0, id_of(best));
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

// One row, after the penalty. The whole block calls each method.
struct Candidates {
    const float* logits;
    u32* survivors;
    i64 size;
    float max_logit, temperature;
    Team<> team;

    Key key(i64 id) const { return key_of(logits[id], id); }

    float weight(Key key) const {
        const float logit = logit_of(key);
        return logit == max_logit ? 1 : logit == -INFINITE ? 0 : expf((logit - max_logit) / temperature);
    }

    // Of the keys from `low` to `high`, both of which occur: the last of the fewest best whose weight reaches `wanted`.
    // This bisects instead of sorting. Each thread keeps a list of its ids still in question, so passes get cheaper.
    template <class Measure>
    Key cut(Key low, Key high, double wanted, Measure measure) const {
        i64 end = size;
        for (bool is_first = true; low < high; is_first = false) {
            // Halving the logits' range drops more ids than halving the keys', where it makes progress at all.
            Key pivot = key_of(logit_of(low) / 2 + logit_of(high) / 2, ~0u);
            if (pivot <= low || pivot > high) pivot = high - (high - low) / 2;
            Sides sides = Sides::none();
            float above = 0;
            i64 kept = team.rank;
            for (i64 i = team.rank; i < end; i += team.size) {
                const u32 id = is_first ? i : survivors[i];
                const Key own = key(id);
                if (own < low || own > high) continue;
                survivors[kept] = id, kept += team.size;
                if (own >= pivot) above += measure(own), sides.lowest_above = least(sides.lowest_above, own);
                else sides.highest_below = most(sides.highest_below, own);
            }
            end = kept, sides.sum_above = above;
            sides = team.reduce(sides, Sides::join);
            if (sides.sum_above >= wanted) low = sides.lowest_above;
            else high = sides.highest_below, wanted -= sides.sum_above;
        }
        return low;
    }

    double sum_from(Key low) const {
        float sum = 0;
        for (i64 id = team.rank; id < size; id += team.size)
            if (const Key own = key(id); own >= low) sum += weight(own);
        return team.reduce(double(sum), Sum());
    }

    // The id at which the running weight, in order of id, passes the share u of all. Each warp weighs a piece of the
    // range in which it lies, and the piece that holds it becomes the next range.
    i64 draw(Key low, float min_p, double u) const {
        __shared__ float piece_sums[WARP];
        const int warps = team.size / WARP, warp = team.rank / WARP;
        i64 first = 0, end = size;
        for (double target = -1; end - first > 1;) {
            const i64 piece = ceil_div(end - first, warps), last = least(first + (warp + 1) * piece, end);
            float sum = 0;
            for (i64 id = first + warp * piece + team.rank % WARP; id < last; id += WARP)
                if (const Key own = key(id); own >= low && weight(own) >= min_p) sum += weight(own);
            sum = reduce_lanes(sum, WARP, Sum());
            __syncthreads();
            if (team.rank % WARP == 0) piece_sums[warp] = sum;
            __syncthreads();
            if (target < 0) target = u * reduce_lanes(double(piece_sums[team.rank % warps]), warps, Sum());
            // Sums round differently in each round, so the last piece with any weight takes what is left over.
            int chosen = 0;
            double before = 0, running = 0;
            for (int w = 0; w < warps && running <= target; running += piece_sums[w++])
                if (piece_sums[w] > 0) chosen = w, before = running;
            target -= before;
            first += chosen * piece, end = least(first + piece, end);
        }
        return first;
    }
};

// Each has a row for every row of logits, or is absent.
struct Settings {
    Rows temperature, top_k, top_p, min_p, penalty, history, seed, step;
    i64 history_size, seed_is_shared;
};

// A block is one team of at least two warps, which takes rows in turn. It has `size` words of each scratch array.
__global__ void __launch_bounds__(1024) sample(
    Rows logits, Settings settings, Rows outs, float* all_logits, u32* all_survivors, i64 rows, i64 size
) {
    const Team<> team;
    float* own_logits = all_logits + blockIdx.x * size;
    for (i64 row = blockIdx.x; row < rows; row += gridDim.x) {
        auto number = [&](const Rows& values, double otherwise) { return values ? values[row].setting(0) : otherwise; };
        auto integer = [&](const Rows& values) { return values ? values[row].index(0) : 0; };
        const Row given = logits[row];
        __syncthreads();
        UNROLL_BY(4) for (i64 id = team.rank; id < size; id += team.size) own_logits[id] = ranked(given.number(id));
        __syncthreads();
        if (const float penalty = number(settings.penalty, 1); penalty > 0) {
            // An id that repeats is given the same value again.
            const Row history = settings.history[row];
            for (i64 i = team.rank; i < settings.history_size; i += team.size) {
                if (const i64 id = history.index(i); u64(id) < u64(size)) {
                    const float logit = ranked(given.number(id));
                    own_logits[id] = ranked(logit > 0 ? logit / penalty : logit * penalty);
                }
            }
        }
        __syncthreads();

        Sides ends = Sides::none();
        for (i64 id = team.rank; id < size; id += team.size) {
            const Key key = key_of(own_logits[id], id);
            ends = Sides::join(ends, {0, key, key});
        }
        ends = team.reduce(ends, Sides::join);
        const Key best = ends.highest_below;
        const double temperature = number(settings.temperature, 1), top_p = number(settings.top_p, 1);
        i64 drawn = id_of(best);
        if (temperature > 0 && logit_of(best) > -INFINITE) {
            u32* survivors = all_survivors + blockIdx.x * size;
            const Candidates candidates{own_logits, survivors, size, logit_of(best), float(temperature)};
            Key low = ends.lowest_above;
            if (const i64 top_k = integer(settings.top_k); 0 < top_k && top_k < size)
                low = candidates.cut(low, best, top_k, [](Key) { return 1.0f; });
            auto weight = [&](Key key) { return candidates.weight(key); };
            if (top_p < 1) low = candidates.cut(low, best, top_p * candidates.sum_from(low), weight);
            const double u = uniform(integer(settings.seed), integer(settings.step), settings.seed_is_shared ? row : 0);
            drawn = candidates.draw(low, fminf(number(settings.min_p, 0), 1), u);
        }
        if (!team.rank) outs[row].set_index(0, drawn);
    }
}
