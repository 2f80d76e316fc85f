// A vector's int8 copy, by one warp. Reference: `reference.py`.

#pragma once

#include "layout.cuh"

__device__ __forceinline__ float warp_sum(float value) {
  for (int distance = 16; distance > 0; distance /= 2)
    value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

__device__ __forceinline__ float warp_max(float value) {
  for (int distance = 16; distance > 0; distance /= 2)
    value = fmaxf(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

__device__ __forceinline__ void encode_vector(const float* vector, int4* codes, Rounding* rounding) {
  const int lane = threadIdx.x % 32;
  float largest = 0;
#pragma unroll 8
  for (int i = lane; i < WIDTH; i += 32) largest = fmaxf(largest, fabsf(vector[i]));
  largest = warp_max(largest);
  const float scale = largest / 127, steps = largest > 0 ? 127 / largest : 0;
  float squares = 0;
#pragma unroll 8
  for (int i = lane; i < CODE_WIDTH; i += 32) {
    const float value = i < WIDTH ? vector[i] : 0, code = rintf(value * steps);
    const float lost = fmaf(-code, scale, value);
    squares = fmaf(lost, lost, squares);
    ((signed char*)codes)[i] = code;
  }
  squares = warp_sum(squares);
  // A little more, for the rounding of this sum and of the length of the other vector.
  if (lane == 0) *rounding = {scale, sqrtf(squares) * 1.001f};
}
