// The float32 cosines of the few rows that the int8 copy could not rule out.

#pragma once

#include "layout.cuh"
#include "scan.cuh"

// Covers float32 rounding: that of `scan`, whose chains are this long, and that of the estimates.
constexpr float ROUNDING_SLACK = (QUADS / LANES + 64) * 0x1p-22f;

struct Contenders {
  int rows[THREADS];
  float cosines[THREADS];
  int next;  // zero between calls
};

struct Rescored {
  int count;     // over the block
  float cosine;  // of this thread's row, if it contends
};

// Every thread of the block must call it, and pass a barrier before it calls again.
__device__ __forceinline__ Rescored rescore(const Memory& memory, const float4* query,
                                            float inverse_norm, Contenders& list, bool contends,
                                            int row) {
  int place = 0;
  if (contends) list.rows[place = atomicAdd(&list.next, 1)] = row;
  const int count = __syncthreads_count(contends);
  if (count == 0) return {0, 0};
  if (threadIdx.x == 0) list.next = 0;
  scan<true>(memory, query, inverse_norm, [&](int i) { return list.rows[i]; }, count, list.cosines);
  __syncthreads();
  return {count, list.cosines[place]};
}
