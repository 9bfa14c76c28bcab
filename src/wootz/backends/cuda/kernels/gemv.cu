// linear for few rows, and expert_linear, in one launch.
//
// A block has a job, which is a band of rows of x, and TILES tiles of the weight's rows. Its warps take the steps of K
// in turn, from global memory straight into registers, and their sums are then added in a fixed order.
#include "coded.cuh"
#include "jobs.cuh"
#include "product.cuh"

constexpr int LISTERS = 256;

// A block lists the slots of one expert, and the last block those without any. Each list starts a job, and is padded
// with -1 up to the next: that of expert e, with s slots before it, is job e + s / height.
__global__ void __launch_bounds__(LISTERS) list_jobs(Rows ids, i64* slots, i64 count, i64 experts, i64 height) {
    __shared__ int counts[LISTERS];
    const u64 expert = block_number();
    if (expert > experts) return;
    auto list_of = [&](i64 slot) { return least<u64>(ids[slot].index(0), experts); };
    i64 before = 0, own = 0;
    UNROLL_BY(4) for (i64 slot = threadIdx.x; slot < count; slot += LISTERS) {
        const u64 list = list_of(slot);
        before += list < expert, own += list == expert;
    }
    counts[threadIdx.x] = own;
    before = Team<>().reduce(before, Sum());  // whose barrier serves `counts` too
    int place = 0, length = 0;
    for (int other = 0; other < LISTERS; other++) {
        place += other < threadIdx.x ? counts[other] : 0;
        length += counts[other];
    }
    slots += (expert + before / height) * height;
    for (i64 slot = threadIdx.x; own; slot += LISTERS)
        if (list_of(slot) == expert) slots[place++] = slot, own--;
    const i64 room = (1 + (before + length) / height - before / height) * height;
    for (i64 i = length + threadIdx.x; i < room; i += LISTERS) slots[i] = -1;
}

// The eight columns of a block of x that meet a lane's part of the weight. `own` is where the lane's columns of the
// step begin, and the row has `left` from there on.
template <class X, int GROUPS>
Packet<X, 8> columns_of(const char* own, int block, int left) {
    using Group = Packet<X, 8 / GROUPS>;
    Vector<Group, GROUPS> groups{};
    UNROLL for (int group = 0; group < GROUPS; group++)
        if (const int column = block * BLOCK + 16 * group; column < left)
            groups[group] = reinterpret_cast<const Group*>(own)[column * GROUPS / 8];
    Packet<X, 8> packet;
    memcpy(&packet, &groups, sizeof(packet));
    return packet;
}

// A warp's sums, by multiplying in float32. Every lane reads every row of x.
template <class X, class Weight, int BAND, int TILES>
struct PlainSums {
    static constexpr int READ = BAND;  // rows of x, by a lane
    float sums[BAND][TILES][2] = {};

    static int row_read(int n) { return n; }

    template <class Fetch>
    void add(const typename Weight::Part (&parts)[TILES], Fetch fetch) {
        UNROLL for (int block = 0; block < Weight::BLOCKS; block++) {
            Floats<8> weights[TILES][2];
            UNROLL for (int i = 0; i < 2 * TILES; i++) weights[i / 2][i % 2] = parts[i / 2].values(i % 2, block);
            UNROLL for (int n = 0; n < BAND; n++) {
                const Floats<8> x = fetch(n, block).widen();
                UNROLL for (int i = 0; i < 2 * TILES; i++)
                    UNROLL for (int e = 0; e < 8; e++) sums[n][i / 2][i % 2] += x[e] * weights[i / 2][i % 2][e];
            }
        }
    }

    template <class Results>
    void store(Results& results) const {
        UNROLL for (int n = 0; n < BAND; n++)
            UNROLL for (int i = 0; i < 2 * TILES; i++) {
                const float sum = reduce_lanes(sums[n][i / 2][i % 2], 4, Sum());
                if (lane() % 4 == 0) results[n][8 * i + lane() / 4] = sum;
            }
    }
};

// Eight values of x as the sum of so many terms that a tensor core takes, the smallest first.
template <class X>
auto terms_of(const Packet<X, 8>& packet) {
    if constexpr (!is<X, f32>) {
        return Vector<Words<4>, 1>{packet.words};
    } else {  // three of bfloat16 hold all its bits
        Vector<Words<4>, 3> terms;
        Floats<8> rest = packet.widen();
        UNROLL for (int n = 2; n >= 0; n--) {
            const auto nearest = Packet<bf16, 8>::of(rest);
            terms[n] = nearest.words;
            UNROLL for (int e = 0; e < 8; e++) rest[e] -= nearest.widen()[e];
        }
        return terms;
    }
}

template <class X> struct Operand { using Type = X; };
template <> struct Operand<f32> { using Type = bf16; };

// A warp's sums on tensor cores. The weight is the left operand, so that 8 rows of x already fill a product. Levels
// meet x as they are, and the step meets each group's sum in float32: so no weight is rounded.
template <class X, class Weight, int BAND, int TILES>
struct TensorSums {
    using T = typename Operand<X>::Type;
    // A band of 4 has each row twice, and only one of a lane's two sums for it is kept.
    static constexpr int READ = (BAND + 7) / 8, COPIES = BAND == 4 ? 2 : 1;
    Floats<4> sums[READ][TILES] = {};

    static int row_read(int n) { return 8 * n + lane() / 4 / COPIES; }

    template <class Fetch>
    void add(const typename Weight::Part (&parts)[TILES], Fetch fetch) {
        Packet<X, 8> x[Weight::BLOCKS][READ];
        UNROLL for (int block = 0; block < Weight::BLOCKS; block++)
            UNROLL for (int n = 0; n < READ; n++) x[block][n] = fetch(n, block);
        Floats<4> unscaled[READ][TILES] = {}, of_x[READ] = {};
        UNROLL for (int i = 0; i < 2 * Weight::BLOCKS; i++) {
            constexpr u32 ONES = ONE<T> * IN_BOTH;  // a product with them gives the sums of x, which mins need
            const int block = i / 2, half = i % 2;
            Words<4> levels[TILES];
            UNROLL for (int t = 0; t < TILES; t++) levels[t] = parts[t].template fragment<T>(block, half);
            UNROLL for (int n = 0; n < READ; n++) {
                const auto terms = terms_of(x[block][n]);
                UNROLL for (const Words<4>& term : terms.at) {
                    UNROLL for (int t = 0; t < TILES; t++)
                        multiply<T>(Weight::IS_DENSE ? sums[n][t] : unscaled[n][t], levels[t], term, half);
                    if (Weight::HAS_MINS) multiply<T>(of_x[n], {ONES, ONES, ONES, ONES}, term, half);
                }
                if constexpr (!Weight::IS_DENSE) {
                    if (!Weight::ends_group(block, half)) continue;
                    UNROLL for (int t = 0; t < TILES; t++) {
                        UNROLL for (int e = 0; e < 4; e += COPIES) {
                            sums[n][t][e] += unscaled[n][t][e] * parts[t].step(e / 2, block, half);
                            if (Weight::HAS_MINS) sums[n][t][e] -= of_x[n][e] * parts[t].offset(e / 2, block, half);
                        }
                        unscaled[n][t] = {};
                    }
                    of_x[n] = {};
                }
            }
        }
    }

    template <class Results>
    void store(Results& results) const {
        UNROLL for (int n = 0; n < READ; n++)
            UNROLL for (int t = 0; t < TILES; t++)
                UNROLL for (int e = 0; e < 4; e += COPIES) {
                    const int row = (8 * n + lane() % 4 * 2 + e % 2) / COPIES;
                    results[row][TILE_ROWS * t + e / 2 * 8 + lane() / 4] = sums[n][t][e];
                }
    }
};

template <class Sums, int BAND, int TILES, class X, class Weight, class Jobs>
void stream(const Dense<X>& x, Weight weight, const Product& product, const Jobs& jobs) {
    constexpr int ROWS = TILES * TILE_ROWS, STEP = Weight::BLOCKS * BLOCK, SIZE = sizeof(Packet<X, 8>) / 8;
    const i64 piece = jobs.number == 1 ? block_number() : u64(block_number()) / u64(jobs.number);
    const i64 job = block_number() - piece * jobs.number;
    const u32 warps = blockDim.x / WARP, warp = threadIdx.x / WARP;

    const i64 leader = jobs.slot(job, 0, product.m);
    if (leader < 0) return;
    const i64 id = jobs.id(leader);
    const bool is_known = u64(id) < u64(jobs.experts);
    const i64 expert = is_known ? id : 0;
    // Quantized experts are one matrix, so the first row of one may lie within a tile.
    if constexpr (Weight::IS_DENSE) weight.first = weight.first.moved(expert * jobs.weight_pitch);
    const i64 first = Weight::IS_DENSE ? 0 : expert * product.n, last = first + product.n - 1;
    const i64 top = (u64(first) / ROWS + piece) * ROWS;
    if (top > last) return;

    const int column = column_of<Weight::GROUPS>(lane(), 0);
    const char* rows[Sums::READ];
    UNROLL for (int n = 0; n < Sums::READ; n++) {
        const i64 slot = jobs.slot(job, Sums::row_read(n), product.m);  // the sums of a row too many are dropped
        rows[n] = settled(x.row(jobs.row_of_x(slot < 0 ? leader : slot)).data + column * SIZE);
    }
    const auto strip = weight.template strip<TILES>(top, last, lane());
    Sums sums;
    auto take = [&](u32 step, int left) {
        typename Weight::Part parts[TILES];
        UNROLL for (int t = 0; t < TILES; t++) parts[t] = strip.part(t, step, left);
        sums.add(parts, [&](int n, int block) {
            return columns_of<X, Weight::GROUPS>(rows[n] + u64(step) * (STEP * SIZE), block, left);
        });
    };
    if (is_known) {
        const u32 whole = u64(x.columns) / STEP, rest = u64(x.columns) % STEP;
        u32 step = warp;
        UNROLL_BY(1) for (; step < whole; step += warps) take(step, STEP);
        if (rest && step == whole) take(step, int(rest) - column);
    }

    auto* results = (float(*)[BAND][ROWS + 4])dynamic_shared();
    sums.store(results[warp]);
    __syncthreads();
    UNROLL_BY(1) for (u32 i = 4 * threadIdx.x; i < BAND * ROWS; i += 4 * blockDim.x) {
        const i64 slot = jobs.slot(job, i / ROWS, product.m);
        if (slot < 0) break;
        Floats<4> total{};
        UNROLL_BY(4) for (u32 other = 0; other < warps; other++)
            total = Sum()(total, *reinterpret_cast<const Floats<4>*>(&results[other][i / ROWS][i % ROWS]));
        const Row out = product.out[slot], bias = product.bias.moved(expert * jobs.bias_pitch);
        const u64 place = top - first + i % ROWS;  // which wraps around for rows of the expert before
        if (!is_known) {
            const float filler = jobs.id(slot) == -1 ? 0 : NOT_A_NUMBER;
            total = {filler, filler, filler, filler};
        } else if (product.bias) {
            UNROLL for (int e = 0; e < 4; e++) total[e] += place + e < product.n ? bias.number(place + e) : 0;
        }
        UNROLL for (int e = 0; e < 4; e++)
            if (place + e < product.n) out.set(place + e, total[e]);
    }
}

template <class X, class Weight, class Jobs, int BAND, int TILES, int THREADS>
__global__ void __launch_bounds__(THREADS, 1) gemv(Dense<X> x, Weight weight, Product product, Jobs jobs) {
    stream<PlainSums<X, Weight, BAND, TILES>, BAND, TILES>(x, weight, product, jobs);
}

template <class X, class Weight, class Jobs, int BAND, int TILES, int THREADS>
__global__ void __launch_bounds__(THREADS, 1) tensor_gemv(Dense<X> x, Weight weight, Product product, Jobs jobs) {
    stream<TensorSums<X, Weight, BAND, TILES>, BAND, TILES>(x, weight, product, jobs);
}
