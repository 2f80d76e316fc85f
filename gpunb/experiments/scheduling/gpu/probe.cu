// Each block occupies its SM for a set time, and records that SM, its start and its end.

#include "../../../cuda/stamps.cuh"

#ifndef LIVE_VALUES
#define LIVE_VALUES 0
#endif
#ifndef LOCAL_WORDS
#define LOCAL_WORDS 0
#endif

struct Stamp {
  u64 start;
  u64 end;
  u64 sm;
};

// Never runs. The compiler cannot know that, so it sets registers and local memory aside for it.
__device__ __forceinline__ void ballast(volatile int* words) {
#if LIVE_VALUES
  int live[LIVE_VALUES];
#pragma unroll
  for (int i = 0; i < LIVE_VALUES; ++i) live[i] = words[i];
#pragma unroll
  for (int i = 0; i < LIVE_VALUES; ++i) words[i] = live[i];
#endif
#if LOCAL_WORDS
  volatile int local[LOCAL_WORDS];
  local[words[0]] = 1;
  words[1] = local[words[2]];
#endif
}

// One thread watches the clock, so that blocks on one SM hardly delay each other.
extern "C" __global__ void probe(Stamp* stamps, const u64* durations, int* null) {
  if (threadIdx.x == 0) {
    const u64 start = nanoseconds(), deadline = start + durations[blockIdx.x];
    stamps[blockIdx.x].start = start;
    stamps[blockIdx.x].sm = sm_id();
    u64 now;
    do now = nanoseconds();
    while (now < deadline);
    stamps[blockIdx.x].end = now;
  }
  __syncthreads();
  if (null) ballast(null + threadIdx.x);
}
