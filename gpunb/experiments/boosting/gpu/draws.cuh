// Random numbers as pure functions of the seed, the tree and a counter, as in ../reference.py.

#pragma once

#include "layout.cuh"

enum Purpose { FOR_ROWS, FOR_FEATURES, FOR_SKETCH };

// The n-th output of SplitMix64.
__device__ inline u64 draw(u64 key, u64 n) {
  u64 bits = key + (n + 1) * 0x9E3779B97F4A7C15ull;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ull;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBull;
  return bits ^ (bits >> 31);
}

__device__ inline u64 key_for(const Fit& fit, Purpose purpose) {
  return draw(draw(fit.seed, fit.state->tree), purpose);
}

__device__ inline double uniform(u64 key, u64 n) {
  return ((draw(key, n) >> 12) + 0.5) / (double)(1ull << 52);
}

__device__ inline double normal(u64 key, u64 n) {
  return sqrt(-2 * log(uniform(key, 2 * n))) * cospi(2 * uniform(key, 2 * n + 1));
}

// Where a random permutation of `count` items puts `item`. A Feistel network permutes a power of
// four, and is applied again until it lands below `count`.
__device__ inline int shuffled(u64 key, int item, int count) {
  const int half = max(4, (33 - __clz(count - 1)) / 2);
  const unsigned mask = (1u << half) - 1;
  unsigned place = item;
  do {
    unsigned high = place >> half, low = place & mask;
    for (int round = 0; round < 4; ++round) {
      const unsigned mixed = high ^ ((unsigned)draw(key, low * 4 + round) & mask);
      high = low;
      low = mixed;
    }
    place = high << half | low;
  } while (place >= (unsigned)count);
  return place;
}
