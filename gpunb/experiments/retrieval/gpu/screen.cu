// The same search as `fused`, reading a quarter of the bytes. Reference: `reference.py`.
//
// The int8 copy gives each cosine to within a known error. A block computes in float32 only the
// rows whose upper bound reaches its K-th best lower bound, so the result is that of a full scan.

#include "layout.cuh"
#include "score.cuh"
#include "select.cuh"
#include "report.cuh"
#include "scan.cuh"
#include "walk.cuh"
#include "merge.cuh"
#include "rescore.cuh"

// A unit query needs no scale of its own: its 16-bit codes count these steps.
constexpr float QUERY_STEPS = 32000;
constexpr int CODE_LANES = PIECES >= 128 ? 32 : PIECES >= 64 ? 16 : PIECES >= 24 ? 8 : 4;
constexpr int MOST_GROUPS = 256;  // at least twice the largest K
// After a chunk in which most rows contended, so many are scanned without a look at their codes.
constexpr int UNSCREENED_CHUNKS = 3;

// The 16 values that meet a piece of codes lie in two halves, so that lanes read adjacent words.
struct CoarseQuery {
  int4 halves[2][PIECES];
};

struct Maxima {
  unsigned of_group[MOST_GROUPS];
  unsigned kth;
};

// A thread reads only the value that it staged itself. The caller synchronises afterwards.
__device__ __forceinline__ void stage_coarse(const float4* query, float inverse_norm,
                                             CoarseQuery& coarse) {
  for (int i = threadIdx.x; i < CODE_WIDTH; i += THREADS) {
    const float value = i < WIDTH ? ((const float*)query)[i] * inverse_norm : 0;
    ((short*)coarse.halves[i / 8 % 2])[i / 16 * 8 + i % 8] = __float2int_rn(value * QUERY_STEPS);
  }
}

// Of four int16 and four int8. NVRTC lacks the intrinsic before 12.3.
__device__ __forceinline__ int add_products(int low_halves, int high_halves, int bytes, int sum) {
  asm volatile("dp2a.lo.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(low_halves), "r"(bytes));
  asm volatile("dp2a.hi.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(high_halves), "r"(bytes));
  return sum;
}

template <bool STREAMING>
__device__ __forceinline__ void dot_codes(const Memory& memory, const Request& request,
                                          const CoarseQuery& coarse, int first, int count,
                                          float* dots) {
  const int lane = threadIdx.x % CODE_LANES, group_in_warp = threadIdx.x % 32 / CODE_LANES;
  for (int i = threadIdx.x / CODE_LANES; i - group_in_warp < count; i += THREADS / CODE_LANES) {
    const int row = row_at(first + min(i, count - 1), memory, request);
    const int4* codes = memory.codes + (i64)row * PIECES;
    constexpr int STEPS = (PIECES + CODE_LANES - 1) / CODE_LANES;
    int4 pieces[STEPS];
#pragma unroll
    for (int step = 0; step < STEPS; ++step)
      pieces[step] = load<STREAMING>(codes + min(step * CODE_LANES + lane, PIECES - 1));
    int left = 0, right = 0;
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const int piece = step * CODE_LANES + lane;
      if (PIECES % CODE_LANES == 0 || piece < PIECES) {
        const int4 c = pieces[step], a = coarse.halves[0][piece], b = coarse.halves[1][piece];
        left = add_products(a.z, a.w, c.y, add_products(a.x, a.y, c.x, left));
        right = add_products(b.z, b.w, c.w, add_products(b.x, b.y, c.z, right));
      }
    }
    int dot = left + right;
    for (int distance = CODE_LANES / 2; distance > 0; distance /= 2)
      dot += __shfl_xor_sync(~0u, dot, distance);
    if (lane == 0 && i < count) dots[i] = dot * (1 / QUERY_STEPS);
  }
}

// Keeps the order of keys, though not strictly, in the 32 bits that shared atomics are fast on.
__device__ __forceinline__ unsigned shortened(u64 key) {
  return key > ZERO_KEY ? 1u << 31 | key >> 33 : key >> 1;
}

// A value that at least k of the threads reach, and few more: the k-th of the maxima of some
// groups of threads. It costs far less than a sort. `maxima` must be zero.
__device__ __forceinline__ unsigned reached_by(int k, unsigned value, Maxima& maxima) {
  const int groups = k <= 16 ? 32 : k <= 32 ? 64 : k <= 64 ? 128 : MOST_GROUPS;
  if (value) atomicMax(&maxima.of_group[threadIdx.x & (groups - 1)], value);
  __syncthreads();
  if (threadIdx.x < groups) {
    const unsigned own = maxima.of_group[threadIdx.x];
    int reaching = 0;
#pragma unroll 32
    for (int other = 0; other < groups; ++other) reaching += maxima.of_group[other] >= own;
    if (reaching >= k) atomicMax(&maxima.kth, own);
  }
  __syncthreads();
  return maxima.kth;
}

// A neighbour's own score matters only if it could beat what its parent hands down.
__device__ __forceinline__ void sharpen(const Memory& memory, const Request& request,
                                        const float4* query, Contenders& list, Range level) {
  for (int first = level.begin; first < level.end; first += THREADS) {
    const int i = first + threadIdx.x;
    const Item own = i < level.end ? memory.queue[i] : Item{0, 0};
    const int row = row_of(own.tag);
    const bool contends =
        own.key && scaled(own.key, request.log_own_factor) >
                       scaled(__ldcg(&memory.visits[row].best_key), request.log_hop_factor);
    const float cosine = rescore(memory, query, request.inverse_norm, list, contends, row).cosine;
    if (contends) memory.queue[i].key = key_of(cosine, memory.rows[row], request);
    __syncthreads();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    screened(const __grid_constant__ Memory memory, const __grid_constant__ Request request,
             const __grid_constant__ Query argument) {
  __shared__ Pile pile;
  __shared__ Contenders list;
  __shared__ CoarseQuery coarse;
  __shared__ Maxima maxima;
  note_start(memory);
  const float4* query = stage_query(memory, argument);
  stage_coarse(query, request.inverse_norm, coarse);
  if (threadIdx.x == 0) list.next = 0;
  Selector best(pile, request.k);
  const float query_error = 0.52f / QUERY_STEPS * sqrtf(WIDTH);
  const Range range = places_of_block(request);
  int unscreened = 0;
  for (int first = range.begin; first < range.end; first += THREADS) {
    const int count = min(THREADS, range.end - first);
    const bool has_row = threadIdx.x < count;
    const int row = has_row ? row_at(first + threadIdx.x, memory, request) : 0;
    if (has_row) asm volatile("prefetch.global.L2 [%0];" ::"l"(memory.rows + row));
    const Rounding rounding = memory.roundings[row];
    if (!unscreened) {
      if (request.exceeds_l2) dot_codes<true>(memory, request, coarse, first, count, list.cosines);
      else dot_codes<false>(memory, request, coarse, first, count, list.cosines);
    }
    if (threadIdx.x < MOST_GROUPS) maxima.of_group[threadIdx.x] = 0;
    if (threadIdx.x == 0) maxima.kth = 0;
    __syncthreads();

    float low = -1, high = 1;
    if (has_row && !unscreened) {
      const float estimate = list.cosines[threadIdx.x] * rounding.scale;
      const float error = rounding.error + (1 + rounding.error) * query_error + ROUNDING_SLACK;
      low = fmaxf(estimate - error, -1);
      high = fminf(estimate + error, 1);
    }
    const Row facts = memory.rows[row];
    const u64 upper = has_row ? key_of(high, facts, request) : 0;
    if (has_row && request.keep_keys) memory.keys[row] = upper;
    bool contends = beats({upper, facts.tag}, best.floor);
    if (__syncthreads_count(contends) > THREADS / LANES) {
      const unsigned lower = contends ? shortened(key_of(low, facts, request)) : 0;
      contends &= shortened(upper) >= reached_by(request.k, lower, maxima);
    }

    const Rescored exact = rescore(memory, query, request.inverse_norm, list, contends, row);
    if (exact.count) {
      best.offer({contends ? key_of(exact.cosine, facts, request) : 0, facts.tag});
      best.settle();
    }
    if (unscreened) --unscreened;
    else if (4 * exact.count > 3 * THREADS) unscreened = UNSCREENED_CHUNKS;
  }
  if (publish(memory, best))
    merge(memory, request, pile, [&](Range level) { sharpen(memory, request, query, list, level); });
}
