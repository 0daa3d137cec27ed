"""The MXFP4 expert layer for Hopper: both projections in one persistent, warp-specialised launch.

The weights are wgmma's register operand and the tokens its N side, so a tile is only as tall as its expert
needs. Blocks take tiles from one queue, all of gate_up's and then all of down's. A tile of down waits for its
own tokens' activations and no others, while its weights are already on their way.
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

KNOBS = {"tiling": [(16, 4, 3), (64, 4, 3), (96, 4, 3), (128, 4, 1), (160, 3, 1), (192, 3, 1)]}
TUNED: dict[int, Tiling] = {256: (64, 4, 3), 1024: (96, 4, 3), 4096: (160, 3, 1)}
"""The fastest tiling on an H100 at each count of tokens. Other counts take the nearest, by ratio."""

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

// Adds 64 x 16 weights in registers, times 16 x N tokens in shared memory, to a thread's N / 2 sums.
template <int N> __device__ void wgmma(float* sums, const u32* weights, u64 tokens);
"""

LAYER = r"""
// A slab is 64 weight rows, and a step 64 columns. In a block of one by the other, each thread's codes are
// its own wgmma fragments: see `_repack`.
struct Block {
    uint4 codes[128];
    u32 scales[32];
};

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
        int end = ceil_div(count, HEIGHT);
        for (int by = 1; by < 32; by *= 2) end += __shfl_up_sync(~0u, end, by) * (lane >= by);
        if (expert < EXPERTS) shared->counts[expert] = count, shared->batch_ends[expert] = total + end;
        total += __shfl_sync(~0u, end, 31);
    }
    __syncwarp();
    return total;
}

// An expert's batches are equally tall, so that none is left with a handful of pairs.
__device__ void describe(Tile& tile, int expert, int batch) {
    const int count = shared->counts[expert], parts = ceil_div(count, HEIGHT);
    const int height = ceil_div(count, 8 * parts) * 8;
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
        int expert = 0;
        for (int each = lane; each < EXPERTS; each += 32) expert += shared->batch_ends[each] <= batch;
        expert = __reduce_add_sync(~0u, expert);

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
        if (!tile.down)
            asm volatile("red.release.gpu.add.s32 [%0], 1;" :: "l"(progress + tile.batch) : "memory");
        shared->vacant[slot.at].arrive();
    }
}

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

template <int N> __device__ __forceinline__
void multiply(float* sums, int steps, Cursor<STAGES>& stage, int warpgroup) {
    constexpr u64 SWIZZLED_ROWS = 0x4000004000010000;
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
    const float even = __uint_as_float(bias << 16), odd = __uint_as_float(bias & 0xFFFF0000);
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


_experts = CudaKernel(PRIMITIVES + "".join(map(_wgmma, range(8, 193, 8))) + LAYER, "experts")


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


def _projection(weights: tuple[Tensor, ...], rows: Tensor, out: Tensor, warpgroups: int, sms: int) -> bytes:
    """A `Projection`. With few pairs its tiles are narrow, so that most SMs get one."""
    (_, steps, slabs, _), outputs = weights[0].shape, weights[2].shape[1]
    span = min(warpgroups, len(out) * slabs // sms + 1)
    sizes = rows.shape[1] // 8, steps, slabs, span, triton.cdiv(slabs, span), outputs // 2
    return struct.pack("5Q6I", *(tensor.data_ptr() for tensor in (*weights, rows, out)), *sizes)


def prepare(*weights: Tensor) -> tuple[tuple[Tensor, ...], ...]:
    return _repack(*weights[:3]), _repack(*weights[3:])


def run(
    weights: tuple[tuple[Tensor, ...], ...],
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    tiling: Tiling | None = None,
) -> Tensor:
    gate_up, down = weights
    (tokens, top_k), hidden = topk_ids.shape, x.shape[1]
    experts, inter, pairs = len(down[2]), gate_up[2].shape[1] // 2, topk_ids.numel()
    nearest = min(TUNED, key=lambda count: max(count, tokens) / max(1, min(count, tokens)))
    height, warpgroups, depth = tiling or TUNED[nearest]

    # Each expert may leave one batch part empty.
    counters = topk_ids.new_empty(32 + pairs // height + experts)
    lists, counts = topk_ids.new_empty(experts, tokens), topk_ids.new_empty(experts)
    span, warps = (32, 1) if tokens <= 32 else (256, 8) if tokens <= 256 else (2048, 8)
    grouping = topk_ids, lists, counts, counters, tokens
    _group[(experts,)](*grouping, len(counters), top_k, span, num_warps=warps, launch_pdl=True)

    activated, y, out = x.new_empty(pairs, inter), x.new_empty(pairs, hidden), torch.empty_like(x)
    sms = torch.cuda.get_device_properties(x.device).multi_processor_count
    # The stages get the shared memory that the two tiles' lists and the experts' counts leave.
    stage_bytes = depth * (128 * height + BLOCK_BYTES * warpgroups) + 16
    _experts[sms, 128 * (warpgroups + 1)](
        _projection(gate_up, x, activated, warpgroups, sms)
        + _projection(down, activated, y, warpgroups, sms),
        *grouping,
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
