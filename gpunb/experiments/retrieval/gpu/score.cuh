// Scores as 64-bit keys that sort as the scores do and never underflow. Reference: `reference.py`.
//
// A positive score is kept as its logarithm, a double whose bits are arranged to sort as an
// integer. Scores of zero or less take the keys below 2^32, which no such logarithm reaches.

#pragma once

#include "layout.cuh"

constexpr u64 ZERO_KEY = 0xffffffffull;
constexpr u64 SIGN = 1ull << 63;
constexpr double LOWEST_LOG = -1e300;

__device__ __forceinline__ u64 key_of_log(double log_score) {
  const u64 bits = __double_as_longlong(fmax(log_score, LOWEST_LOG) + 0.0);
  return bits & SIGN ? ~bits : bits | SIGN;
}

__device__ __forceinline__ double log_of_key(u64 key) {
  return __longlong_as_double(key & SIGN ? key ^ SIGN : ~key);
}

// Keeps the order of keys, though not strictly, in the 32 bits that shared atomics are fast on.
__device__ __forceinline__ unsigned shortened(u64 key) {
  return key > ZERO_KEY ? 1u << 31 | key >> 33 : key >> 1;
}

// A vacant row has a modality that no mask admits.
__device__ __forceinline__ bool qualifies(const Row& row, const Request& request) {
  const bool is_in_time = (row.timestamp >= request.since) & (row.timestamp <= request.until);
  return request.modality_mask >> row.modality & is_in_time;
}

// Never fused into an FMA, so that every kernel rounds a key alike.
__device__ __forceinline__ double log_decay(const Row& row, const Request& request) {
  return __dmul_rn(request.decay, fmax(request.now - row.timestamp, 0.0));
}

// It never falls as the cosine rises, so a bound on the cosine gives a bound on the key.
__device__ __forceinline__ u64 key_of(float cosine, const Row& row, const Request& request) {
  if (!qualifies(row, request)) return 0;
  if (cosine <= 0) return ZERO_KEY - __float_as_uint(fabsf(cosine));
  const double weighted = request.weighs_importance ? cosine * row.importance : cosine;
  if (weighted == 0) return ZERO_KEY;
  return key_of_log(__dsub_rn(log(weighted), log_decay(row, request)));
}

__device__ __forceinline__ u64 scaled(u64 key, double log_factor) {
  return key > ZERO_KEY ? key_of_log(log_of_key(key) + log_factor) : key;
}

__device__ __forceinline__ double score_of(u64 key, const Request& request) {
  if (key > ZERO_KEY) return exp(log_of_key(key) + request.log_common_weight);
  return 0.0 - __uint_as_float(ZERO_KEY - key);
}
