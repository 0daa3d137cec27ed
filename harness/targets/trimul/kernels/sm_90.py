"""The triangle update for Hopper: one pass before cuBLAS's batched product, and one after it.

In both, a warpgroup takes a tile of 64 pairs, and normalises it in the registers from which wgmma reads its
left operand. Above a width of 384 the first pass spills some of them.
"""

import struct

import torch
import triton
from torch import Tensor

from harness.cuda import CudaKernel, tensor_map

KNOBS = {"rest": [1, 2, 3], "ahead": [1, 2, 3]}
"""For how many chunks a warpgroup rests between tiles, and during how many L2 fetches its next tile."""

HIDDEN, TILE, KIB = 128, 64, 1024
FEW_TILES = 4096
"""Up to here, a good part of the batched product is still in L2 when the last pass begins."""

PRIMITIVES = r"""
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

constexpr int H = 128, TILE = 64, CHUNKS = 5;
constexpr float EPSILON = 1e-5f, SHRINK = 0.25f;  // Both sides shrink, so that their sums fit float16.

struct alignas(64) TensorMap {
    char opaque[128];
};

// 128 rows by 64 columns of weights, in wgmma's swizzle.
struct Block {
    u16 values[128][64];
};

// A tile's gate, as each thread's own wgmma fragments.
struct Gate {
    uint4 fragments[H / 16][128];
};

// A tile is up to 64 pairs of one row.
struct Place {
    int batch, row, column;

    __device__ Place(u32 tile, u32 length) {
        const u32 across = (length + TILE - 1) / TILE;
        batch = tile / across / length, row = tile / across % length, column = tile % across * TILE;
    }
    __device__ u64 pair(int offset, int length) const {
        return u64(batch * length + row) * length + min(column + offset, length - 1);
    }
};

__device__ u32 address(const void* shared) { return __cvta_generic_to_shared(shared); }
__device__ int own_warpgroup() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

// A thread has this row of a tile, and the one 8 below it.
__device__ int own_row() { return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4; }

// In a swizzled buffer of channels by pairs, where this lane's line of a 16 x 16 matrix lies.
__device__ u32 own_line() {
    const u32 lane = threadIdx.x % 32, piece = threadIdx.x % 128 / 32 * 2 + lane / 8 % 2;
    return (lane / 16 * 8 + lane % 8) * 128 + (piece ^ lane % 8) * 16;
}

__device__ void sync_warpgroup(int warpgroup) {
    asm volatile("bar.sync %0, 128;" :: "r"(warpgroup + 1) : "memory");
}

__device__ float row_sum(float part) {
    part += __shfl_xor_sync(~0u, part, 1);
    return part + __shfl_xor_sync(~0u, part, 2);
}

__device__ u32 to_halves(float low, float high) {
    u32 both;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
}

__device__ float2 to_floats(u32 both) {
    float2 wide;
    asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(wide.x), "=f"(wide.y) : "r"(both));
    return wide;
}

struct Barrier {
    u64 state;

    __device__ void init(int arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
                     :: "r"(address(this)), "r"(arrivals) : "memory");
    }
    __device__ void arrive(int count) {
        asm volatile("mbarrier.arrive.shared.b64 _, [%0], %1;" :: "r"(address(this)), "r"(count) : "memory");
    }
    __device__ void arrive_in(int block) {
        asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
                     "mbarrier.arrive.shared::cluster.b64 _, [there]; }"
                     :: "r"(address(this)), "r"(block) : "memory");
    }
    __device__ void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                     :: "r"(address(this)), "r"(bytes) : "memory");
    }
    __device__ void wait(u32 parity) {
        asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
                     "@!done bra again; }" :: "r"(address(this)), "r"(parity) : "memory");
    }
};

enum Policy : u64 { EVICT_NORMAL = 0x1000000000000000, EVICT_FIRST = 0x12F0000000000000 };

__device__ void copy_bulk(void* to, const void* from, u32 bytes, Barrier& landed, u64 policy = EVICT_NORMAL) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4;"
                 :: "r"(address(to)), "l"(from), "r"(bytes), "r"(address(&landed)), "l"(policy) : "memory");
}

// Starts adding 64 x 64 values in registers, times a block, to a thread's 64 sums.
__device__ __forceinline__ void multiply(float* sums, const uint4* left, const Block& block, bool first) {
    const u64 right = 0x4000004000010000 | (address(&block) & 0x3FFFF) >> 4;
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int step = 0; step < 4; ++step) wgmma(sums, left[step], right + 2 * step, step || !first);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void await_sums(float* sums) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (int i = 0; i < 64; ++i) asm volatile("" : "+f"(sums[i]));
}
"""

PACK = r"""
struct Weights {
    const float *projections[2], *gates[2], *out_gate;
};

// Of every 16 columns, wgmma gives a thread two pairs that are 8 apart. They stand for four neighbours.
__device__ int neighbourly(int column) { return column & ~14 | column << 1 & 12 | column >> 2 & 2; }

__device__ void put(Block& block, int row, int column, float value) {
    block.values[row][column ^ row % 8 * 8] = to_halves(value, 0);
}

// A warp packs one row, with the first LayerNorm's weight and bias folded in. Each of the first four chunks
// has 64 channels of a projection and then of its gate. Gates are halved, for tanh.
extern "C" __global__ void pack(
    const __grid_constant__ Weights weights, const float* norm_weight, const float* norm_bias,
    const float* to_out, Block* blocks, float* biases
) {
    asm volatile("griddepcontrol.launch_dependents;");
    const int chunk = blockIdx.x / 128, row = blockIdx.x % 128, lane = threadIdx.x;
    if (chunk >= CHUNKS) {
        const float* from = to_out + neighbourly(blockIdx.x - 128 * CHUNKS) * H;
#pragma unroll
        for (int k = 0; k < H; k += 32)
            put(blocks[CHUNKS * D / 64 + (chunk - CHUNKS) * 2 + k / 64], row, k % 64 + lane, from[k + lane]);
        return;
    }
    const bool gate = chunk == 4 || row >= 64;
    const float* from = chunk == 4
        ? weights.out_gate + row * D
        : (gate ? weights.gates : weights.projections)[chunk / 2] + (chunk % 2 * 64 + row % 64) * D;
    float values[D / 32], bias = 0;
#pragma unroll
    for (int i = 0; i < D / 32; ++i) {
        const int column = neighbourly(32 * i + lane);
        const float weight = from[column] * (gate ? 0.5f : 1);
        values[i] = weight * norm_weight[column], bias += weight * norm_bias[column];
    }
#pragma unroll
    for (int i = 0; i < D / 32; ++i) put(blocks[chunk * D / 64 + i / 2], row, i % 2 * 32 + lane, values[i]);
    for (int by = 1; by < 32; by *= 2) bias += __shfl_xor_sync(~0u, bias, by);
    if (lane == 0) biases[blockIdx.x] = bias;
}
"""

PROJECT = r"""
constexpr int STAGES = 10, DEPTH = D / 64;              // Blocks in shared memory, and in a chunk.
constexpr bool RESIDENT = CHUNKS * DEPTH == STAGES;     // Else a third warpgroup streams the weights.
constexpr int EARLY = D == 128 ? 2 : D <= 384 ? 1 : 0;  // How many of a thread's rows fit beside its sums.

// The chunks come round and round, one in each slot. A warpgroup takes five in a row, wherever they start,
// and rests for REST slots while it loads its next tile. The second runs LAG behind, so one always works.
constexpr int PERIOD = CHUNKS + REST, LAG = REST ? PERIOD / 2 : 0;

struct Shared {
    Block weights[STAGES];
    u16 outgoing[2][2][64][TILE];
    float2 biases[CHUNKS][64];
    Barrier full[STAGES], empty[STAGES];
};
extern __shared__ __align__(1024) Shared shared[];

struct Cursor {
    u32 at = 0, lap = 0;

    __device__ void advance() {
        if (++at == STAGES) at = 0, lap ^= !RESIDENT;
    }
    __device__ void skip(u32 slots) { at += slots * DEPTH, lap ^= at / STAGES % 2, at %= STAGES; }
};

__device__ void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The blocks of a cluster each fetch a part of the weights, for all.
__device__ void fetch_weights(const Block& block, int stage) {
    constexpr u32 PART = sizeof(Block) / CLUSTER;
    const int row = blockIdx.x % CLUSTER * 128 / CLUSTER;
    Barrier& full = shared->full[stage];
    void* to = shared->weights[stage].values[row];
    full.arrive_expecting(sizeof(Block));
    if (CLUSTER == 1) copy_bulk(to, &block, PART, full);
    else asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                      ".multicast::cluster [%0], [%1], %2, [%3], %4;"
                      :: "r"(address(to)), "l"(block.values[row]), "r"(PART), "r"(address(&full)),
                         "h"(u16((1 << CLUSTER) - 1)) : "memory");
}

// It also releases each stage on behalf of a warpgroup that rests.
__device__ void stream_weights(const Block* blocks, int rounds) {
    const auto works = [&](u32 slot) { return slot < rounds * PERIOD && slot % PERIOD < CHUNKS; };
    Cursor stage;
    for (u32 slot = 0; slot < rounds * PERIOD - REST + LAG; ++slot)
        for (int i = 0; i < DEPTH; ++i, stage.advance()) {
            shared->empty[stage.at].wait(stage.lap ^ 1);
            if (!works(slot) || !works(slot - LAG)) shared->empty[stage.at].arrive(4 * CLUSTER);
            fetch_weights(blocks[slot % CHUNKS * DEPTH + i], stage.at);
        }
}

// A stage's barrier tells only odd laps from even, so a rest ends when the other warpgroup says so.
__device__ void wake(int warpgroup) { asm volatile("bar.arrive %0, 256;" :: "r"(warpgroup + 3) : "memory"); }
__device__ void sleep(int warpgroup) { asm volatile("bar.sync %0, 256;" :: "r"(warpgroup + 3) : "memory"); }

__device__ void release(int stage) {
    if (!RESIDENT && threadIdx.x % 32 < CLUSTER) shared->empty[stage].arrive_in(threadIdx.x % 32);
}

// Four threads share a row.
__device__ __forceinline__ void load_row(float4 (&to)[D / 16], const float* row) {
#pragma unroll
    for (int i = 0; i < D / 16; ++i) to[i] = __ldcs((const float4*)row + 4 * i + threadIdx.x % 4);
}

// This thread's values of a row become the `lower` or upper half of its fragments.
__device__ __forceinline__ void normalise(uint4* z, float4 (&x)[D / 16], bool lower) {
    float sum = 0, squares = 0;
#pragma unroll
    for (const float4& v : x) sum += (v.x + v.y) + (v.z + v.w);
    const float mean = row_sum(sum) * (1.f / D);
#pragma unroll
    for (float4& v : x) {
        v = {v.x - mean, v.y - mean, v.z - mean, v.w - mean};
        squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
    }
    const float scale = rsqrtf(row_sum(squares) * (1.f / D) + EPSILON);
#pragma unroll
    for (int i = 0; i < D / 16; ++i) {
        (lower ? z[i].y : z[i].x) = to_halves(x[i].x * scale, x[i].y * scale);
        (lower ? z[i].w : z[i].z) = to_halves(x[i].z * scale, x[i].w * scale);
    }
}

__device__ __forceinline__ void project_chunk(float* sums, const uint4* z, int chunk, Cursor& stage) {
    int previous;
#pragma unroll
    for (int i = 0; i < DEPTH; ++i, previous = stage.at, stage.advance()) {
        shared->full[stage.at].wait(stage.lap);
        multiply(sums, z + 4 * i, shared->weights[stage.at], i == 0);
        asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
        if (i) release(previous);
    }
    await_sums(sums);
    release(previous);
#pragma unroll
    for (int i = 0; i < 64; i += 2) {
        const float2 bias = shared->biases[chunk][i / 4 * 4 + threadIdx.x % 4];
        sums[i] += bias.x, sums[i + 1] += bias.y;
    }
}

// Twice the value, times the sigmoid of twice the gate.
__device__ float gated(float value, float gate) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(gate));
    return value * gate + value;
}

// Channels come first in memory, so that the triangle's sums are a batched matrix product.
__device__ __forceinline__ void write_side(
    const TensorMap& sides, const float* sums, const float* masks, void* buffer, Place place, int plane
) {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
        u32 halves[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float *pair = sums + 8 * step + 2 * i, mask = masks[i % 2];
            halves[i] = to_halves(gated(pair[0] * mask, pair[32]), gated(pair[1] * mask, pair[33]));
        }
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                     :: "r"(address(buffer) + 2048 * step + own_line()),
                        "r"(halves[0]), "r"(halves[1]), "r"(halves[2]), "r"(halves[3]) : "memory");
    }
    // Once the previous store has read the other buffer, the next chunk may fill it.
    asm volatile("fence.proxy.async.shared::cta; cp.async.bulk.wait_group.read 0;" ::: "memory");
    sync_warpgroup(own_warpgroup());
    if (threadIdx.x % 128 == 0)
        asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
                     "cp.async.bulk.commit_group;"
                     :: "l"(&sides), "r"(place.column), "r"(place.row), "r"(plane), "r"(address(buffer))
                     : "memory");
}

__device__ __forceinline__ void write_gate(Gate& gate, const float* sums) {
    const auto pair = [&](int i) { return to_halves(gated(0.5f, sums[i]), gated(0.5f, sums[i + 1])); };
#pragma unroll
    for (int i = 0; i < 64; i += 8)
        __stcs(&gate.fragments[i / 8][threadIdx.x % 128], {pair(i), pair(i + 2), pair(i + 4), pair(i + 6)});
}

// Each of a warp's first 16 lanes has L2 fetch one of its rows.
__device__ void prefetch(const float* x, Place place, int length) {
    const float* row = x + place.pair(threadIdx.x % 128 / 32 * 16 + threadIdx.x % 16, length) * D;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(row), "n"(4 * D));
}

// A warpgroup that is left over in the last round repeats the last tile, to keep the weights moving.
extern "C" __global__ __launch_bounds__(RESIDENT ? 256 : 384, 1) void project(
    const __grid_constant__ TensorMap sides, Gate* gates, const float* x, const Mask* mask,
    const Block* blocks, const float2* biases, int batches, int length, int tiles
) {
    const int thread = threadIdx.x, lane = thread % 32, warpgroup = own_warpgroup(), stride = 2 * gridDim.x;
    const int rounds = (tiles - 2 * (blockIdx.x - blockIdx.x % CLUSTER) + stride - 1) / stride;
    int tile = min(2 * blockIdx.x + warpgroup, tiles - 1);
    Place place(tile, length);
    if (warpgroup < 2 && lane < 16) prefetch(x, place, length);
    if (thread < STAGES) shared->full[thread].init(1), shared->empty[thread].init(8 * CLUSTER);
    asm volatile("griddepcontrol.wait;" ::: "memory");
    for (int i = thread; i < 64 * CHUNKS; i += blockDim.x) shared->biases[i / 64][i % 64] = biases[i];
    sync_cluster();
    if (!RESIDENT && warpgroup == 2) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        if (thread == 256) stream_weights(blocks, rounds);
    } else {
        if (!RESIDENT) asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
        else if (thread < STAGES) fetch_weights(blocks[thread], thread);
        __syncwarp();

        float4 upper[D / 16], lower[D / 16];
        Mask kept[2];
        const auto pair = [&](Place of, int below) { return of.pair(own_row() + below, length); };
        const auto load_masks = [&](Place of) { kept[0] = mask[pair(of, 0)], kept[1] = mask[pair(of, 8)]; };
        const auto load_early = [&](Place of) {
            if (EARLY >= 1) load_row(upper, x + pair(of, 0) * D);
            if (EARLY == 2) load_row(lower, x + pair(of, 8) * D);
        };
        load_masks(place), load_early(place);

        int chunk = warpgroup * LAG, buffer = 0;
        Cursor stage;
        stage.skip(warpgroup * LAG);
#pragma unroll 1
        for (int round = 0; round < rounds; ++round) {
            uint4 z[D / 16];
            if (EARLY == 0) load_row(upper, x + pair(place, 0) * D);
            if (EARLY == 1) load_row(lower, x + pair(place, 8) * D);
            normalise(z, upper, false);
            if (EARLY == 0) load_row(lower, x + pair(place, 8) * D);
            normalise(z, lower, true);
            const float masks[2] = {kept[0] * (SHRINK / 2), kept[1] * (SHRINK / 2)};
            const Place next(min(tile + stride, tiles - 1), length);
            load_masks(next);

            float sums[64];
            const int prefetching = CHUNKS - 1 - RESIDENT - lane * AHEAD / 16;
            const auto compute = [&](int step) {
                if (step == prefetching && lane < 16 && tile + stride < tiles) prefetch(x, next, length);
                __syncwarp();
                project_chunk(sums, z, chunk, stage);
                if (REST && (warpgroup ? step == PERIOD - LAG - 1 && round + 1 < rounds : step == LAG - 1))
                    wake(1 - warpgroup);
            };
            const auto write = [&] {
                const int plane = (chunk / 2 * batches + place.batch) * H + chunk % 2 * 64;
                if (chunk == CHUNKS - 1) write_gate(gates[tile], sums);
                else write_side(sides, sums, masks, shared->outgoing[warpgroup][buffer ^= 1], place, plane);
                chunk = (chunk + 1) % CHUNKS;
            };

            if (REST && round + warpgroup) sleep(warpgroup);
#pragma unroll 1
            for (int step = 0; step < CHUNKS - 1; ++step) compute(step), write();
            // The last product frees z, so the next tile's loads can go ahead of its stores.
            compute(CHUNKS - 1), load_early(next), write();
            tile = min(tile + stride, tiles - 1), place = next, chunk = (chunk + REST) % CHUNKS;
            stage.skip(REST);
        }
        asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    }
    __syncwarp();
    sync_cluster();
}
"""

FINISH = r"""
struct Incoming {
    u16 mixed[H][TILE];
    Gate gate;
};

struct Shared {
    Block weights[D / 128][2];
    Incoming incoming[WARPGROUPS];
    float4 affine[H / 2];
    Barrier landed[WARPGROUPS], loaded;
};
extern __shared__ __align__(1024) Shared shared[];

__device__ void fetch(const TensorMap& mixed, const Gate& gate, Place place, int warpgroup) {
    constexpr u64 POLICY = SPARE_L2 ? EVICT_FIRST : EVICT_NORMAL;
    Incoming& to = shared->incoming[warpgroup];
    Barrier& landed = shared->landed[warpgroup];
    landed.arrive_expecting(sizeof(Incoming));
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;"
                 :: "r"(address(to.mixed)), "l"(&mixed), "r"(place.column), "r"(place.row),
                    "r"(place.batch * H), "r"(address(&landed)), "l"(POLICY) : "memory");
    copy_bulk(&to.gate, &gate, sizeof(Gate), landed, POLICY);
}

// Of a thread's 32 pairs of channels, the even ones are of its upper row.
__device__ __forceinline__ void normalise(uint4* y, const Incoming& incoming) {
    float2 values[32];
    float means[2] = {}, scales[2] = {};
#pragma unroll
    for (int step = 0; step < 8; ++step) {
        u32 halves[4];
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(halves[0]), "=r"(halves[1]), "=r"(halves[2]), "=r"(halves[3])
                     : "r"(address(incoming.mixed) + 2048 * step + own_line()) : "memory");
        for (int i = 0; i < 4; ++i) values[4 * step + i] = to_floats(halves[i]);
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) means[i % 2] += values[i].x + values[i].y;
    for (float& mean : means) mean = row_sum(mean) * (1.f / H);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
        float2& v = values[i];
        v = {v.x - means[i % 2], v.y - means[i % 2]};
        scales[i % 2] += v.x * v.x + v.y * v.y;
    }
    for (float& scale : scales)
        scale = rsqrtf(row_sum(scale) * (1.f / H) + EPSILON * SHRINK * SHRINK * SHRINK * SHRINK);
    const auto finish = [&](int i, u32 halves) {
        const float4 affine = shared->affine[i / 2 * 4 + threadIdx.x % 4];
        const float2 gate = to_floats(halves);
        return to_halves((values[i].x * scales[i % 2] * affine.x + affine.z) * gate.x,
                         (values[i].y * scales[i % 2] * affine.y + affine.w) * gate.y);
    };
#pragma unroll
    for (int i = 0; i < 32; i += 4) {
        const uint4 gate = incoming.gate.fragments[i / 4][threadIdx.x % 128];
        y[i / 4] = {finish(i, gate.x), finish(i + 1, gate.y), finish(i + 2, gate.z), finish(i + 3, gate.w)};
    }
}

__device__ __forceinline__ void write_row(float* out, const float* sums) {
#pragma unroll
    for (int i = 0; i < 64; i += 8)
        __stcs((float4*)out + i / 2 + threadIdx.x % 4, {sums[i], sums[i + 1], sums[i + 4], sums[i + 5]});
}

extern "C" __global__ __launch_bounds__(128 * WARPGROUPS, 1) void finish(
    const __grid_constant__ TensorMap mixed, const Gate* gates, const float* weight, const float* bias,
    const Block* blocks, float* out, int length, int tiles
) {
    const int thread = threadIdx.x, warpgroup = own_warpgroup(), stride = WARPGROUPS * gridDim.x;
    if (thread < WARPGROUPS) shared->landed[thread].init(1);
    if (thread < H / 2)
        shared->affine[thread] = {
            weight[2 * thread], weight[2 * thread + 1], bias[2 * thread], bias[2 * thread + 1]};
    if (thread == 0) {
        shared->loaded.init(1);
        shared->loaded.arrive_expecting(sizeof(shared->weights));
        copy_bulk(shared->weights, blocks + CHUNKS * D / 64, sizeof(shared->weights), shared->loaded);
    }
    __syncthreads();
    asm volatile("griddepcontrol.wait;" ::: "memory");
    const auto request = [&](int tile) {
        if (thread % 128 == 0 && tile < tiles) fetch(mixed, gates[tile], Place(tile, length), warpgroup);
        __syncwarp();
    };
    int tile = WARPGROUPS * blockIdx.x + warpgroup;
    request(tile);
    shared->loaded.wait(0);
    for (u32 lap = 0; tile < tiles; tile += stride, lap ^= 1) {
        uint4 y[H / 16];
        shared->landed[warpgroup].wait(lap);
        normalise(y, shared->incoming[warpgroup]);
        sync_warpgroup(warpgroup);
        request(tile + stride);
        const Place place(tile, length);
        float* const row = out + place.pair(own_row(), length) * D;
#pragma unroll 1
        for (int chunk = 0; chunk < D / 128; ++chunk) {
            float sums[64];
            multiply(sums, y, shared->weights[chunk][0], true);
            multiply(sums, y + 4, shared->weights[chunk][1], false);
            await_sums(sums);
            if (place.column + own_row() < length) write_row(row + 128 * chunk, sums);
            if (place.column + own_row() + 8 < length) write_row(row + 128 * chunk + 8 * D, sums + 2);
            __syncwarp();
        }
    }
}
"""

WGMMA = f"""
__device__ __forceinline__ void wgmma(float* d, uint4 a, unsigned long long b, int accumulate) {{
    asm volatile("{{ .reg .pred keep; setp.ne.b32 keep, %69, 0;"
                 "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16"
                 " {{{", ".join(f"%{i}" for i in range(64))}}},"
                 " {{%64, %65, %66, %67}}, %68, keep, 1, 1, 0; }}"
                 : {", ".join(f'"+f"(d[{i}])' for i in range(64))}
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(accumulate));
}}"""

_pack = CudaKernel(WGMMA + PRIMITIVES + PACK, "pack")
_project = CudaKernel(WGMMA + PRIMITIVES + PROJECT, "project")
_finish = CudaKernel(WGMMA + PRIMITIVES + FINISH, "finish")


def _planes(x: Tensor, *counts: int) -> Tensor:
    """Rows of the sequence's length, at addresses that TMA can take."""
    length = x.shape[1]
    return x.new_empty(*counts, triton.cdiv(length, 8) * 8, dtype=torch.float16)[..., :length]


def run(
    x: Tensor,
    mask: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    left_proj_weight: Tensor,
    right_proj_weight: Tensor,
    left_gate_weight: Tensor,
    right_gate_weight: Tensor,
    out_gate_weight: Tensor,
    to_out_norm_weight: Tensor,
    to_out_norm_bias: Tensor,
    to_out_weight: Tensor,
    rest: int = 2,
    ahead: int = 2,
) -> Tensor:
    batch, length, _, dim = x.shape
    tiles = batch * length * triton.cdiv(length, TILE)
    sms = torch.cuda.get_device_properties(x.device).multi_processor_count

    weights = left_proj_weight, right_proj_weight, left_gate_weight, right_gate_weight, out_gate_weight
    pointers = struct.pack("5Q", *(weight.data_ptr() for weight in weights))
    blocks, biases = x.new_empty(6 * HIDDEN * dim, dtype=torch.float16), x.new_empty(5 * HIDDEN)
    _pack[5 * HIDDEN + dim, 32](pointers, norm_weight, norm_bias, to_out_weight, blocks, biases, D=dim)

    # The same row of every channel lies together, so that a tile's stores fall on few pages.
    sides = _planes(x, length, 2 * batch * HIDDEN).transpose(0, 1)
    gates = blocks.new_empty(tiles, TILE, HIDDEN)
    cluster, threads, rest = (1, 256, 0) if dim == 128 else (2, 384, rest)
    _project[min(sms // cluster, triton.cdiv(tiles, 2 * cluster)) * cluster, threads](
        tensor_map(sides, (64, 1, TILE), swizzle=128),
        *(gates, x, mask, blocks, biases, batch, length, tiles),
        shared_bytes=195 * KIB,
        cluster=cluster,
        dependent=True,
        D=dim,
        CLUSTER=cluster,
        REST=rest,
        AHEAD=ahead,
        Mask="float" if mask.is_floating_point() else "long long",
    )

    left, right = sides.chunk(2)
    mixed, out = torch.bmm(left, right.mT, out=_planes(x, len(left), length)), torch.empty_like(x)

    warpgroups = min(4 if dim == 128 or tiles <= FEW_TILES else 2, (225 - dim // 4) // 32)
    _finish[min(sms, triton.cdiv(tiles, warpgroups)), 128 * warpgroups](
        tensor_map(mixed, (HIDDEN, 1, TILE), swizzle=128),
        *(gates, to_out_norm_weight, to_out_norm_bias, blocks, out, length, tiles),
        shared_bytes=(dim // 4 + 32 * warpgroups + 2) * KIB,
        dependent=True,
        D=dim,
        WARPGROUPS=warpgroups,
        SPARE_L2=tiles <= FEW_TILES,
    )
    return out
