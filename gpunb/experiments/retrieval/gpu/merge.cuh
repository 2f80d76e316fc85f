// From the blocks' shortlists to the result.

#pragma once

#include "layout.cuh"
#include "report.cuh"
#include "select.cuh"
#include "walk.cuh"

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
template <typename Sharpen>
__device__ __forceinline__ void merge(const Memory& memory, const Request& request, Pile& pile,
                                      Sharpen sharpen) {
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
    const int position = request.offset + threadIdx.x;
    const Item match = memory.queue[position] = pile.items[threadIdx.x];
    report(memory.table, memory.table_rows, request, position, match, 0, NO_PARENT);
  }
  const int matches = earlier_matches + best.count;
  if (threadIdx.x == 0) {
    memory.counters->matches = matches;
    memory.header[MATCHES] = matches;
  }
  if (request.hops) walk_from(matches, memory, request, pile, sharpen);
  announce(memory, request);
}
