// Up to 256 queries at once, with the answers of as many single searches.
// Reference: `reference.py`.
//
// Tensor cores multiply the int8 copies of the queries and of the memories, twice. The first
// product finds a score that K rows surely reach, for which a sample of the rows will do. The
// second marks the rows that might reach it, and only those are computed in float32. The matrix of
// scores is never stored.

#include "layout.cuh"
#include "score.cuh"
#include "select.cuh"
#include "report.cuh"
#include "scan.cuh"
#include "rescore.cuh"
#include "encode.cuh"

constexpr int MOST_QUERIES = 256;  // and the threads of a block that multiplies
constexpr int TILE = 64;           // rows that such a block takes at a time: a word of marks
constexpr int QUERY_TILES = 4, ROW_TILES = TILE / 8;  // of 8 x 8, in a warp
constexpr int STAGED_PIECES = 24;  // of each of its rows, in shared memory at once
// Scores here are float32. Below this, where weights may have underflowed, a bar proves nothing.
constexpr float LOWEST_BAR = 1e-30f;

struct Batch {
  const float4* given;         // in host memory
  const float* given_norms;    // in host memory: their inverses
  i64* tables;                 // in host memory: [(query * COLUMNS + column) * k + position]
  int* matches;                // in host memory
  float4* queries;             // [query * QUADS + i]
  float* inverse_norms;
  int4* codes;
  Rounding* roundings;  // of the queries at unit length
  float* maxima;        // [query * groups + group]: the best lower bound in a group of rows
  float* bars;
  u64* marks;    // [query * tiles + tile]
  int first;     // that `encode_queries` takes
  int count;
  int groups;
  int stride;  // between the tiles of the sample
};

struct __align__(16) Weighted {
  float scale, error, weight;
  bool qualifies;
};

// A warp for each query, which it also brings to the card.
extern "C" __global__ void encode_queries(const __grid_constant__ Memory memory,
                                          const __grid_constant__ Request request,
                                          const __grid_constant__ Batch batch) {
  const int query = batch.first + blockIdx.x;
  const float factor = batch.given_norms[query];
  float4* vector = batch.queries + query * QUADS;
#pragma unroll 8
  for (int i = threadIdx.x; i < QUADS; i += 32) vector[i] = __ldg(batch.given + query * QUADS + i);
  __syncwarp();
  Rounding& rounding = batch.roundings[query];
  encode_vector((const float*)vector, batch.codes + query * PIECES, &rounding);
  if (threadIdx.x != 0) return;
  rounding = {rounding.scale * factor, rounding.error * factor};
  batch.inverse_norms[query] = factor;
}

#if __CUDA_ARCH__ < 800
__device__ __forceinline__ void multiply_add(int (&sums)[2], int queries, int rows) {
  asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
               : "+r"(sums[0]), "+r"(sums[1])
               : "r"(queries), "r"(rows));
}
#endif

// Two tiles of queries by one of rows, over 32 values. Turing lacks the larger instruction.
__device__ __forceinline__ void multiply_add(int (&first)[2], int (&second)[2], int2 of_first,
                                             int2 of_second, int2 rows) {
#if __CUDA_ARCH__ < 800
  multiply_add(first, of_first.x, rows.x), multiply_add(second, of_second.x, rows.x);
  multiply_add(first, of_first.y, rows.y), multiply_add(second, of_second.y, rows.y);
#else
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+r"(first[0]), "+r"(first[1]), "+r"(second[0]), "+r"(second[1])
      : "r"(of_first.x), "r"(of_second.x), "r"(of_first.y), "r"(of_second.y), "r"(rows.x),
        "r"(rows.y));
#endif
}

// With the weight rounded up or down. A row that does not qualify weighs nothing.
template <bool UPPER>
__device__ __forceinline__ Weighted weighted(int row, const Memory& memory,
                                             const Request& request) {
  if (row >= request.count) return {};
  const Row facts = memory.rows[row];
  if (!qualifies(facts, request)) return {};
  const float weight = exp(log(facts.importance) - log_decay(facts, request));
  const Rounding rounding = memory.roundings[row];
  return {rounding.scale, rounding.error,
          UPPER ? weight * 1.00001f : fminf(weight, 1e38f) * 0.99999f, true};
}

// Leaves sums[q][r][j] for query `first_query + 8 q + lane / 4` and row `first_row + 8 r +
// 2 (lane % 4) + j`. A lane loads 16 adjacent bytes where the instruction expects scattered ones;
// both sides are permuted alike, so the sums are the same. Every thread of the block must call it.
__device__ __forceinline__ void multiply(const Memory& memory, const Request& request,
                                         const Batch& batch, int first_query, int first_row,
                                         int (&sums)[QUERY_TILES][ROW_TILES][2]) {
  __shared__ int4 staged[TILE][STAGED_PIECES + 4];  // The padding spreads rows over the banks.
  const int line = threadIdx.x % 32 / 4, part = threadIdx.x % 4;
  const int4* queries = batch.codes + (first_query + line) * PIECES + part;
  const int4* rows = memory.codes + (i64)first_row * PIECES;
  const int last = request.count - 1 - first_row;
#pragma unroll 1
  for (int first = 0; first < PIECES; first += STAGED_PIECES) {
    __syncthreads();
#pragma unroll
    for (int step = 0; step < TILE * STAGED_PIECES / MOST_QUERIES; ++step) {
      const int i = step * MOST_QUERIES + threadIdx.x, row = i / STAGED_PIECES;
      const int piece = min(first + i % STAGED_PIECES, PIECES - 1);
      staged[row][i % STAGED_PIECES] = load<true>(rows + min(row, last) * PIECES + piece);
    }
    __syncthreads();
    if (first_query >= batch.count) continue;
#pragma unroll 2
    for (int piece = 0; piece < min(STAGED_PIECES, PIECES - first); piece += 4) {
      int4 a[QUERY_TILES];
#pragma unroll
      for (int q = 0; q < QUERY_TILES; ++q) a[q] = __ldg(queries + 8 * q * PIECES + first + piece);
#pragma unroll
      for (int r = 0; r < ROW_TILES; ++r) {
        const int4 b = staged[8 * r + line][piece + part];
#pragma unroll
        for (int q = 0; q < QUERY_TILES; q += 2) {
          const int4 c = a[q], d = a[q + 1];
          multiply_add(sums[q][r], sums[q + 1][r], {c.x, c.y}, {d.x, d.y}, {b.x, b.y});
          multiply_add(sums[q][r], sums[q + 1][r], {c.z, c.w}, {d.z, d.w}, {b.z, b.w});
        }
      }
    }
  }
}

__device__ __forceinline__ void prefetch_tile(const Memory& memory, const Request& request,
                                              int tile) {
  const i64 first = (i64)tile * TILE, end = min(first + TILE, (i64)request.count);
  for (i64 piece = first * PIECES + 8 * threadIdx.x; piece < end * PIECES; piece += 8 * blockDim.x)
    prefetch(memory.codes + piece);
}

// Bounds every score. Of lower bounds it keeps each thread's best; upper ones become marks.
template <bool UPPER>
__device__ __forceinline__ void bound_scores(const Memory& memory, const Request& request,
                                             const Batch& batch) {
  __shared__ Weighted tile_rows[TILE];
  __shared__ unsigned qualifying[2];  // a bit for each of them
  const int first_query = threadIdx.x / 32 * 32, line = threadIdx.x % 32 / 4;
  const int part = threadIdx.x % 4, tiles = (request.count + TILE - 1) / TILE;
  float best[QUERY_TILES] = {};
  const int stride = UPPER ? 1 : batch.stride;
  for (int tile = stride * blockIdx.x; tile < tiles; tile += stride * gridDim.x) {
    prefetch_tile(memory, request, tile + stride * gridDim.x);
    __syncthreads();
    if (threadIdx.x < TILE) {
      const Weighted row = weighted<UPPER>(tile * TILE + threadIdx.x, memory, request);
      const unsigned passing = __ballot_sync(~0u, row.qualifies);
      tile_rows[threadIdx.x] = row;
      if (threadIdx.x % 32 == 0) qualifying[threadIdx.x / 32] = passing;
    }
    int sums[QUERY_TILES][ROW_TILES][2] = {};
    multiply(memory, request, batch, first_query, tile * TILE, sums);
    if (first_query >= batch.count) continue;
#pragma unroll
    for (int q = 0; q < QUERY_TILES; ++q) {
      const int query = first_query + 8 * q + line;
      const Rounding own = batch.roundings[query];
      const float bar = UPPER ? batch.bars[query] : 0;
      u64 marks = 0;
#pragma unroll
      for (int i = 0; i < 2 * ROW_TILES; ++i) {
        const Weighted row = tile_rows[i / 2 * 8 + i % 2 + 2 * part];
        const float estimate = sums[q][i / 2][i % 2] * own.scale * row.scale;
        const float error = row.error * (1 + own.error) + (own.error + ROUNDING_SLACK);
        if (UPPER) marks |= (u64)((estimate + error) * row.weight >= bar) << (i / 2 * 8 + i % 2);
        else best[q] = fmaxf(best[q], (estimate - error) * row.weight);
      }
      if (UPPER) {
        marks <<= 2 * part;
        marks |= __shfl_xor_sync(~0u, marks, 1);
        marks |= __shfl_xor_sync(~0u, marks, 2);
        if (bar <= LOWEST_BAR) marks = (u64)qualifying[1] << 32 | qualifying[0];
        if (part == 0) batch.marks[(i64)query * tiles + tile] = marks;
      }
    }
  }
  if (UPPER) return;
#pragma unroll
  for (int q = 0; q < QUERY_TILES; ++q)
    batch.maxima[(first_query + 8 * q + line) * batch.groups + 4 * blockIdx.x + part] = best[q];
}

extern "C" __global__ void __launch_bounds__(MOST_QUERIES, 2)
    lower_bounds(const __grid_constant__ Memory memory, const __grid_constant__ Request request,
                 const __grid_constant__ Batch batch) {
  bound_scores<false>(memory, request, batch);
}

// A block for each query. Its bar is the k-th of the groups' maxima.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    set_bars(const __grid_constant__ Memory memory, const __grid_constant__ Request request,
             const __grid_constant__ Batch batch) {
  __shared__ Pile pile;
  Selector best(pile, request.k);
  const int group = threadIdx.x;
  const float maximum = group < batch.groups ? batch.maxima[blockIdx.x * batch.groups + group] : 0;
  best.offer_first({maximum > 0 ? __float_as_uint(maximum) : 0, (u64)group});
  if (threadIdx.x == 0) batch.bars[blockIdx.x] = __uint_as_float(best.floor.key);
}

extern "C" __global__ void __launch_bounds__(MOST_QUERIES, 2)
    mark(const __grid_constant__ Memory memory, const __grid_constant__ Request request,
         const __grid_constant__ Batch batch) {
  bound_scores<true>(memory, request, batch);
}

// A block for each query. Each round lists as many marked rows as it has threads, and scores them.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    finish(const __grid_constant__ Memory memory, const __grid_constant__ Request request,
           const __grid_constant__ Batch batch) {
  __shared__ Pile pile;
  __shared__ Contenders list;
  if (threadIdx.x == 0) list.next = 0;
  Selector best(pile, request.k);
  const int query = blockIdx.x, tiles = (request.count + TILE - 1) / TILE;
  const float4* vector = batch.queries + query * QUADS;
  const float inverse_norm = batch.inverse_norms[query];
  const auto marks_of = [&](int tile) {
    return tile < tiles ? batch.marks[(i64)query * tiles + tile] : 0;
  };
  int tile = threadIdx.x;
  u64 marks = marks_of(tile);
  for (bool has_more = true, is_first = true; has_more; is_first = false) {
    while (tile < tiles) {
      if (!marks) {
        marks = marks_of(tile += THREADS);
        continue;
      }
      const int place = atomicAdd(&list.next, 1);
      if (place >= THREADS) break;
      list.rows[place] = tile * TILE + __ffsll(marks) - 1;
      marks &= marks - 1;
    }
    has_more = __syncthreads_or(marks != 0);
    const int count = min(list.next, THREADS);
    const Row facts = memory.rows[threadIdx.x < count ? list.rows[threadIdx.x] : 0];
    scan<true>(memory, vector, inverse_norm, [&](int i) { return list.rows[i]; }, count,
               list.cosines);
    __syncthreads();
    if (threadIdx.x == 0) list.next = 0;
    const u64 key = threadIdx.x < count ? key_of(list.cosines[threadIdx.x], facts, request) : 0;
    if (is_first) best.offer_first({key, facts.tag});
    else best.offer({key, facts.tag});
  }
  best.settle();
  if (threadIdx.x < best.count)
    report(batch.tables + query * COLUMNS * request.k, request.k, request, threadIdx.x,
           pile.items[threadIdx.x], 0, NO_PARENT);
  if (threadIdx.x == 0) batch.matches[query] = best.count;
}
