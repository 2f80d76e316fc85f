// The four stages of a search, each as a kernel, and all four fused into one.
// Reference: `numpy_search.py`.
//
// A search is bound by reading the vectors once, or at small N by launches and copies. So the
// query arrives as a kernel argument, the last block to finish merges the blocks' shortlists,
// and results go straight to host memory: one launch does it all.

#include "layout.cuh"
#include "score.cuh"
#include "select.cuh"
#include "report.cuh"
#include "walk.cuh"

// Arguments are limited to 4 KiB in all.
constexpr bool QUERY_IS_ARGUMENT = QUADS <= 240;
constexpr int ARGUMENT_QUADS = QUERY_IS_ARGUMENT ? QUADS : 1;
// Threads that share a vector: few enough that each has four loads in flight.
constexpr int LANES = QUADS >= 128 ? 32 : QUADS >= 64 ? 16 : QUADS >= 32 ? 8 : QUADS >= 16 ? 4 : 1;

struct Query {
  float values[4 * ARGUMENT_QUADS];
};

__device__ __forceinline__ Range rows_of_block(const Memory& memory) {
  const int count = memory.count, share = (count + gridDim.x - 1) / gridDim.x;
  const int begin = min(share * (int)blockIdx.x, count);
  return {begin, min(begin + share, count)};
}

// The caller synchronises before reading it.
__device__ __forceinline__ const float4* stage_query(const Memory& memory, const Query& argument) {
  if (!QUERY_IS_ARGUMENT) return memory.query;
  __shared__ float4 staged[ARGUMENT_QUADS];
  if (threadIdx.x < 4 * QUADS) ((float*)staged)[threadIdx.x] = argument.values[threadIdx.x];
  return staged;
}

// Loads that bypass L1 read memory faster, but L2 then evicts their lines first. So they are for
// a matrix too large to stay in L2 anyway.
template <bool STREAMING>
__device__ __forceinline__ float4 load(const float4* address) {
  if (!STREAMING) return __ldg(address);
  float4 v;
  asm volatile("ld.global.nc.L1::no_allocate.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "l"(address));
  return v;
}

// Writes cosines[i] for row first + i. Every row is summed in the same order, so equal vectors
// get equal cosines wherever they lie.
template <bool STREAMING>
__device__ __forceinline__ void scan(const Memory& memory, const Request& request,
                                     const float4* query, int first, int count, float* cosines) {
  const int lane = threadIdx.x % LANES, group_in_warp = threadIdx.x % 32 / LANES;
  for (int i = threadIdx.x / LANES; i - group_in_warp < count; i += THREADS / LANES) {
    const float4* vector = memory.vectors + (i64)(first + min(i, count - 1)) * QUADS;
    float4 sums = {0, 0, 0, 0};
#pragma unroll 8
    for (int step = 0; step < (QUADS + LANES - 1) / LANES; ++step) {
      const int quad = step * LANES + lane;
      if (QUADS % LANES == 0 || quad < QUADS) {
        const float4 v = load<STREAMING>(vector + quad), q = query[quad];
        sums = {fmaf(v.x, q.x, sums.x), fmaf(v.y, q.y, sums.y), fmaf(v.z, q.z, sums.z),
                fmaf(v.w, q.w, sums.w)};
      }
    }
    float dot = (sums.x + sums.y) + (sums.z + sums.w);
    for (int distance = LANES / 2; distance > 0; distance /= 2)
      dot += __shfl_xor_sync(~0u, dot, distance);
    if (lane == 0 && i < count) cosines[i] = fminf(fmaxf(dot * request.inverse_norm, -1), 1);
  }
}

__device__ __forceinline__ void compute_cosines(const Memory& memory, const Request& request,
                                                const float4* query, int first, int count,
                                                float* cosines) {
  if (memory.exceeds_l2) scan<true>(memory, request, query, first, count, cosines);
  else scan<false>(memory, request, query, first, count, cosines);
}

// Publishes this block's shortlist. True in the one block that finishes last.
__device__ __forceinline__ bool publish(const Memory& memory, Selector& best) {
  best.settle();
  const int rank = threadIdx.x;
  if (rank < best.k)
    memory.shortlists[rank * gridDim.x + blockIdx.x] =
        rank < best.count ? best.pile.items[rank] : Item{0, 0};
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    // The counter wraps to zero, ready for the next launch.
    last = atomicInc(&memory.counters->finished_blocks, gridDim.x - 1) == gridDim.x - 1;
    __threadfence();
  }
  return __syncthreads_or(last);
}

// Reads the shortlists a few ranks at a time. Their heads alone set a high floor, and when a
// whole rank is refused, so would every later one be.
__device__ __forceinline__ void merge(const Memory& memory, const Request& request, Pile& pile) {
  const int earlier_matches = request.offset ? memory.counters->matches : 0;
  Selector best(pile, request.k);
  const int ranks = THREADS / gridDim.x;  // at least 2
  for (int first = 0; first < request.k; first += ranks) {
    const int rank = first + threadIdx.x / gridDim.x;
    Item item{0, 0};
    if (rank < min(first + ranks, request.k))
      item = load_fresh(memory.shortlists + first * gridDim.x + threadIdx.x);
    if (first == 0) best.offer(rank == 0 ? item : Item{0, 0});
    const bool accepted = best.offer(rank == 0 ? Item{0, 0} : item);
    if (!__syncthreads_or(accepted && rank == first + ranks - 1)) break;
  }
  best.settle();
  if (threadIdx.x < best.count) {
    memory.queue[request.offset + threadIdx.x] = pile.items[threadIdx.x];
    report(memory, request, request.offset + threadIdx.x, pile.items[threadIdx.x], 0, NO_PARENT);
  }
  const int matches = earlier_matches + best.count;
  if (threadIdx.x == 0) {
    memory.counters->matches = matches;
    memory.header[MATCHES] = matches;
  }
  if (request.hops) walk_from(matches, memory, request, pile);
  announce(memory, request);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    fused(const __grid_constant__ Memory memory, const __grid_constant__ Request request,
          const __grid_constant__ Query argument) {
  __shared__ Pile pile;
  __shared__ float cosines[THREADS];
  const float4* query = stage_query(memory, argument);
  Selector best(pile, request.k);
  const Range range = rows_of_block(memory);
  for (int first = range.begin; first < range.end; first += THREADS) {
    const int count = min(THREADS, range.end - first), row = first + threadIdx.x;
    if (threadIdx.x < count) asm volatile("prefetch.global.L2 [%0];" ::"l"(memory.rows + row));
    compute_cosines(memory, request, query, first, count, cosines);
    __syncthreads();
    Item item{0, 0};
    if (threadIdx.x < count) {
      const Row facts = memory.rows[row];
      item = {key_of(cosines[threadIdx.x], facts, request), facts.tag};
      if (request.keep_keys) memory.keys[row] = item.key;
    }
    best.offer(item);
  }
  if (publish(memory, best)) merge(memory, request, pile);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    similarity(const __grid_constant__ Memory memory, const __grid_constant__ Request request,
               const __grid_constant__ Query argument) {
  const float4* query = stage_query(memory, argument);
  __syncthreads();
  const Range range = rows_of_block(memory);
  compute_cosines(memory, request, query, range.begin, range.end - range.begin,
                  memory.cosines + range.begin);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    rerank(const __grid_constant__ Memory memory, const __grid_constant__ Request request) {
  const Range range = rows_of_block(memory);
  for (int row = range.begin + threadIdx.x; row < range.end; row += THREADS)
    memory.keys[row] = key_of(memory.cosines[row], memory.rows[row], request);
}

// Selects from stored keys. With an offset it finds the next page: the best of those that rank
// below the last match so far.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    top_k(const __grid_constant__ Memory memory, const __grid_constant__ Request request) {
  __shared__ Pile pile;
  Selector best(pile, request.k);
  Item ceiling{~0ull, 0};
  if (request.offset) {
    const bool exhausted = memory.counters->matches < request.offset;
    ceiling = exhausted ? Item{0, 0} : memory.queue[request.offset - 1];
  }
  const Range range = rows_of_block(memory);
  for (int first = range.begin; first < range.end; first += THREADS) {
    const int row = first + threadIdx.x;
    const Item item = row < range.end ? Item{memory.keys[row], memory.rows[row].tag} : Item{0, 0};
    best.offer(beats(ceiling, item) ? item : Item{0, 0});
  }
  if (publish(memory, best)) merge(memory, request, pile);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    walk(const __grid_constant__ Memory memory, const __grid_constant__ Request request) {
  __shared__ Pile pile;
  walk_from(memory.counters->matches, memory, request, pile);
  announce(memory, request);
}
