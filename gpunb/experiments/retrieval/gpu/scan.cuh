// Which rows a block takes, and their float32 cosines.

#pragma once

#include "layout.cuh"

// Arguments are limited to 4 KiB in all.
constexpr bool QUERY_IS_ARGUMENT = QUADS <= 236;
constexpr int ARGUMENT_QUADS = QUERY_IS_ARGUMENT ? QUADS : 1;
// Threads that share a vector: few enough that each has four loads in flight.
constexpr int LANES = QUADS >= 128 ? 32 : QUADS >= 64 ? 16 : QUADS >= 32 ? 8 : QUADS >= 16 ? 4 : 1;

struct Query {
  float values[4 * ARGUMENT_QUADS];
};

// A search numbers its rows from 0: all the rows, the members of its episode, or those listed.
__device__ __forceinline__ int row_at(int place, const Memory& memory, const Request& request) {
  if (request.episode < 0) return place;
  return request.episode == LISTED ? request.listed[place]
                                   : memory.members[request.first_member + place];
}

__device__ __forceinline__ Range places_of_block(const Request& request) {
  const int count = request.count, share = (count + gridDim.x - 1) / gridDim.x;
  const int begin = min(share * (int)blockIdx.x, count);
  return {begin, min(begin + share, count)};
}

// The caller synchronises before reading it.
__device__ __forceinline__ const float4* stage_query(const Memory& memory, const Query& argument) {
  if (!QUERY_IS_ARGUMENT) return memory.query;
  __shared__ float4 staged[ARGUMENT_QUADS];
  // Hidden from the compiler, whose loads from constant memory would serve one lane at a time.
  const float* values = argument.values;
  asm("" : "+l"(values));
  if (threadIdx.x < 4 * QUADS) ((float*)staged)[threadIdx.x] = values[threadIdx.x];
  return staged;
}

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Loads that bypass L1 read memory faster, but L2 then evicts their lines first. So they are for
// a matrix too large to stay in L2 anyway.
template <bool STREAMING>
__device__ __forceinline__ int4 load(const int4* address) {
  if (!STREAMING) return __ldg(address);
  int4 v;
  asm volatile("ld.global.nc.L1::no_allocate.v4.s32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
  return v;
}

// Writes cosines[i] for row_for(i). Every row is summed in the same order, so equal vectors get
// equal cosines wherever they lie and whichever kernel asks.
template <bool STREAMING, typename RowFor>
__device__ __forceinline__ void scan(const Memory& memory, const float4* query, float inverse_norm,
                                     RowFor row_for, int count, float* cosines) {
  const int lane = threadIdx.x % LANES, group_in_warp = threadIdx.x % 32 / LANES;
  for (int i = threadIdx.x / LANES; i - group_in_warp < count; i += THREADS / LANES) {
    const int4* vector = (const int4*)memory.vectors + (i64)row_for(min(i, count - 1)) * QUADS;
    float4 sums = {0, 0, 0, 0};
#pragma unroll 8
    for (int step = 0; step < (QUADS + LANES - 1) / LANES; ++step) {
      const int quad = step * LANES + lane;
      if (QUADS % LANES == 0 || quad < QUADS) {
        const int4 v = load<STREAMING>(vector + quad);
        const float4 q = query[quad];
        sums = {fmaf(__int_as_float(v.x), q.x, sums.x), fmaf(__int_as_float(v.y), q.y, sums.y),
                fmaf(__int_as_float(v.z), q.z, sums.z), fmaf(__int_as_float(v.w), q.w, sums.w)};
      }
    }
    float dot = (sums.x + sums.y) + (sums.z + sums.w);
    for (int distance = LANES / 2; distance > 0; distance /= 2)
      dot += __shfl_xor_sync(~0u, dot, distance);
    if (lane == 0 && i < count) cosines[i] = fminf(fmaxf(dot * inverse_norm, -1), 1);
  }
}

__device__ __forceinline__ void compute_cosines(const Memory& memory, const Request& request,
                                                const float4* query, int first, int count,
                                                float* cosines) {
  const auto in_order = [=](int i) { return first + i; };
  const auto listed = [&](int i) { return row_at(first + i, memory, request); };
  const float factor = request.inverse_norm;
  if (request.episode >= 0) scan<false>(memory, query, factor, listed, count, cosines);
  else if (request.exceeds_l2) scan<true>(memory, query, factor, in_order, count, cosines);
  else scan<false>(memory, query, factor, in_order, count, cosines);
}
