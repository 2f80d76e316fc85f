// Kernels that each lean on one resource. None uses shared memory, and all fit in 32 registers on
// cards where more would keep them from filling an SM. reference.py gives their results.

#include "../../../cuda/stamps.cuh"

struct Stamp {
  u64 start;
  u64 end;
  u64 warp_rounds;
  int first_sm;
  int last_sm;
};

struct Job {
  Stamp* stamps;  // one for each block
  const int* stop;  // on the host
  const unsigned* source;
  unsigned* target;
  u64 limit;  // nanoseconds
  int rounds;
  int words;  // of source
};

#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ / 100 == 10
#define KERNEL extern "C" __global__ void __launch_bounds__(1024, 2)
#else
#define KERNEL extern "C" __global__ void __launch_bounds__(1024, 1)
#endif

constexpr int STEPS = 2048;  // of each chain, in a round
constexpr int UNROLLED = 32;  // more would overflow the instruction cache
constexpr int LOADS = 256;  // of each thread, in a round of `reread`
// Reading the host's flag crosses the bus, so it is done every 2^27 ns, and never by a short kernel.
constexpr int POLL_SHIFT = 27;

__device__ __forceinline__ int thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Does job.rounds rounds, or fewer if time runs out or the host says stop, and stamps the block.
template <class Round>
__device__ __forceinline__ void repeat(const Job& job, Round round) {
  const u64 start = nanoseconds();
  if (threadIdx.x == 0) job.stamps[blockIdx.x] = {start, 0, 0, sm_id(), -1};
  __syncthreads();
  int done = 0;
  unsigned polls = 0;
#pragma unroll 1
  while (done < job.rounds) {
    round();
    ++done;
    const u64 elapsed = nanoseconds() - start;
    if (elapsed > job.limit) break;
    if (unsigned(elapsed >> POLL_SHIFT) != polls) {
      polls = elapsed >> POLL_SHIFT;
      if (*(const volatile int*)job.stop) break;
    }
  }
  Stamp& stamp = job.stamps[blockIdx.x];
  if (threadIdx.x % 32 == 0) atomicAdd(&stamp.warp_rounds, (u64)done);
  __syncthreads();
  if (threadIdx.x == 0) {
    stamp.end = nanoseconds();
    stamp.last_sm = sm_id();
  }
}

// Rounds of STEPS steps, UNROLLED to a turn of the loop.
template <class Step>
__device__ __forceinline__ void repeat_steps(const Job& job, Step step) {
  repeat(job, [&] {
#pragma unroll 1
    for (int i = 0; i < STEPS / UNROLLED; ++i)
#pragma unroll
      for (int j = 0; j < UNROLLED; ++j) step();
  });
}

// Independent chains of dependent instructions. Each chain keeps one in flight.
template <int CHAINS, class Value, class Step>
__device__ __forceinline__ void run_chains(const Job& job, Step step) {
  Value chains[CHAINS];
#pragma unroll
  for (int c = 0; c < CHAINS; ++c) chains[c] = Value(1 + (job.source[c] + thread_index()) % 64);
  repeat_steps(job, [&] {
#pragma unroll
    for (int c = 0; c < CHAINS; ++c) chains[c] = step(chains[c]);
  });
  unsigned folded = 0;
#pragma unroll
  for (int c = 0; c < CHAINS; ++c) folded += *reinterpret_cast<const unsigned*>(&chains[c]);
  job.target[thread_index()] = folded;
}

// The number next above one, so that a chain's last bits count its steps.
#define MULTIPLY(CHAINS)                                                                         \
  KERNEL multiply_fp32_##CHAINS(const Job job) {                                                 \
    run_chains<CHAINS, float>(job, [](float x) { return __fmul_rn(x, 1 + 0x1p-23f); });          \
  }                                                                                              \
  KERNEL multiply_fp64_##CHAINS(const Job job) {                                                 \
    const double factor = 1 + (job.source[0] % 2 + 1) * 0x1p-52;                                 \
    run_chains<CHAINS, double>(job, [=](double x) { return __dmul_rn(x, factor); });             \
  }                                                                                              \
  KERNEL multiply_int32_##CHAINS(const Job job) {                                                \
    run_chains<CHAINS, unsigned>(job, [](unsigned x) { return x * x + x; });                     \
  }

MULTIPLY(1)
MULTIPLY(2)
MULTIPLY(3)
MULTIPLY(4)

KERNEL fma_fp32_4(const Job job) {
  run_chains<4, float>(job, [](float x) { return __fmaf_rn(x, 0x1p-23f, x); });
}

// Four chains of 16×8×8 half-precision products. The operands are ones, so each step adds 8.
KERNEL tensor(const Job job) {
  const unsigned ones = 0x3c003c00;
  float sums[4][4];
#pragma unroll
  for (int c = 0; c < 4; ++c)
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[c][i] = (job.source[c] + thread_index()) % 64 + i;
  repeat_steps(job, [&] {
#pragma unroll
    for (float* sum : sums)
      asm volatile(
          "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
          "{%0, %1, %2, %3}, {%4, %4}, {%4}, {%0, %1, %2, %3};"
          : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
          : "r"(ones));
  });
  unsigned folded = 0;
#pragma unroll
  for (float* sum : sums)
#pragma unroll
    for (int i = 0; i < 4; ++i) folded += __float_as_uint(sum[i]);
  job.target[thread_index()] = folded;
}

// Takes up room and nothing else.
KERNEL sleep(const Job job) {
  repeat(job, [] { __nanosleep(1000); });
}

// A word at a time, past L1. It needs many issue slots for the bytes that it moves.
KERNEL copy_words(const Job job) {
  repeat(job, [&] {
#pragma unroll 1
    for (int i = thread_index(); i < job.words; i += gridDim.x * blockDim.x)
      __stcg(job.target + i, __ldcg(job.source + i));
  });
}

// 64 bytes in flight for each thread, past L1, so that a few warps can load the memory system.
KERNEL copy_wide(const Job job) {
  const int quads = job.words / 4, stride = gridDim.x * blockDim.x;
  const uint4* source = reinterpret_cast<const uint4*>(job.source);
  uint4* target = reinterpret_cast<uint4*>(job.target);
  repeat(job, [&] {
    int i = thread_index();
#pragma unroll 1
    for (; i + 3 * stride < quads; i += 4 * stride) {
      uint4 held[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) held[j] = __ldcg(source + i + j * stride);
#pragma unroll
      for (int j = 0; j < 4; ++j) __stcg(target + i + j * stride, held[j]);
    }
#pragma unroll 1
    for (; i < quads; i += stride) __stcg(target + i, __ldcg(source + i));
  });
}

// Every block goes round the same array through L1. It stores nothing, since stores go through to
// L2 and would compete there. The array has at least a quad for each thread of a block.
KERNEL reread(const Job job) {
  const int quads = job.words / 4;
  int place = threadIdx.x;
  unsigned sum = 0;
  repeat(job, [&] {
#pragma unroll 4
    for (int i = 0; i < LOADS; ++i) {
      const uint4 quad = __ldca(reinterpret_cast<const uint4*>(job.source) + place);
      sum += quad.x + quad.y + quad.z + quad.w;
      place += blockDim.x;
      if (place >= quads) place -= quads;
    }
  });
  job.target[thread_index()] = sum;
}

// Each block holds its room for `duration`. Like most kernels, it asks for no carve-out.
KERNEL occupy(u64 duration) {
  if (threadIdx.x == 0)
    for (const u64 start = nanoseconds(); nanoseconds() - start < duration;) {
    }
  __syncthreads();
}

// Notes when its stream got this far.
extern "C" __global__ void mark(u64* when) { *when = nanoseconds(); }
