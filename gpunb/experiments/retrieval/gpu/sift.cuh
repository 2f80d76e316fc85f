// A first pass over the five-bit copy, which rules out most rows. Reference: `reference.py`.
//
// Five bits bound a cosine too loosely to set a bar by lower bounds. So `sift` stores every row's
// upper bound, and each block scores its few most promising rows exactly: the nominees. K of them
// reach the K-th nominee's score, so only rows whose bound reaches it too survive into `sifted`.
//
// A row's attributes are read only if its cosine looks good. Others count as the heaviest would.

#pragma once

#include "layout.cuh"
#include "estimate.cuh"
#include "five_bits.cuh"
#include "report.cuh"
#include "select.cuh"

// unit query = along * centre + something of this length, which `steps` counts in QUERY_STEPS
struct SplitQuery {
  float along, length;
  const int4* steps;
};

__device__ __forceinline__ SplitQuery split_query(const Memory& memory, const float4* query,
                                                  float inverse_norm) {
  __shared__ int4 steps[SLICES * 16];
  __shared__ float sums[2][32];
  const auto unit = [&](int i) { return ((const float*)query)[i] * inverse_norm; };
  float along = 0, squares = 0;
  for (int i = threadIdx.x; i < WIDTH; i += THREADS) along = fmaf(unit(i), memory.centre[i], along);
  along = block_sum(along, sums[0]);
  for (int i = threadIdx.x; i < 128 * SLICES; i += THREADS) {
    const float rest = i < WIDTH ? fmaf(-along, memory.centre[i], unit(i)) : 0;
    squares = fmaf(rest, rest, squares);
    ((short*)steps)[i] = __float2int_rn(rest * QUERY_STEPS);
  }
  return {along, sqrtf(block_sum(squares, sums[1])), steps};
}

struct Estimate {
  float likely, highest;
};

// Of this lane's row in the tile.
__device__ __forceinline__ Estimate estimate_cosine(const Tile& tile, const SplitQuery& query) {
  const int lane = threadIdx.x % 32;
  const Remainder remainder = tile.remainders[lane];
  int left = 0, right = 0;
#pragma unroll 1
  for (int slice = 0; slice < SLICES; ++slice) {
    int4 uppers[4];
#pragma unroll
    for (int part = 0; part < 4; ++part)
      uppers[part] = load<true>(&tile.upper_bits[slice][part][lane]);
    const int4 lowests = load<true>(&tile.lowest_bits[slice][lane]);
#pragma unroll
    for (int word = 0; word < 16; ++word) {
      const int upper = ((const int*)uppers)[word], lowest = ((const int*)&lowests)[word / 4];
      const int4 q = query.steps[16 * slice + word];
      left = add_products(q.x, q.y, four_codes(upper, lowest, word % 4 * 2), left);
      right = add_products(q.z, q.w, four_codes(upper, lowest, word % 4 * 2 + 1), right);
    }
  }
  const float scale = __uint_as_float(remainder.scale_and_error & 0xffff0000);
  const float error = __uint_as_float(remainder.scale_and_error << 16);
  const float rest = (left + right) * (1 / (8 * QUERY_STEPS)) * scale;
  // The slack is doubled since, in float32, neither rest is quite at right angles to the centre.
  const float doubt = error * query.length + (1 + error) * query_error() + 2 * ROUNDING_SLACK;
  const float likely = remainder.along * query.along + rest;
  return {likely, fminf(likely + doubt, 1)};
}

__device__ __forceinline__ unsigned* upper_bounds(const Memory& memory) {
  return (unsigned*)memory.cosines;  // as shortened keys
}

// Of a word that other warps are raising.
__device__ __forceinline__ unsigned read_by_warp(unsigned& word) {
  return __shfl_sync(~0u, threadIdx.x % 32 == 0 ? atomicMax(&word, 0) : 0, 0);
}

// The threads form groups, each of which nominates the most promising of its rows.
__device__ __forceinline__ void nominate(const Memory& memory, const Request& request,
                                         const float4* query, unsigned promise, int row) {
  __shared__ unsigned promises[THREADS];
  __shared__ int rows[THREADS];
  __shared__ float cosines[THREADS];
  const int groups = THREADS / gridDim.x, group = threadIdx.x % groups;
  promises[threadIdx.x] = rows[threadIdx.x] = 0;
  __syncthreads();
  atomicMax(&promises[group], promise);
  __syncthreads();
  if (promise == promises[group]) atomicMax(&rows[group], row);
  __syncthreads();
  const Row facts = memory.rows[rows[group]];
  scan<true>(memory, query, request.inverse_norm, [&](int i) { return rows[i]; }, groups, cosines);
  __syncthreads();
  if (threadIdx.x < groups)
    memory.nominees[group * gridDim.x + blockIdx.x] =
        promises[group] ? shortened(key_of(cosines[group], facts, request)) : 0;
}

// A thread for each row. Adjacent tiles go to different blocks, so that a run of rows that resemble
// each other, or are all recent, yields many nominees.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    sift(const __grid_constant__ Memory memory, const __grid_constant__ Request request,
         const __grid_constant__ Query argument, float log_heaviest) {
  __shared__ unsigned likely_best;  // of this block's rows so far
  note_start(memory);
  if (threadIdx.x == 0) likely_best = 0;
  if (blockIdx.x == 0 && threadIdx.x == 0) memory.counters->survivors = 0;
  const float4* query = stage_query(memory, argument);
  const SplitQuery split = split_query(memory, query, request.inverse_norm);
  const int tiles = (request.count + 31) / 32;
  unsigned best = 0;
  int best_row = 0;
  for (int turn = threadIdx.x / 32 * gridDim.x + blockIdx.x; turn < tiles; turn += 32 * gridDim.x) {
    // Searches go forwards and backwards by turns, so each begins with what the last left in L2.
    const int tile = request.stamp % 2 ? turn : tiles - 1 - turn;
    const int row = 32 * tile + threadIdx.x % 32;
    const Estimate cosine = estimate_cosine(memory.tiles[tile], split);
    const unsigned worth_reading = request.keep_keys ? 0 : read_by_warp(likely_best);
    if (row >= request.count) continue;
    // The margin covers float32's logarithm and sum.
    const float log_highest = __logf(fmaxf(cosine.highest, 1e-6f));
    unsigned upper = shortened(key_of_log(log_highest + log_heaviest + 1e-3f));
    if (upper >= worth_reading) {
      const u64 key = key_of(cosine.highest, memory.rows[row], request);
      if (request.keep_keys) memory.keys[row] = key;
      upper = shortened(key);
      if (upper > best) best = upper, best_row = row;
      if (upper > worth_reading && cosine.likely > 0)
        atomicMax(&likely_best, shortened(scaled(key, __logf(cosine.likely) - log_highest)));
    }
    upper_bounds(memory)[row] = upper;
  }
  nominate(memory, request, query, best, best_row);
}

// Narrows a block's `scope` and `range` to a list of its survivors, and returns the bar.
// `maxima` must be clear.
__device__ __forceinline__ unsigned list_survivors(const Memory& memory, Maxima& maxima,
                                                   Request& scope, Range& range) {
  constexpr int AT_ONCE = 8;  // loads in flight
  __shared__ int end;
  const bool has_nominee = threadIdx.x < THREADS / gridDim.x * gridDim.x;
  const unsigned nominee = has_nominee ? memory.nominees[threadIdx.x] : 0;
  if (range.begin + 8 * threadIdx.x < range.end)
    prefetch(upper_bounds(memory) + range.begin + 8 * threadIdx.x);
  if (threadIdx.x == 0) end = range.begin;
  const unsigned bar = max(reached_by(scope.k, nominee, maxima), 1u);
  int* listed = (int*)memory.queue;  // The merge writes there only when every block is done.
  for (int first = range.begin + threadIdx.x; first < range.end; first += AT_ONCE * THREADS) {
    unsigned uppers[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i)
      uppers[i] = first + i * THREADS < range.end ? upper_bounds(memory)[first + i * THREADS] : 0;
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i)
      if (uppers[i] >= bar) listed[atomicAdd(&end, 1)] = first + i * THREADS;
  }
  __syncthreads();
  scope.episode = LISTED, scope.listed = listed, range.end = end;
  if (threadIdx.x == 0) atomicAdd(&memory.counters->survivors, range.end - range.begin);
  return bar;
}
