// A vector's five-bit copy. Reference: `reference.py`.
//
// What is rounded is the vector less its part along `memory.centre`, a unit vector. Embeddings that
// share a large common direction would otherwise spend their few bits on it.
//
// Each 32 codes are an int4 of upper bits and an int of lowest bits. Codes 4 n .. 4 n + 3 have one
// byte each in both: the high or low nibbles of word n / 2 of the first, and bit n of the second.

#pragma once

#include "layout.cuh"
#include "encode.cuh"

constexpr float FIVE_BIT_STEPS = 15.49f;  // The largest value still rounds to 15.

// Every thread of the block gets the same sum. Each call needs an array of its own.
__device__ __forceinline__ float block_sum(float value, float (&of_warp)[32]) {
  value = warp_sum(value);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(of_warp[threadIdx.x % 32]);
}

// The bits of the next float whose lower half is zero.
__device__ __forceinline__ unsigned rounded_up(float value) {
  return (__float_as_uint(value) + 0xffff) & 0xffff0000;
}

// By one warp.
__device__ __forceinline__ void encode_five_bits(const Memory& memory, i64 row) {
  const float *vector = (const float*)(memory.vectors + row * QUADS), *centre = memory.centre;
  const int lane = threadIdx.x % 32;
  float along = 0, largest = 0, squares = 0;
#pragma unroll 8
  for (int i = lane; i < WIDTH; i += 32) along = fmaf(vector[i], centre[i], along);
  along = warp_sum(along);
  const auto rest = [&](int i) { return i < WIDTH ? fmaf(-along, centre[i], vector[i]) : 0; };
#pragma unroll 8
  for (int i = lane; i < WIDTH; i += 32) largest = fmaxf(largest, fabsf(rest(i)));
  largest = warp_max(largest);
  const float scale = __uint_as_float(rounded_up(fmaxf(largest / FIVE_BIT_STEPS, 1e-20f)));
  const float steps = 1 / scale;

  Tile& tile = memory.tiles[row / 32];
  for (int part = lane; part < 4 * SLICES; part += 32) {
    int upper[4] = {}, lowest = 0;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const float value = rest(32 * part + i);
      const int code = __float2int_rn(value * steps), byte = 8 * (i % 4);
      const float lost = fmaf(-code, scale, value);
      squares = fmaf(lost, lost, squares);
      upper[i / 8] |= (code >> 1 & 15u) << (byte + (i & 4 ? 0 : 4));
      lowest |= (code & 1u) << (byte + i / 4);
    }
    tile.upper_bits[part / 4][part % 4][row % 32] = {upper[0], upper[1], upper[2], upper[3]};
    ((int*)&tile.lowest_bits[part / 4][row % 32])[part % 4] = lowest;
  }
  // A little more, for the rounding of this sum and of the length of the other vector.
  const unsigned error = rounded_up(sqrtf(warp_sum(squares)) * 1.001f);
  if (lane == 0) tile.remainders[row % 32] = {along, __float_as_uint(scale) | error >> 16};
}

// Codes 4 n .. 4 n + 3 of 32, as signed bytes that hold eight times as much.
__device__ __forceinline__ int four_codes(int upper, unsigned lowest, int n) {
  const unsigned nibbles = (unsigned)upper << 4 * (n % 2);
  return nibbles & 0xf0f0f0f0 | (n < 3 ? lowest << (3 - n) : lowest >> (n - 3)) & 0x08080808;
}
