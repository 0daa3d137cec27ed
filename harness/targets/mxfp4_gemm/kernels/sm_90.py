"""An MXFP4 linear layer for Hopper, in one warp-specialised launch.

The weights are decoded into wgmma's register operand and the tokens are its N side, so a tile can be as
short as eight tokens. With many tiles, blocks are persistent. With few, K is split over a block's warpgroups
and a cluster's blocks, whose sums meet in shared memory.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from triton import cdiv, next_power_of_2

from harness.cuda import CudaKernel, tensor_map

KNOBS = {"choice": [0, 1, 2, 3, 4, 5]}
"""Which tiling to take, counting from the one that `_cycles` expects to be fastest."""


class Tiling(NamedTuple):
    """A slab is 64 weight rows, and a step 64 columns."""

    height: int  # tokens in a tile
    slabs: int  # slabs in a tile
    parts: int  # warpgroups of a block that share a slab's steps
    splits: int  # blocks that share a tile's steps
    depth: int  # steps in a stage, for each warpgroup


TILINGS = [
    Tiling(16, 1, 4, 1, 2),
    Tiling(16, 1, 5, 1, 1),
    Tiling(16, 2, 2, 2, 2),
    Tiling(16, 3, 2, 4, 1),
    Tiling(64, 2, 2, 2, 1),
    Tiling(64, 3, 1, 1, 3),
    Tiling(64, 3, 1, 1, 1),
    Tiling(128, 2, 1, 1, 1),
    Tiling(128, 3, 1, 2, 1),
    Tiling(128, 4, 1, 1, 1),
    Tiling(128, 4, 1, 2, 1),
    Tiling(176, 3, 1, 1, 1),
    Tiling(192, 3, 1, 1, 1),
    Tiling(256, 2, 1, 1, 1),
]
SHARED_BYTES, BLOCK_BYTES = 227 * 1024, 64 * 34

PRIMITIVES = r"""
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

struct alignas(64) TensorMap { char bytes[128]; };

__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
__device__ u32 rotate(u32 word, int right) { return __funnelshift_r(word, word, right); }
__device__ u32 address(const void* shared) { return __cvta_generic_to_shared(shared); }
__device__ void sync_warpgroup(int id) { asm volatile("bar.sync %0, 128;" :: "r"(id + 1) : "memory"); }
__device__ void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map)); }

__device__ u32 address_in(int rank, const void* shared) {
    u32 remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address(shared)), "r"(rank));
    return remote;
}

__device__ bool elected() {
    u32 chosen;
    asm volatile("{ .reg .pred one; elect.sync _|one, 0xFFFFFFFF; selp.b32 %0, 1, 0, one; }" : "=r"(chosen));
    return chosen;
}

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
    __device__ void wait(u32 parity) {
        asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
                     "@!done bra again; }" :: "r"(address(this)), "r"(parity) : "memory");
    }
};

__device__ void load_bytes(void* to, const void* from, u32 bytes, Barrier& landed) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :: "r"(address(to)), "l"(from), "r"(bytes), "r"(address(&landed)) : "memory");
}

__device__ void load_box(void* to, const TensorMap& from, int token, int step, Barrier& landed) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];"
                 :: "r"(address(to)), "l"(&from), "r"(0), "r"(token), "r"(step), "r"(address(&landed))
                 : "memory");
}

__device__ void store_box(const TensorMap& to, int column, int token, const void* from) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                 "cp.async.bulk.commit_group;"
                 :: "l"(&to), "r"(column), "r"(token), "r"(address(from)) : "memory");
}

__device__ void await_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

__device__ void send(int rank, float4* to, float4 value, Barrier& landed) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
                 " [%0], {%1, %2, %3, %4}, [%5];"
                 :: "r"(address_in(rank, to)), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w),
                    "r"(address_in(rank, &landed)) : "memory");
}

__device__ u32 to_bfloat16_pair(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
"""

PRODUCT = r"""
// One step of one slab. Each thread's codes are its own wgmma fragments: see `prepare`.
struct Block {
    uint4 codes[128];
    u32 scales[32];
};

constexpr int WARPGROUPS = SLABS * PARTS, SPAN = PARTS * DEPTH, SHARERS = PARTS * SPLITS;
constexpr int ROUNDS = ceil_div(ALL_STEPS, SPAN * SPLITS), TILES_ACROSS = ceil_div(ALL_SLABS, SLABS);

// A block writes out every SPLITS-th slab of its tile. The slab's other sharers send their sums to its inbox.
constexpr int OWNED = ceil_div(SLABS, SPLITS), INBOX = (SHARERS - 1) * HEIGHT * 16;
constexpr int STAGE_BYTES = SPAN * (HEIGHT * 128 + SLABS * sizeof(Block));
constexpr int ROOM = (SHARED_BYTES - 1024 - OWNED * (HEIGHT * 128 + INBOX * 16)) / STAGE_BYTES;
constexpr int STAGES = ROOM < 12 ? ROOM : 12;  // No more than warps, which each set one up.

struct Shared {
    uint4 tokens[STAGES][SPAN][HEIGHT][8], results[OWNED][HEIGHT][8];
    Block weights[STAGES][SLABS][SPAN];
    float4 inbox[OWNED][INBOX ? INBOX : 1];
    Barrier full[STAGES], empty[STAGES], delivered[OWNED];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && STAGES >= 3 && WARPGROUPS >= 2);
extern __shared__ __align__(1024) Shared shared[];

// A place in the ring of stages, and the parity of the lap.
struct Cursor {
    int at = 0, lap = 0;

    __device__ void advance() {
        if (++at == STAGES) at = 0, lap ^= 1;
    }
};

__device__ int rank() { return blockIdx.x % SPLITS; }

// Steps past the end of K meet tokens that TMA fills with zeros, and slabs past the end are never written.
__device__ void produce(const TensorMap& x, const Block* blocks, int tiles) {
    Cursor stage;
    for (int tile = blockIdx.x / SPLITS; tile < tiles; tile += gridDim.x / SPLITS) {
#pragma unroll 1
        for (int round = 0; round < ROUNDS; ++round, stage.advance()) {
            shared->empty[stage.at].wait(stage.lap ^ 1);
            if (elected()) {
                const int step = (rank() * ROUNDS + round) * SPAN;
                Barrier& full = shared->full[stage.at];
                full.arrive_expecting(STAGE_BYTES);
                for (int i = 0; i < SLABS; ++i) {
                    const int slab = min(tile % TILES_ACROSS * SLABS + i, ALL_SLABS - 1);
                    const Block* from = blocks + (slab * ALL_STEPS + step);
                    load_bytes(shared->weights[stage.at][i], from, SPAN * sizeof(Block), full);
                }
                load_box(shared->tokens[stage.at], x, tile / TILES_ACROSS * HEIGHT, step, full);
            }
        }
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

// Starts the product of 32 columns, for a thread's two rows, and waits for the one before.
__device__ __forceinline__ void multiply_group(float* sums, u32 upper, u32 lower, u32 exponents, u64 tokens) {
    u32 weights[8];
    const u32 scales = exponents & 0x7F807F80;
    decode(weights, upper, scales), decode(weights + 1, lower, scales >> 16);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    wgmma(sums, weights, tokens), wgmma(sums, weights + 4, tokens + 2);
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

__device__ __forceinline__ void multiply(float* sums, Cursor& stage, int slab, int part, int thread) {
    constexpr u64 SWIZZLED_ROWS = 0x4000004000010000;
    int held = -1;
    const auto release = [&] { if (held >= 0 && thread % 32 == 0) shared->empty[held].arrive(); };
#pragma unroll 1
    for (int round = 0; round < ROUNDS; ++round, stage.advance()) {
        shared->full[stage.at].wait(stage.lap);
        const u64 tokens = SWIZZLED_ROWS | address(shared->tokens[stage.at][part * DEPTH]) >> 4 & 0x3FFF;
        uint4 codes[DEPTH];
        u32 scales[DEPTH];
#pragma unroll
        for (int i = 0; i < DEPTH; ++i) {
            const Block& block = shared->weights[stage.at][slab][part * DEPTH + i];
            codes[i] = block.codes[thread], scales[i] = block.scales[thread / 4];
        }
#pragma unroll
        for (int i = 0; i < DEPTH; ++i) {
            multiply_group(sums, codes[i].x, codes[i].z, scales[i] << 7, tokens + 8 * HEIGHT * i);
            if (i == 0) release(), held = stage.at;
            multiply_group(sums, codes[i].y, codes[i].w, scales[i] >> 1, tokens + 8 * HEIGHT * i + 4);
        }
    }
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    for (int i = 0; i < HEIGHT / 2; ++i) asm volatile("" : "+f"(sums[i]));
    release();
}

// Returns whether this warpgroup ends up with the slab's total. A block that shares has only one tile.
__device__ __forceinline__ bool merge(float* sums, int slab, int part, int thread) {
    if (SPLITS > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
    const int owner = slab % SPLITS, sharer = (rank() + SPLITS - owner) % SPLITS * PARTS + part;
    float4* const inbox = shared->inbox[slab / SPLITS] + thread;
    Barrier& delivered = shared->delivered[slab / SPLITS];
    if (sharer > 0) {
#pragma unroll
        for (int i = 0; i < HEIGHT / 2; i += 4) {
            float4* const to = inbox + (sharer - 1) * HEIGHT * 16 + 32 * i;
            const float4 four = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
            if (owner == rank()) *to = four;
            else send(owner, to, four, delivered);
        }
        if (owner == rank()) delivered.arrive();
        return false;
    }
    delivered.wait(0);
#pragma unroll
    for (int at = 0; at < INBOX; at += 128) {
        const float4 four = inbox[at];
        const int i = at / 32 % (HEIGHT / 2);
        sums[i] += four.x, sums[i + 1] += four.y, sums[i + 2] += four.z, sums[i + 3] += four.w;
    }
    return true;
}

// Turns a warpgroup's sums into a row for each token, in TMA's swizzle.
__device__ __forceinline__ void transpose(uint4 (*rows)[8], const float* sums, float2 factor, int thread) {
    const u32 to = address(&rows[thread % 8][(thread / 32 * 2 + thread / 8 % 2) ^ thread % 8]);
#pragma unroll
    for (int i = 0; i < HEIGHT / 2; i += 4)
        asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
                     :: "r"(to + 256 * i), "r"(to_bfloat16_pair(sums[i] * factor.x, sums[i + 1] * factor.x)),
                        "r"(to_bfloat16_pair(sums[i + 2] * factor.y, sums[i + 3] * factor.y)) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__
void consume(const TensorMap& out, const float2* factors, int tiles, int slab, int part, int thread) {
    Cursor stage;
    for (int tile = blockIdx.x / SPLITS; tile < tiles; tile += gridDim.x / SPLITS) {
        const int place = tile % TILES_ACROSS * SLABS + slab;
        const float2 factor = factors[min(place, ALL_SLABS - 1) * 32 + thread / 4];
        float sums[HEIGHT / 2] = {};
        multiply(sums, stage, slab, part, thread);
        if constexpr (SHARERS > 1) {
            if (!merge(sums, slab, part, thread)) return;
        } else {
            await_stores();
            sync_warpgroup(slab);
        }
        transpose(shared->results[slab / SPLITS], sums, factor, thread);
        sync_warpgroup(slab);
        if (thread == 0 && place < ALL_SLABS)
            store_box(out, 64 * place, tile / TILES_ACROSS * HEIGHT, shared->results[slab / SPLITS]);
        if (SHARERS > 1) break;
    }
    await_stores();
}

extern "C" __global__ __launch_bounds__(128 * (WARPGROUPS + 1), 1) void product(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap out, const Block* blocks,
    const float2* factors, int tiles
) {
    const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0), warpgroup = warp / 4;
    if (elected()) {
        if (warp == 4 * WARPGROUPS) prefetch(x), prefetch(out);
        if (warp < STAGES) shared->full[warp].init(1), shared->empty[warp].init(4 * WARPGROUPS);
        if (SHARERS > 1 && warp < OWNED) {
            shared->delivered[warp].init(128 * (PARTS - 1) + 1);
            shared->delivered[warp].arrive_expecting((SHARERS - PARTS) * HEIGHT * 256);
        }
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncthreads();
    if (SPLITS > 1) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");

    // Tall tiles need more than an even share of the registers.
    constexpr int MANY = WARPGROUPS == 4 ? 112 : WARPGROUPS == 3 ? 160 : 232;
    if (warpgroup < WARPGROUPS) {
        if constexpr (HEIGHT >= 128) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(MANY));
        consume(out, factors, tiles, warpgroup % SLABS, warpgroup / SLABS, threadIdx.x % 128);
    } else {
        if constexpr (HEIGHT >= 128) asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
        if (warp % 4 == 0) produce(x, blocks, tiles);
        if (SPLITS > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
    }
}
"""


@cache
def _kernel(height: int) -> CudaKernel:
    """PTX names each register of the sums, so every height needs a wgmma of its own."""
    operands = [f"%{i}" for i in range(height // 2 + 5)]
    sums, weights, tokens = ", ".join(operands[:-5]), ", ".join(operands[-5:-1]), operands[-1]
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(height // 2))
    wgmma = f"""
__device__ __forceinline__ void wgmma(float* d, const u32* a, u64 b) {{
    asm volatile("wgmma.mma_async.sync.aligned.m64n{height}k16.f32.bf16.bf16"
                 " {{{sums}}}, {{{weights}}}, {tokens}, 1, 1, 1, 0;"
                 : {outputs} : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}}"""
    return CudaKernel(PRIMITIVES + wgmma + PRODUCT, "product")


def _cycles(tiling: Tiling, tokens: int, all_slabs: int, all_steps: int, sms: int) -> float:
    """A rough time, good enough to rank tilings by."""
    height, slabs, parts, splits, depth = tiling
    # Not every SM can be part of a cluster of four.
    slots = sms // splits - 3 * (splits == 4)
    waves = cdiv(cdiv(tokens, height) * cdiv(all_slabs, slabs), max(1, slots))
    steps = cdiv(all_steps, parts * depth * splits) * parts * depth
    multiplying = slabs * (max(2 * height, 80) + 16 + 32 / depth / (slabs * parts))
    loading = (128 * height + BLOCK_BYTES * slabs) / 160
    merging = (parts > 1) * 200 + (splits > 1) * (800 + 4 * height * slabs)
    return float(waves * (steps * (multiplying + loading) + merging))


@cache
def _ranked(tokens: int, slabs: int, steps: int, sms: int) -> list[Tiling]:
    tallest = max(8, next_power_of_2(tokens))
    tilings = sorted({tiling._replace(height=min(tiling.height, tallest)) for tiling in TILINGS})
    return sorted(tilings, key=lambda tiling: _cycles(tiling, tokens, slabs, steps, sms))


def prepare(blocks: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, int]:
    """The weights as `Block`s, ordered (slab, step); a factor for each row; and the count of rows."""
    rows, groups = scales.shape
    slabs, steps = cdiv(rows, 64), cdiv(groups, 2)
    blocks = pad(blocks, (0, groups % 2 * 16, 0, -rows % 64))
    scales = pad(scales, (0, groups % 2, 0, -rows % 64))

    # A slab's row is (warp, half, quad) = (4, 2, 8), and a step's byte is (group, slot, thread) = (2, 4, 4).
    # A word holds the four slots, and a block's words are ordered (warp, quad, thread, half, group).
    slots = blocks.view(slabs, 4, 2, 8, steps, 2, 4, 4).permute(6, 0, 4, 1, 3, 7, 2, 5)
    places = ((6, 7, 8, 15), (2, 3, 4, 11), (12, 13, 14, 21), (0, 9, 10, 17))
    words = torch.zeros(slots.shape[1:], dtype=torch.int32, device=blocks.device)
    byte = torch.arange(256, dtype=torch.int32, device=blocks.device)
    for slot, bits in zip(slots, places, strict=True):
        spread = torch.stack([(byte >> i & 1) << (bits[i % 4] + i // 4 * 16) % 32 for i in range(8)])
        words |= spread.sum(0, dtype=torch.int32)[slot.int()]

    # Scales take up the codes' 2^-126. What would then overflow is left for the epilogue to apply.
    excess = (scales.amax(1, keepdim=True).int() - 128).clamp(min=0)
    exponents = (scales.int() + 126 - excess).byte().view(slabs, 4, 2, 8, steps, 2).permute(0, 4, 1, 3, 2, 5)
    packed = torch.cat((words.view(-1, 512), exponents.reshape(-1, 128).view(torch.int32)), 1)
    factors = torch.exp2(excess.float()).view(slabs, 4, 2, 8).transpose(2, 3).reshape(slabs, 64)
    overrun = max(tiling.parts * tiling.splits * tiling.depth for tiling in TILINGS) - 1
    return pad(packed, (0, 0, 0, overrun)), factors, rows


def run(weights: tuple[Tensor, Tensor, int], x: Tensor, choice: int = 0) -> Tensor:
    blocks, factors, n = weights
    (m, k), all_slabs = x.shape, len(factors)
    all_steps, sms = cdiv(k, 64), torch.cuda.get_device_properties(x.device).multi_processor_count
    height, slabs, parts, splits, depth = _ranked(m, all_slabs, all_steps, sms)[choice]
    tiles = cdiv(m, height) * cdiv(all_slabs, slabs)

    # TMA needs whole steps of x, and rows of out that are a multiple of 16 bytes.
    x = pad(x, (0, 32)) if k % 64 else x.contiguous()
    out = x.new_empty(m, n + -n % 8)
    grid = tiles * splits if parts * splits > 1 else min(tiles, sms)
    _kernel(height)[grid, 128 * (slabs * parts + 1)](
        tensor_map(x.view(m, all_steps, 64).transpose(0, 1), (parts * depth, height, 64), swizzle=128),
        tensor_map(out, (height, 64), swizzle=128),
        blocks,
        factors,
        tiles,
        shared_bytes=SHARED_BYTES,
        cluster=splits,
        ALL_SLABS=all_slabs,
        ALL_STEPS=all_steps,
        HEIGHT=height,
        SLABS=slabs,
        PARTS=parts,
        SPLITS=splits,
        DEPTH=depth,
        SHARED_BYTES=SHARED_BYTES,
    )
    return out[:, :n].contiguous()
