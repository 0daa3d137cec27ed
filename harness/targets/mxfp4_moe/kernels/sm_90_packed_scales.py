"""The MXFP4 expert layer for Hopper, with each scale packed into four bits where that loses nothing.

If the scales of every row span at most 15, they are stored as offsets from the row's least, and a call reads
3% fewer bytes. One wider row leaves the whole layer's scales as bytes.

STREAM is for a few tokens: mma.sync, with weights straight from global memory. TILED is for more: persistent
wgmma, on rows that ROUTE has sorted by expert or, for the largest batches, SORT and GATHER.

Both read one packed copy. A chunk is 192 rows by 64 of K: 512 bytes of codes for each of twelve warps, and
then their scales. A slab is the chunks of 192 rows over all of K, and starts on a multiple of 128 bytes.
Fragment rows g and g + 8 are weight rows 2g and 2g + 1. In each 32 of K, lane t of four holds 8t to 8t + 7.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from harness.cuda import CudaKernel

STREAM_TOKENS, ROUTE_TOKENS = 8, 1024
"""The most tokens that get STREAM, and the most that ROUTE can sort."""

BLOCKS = 132
"""One for each SM of an H100. Fewer SMs will do, since no block waits for one that has not started."""

SLAB_ROWS, CODE_BYTES = 192, 6144

COMMON = r"""
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
#define DEV __device__ __forceinline__

constexpr u32 ALL = 0xffffffffu;
constexpr int SOLE = 1 << 30;  // set beside a tile's expert if it has no other tile

DEV void dep_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEV void dep_launch() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

DEV u32 pack2(float lo, float hi) {
    u32 r;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
    return r;
}
"""

WEIGHTS = r"""
constexpr int CODE_BYTES = 6144, PAIR_BYTES = NIBBLE ? 2 : 4;  // A pair is two rows' scales in one chunk.
constexpr int CHUNK = CODE_BYTES + 96 * PAIR_BYTES;
DEV constexpr int slab_bytes(int chunks) { return (chunks * CHUNK + 127) / 128 * 128; }

// Two codes, times one half of `factors`.
template <int GROUP> DEV u32 scaled(u32 codes, u32 factors) {
    u32 r;
    if constexpr (GROUP == 0)
        asm("{ .reg .b16 l, h; .reg .b32 f; mov.b32 {l, h}, %2; mov.b32 f, {l, l}; mul.rn.bf16x2 %0, %1, f; }"
            : "=r"(r) : "r"(codes), "r"(factors));
    else
        asm("{ .reg .b16 l, h; .reg .b32 f; mov.b32 {l, h}, %2; mov.b32 f, {h, h}; mul.rn.bf16x2 %0, %1, f; }"
            : "=r"(r) : "r"(codes), "r"(factors));
    return r;
}

// A code with its sign at bit 15 and the rest at bits 8 to 6 is a bfloat16 of its value times 2^-126.
template <int GROUP> DEV void decode_word(u32 w, u32 f0, u32 f1, u32 (&a)[4]) {
    constexpr u32 CODE = 0x81C081C0, MANTISSA = 0x00400040;
    const u32 v0 = w & CODE, v1 = (w << 4) & CODE, v2 = __funnelshift_r(w, w, 6) & CODE;
    const u32 v3 = (__funnelshift_r(w, w, 2) & (CODE ^ MANTISSA)) | ((w << 6) & MANTISSA);
    a[0] = scaled<GROUP>(v0, f0), a[1] = scaled<GROUP>(v1, f1);
    a[2] = scaled<GROUP>(v2, f0), a[3] = scaled<GROUP>(v3, f1);
}

// Two bfloat16s with exponent fields 224 + d, from offsets d at bits 7 and 23.
DEV u32 offset_factors(u32 v) {
    u32 r;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(r) : "r"(v), "n"(0x07800780), "n"(0x70007000));
    return r;
}

// The factors of an even row's two groups of 32, and those of an odd row's.
DEV u32 even_factors(u32 s) {
    if constexpr (NIBBLE) return offset_factors(__byte_perm(s, 0u, 0x4140u) << 7);
    else return (s << 7) & 0x7F807F80u;
}
DEV u32 odd_factors(u32 s) {
    if constexpr (NIBBLE) return offset_factors(__byte_perm(s, 0u, 0x4140u) << 3);
    else return (s >> 1) & 0x7F807F80u;
}

// The multiplier and bias of an even row, then those of the odd one.
DEV float4 unpack_aux(const uint2 v) {
    return make_float4(__uint_as_float(v.x << 16), __uint_as_float(v.x & 0xffff0000u),
                       __uint_as_float(v.y << 16), __uint_as_float(v.y & 0xffff0000u));
}
"""

STREAM = r"""
constexpr int KC = (KDIM + 63) / 64;
constexpr int STEPS = (KC + WARPS - 1) / WARPS;
constexpr int RING = 3;

DEV uint4 ld_stream(const u8* p) {
    uint4 v;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p));
    return v;
}
DEV u32 ld_scale(const u8* p) {
    u32 v;
    if constexpr (NIBBLE) asm volatile("ld.global.nc.u16 %0, [%1];" : "=r"(v) : "l"(p));
    else asm volatile("ld.global.nc.u32 %0, [%1];" : "=r"(v) : "l"(p));
    return v;
}
DEV uint4 ld_tokens(const u16* p, bool live) {
    uint4 v = make_uint4(0, 0, 0, 0);
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w) : "l"(p), "r"((int)live) : "memory");
    return v;
}
DEV void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEV float swiglu(float gate, float up) {
    gate = fminf(gate, 7.0f);
    up = fminf(fmaxf(up, -7.0f), 7.0f);
    return __fdividef(gate, 1.0f + __expf(-1.702f * gate)) * (up + 1.0f);
}

// A block is 32 weight rows by up to eight of one expert's (token, slot) pairs. Its warps share out K.
extern "C" __global__ void __launch_bounds__(WARPS * 32, 24 / WARPS)
moe_stream(const u8* weights, const uint2* aux, const u16* x, const int* ids, u16* out, int pairs) {
    __shared__ float4 partial[WARPS][2][32];
    dep_launch();
    const int lane = threadIdx.x & 31, warp = __shfl_sync(ALL, (int)(threadIdx.x >> 5), 0);
    const int g = lane >> 2, t = lane & 3;
    const int p = blockIdx.y, unit = blockIdx.x;

    // Every eighth pair of an expert leads a tile.
    const int id0 = lane < pairs ? ids[lane] : -1;
    const int id1 = lane + 32 < pairs ? ids[lane + 32] : -1;
    const int e = __shfl_sync(ALL, p < 32 ? id0 : id1, p & 31);
    u64 mask = (u64)__ballot_sync(ALL, id0 == e) | ((u64)__ballot_sync(ALL, id1 == e) << 32);
    const u64 below = (1ull << p) - 1;
    if (__popcll(mask & below) & 7) return;
    mask &= ~below;

    const u8* base = weights + (size_t)(e * RB + unit / 6) * slab_bytes(KC) + warp * CHUNK;
    const u8* wp = base + (unit % 6) * 1024 + lane * 16;
    const u8* sp = base + CODE_BYTES + ((unit % 6) * 16 + g) * PAIR_BYTES;
    uint4 w[RING][2];
    u32 s[RING][2];
#define HAS(i) ((i) < STEPS && (((i) + 1) * WARPS <= KC || (i) * WARPS + warp < KC))
#define FETCH(i) \
    if (HAS(i)) { \
        w[(i) % RING][0] = ld_stream(wp + (i) * WARPS * CHUNK); \
        w[(i) % RING][1] = ld_stream(wp + (i) * WARPS * CHUNK + 512); \
        s[(i) % RING][0] = ld_scale(sp + (i) * WARPS * CHUNK); \
        s[(i) % RING][1] = ld_scale(sp + (i) * WARPS * CHUNK + 8 * PAIR_BYTES); \
    }
#pragma unroll
    for (int i = 0; i < RING; ++i) { FETCH(i) }

    const int aux_at = e * RB * 96 + unit * 16 + (warp & 1) * 8 + g;
    if (warp < 2) asm volatile("prefetch.global.L2 [%0];" :: "l"(aux + aux_at));

#pragma unroll
    for (int i = 0; i < 7; ++i) if (i < g) mask &= mask - 1;
    const int mine = __ffsll((long long)mask) - 1;
    const bool live = mine >= 0;
    const u16* xp = x + (live ? (GATED ? mine >> 2 : mine) : 0) * KDIM + warp * 64 + t * 8;

    if (!GATED) dep_wait();

    uint4 b[2][2];
#define TOKENS(i) \
    if (HAS(i)) { \
        b[(i) & 1][0] = ld_tokens(xp + (i) * WARPS * 64, live); \
        b[(i) & 1][1] = ld_tokens(xp + (i) * WARPS * 64 + 32, \
                                  live && (KDIM % 64 == 0 || (i) * WARPS + warp < KC - 1)); \
    }
    TOKENS(0)
    float acc[2][4] = {};
#pragma unroll
    for (int i = 0; i < STEPS; ++i) {
        TOKENS(i + 1)
        if (HAS(i)) {
            const uint4 b0 = b[i & 1][0], b1 = b[i & 1][1];
#pragma unroll
            for (int m = 0; m < 2; ++m) {
                const uint4 v = w[i % RING][m];
                const u32 f0 = even_factors(s[i % RING][m]), f1 = odd_factors(s[i % RING][m]);
                u32 a[4];
                decode_word<0>(v.x, f0, f1, a); mma(acc[m], a, b0.x, b0.y);
                decode_word<0>(v.y, f0, f1, a); mma(acc[m], a, b0.z, b0.w);
                decode_word<1>(v.z, f0, f1, a); mma(acc[m], a, b1.x, b1.y);
                decode_word<1>(v.w, f0, f1, a); mma(acc[m], a, b1.z, b1.w);
            }
        }
        FETCH(i + RING)
    }

    uint2 packed_aux = make_uint2(0, 0);
    if (warp < 2) packed_aux = aux[aux_at];
#pragma unroll
    for (int m = 0; m < 2; ++m)
        partial[warp][m][lane] = make_float4(acc[m][0], acc[m][1], acc[m][2], acc[m][3]);
    const int p0 = __shfl_sync(ALL, mine, t * 8), p1 = __shfl_sync(ALL, mine, t * 8 + 4);
    __syncthreads();
    if (warp >= 2) return;

    float4 sum = partial[0][warp][lane];
#pragma unroll
    for (int i = 1; i < WARPS; ++i) {
        const float4 v = partial[i][warp][lane];
        sum.x += v.x; sum.y += v.y; sum.z += v.z; sum.w += v.w;
    }
    const float4 q = unpack_aux(packed_aux);
    const float even0 = sum.x * q.x + q.y, even1 = sum.y * q.x + q.y;
    const float odd0 = sum.z * q.z + q.w, odd1 = sum.w * q.z + q.w;
    const int c = unit * 16 + warp * 8 + g;
    if (GATED) {
        // The channels are stored in wgmma's order of K; this restores the plain one.
        const int plain = (c & ~30) | ((c & 6) << 2) | ((c >> 2) & 6);
        if (p0 >= 0) out[p0 * NOUT + plain] = (u16)pack2(swiglu(even0, odd0), 0.f);
        if (p1 >= 0) out[p1 * NOUT + plain] = (u16)pack2(swiglu(even1, odd1), 0.f);
    } else {
        if (p0 >= 0) ((u32*)out)[p0 * (NOUT / 2) + c] = pack2(even0, odd0);
        if (p1 >= 0) ((u32*)out)[p1 * (NOUT / 2) + c] = pack2(even1, odd1);
    }
}
"""

GROUPING = r"""
// A tile is up to NMAX of one expert's rows, and each expert's rows begin at a multiple of 8.
// tiles[0] is (tile count, ticket), and tiles[1 + m] is (expert, first row, rows, finished gate_up items).

// The rows and the tiles before an expert's. Eight threads share the sums; `sub` tells them apart.
template <class Count> DEV void count_before(int expert, int sub, int& start, int& first, Count pairs_of) {
    start = first = 0;
#pragma unroll 4
    for (int j = sub; j < min(expert, EXPERTS); j += 8) {
        const u32 n = pairs_of(j);
        start += (n + 7) & ~7u;
        first += (n + NMAX - 1) / NMAX;
    }
#pragma unroll
    for (int d = 1; d < 8; d *= 2) {
        start += __shfl_xor_sync(ALL, start, d);
        first += __shfl_xor_sync(ALL, first, d);
    }
}

// The same eight list its tiles, which are of nearly equal width, in units of 8 rows.
DEV void list_tiles(int4* tiles, int expert, int sub, int start, int first, int pairs) {
    const int parts = (pairs + NMAX - 1) / NMAX;
    if (sub < parts) {
        const int units = (pairs + 7) / 8, each = units / parts, extra = units - each * parts;
        const int tag = parts == 1 ? expert | SOLE : expert;
        for (int i = sub; i < parts; i += 8) {
            const int done = 8 * (i * each + min(i, extra)), size = 8 * (each + (i < extra ? 1 : 0));
            tiles[1 + first + i] = make_int4(tag, start + done, min(size, pairs - done), 0);
        }
    }
    if (sub == 0 && expert == EXPERTS - 1) tiles[0] = make_int4(first + parts, 0, 0, 0);
}
"""

SORT = r"""
// One block finds the sorted row of every pair.
extern "C" __global__ void __launch_bounds__(1024)
moe_sort(const int4* ids, int4* pos, int4* tiles, int tokens) {
    __shared__ int count[EXPERTS], cursor[EXPERTS];
    dep_launch();
    for (int e = threadIdx.x; e < EXPERTS; e += 1024) count[e] = 0;
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < tokens; i += 1024) {
        const int4 v = ids[i];
        atomicAdd(&count[v.x], 1); atomicAdd(&count[v.y], 1);
        atomicAdd(&count[v.z], 1); atomicAdd(&count[v.w], 1);
    }
    __syncthreads();
    for (int base = 0; base < EXPERTS; base += 128) {
        const int e = base + (threadIdx.x >> 3), sub = threadIdx.x & 7;
        int start, first;
        count_before(e, sub, start, first, [&](int j) { return count[j]; });
        if (e < EXPERTS) {
            list_tiles(tiles, e, sub, start, first, count[e]);
            if (sub == 0) cursor[e] = start;
        }
    }
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < tokens; i += 1024) {
        const int4 v = ids[i];
        int4 r;
        r.x = atomicAdd(&cursor[v.x], 1); r.y = atomicAdd(&cursor[v.y], 1);
        r.z = atomicAdd(&cursor[v.z], 1); r.w = atomicAdd(&cursor[v.w], 1);
        pos[i] = r;
    }
}
"""

ROUTE = r"""
constexpr int KC = (KDIM + 63) / 64, VECS = KC * 8, PASSES = (PER * VECS + 1023) / 1024;
constexpr int FETCHED = KC < 15 ? KC : 15;
static_assert(PER <= 8, "one warp ranks a block's pairs");

// Sorts and gathers at once, for at most 1024 tokens. Every block counts all pairs, and places those of PER
// tokens. Block b also prefetches the first FETCHED chunks of ticket b.
extern "C" __global__ void __launch_bounds__(1024) moe_route(
    const u32* x, const int* ids, const u8* w1, int* pos, int4* tiles, uint4* sorted, int tokens, int rows
) {
    // The pairs of earlier blocks' tokens, then all the others.
    __shared__ int count[2 * EXPERTS];
    __shared__ int cursor[EXPERTS];
    __shared__ int place[32];
    dep_launch();
    const int tid = threadIdx.x, begin = blockIdx.x * PER;
    const int held = min(PER, tokens - begin);

    int4 id = make_int4(0, 0, 0, 0);
    if (tid < tokens) id = ((const int4*)ids)[tid];
    int own = -1;
    if (tid < 4 * held) own = ids[begin * 4 + tid];

    uint4 v[PASSES];
#pragma unroll
    for (int j = 0; j < PASSES; ++j) {
        const int token = (tid + 1024 * j) / VECS, i = (tid + 1024 * j) % VECS;
        v[j] = make_uint4(0, 0, 0, 0);
        if (token < held && i < KDIM / 8) {
            const u32* p = x + (size_t)(begin + token) * (KDIM / 2) + (i >> 2) * 16 + (i & 3);
            v[j] = make_uint4(p[0], p[4], p[8], p[12]);
        }
    }

    for (int e = tid; e < 2 * EXPERTS; e += 1024) count[e] = 0;
    __syncthreads();
    if (tid < tokens) {
        const int side = tid < begin ? 0 : EXPERTS;
        atomicAdd(&count[side + id.x], 1); atomicAdd(&count[side + id.y], 1);
        atomicAdd(&count[side + id.z], 1); atomicAdd(&count[side + id.w], 1);
    }
    __syncthreads();

    const int wanted = blockIdx.x / RB1, rb = blockIdx.x % RB1;
    for (int base = 0; base < EXPERTS; base += 128) {
        const int e = base + (tid >> 3), sub = tid & 7;
        int start, first;
        count_before(e, sub, start, first, [&](int j) { return count[j] + count[EXPERTS + j]; });
        if (e < EXPERTS) {
            const int earlier = count[e], c = earlier + count[EXPERTS + e], parts = (c + NMAX - 1) / NMAX;
            if (sub == 0) {
                cursor[e] = start + earlier;
                if (first <= wanted && wanted < first + parts) {
                    const u8* slab = w1 + (size_t)(e * RB1 + rb) * slab_bytes(KC);
#pragma unroll 1
                    for (int k = 0; k < FETCHED; k += 3) {
                        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                                     :: "l"(slab + k * CHUNK), "r"(min(3, FETCHED - k) * CHUNK) : "memory");
                    }
                }
            }
            if (blockIdx.x == 0) list_tiles(tiles, e, sub, start, first, c);
        }
        __syncwarp();
    }

    int rank = 0;
    if (PER > 1 && tid < 32) {
#pragma unroll
        for (int j = 0; j < 4 * (PER - 1); ++j) {
            const int other = __shfl_sync(ALL, own, j);
            rank += (other == own && j < tid) ? 1 : 0;
        }
    }
    __syncthreads();
    if (own >= 0) {
        const int row = cursor[own] + rank;
        place[tid] = row;
        pos[begin * 4 + tid] = row;
    }
    __syncthreads();

#pragma unroll
    for (int j = 0; j < PASSES; ++j) {
        const int token = (tid + 1024 * j) / VECS, i = (tid + 1024 * j) % VECS;
        if (token < held) {
            uint4* to = sorted + (size_t)(i >> 3) * rows * 8;
#pragma unroll
            for (int k = 0; k < 4; ++k) {
                const int row = place[token * 4 + k];
                to[row * 8 + ((i ^ row) & 7)] = v[j];
            }
        }
    }
}
"""

GATHER = r"""
constexpr int KC = (KDIM + 63) / 64;

// Writes [chunk of K][sorted row][128 swizzled bytes], with K in wgmma's order.
extern "C" __global__ void __launch_bounds__(128)
moe_gather(const u32* x, const int4* pos, uint4* sorted, int rows) {
    const int i = blockIdx.y * 128 + threadIdx.x;
    uint4 v = make_uint4(0, 0, 0, 0);
    if (i < KDIM / 8) {
        const u32* p = x + (size_t)blockIdx.x * (KDIM / 2) + (i >> 2) * 16 + (i & 3);
        v = make_uint4(p[0], p[4], p[8], p[12]);
    }
    dep_wait();
    dep_launch();
    if (i >= KC * 8) return;
    const int4 at = __ldcg(pos + blockIdx.x);
    uint4* base = sorted + (size_t)(i >> 3) * rows * 8;
    base[at.x * 8 + ((i ^ at.x) & 7)] = v;
    base[at.y * 8 + ((i ^ at.y) & 7)] = v;
    base[at.z * 8 + ((i ^ at.z) & 7)] = v;
    base[at.w * 8 + ((i ^ at.w) & 7)] = v;
}
"""

COMBINE = r"""
extern "C" __global__ void __launch_bounds__(128)
moe_combine(const uint4* y, const int4* pos, const float* weights, uint4* out) {
    const int token = blockIdx.x, i = blockIdx.y * 128 + threadIdx.x;
    float share[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) share[k] = weights[token * 4 + k];
    dep_wait();
    if (i >= NOUT / 8) return;
    int4 at = make_int4(token * 4, token * 4 + 1, token * 4 + 2, token * 4 + 3);
    if (SORTED) at = __ldcg(pos + token);
    const int row[4] = {at.x, at.y, at.z, at.w};
    uint4 v[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) v[k] = __ldcg(y + (size_t)row[k] * (NOUT / 8) + i);
    float sum[8] = {};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
        const u32 word[4] = {v[k].x, v[k].y, v[k].z, v[k].w};
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            sum[2 * j] += share[k] * __uint_as_float(word[j] << 16);
            sum[2 * j + 1] += share[k] * __uint_as_float(word[j] & 0xffff0000u);
        }
    }
    out[(size_t)token * (NOUT / 8) + i] = make_uint4(
        pack2(sum[0], sum[1]), pack2(sum[2], sum[3]), pack2(sum[4], sum[5]), pack2(sum[6], sum[7]));
}
"""

TILED = r"""
constexpr int KC1 = (HID + 63) / 64, KC2 = (INTER + 63) / 64;
// Tiles up to this width take three chunks a stage, and the others two.
constexpr int DEEP = (KC1 % 3 == 0 && KC2 % 3 == 0) ? (SLOT - 3 * CHUNK) / 3072 * 8 : 0;
static_assert(2 * (NMAX * 128 + CHUNK) <= SLOT && SLOT % 1024 == 0, "a stage must fit its slot");
constexpr int FULL = STAGES * SLOT, EMPTY = FULL + 64;
// An item is a tile times a slab. A block queues four, each with three barriers and 32 bytes of INFO:
// (width or 0 to stop, is down, slab, first row) and (row block, tile, is its expert's only tile).
constexpr int POSTED = FULL + 128, DONE = FULL + 160, FREED = FULL + 192, INFO = FULL + 256;
constexpr int GO = FULL + 224;  // An item's copies are nearly all issued, so the next may be claimed.

DEV void bar_wait(u32 bar, u32 parity) {
    u32 done;
    do {
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
                     "selp.u32 %0, 1, 0, p; }"
                     : "=r"(done) : "r"(bar), "r"(parity) : "memory");
    } while (!done);
}
DEV void bulk(u32 to, const u8* from, u32 bytes, u32 bar) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :: "r"(to), "l"(from), "r"(bytes), "r"(bar) : "memory");
}
DEV void bulk_hinted(u32 to, const u8* from, u32 bytes, u32 bar, u64 policy) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1], %2, [%3], %4;"
                 :: "r"(to), "l"(from), "r"(bytes), "r"(bar), "l"(policy) : "memory");
}
DEV void bar_init(u32 bar, u32 n) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(bar), "r"(n) : "memory");
}
DEV void bar_arrive(u32 bar) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(bar) : "memory");
}
DEV void warp_arrive(u32 bar) {
    asm volatile("{ .reg .pred p; setp.eq.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
                 :: "r"(bar), "r"(threadIdx.x & 31) : "memory");
}
DEV uint4 lds128(u32 at) {
    uint4 v;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(at) : "memory");
    return v;
}
DEV u32 lds32(u32 at) {
    u32 v;
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(v) : "r"(at) : "memory");
    return v;
}
DEV void sts128(u32 at, int x, int y, int z, int w) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
                 :: "r"(at), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
}
DEV u32 lds_scales(u32 at) {
    u32 v;
    if constexpr (NIBBLE) asm volatile("ld.shared.u16 %0, [%1];" : "=r"(v) : "r"(at) : "memory");
    else v = lds32(at);
    return v;
}
DEV uint2 ld_aux(const uint2* p) {
    uint2 v;
    asm volatile("ld.global.nc.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(p));
    return v;
}
DEV int ld_acquire(const int* p) {
    int v;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(v) : "l"(p) : "memory");
    return v;
}
DEV u32 transpose8(u32 v) {
    u32 r;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(r) : "r"(v));
    return r;
}
DEV float quick_swiglu(float gate, float up) {
    gate = fminf(gate, 7.0f);
    up = fminf(fmaxf(up, -7.0f), 7.0f);
    float e, r;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(e) : "f"(gate * -2.45546696f));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(1.0f + e));
    return gate * r * (up + 1.0f);
}

// One chunk. At most PENDING groups of wgmmas are still running afterwards.
template <int PENDING, int R>
DEV void chunk(float (&acc)[R], const uint4 v, const u32 s, const u32 desc) {
    const u32 f0 = even_factors(s), f1 = odd_factors(s);
    u32 a[4][4];
    decode_word<0>(v.x, f0, f1, a[0]);
    decode_word<0>(v.y, f0, f1, a[1]);
    decode_word<1>(v.z, f0, f1, a[2]);
    decode_word<1>(v.w, f0, f1, a[3]);
    product<PENDING>(acc, a, desc);
}

template <int N> DEV void run_item(
    u32 smem, u32 info, int& stage, u32& phase, int chunks, const uint2* aux, const uint2* aux1,
    const uint2* aux2, u8* act, u32* y, int rows
) {
    constexpr int DEPTH = N <= DEEP ? 3 : 2;
    constexpr int PENDING = N <= 64 ? 1 : 0;
    const u32 tid = threadIdx.x;
    float acc[N / 2];
#pragma unroll
    for (int i = 0; i < N / 2; ++i) acc[i] = 0.f;
    uint2 packed_aux = make_uint2(0, 0);
    // The widest tiles have no registers to hold these until the end.
    if (N <= 136) packed_aux = ld_aux(aux);
    else asm volatile("prefetch.global.L1 [%0];" :: "l"(aux));

#pragma unroll 1
    for (int left = chunks; left > 0; left -= DEPTH) {
        const u32 at = smem + stage * SLOT;
        const u32 w_at = at + DEPTH * N * 128 + tid * 16;
        const u32 s_at = at + DEPTH * N * 128 + CODE_BYTES + (tid >> 2) * PAIR_BYTES;
        const u32 desc = ((at & 0x3FFFFu) >> 4) | 0x10000u;
        bar_wait(smem + FULL + stage * 8, phase);
        __syncwarp();
        const uint4 v0 = lds128(w_at);
        const u32 s0 = lds_scales(s_at);
        const uint4 v1 = lds128(w_at + CHUNK);
        const u32 s1 = lds_scales(s_at + CHUNK);
        if constexpr (DEPTH == 3) {
            const uint4 v2 = lds128(w_at + 2 * CHUNK);
            const u32 s2 = lds_scales(s_at + 2 * CHUNK);
            chunk<PENDING>(acc, v0, s0, desc);
            chunk<PENDING>(acc, v1, s1, desc + N * 8);
            chunk<0>(acc, v2, s2, desc + N * 16);
        } else {
            chunk<0>(acc, v0, s0, desc);
            if (left > 1) chunk<0>(acc, v1, s1, desc + N * 8);
        }
        warp_arrive(smem + EMPTY + stage * 8);
        if (++stage == STAGES) { stage = 0; phase ^= 1; }
    }

    // A tile owns its rows up to the next multiple of 8, so the stores need no mask along the tokens.
    const uint4 item = lds128(info);
    const int rb = lds32(info + 16), start = item.w;
    const int warp = tid >> 5, g = (tid >> 2) & 7, t = tid & 3;
    if (N > 136) packed_aux = ld_aux((item.y ? aux2 : aux1) + (size_t)item.z * 96 + (tid >> 2));
    const float4 q = unpack_aux(packed_aux);
    const int c = rb * 96 + warp * 8;
    if (item.y == 0) {
        const bool inside = c < KC2 * 64;
        u8* p = act + ((size_t)(c >> 6) * rows + start + g) * 128 + ((((c >> 3) & 7) ^ g) << 4) + t * 4;
#pragma unroll
        for (int i = 0; i < N / 8; ++i) {
            const float r0 = quick_swiglu(acc[4 * i] * q.x + q.y, acc[4 * i + 2] * q.z + q.w);
            const float r1 = quick_swiglu(acc[4 * i + 1] * q.x + q.y, acc[4 * i + 3] * q.z + q.w);
            const u32 r = transpose8(pack2(r0, r1));
            if (inside) *(u32*)(p + i * 1024) = r;
        }
    } else if (c < HID / 2) {
        u32* p = y + (size_t)(start + 2 * t) * (HID / 2) + c + g;
#pragma unroll
        for (int i = 0; i < N / 8; ++i) {
#pragma unroll
            for (int j = 0; j < 2; ++j)
                p[(8 * i + j) * (HID / 2)] =
                    pack2(acc[4 * i + j] * q.x + q.y, acc[4 * i + 2 + j] * q.z + q.w);
        }
    }
}

DEV void multiply_items(u32 smem, const uint2* aux1, const uint2* aux2, u8* act, u32* y, int rows) {
    int stage = 0;
    u32 phase = 0;
#pragma unroll 1
    for (int it = 0;; ++it) {
        const u32 info = smem + INFO + (it & 3) * 32;
        bar_wait(smem + POSTED + (it & 3) * 8, (it >> 2) & 1);
        const uint4 item = lds128(info);
        const int width = __shfl_sync(ALL, (int)item.x, 0);
        if (width == 0) break;
        const int down = __shfl_sync(ALL, (int)item.y, 0);
        const int chunks = down ? KC2 : KC1;
        const uint2* mine = (down ? aux2 : aux1) + (size_t)item.z * 96 + (threadIdx.x >> 2);
#define WIDTH(N) \
    case N / 8: run_item<N>(smem, info, stage, phase, chunks, mine, aux1, aux2, act, y, rows); break;
        switch (width >> 3) { EVERY_WIDTH }
        __syncwarp();
        warp_arrive(smem + DONE + (it & 3) * 8);
    }
}

// With HINT, weights that are read only once are the first to leave L2.
DEV void copy_items(u32 smem, const u8* w1, const u8* w2, const u8* x, const u8* act, int rows) {
    asm volatile("fence.proxy.async;" ::: "memory");
    int stage = 0;
    u32 phase = 1;
    u64 policy = 0;
    if constexpr (HINT) asm volatile("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
#pragma unroll 1
    for (int it = 0;; ++it) {
        bar_wait(smem + POSTED + (it & 3) * 8, (it >> 2) & 1);
        const uint4 item = lds128(smem + INFO + (it & 3) * 32);
        if (item.x == 0) break;
        const int chunks = item.y ? KC2 : KC1, depth = (int)item.x <= DEEP ? 3 : 2;
        const u32 slab = item.y ? slab_bytes(KC2) : slab_bytes(KC1);
        const u8* wp = (item.y ? w2 : w1) + (size_t)item.z * slab;
        const bool once = HINT && lds32(smem + INFO + (it & 3) * 32 + 24) != 0;
        const u8* xp = (item.y ? act : x) + (size_t)item.w * 128;
        const u32 bytes = item.x * 128;
        bool asked = false;
#pragma unroll 1
        for (int left = chunks; left > 0; left -= depth) {
            const int n = min(left, depth);
            const u32 full = smem + FULL + stage * 8, at = smem + stage * SLOT;
            bar_wait(smem + EMPTY + stage * 8, phase);
            asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                         :: "r"(full), "r"(n * (bytes + CHUNK)) : "memory");
            if (once) bulk_hinted(at + depth * bytes, wp, n * CHUNK, full, policy);
            else bulk(at + depth * bytes, wp, n * CHUNK, full);
            wp += n * CHUNK;
#pragma unroll 1
            for (int c = 0; c < n; ++c) {
                bulk(at + c * bytes, xp, bytes, full);
                xp += (size_t)rows * 128;
            }
            if (!asked && left <= 4 * depth) {
                asked = true;
                bar_arrive(smem + GO);
            }
            if (++stage == STAGES) { stage = 0; phase ^= 1; }
        }
    }
}

// An item waits only for earlier tickets, which running blocks hold.
DEV void claim_items(u32 smem, int* tiles) {
    const int count = __ldcg(tiles);
#pragma unroll 1
    for (int it = 0;; ++it) {
        const u32 info = smem + INFO + (it & 3) * 32, posted = smem + POSTED + (it & 3) * 8;
        if (it > 0) bar_wait(smem + GO, (it - 1) & 1);
        bar_wait(smem + FREED + (it & 3) * 8, ((it >> 2) & 1) ^ 1);
        int ticket = atomicAdd(tiles + 1, 1);
        if (ticket >= count * (RB1 + RB2)) {
            sts128(info, 0, 0, 0, 0);
            bar_arrive(posted);
            break;
        }
        const bool down = ticket >= count * RB1;
        if (down) ticket -= count * RB1;
        const int m = down ? ticket / RB2 : ticket / RB1, blocks = down ? RB2 : RB1;
        const int rb = ticket - m * blocks;
        const int4 tile = __ldcg((const int4*)tiles + 1 + m);
        if (down) {
            while (ld_acquire(tiles + 4 * m + 7) < RB1) __nanosleep(40);
            asm volatile("fence.proxy.async;" ::: "memory");
        }
        sts128(info, (tile.z + 7) & ~7, down ? 1 : 0, (tile.x & (SOLE - 1)) * blocks + rb, tile.y);
        sts128(info + 16, rb, m, tile.x & SOLE, 0);
        bar_arrive(posted);
    }
}

// Tells other blocks of each finished item of gate_up.
DEV void announce_items(u32 smem, int* tiles) {
#pragma unroll 1
    for (int it = 0;; ++it) {
        const u32 info = smem + INFO + (it & 3) * 32, parity = (it >> 2) & 1;
        bar_wait(smem + POSTED + (it & 3) * 8, parity);
        const uint4 item = lds128(info);
        if (item.x == 0) break;
        const int m = lds32(info + 20);
        bar_wait(smem + DONE + (it & 3) * 8, parity);
        if (item.y == 0) {
            __threadfence();
            atomicAdd(tiles + 4 * m + 7, 1);
        }
        bar_arrive(smem + FREED + (it & 3) * 8);
    }
}

extern "C" __global__ void __launch_bounds__(512, 1)
moe_tiled(const u8* w1, const uint2* aux1, const u8* w2, const uint2* aux2, const u8* x, u8* act, u32* y,
          int* tiles, int rows) {
    extern __shared__ __align__(16) u8 dynamic_smem[];
    const u32 smem = ((u32)__cvta_generic_to_shared(dynamic_smem) + 1023u) & ~1023u;
    const int lane = threadIdx.x & 31, warp = __shfl_sync(ALL, (int)(threadIdx.x >> 5), 0);
    if (threadIdx.x == 0) {
        for (int i = 0; i < STAGES; ++i) {
            bar_init(smem + FULL + i * 8, 1);
            bar_init(smem + EMPTY + i * 8, 12);
        }
        for (int i = 0; i < 4; ++i) {
            bar_init(smem + POSTED + i * 8, 1);
            bar_init(smem + DONE + i * 8, 12);
            bar_init(smem + FREED + i * 8, 1);
        }
        bar_init(smem + GO, 1);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
        asm volatile("fence.proxy.async;" ::: "memory");
    }
    __syncthreads();
    dep_wait();
    dep_launch();

    if (warp < 12) multiply_items(smem, aux1, aux2, act, y, rows);
    else if (warp == 12) { if (lane == 0) copy_items(smem, w1, w2, x, act, rows); }
    else if (warp == 13) { if (lane == 0) claim_items(smem, tiles); }
    else if (warp == 14) { if (lane == 0) announce_items(smem, tiles); }
}
"""


def _product(n: int) -> str:
    """Four wgmmas over 64 of K, as one group. It then waits until at most PENDING groups are running."""
    operands = (f"%{i}" for i in range(n // 2 + 22))
    sums = ", ".join(next(operands) for _ in range(n // 2))
    fragments = [", ".join(next(operands) for _ in range(4)) for _ in range(4)]
    *descriptors, one, pending = operands
    products = "".join(
        f"wgmma.mma_async.sync.aligned.m64n{n}k16.f32.bf16.bf16 {{{sums}}}, {{{a}}}, {b}, p, 1, 1, 0;"
        for a, b in zip(fragments, descriptors, strict=True)
    )
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(n // 2))
    inputs = [f'"r"(a[{k}][{i}])' for k in range(4) for i in range(4)]
    inputs += [f'"l"(0x4000004000000000ull | (u64)(desc + {2 * k}))' for k in range(4)]
    return f"""
template <int PENDING> DEV void product(float (&d)[{n // 2}], const u32 (&a)[4][4], u32 desc) {{
    asm volatile("{{ .reg .pred p; setp.ne.b32 p, {one}, 0; wgmma.fence.sync.aligned; {products}"
                 "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned {pending}; }}"
                 : {outputs} : {", ".join(inputs)}, "r"(1), "n"(PENDING) : "memory");
}}
"""


def _tiled_up_to(widest: int) -> CudaKernel:
    widths = range(8, widest + 1, 8)
    cases = "#define EVERY_WIDTH " + " ".join(f"WIDTH({n})" for n in widths)
    return CudaKernel(COMMON + WEIGHTS + "".join(map(_product, widths)) + cases + TILED, "moe_tiled")


_stream = CudaKernel(COMMON + WEIGHTS + STREAM, "moe_stream")
_route = CudaKernel(COMMON + WEIGHTS + GROUPING + ROUTE, "moe_route")
_sort = CudaKernel(COMMON + GROUPING + SORT, "moe_sort")
_gather = CudaKernel(COMMON + GATHER, "moe_gather")
_tiled = {widest: _tiled_up_to(widest) for widest in (128, 160)}
_combine = CudaKernel(COMMON + COMBINE, "moe_combine")


class Projection(NamedTuple):
    slabs: Tensor
    aux: Tensor
    """Each row's multiplier and bias."""


class Layer(NamedTuple):
    gate_up: Projection
    down: Projection
    inter: int
    nibble: bool


def _tables(device: torch.device) -> Tensor:
    """Where a byte's bits go in a word, for each of the four registers of a fragment."""
    tables = []
    for bits in (6, 7, 8, 15), (2, 3, 4, 11), (12, 13, 14, 21), (0, 9, 10, 17):
        places = [(bits[bit % 4] + bit // 4 * 16) % 32 for bit in range(8)]
        words = [sum((byte >> bit & 1) << places[bit] for bit in range(8)) for byte in range(256)]
        tables.append([word - (1 << 32) if word >= 1 << 31 else word for word in words])
    return torch.tensor(tables, dtype=torch.int32, device=device)


def _fits_nibbles(scales: Tensor) -> bool:
    """Whether each row's scales span at most 15, and its multiplier 2^(smallest - 98) is a normal float."""
    if scales.is_meta:  # A compile ahead of time has no values to look at.
        return True
    low, high = scales.amin(2).int(), scales.amax(2).int()
    return bool(((high - low <= 15) & (low <= 225)).all())


def _pack_codes(blocks: Tensor, slabs: int, chunks: int) -> Tensor:
    """Ordered (expert, slab, chunk, byte), so that a thread's 16 bytes are its own fragments."""
    experts, rows, columns = blocks.shape
    codes = blocks.new_zeros(experts, slabs * SLAB_ROWS, chunks * 32)
    codes[:, :rows, :columns] = blocks
    codes = codes.view(experts, slabs, 12, 8, 2, chunks, 2, 4, 2, 2)
    codes = codes.permute(0, 1, 5, 2, 3, 7, 6, 8, 9, 4).reshape(-1, 4)
    tables = _tables(blocks.device)
    words = tables[0][codes[:, 0].long()]
    for slot in range(1, 4):
        words |= tables[slot][codes[:, slot].long()]
    return words.view(torch.uint8).view(experts, slabs, chunks, CODE_BYTES)


def _pack_scales(scales: Tensor, slabs: int, chunks: int, nibble: bool) -> tuple[Tensor, Tensor]:
    """The scales, ordered as the codes are; and each row's multiplier, which the epilogue applies."""
    (experts, rows, groups), given = scales.shape, scales.int()
    if nibble:
        # The loop decodes code * 2^(offset - 29), which leaves 2^(least - 98).
        least = given.amin(2, keepdim=True)
        stored, exponent = given - least, least + 29
    else:
        # A scale above 128 would overflow once 126 is added, so the multiplier takes the row's excess.
        excess = (given.amax(2, keepdim=True) - 128).clamp(min=0)
        stored, exponent = (given + 126 - excess).clamp(0, 254), excess + 127
    packed = scales.new_zeros(experts, slabs * SLAB_ROWS, chunks * 2)
    packed[:, :rows, :groups] = stored.to(torch.uint8)
    packed = packed.view(experts, slabs, 12, 8, 2, chunks, 2).permute(0, 1, 5, 2, 3, 6, 4)
    if nibble:
        # A byte for each group, with the even row in its low nibble.
        packed = packed[..., 0] | (packed[..., 1] << 4)
    return packed.flatten(3), (exponent[:, :, 0] << 7).to(torch.int16).view(torch.bfloat16)


def _pack(blocks: Tensor, scales: Tensor, bias: Tensor, gated: bool, nibble: bool) -> Projection:
    experts, rows, groups = scales.shape
    # The gated rows cover the next product's padded K, and make zeros there.
    slabs, chunks = cdiv(cdiv(rows, 128) * 128 if gated else rows, SLAB_ROWS), cdiv(groups, 2)
    order = torch.arange(rows, device=blocks.device)
    if gated:
        # The activations come out in wgmma's order of K.
        c = order >> 1
        order = ((c & ~30) | ((c & 6) << 2) | ((c >> 2) & 6)) * 2 + (order & 1)

    chunk_bytes = CODE_BYTES + SLAB_ROWS * (1 if nibble else 2)
    packed = blocks.new_zeros(experts, slabs, cdiv(chunks * chunk_bytes, 128) * 128)
    by_chunk = packed[:, :, : chunks * chunk_bytes].unflatten(2, (chunks, chunk_bytes))
    aux = bias.new_zeros(experts, slabs * SLAB_ROWS, 2)
    for first in range(0, experts, 4):  # A few at a time, to keep the temporaries small.
        part = slice(first, first + 4)
        by_chunk[part, :, :, :CODE_BYTES] = _pack_codes(blocks[part][:, order], slabs, chunks)
        stored, multipliers = _pack_scales(scales[part][:, order], slabs, chunks, nibble)
        by_chunk[part, :, :, CODE_BYTES:] = stored
        aux[part, :rows, 0], aux[part, :rows, 1] = multipliers, bias[part][:, order]
    return Projection(packed, aux)


def _project(layer: Layer, gated: bool, rows: Tensor, topk_ids: Tensor, outputs: int, warps: int) -> Tensor:
    """One projection by STREAM, with a row for each pair."""
    weights, pairs = layer.gate_up if gated else layer.down, topk_ids.numel()
    out = rows.new_empty(pairs, outputs)
    _stream[(outputs // (16 if gated else 32), pairs), 32 * warps](
        *weights,
        rows,
        topk_ids,
        out,
        pairs,
        dependent=not gated,
        WARPS=warps,
        KDIM=rows.shape[1],
        NOUT=outputs,
        RB=weights.slabs.shape[1],
        GATED=gated,
        NIBBLE=layer.nibble,
    )
    return out


def _run_streamed(layer: Layer, x: Tensor, topk_ids: Tensor) -> Tensor:
    tokens, hidden = x.shape
    activated = _project(layer, True, x, topk_ids, layer.inter, warps=4)
    return _project(layer, False, activated, topk_ids, hidden, warps=8 if tokens == 1 else 4)


def _sort_rows(layer: Layer, x: Tensor, topk_ids: Tensor, widest: int) -> tuple[Tensor, Tensor, Tensor]:
    """x's rows in order by expert, each pair's place among them, and the list of tiles."""
    (tokens, hidden), (experts, slabs, _), pairs = x.shape, layer.gate_up.slabs.shape, topk_ids.numel()
    used = min(experts, pairs)
    rows, most_tiles = cdiv(pairs + 7 * used, 8) * 8, pairs // widest + used
    places, tiles = torch.empty_like(topk_ids), topk_ids.new_empty(most_tiles + 1, 4)
    ordered = x.new_empty(cdiv(hidden, 64), rows, 64)
    if tokens <= ROUTE_TOKENS:
        each = cdiv(tokens, BLOCKS)
        _route[max(cdiv(tokens, each), min(BLOCKS, most_tiles * slabs)), 1024](
            x,
            topk_ids,
            layer.gate_up.slabs,
            places,
            tiles,
            ordered,
            tokens,
            rows,
            EXPERTS=experts,
            KDIM=hidden,
            PER=each,
            NMAX=widest,
            RB1=slabs,
            NIBBLE=layer.nibble,
        )
    else:
        _sort[1, 1024](topk_ids, places, tiles, tokens, EXPERTS=experts, NMAX=widest)
        _gather[(tokens, cdiv(hidden, 1024)), 128](x, places, ordered, rows, dependent=True, KDIM=hidden)
    return ordered, places, tiles


def _run_tiled(layer: Layer, x: Tensor, topk_ids: Tensor) -> tuple[Tensor, Tensor]:
    """The experts' outputs, and each pair's row of them."""
    (experts, up_slabs, _), down_slabs = layer.gate_up.slabs.shape, layer.down.slabs.shape[1]
    sparse = topk_ids.numel() <= 64 * experts
    widest, stages, stage_bytes = (128, 5, 46080) if sparse else (160, 4, 57344)
    ordered, places, tiles = _sort_rows(layer, x, topk_ids, widest)
    rows, hidden = ordered.shape[1], x.shape[1]
    activated, y = x.new_empty(cdiv(layer.inter, 64), rows, 64), x.new_empty(rows, hidden)
    _tiled[widest][min(BLOCKS, (len(tiles) - 1) * (up_slabs + down_slabs)), 480](
        *layer.gate_up,
        *layer.down,
        ordered,
        activated,
        y,
        tiles,
        rows,
        shared_bytes=stages * stage_bytes + 1024 + 512,  # Room to align the stages, and for the queue.
        dependent=True,
        STAGES=stages,
        SLOT=stage_bytes,
        HID=hidden,
        INTER=layer.inter,
        NMAX=widest,
        RB1=up_slabs,
        RB2=down_slabs,
        HINT=sparse,
        NIBBLE=layer.nibble,
    )
    return y, places


def prepare(*weights: Tensor) -> Layer:
    (up_blocks, up_scales, up_bias), (down_blocks, down_scales, down_bias) = weights[:3], weights[3:]
    # One loop of TILED serves both products, so they share a format.
    nibble = _fits_nibbles(up_scales) and _fits_nibbles(down_scales)
    gate_up = _pack(up_blocks, up_scales, up_bias, True, nibble)
    down = _pack(down_blocks, down_scales, down_bias, False, nibble)
    return Layer(gate_up, down, up_bias.shape[1] // 2, nibble)


def run(layer: Layer, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    x, topk_ids, topk_weights = x.contiguous(), topk_ids.contiguous(), topk_weights.contiguous()
    (tokens, hidden), out = x.shape, torch.empty_like(x)
    streamed = tokens <= STREAM_TOKENS
    y, places = (_run_streamed(layer, x, topk_ids), None) if streamed else _run_tiled(layer, x, topk_ids)
    _combine[(tokens, cdiv(hidden, 1024)), 128](
        y, places, topk_weights, out, dependent=True, NOUT=hidden, SORTED=not streamed
    )
    return out
