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
#include "estimate.cuh"
#include "sift.cuh"

// After a chunk in which most rows contended, so many are scanned without a look at their codes.
constexpr int UNSCREENED_CHUNKS = 3;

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

// With SIFTED, it looks only at the rows that `sift` has left in the running.
template <bool SIFTED>
__device__ __forceinline__ void screen(const Memory& memory, const Request& request,
                                       const Query& argument) {
  __shared__ Pile pile;
  __shared__ Contenders list;
  __shared__ CoarseQuery coarse;
  const float4* query = stage_query(memory, argument);
  stage_coarse(query, request.inverse_norm, coarse);
  if (threadIdx.x == 0) list.next = 0;
  Selector best(pile, request.k);
  Request scope = request;
  Range range = places_of_block(request);
  const unsigned bar = SIFTED ? list_survivors(memory, pile.maxima, scope, range) : 0;
  int unscreened = 0;
  for (int first = range.begin; first < range.end; first += THREADS) {
    const int count = min(THREADS, range.end - first);
    const bool has_row = threadIdx.x < count;
    const int row = has_row ? row_at(first + threadIdx.x, memory, scope) : 0;
    if (has_row) prefetch(memory.rows + row);
    const Rounding rounding = memory.roundings[row];
    if (!unscreened) {
      if (request.exceeds_l2) dot_codes<true>(memory, scope, coarse, first, count, list.cosines);
      else dot_codes<false>(memory, scope, coarse, first, count, list.cosines);
    }
    pile.maxima.clear();
    __syncthreads();

    const Row facts = memory.rows[row];
    Bounds cosine{-1, 1};
    if (has_row && !unscreened) cosine = bounds_of(list.cosines[threadIdx.x], rounding);
    const u64 upper = has_row ? key_of(cosine.high, facts, request) : 0;
    if (has_row && request.keep_keys) memory.keys[row] = upper;
    bool contends = beats({upper, facts.tag}, best.floor) & (shortened(upper) >= bar);
    if (__syncthreads_count(contends) > THREADS / LANES) {
      const unsigned lower = contends ? shortened(key_of(cosine.low, facts, request)) : 0;
      contends &= shortened(upper) >= reached_by(request.k, lower, pile.maxima);
    }

    const Rescored exact = rescore(memory, query, request.inverse_norm, list, contends, row);
    if (exact.count) {
      best.offer({contends ? key_of(exact.cosine, facts, request) : 0, facts.tag});
      best.settle();
    }
    if (unscreened) --unscreened;
    else if (4 * exact.count > 3 * THREADS) unscreened = UNSCREENED_CHUNKS;
  }
  if (!publish(memory, best)) return;
  if (SIFTED && threadIdx.x == 0) memory.header[SURVIVORS] = __ldcg(&memory.counters->survivors);
  merge(memory, request, pile, [&](Range level) { sharpen(memory, request, query, list, level); });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    screened(const __grid_constant__ Memory memory, const __grid_constant__ Request request,
             const __grid_constant__ Query argument) {
  note_start(memory);
  screen<false>(memory, request, argument);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    sifted(const __grid_constant__ Memory memory, const __grid_constant__ Request request,
           const __grid_constant__ Query argument) {
  screen<true>(memory, request, argument);
}
