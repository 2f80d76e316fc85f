// Cosines from the int8 copy, and how wrong they can be. Reference: `reference.py`.

#pragma once

#include "layout.cuh"
#include "rescore.cuh"
#include "scan.cuh"

// A unit query needs no scale of its own: its 16-bit codes count these steps.
constexpr float QUERY_STEPS = 32000;
constexpr int CODE_LANES = PIECES >= 128 ? 32 : PIECES >= 64 ? 16 : PIECES >= 24 ? 8 : 4;

// The 16 values that meet a piece of codes lie in two halves, so that lanes read adjacent words.
struct CoarseQuery {
  int4 halves[2][PIECES];
};

// A thread reads only the value that it staged itself. The caller synchronises afterwards.
__device__ __forceinline__ void stage_coarse(const float4* query, float inverse_norm,
                                             CoarseQuery& coarse) {
  for (int i = threadIdx.x; i < CODE_WIDTH; i += THREADS) {
    const float value = i < WIDTH ? ((const float*)query)[i] * inverse_norm : 0;
    ((short*)coarse.halves[i / 8 % 2])[i / 16 * 8 + i % 8] = __float2int_rn(value * QUERY_STEPS);
  }
}

// Of four int16 and four int8. NVRTC lacks the intrinsic before 12.3.
__device__ __forceinline__ int add_products(int low_halves, int high_halves, int bytes, int sum) {
  asm volatile("dp2a.lo.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(low_halves), "r"(bytes));
  asm volatile("dp2a.hi.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(high_halves), "r"(bytes));
  return sum;
}

template <bool STREAMING>
__device__ __forceinline__ void dot_codes(const Memory& memory, const Request& request,
                                          const CoarseQuery& coarse, int first, int count,
                                          float* dots) {
  const int lane = threadIdx.x % CODE_LANES, group_in_warp = threadIdx.x % 32 / CODE_LANES;
  for (int i = threadIdx.x / CODE_LANES; i - group_in_warp < count; i += THREADS / CODE_LANES) {
    const int row = row_at(first + min(i, count - 1), memory, request);
    const int4* codes = memory.codes + (i64)row * PIECES;
    constexpr int STEPS = (PIECES + CODE_LANES - 1) / CODE_LANES;
    int4 pieces[STEPS];
#pragma unroll
    for (int step = 0; step < STEPS; ++step)
      pieces[step] = load<STREAMING>(codes + min(step * CODE_LANES + lane, PIECES - 1));
    int left = 0, right = 0;
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const int piece = step * CODE_LANES + lane;
      if (PIECES % CODE_LANES == 0 || piece < PIECES) {
        const int4 c = pieces[step], a = coarse.halves[0][piece], b = coarse.halves[1][piece];
        left = add_products(a.z, a.w, c.y, add_products(a.x, a.y, c.x, left));
        right = add_products(b.z, b.w, c.w, add_products(b.x, b.y, c.z, right));
      }
    }
    int dot = left + right;
    for (int distance = CODE_LANES / 2; distance > 0; distance /= 2)
      dot += __shfl_xor_sync(~0u, dot, distance);
    if (lane == 0 && i < count) dots[i] = dot * (1 / QUERY_STEPS);
  }
}

struct Bounds {
  float low, high;
};

// The most by which its codes move a unit query.
__device__ __forceinline__ float query_error() { return 0.52f / QUERY_STEPS * sqrtf(WIDTH); }

__device__ __forceinline__ Bounds bounds_of(float dot, Rounding rounding) {
  const float estimate = dot * rounding.scale;
  const float error = rounding.error + (1 + rounding.error) * query_error() + ROUNDING_SLACK;
  return {fmaxf(estimate - error, -1), fminf(estimate + error, 1)};
}
