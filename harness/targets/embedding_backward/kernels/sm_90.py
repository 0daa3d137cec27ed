"""An embedding table's gradient: a counting sort of the tokens, then a gather that writes each row once.

In the sort, each block owns a range of the vocabulary and reads every id, so no block waits for another. The
gather cuts the sorted order into equal windows. A row with more tokens than a window is hot: its windows add
to a float32 slot, and the last to arrive rounds it. Their order varies, and with it the last bit.
"""

import torch
from torch import Tensor
from triton import cdiv

from harness.cuda import CudaKernel

KNOBS = {"window": [0, 16, 32, 64]}
"""The tokens that a warp sums. With 0, the shape decides."""
LISTED = 12288
"""The tokens that an owner can list in shared memory. With more, it reads the ids again."""
SPARE_BLOCKS = 68
"""The multiprocessors of an H100 that 64 owners leave free."""

SORT = r"""
extern "C" __global__ void __launch_bounds__(1024, 1)
owner_sort(const long long* __restrict__ ids, int4* entries, unsigned char* flags, float* sums, uint4* out,
           const uint4* grad) {
    constexpr int PER = (RANGE + 1023) / 1024;
    constexpr int PADDED = PER * 1024;
    constexpr int LOADS = (TOKENS + 2047) / 2048 < 8 ? (TOKENS + 2047) / 2048 : 8;
    constexpr unsigned FULL = 0xffffffffu;
    extern __shared__ int dyn[];
    __shared__ int n_list, n_below, n_hot, warp_total[32];
    int* cur = dyn;
    int* hot = dyn + PADDED;
    int* st = dyn + 2 * PADDED;
    unsigned* list = (unsigned*)(dyn + 3 * PADDED + 32);
    const int tid = threadIdx.x, lane = tid & 31, warp = tid >> 5, block = blockIdx.x;

    asm volatile("griddepcontrol.launch_dependents;");

    if (block >= OWNERS) {
        // While the sort runs, spare multiprocessors bring the start of grad into L2 and zero the first rows.
        // Waiting for each round of loads keeps the memory queues short for the sort.
        constexpr int ZEROS = (int)((long long)ZEROED * (WIDTH / 8));
        constexpr int MOST = ZEROS > (int)FETCH ? ZEROS : (int)FETCH;
        const int step = (int)(gridDim.x - OWNERS) * 1024;
        unsigned seen = 0;
        #pragma unroll 1
        for (int i = (block - OWNERS) * 1024 + tid; i < MOST; i += 3 * step) {
            uint4 v[3];
            #pragma unroll
            for (int k = 0; k < 3; k++) {
                v[k] = make_uint4(0, 0, 0, 0);
                if (i + k * step < (int)FETCH)
                    asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
                                 : "=r"(v[k].x), "=r"(v[k].y), "=r"(v[k].z), "=r"(v[k].w)
                                 : "l"(grad + i + k * step) : "memory");
            }
            #pragma unroll
            for (int k = 0; k < 3; k++)
                if (i + k * step < ZEROS) out[i + k * step] = make_uint4(0, 0, 0, 0);
            #pragma unroll
            for (int k = 0; k < 3; k++) seen ^= v[k].x ^ v[k].y ^ v[k].z ^ v[k].w;
        }
        // This keeps the loads alive. Nothing reads the spare flag.
        if (seen == 0x9e3779b9u) flags[VOCAB] = 1;
        return;
    }

    {
        const long long at = ((long long)tid * OWNERS + block) * 8;
        if (at < TOKENS) asm volatile("prefetch.global.L2 [%0];" :: "l"(ids + at));
    }
    const int lo = block * RANGE;
    #pragma unroll
    for (int k = 0; k < PER; k++) cur[k * 1024 + tid] = 0;
    if (tid == 0) { n_list = 0; n_below = 0; n_hot = 0; }
    __syncthreads();

    // Scan every id: count those below the range, and list those in it.
    int below = 0;
    #pragma unroll 1
    for (int t0 = 0; t0 < TOKENS; t0 += LOADS * 2048) {
        int d[2 * LOADS];
        #pragma unroll
        for (int j = 0; j < LOADS; j++) {
            const int t = t0 + j * 2048 + tid * 2;
            int x = 0x7fffffff, y = 0x7fffffff;
            if (TOKENS % (LOADS * 2048) == 0 || t + 1 < TOKENS) {
                const int4 q = __ldg((const int4*)(ids + t));
                x = q.x;
                y = q.z;
            } else if ((TOKENS & 1) && t < TOKENS) {
                x = (int)ids[t];
            }
            d[2 * j] = x;
            d[2 * j + 1] = y;
        }
        int n = 0;
        #pragma unroll
        for (int j = 0; j < 2 * LOADS; j++) {
            d[j] -= lo;
            below += (int)((unsigned)d[j] >> 31);
            n += (unsigned)d[j] < (unsigned)RANGE ? 1 : 0;
        }
        int inc = n;
        #pragma unroll
        for (int o = 1; o < 32; o <<= 1) {
            const int up = __shfl_up_sync(FULL, inc, o);
            if (lane >= o) inc += up;
        }
        int pos = 0;
        if (lane == 31) pos = atomicAdd(&n_list, inc);
        pos = __shfl_sync(FULL, pos, 31) + inc - n;
        if (n > 0 && pos + n <= LISTED) {
            const unsigned tag = (unsigned)(t0 + tid * 2) << 12;
            #pragma unroll
            for (int j = 0; j < 2 * LOADS; j++) {
                if ((unsigned)d[j] < (unsigned)RANGE)
                    list[pos++] = tag + ((unsigned)((j >> 1) * 2048 + (j & 1)) << 12) + (unsigned)d[j];
            }
        }
    }
    below = __reduce_add_sync(FULL, below);
    if (lane == 0) atomicAdd(&n_below, below);
    __syncthreads();

    const int base = n_below;
    const bool rescan = n_list > LISTED || TOKENS > (1 << 20);
    const int items = rescan ? (int)TOKENS : n_list;
    for (int i = tid; i < items; i += 1024) {
        const unsigned l = rescan ? (unsigned)((int)ids[i] - lo) : (list[i] & 4095u);
        if (l < (unsigned)RANGE) atomicAdd(&cur[l], 1);
    }
    __syncthreads();

    // Exclusive scan of the histogram.
    int c[PER], mine = 0;
    #pragma unroll
    for (int k = 0; k < PER; k++) { c[k] = cur[tid * PER + k]; mine += c[k]; }
    int inc = mine;
    #pragma unroll
    for (int o = 1; o < 32; o <<= 1) {
        const int up = __shfl_up_sync(FULL, inc, o);
        if (lane >= o) inc += up;
    }
    if (lane == 31) warp_total[warp] = inc;
    __syncthreads();
    const int earlier = lane < warp ? warp_total[lane] : 0;
    int start = base + __reduce_add_sync(FULL, earlier) + inc - mine;
    #pragma unroll
    for (int k = 0; k < PER; k++) {
        const int l = tid * PER + k;
        st[l] = start;
        cur[l] = start;
        if (l < RANGE && lo + l < VOCAB) flags[lo + l] = c[k] > 0 ? 1 : 0;
        if (c[k] > WINDOW) hot[atomicAdd(&n_hot, 1)] = start / WINDOW;
        start += c[k];
    }
    if (tid == 1023) st[PADDED] = start;
    __syncthreads();

    // Zero the accumulators and arrival counters of the hot rows.
    const int hots = n_hot;
    for (int h = 0; h < hots; h++) {
        uint4* slot = (uint4*)(sums + (long long)hot[h] * SLOT);
        for (int i = tid; i < SLOT / 4; i += 1024) slot[i] = make_uint4(0, 0, 0, 0);
    }

    // Write the entries in sorted order: x is the token, y its row, z the row's start and w its count.
    for (int i0 = warp * 32; i0 < items; i0 += 1024) {
        const int i = i0 + lane;
        unsigned l = FULL;
        int token = i;
        if (i < items) {
            if (rescan) {
                l = (unsigned)((int)ids[i] - lo);
            } else {
                const unsigned e = list[i];
                l = e & 4095u;
                token = (int)(e >> 12);
            }
        }
        const bool ok = l < (unsigned)RANGE;
        if (!ok) l = FULL;
        const unsigned peers = __match_any_sync(FULL, l);
        const int leader = __ffs(peers) - 1;
        int pos = 0;
        if (ok && lane == leader) pos = atomicAdd(&cur[l], __popc(peers));
        pos = __shfl_sync(FULL, pos, leader) + __popc(peers & ((1u << lane) - 1u));
        if (ok) {
            const int s = st[l];
            entries[pos] = make_int4(token, lo + (int)l, s, st[l + 1] - s);
        }
    }
}
"""

GATHER = r"""
__device__ __forceinline__ unsigned pack2(float lo, float hi) {
    unsigned r;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
    return r;
}

template <bool VEC>
__device__ __forceinline__ uint4 load8(const unsigned short* p, int left) {
    uint4 v;
    if (VEC) {
        unsigned long long policy;
        asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
        asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                     : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p), "l"(policy));
    } else {
        unsigned h[8];
        #pragma unroll
        for (int k = 0; k < 8; k++) h[k] = k < left ? (unsigned)p[k] : 0u;
        v = make_uint4(h[0] | (h[1] << 16), h[2] | (h[3] << 16), h[4] | (h[5] << 16), h[6] | (h[7] << 16));
    }
    return v;
}

template <bool VEC>
__device__ __forceinline__ void store8(unsigned short* p, int left, const float (&a)[8]) {
    const unsigned w[4] = {pack2(a[0], a[1]), pack2(a[2], a[3]), pack2(a[4], a[5]), pack2(a[6], a[7])};
    if (VEC && EVICT_OUTPUT) {
        asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};"
                     :: "l"(p), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]) : "memory");
    } else if (VEC) {
        *(uint4*)p = make_uint4(w[0], w[1], w[2], w[3]);
    } else {
        #pragma unroll
        for (int k = 0; k < 8; k++)
            if (k < left) p[k] = (unsigned short)(w[k >> 1] >> (16 * (k & 1)));
    }
}

__device__ __forceinline__ void red4(float* p, float a, float b, float c, float d) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                 :: "l"(p), "f"(a), "f"(b), "f"(c), "f"(d) : "memory");
}

__device__ __forceinline__ void read4(const float* p, float* a) {
    asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(a[0]), "=f"(a[1]), "=f"(a[2]), "=f"(a[3]) : "l"(p) : "memory");
}

extern "C" __global__ void __launch_bounds__(128, 4)
gather_rows(const unsigned short* grad, int4* entries, unsigned char* flags, float* sums,
            unsigned short* out) {
    constexpr bool ALIGNED = WIDTH % 8 == 0;
    constexpr int SLICES = (WIDTH + 255) / 256;
    constexpr int U = ALIGNED ? 16 : 2;
    constexpr unsigned FULL = 0xffffffffu;
    __shared__ int4 staged[4][2 * WINDOW];
    const int tid = threadIdx.x, lane = tid & 31, warp = tid >> 5, block = blockIdx.x;

    asm volatile("griddepcontrol.wait;" ::: "memory");

    if (block >= SUMMING_BLOCKS) {
        // Zero the rows of tokens that do not occur.
        const int r0 = ZEROED + (block - SUMMING_BLOCKS) * ROWS;
        bool empty = false;
        if (lane < ROWS && r0 + lane < VOCAB) empty = flags[r0 + lane] == 0;
        const unsigned mask = __ballot_sync(FULL, empty);
        unsigned short* dst = out + (long long)r0 * WIDTH;
        constexpr unsigned UNITS = ALIGNED ? WIDTH / 8 : WIDTH;
        #pragma unroll 4
        for (unsigned i = tid; i < (unsigned)ROWS * UNITS; i += 128) {
            if ((mask >> (i / UNITS)) & 1u) {
                if (ALIGNED) ((uint4*)dst)[i] = make_uint4(0, 0, 0, 0);
                else dst[i] = 0;
            }
        }
        return;
    }

    // A warp takes a window of the sorted order, and 256 columns.
    const int g = block * 4 + warp;
    const int p0 = (g / SLICES) * WINDOW, slice = g % SLICES;
    if (p0 >= TOKENS) return;
    // It reads two windows of entries, as a short row is summed whole by the warp in which it starts.
    int4* s = staged[warp];
    #pragma unroll
    for (int k = 0; k < (2 * WINDOW + 31) / 32; k++) {
        const int i = k * 32 + lane;
        if (i < 2 * WINDOW) s[i] = entries[min(p0 + i, (int)TOKENS - 1)];
    }
    __syncwarp();

    const int col = slice * 256 + lane * 8, left = WIDTH - col;
    const bool live = WIDTH % 256 == 0 || left > 0;
    const unsigned short* src = grad + col;
    unsigned short* dst = out + col;

    // The window is: part of a hot row, then whole short rows, then part of another hot row.
    const int n = min((int)WINDOW, (int)TOKENS - p0);
    const int4 first = s[0], last = s[n - 1];
    const bool head_hot = first.w > WINDOW, tail_hot = last.w > WINDOW;
    const int first_end = first.z + first.w - p0, last_start = last.z - p0;
    const int m0 = head_hot ? min(first_end, n) : (first.z < p0 ? first_end : 0);
    const int m1 = tail_hot ? max(last_start, 0) : last_start + last.w;
    const int head_count = head_hot ? m0 : 0;
    const int tail_count = tail_hot && last_start > 0 ? n - last_start : 0;

    // All three parts are one stream of loads, and the hot rows' arrivals wait until its end.
    const int a = head_hot ? 0 : m0, b = tail_hot ? n : m1;
    float* const part0 = sums + slice * 256 + lane * 4;
    float acc[8];
    #pragma unroll
    for (int k = 0; k < 8; k++) acc[k] = 0.f;

    #pragma unroll 1
    for (int p = a; p < b; p += U) {
        uint4 v[U];
        #pragma unroll
        for (int u = 0; u < U; u++) {
            const int token = s[min(p + u, b - 1)].x;
            v[u] = make_uint4(0, 0, 0, 0);
            if (live && p + u < b) v[u] = load8<ALIGNED>(src + (long long)token * WIDTH, left);
        }
        // Lane u knows whether place p + u ends a sum, and where that sum goes.
        const int q = p + (lane & (U - 1));
        const int4 e = s[min(q, b - 1)];
        const unsigned ends = __ballot_sync(FULL, q < b && (q == b - 1 || e.z + e.w == p0 + q + 1));
        const int target = e.w > WINDOW ? ~(int)(e.z / WINDOW) : e.y;
        #pragma unroll
        for (int u = 0; u < U; u++) {
            acc[0] += __uint_as_float(v[u].x << 16);
            acc[1] += __uint_as_float(v[u].x & 0xffff0000u);
            acc[2] += __uint_as_float(v[u].y << 16);
            acc[3] += __uint_as_float(v[u].y & 0xffff0000u);
            acc[4] += __uint_as_float(v[u].z << 16);
            acc[5] += __uint_as_float(v[u].z & 0xffff0000u);
            acc[6] += __uint_as_float(v[u].w << 16);
            acc[7] += __uint_as_float(v[u].w & 0xffff0000u);
            if ((ends >> u) & 1u) {
                const int to = __shfl_sync(FULL, target, u);
                if (live) {
                    if (to >= 0) {
                        store8<ALIGNED>(dst + (long long)to * WIDTH, left, acc);
                    } else {
                        float* part = part0 + (long long)(~to) * SLOT;
                        red4(part, acc[0], acc[1], acc[2], acc[3]);
                        red4(part + 128, acc[4], acc[5], acc[6], acc[7]);
                    }
                }
                #pragma unroll
                for (int k = 0; k < 8; k++) acc[k] = 0.f;
            }
        }
    }

    if (head_count + tail_count == 0) return;
    __threadfence();
    __syncwarp();
    // Lane 0 arrives for the head, and lane 1 for the tail.
    const int4 own = s[lane == 0 ? 0 : n - 1];
    const int added = lane == 0 ? head_count : (lane == 1 ? tail_count : 0);
    const int own_slot = (int)(own.z / WINDOW);
    int* arrivals = (int*)(sums + (long long)own_slot * SLOT + SLICES * 256) + slice;
    const bool done = added > 0 && atomicAdd(arrivals, added) + added == own.w;
    const unsigned finished = __ballot_sync(FULL, done);
    if (finished == 0) return;
    __threadfence();
    __syncwarp();
    #pragma unroll
    for (int k = 0; k < 2; k++) {
        const int at = __shfl_sync(FULL, own_slot, k), row = __shfl_sync(FULL, own.y, k);
        if (live && ((finished >> k) & 1u)) {
            const float* part = part0 + (long long)at * SLOT;
            read4(part, acc);
            read4(part + 128, acc + 4);
            store8<ALIGNED>(dst + (long long)row * WIDTH, left, acc);
        }
    }
}
"""

_sort = CudaKernel(SORT, "owner_sort")
_gather = CudaKernel(GATHER, "gather_rows")


def run(grad: Tensor, ids: Tensor, vocabulary: int, window: int = 0) -> Tensor:
    tokens, width = grad.shape
    if tokens == 0 or width == 0:
        return grad.new_zeros(vocabulary, width)
    wide = width >= 2048
    small = not wide and grad.nbytes <= 24_000_000
    window = window or (64 if wide else 16 if small else 32)

    span = cdiv(vocabulary, max(min(64, cdiv(vocabulary, 32)), cdiv(vocabulary, 4096)))
    owners, slices = cdiv(vocabulary, span), cdiv(width, 256)
    slot = slices * 256 + cdiv(slices, 32) * 32  # A hot row's sums, then a count of arrivals for each slice.

    # What is fetched and zeroed during the sort: about what memory can move in that time.
    fetched_bytes = zeroed_rows = 0
    if width % 8 == 0:
        fetched_bytes = min(grad.nbytes, 20_000_000, 12_000_000 + 128 * tokens)
        zeroed_rows = min(vocabulary // 2, (9_000_000 + 200 * tokens) // (2 * width)) if small else 0

    out = grad.new_empty(vocabulary, width)
    entries = grad.new_empty((tokens, 4), dtype=torch.int32)
    flags = grad.new_empty((vocabulary + 1,), dtype=torch.uint8)
    sums = grad.new_empty((tokens // window + 1, slot), dtype=torch.float32)
    sizes = {"TOKENS": tokens, "VOCAB": vocabulary, "WIDTH": width}
    layout = {"ZEROED": zeroed_rows, "WINDOW": window, "SLOT": slot}

    _sort[(owners + (SPARE_BLOCKS if fetched_bytes else 0),), (1024,)](
        ids,
        entries,
        flags,
        sums,
        out,
        grad,
        shared_bytes=4 * (3 * cdiv(span, 1024) * 1024 + 32 + LISTED),
        FETCH=fetched_bytes // 16,
        RANGE=span,
        OWNERS=owners,
        LISTED=LISTED,
        **sizes,
        **layout,
    )
    rows = max(1, min(32, 24576 // (2 * width)))
    summing_blocks = cdiv(cdiv(tokens, window) * slices, 4)
    _gather[(summing_blocks + cdiv(vocabulary - zeroed_rows, rows),), (128,)](
        grad,
        entries,
        flags,
        sums,
        out,
        dependent=True,
        ROWS=rows,
        SUMMING_BLOCKS=summing_blocks,
        EVICT_OUTPUT=int(not small),
        **sizes,
        **layout,
    )
    return out
