// Kernels whose arguments can make them right or wrong. `in_cupy.py` has their references.

extern "C" __global__ void axpy(float a, const float* x, const float* y, float* out, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = fmaf(a, x[i], y[i]);
}

// Without `is_atomic`, blocks overwrite each other's sums.
extern "C" __global__ void sum(const float* x, float* total, int n, int is_atomic) {
  float mine = 0;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
    mine += x[i];
  for (int distance = 16; distance; distance /= 2) mine += __shfl_down_sync(~0u, mine, distance);
  if (threadIdx.x % 32) return;
  if (is_atomic) atomicAdd(total, mine);
  else *total += mine;
}

// Each thread sums one output in order, which rounds worse than cuBLAS does.
extern "C" __global__ void product(const float* a, const float* b, float* out, int n, int k) {
  const int row = blockIdx.x, column = threadIdx.x;
  float total = 0;
  for (int i = 0; i < k; ++i) total += a[row * k + i] * b[i * n + column];
  out[row * n + column] = total;
}
