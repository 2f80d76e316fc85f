// Exact top-K within one block of THREADS. Every thread of the block must make each call.

#pragma once

#include "layout.cuh"
#include "score.cuh"

constexpr int ITEMS_PER_THREAD = 2;
constexpr int CAPACITY = ITEMS_PER_THREAD * THREADS;  // room for K <= THREADS plus one offer each

// By value and without short-circuits, so that it is one load and no branch.
__device__ __forceinline__ bool beats(Item a, Item b) {
  return (a.key > b.key) | ((a.key == b.key) & (a.tag < b.tag));
}

// From L2, because another SM or an atomic wrote it, and this SM's L1 may be stale.
__device__ __forceinline__ Item load_fresh(const Item* item) {
  const ulonglong2 words = __ldcg((const ulonglong2*)item);
  return {words.x, words.y};
}

__device__ __forceinline__ int count_better(const Item* sorted, int length, const Item& item) {
  int low = 0;
  while (low < length) {
    const int middle = (low + length) / 2;
    if (beats(sorted[middle], item)) low = middle + 1;
    else length = middle;
  }
  return low;
}

// A warp for each item, whose rank is the number of lanes that hold a better one.
__device__ __forceinline__ void sort_few(Item* items, int count) {
  const int lane = threadIdx.x % 32, home = threadIdx.x / 32;
  const Item mine = items[home], other = items[lane];
  const int rank = __popc(__ballot_sync(~0u, lane < count && beats(other, mine)));
  __syncthreads();
  if (lane == 0 && home < count) items[rank] = mine;
  __syncthreads();
}

// Leaves the best `keep` of `count` distinct items at the front, in order.
//
// A merge sort in which each thread follows its own items: their rank in a run of 32 comes from
// counting, and each merge adds their rank in the other run. Those ranked past `keep` drop out,
// so a small K costs only short searches.
__device__ __noinline__ void sort_best(Item* items, int count, int keep) {
  __builtin_assume(__isShared(items));
  Item mine[ITEMS_PER_THREAD];
  int rank[ITEMS_PER_THREAD];
#pragma unroll
  for (int slot = 0; slot < ITEMS_PER_THREAD; ++slot) {
    const int home = threadIdx.x + slot * THREADS, run = home & ~31;
    rank[slot] = keep;
    if (home < count) {
      mine[slot] = items[home];
      rank[slot] = 0;
      const int end = min(run + 32, count);
#pragma unroll 8
      for (int other = run; other < end; ++other) rank[slot] += beats(items[other], mine[slot]);
    }
  }
  for (int width = 32;; width *= 2) {
    __syncthreads();
#pragma unroll
    for (int slot = 0; slot < ITEMS_PER_THREAD; ++slot)
      if (rank[slot] < keep)
        items[((threadIdx.x + slot * THREADS) & -width) + rank[slot]] = mine[slot];
    __syncthreads();
    if (width >= count) return;
#pragma unroll
    for (int slot = 0; slot < ITEMS_PER_THREAD; ++slot) {
      const int other_run = ((threadIdx.x + slot * THREADS) & -width) ^ width;
      const int length = min(count - other_run, min(width, keep));
      if (rank[slot] < keep) rank[slot] += count_better(items + other_run, length, mine[slot]);
    }
  }
}

constexpr int MOST_GROUPS = 256;  // With a larger k, `reached_by` gives 0.

struct Maxima {
  unsigned of_group[MOST_GROUPS];
  unsigned kth;

  __device__ void clear() {
    if (threadIdx.x < MOST_GROUPS) of_group[threadIdx.x] = 0;
    if (threadIdx.x == 0) kth = 0;
  }
};

// A value that at least k of the threads reach, and few more: the k-th of the maxima of some
// groups of threads. It costs far less than a sort. `maxima` must be clear.
__device__ __forceinline__ unsigned reached_by(int k, unsigned value, Maxima& maxima) {
  const int groups = k <= 16 ? 32 : k <= 32 ? 64 : k <= 64 ? 128 : MOST_GROUPS;
  if (value) atomicMax(&maxima.of_group[threadIdx.x & (groups - 1)], value);
  __syncthreads();
  if (groups == 32) {  // As in `sort_few`.
    const unsigned own = maxima.of_group[threadIdx.x / 32];
    const unsigned other = maxima.of_group[threadIdx.x % 32];
    if (__popc(__ballot_sync(~0u, other >= own)) >= k && threadIdx.x % 32 == 0)
      atomicMax(&maxima.kth, own);
  } else if (threadIdx.x < groups) {
    const unsigned own = maxima.of_group[threadIdx.x];
    int reaching = 0;
#pragma unroll 32
    for (int other = 0; other < groups; ++other) reaching += maxima.of_group[other] >= own;
    if (reaching >= k) atomicMax(&maxima.kth, own);
  }
  __syncthreads();
  return maxima.kth;
}

struct Pile {
  Item items[CAPACITY];
  Maxima maxima;
  int next;
};

// Keeps the best k of all that is offered. Once k are known, most offers fail one comparison.
struct Selector {
  Pile& pile;
  const int k;
  int count;
  bool sorted;
  Item floor;

  __device__ Selector(Pile& pile, int k) : pile(pile), k(k), count(0), sorted(true), floor{0, 0} {
    if (threadIdx.x == 0) pile.next = 0;
    pile.maxima.clear();
    __syncthreads();
  }

  // The first offer may be this one, which drops most of what a sort would.
  __device__ bool offer_first(const Item& item) {
    const unsigned key = shortened(item.key);
    return offer(key >= reached_by(k, key, pile.maxima) ? item : Item{0, 0});
  }

  __device__ bool offer(const Item& item) {
    const bool accepted = beats(item, floor);
    if (accepted) pile.items[atomicAdd(&pile.next, 1)] = item;
    const int arrivals = __syncthreads_count(accepted);
    count += arrivals;
    sorted = sorted && arrivals == 0;
    if (count > CAPACITY - THREADS || (floor.key == 0 && count >= k)) settle();
    return accepted;
  }

  // Afterwards pile.items[0 .. count) are the best so far, in order.
  __device__ void settle() {
    if (sorted) return;
    if (threadIdx.x == 0) pile.next = min(count, k);
    if (count <= 32) sort_few(pile.items, count);
    else sort_best(pile.items, count, k);
    count = min(count, k);
    sorted = true;
    if (count == k) floor = pile.items[k - 1];
  }
};
