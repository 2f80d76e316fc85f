// The four stages of a search, each as a kernel, and all four fused into one.
// Reference: `reference.py`.
//
// A search is bound by reading the vectors once, or at small N by launches and copies. So the
// query arrives as a kernel argument, the last block to finish merges the blocks' shortlists,
// and results go straight to host memory: one launch does it all.

#include "layout.cuh"
#include "score.cuh"
#include "select.cuh"
#include "report.cuh"
#include "scan.cuh"
#include "walk.cuh"
#include "merge.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    fused(const __grid_constant__ Memory memory, const __grid_constant__ Request request,
          const __grid_constant__ Query argument) {
  __shared__ Pile pile;
  __shared__ float cosines[THREADS];
  note_start(memory);
  const float4* query = stage_query(memory, argument);
  Selector best(pile, request.k);
  const Range range = places_of_block(request);
  for (int first = range.begin; first < range.end; first += THREADS) {
    const int count = min(THREADS, range.end - first);
    const int row = threadIdx.x < count ? row_at(first + threadIdx.x, memory, request) : 0;
    if (threadIdx.x < count) prefetch(memory.rows + row);
    compute_cosines(memory, request, query, first, count, cosines);
    __syncthreads();
    Item item{0, 0};
    if (threadIdx.x < count) {
      const Row facts = memory.rows[row];
      item = {key_of(cosines[threadIdx.x], facts, request), facts.tag};
      if (request.keep_keys) memory.keys[row] = item.key;
    }
    if (first == range.begin && count > 32) best.offer_first(item);
    else best.offer(item);
  }
  if (publish(memory, best)) merge(memory, request, pile, KeysAreExact());
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    similarity(const __grid_constant__ Memory memory, const __grid_constant__ Request request,
               const __grid_constant__ Query argument) {
  note_start(memory);
  const float4* query = stage_query(memory, argument);
  __syncthreads();
  const Range range = places_of_block(request);
  compute_cosines(memory, request, query, range.begin, range.end - range.begin,
                  memory.cosines + range.begin);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    rerank(const __grid_constant__ Memory memory, const __grid_constant__ Request request) {
  const Range range = places_of_block(request);
  for (int place = range.begin + threadIdx.x; place < range.end; place += THREADS) {
    const int row = row_at(place, memory, request);
    memory.keys[row] = key_of(memory.cosines[place], memory.rows[row], request);
  }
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
  const Range range = places_of_block(request);
  for (int first = range.begin; first < range.end; first += THREADS) {
    Item item{0, 0};
    if (first + threadIdx.x < range.end) {
      const int row = row_at(first + threadIdx.x, memory, request);
      item = {memory.keys[row], memory.rows[row].tag};
    }
    best.offer(beats(ceiling, item) ? item : Item{0, 0});
  }
  if (publish(memory, best)) merge(memory, request, pile, KeysAreExact());
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    walk(const __grid_constant__ Memory memory, const __grid_constant__ Request request) {
  __shared__ Pile pile;
  walk_from(memory.counters->matches, memory, request, pile, KeysAreExact());
  announce(memory, request, time_of_start(memory));
}
