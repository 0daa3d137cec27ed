"""Latent attention for Hopper: one persistent, warp-specialised launch, then a merge of what it split.

The pages of all sequences are laid end to end, and each block takes an equal share of them for 64 heads.
Queries and pages stream through one ring. One warpgroup keeps the queries in registers and turns keys into
weights, and two more each sum half of the values. Two blocks with the same pages fetch them once.
"""

import torch
import triton
from torch import Tensor

from harness.cuda import CudaKernel, tensor_map

Plan = tuple[int, int, bool, int]
"""What starting a sequence costs, in pages, with one group of heads and with several; whether L2 fetches a
page ahead of the ring; and, with several groups, how many of the next page's 36 products of scores are
issued before a page's weights are handed over."""

KNOBS = {
    "plan": [
        (2, 2, False, 28),
        (1, 3, False, 36),
        (2, 2, True, 32),
        (0, 2, False, 0),
    ]
}
LATENT, BLOCK_HEADS, SHARED_BYTES = 512, 64, 227 * 1024

PRIMITIVES = r"""
using u32 = unsigned;
using u64 = unsigned long long;

struct alignas(64) TensorMap {
    char opaque[128];
};

// 64 x 64 bfloat16, in the 128-byte swizzle.
struct Tile {
    char rows[64][128];
};

// 64 x 16 bfloat16, in unswizzled blocks of 8 x 8.
struct Strip {
    u32 blocks[8][2][32];
};

__device__ u32 address(const void* shared) { return __cvta_generic_to_shared(shared); }

// Tells the compiler that a whole warp has this value, so that it may go in a uniform register.
__device__ int uniform(int value) { return __shfl_sync(~0u, value, 0); }

__device__ bool elected() {
    u32 chosen;
    asm volatile("{ .reg .pred one; elect.sync _|one, 0xFFFFFFFF; selp.b32 %0, 1, 0, one; }" : "=r"(chosen));
    return chosen;
}

__device__ void sync_warpgroup(int warpgroup) {
    asm volatile("bar.sync %0, 128;" :: "r"(warpgroup + 1) : "memory");
}

__device__ void sync_cluster() {
    __syncwarp();
    if (CLUSTER == 1) __syncthreads();
    else asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

__device__ void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

struct Barrier {
    u64 state;

    __device__ void init(int arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(address(this)), "r"(arrivals) : "memory");
    }
    __device__ void arrive() {
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(address(this)) : "memory");
    }
    // A predicate and not a branch, so that it can stand among products in flight.
    __device__ void arrive_if(u32 wanted) {
        asm volatile("{ .reg .pred go; setp.ne.u32 go, %1, 0; @go mbarrier.arrive.shared.b64 _, [%0]; }"
                     :: "r"(address(this)), "r"(wanted) : "memory");
    }
    __device__ u32 test(u32 parity) {
        u32 passed;
        asm volatile("{ .reg .pred over; mbarrier.test_wait.parity.shared.b64 over, [%1], %2;"
                     "selp.b32 %0, 1, 0, over; }"
                     : "=r"(passed) : "r"(address(this)), "r"(parity) : "memory");
        return passed;
    }
    __device__ void arrive_in_block(int rank) {
        if (CLUSTER == 1) return arrive();
        asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1;"
                     "mbarrier.arrive.shared::cluster.b64 _, [at]; }"
                     :: "r"(address(this)), "r"(rank) : "memory");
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

__device__ u64 cache_policy(bool read_once) {
    u64 policy;
    if (read_once) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
}

#define LOAD_TILE "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"

template <int BLOCKS> __device__
void load_tile(Tile& to, const TensorMap& map, int3 at, Barrier& landed, u64 policy) {
    if constexpr (BLOCKS == 1)
        asm volatile(LOAD_TILE ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;"
                     :: "r"(address(&to)), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(address(&landed)),
                        "l"(policy) : "memory");
    else
        asm volatile(LOAD_TILE ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;"
                     :: "r"(address(&to)), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(address(&landed)),
                        "h"(short((1 << BLOCKS) - 1)), "l"(policy) : "memory");
}

__device__ void prefetch_bytes(const char* from, int bytes, u64 policy) {
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;"
                 :: "l"(from), "r"(bytes), "l"(policy) : "memory");
}

__device__ void prefetch_far(const int* from) { asm volatile("prefetch.global.L2 [%0];" :: "l"(from)); }
__device__ void prefetch(const int* from) { asm volatile("prefetch.global.L1 [%0];" :: "l"(from)); }
__device__ void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map)); }

__device__ void store_rows(const TensorMap& map, int3 at, const void* from) {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
                 :: "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(address(from)) : "memory");
}

// A fragment is a warp's 16 rows by 16 columns. They are counted from the left of a row of tiles.
__device__ u32 fragment_address(const Tile* tiles, int fragment) {
    const u32 lane = threadIdx.x % 32, row = threadIdx.x % 128 / 32 * 16 + lane % 16;
    const u32 first = 128 * row + 16 * (lane / 16 ^ lane % 8);
    return address(tiles + fragment / 4) + (first ^ fragment % 4 * 32);
}

__device__ void load_fragment(u32* to, const Tile* tiles, int fragment) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(fragment_address(tiles, fragment)) : "memory");
}

__device__ void store_fragment(Tile* tiles, int fragment, const float* from) {
    u32 pairs[4];
    for (int i = 0; i < 4; ++i)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pairs[i]) : "f"(from[2 * i + 1]), "f"(from[2 * i]));
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :: "r"(fragment_address(tiles, fragment)), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]),
                    "r"(pairs[3]) : "memory");
}

__device__ void copy_fragment(Strip& to, const Tile* tiles, int fragment) {
    u32 pairs[4];
    load_fragment(pairs, tiles, fragment);
    for (int i = 0; i < 4; ++i)
        to.blocks[threadIdx.x % 128 / 32 * 2 + i % 2][i / 2][threadIdx.x % 32] = pairs[i];
}

__device__ void copy_tile(Tile& to, const Tile& from) {
    for (int i = 0; i < 4; ++i) {
        const int at = 128 * i + threadIdx.x % 128;
        reinterpret_cast<uint4*>(&to)[at] = reinterpret_cast<const uint4*>(&from)[at];
    }
}

__device__ float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ u64 operand(const void* base, u32 offset, u32 leading, u32 stride, bool swizzled) {
    const u32 low = (address(base) & 0x3FFFF) / 16 + offset / 16 + (leading / 16 << 16);
    return u64(swizzled) << 62 | u64(stride / 16) << 32 | low;
}

// What wgmma reads at one step of 16, in a product along the rows of some tiles or down their columns.
__device__ u64 along_rows(const Strip& strip) { return operand(&strip, 0, 128, 256, false); }
__device__ u64 along_rows(const Tile* tiles, int step) {
    return operand(tiles, step / 4 * sizeof(Tile) + step % 4 * 32, 16, 1024, true);
}
__device__ u64 down_columns(const Tile* tiles, int step) {
    return operand(tiles, 2048 * step, sizeof(Tile), 1024, true);
}

template <int N> __device__ void pin(float (&sums)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) asm volatile("" : "+f"(sums[i]) :: "memory");
}

template <int N> __device__ void begin_products(float (&sums)[N]) {
    pin(sums);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int N> __device__ void await_products(float (&sums)[N]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin(sums);
}
"""

ATTEND = r"""
constexpr int STAGES = 3, TILES = 9, PAGE = 64, LATENT = 512, HELD = 31, FETCHING_WARP = 7;
constexpr int TOKEN_BYTES = 1152, ROUNDS = 12;  // Each warp finds the sequence of one round of dealing.
constexpr float SCALE = 0.10411754627697264f;  // log2(e) / sqrt(192)
constexpr float SLACK = 4;  // Weights may reach 2^SLACK, so that the sums are seldom rescaled.

// A run of one sequence's pages takes a stage for its queries, then one for each page. A run of none ends
// the block. `slot` is for a partial result, and is negative if the run is the whole sequence.
struct alignas(16) Step {
    int sequence, slot, pages_left, padding;
};

// How far the block has come in fetching its share. It is at `page` of a run that goes up to `end`, and
// the pages of the sequence after that one begin `place` into the share.
struct Progress {
    int share, place, sequence, length, slot, page, end;
};

// Once a page is scored, the weights replace its last tile, which has the rotary part of the keys.
// The scoring warpgroup has registers for HELD fragments of the queries, and the rest of them are here.
struct Shared {
    Tile tiles[STAGES][TILES], rotary_queries;
    Strip last_queries;
    float2 shrinks[STAGES][32];
    Step steps[STAGES];
    Progress progress;
    int dealt[ROUNDS];
    Barrier full[STAGES], scored[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
extern __shared__ __align__(1024) Shared shared[];

struct Cursor {
    u32 at = 0, lap = 0;

    __device__ void advance() {
        if (++at == STAGES) at = 0, lap ^= 1;
    }
};

__device__ int count_pages(int length) { return u32(length + PAGE - 1) / PAGE; }

// `splits` tells the merge of a sequence, its first slot and its count of runs. It has an entry for each
// sequence or, if shares are fewer, for the last one that begins in each share: no other can be split.
struct Fetcher {
    const TensorMap &q, &cache;
    const int *page_table, *lengths;
    int4* splits;
    const char* tokens;
    int batch, width;

    // Whole sequences are dealt to the blocks back and forth, longest first. SORTED is a power of two that
    // holds the batch. The key of the wanted rank is found a bit at a time.
    __device__ __forceinline__ void deal(int turn) const {
        constexpr int EACH = SORTED ? SORTED / 32 : 1, SPAN = 32 * EACH;
        const int workers = gridDim.y, worker = blockIdx.y, lane = threadIdx.x % 32;
        const int rank = turn * workers + (turn % 2 ? workers - 1 - worker : worker);
        int chosen = -1;
        if (rank < batch) {
            int keys[EACH], found = 0;
#pragma unroll
            for (int i = 0; i < EACH; ++i) {
                const int sequence = 32 * i + lane, length = __ldg(lengths + min(sequence, batch - 1));
                keys[i] = sequence < batch ? count_pages(length) * SPAN + sequence : 0;
            }
#pragma unroll 1
            for (int bit = 1 << (31 - __clz(width * SPAN)); bit; bit >>= 1) {
                int above = 0;
#pragma unroll
                for (int i = 0; i < EACH; ++i) above += keys[i] >= (found | bit);
                if (__reduce_add_sync(~0u, above) > rank) found |= bit;
            }
            chosen = found & (SPAN - 1);
            prefetch(page_table + (chosen * width + min(lane, width - 1)));
        }
        if (lane == 0) shared->dealt[turn] = chosen;
        if (threadIdx.x == 0) shared->progress = {0, 0, 0, 0, -1, 0, 0};
    }

    // With whole sequences, `place` counts the rounds.
    __device__ bool take_dealt(Progress& now) const {
        if (now.place == ROUNDS) return false;
        const int sequence = shared->dealt[now.place];
        if (sequence < 0) return false;
        const int length = __ldg(lengths + sequence);
        ++now.place;
        now.sequence = sequence, now.length = length, now.page = 0, now.end = count_pages(length);
        return true;
    }

    // Each lane adds up some sequences. The walk starts with the lane in which the share does.
    __device__ void find_share() const {
        const int lane = threadIdx.x % 32, each = (batch + 31) / 32, worker = blockIdx.y;
        int own = 0;
#pragma unroll 8
        for (int i = 0; i < each; ++i) {
            const int sequence = lane * each + i, length = __ldg(lengths + min(sequence, batch - 1));
            own += sequence < batch ? START_COST + count_pages(length) : 0;
        }
        int end = own;
        for (int by = 1; by < 32; by *= 2) end += __shfl_up_sync(~0u, end, by) * (lane >= by);
        const int share = (__shfl_sync(~0u, end, 31) + gridDim.y - 1) / gridDim.y;
        const bool passed = end <= share * worker;
        const int place = __reduce_add_sync(~0u, passed ? own : 0) + START_COST - share * worker;
        const int sequence = each * __popc(__ballot_sync(~0u, passed));
        if (elected()) {
            shared->progress = {share, place, sequence - 1};
            if (blockIdx.x == 0 && batch > gridDim.y) splits[worker] = {};
        }
    }

    __device__ bool find_run(Progress& now) const {
        while (now.sequence + 1 < batch && now.place < now.share) {
            const int length = __ldg(lengths + ++now.sequence), pages = count_pages(length);
            const int first = max(0, -now.place), end = min(pages, now.share - now.place);
            now.place += pages + START_COST;
            if (first >= end) continue;
            now.length = length, now.page = first, now.end = end;
            now.slot = end - first < pages ? int(blockIdx.y) + now.sequence : -1;
            if (blockIdx.x == 0 && first == 0) {
                const int runs = 1 + u32(pages - end + now.share - 1) / now.share;
                splits[batch > gridDim.y ? blockIdx.y : now.sequence] = {now.sequence, now.slot, runs};
            }
            return true;
        }
        return false;
    }

    __device__ static void announce(Cursor stage, Step step, int tiles) {
        shared->empty[stage.at].wait(stage.lap ^ 1);
        shared->steps[stage.at] = step;
        shared->full[stage.at].arrive_expecting(tiles * sizeof(Tile));
    }

    // A page that is not full is read from before its first row, so that zeros take the place of its NaN.
    __device__ __forceinline__ void fill(Cursor stage) const {
        Progress& now = shared->progress;
        Tile* const tiles = shared->tiles[stage.at];
        Barrier& full = shared->full[stage.at];
        if (now.page < now.end) {
            const int page = __ldg(page_table + (now.sequence * width + now.page++));
            const int padding = max(0, PAGE * now.page - now.length);
            announce(stage, {now.sequence, now.slot, now.end - now.page, padding}, TILES);
#pragma unroll 1
            for (int i = blockIdx.x % CLUSTER; i < TILES; i += CLUSTER)
                load_tile<CLUSTER>(tiles[i], cache, {64 * i, -padding, page}, full, cache_policy(READ_ONCE));
            if (AHEAD && now.page < now.end) {
                const int next = __ldg(page_table + (now.sequence * width + now.page));
                const int bytes = min(PAGE, now.length - PAGE * now.page) * (TOKEN_BYTES / CLUSTER);
                const char* const from = tokens + u64(next) * (PAGE * TOKEN_BYTES);
                prefetch_bytes(from + blockIdx.x % CLUSTER * bytes, bytes, cache_policy(READ_ONCE));
            }
        } else if (SORTED ? take_dealt(now) : find_run(now)) {
            const int head = 64 * blockIdx.x, sequence = now.sequence;
            announce(stage, {sequence, now.slot, now.end - now.page}, TILES);
#pragma unroll 1
            for (int i = 0; i < TILES; ++i)
                load_tile<1>(tiles[i], q, {64 * i, head, sequence}, full, cache_policy(false));
        } else {
            announce(stage, {}, 0);
        }
        if (now.page < now.end) prefetch(page_table + (now.sequence * width + now.page));
    }
};

// A thread has two heads: this one, and the one 8 further on. Its value i belongs to the (i / 2 % 2)th.
__device__ int first_head() { return 64 * blockIdx.x + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4; }

template <int N> __device__ __forceinline__ void rescale(float (&values)[N], float2 factors) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] *= i / 2 % 2 ? factors.y : factors.x;
}

struct Softmax {
    float peak = -3e38f, mass = 0;

    // Turns one head's scores into weights, and returns the factor for what was summed before.
    __device__ float weigh(float* scores) {
        float top = fmaxf(scores[0], scores[1]);
#pragma unroll
        for (int i = 4; i < 32; i += 4) top = fmaxf(top, fmaxf(scores[i], scores[i + 1]));
        for (int by = 1; by < 4; by *= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, by));
        const bool rises = top * SCALE > peak + SLACK;
        const float shrink = rises ? power_of_two(peak - top * SCALE) : 1;
        if (rises) peak = top * SCALE;
        mass *= shrink;
#pragma unroll
        for (int i = 0; i < 32; i += 4) {
            for (int j = i; j < i + 2; ++j) scores[j] = power_of_two(scores[j] * SCALE - peak);
            mass += scores[i] + scores[i + 1];
        }
        return shrink;
    }

    // Returns the factor that normalises the sums.
    __device__ float finish(float* logs, int slot, int head) {
        for (int by = 1; by < 4; by *= 2) mass += __shfl_xor_sync(~0u, mass, by);
        if (slot >= 0 && head < HEADS && threadIdx.x % 4 == 0)
            logs[slot * HEADS + head] = peak + __log2f(mass);
        return __fdividef(1, mass);
    }
};

__device__ void hand_over(Cursor& stage) {
    fence_async_proxy();
    shared->scored[stage.at].arrive();
    stage.advance();
}

// If the run's next page has landed, its scores get the tensor cores first, so that this page's values are
// summed under its softmax. A late page never holds a stage. Returns whether the arrival is still owed.
__device__ __forceinline__ u32 hand_over_or_owe(Cursor& stage, bool more) {
    Barrier& scored = shared->scored[stage.at];
    stage.advance();
    fence_async_proxy();
    const u32 owed = shared->full[stage.at].test(stage.lap) & u32(more);
    scored.arrive_if(owed ^ 1);
    return owed;
}

__device__ __forceinline__ void score(float* logs) {
    for (Cursor stage;;) {
        shared->full[stage.at].wait(stage.lap);
        int pages = uniform(shared->steps[stage.at].pages_left);
        if (pages == 0) return hand_over(stage);
        u32 queries[HELD][4];
#pragma unroll
        for (int i = 0; i < HELD; ++i) load_fragment(queries[i], shared->tiles[stage.at], i);
        copy_fragment(shared->last_queries, shared->tiles[stage.at], HELD);
        copy_tile(shared->rotary_queries, shared->tiles[stage.at][TILES - 1]);
        hand_over(stage);
        sync_warpgroup(2);

        Softmax upper, lower;
        u32 owed = 0;
#pragma unroll 1
        while (pages--) {
            Tile* const keys = shared->tiles[stage.at];
            float scores[32] = {};
            shared->full[stage.at].wait(stage.lap);
            Barrier& previous = shared->scored[stage.at ? stage.at - 1 : STAGES - 1];
            static_assert(STAGGER <= HELD + 1 || STAGGER == 4 * TILES);
            begin_products(scores);
#pragma unroll
            for (int i = 0; i < HELD; ++i) {
                add_held(scores, queries[i], along_rows(keys, i));
                if (STAGGER == i + 1) previous.arrive_if(owed);
            }
            add_shared(scores, along_rows(shared->last_queries), along_rows(keys, HELD));
            if (STAGGER == HELD + 1) previous.arrive_if(owed);
#pragma unroll
            for (int i = 0; i < 4; ++i)
                add_shared(scores, along_rows(&shared->rotary_queries, i), along_rows(keys + TILES - 1, i));
            commit_products();
            if (STAGGER == 4 * TILES) previous.arrive_if(owed);
            await_products(scores);

            if (const int padding = shared->steps[stage.at].padding) {
#pragma unroll
                for (int i = 0; i < 32; ++i)
                    if (i / 4 * 8 + i % 2 < padding - int(threadIdx.x % 4 * 2)) scores[i] = -3e38f;
            }
            float2 shrinks = {upper.weigh(scores), lower.weigh(scores + 2)};
            if (pages == 0) {
                const int slot = shared->steps[stage.at].slot, head = first_head();
                const float2 norms = {upper.finish(logs, slot, head), lower.finish(logs, slot, head + 8)};
                rescale(scores, norms);
                shrinks.x *= norms.x, shrinks.y *= norms.y;
            }
            if (threadIdx.x % 4 == 0) shared->shrinks[stage.at][threadIdx.x % 128 / 4] = shrinks;
            sync_warpgroup(2);
#pragma unroll
            for (int i = 0; i < 4; ++i) store_fragment(keys + TILES - 1, i, scores + 8 * i);
            if (STAGGER == 0) hand_over(stage);
            else owed = hand_over_or_owe(stage, pages != 0);
        }
    }
}

// There are no registers to spare for a warp that only fetches, so one of these refills what all have left.
__device__ __forceinline__ void release(Cursor& stage, const Fetcher& fetcher) {
    __syncwarp();
    if (threadIdx.x % 32 < CLUSTER) shared->empty[stage.at].arrive_in_block(threadIdx.x % 32);
    if (uniform(threadIdx.x / 32) == FETCHING_WARP && elected()) fetcher.fill({stage.at, stage.lap ^ 1});
    __syncwarp();
    stage.advance();
}

__device__ __forceinline__ void write_part(float* parts, int slot, int half, const float* sums) {
    const int head = first_head();
    // Of each 16 columns, vector t holds 2t, 2t + 1, 2t + 8 and 2t + 9. The merge puts them in order.
    float4* const to =
        reinterpret_cast<float4*>(parts + u64(slot * HEADS + head) * LATENT) + (64 * half + threadIdx.x % 4);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
        const int down = i % 2 * 8, at = i / 2 * 8 + i % 2 * 2;
        if (HEADS % 64 == 0 || head + down < HEADS)
            to[down * (LATENT / 4) + i / 2 * 4] = float4{sums[at], sums[at + 1], sums[at + 4], sums[at + 5]};
    }
}

// The output leaves through the tiles of the values that were summed last.
__device__ __forceinline__
void write_out(const TensorMap& out, int sequence, int half, const float* sums, Tile* tiles) {
    const int row = uniform(threadIdx.x % 128 / 32 * 16), head = 64 * blockIdx.x + row;
    sync_warpgroup(half);
    if (head >= HEADS) return;
#pragma unroll
    for (int i = 0; i < 16; ++i) store_fragment(tiles, i, sums + 8 * i);
    fence_async_proxy();
    __syncwarp();
    if (elected()) {
        for (int i = 0; i < 4; ++i)
            store_rows(out, {256 * half + 64 * i, head, sequence}, tiles[i].rows[row]);
        asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
    }
}

__device__ __forceinline__
void sum_values(const Fetcher& fetcher, const TensorMap& out, float* parts, int half) {
    for (Cursor stage;; release(stage, fetcher)) {
        shared->scored[stage.at].wait(stage.lap);
        int pages = uniform(shared->steps[stage.at].pages_left);
        if (pages == 0) return;
        float sums[128] = {};
#pragma unroll 1
        do {
            release(stage, fetcher);
            shared->scored[stage.at].wait(stage.lap);
            const float2 shrinks = shared->shrinks[stage.at][threadIdx.x % 128 / 4];
            if (__any_sync(~0u, shrinks.x != 1 || shrinks.y != 1)) rescale(sums, shrinks);
            const Tile* const tiles = shared->tiles[stage.at];
            begin_products(sums);
#pragma unroll
            for (int i = 0; i < PAGE / 16; ++i)
                add_values(sums, along_rows(tiles + TILES - 1, i), down_columns(tiles + 4 * half, i));
            commit_products();
            await_products(sums);
        } while (--pages);

        const Step& step = shared->steps[stage.at];
        if (const int slot = uniform(step.slot); slot >= 0) write_part(parts, slot, half, sums);
        else write_out(out, uniform(step.sequence), half, sums, shared->tiles[stage.at] + 4 * half);
    }
}

extern "C" __global__ __launch_bounds__(384, 1) void attend(
    const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap cache,
    const __grid_constant__ TensorMap out, const int* page_table, const int* lengths, float* parts,
    float* logs, int4* splits, const char* tokens, int batch, int width
) {
    const int warp = uniform(threadIdx.x / 32);
    const Fetcher fetcher = {q, cache, page_table, lengths, splits, tokens, batch, width};
    if (threadIdx.x == 352) prefetch_map(q), prefetch_map(cache), prefetch_map(out);
    // Between them, the blocks bring the page table to L2 while the lengths are on their way.
    if (warp == 10) {
        const int entry = 8 * (32 * (blockIdx.y * gridDim.x + blockIdx.x) + threadIdx.x % 32);
        if (entry < batch * width) prefetch_far(page_table + entry);
    }
    __syncwarp();
    if (SORTED) fetcher.deal(warp);
    else if (warp == FETCHING_WARP) fetcher.find_share();
    if (const int i = threadIdx.x; i < STAGES) {
        shared->full[i].init(1), shared->scored[i].init(128), shared->empty[i].init(8 * CLUSTER);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
        fence_async_proxy();
    }
    sync_cluster();
    asm volatile("griddepcontrol.launch_dependents;");
    if (warp == FETCHING_WARP && elected())
#pragma unroll 1
        for (u32 i = 0; i < STAGES; ++i) fetcher.fill({i, 0});
    __syncwarp();

    if (warp < 8) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 160;");
        sum_values(fetcher, out, parts, warp / 4);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 184;");
        score(logs);
    }
    // A block must outlive the other's arrivals at its barriers.
    if (CLUSTER > 1) sync_cluster();
}
"""


def _wgmma(name: str, n: int, *, in_registers: bool = False, transposed: bool = False) -> str:
    """A function that adds a 64 x 16 by 16 x n product to `d`. PTX has to name each register of the sums."""
    outputs = [f'"+f"(d[{i}])' for i in range(n // 2)]
    inputs = [f'"r"(a[{i}])' for i in range(4)] if in_registers else ['"l"(a)']
    *names, right = (f"%{i}" for i in range(len(outputs) + len(inputs) + 1))
    sums, left = ", ".join(names[: n // 2]), ", ".join(names[n // 2 :])
    operands = f"{{{left}}}, {right}, 1, 1, 1" if in_registers else f"{left}, {right}, 1, 1, 1, 0"
    return f"""
__device__ __forceinline__ void {name}(float* d, {"const u32*" if in_registers else "u64"} a, u64 b) {{
    asm volatile("wgmma.mma_async.sync.aligned.m64n{n}k16.f32.bf16.bf16"
                 " {{{sums}}}, {operands}, {transposed:d};"
                 : {", ".join(outputs)} : {", ".join(inputs)}, "l"(b));
}}"""


_attend = CudaKernel(
    PRIMITIVES
    + _wgmma("add_held", 64, in_registers=True)
    + _wgmma("add_shared", 64)
    + _wgmma("add_values", 256, transposed=True)
    + ATTEND,
    "attend",
)


MERGE = r"""
using u32 = unsigned;
using u64 = unsigned long long;

__device__ float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

__device__ __forceinline__ float sum_ways(float x) {
#pragma unroll
    for (int by = 32 / WAYS; by < 32; by *= 2) x += __shfl_xor_sync(~0u, x, by);
    return x;
}

// A warp has some columns of one head of a split sequence, and shares its runs among WAYS groups of lanes.
// A thread loads VECTORS vectors from each of DEPTH runs at once. Each run counts by its share of the
// softmax's denominator.
extern "C" __global__ __launch_bounds__(256) void merge_runs(
    float4* parts, float* logs, int4* splits, uint2* out
) {
    constexpr int ROW = 128, LANES = 32 / WAYS, WARPS = ROW / (LANES * VECTORS);
    const int lane = threadIdx.x % 32, warp = 8 * blockIdx.x + threadIdx.x / 32;
    const int head = warp / WARPS, column = warp % WARPS * LANES * VECTORS + lane % LANES;
    asm volatile("griddepcontrol.wait;" ::: "memory");
    const int4 split = splits[blockIdx.y];
    const int sequence = split.x, slot = split.y, runs = split.z;
    if (runs < 2 || head >= HEADS) return;

    float peak = -3e38f, mass = 0;
    float4 total[VECTORS] = {};
#pragma unroll 1
    for (int first = lane / LANES; first < runs; first += WAYS * DEPTH) {
        const u64 row = u64(slot + first) * HEADS + head;
        const float* const first_log = logs + row;
        const float4* const first_part = parts + row * ROW + column;
        float levels[DEPTH];
        float4 part[DEPTH][VECTORS];
#pragma unroll
        for (int i = 0; i < DEPTH; ++i) {
            const bool live = first + i * WAYS < runs;
            levels[i] = -3e38f;
            if (live) levels[i] = first_log[i * WAYS * HEADS];
#pragma unroll
            for (int j = 0; j < VECTORS; ++j) {
                part[i][j] = float4{0.f, 0.f, 0.f, 0.f};
                if (live) part[i][j] = first_part[i * WAYS * HEADS * ROW + j * LANES];
            }
        }
        float higher = peak;
#pragma unroll
        for (int i = 0; i < DEPTH; ++i) higher = fmaxf(higher, levels[i]);
        const float shrink = power_of_two(peak - higher);
        peak = higher, mass *= shrink;
#pragma unroll
        for (int j = 0; j < VECTORS; ++j)
            total[j].x *= shrink, total[j].y *= shrink, total[j].z *= shrink, total[j].w *= shrink;
#pragma unroll
        for (int i = 0; i < DEPTH; ++i) {
            const float weight = power_of_two(levels[i] - peak);
            mass += weight;
#pragma unroll
            for (int j = 0; j < VECTORS; ++j) {
                total[j].x += weight * part[i][j].x, total[j].y += weight * part[i][j].y;
                total[j].z += weight * part[i][j].z, total[j].w += weight * part[i][j].w;
            }
        }
    }

    float top = peak;
#pragma unroll
    for (int by = LANES; by < 32; by *= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, by));
    const float share = power_of_two(peak - top), factor = __fdividef(share, sum_ways(share * mass));
    // Neighbours swap a pair of columns, which leaves each with four in a row.
    const int odd = lane % 2;
    uint2* const to = out + (u64(sequence) * HEADS + head) * ROW + (column / 4 * 4 + 2 * odd + lane / 2 % 2);
#pragma unroll
    for (int j = 0; j < VECTORS; ++j) {
        const float x = sum_ways(total[j].x * factor), y = sum_ways(total[j].y * factor);
        const float z = sum_ways(total[j].z * factor), w = sum_ways(total[j].w * factor);
        const u32 low = pack(x, y), high = pack(z, w);
        const u32 other = __shfl_xor_sync(~0u, odd ? low : high, 1);
        if (lane < LANES) to[j * LANES] = uint2{odd ? other : low, odd ? high : other};
    }
}
"""

_merge = CudaKernel(MERGE, "merge_runs")


def _merge_shape(rows: int, runs: int) -> tuple[int, int, int]:
    """WAYS, VECTORS and DEPTH, for so many heads in all, each in up to about so many runs."""
    if rows <= 256 and runs > 8:
        return 4, 1, 9
    if rows >= 2048 and runs <= 4:
        return 1, 4, min(runs, 3)
    return 1, 1, min(runs, 8)


def run(
    q: Tensor, cache: Tensor, page_table: Tensor, lengths: Tensor, plan: Plan = (2, 2, False, 28)
) -> Tensor:
    (batch, width), heads = page_table.shape, q.shape[1]
    groups = triton.cdiv(heads, BLOCK_HEADS)
    narrow_cost, wide_cost, ahead, stagger = plan
    start_cost = wide_cost if groups > 1 else narrow_cost
    cluster = 2 if groups % 2 == 0 else 1
    workers = max(1, torch.cuda.get_device_properties(q.device).multi_processor_count // groups)
    # Dealing leaves blocks uneven by at most one sequence, so it is for many short ones.
    whole = width <= 32 and 3 * workers // 2 <= batch <= min(512, 12 * workers)

    out, splits = q.new_empty(batch, heads, LATENT), lengths.new_empty(min(batch, workers), 4)
    parts = q.new_empty(batch + workers, heads, LATENT, dtype=torch.float32)
    logs = parts.new_empty(batch + workers, heads)
    _attend[(groups, workers), 384](
        tensor_map(q, (1, 64, 64), swizzle=128),
        tensor_map(cache, (1, 64, 64), swizzle=128),
        tensor_map(out, (1, 16, 64), swizzle=128),
        page_table,
        lengths,
        parts,
        logs,
        splits,
        cache,
        batch,
        width,
        shared_bytes=SHARED_BYTES,
        cluster=cluster,
        HEADS=heads,
        CLUSTER=cluster,
        START_COST=start_cost,
        STAGGER=stagger if groups > 1 else 0,
        READ_ONCE=groups == cluster,
        SORTED=max(32, triton.next_power_of_2(batch)) if whole else 0,
        AHEAD=bool(ahead) and cache.is_contiguous(),
        SHARED_BYTES=SHARED_BYTES,
    )
    if not whole:
        ways, vectors, depth = _merge_shape(len(splits) * heads, 2 + 2 * workers // batch)
        grid = triton.cdiv(heads * (4 * ways // vectors), 8), len(splits)
        _merge[grid, 256](
            parts, logs, splits, out, dependent=True, HEADS=heads, WAYS=ways, VECTORS=vectors, DEPTH=depth
        )
    return out
