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
    // An atomicInc between two fences, but cheaper. It wraps to zero, ready for the next launch.
    unsigned earlier;
    asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(&memory.counters->finished_blocks), "r"(gridDim.x - 1)
                 : "memory");
    last = earlier == gridDim.x - 1;
  }
  return __syncthreads_or(last);
}

// Reads the shortlists a few ranks at a time. When a whole rank is refused, so would every later
// one be.
template <typename Sharpen>
__device__ __forceinline__ void merge(const Memory& memory, const Request& request, Pile& pile,
                                      Sharpen sharpen) {
  const int earlier_matches = request.offset ? memory.counters->matches : 0;
  const u64 started = time_of_start(memory);
  Selector best(pile, request.k);
  const int ranks = THREADS / gridDim.x;  // at least 2
  for (int first = 0; first < request.k; first += ranks) {
    const int rank = first + threadIdx.x / gridDim.x;
    Item item{0, 0};
    if (rank < min(first + ranks, request.k))
      item = load_fresh(memory.shortlists + first * gridDim.x + threadIdx.x);
    const bool accepted = first == 0 ? best.offer_first(item) : best.offer(item);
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
  announce(memory, request, started);
}
