"""The MXFP4 expert layer for Hopper, with both projections in one launch. It has three paths.

GATHERED is persistent and warp-specialised. The weights are wgmma's register operand and the tokens its N
side, so a tile is only as tall as its expert needs. Blocks take tiles from one queue, all of gate_up's and
then all of down's. A tile of down waits for its own tokens' activations and no others, while its weights are
already on their way.

DENSE is for many tokens. It first copies their rows into order by expert, so that tiles need only bulk loads.

FEW is for a handful. Each block owns the same columns of every expert, so nothing is grouped or combined. Its
blocks wait for one another, so its launch is cooperative: two calls must not each hold a part of the SMs.
"""

import struct

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from harness.cuda import CudaKernel

Tiling = tuple[int, int, int]
"""Most (token, slot) pairs in a tile, warpgroups that multiply, and steps of 64 columns in a stage."""

DENSE_TILING, DENSE_TOKENS, DENSE_EXPERTS = (160, 2, 1), 2048, 1024
"""The tiling that selects DENSE, the fewest tokens that get it by default, and the most experts it holds."""
KNOBS = {"tiling": [(16, 4, 3), (64, 4, 3), (96, 4, 3), (128, 4, 1), (160, 3, 1), (192, 3, 1), DENSE_TILING]}
TUNED: dict[int, Tiling] = {256: (64, 4, 3), 1024: (96, 4, 3), 4096: (160, 3, 1)}
"""GATHERED's fastest tiling on an H100 at each count of tokens. Other counts take the nearest, by ratio."""

FEW_TOKENS, FEW_WIDTH, FEW_COLUMNS = 4, 2880, 24
"""The most tokens that get FEW by default, its largest H or I, and the columns that each block owns."""

Weights = tuple[tuple[Tensor, ...], ...]
"""gate_up and down, each from `_repack`."""

SHARED_BYTES, BLOCK_BYTES = 227 * 1024, 64 * 34

PRIMITIVES = r"""
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
__device__ u32 rotate(u32 word, int right) { return __funnelshift_r(word, word, right); }
__device__ u32 address(const void* shared) { return __cvta_generic_to_shared(shared); }

// Tells the compiler that a whole warp has this value, so that it may go in a uniform register.
__device__ int uniform(int value) { return __shfl_sync(~0u, value, 0); }

struct Barrier {
    u64 state;

    __device__ void init(int arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(address(this)), "r"(arrivals) : "memory");
    }
    __device__ void arrive() {
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(address(this)) : "memory");
    }
    __device__ void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                     :: "r"(address(this)), "r"(bytes) : "memory");
    }
    __device__ void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(address(this)) : "memory");
    }
    __device__ void wait(u32 parity) {
        asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
                     "@!done bra again; }" :: "r"(address(this)), "r"(parity) : "memory");
    }
};

// A place in a ring of buffers, and the parity of the lap.
template <int SIZE> struct Cursor {
    u32 at = 0, lap = 0;

    __device__ void advance() {
        if (++at == SIZE) at = 0, lap ^= 1;
    }
};

__device__ u64 cache_policy(bool read_once) {
    u64 policy;
    if (read_once) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
}

// Behind this test, unlike one of the lane's number, the compiler issues a bulk copy with no loop around it.
__device__ bool elected() {
    u32 chosen;
    asm volatile("{ .reg .pred one; elect.sync _|one, 0xFFFFFFFF; selp.b32 %0, 1, 0, one; }" : "=r"(chosen));
    return chosen;
}

__device__ void copy_bulk(void* to, const void* from, u32 bytes, Barrier& landed, u64 policy) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4;"
                 :: "r"(address(to)), "l"(from), "r"(bytes), "r"(address(&landed)), "l"(policy) : "memory");
}

__device__ void prefetch_bulk(const void* from, u32 bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(from), "r"(bytes));
}

// The address is formed here, or the compiler would keep 64 bits of it for each `index` of a loop.
__device__ void copy_or_zero(u32 to, const uint4* from, u32 index, bool live) {
    asm volatile("{ .reg .b64 at; mad.wide.u32 at, %2, 16, %1;"
                 "cp.async.cg.shared.global [%0], [at], 16, %3; }"
                 :: "r"(to), "l"(from), "r"(index), "r"(live ? 16 : 0));
}

__device__ int load_acquiring(const int* counter) {
    int value;
    asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
    return value;
}

__device__ void signal_progress(int* counter) {
    asm volatile("red.release.gpu.add.s32 [%0], 1;" :: "l"(counter) : "memory");
}

__device__ float sigmoid(float x) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * -1.44269504f));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x + 1));
    return x;
}

__device__ u32 to_bfloat16_pair(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

__device__ float low_half(u32 pair) { return __uint_as_float(pair << 16); }
__device__ float high_half(u32 pair) { return __uint_as_float(pair & 0xFFFF0000); }

// The descriptor of tokens in shared memory, less their address.
constexpr u64 SWIZZLED_ROWS = 0x4000004000010000;

// Adds 64 x 16 weights in registers, times 16 x N tokens in shared memory, to a thread's N / 2 sums.
template <int N> __device__ void wgmma(float* sums, const u32* weights, u64 tokens);
"""

WEIGHTS = r"""
// A slab is 64 weight rows, and a step 64 columns. In a block of one by the other, each thread's codes are
// its own wgmma fragments: see `_repack`.
struct Block {
    uint4 codes[128];
    u32 scales[32];
};

// A word holds a thread's eight codes of one row and one scale. They go to every other register.
__device__ void decode(u32* weights, u32 word, u16 scale) {
    // A code with its sign at bit 15 and the rest at bits 8 to 6 is a bfloat16 of its value times 2^-126.
    constexpr u32 CODE = 0x81C081C0, MANTISSA = 0x00400040;
    const u32 last = rotate(word, 2) & (CODE ^ MANTISSA) | word << 6 & MANTISSA;
    const u32 codes[] = {word & CODE, word << 4 & CODE, rotate(word, 6) & CODE, last};
    for (int i = 0; i < 4; ++i)
        asm volatile("{ .reg .b32 both; mov.b32 both, {%2, %2}; mul.bf16x2 %0, %1, both; }"
                     : "=r"(weights[2 * i]) : "r"(codes[i]), "h"(scale));
}

// Starts the product of 32 columns, from a word and a scale for each of a thread's two rows.
template <int N> __device__ __forceinline__
void multiply_group(float* sums, u32 even, u32 odd, u32 exponents, u64 tokens) {
    u32 weights[8];
    const u32 scales = exponents & 0x7F807F80;
    decode(weights, even, scales), decode(weights + 1, odd, scales >> 16);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    wgmma<N>(sums, weights, tokens), wgmma<N>(sums, weights + 4, tokens + 2);
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
}
"""

BATCHES = r"""
// An expert's batches are equally tall, so that none is left with a handful of pairs.
__device__ int batch_height(int count) { return ceil_div(count, 8 * ceil_div(count, HEIGHT)) * 8; }

// The sum over this lane and those before it.
__device__ __forceinline__ int running_total(int value, int lane) {
    for (int by = 1; by < 32; by *= 2) value += __shfl_up_sync(~0u, value, by) * (lane >= by);
    return value;
}

// The expert that a batch or a row belongs to, or EXPERTS past the end.
__device__ __forceinline__ int owner(const int* ends, int index, int lane) {
    int expert = 0;
    for (int each = lane; each < EXPERTS; each += 32) expert += ends[each] <= index;
    return __reduce_add_sync(~0u, expert);
}
"""

GATHERED = r"""
// Packed by `_projection`. `chunks` of 16 bytes make a row of the input, and `span` slabs make a tile.
struct Projection {
    const Block* blocks;
    const float* factors;
    const u32* bias;
    const uint4* in;
    char* out;
    u32 chunks, steps, slabs, span, tiles, half_rows;
};

struct Layer {
    Projection projections[2];
};

// A batch is up to HEIGHT of one expert's pairs. A tile is a batch times some slabs, one to a warpgroup.
struct Tile {
    int down, expert, batch, slab, slabs, first, count;
    alignas(8) int pairs[HEIGHT];
};

struct Shared {
    uint4 tokens[STAGES][DEPTH][HEIGHT][8];
    Block weights[STAGES][DEPTH][WARPGROUPS];
    Barrier full[STAGES], empty[STAGES];
    Tile tiles[2];
    Barrier announced[2], listed[2], finished[2], vacant[2];
    int counts[EXPERTS], batch_ends[EXPERTS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && HEIGHT % 8 == 0 && (DEPTH == 1 || DEPTH == 3));
extern __shared__ __align__(1024) Shared shared[];

constexpr int GATHERERS = 64, CONSUMER_WARPS = 4 * WARPGROUPS;

// One warp counts the batches up to the end of each expert's.
__device__ int count_batches(const int* counts, int lane) {
    int total = 0;
    for (int expert = lane; expert - lane < EXPERTS; expert += 32) {
        const int count = expert < EXPERTS ? counts[expert] : 0;
        const int end = running_total(ceil_div(count, HEIGHT), lane);
        if (expert < EXPERTS) shared->counts[expert] = count, shared->batch_ends[expert] = total + end;
        total += __shfl_sync(~0u, end, 31);
    }
    __syncwarp();
    return total;
}

__device__ void describe(Tile& tile, int expert, int batch) {
    const int count = shared->counts[expert], parts = ceil_div(count, HEIGHT), height = batch_height(count);
    tile.expert = expert, tile.batch = batch;
    tile.first = (batch + parts - shared->batch_ends[expert]) * height;
    tile.count = min(height, count - tile.first);
}

__device__ void stream_weights(
    const Projection& projection, int expert, int slab, u32 bytes, Cursor<STAGES>& stage
) {
    const u32 steps = projection.steps, slabs = projection.slabs;
    const Block* from = projection.blocks + (expert * steps * slabs + slab);
    const u64 policy = cache_policy(uniform(shared->counts[expert]) <= HEIGHT);
#pragma unroll 1
    for (u32 step = 0; step < steps; step += DEPTH, from += DEPTH * slabs, stage.advance()) {
        shared->empty[stage.at].wait(stage.lap ^ 1);
        if (elected()) {
            Barrier& full = shared->full[stage.at];
            full.arrive_expecting(DEPTH * bytes);
            for (int i = 0; i < DEPTH; ++i)
                copy_bulk(shared->weights[stage.at][i], from + i * slabs, bytes, full, policy);
        }
    }
}

// While the tokens are being grouped, memory is idle. The first token's experts are sure to be needed.
__device__ void prefetch_weights(const Projection& projection, const int* ids) {
    constexpr u32 BLOCKS = 36;
    const u32 size = projection.steps * projection.slabs, first = blockIdx.x / TOP_K * BLOCKS;
    if (first + BLOCKS <= size)
        prefetch_bulk(projection.blocks + (ids[blockIdx.x % TOP_K] * size + first), BLOCKS * sizeof(Block));
}

// One warp takes tiles from the queue, and streams their weights. A tile with no pairs ends the block.
__device__ void schedule(const Layer& layer, const int* counts, int* queue, int lane) {
    int taken = lane ? 0 : atomicAdd(queue, 1);
    const int batches = uniform(count_batches(counts, lane));
    const int first_down = batches * layer.projections[0].tiles;
    Cursor<STAGES> stage;
    for (Cursor<2> slot;; slot.advance()) {
        const int down = uniform(taken) >= first_down, ticket = uniform(taken) - down * first_down;
        const Projection& projection = layer.projections[down];
        const int batch = ticket / projection.tiles, slab = ticket % projection.tiles * projection.span;
        const int slabs = min(projection.span, projection.slabs - slab);
        const int expert = owner(shared->batch_ends, batch, lane);

        if (lane == 0) {
            Tile& tile = shared->tiles[slot.at];
            shared->vacant[slot.at].wait(slot.lap ^ 1);
            tile.down = down, tile.slab = slab, tile.slabs = slabs, tile.count = 0;
            if (batch < batches) describe(tile, expert, batch);
            shared->announced[slot.at].arrive();
        }
        if (batch >= batches) return;
        stream_weights(projection, expert, uniform(slab), uniform(slabs) * sizeof(Block), stage);
        if (lane == 0) taken = atomicAdd(queue, 1);
    }
}

// Eight threads copy a row's 128 bytes, in wgmma's swizzle. Rows past the count only feed unused sums.
__device__ void stream_tokens(
    const Projection& projection, const Tile& tile, Cursor<STAGES>& stage, int thread
) {
    u32 starts[HEIGHT / 8];
#pragma unroll
    for (int i = 0; i < HEIGHT / 8; ++i) {
        const u32 pair = max(0, tile.pairs[8 * i + thread / 8]);
        starts[i] = (tile.down ? pair : pair / TOP_K) * projection.chunks;
    }
    const int count = uniform(tile.count);
#pragma unroll 1
    for (u32 step = 0; step < projection.steps; step += DEPTH, stage.advance()) {
        const u32 to = address(shared->tokens[stage.at]) + 16 * (thread ^ thread / 8);
        shared->empty[stage.at].wait(stage.lap ^ 1);
#pragma unroll
        for (int ahead = 0; ahead < DEPTH; ++ahead) {
            const u32 chunk = 8 * (step + ahead) + thread % 8, live = chunk < projection.chunks;
            const uint4* from = projection.in + live * chunk;
            // A branch costs as much as a copy, so there is one for every four.
#pragma unroll
            for (int i = 0; i < HEIGHT / 8 && 32 * (i / 4) < count; ++i)
                if (8 * i < count) copy_or_zero(to + 128 * (ahead * HEIGHT + 8 * i), from, starts[i], live);
        }
        shared->full[stage.at].arrive_after_copies();
    }
}

// Two warps list each tile's pairs, and gather their rows.
__device__ void gather(const Layer& layer, const int* lists, int tokens, const int* progress, int thread) {
    Cursor<STAGES> stage;
    for (Cursor<2> slot;; slot.advance()) {
        Tile& tile = shared->tiles[slot.at];
        shared->announced[slot.at].wait(slot.lap);
        for (int row = thread; row < HEIGHT; row += GATHERERS)
            tile.pairs[row] = row < tile.count ? lists[tile.expert * tokens + tile.first + row] : -1;
        shared->listed[slot.at].arrive();
        if (tile.count == 0) break;
        shared->listed[slot.at].wait(slot.lap);
        // The tiles awaited were taken earlier, by blocks that are running, and wait for nothing.
        while (tile.down && load_acquiring(progress + tile.batch) < layer.projections[0].tiles)
            __nanosleep(100);
        stream_tokens(layer.projections[uniform(tile.down)], tile, stage, thread);
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
}

// One thread tells other blocks of finished tiles, so that no consumer has to wait for its stores to land.
__device__ void publish(int* progress) {
    for (Cursor<2> slot;; slot.advance()) {
        const Tile& tile = shared->tiles[slot.at];
        shared->announced[slot.at].wait(slot.lap);
        if (tile.count == 0) return;
        shared->finished[slot.at].wait(slot.lap);
        if (!tile.down) signal_progress(progress + tile.batch);
        shared->vacant[slot.at].arrive();
    }
}

template <int N> __device__ __forceinline__
void multiply(float* sums, int steps, Cursor<STAGES>& stage, int warpgroup) {
    const int thread = threadIdx.x % 128;
#pragma unroll 1
    for (int step = 0; step < steps; step += DEPTH, stage.advance()) {
        shared->full[stage.at].wait(stage.lap);
        const u64 tokens = SWIZZLED_ROWS | address(shared->tokens[stage.at]) >> 4;
        uint4 codes[DEPTH];
        u32 scales[DEPTH];
#pragma unroll
        for (int i = 0; i < DEPTH; ++i) {
            const Block& block = shared->weights[stage.at][i][warpgroup];
            codes[i] = block.codes[thread], scales[i] = block.scales[thread / 4];
        }
#pragma unroll
        for (int i = 0; i < DEPTH; ++i) {
            multiply_group<N>(sums, codes[i].x, codes[i].z, scales[i] << 7, tokens + 8 * HEIGHT * i);
            multiply_group<N>(sums, codes[i].y, codes[i].w, scales[i] >> 1, tokens + 8 * HEIGHT * i + 4);
        }
        // Other warpgroups keep the tensor cores busy meanwhile. With products in flight from one stage to
        // the next, ptxas would give each height's sums registers of their own.
        asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
        if (elected()) shared->empty[stage.at].arrive();
    }
    for (int i = 0; i < N / 2; ++i) asm volatile("" : "+f"(sums[i]));
}

// A thread has two neighbouring weight rows, at two of every eight pairs. `finish` makes one value of both.
template <int N, class Finish> __device__ __forceinline__ void write_tile(
    const Projection& projection, const Tile& tile, u32 column, const float* sums, float factor, u32 bias,
    Finish finish
) {
    using Value = decltype(finish(0, 0));
    const float even = low_half(bias), odd = high_half(bias);
    char* const out = projection.out + column * sizeof(Value);
    const u32 stride = projection.half_rows * sizeof(Value);
#pragma unroll
    for (int row = 0; row < N; row += 8, sums += 4) {
        const int2 pairs = reinterpret_cast<const int2*>(tile.pairs + row)[threadIdx.x % 4];
        for (int i = 0; i < 2; ++i) {
            const int pair = i ? pairs.y : pairs.x;
            const Value value = finish(sums[i] * factor + even, sums[i + 2] * factor + odd);
            if (row + 8 < N || pair >= 0)
                __stcg(reinterpret_cast<Value*>(out + u64(u32(pair)) * stride), value);
        }
    }
}

// A warpgroup's slab of a tile, at the least height that holds its pairs.
template <int N = 8> __device__ __forceinline__ void run_slab(
    const Projection& projection, const Tile& tile, int count, Cursor<STAGES>& stage, int warpgroup
) {
    if constexpr (N < HEIGHT)
        if (count > N) return run_slab<N + 8>(projection, tile, count, stage, warpgroup);
    const u32 column = (tile.slab + warpgroup) * 32 + threadIdx.x % 128 / 4, columns = projection.half_rows;
    const float factor = projection.factors[tile.expert];
    const u32 bias = projection.bias[tile.expert * columns + min(column, columns - 1)];
    float sums[N / 2] = {};
    multiply<N>(sums, projection.steps, stage, warpgroup);
    if (!tile.down) {
        write_tile<N>(projection, tile, column, sums, factor, bias, [](float gate, float up) -> u16 {
            gate = fminf(gate, 7), up = fminf(fmaxf(up, -7), 7);
            return to_bfloat16_pair((gate * up + gate) * sigmoid(1.702f * gate), 0);
        });
    } else if (column < columns) {
        write_tile<N>(projection, tile, column, sums, factor, bias, to_bfloat16_pair);
    }
}

__device__ __forceinline__ void consume(const Layer& layer) {
    const int warpgroup = uniform(threadIdx.x / 128);
    Cursor<STAGES> stage;
    for (Cursor<2> slot;; slot.advance()) {
        const Tile& tile = shared->tiles[slot.at];
        shared->listed[slot.at].wait(slot.lap);
        const int count = uniform(tile.count);
        if (count == 0) return;
        const Projection& projection = layer.projections[uniform(tile.down)];
        if (warpgroup < uniform(tile.slabs)) {
            run_slab(projection, tile, count, stage, warpgroup);
        } else {
            for (int step = 0; step < projection.steps; step += DEPTH, stage.advance()) {
                shared->full[stage.at].wait(stage.lap);
                __syncwarp();
                if (threadIdx.x % 32 == 0) shared->empty[stage.at].arrive();
            }
        }
        __syncwarp();
        if (threadIdx.x % 32 == 0) shared->finished[slot.at].arrive();
    }
}

// `counters` has the queue's next ticket and, a cache line later, each batch's finished gate_up tiles.
extern "C" __global__ __launch_bounds__(128 * (WARPGROUPS + 1), 1) void experts(
    const __grid_constant__ Layer layer, const int* ids, const int* lists, const int* counts, int* counters,
    int tokens
) {
    // The grouping launch, which is all that may still be running, does not write the ids.
    if (tokens && threadIdx.x == 32) prefetch_weights(layer.projections[0], ids);
    if (const int i = threadIdx.x; i < STAGES) {
        shared->full[i].init(GATHERERS + 1), shared->empty[i].init(CONSUMER_WARPS);
        if (i < 2) {
            shared->announced[i].init(1), shared->listed[i].init(GATHERERS);
            shared->finished[i].init(CONSUMER_WARPS), shared->vacant[i].init(1);
        }
        asm volatile("fence.proxy.async;" ::: "memory");
    }
    __syncthreads();
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");

    // The tallest tiles need more than an even share of the registers.
    static_assert(WARPGROUPS == 3 || WARPGROUPS == 4);
    constexpr int MANY = WARPGROUPS == 4 ? 112 : 152, FEW = WARPGROUPS == 4 ? 32 : 56;
    if (const int warp = uniform(threadIdx.x / 32) - CONSUMER_WARPS; warp < 0) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(MANY));
        consume(layer);
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(FEW));
        if (warp == 0) schedule(layer, counts, counters, threadIdx.x % 32);
        else if (warp >= 2) gather(layer, lists, tokens, counters + 32, threadIdx.x % 64);
        else if (threadIdx.x % 32 == 0) publish(counters + 32);
    }
}
"""

DENSE = r"""
// Packed by `_dense_projection`. The input is [step][row][64 columns], in wgmma's swizzle. Its `rows` are
// sorted by expert, and each expert's begin at a multiple of 8. Padding rows only feed unused sums.
struct Projection {
    const Block* blocks;
    const float* factors;
    const u32* bias;
    uint4* in;
    char* out;
    u32 chunks, steps, slabs, tiles, half_rows, rows;
};

struct Layer {
    Projection projections[2];
};

// A batch is up to HEIGHT of one expert's rows. A tile is a batch times SPAN slabs, two to a warpgroup.
struct Tile {
    int down, expert, batch, slab, slabs, first, count;
};

// A stage is one step. Steps come in threes, so a cursor only has to name a half of the ring.
constexpr int SPAN = 4, ROUND = 3, STAGES = 2 * ROUND, CONSUMER_WARPS = 8, COPIER_WARPS = 2;

// Places in `counters`. A batch's progress counts its copied rows, and then its finished gate_up tiles.
constexpr int TILE_QUEUE = 0, ROW_QUEUE = 32, PROGRESS = 64;

struct Shared {
    uint4 tokens[STAGES][HEIGHT][8];
    uint4 activated[2][HEIGHT][8];
    Block weights[STAGES][SPAN];
    Barrier full[STAGES], empty[STAGES];
    Barrier announced[2], finished[2], vacant[2];
    Tile tiles[2];
    int first_row, counts[EXPERTS], batch_ends[EXPERTS], row_ends[EXPERTS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && HEIGHT % 8 == 0);
extern __shared__ __align__(1024) Shared shared[];

__device__ int padded(int count) { return (count + 7) & ~7; }

// One arrival for a whole warp, with no branch.
__device__ void arrive_once(Barrier& barrier) {
    asm volatile("{ .reg .pred one; elect.sync _|one, 0xFFFFFFFF; @one mbarrier.arrive.shared.b64 _, [%0]; }"
                 :: "r"(address(&barrier)) : "memory");
}

// One warp counts the batches and the padded rows up to the end of each expert's.
__device__ __forceinline__ void count_rows(const int* counts, int lane) {
    int batches = 0, rows = 0;
    for (int expert = lane; expert - lane < EXPERTS; expert += 32) {
        const int count = expert < EXPERTS ? counts[expert] : 0;
        const int batch_end = running_total(ceil_div(count, HEIGHT), lane);
        const int row_end = running_total(padded(count), lane);
        if (expert < EXPERTS) {
            shared->counts[expert] = count;
            shared->batch_ends[expert] = batches + batch_end, shared->row_ends[expert] = rows + row_end;
        }
        batches += __shfl_sync(~0u, batch_end, 31), rows += __shfl_sync(~0u, row_end, 31);
    }
}

// One warp fills a sorted row from x, with AHEAD loads in flight. Returns false past the last row.
template <int AHEAD> __device__ __forceinline__ bool copy_row(
    const Projection& projection, const uint4* x, const int* lists, int* positions, int* counters, int tokens,
    int row, int lane
) {
    const int expert = owner(shared->row_ends, row, lane);
    if (expert >= EXPERTS) return false;
    const int count = uniform(shared->counts[expert]);
    const int index = row + padded(count) - uniform(shared->row_ends[expert]);
    if (index >= count) return true;
    const u32 pair = lists[expert * tokens + index];
    const int batch = shared->batch_ends[expert] - ceil_div(count, HEIGHT) + index / batch_height(count);
    if (lane == 0) positions[pair] = row;

    const u32 chunks = projection.chunks, end = (chunks + 7) & ~7u;
    const uint4* from = x + (pair / TOP_K * chunks + lane);
    u32 to = (lane / 8 * projection.rows + row) * 8 + ((lane ^ row) & 7);
#pragma unroll 1
    for (u32 chunk = lane; chunk - lane < end; chunk += 32 * AHEAD, from += 32 * AHEAD) {
        uint4 values[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            values[i] = make_uint4(0, 0, 0, 0);
            if (chunk + 32 * i < chunks) values[i] = __ldcg(from + 32 * i);
        }
#pragma unroll
        for (int i = 0; i < AHEAD; ++i, to += 32 * projection.rows)
            if (chunk + 32 * i < end) __stcg(projection.in + to, values[i]);
    }
    __syncwarp();
    if (lane == 0) signal_progress(counters + PROGRESS + batch);
    return true;
}

// One warp takes tiles from the queue, and streams both operands. A tile with no rows ends the block.
__device__ __forceinline__ void produce(const Layer& layer, int* counters, int lane) {
    int taken = lane ? 0 : atomicAdd(counters + TILE_QUEUE, 1);
    const int batches = uniform(shared->batch_ends[EXPERTS - 1]), gate_up_tiles = layer.projections[0].tiles;
    const int first_down = batches * gate_up_tiles;
    Cursor<STAGES> stage;
    for (Cursor<2> slot;; slot.advance()) {
        const int drawn = uniform(taken), down = drawn >= first_down, ticket = drawn - down * first_down;
        const Projection& projection = layer.projections[down];
        const int batch = ticket / projection.tiles, slab = ticket % projection.tiles * SPAN;
        const int slabs = min(SPAN, int(projection.slabs) - slab);
        const int expert = owner(shared->batch_ends, batch, lane);
        int total = 0, first = 0, count = 0;
        if (batch < batches) {
            total = shared->counts[expert];
            const int height = batch_height(total);
            const int offset = (batch + ceil_div(total, HEIGHT) - shared->batch_ends[expert]) * height;
            first = shared->row_ends[expert] - padded(total) + offset, count = min(height, total - offset);
        }
        if (lane == 0) {
            Tile& tile = shared->tiles[slot.at];
            shared->vacant[slot.at].wait(slot.lap ^ 1);
            tile.down = down, tile.expert = expert, tile.batch = batch, tile.slab = slab, tile.slabs = slabs;
            tile.first = first, tile.count = count;
            shared->announced[slot.at].arrive();
        }
        if (batch >= batches) return;

        // Copiers wait for nothing, and the tiles awaited were taken earlier, by blocks that are running.
        while (load_acquiring(counters + PROGRESS + batch) < count + down * gate_up_tiles) __nanosleep(200);
        asm volatile("fence.proxy.async.global;" ::: "memory");
        __syncwarp();

        const u32 steps = projection.steps, last = (projection.chunks - 1) / 8;
        const u32 weight_bytes = uniform(slabs) * sizeof(Block), token_bytes = uniform(padded(count)) * 128;
        const Block* weights = projection.blocks + u32(uniform(expert * steps * projection.slabs + slab));
        const u32 row = uniform(first);
        const u64 weight_policy = cache_policy(uniform(total) <= HEIGHT), token_policy = cache_policy(false);
#pragma unroll 1
        for (u32 step = 0; step < steps; ++step, weights += projection.slabs, stage.advance()) {
            if (step + 2 == steps && lane == 0) taken = atomicAdd(counters + TILE_QUEUE, 1);
            // Steps past the input have zero weights, so any finite rows will do for them.
            const uint4* rows = projection.in + (min(step, last) * projection.rows + row) * 8;
            shared->empty[stage.at].wait(stage.lap ^ 1);
            if (elected()) {
                Barrier& full = shared->full[stage.at];
                full.arrive_expecting(weight_bytes + token_bytes);
                copy_bulk(shared->weights[stage.at], weights, weight_bytes, full, weight_policy);
                copy_bulk(shared->tokens[stage.at], rows, token_bytes, full, token_policy);
            }
        }
    }
}

// One thread stores the staged activations, and tells other blocks once they have landed.
__device__ __forceinline__ void publish(const Projection& projection, int* counters) {
    for (Cursor<2> slot;; slot.advance()) {
        const Tile& tile = shared->tiles[slot.at];
        shared->announced[slot.at].wait(slot.lap);
        if (tile.count == 0) return;
        shared->finished[slot.at].wait(slot.lap);
        if (!tile.down) {
#pragma unroll 1
            for (int i = 0; 2 * i < tile.slabs; ++i) {
                char* to = projection.out + u64((tile.slab / 2 + i) * projection.rows + tile.first) * 128;
                asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
                             :: "l"(to), "r"(address(shared->activated[i])), "r"(padded(tile.count) * 128)
                             : "memory");
            }
            asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
            asm volatile("fence.proxy.async.global;" ::: "memory");
            signal_progress(counters + PROGRESS + tile.batch);
        }
        shared->vacant[slot.at].arrive();
    }
}

// A thread's share of one step of two slabs.
struct Codes {
    uint4 words[2];
    u32 scales[2];
};

__device__ __forceinline__ Codes load_codes(u32 stage, u32 lap, int warpgroup) {
    shared->full[stage].wait(lap);
    const int thread = threadIdx.x % 128;
    Codes codes;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        const Block& block = shared->weights[stage][2 * warpgroup + i];
        codes.words[i] = block.codes[thread], codes.scales[i] = block.scales[thread / 4];
    }
    return codes;
}

// Starts both slabs' products of 32 columns. On return, all those of earlier calls are complete.
template <int N, int GROUP> __device__ __forceinline__
void multiply_both(float* first, float* second, const Codes& codes, u64 tokens) {
    u32 even[2], odd[2], exponents[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        even[i] = GROUP ? codes.words[i].y : codes.words[i].x;
        odd[i] = GROUP ? codes.words[i].w : codes.words[i].z;
        exponents[i] = GROUP ? codes.scales[i] >> 1 : codes.scales[i] << 7;
    }
    if constexpr (N > 144) {
        // The tallest tiles have registers for only half as many fragments.
        multiply_group<N>(first, even[0], odd[0], exponents[0], tokens);
        multiply_group<N>(second, even[1], odd[1], exponents[1], tokens);
    } else {
        u32 weights[2][8];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const u32 scales = exponents[i] & 0x7F807F80;
            decode(weights[i], even[i], scales), decode(weights[i] + 1, odd[i], scales >> 16);
        }
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        wgmma<N>(first, weights[0], tokens), wgmma<N>(second, weights[1], tokens);
        wgmma<N>(first, weights[0] + 4, tokens + 2), wgmma<N>(second, weights[1] + 4, tokens + 2);
        asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
    }
}

template <int N> __device__ __forceinline__
void multiply(float* first, float* second, int steps, Cursor<2>& ring, int warpgroup) {
    Codes codes = load_codes(ROUND * ring.at, ring.lap, warpgroup);
#pragma unroll 1
    for (int step = 0; step < steps; step += ROUND, ring.advance()) {
        const u32 base = ROUND * ring.at;
        const u64 tokens = SWIZZLED_ROWS | address(shared->tokens[base]) >> 4;
        // The last step has no successor. It looks at its own stage again, which it still holds.
        const bool more = step + ROUND < steps;
        const u32 after = more ? ROUND - base : base + ROUND - 1;
        const u32 after_lap = more ? ring.lap ^ ring.at : ring.lap;
#pragma unroll
        for (int i = 0; i < ROUND; ++i) {
            multiply_both<N, 0>(first, second, codes, tokens + 8 * HEIGHT * i);
            if (i > 0) arrive_once(shared->empty[base + i - 1]);
            const bool inside = i + 1 < ROUND;
            const Codes next =
                load_codes(inside ? base + i + 1 : after, inside ? ring.lap : after_lap, warpgroup);
            multiply_both<N, 1>(first, second, codes, tokens + 8 * HEIGHT * i + 4);
            codes = next;
        }
        // With products in flight around the loop, ptxas would give each height's sums their own registers.
        asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
        arrive_once(shared->empty[base + ROUND - 1]);
    }
#pragma unroll
    for (int i = 0; i < N / 2; ++i) asm volatile("" : "+f"(first[i]), "+f"(second[i]));
}

// Activates two neighbouring rows. With h = gate / 2, gate * sigmoid(a * gate) = h + h * tanh(a * h).
__device__ __forceinline__ u32 activate(const float* sums, float factor, u32 bias) {
    float values[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        const float h = fminf(fmaf(sums[i], 0.5f * factor, 0.5f * low_half(bias)), 3.5f);
        const float up = fminf(fmaxf(fmaf(sums[i + 2], factor, high_half(bias)), -7.0f), 7.0f);
        float slope;
        asm("tanh.approx.f32 %0, %1;" : "=f"(slope) : "f"(1.702f * h));
        const float gated = fmaf(h, slope, h);
        values[i] = fmaf(gated, up, gated);
    }
    return to_bfloat16_pair(values[0], values[1]);
}

// The two neighbouring outputs of one row.
__device__ __forceinline__ u32 add_bias(const float* sums, float factor, u32 bias) {
    return to_bfloat16_pair(fmaf(sums[0], factor, low_half(bias)), fmaf(sums[2], factor, high_half(bias)));
}

// A warpgroup's two slabs of a tile, at the least height that holds its rows. The second may not exist:
// its sums are then of stale weights, and are not used.
template <int N = 8> __device__ __forceinline__ void run_slabs(
    const Projection& projection, const Tile& tile, int count, Cursor<2>& ring, Cursor<2> slot, int warpgroup
) {
    if constexpr (N < HEIGHT)
        if (count > N) return run_slabs<N + 8>(projection, tile, count, ring, slot, warpgroup);
    const u32 thread = threadIdx.x % 128, columns = projection.half_rows;
    const u32 column = (tile.slab + 2 * warpgroup) * 32 + thread / 4;
    const float factor = projection.factors[tile.expert];
    const u32 first_bias = projection.bias[tile.expert * columns + min(column, columns - 1)];
    const u32 second_bias = projection.bias[tile.expert * columns + min(column + 32, columns - 1)];
    float first[N / 2] = {}, second[N / 2] = {};
    multiply<N>(first, second, projection.steps, ring, warpgroup);

    if (!uniform(tile.down)) {
        // Two slabs make one step of down's input. The previous tile's must have left the buffer.
        shared->vacant[slot.at ^ 1].wait(slot.lap ^ slot.at ^ 1);
        __syncwarp();
        const u32 kept = 2 * warpgroup + 1 < tile.slabs ? ~0u : 0u;
        const u32 chunk = thread / 8 % 2 * 4 + thread / 32;
        const u32 to = address(shared->activated[warpgroup][thread % 8]) + 16 * (chunk ^ (thread % 8));
#pragma unroll
        for (int i = 0; i < N / 8; ++i) {
            const u32 left = activate(first + 4 * i, factor, first_bias);
            const u32 right = activate(second + 4 * i, factor, second_bias) & kept;
            asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
                         :: "r"(to + 1024 * i), "r"(left), "r"(right) : "memory");
        }
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    } else {
        // Each 128 columns of y are ordered (quad, slab, parity), which `_combine_sorted` undoes.
        const u32 stride = (projection.slabs + 1) / 2 * 256;
        char* to = projection.out + u64(tile.first + thread % 4 * 2) * stride
                 + ((tile.slab / 2 + warpgroup) * 256 + thread / 4 * 8);
#pragma unroll
        for (int i = 0; i < N / 8; ++i, to += 8 * stride) {
#pragma unroll
            for (int j = 0; j < 2; ++j) {
                const u32 left = add_bias(first + 4 * i + j, factor, first_bias);
                const u32 right = add_bias(second + 4 * i + j, factor, second_bias);
                __stcg(reinterpret_cast<uint2*>(to + j * stride), make_uint2(left, right));
            }
        }
    }
}

__device__ __forceinline__ void consume(const Layer& layer) {
    const int warpgroup = uniform(threadIdx.x / 128);
    Cursor<2> ring;
    for (Cursor<2> slot;; slot.advance()) {
        const Tile& tile = shared->tiles[slot.at];
        shared->announced[slot.at].wait(slot.lap);
        const int count = uniform(tile.count);
        if (count == 0) return;
        const Projection& projection = layer.projections[uniform(tile.down)];
        if (2 * warpgroup < uniform(tile.slabs)) {
            run_slabs(projection, tile, count, ring, slot, warpgroup);
        } else {
#pragma unroll 1
            for (u32 step = 0; step < projection.steps; step += ROUND, ring.advance()) {
#pragma unroll
                for (int i = 0; i < ROUND; ++i) {
                    shared->full[ROUND * ring.at + i].wait(ring.lap);
                    __syncwarp();
                    arrive_once(shared->empty[ROUND * ring.at + i]);
                }
            }
        }
        __syncwarp();
        if (threadIdx.x % 32 == 0) shared->finished[slot.at].arrive();
    }
}

extern "C" __global__ __launch_bounds__(384, 1) void dense_experts(
    const __grid_constant__ Layer layer, const uint4* x, const int* lists, const int* counts, int* counters,
    int* positions, int tokens
) {
    if (const int i = threadIdx.x; i < STAGES) {
        shared->full[i].init(1), shared->empty[i].init(CONSUMER_WARPS);
        if (i < 2) {
            shared->announced[i].init(1);
            shared->finished[i].init(CONSUMER_WARPS), shared->vacant[i].init(1);
        }
        asm volatile("fence.proxy.async;" ::: "memory");
    }
    __syncwarp();
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
    const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
    if (warp == 0) count_rows(counts, lane);
    if (threadIdx.x == 32) shared->first_row = atomicAdd(counters + ROW_QUEUE, CONSUMER_WARPS + COPIER_WARPS);
    __syncthreads();

    // The consumers copy the rows that the first tiles need. The copiers then keep ahead of the products.
    const Projection& gate_up = layer.projections[0];
    if (warp < CONSUMER_WARPS) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        copy_row<12>(gate_up, x, lists, positions, counters, tokens, uniform(shared->first_row) + warp, lane);
        __syncwarp();
        consume(layer);
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (warp < CONSUMER_WARPS + COPIER_WARPS) {
            int row = uniform(shared->first_row) + warp;
            while (true) {
                const int next = lane ? 0 : atomicAdd(counters + ROW_QUEUE, 1);
                if (!copy_row<4>(gate_up, x, lists, positions, counters, tokens, row, lane)) break;
                row = uniform(next);
            }
        } else if (warp == CONSUMER_WARPS + COPIER_WARPS) {
            produce(layer, counters, lane);
        } else if (lane == 0) {
            publish(gate_up, counters);
        }
    }
}
"""

MARK = r"""
// An ordinary launch, so all earlier work is over when it lets the layer start. It marks the activations as
// pending, and asks for the first weights. An expert has `size` blocks of them.
extern "C" __global__ void mark_pending(
    uint4* activated, const int* ids, const Block* blocks, int chunks, int size
) {
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
    constexpr int BLOCKS = 8;
    const int thread = blockIdx.x * blockDim.x + threadIdx.x, expert = ids[0];
#pragma unroll 1
    for (int i = thread; i < chunks; i += gridDim.x * blockDim.x)
        activated[i] = make_uint4(~0u, ~0u, ~0u, ~0u);
    const int first = thread / 32 * BLOCKS;
    if (thread % 32 == 0 && first + BLOCKS <= size)
        prefetch_bulk(blocks + (u64(expert) * size + first), BLOCKS * sizeof(Block));
}
"""

FEW = r"""
// A block owns COLUMNS activations and COLUMNS outputs, of every expert. Each of WARPS warps multiplies ROUND
// steps of K, which are CHUNKS times 16 bytes of a row, and one more warp activates. Token t is column t of
// every product. A quad is two neighbouring weight rows.
constexpr int PAIRS = TOKENS * TOP_K, WARPS = 15, ROUND = 3, CHUNKS = 8 * ROUND, BUFFERS = 2;
constexpr int UP_WARPS = (HIDDEN + 191) / 192, DOWN_WARPS = (INTER + 191) / 192;
constexpr u32 BLOCK_BYTES = sizeof(Block);
constexpr u32 UP_STEP = INTER / 32 * BLOCK_BYTES, DOWN_STEP = (HIDDEN + 63) / 64 * BLOCK_BYTES;
constexpr u32 UP_BYTES = ROUND * UP_WARPS * UP_STEP, DOWN_BYTES = ROUND * DOWN_WARPS * DOWN_STEP;
static_assert(COLUMNS == 24 && TOKENS <= 8 && PAIRS <= 32 && UP_WARPS <= WARPS && DOWN_WARPS <= WARPS);

struct Shared {
    uint4 rows[2][WARPS][TOKENS][CHUNKS + 4];
    uint4 up_bias[32][COLUMNS / 4], down_bias[32][COLUMNS / 8];
    float2 both[BUFFERS][WARPS][TOKENS][COLUMNS];
    float outputs[WARPS + 1][TOKENS][COLUMNS];
    Barrier full[BUFFERS], empty[BUFFERS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
extern __shared__ __align__(1024) Shared shared[];

// An expert, and a bit for each pair that chose it. There are no bits past the last expert.
struct Job {
    u32 expert, hits;
};

// Lane p holds pair p's expert. Every warp meets the experts in the same order.
struct Walk {
    int id;
    u32 left;

    __device__ __forceinline__ Job next() {
        const int expert = __shfl_sync(~0u, id, (__ffs(left) - 1) & 31);
        Job job;
        job.expert = expert, job.hits = __ballot_sync(~0u, id == expert) & left;
        left ^= job.hits;
        return job;
    }
};

__device__ __forceinline__ u32 codes_at(u32 quad, u32 lane) {
    return quad / 32 * BLOCK_BYTES + quad % 32 * 64 + lane % 4 * 16;
}
__device__ __forceinline__ u32 scales_at(u32 quad) { return quad / 32 * BLOCK_BYTES + 2048 + quad % 32 * 4; }

__device__ __forceinline__ void load_quad(u32* words, const char* from, u32 live, u64 policy) {
    asm volatile("{ .reg .pred on; setp.ne.u32 on, %6, 0;"
                 "@on ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5; }"
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                 : "l"(from), "l"(policy), "r"(live));
}

__device__ __forceinline__ void load_row(u32* words, const char* from, u32 live, u64 policy) {
    asm volatile("{ .reg .pred on; setp.ne.u32 on, %4, 0;"
                 "@on ld.global.nc.L1::no_allocate.L2::cache_hint.v2.u32 {%0, %1}, [%2], %3; }"
                 : "+r"(words[0]), "+r"(words[1]) : "l"(from), "l"(policy), "r"(live));
}

// Neighbouring blocks share a line of scales, so it is fetched whole and left in L2.
__device__ __forceinline__ void load_scales(u32& scales, const char* from, u32 live) {
    asm volatile("{ .reg .pred on; setp.ne.u32 on, %2, 0; @on ld.global.nc.L2::128B.u32 %0, [%1]; }"
                 : "+r"(scales) : "l"(from), "r"(live));
}

__device__ __forceinline__ void mma(float* sums, const u32* weights, const u32* rows) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]),
                   "r"(rows[0]), "r"(rows[1]));
}

// One step of 16 weight rows, two to a thread; or of 8, one to a thread.
template <bool BOTH> __device__ __forceinline__
void multiply_step(float* sums, const u32* words, u32 exponents, const u32* rows) {
#pragma unroll
    for (int group = 0; group < 2; ++group) {
        const u32 scales = (group ? exponents >> 1 : exponents << 7) & 0x7F807F80;
        u32 weights[8] = {};
        decode(weights, words[group], scales);
        if constexpr (BOTH) decode(weights + 1, words[2 + group], scales >> 16);
        mma(sums, weights, rows + 4 * group);
        mma(sums, weights + 4, rows + 4 * group + 2);
    }
}

// A thread's share of one step of gate_up. Lane q holds the scales of the block's quad q.
struct UpCodes {
    u32 words[3][4], scales;

    __device__ __forceinline__
    void load(const char* from, const u32* offsets, int step, u32 live, u64 policy) {
        load_scales(scales, from + offsets[3] + step * UP_STEP, live);
#pragma unroll
        for (int i = 0; i < 3; ++i) load_quad(words[i], from + offsets[i] + step * UP_STEP, live, policy);
    }
};

__device__ __forceinline__
void run_gate_up(const char* weights, const uint4* x, Walk walk, int warp, int lane) {
    if (lane < CHUNKS) {
        const int chunk = CHUNKS * warp + lane;
        const bool live = chunk < HIDDEN / 8;
#pragma unroll
        for (int token = 0; token < TOKENS; ++token) {
            const u32 to = address(&shared->rows[0][warp][token][lane]);
            copy_or_zero(to, x, live ? token * (HIDDEN / 8) + chunk : 0, live);
        }
    }
    __syncwarp();

    // Quads past the end repeat the last, and their sums are not used.
    const int first = blockIdx.x * COLUMNS, last = INTER - 1;
    u32 offsets[4];
#pragma unroll
    for (int i = 0; i < 3; ++i) offsets[i] = codes_at(min(first + 8 * i + lane / 4, last), lane);
    offsets[3] = scales_at(min(first + min(lane, 23), last));
    weights += warp * ROUND * UP_STEP;
    const u64 policy = cache_policy(true);
    UpCodes codes[ROUND] = {};
    const char* const start = weights + u64(walk.next().expert) * UP_BYTES;
#pragma unroll
    for (int step = 0; step < ROUND; ++step) codes[step].load(start, offsets, step, 1, policy);

    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncwarp();
    const u32* staged = reinterpret_cast<const u32*>(shared->rows[0][warp][min(lane / 4, int(TOKENS - 1))]);
    u32 rows[CHUNKS];
#pragma unroll
    for (int i = 0; i < CHUNKS; ++i) rows[i] = staged[4 * i + lane % 4];

    Cursor<BUFFERS> slot;
#pragma unroll 1
    while (true) {
        const Job next = walk.next();
        const char* const from = weights + u64(next.expert) * UP_BYTES;
        float sums[3][4] = {};
#pragma unroll
        for (int step = 0; step < ROUND; ++step) {
#pragma unroll
            for (int i = 0; i < 3; ++i) {
                const u32 exponents = __shfl_sync(~0u, codes[step].scales, 8 * i + lane / 4);
                multiply_step<true>(sums[i], codes[step].words[i], exponents, rows + 8 * step);
            }
            codes[step].load(from, offsets, step, next.hits, policy);
        }
        shared->empty[slot.at].wait(slot.lap ^ 1);
#pragma unroll
        for (int j = 0; j < 2; ++j) {
            const int token = lane % 4 * 2 + j;
            if (token < TOKENS) {
#pragma unroll
                for (int i = 0; i < 3; ++i)
                    shared->both[slot.at][warp][token][8 * i + lane / 4] =
                        make_float2(sums[i][j], sums[i][2 + j]);
            }
        }
        __syncwarp();
        if (lane == 0) shared->full[slot.at].arrive();
        __syncwarp();
        if (!next.hits) break;
        slot.advance();
    }
}

// No conversion to bfloat16 gives the NaN that `mark_pending` wrote, so a word shows whether it has arrived.
__device__ __forceinline__ bool pending(uint4 words) {
    return max(max(words.x, words.y), max(words.z, words.w)) == ~0u;
}

__device__ __forceinline__ uint4 await_chunk(const uint4* from) {
    uint4 words;
    do {
        asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w) : "l"(from) : "memory");
    } while (pending(words));
    return words;
}

// A thread's share of one expert's down: one of the first eight quads, and one row of the other four.
struct DownCodes {
    u32 quad[ROUND][4], row[ROUND][2], scales[ROUND];
    Job job;
};

struct Down {
    const char* weights;
    const uint4* activated;
    u64 policy;
    u32 offsets[3];
    int warp, lane;
    float sums[2][4];

    // Where this lane's chunk of a token's activations is, or -1 if it is all zeros.
    __device__ __forceinline__ int chunk_of(u32 hits, int token) const {
        const u32 slots = (hits >> (TOP_K * token)) & ((1u << TOP_K) - 1);
        const int chunk = CHUNKS * warp + lane, pair = TOP_K * token + __ffs(slots) - 1;
        return slots != 0 && chunk < INTER / 8 ? pair * (INTER / 8) + chunk : -1;
    }

    __device__ __forceinline__ void fetch(DownCodes& codes, Job job, int bank) {
        codes.job = job;
        if (lane < CHUNKS && job.hits != 0) {
#pragma unroll
            for (int token = 0; token < TOKENS; ++token) {
                const int index = chunk_of(job.hits, token);
                const u32 to = address(&shared->rows[bank][warp][token][lane]);
                copy_or_zero(to, activated, max(index, 0), index >= 0);
            }
        }
        __syncwarp();
        asm volatile("cp.async.commit_group;" ::: "memory");
        const char* const from = weights + u64(job.expert) * DOWN_BYTES;
#pragma unroll
        for (int step = 0; step < ROUND; ++step) {
            load_scales(codes.scales[step], from + offsets[2] + step * DOWN_STEP, job.hits);
            load_quad(codes.quad[step], from + offsets[0] + step * DOWN_STEP, job.hits, policy);
            load_row(codes.row[step], from + offsets[1] + step * DOWN_STEP, job.hits, policy);
        }
    }

    __device__ __forceinline__ void multiply(const DownCodes& codes, int bank) {
        asm volatile("cp.async.wait_group 1;" ::: "memory");
        // What was copied too early is read again. All blocks are running, and gate_up waits for none.
        if (lane < CHUNKS) {
#pragma unroll
            for (int token = 0; token < TOKENS; ++token) {
                uint4& chunk = shared->rows[bank][warp][token][lane];
                if (pending(chunk)) chunk = await_chunk(activated + chunk_of(codes.job.hits, token));
            }
        }
        __syncwarp();
        const uint4* staged = shared->rows[bank][warp][min(lane / 4, int(TOKENS - 1))] + lane % 4;
#pragma unroll
        for (int step = 0; step < ROUND; ++step) {
            const uint4 low = staged[8 * step], high = staged[8 * step + 4];
            const u32 rows[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
            const u32 of_quad = __shfl_sync(~0u, codes.scales[step], lane / 4);
            const u32 of_row = __shfl_sync(~0u, codes.scales[step], 8 + lane / 4 % 4) >> (lane & 16);
            multiply_step<true>(sums[0], codes.quad[step], of_quad, rows);
            multiply_step<false>(sums[1], codes.row[step], of_row, rows);
        }
        __syncwarp();
    }
};

// The activations carry their routing weights, so one set of sums serves all the experts.
__device__ __forceinline__
void run_down(const char* weights, const uint4* activated, Walk walk, int warp, int lane) {
    const int first = blockIdx.x * (COLUMNS / 2), last = HIDDEN / 2 - 1;
    Down down = {};
    down.weights = weights + warp * ROUND * DOWN_STEP, down.activated = activated;
    down.policy = cache_policy(true), down.warp = warp, down.lane = lane;
    down.offsets[0] = codes_at(min(first + lane / 4, last), lane);
    down.offsets[1] = codes_at(min(first + 8 + lane / 4 % 4, last), lane) + lane / 16 * 8;
    down.offsets[2] = scales_at(min(first + min(lane, 11), last));

    asm volatile("griddepcontrol.wait;" ::: "memory");
    DownCodes even = {}, odd = {};
    down.fetch(even, walk.next(), 0);
    down.fetch(odd, walk.next(), 1);
#pragma unroll 1
    while (true) {
        down.multiply(even, 0);
        if (!odd.job.hits) break;
        down.fetch(even, walk.next(), 0);
        down.multiply(odd, 1);
        if (!even.job.hits) break;
        down.fetch(odd, walk.next(), 1);
    }
#pragma unroll
    for (int j = 0; j < 2; ++j) {
        const int token = lane % 4 * 2 + j;
        if (token < TOKENS) {
            float* to = shared->outputs[warp][token];
            to[lane / 4 * 2] = down.sums[0][j], to[lane / 4 * 2 + 1] = down.sums[0][2 + j];
            to[16 + lane / 4 % 4 * 2 + lane / 16] = down.sums[1][j];
        }
    }
}

// One warp sums the parts of gate_up, activates and publishes them. It also weighs down's biases.
__device__ __forceinline__ void activate_all(
    const float* up_factors, const uint4* up_bias, const char* down_weights, const float* down_factors,
    const uint4* down_bias, const float* shares, u32* activated, Walk walk, int lane
) {
    const int first = blockIdx.x * COLUMNS, expert = max(walk.id, 0), mine = min(lane, int(COLUMNS - 1));
    float share = 0;
    if (lane < PAIRS) {
        share = shares[lane];
#pragma unroll
        for (int i = 0; i < COLUMNS / 4; ++i) {
            const bool live = first + 4 * i < INTER;
            const u32 to = address(&shared->up_bias[lane][i]);
            copy_or_zero(to, up_bias, live ? (expert * INTER + first) / 4 + i : 0, live);
        }
#pragma unroll
        for (int i = 0; i < COLUMNS / 8; ++i) {
            const bool live = first + 8 * i < HIDDEN;
            const u32 to = address(&shared->down_bias[lane][i]);
            copy_or_zero(to, down_bias, live ? (expert * HIDDEN + first) / 8 + i : 0, live);
        }
    }
    const float up_factor = up_factors[expert], down_factor = share * down_factors[expert];
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncwarp();
#pragma unroll 1
    for (int token = 0; token < TOKENS; ++token) {
        float total = 0;
#pragma unroll
        for (int k = 0; k < TOP_K; ++k) {
            const int pair = token * TOP_K + k;
            const u32 bias = reinterpret_cast<const u16*>(shared->down_bias[pair])[mine];
            total += low_half(bias) * __shfl_sync(~0u, share, pair);
        }
        if (lane < COLUMNS) shared->outputs[WARPS][token][lane] = total;
    }

    // Within each 32 columns, a thread of down finds its four words together.
    const int column = first + lane, word = column / 32 * 16 + column % 8 / 2 * 4 + column % 32 / 8;
    const bool stores = lane < COLUMNS && lane % 2 == 0 && column < INTER;
    const int blocks = DOWN_BYTES / BLOCK_BYTES, each = ceil_div(blocks, gridDim.x);
    const int ahead = blockIdx.x * each;
    const char* const earliest = down_weights + u64(uniform(expert)) * DOWN_BYTES + ahead * BLOCK_BYTES;
    asm volatile("griddepcontrol.wait;" ::: "memory");
    Cursor<BUFFERS> slot;
#pragma unroll 1
    while (walk.left) {
        const Job job = walk.next();
        // The last of gate_up has been asked for. The first of down keeps memory busy across the handover.
        if (!walk.left && lane == 0 && ahead < blocks)
            prefetch_bulk(earliest, min(each, blocks - ahead) * BLOCK_BYTES);
        shared->full[slot.at].wait(slot.lap);
        __syncwarp();
#pragma unroll 1
        for (u32 hits = job.hits; hits; hits &= hits - 1) {
            const int pair = __ffs(hits) - 1;
            float gate = 0, up = 0;
#pragma unroll
            for (int warp = 0; warp < UP_WARPS; ++warp) {
                const float2 part = shared->both[slot.at][warp][pair / TOP_K][mine];
                gate += part.x, up += part.y;
            }
            const u32 bias = reinterpret_cast<const u32*>(shared->up_bias[pair])[mine];
            const float factor = __shfl_sync(~0u, up_factor, pair);
            gate = fminf(fmaf(gate, factor, low_half(bias)), 7.0f);
            up = fminf(fmaxf(fmaf(up, factor, high_half(bias)), -7.0f), 7.0f);
            const float value =
                (gate * up + gate) * sigmoid(1.702f * gate) * __shfl_sync(~0u, down_factor, pair);
            const u32 packed = to_bfloat16_pair(value, __shfl_down_sync(~0u, value, 1));
            if (stores)
                asm volatile("st.relaxed.gpu.global.u32 [%0], %1;"
                             :: "l"(activated + (pair * (INTER / 2) + word)), "r"(packed) : "memory");
        }
        __syncwarp();
        if (lane == 0) shared->empty[slot.at].arrive();
        slot.advance();
    }
}

extern "C" __global__ __launch_bounds__(512, 1) void few_experts(
    const char* up_weights, const float* up_factors, const uint4* up_bias, const char* down_weights,
    const float* down_factors, const uint4* down_bias, const uint4* x, const int* ids, const float* shares,
    uint4* activated, u16* out
) {
    // The marking launch, which is all that may still be running, writes only the activations.
    const int thread = threadIdx.x, lane = threadIdx.x % 32;
    Walk walk;
    walk.id = lane < PAIRS ? ids[lane] : -1, walk.left = ~0u >> (32 - PAIRS);
    if (thread < BUFFERS) shared->full[thread].init(UP_WARPS), shared->empty[thread].init(1);
    __syncthreads();

    const int warp = uniform(threadIdx.x / 32);
    if (warp == WARPS) {
        u32* const words = reinterpret_cast<u32*>(activated);
        activate_all(up_factors, up_bias, down_weights, down_factors, down_bias, shares, words, walk, lane);
    } else {
        if (warp < UP_WARPS) run_gate_up(up_weights, x, walk, warp, lane);
        if (warp < DOWN_WARPS) run_down(down_weights, activated, walk, warp, lane);
    }
    __syncwarp();
    __syncthreads();

    const int token = thread / COLUMNS, mine = thread % COLUMNS, column = blockIdx.x * COLUMNS + mine;
    if (token < TOKENS && column < HIDDEN) {
        float total = shared->outputs[WARPS][token][mine];
#pragma unroll
        for (int part = 0; part < DOWN_WARPS; ++part) total += shared->outputs[part][token][mine];
        out[token * HIDDEN + column] = u16(to_bfloat16_pair(total, 0.0f));
    }
}
"""


def _wgmma(n: int) -> str:
    """PTX names each register of the sums, so every height needs text of its own."""
    operands = [f"%{i}" for i in range(n // 2 + 5)]
    sums, weights, tokens = ", ".join(operands[:-5]), ", ".join(operands[-5:-1]), operands[-1]
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(n // 2))
    return f"""
template <> __device__ void wgmma<{n}>(float* d, const u32* a, u64 b) {{
    asm volatile("wgmma.mma_async.sync.aligned.m64n{n}k16.f32.bf16.bf16"
                 " {{{sums}}}, {{{weights}}}, {tokens}, 1, 1, 1, 0;"
                 : {outputs} : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}}"""


COMMON = PRIMITIVES + "".join(map(_wgmma, range(8, 193, 8))) + WEIGHTS
_experts = CudaKernel(COMMON + BATCHES + GATHERED, "experts")
_dense_experts = CudaKernel(COMMON + BATCHES + DENSE, "dense_experts")
_mark_pending = CudaKernel(COMMON + MARK, "mark_pending")
_few_experts = CudaKernel(COMMON + FEW, "few_experts")


@triton.jit
def _take_turn() -> None:
    """Wait for the previous launch's results, then let the next launch start, up to this same point."""
    gdc_wait()
    gdc_launch_dependents()


@triton.jit(do_not_specialize=["tokens", "counter_count"])
def _group(
    ids: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    counters: tl.tensor,
    tokens: tl.tensor,
    counter_count: tl.tensor,
    TOP_K: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Program e lists expert e's (token, slot) pairs. A token picks an expert at most once."""
    _take_turn()
    expert, count = tl.program_id(0), 0
    for counter in range(expert, counter_count, tl.num_programs(0)):
        tl.store(counters + counter, 0)
    for start in range(0, tokens, SPAN):
        token = start + tl.arange(0, SPAN)[:, None]
        pairs = token * TOP_K + tl.arange(0, TOP_K)[None, :]
        pair = tl.max(tl.where(tl.load(ids + pairs, token < tokens, -1) == expert, pairs, -1), 1)
        live = (pair >= 0).to(tl.int32)
        tl.store(lists + expert * tokens + count + tl.cumsum(live) - 1, pair, pair >= 0)
        count += tl.sum(live)
    tl.store(counts + expert, count)


@triton.jit
def _combine(
    y: tl.tensor, weights: tl.tensor, out: tl.tensor, H: tl.constexpr, TOP_K: tl.constexpr, SPAN: tl.constexpr
) -> None:
    _take_turn()
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    total = tl.zeros((SPAN,), tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        total += tl.load(y + pair * H + column, column < H).to(tl.float32) * tl.load(weights + pair)
    tl.store(out + token * H + column, total, column < H)


@triton.jit
def _combine_sorted(
    y: tl.tensor,
    positions: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    H: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """y's rows are sorted by expert, and each 128 of its columns are ordered (quad, slab, parity)."""
    _take_turn()
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    total = tl.zeros((SPAN,), tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        row = tl.load(positions + pair).to(tl.int64)
        total += tl.load(y + row * WIDTH + column, column < WIDTH).to(tl.float32) * tl.load(weights + pair)
    stored = tl.reshape(total.to(tl.bfloat16), (SPAN // 128, 32, 2, 2))
    tl.store(out + token * H + column, tl.reshape(tl.permute(stored, (0, 2, 1, 3)), (SPAN,)), column < H)


def _count_sms(x: Tensor) -> int:
    return int(torch.cuda.get_device_properties(x.device).multi_processor_count)


def _repack(blocks: Tensor, scales: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    """A projection as `Block`s, ordered (expert, step, slab); each expert's factor; and the bias."""
    experts, rows, groups = scales.shape
    slabs, steps = triton.cdiv(rows, 64), triton.cdiv(groups, 6) * 3  # Whole stages, at any depth.
    blocks = torch.nn.functional.pad(blocks, (0, -groups % 6 * 16, 0, -rows % 64))
    scales = torch.nn.functional.pad(scales, (0, -groups % 6, 0, -rows % 64))

    # A slab's row is (quad, parity) = (32, 2), and a step's byte is (group, slot, thread) = (2, 4, 4).
    # A word holds the four slots, and a block's words are ordered (quad, thread, parity, group).
    slots = blocks.view(experts, slabs, 32, 2, steps, 2, 4, 4).permute(6, 0, 4, 1, 2, 7, 3, 5)
    places = ((6, 7, 8, 15), (2, 3, 4, 11), (12, 13, 14, 21), (0, 9, 10, 17))
    words = torch.zeros(slots.shape[1:], dtype=torch.int32, device=blocks.device)
    byte = torch.arange(256, dtype=torch.int32, device=blocks.device)
    for slot, bits in zip(slots, places, strict=True):
        spread = torch.stack([(byte >> i & 1) << (bits[i % 4] + i // 4 * 16) % 32 for i in range(8)])
        words |= spread.sum(0, dtype=torch.int32)[slot.int()]

    # Scales take up the codes' 2^-126. What would then overflow is left for the epilogue to apply.
    excess = (scales.amax((1, 2), keepdim=True).int() - 128).clamp(min=0)
    exponents = (scales.int() + 126 - excess).to(torch.uint8)
    exponents = exponents.view(experts, slabs, 64, steps, 2).permute(0, 3, 1, 2, 4).flatten(3)
    packed = torch.cat((words.flatten(3), exponents.view(torch.int32)), 3)
    return packed, torch.exp2(excess.float()), bias.contiguous()


def _list_pairs(topk_ids: Tensor, experts: int, height: int, reserved: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each expert's pairs, their counts, and zeroed counters: `reserved` ones, then one for each batch."""
    tokens, top_k = topk_ids.shape
    # Each expert may leave one batch part empty.
    counters = topk_ids.new_empty(reserved + topk_ids.numel() // height + experts)
    lists, counts = topk_ids.new_empty(experts, tokens), topk_ids.new_empty(experts)
    span, warps = (32, 1) if tokens <= 32 else (256, 8) if tokens <= 256 else (2048, 8)
    _group[(experts,)](
        topk_ids,
        lists,
        counts,
        counters,
        tokens,
        len(counters),
        top_k,
        span,
        num_warps=warps,
        launch_pdl=True,
    )
    return lists, counts, counters


def _pack(tensors: tuple[Tensor, ...], sizes: tuple[int, ...]) -> bytes:
    return struct.pack("5Q6I", *(tensor.data_ptr() for tensor in tensors), *sizes)


def _projection(weights: tuple[Tensor, ...], rows: Tensor, out: Tensor, warpgroups: int) -> bytes:
    """GATHERED's `Projection`. With few pairs its tiles are narrow, so that most SMs get one."""
    (_, steps, slabs, _), outputs = weights[0].shape, weights[2].shape[1]
    span = min(warpgroups, len(out) * slabs // _count_sms(out) + 1)
    sizes = rows.shape[1] // 8, steps, slabs, span, triton.cdiv(slabs, span), outputs // 2
    return _pack((*weights, rows, out), sizes)


def _run_gathered(
    weights: Weights, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, tiling: Tiling
) -> Tensor:
    (gate_up, down), (height, warpgroups, depth) = weights, tiling
    (tokens, top_k), hidden = topk_ids.shape, x.shape[1]
    experts, inter, pairs = len(down[2]), gate_up[2].shape[1] // 2, topk_ids.numel()
    grouping = _list_pairs(topk_ids, experts, height, reserved=32)
    activated, y, out = x.new_empty(pairs, inter), x.new_empty(pairs, hidden), torch.empty_like(x)
    # The stages get the shared memory that the two tiles' lists and the experts' counts leave.
    stage_bytes = depth * (128 * height + BLOCK_BYTES * warpgroups) + 16
    _experts[_count_sms(x), 128 * (warpgroups + 1)](
        _projection(gate_up, x, activated, warpgroups) + _projection(down, activated, y, warpgroups),
        topk_ids,
        *grouping,
        tokens,
        shared_bytes=SHARED_BYTES,
        dependent=True,
        EXPERTS=experts,
        TOP_K=top_k,
        HEIGHT=height,
        WARPGROUPS=warpgroups,
        DEPTH=depth,
        STAGES=(SHARED_BYTES - 8 * (height + experts) - 128) // stage_bytes,
        SHARED_BYTES=SHARED_BYTES,
    )
    _combine[tokens, triton.cdiv(hidden, 1024)](y, topk_weights, out, hidden, top_k, 1024, launch_pdl=True)
    return out


def _dense_projection(weights: tuple[Tensor, ...], columns: int, rows: Tensor, out: Tensor) -> bytes:
    """DENSE's `Projection`."""
    (_, steps, slabs, _), outputs = weights[0].shape, weights[2].shape[1]
    sizes = columns // 8, steps, slabs, triton.cdiv(slabs, 4), outputs // 2, rows.shape[1]
    return _pack((*weights, rows, out), sizes)


def _run_dense(weights: Weights, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    (gate_up, down), height = weights, DENSE_TILING[0]
    (tokens, top_k), hidden = topk_ids.shape, x.shape[1]
    experts, inter = len(down[2]), gate_up[2].shape[1] // 2
    grouping = _list_pairs(topk_ids, experts, height, reserved=64)
    rows, width = triton.cdiv(tokens * top_k + 7 * experts, 8) * 8, triton.cdiv(hidden, 128) * 128
    ordered = x.new_empty(triton.cdiv(hidden, 64), rows, 64)
    activated = x.new_empty(triton.cdiv(inter, 64), rows, 64)
    y, out, positions = x.new_empty(rows, width), torch.empty_like(x), topk_ids.new_empty(tokens * top_k)
    _dense_experts[_count_sms(x), 384](
        _dense_projection(gate_up, hidden, ordered, activated) + _dense_projection(down, inter, activated, y),
        x,
        *grouping,
        positions,
        tokens,
        shared_bytes=SHARED_BYTES,
        dependent=True,
        EXPERTS=experts,
        TOP_K=top_k,
        HEIGHT=height,
        SHARED_BYTES=SHARED_BYTES,
    )
    grid = tokens, triton.cdiv(width, 1024)
    _combine_sorted[grid](y, positions, topk_weights, out, hidden, width, top_k, 1024, launch_pdl=True)
    return out


def _run_few(weights: Weights, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    gate_up, down = weights
    (tokens, top_k), hidden, inter = topk_ids.shape, x.shape[1], gate_up[2].shape[1] // 2
    _, steps, slabs, _ = gate_up[0].shape
    activated, out = x.new_empty(tokens * top_k, inter), torch.empty_like(x)
    # No more shared memory than it needs: the weights in flight take room in L1.
    shared_bytes = 4736 + 20736 * tokens
    _mark_pending[8, 256](activated, topk_ids, gate_up[0], activated.numel() // 8, steps * slabs)
    _few_experts[triton.cdiv(max(hidden, inter), FEW_COLUMNS), 512](
        *gate_up,
        *down,
        x,
        topk_ids,
        topk_weights,
        activated,
        out,
        shared_bytes=shared_bytes,
        dependent=True,
        cooperative=True,
        TOKENS=tokens,
        TOP_K=top_k,
        HIDDEN=hidden,
        INTER=inter,
        COLUMNS=FEW_COLUMNS,
        SHARED_BYTES=shared_bytes,
    )
    return out


def prepare(*weights: Tensor) -> Weights:
    return _repack(*weights[:3]), _repack(*weights[3:])


def run(
    weights: Weights, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, tiling: Tiling | None = None
) -> Tensor:
    (tokens, hidden), (experts, gate_up_rows) = x.shape, weights[0][2].shape
    if tiling is None:
        widest = min(FEW_WIDTH, FEW_COLUMNS * _count_sms(x))
        if 0 < tokens <= FEW_TOKENS and topk_ids.numel() <= 32 and max(hidden, gate_up_rows // 2) <= widest:
            return _run_few(weights, x, topk_ids, topk_weights)
        nearest = min(TUNED, key=lambda count: max(count, tokens) / max(1, min(count, tokens)))
        tiling = DENSE_TILING if tokens >= DENSE_TOKENS and experts <= DENSE_EXPERTS else TUNED[nearest]
    if tuple(tiling) == DENSE_TILING:
        return _run_dense(weights, x, topk_ids, topk_weights)
    return _run_gathered(weights, x, topk_ids, topk_weights, tiling)
