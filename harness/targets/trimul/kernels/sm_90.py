"""The triangle update for Hopper: one pass before cuBLAS's batched product, and one after it.

In both, a warpgroup takes a tile of 64 pairs, and normalises it in the registers from which wgmma reads its
left operand. Above a width of 384 the first pass spills some of them.
"""

import struct

import torch
import triton
from torch import Tensor

from harness.cuda import CudaKernel, tensor_map

KNOBS = {
    "cluster": [1, 2],
    "ahead": [1, 2, 5],
    "finishers": [2, 4],
    "interleaved": [(False, False), (True, False), (False, True), (True, True)],
}

HIDDEN, TILE, KIB = 128, 64, 1024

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

__device__ void copy_bulk(void* to, const void* from, u32 bytes, Barrier& landed) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :: "r"(address(to)), "l"(from), "r"(bytes), "r"(address(&landed)) : "memory");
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
constexpr int STAGES = 10, BLOCKS = CHUNKS * D / 64;
constexpr bool RESIDENT = BLOCKS == STAGES;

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
};

__device__ void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The blocks of a cluster each fetch a part of the weights, for all.
__device__ void stream_weights(const Block* blocks, int rounds) {
    constexpr u32 PART = sizeof(Block) / CLUSTER;
    const int row = blockIdx.x % CLUSTER * 128 / CLUSTER;
    Cursor stage;
    for (int i = 0; i < (RESIDENT ? 1 : rounds) * BLOCKS; ++i, stage.advance()) {
        Barrier& full = shared->full[stage.at];
        shared->empty[stage.at].wait(stage.lap ^ 1);
        full.arrive_expecting(sizeof(Block));
        void* to = shared->weights[stage.at].values[row];
        const void* from = blocks[i % BLOCKS].values[row];
        if (CLUSTER == 1) copy_bulk(to, from, PART, full);
        else asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                          ".multicast::cluster [%0], [%1], %2, [%3], %4;"
                          :: "r"(address(to)), "l"(from), "r"(PART), "r"(address(&full)),
                             "h"(u16((1 << CLUSTER) - 1)) : "memory");
    }
}

__device__ void release(int stage) {
    if (!RESIDENT && threadIdx.x % 32 < CLUSTER) shared->empty[stage].arrive_in(threadIdx.x % 32);
}

// Four threads share a row. This one's values become the `lower` or upper half of its fragments.
__device__ __forceinline__ void normalise(uint4* z, const float* row, bool lower) {
    float4 x[D / 16];
    float sum = 0, squares = 0;
#pragma unroll
    for (int i = 0; i < D / 16; ++i) x[i] = __ldcs((const float4*)row + 4 * i + threadIdx.x % 4);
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
    for (int i = 0; i < D / 64; ++i, previous = stage.at, stage.advance()) {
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
        gate.fragments[i / 8][threadIdx.x % 128] = {pair(i), pair(i + 2), pair(i + 4), pair(i + 6)};
}

// A warpgroup that is left over in the last round repeats the last tile, to keep the weights moving.
extern "C" __global__ __launch_bounds__(384, 1) void project(
    const __grid_constant__ TensorMap sides, Gate* gates, const float* x, const Mask* mask,
    const Block* blocks, const float2* biases, int batches, int length, int tiles
) {
    if (threadIdx.x < STAGES) shared->full[threadIdx.x].init(1), shared->empty[threadIdx.x].init(8 * CLUSTER);
    asm volatile("griddepcontrol.wait;" ::: "memory");
    if (threadIdx.x < 64 * CHUNKS) shared->biases[threadIdx.x / 64][threadIdx.x % 64] = biases[threadIdx.x];
    sync_cluster();
    const int warpgroup = own_warpgroup(), stride = 2 * gridDim.x, lane = threadIdx.x % 32;
    const int rounds = (tiles - 2 * (blockIdx.x - blockIdx.x % CLUSTER) + stride - 1) / stride;
    if (warpgroup == 2) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        if (threadIdx.x == 256) stream_weights(blocks, rounds);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
        Cursor stage;
        for (int round = 0; round < rounds; ++round) {
            const int tile = min(round * stride + 2 * blockIdx.x + warpgroup, tiles - 1);
            const Place place(tile, length);
            uint4 z[D / 16];
            float masks[2];
#pragma unroll
            for (int lower = 0; lower < 2; ++lower) {
                const u64 pair = place.pair(own_row() + 8 * lower, length);
                masks[lower] = mask[pair] * (SHRINK / 2);
                normalise(z, x + pair * D, lower);
            }
            // Each of 16 lanes has L2 fetch a row of the next tile, during one of the last AHEAD chunks.
            const u64 next = Place(tile + stride, length).pair(threadIdx.x % 128 / 32 * 16 + lane, length);
            const int due = tile + stride < tiles && lane < 16 ? CHUNKS - 1 - lane * AHEAD / 16 : -1;
#pragma unroll 1
            for (int chunk = 0; chunk < CHUNKS; ++chunk) {
                if (chunk == due)
                    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                                 :: "l"(x + next * D), "n"(4 * D));
                __syncwarp();
                float sums[64];
                project_chunk(sums, z, chunk, stage);
                const int plane = (chunk / 2 * batches + place.batch) * H + chunk % 2 * 64;
                if (chunk == 4) write_gate(gates[tile], sums);
                else write_side(sides, sums, masks, shared->outgoing[warpgroup][chunk % 2], place, plane);
            }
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
    Incoming& to = shared->incoming[warpgroup];
    Barrier& landed = shared->landed[warpgroup];
    landed.arrive_expecting(sizeof(Incoming));
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];"
                 :: "r"(address(to.mixed)), "l"(&mixed), "r"(place.column), "r"(place.row),
                    "r"(place.batch * H), "r"(address(&landed)) : "memory");
    copy_bulk(&to.gate, &gate, sizeof(Gate), landed);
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


def _planes(x: Tensor, count: int, interleaved: bool) -> Tensor:
    """Square matrices whose rows TMA can address. Interleaved, the same row of each lies together."""
    length = x.shape[1]
    sizes = (length, count) if interleaved else (count, length)
    planes = x.new_empty(*sizes, triton.cdiv(length, 8) * 8, dtype=torch.float16)[..., :length]
    return planes.transpose(0, 1) if interleaved else planes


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
    cluster: int = 2,
    ahead: int = 2,
    finishers: int = 4,
    interleaved: tuple[bool, bool] = (False, False),
) -> Tensor:
    batch, length, _, dim = x.shape
    tiles = batch * length * triton.cdiv(length, TILE)
    sms = torch.cuda.get_device_properties(x.device).multi_processor_count

    weights = left_proj_weight, right_proj_weight, left_gate_weight, right_gate_weight, out_gate_weight
    pointers = struct.pack("5Q", *(weight.data_ptr() for weight in weights))
    blocks, biases = x.new_empty(6 * HIDDEN * dim, dtype=torch.float16), x.new_empty(5 * HIDDEN)
    _pack[5 * HIDDEN + dim, 32](pointers, norm_weight, norm_bias, to_out_weight, blocks, biases, D=dim)

    sides, gates = _planes(x, 2 * batch * HIDDEN, interleaved[0]), blocks.new_empty(tiles, TILE, HIDDEN)
    _project[min(sms // cluster, triton.cdiv(tiles, 2 * cluster)) * cluster, 384](
        tensor_map(sides, (64, 1, TILE), swizzle=128),
        *(gates, x, mask, blocks, biases, batch, length, tiles),
        shared_bytes=195 * KIB,
        cluster=cluster,
        dependent=True,
        D=dim,
        CLUSTER=cluster,
        AHEAD=ahead,
        Mask="float" if mask.is_floating_point() else "long long",
    )

    left, right = sides.chunk(2)
    mixed, out = torch.bmm(left, right.mT, out=_planes(x, len(left), interleaved[1])), torch.empty_like(x)

    warpgroups = min(finishers, (225 - dim // 4) // 32)
    _finish[min(sms, triton.cdiv(tiles, warpgroups)), 128 * warpgroups](
        tensor_map(mixed, (HIDDEN, 1, TILE), swizzle=128),
        *(gates, to_out_norm_weight, to_out_norm_bias, blocks, out, length, tiles),
        shared_bytes=(dim // 4 + 32 * warpgroups + 2) * KIB,
        dependent=True,
        D=dim,
        WARPGROUPS=warpgroups,
    )
    return out
