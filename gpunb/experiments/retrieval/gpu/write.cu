// Changes to an index. The host works them out; `Store` on a CPU is the reference.

#include "layout.cuh"
#include "encode.cuh"
#include "five_bits.cuh"

constexpr int CENTRED_ROWS = 1024;

// Where the entries for each array end, in a journal of indices followed by as many values.
struct Change {
  const i64* journal;   // in host memory
  const float* vector;  // in host memory
  volatile i64* done;   // in host memory
  int rows_end;
  int spans_end;
  int neighbours_end;
  int members_end;
  int row;  // that takes the vector; negative for none
  int stamp;
};

// One block.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    apply(const __grid_constant__ Memory memory, const __grid_constant__ Change change) {
  float* vector = (float*)(memory.vectors + (i64)max(change.row, 0) * QUADS);
  if (change.row >= 0)
    for (int i = threadIdx.x; i < WIDTH; i += blockDim.x) vector[i] = change.vector[i];
  // From the last thread down, since the first ones are busy with the vector.
  for (int i = blockDim.x - 1 - threadIdx.x; i < change.members_end; i += blockDim.x) {
    const i64 index = change.journal[i], value = change.journal[change.members_end + i];
    if (i < change.rows_end) ((i64*)memory.rows)[index] = value;
    else if (i < change.spans_end) ((i64*)memory.spans)[index] = value;
    else if (i < change.neighbours_end) memory.neighbours[index] = value;
    else memory.members[index] = value;
  }
  __syncthreads();
  if (threadIdx.x == blockDim.x - 1) *change.done = change.stamp;  // The host may refill now.
  if (change.row >= 0 && memory.codes && threadIdx.x < 32)
    encode_vector(vector, memory.codes + (i64)change.row * PIECES, memory.roundings + change.row);
  if (change.row >= 0 && memory.tiles && threadIdx.x / 32 == 1)
    encode_five_bits(memory, change.row);
}

struct Block {
  const float* vectors;  // [i * dim + column]
  const i64* rows;
  int count;
  int dim;
};

// A warp for each vector.
extern "C" __global__ void place(const __grid_constant__ Memory memory,
                                 const __grid_constant__ Block block) {
  const i64 i = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  if (i >= block.count) return;
  const i64 row = block.rows[i];
  float* vector = (float*)(memory.vectors + row * QUADS);
  for (int column = threadIdx.x % 32; column < block.dim; column += 32)
    vector[column] = block.vectors[i * block.dim + column];
  __syncwarp();
  if (memory.codes) encode_vector(vector, memory.codes + row * PIECES, memory.roundings + row);
  if (memory.tiles) encode_five_bits(memory, row);
}

// One block. The centre is the direction of the mean of some of the first `count` rows, or zero.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    find_centre(const __grid_constant__ Memory memory, int count) {
  __shared__ float sums[32];
  float squares = 0;
  for (int column = threadIdx.x; column < WIDTH; column += THREADS) {
    float sum = 0;
#pragma unroll 16
    for (i64 i = 0; i < CENTRED_ROWS; ++i)
      sum += ((const float*)memory.vectors)[i * count / CENTRED_ROWS * WIDTH + column];
    memory.centre[column] = sum;
    squares = fmaf(sum, sum, squares);
  }
  const float length = sqrtf(block_sum(squares, sums));
  for (int column = threadIdx.x; column < WIDTH; column += THREADS)
    memory.centre[column] = length > 1e-6f ? memory.centre[column] / length : 0;
}

// A warp for each of the first `count` rows.
extern "C" __global__ void encode_about_centre(const __grid_constant__ Memory memory, int count) {
  const i64 row = (i64)blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  if (row < count) encode_five_bits(memory, row);
}
