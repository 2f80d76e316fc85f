// Results go straight into host memory, where the host is watching for them.

#pragma once

#include "../../../cuda/stamps.cuh"
#include "layout.cuh"
#include "score.cuh"

__device__ __forceinline__ void report(i64* table, i64 table_rows, const Request& request,
                                       i64 position, const Item& item, i64 hop, i64 parent) {
  i64* cell = table + position;
  cell[IDS * table_rows] = id_of(item.tag);
  cell[SCORES * table_rows] = __double_as_longlong(score_of(item.key, request));
  cell[KEYS * table_rows] = item.key;
  cell[HOPS * table_rows] = hop;
  cell[PARENTS * table_rows] = parent;
}

__device__ __forceinline__ void note_start(const Memory& memory) {
  if (blockIdx.x == 0 && threadIdx.x == 0) memory.counters->started = nanoseconds();
}

// Read it well before it is announced, so that nothing waits for it.
__device__ __forceinline__ u64 time_of_start(const Memory& memory) {
  return threadIdx.x == 0 ? __ldcg(&memory.counters->started) : 0;
}

// The stamp becomes visible only after everything that this block has reported.
__device__ __forceinline__ void announce(const Memory& memory, const Request& request,
                                         u64 started) {
  if (!request.stamp) return;
  __syncthreads();
  if (threadIdx.x == 0) {
    memory.header[NANOSECONDS] = nanoseconds() - started;
    __threadfence_system();
    memory.header[STAMP] = request.stamp;
  }
}
