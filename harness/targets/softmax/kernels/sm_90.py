"""Softmax that reads each row once, into the registers of a warp, a block or a cluster of blocks.

The row stays packed as bfloat16 and its exponentials are taken twice. That leaves room for several blocks on
a multiprocessor, so that some load while others store. Warps meet once, to trade their maxima and sums.
"""

import torch
import triton
from torch import Tensor

from harness.cuda import CudaKernel

# Vectors for a thread, threads for a block before its row is split, and whether x leaves the caches first.
KNOBS = {
    "PLAN": [
        (8, 256, True),
        (8, 256, False),
        (4, 256, True),
        (4, 512, False),
        (8, 512, True),
        (2, 512, True),
        (16, 256, True),
    ]
}

SOURCE = r"""
constexpr int WARPS = THREADS / 32, PARTS = CLUSTER * WARPS;
constexpr float LOG2E = 1.44269504f;
constexpr float LOWEST = -3.4e38f;  // Finite, so that a stretch of -inf makes no NaN.
constexpr unsigned PADDING = 0xff80ff80;  // -inf, twice.

union Vector {
    uint4 bits;
    unsigned pairs[4];
};

// A part of a row: its maximum, and the sum of its exponentials relative to that.
struct alignas(8) Part {
    float peak, mass;
};

__device__ float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ float relative(float x, float peak) { return power_of_two((x - peak) * LOG2E); }

__device__ unsigned pair_max(unsigned a, unsigned b) {
    asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

__device__ unsigned pack(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

__device__ float low(unsigned pair) { return __uint_as_float(__byte_perm(pair, 0, 0x1044)); }
__device__ float high(unsigned pair) { return __uint_as_float(__byte_perm(pair, 0, 0x3244)); }

// The same by other instructions, or the compiler would keep the first pass's floats, and spill them.
__device__ float low_again(unsigned pair) { return __uint_as_float(pair << 16); }
__device__ float high_again(unsigned pair) { return __uint_as_float(pair & 0xffff0000); }

__device__ float warp_max(float x) {
    for (int distance = 16; distance; distance /= 2) x = fmaxf(x, __shfl_xor_sync(~0u, x, distance));
    return x;
}

__device__ float warp_sum(float x) {
    for (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(~0u, x, distance);
    return x;
}

// Every warp of a row posts its part to every block of that row.
struct Mailbox {
    Part parts[PARTS];
    unsigned long long barrier;

    __device__ void open() {
        if (threadIdx.x == 0) {
            asm volatile(
                "mbarrier.init.shared::cta.b64 [%0], 1;"
                "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                "fence.mbarrier_init.release.cluster;"
                :: "r"(local(&barrier)), "n"(PARTS * 8) : "memory");
        }
        __syncwarp();
        asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
    }

    __device__ void trade(Part own, int warp, int lane) {
        if constexpr (CLUSTER == 1) {
            if (lane == 0) parts[warp] = own;
            __syncthreads();
        } else {
            asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
            if (lane < CLUSTER) {
                asm volatile(
                    "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];"
                    :: "r"(remote(parts + warp, lane)), "f"(own.peak), "f"(own.mass),
                       "r"(remote(&barrier, lane)) : "memory");
            }
            for (unsigned full = 0; !full;) {
                asm volatile(
                    "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0;"
                    "selp.u32 %0, 1, 0, p; }"
                    : "=r"(full) : "r"(local(&barrier)) : "memory");
            }
        }
    }

    __device__ Part total(int lane) const {
        float peak = LOWEST, mass = 0;
        for (int i = 0; i < PARTS; i += 32) {
            if (i + lane < PARTS) peak = fmaxf(peak, parts[i + lane].peak);
        }
        peak = warp_max(peak);
        for (int i = 0; i < PARTS; i += 32) {
            if (i + lane < PARTS) mass += parts[i + lane].mass * relative(parts[i + lane].peak, peak);
        }
        return {peak, warp_sum(mass)};
    }

    __device__ static unsigned local(const void* pointer) { return __cvta_generic_to_shared(pointer); }

    __device__ static unsigned remote(const void* pointer, int block) {
        unsigned address;
        asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(local(pointer)), "r"(block));
        return address;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS * ROWS, RESIDENT)
softmax(const unsigned short* __restrict__ x, unsigned short* __restrict__ out, int rows) {
    __shared__ Mailbox mailbox;
    const long long row = blockIdx.x / CLUSTER * ROWS + threadIdx.y, begin = row * COLUMNS;
    if (ROWS > 1 && row >= rows) return;
    const int block = blockIdx.x % CLUSTER, lane = threadIdx.x % 32;
    if constexpr (CLUSTER > 1) mailbox.open();

    // A row is aligned vectors of 8, between two ragged edges of which a thread takes at most one value.
    const int head = -begin & 7, vectors = max(COLUMNS - head, 0) / 8;
    const int edge = threadIdx.x < head ? threadIdx.x : threadIdx.x + 8 * vectors;
    const bool has_edge = COLUMNS % 8 && block == 0 && edge < COLUMNS;

    // Counting from the start of a cache line keeps each warp's accesses to whole lines.
    const int first = block * VECTORS * THREADS + threadIdx.x - ((begin + head) / 8 & 7);
    const auto inside = [&](int i) { return unsigned(first + i * THREADS) < vectors; };
    const uint4* source = reinterpret_cast<const uint4*>(x + begin + head) + first;
    uint4* destination = reinterpret_cast<uint4*>(out + begin + head) + first;

    Vector held[VECTORS];
    #pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
        held[i].bits = {PADDING, PADDING, PADDING, PADDING};
        if (inside(i)) held[i].bits = STREAM ? __ldcs(source + i * THREADS) : __ldg(source + i * THREADS);
    }
    const unsigned stray = has_edge ? x[begin + edge] : PADDING;

    unsigned peaks = PADDING;
    #pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
        for (int j = 0; j < 4; ++j) peaks = pair_max(peaks, held[i].pairs[j]);
    }
    const float peak = warp_max(fmaxf(fmaxf(low(peaks), high(peaks)), fmaxf(low(stray), LOWEST)));

    float mass = COLUMNS % 8 ? relative(low(stray), peak) : 0;
    #pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
        for (int j = 0; j < 4; ++j) {
            mass += relative(low(held[i].pairs[j]), peak) + relative(high(held[i].pairs[j]), peak);
        }
    }

    Part whole = {peak, warp_sum(mass)};
    if constexpr (PARTS > 1) {
        mailbox.trade(whole, block * WARPS + threadIdx.x / 32, lane);
        whole = mailbox.total(lane);
    }

    const float shift = -__log2f(whole.mass);
    const auto probability = [&](float value) { return power_of_two((value - whole.peak) * LOG2E + shift); };
    #pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
        for (int j = 0; j < 4; ++j) {
            unsigned& pair = held[i].pairs[j];
            pair = pack(probability(low_again(pair)), probability(high_again(pair)));
        }
        if (inside(i)) destination[i * THREADS] = held[i].bits;
    }
    if (has_edge) out[begin + edge] = pack(probability(low(stray)), 0);
}
"""
_softmax = CudaKernel(SOURCE, "softmax")


def run(x: Tensor, PLAN: tuple[int, int, bool] = (8, 256, False)) -> Tensor:
    (rows, columns), out = x.shape, torch.empty_like(x)
    per_thread, per_block, stream = PLAN

    # A row that starts within a cache line skips up to 7 vectors.
    vectors = columns // 8 + (7 if columns % 64 else 0)
    cluster = min(triton.next_power_of_2(triton.cdiv(vectors, per_thread * per_block)), 8)
    threads = min(32 * triton.cdiv(vectors, 32 * per_thread * cluster), 1024)
    per_thread = triton.cdiv(vectors, threads * cluster)
    block_rows = 4 if threads * cluster == 32 else 1
    resident_warps = 4 * (512 // (4 * per_thread + 32))  # The vectors, and 32 registers to work in.

    _softmax[triton.cdiv(rows, block_rows) * cluster, (threads, block_rows)](
        x.clone() if x.storage_offset() % 8 else x,
        out,
        rows,
        cluster=cluster,
        COLUMNS=columns,
        CLUSTER=cluster,
        THREADS=threads,
        ROWS=block_rows,
        VECTORS=per_thread,
        RESIDENT=max(32 * resident_warps // (threads * block_rows), 1),
        STREAM=stream,
    )
    return out
