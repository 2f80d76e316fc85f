// Benchmarks that can be slowed by a known amount. Reference: `../reference.py`.
//
// Each runs as one wave of blocks, and each block first waits for one warp's dependent chain. So
// a longer chain adds its length to the kernel's time, whatever bounds the rest of the kernel.

__device__ __forceinline__ void delay(int arithmetic, int shared_traffic) {
  __shared__ volatile unsigned cells[32];
  if (threadIdx.x < 32) {
    unsigned value = threadIdx.x;
#pragma unroll 1
    for (int step = 0; step < arithmetic; ++step)
      asm volatile("mad.lo.u32 %0, %0, %0, 2;" : "+r"(value));
    cells[threadIdx.x] = value;
#pragma unroll 1
    for (int step = 0; step < shared_traffic; ++step) cells[threadIdx.x] = cells[threadIdx.x] + 1;
  }
  __syncthreads();
}

#define BENCHMARK(name)                                                                       \
  extern "C" __global__ void name(const float* in, float* out, int count, int steps,          \
                                  int arithmetic, int shared_traffic)
#define FOR_EACH(i, count) \
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += gridDim.x * blockDim.x)

// Bound by memory bandwidth. `count` is a multiple of four.
BENCHMARK(stream) {
  delay(arithmetic, shared_traffic);
  FOR_EACH(i, count / 4) {
    const float4 v = ((const float4*)in)[i];
    ((float4*)out)[i] = {2 * v.x, 2 * v.y, 2 * v.z, 2 * v.w};
  }
}

// Bound by memory latency and the caches.
BENCHMARK(gather) {
  delay(arithmetic, shared_traffic);
  FOR_EACH(i, count) out[i] = in[__umulhi(i * 2654435761u, count)];
}

// Bound by the float32 pipeline.
BENCHMARK(multiply_add) {
  delay(arithmetic, shared_traffic);
  FOR_EACH(i, count) {
    float x = in[i];
    for (int step = 0; step < steps; ++step) x = fmaf(x, 0.96875f, 0.015625f);
    out[i] = x;
  }
}

// Bound by a library function, which fast-math replaces.
BENCHMARK(cosine) {
  delay(arithmetic, shared_traffic);
  FOR_EACH(i, count) {
    float x = in[i];
    for (int step = 0; step < steps; ++step) x = cosf(x);
    out[i] = x;
  }
}
