// Finds each node's best split. A warp takes one feature of one node, and divides its lanes
// between bins and columns: all on bins for 255 bins, all on columns for eight or fewer.

#pragma once

#include "layout.cuh"
#include "leaves.cuh"

constexpr int SEARCH_THREADS = 128;
constexpr int MOST_RUN = 8;  // bins of one lane
constexpr int LAST_FEATURE = (1 << 23) - 1;
constexpr double ROUNDING = 1e-12;  // a gain below this share of the parent's term is none

// A greater rank wins: by gain, then the lower feature, then the lower bin, then NaN on the left.
__device__ inline u64 rank_candidate(float gain, int feature, int bin, int missing_left) {
  return (u64)__float_as_int(gain) << 32 | (unsigned)(LAST_FEATURE - feature) << 9 |
         (255 - bin) << 1 | missing_left;
}

__device__ inline double hessian_grid(const Fit& fit) {
  return fit.hessians ? grid_scale(fit.state->largest_hessian) : 1;
}

// A gain in the histograms' integers, times this, is one in the loss's own units.
__device__ inline double gain_unit(const Fit& fit) {
  const double gradient_grid = grid_scale(fit.state->largest_gradient);
  return hessian_grid(fit) / (gradient_grid * gradient_grid);
}

__device__ inline Split split_of(const Fit& fit, u64 rank) {
  if (!rank) return {0, -1, 0, 0};
  return {__int_as_float(rank >> 32) * gain_unit(fit), LAST_FEATURE - (int)((unsigned)rank >> 9),
          (short)(255 - (rank >> 1 & 255)), (short)(rank & 1)};
}

struct Search {
  Feature feature;
  const i64* totals;
  const i64* sums;  // the feature's slots
  int columns;
  int column_lanes;
  int first_bin;
  int run;

  // For each of this lane's bins, the column's sum on the left. The whole warp must call it.
  __device__ void sum_left(int column, bool missing_left, i64 (&left)[MOST_RUN]) const {
    const i64 total = totals[column];
    const i64 missing = feature.has_missing ? sums[(i64)(feature.bins - 1) * columns + column] : 0;
#pragma unroll
    for (int i = 0; i < MOST_RUN; ++i) {
      const int bin = first_bin + i;
      const bool has_slot = i < run && bin <= feature.bins && bin != feature.usual_bin;
      left[i] = has_slot ? sums[(i64)(bin - 1 - (bin > feature.usual_bin)) * columns + column] : 0;
    }
#pragma unroll
    for (int i = 1; i < MOST_RUN; ++i) left[i] += left[i - 1];
    const i64 through_mine = running_sum(column_lanes, left[MOST_RUN - 1]);
    const int last_lane = WARP - column_lanes + threadIdx.x % column_lanes;
    const i64 usual = total - missing - __shfl_sync(ALL_LANES, through_mine, last_lane);
    const i64 before = through_mine - left[MOST_RUN - 1] + (missing_left ? missing : 0);
#pragma unroll
    for (int i = 0; i < MOST_RUN; ++i)
      left[i] += before + (first_bin + i >= feature.usual_bin ? usual : 0);
  }

  // A bit for each of this lane's bins that leaves enough rows on both sides.
  __device__ unsigned allowed(bool missing_left, int fewest, i64 (&rows)[MOST_RUN]) const {
    sum_left(columns - 1, missing_left, rows);
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < MOST_RUN; ++i) {
      const bool exists = i < run && first_bin + i <= feature.bins;
      bits |= (exists && rows[i] >= fewest && totals[columns - 1] - rows[i] >= fewest) << i;
    }
    return bits;
  }
};

// This lane's best candidate among the `allowed`, or 0.
__device__ inline u64 best_of_lane(const Fit& fit, const Search& search, int feature,
                                   bool missing_left, unsigned allowed) {
  const double lambda = fit.lambda * hessian_grid(fit);
  double gain[MOST_RUN] = {}, over_left[MOST_RUN], over_right[MOST_RUN];
  double parent = 0, over_parent = 0;
  i64 left[MOST_RUN];
  for (int first = 0; first < fit.width; first += search.column_lanes) {
    const int wanted = first + threadIdx.x % search.column_lanes;
    const int column = min(wanted, fit.width - 1);
    if (first == 0 || fit.hessians > 1) {
      const int hessians = fit.width + (fit.hessians > 1 ? column : 0);
      const i64 total = search.totals[hessians];
      search.sum_left(hessians, missing_left, left);
      over_parent = 1 / (total + lambda);
#pragma unroll
      for (int i = 0; i < MOST_RUN; ++i) {
        if (!(allowed >> i & 1)) continue;
        over_left[i] = 1 / (left[i] + lambda);
        over_right[i] = 1 / (total - left[i] + lambda);
      }
    }
    search.sum_left(column, missing_left, left);
    if (wanted >= fit.width) continue;
    const double total = search.totals[column];
    parent += total * total * over_parent;
#pragma unroll
    for (int i = 0; i < MOST_RUN; ++i) {
      if (!(allowed >> i & 1)) continue;
      const double on_left = left[i], on_right = total - on_left;
      gain[i] += on_left * on_left * over_left[i] + on_right * on_right * over_right[i];
    }
  }
  parent = sum_over(search.column_lanes, parent);
  const double least = fit.min_gain / gain_unit(fit) + ROUNDING * parent;
  u64 best = 0;
#pragma unroll
  for (int i = 0; i < MOST_RUN; ++i) {
    if (i >= search.run) break;
    const double net = sum_over(search.column_lanes, gain[i]) - parent;
    if (allowed >> i & 1 && net > least)
      best = max(best, rank_candidate(net, feature, search.first_bin + i, missing_left));
  }
  return best;
}

// Over `count` cells, `stride` apart, but for those in the column `skipped`.
__device__ inline void subtract(i64* __restrict__ from, const i64* __restrict__ amounts, int count,
                                int stride, int columns, int skipped) {
  for (int first = threadIdx.x % WARP; first < count; first += LOADS * WARP) {
    i64 difference[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const i64 cell = (i64)(first + i * WARP) * stride;
      if (first + i * WARP < count) difference[i] = from[cell] - amounts[cell];
    }
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const int at = first + i * WARP;
      if (at < count && at % columns != skipped) from[(i64)at * stride] = difference[i];
    }
  }
  __syncwarp();
}

__device__ inline void offer(const Fit& fit, Node& node, int feature, u64 rank, int left_rows) {
  fit.left_rows[(i64)node.histogram * fit.feature_count + feature] = left_rows;
  atomicMax(&node.best, rank);
}

// A feature with two values has one slot and one candidate, so it needs no running sums.
__device__ inline void search_flag(const Fit& fit, Node& node, int feature, bool slot_is_left,
                                   const i64* __restrict__ totals, i64* __restrict__ sums,
                                   const i64* __restrict__ sibling) {
  const auto own = [&](int column) { return sums[column] - (sibling ? sibling[column] : 0); };
  const int lane = threadIdx.x % WARP, counts = fit.columns - 1;
  const i64 rows = own(counts), hessian = own(fit.width), all_hessian = totals[fit.width];
  const double lambda = fit.lambda * hessian_grid(fit), least = fit.min_gain / gain_unit(fit);
  __syncwarp();
  if (sibling && lane == 0) {
    sums[counts] = rows;
    sums[fit.width] = hessian;
  }
  if (min(rows, node.rows - rows) < fit.fewest_rows) return;
  double inside = 0, outside = 0, whole = 0;
  for (int first = lane; first < fit.width; first += LOADS * WARP) {
    i64 sum[LOADS], total[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const bool exists = first + i * WARP < fit.width;
      sum[i] = exists ? own(first + i * WARP) : 0;
      total[i] = exists ? totals[first + i * WARP] : 0;
    }
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      if (first + i * WARP >= fit.width) break;
      if (sibling) sums[first + i * WARP] = sum[i];
      const double in = sum[i], all = total[i];
      inside += in * in;
      outside += (all - in) * (all - in);
      whole += all * all;
    }
  }
  const double parent = sum_over(WARP, whole) / (all_hessian + lambda);
  const double net = sum_over(WARP, inside) / (hessian + lambda) +
                     sum_over(WARP, outside) / (all_hessian - hessian + lambda) - parent;
  if (lane == 0 && net > least + ROUNDING * parent)
    offer(fit, node, feature, rank_candidate(net, feature, 1, true),
          slot_is_left ? rows : node.rows - rows);
}

__device__ inline void search_feature(const Fit& fit, Node& node, int feature) {
  const Feature layout = fit.features[feature];
  const int slots = layout.bins - 1 + layout.has_missing;
  const int histogram = node.histogram, subtrahend = node.subtrahend;
  if (!slots || histogram < 0 || node.rows < 2ll * fit.fewest_rows) return;
  const i64 size = (i64)fit.slots * fit.columns;
  i64* sums = fit.histograms + histogram * size + (i64)layout.first_slot * fit.columns;
  const i64* sibling = sums + (subtrahend - histogram) * size;
  const i64* totals = fit.histograms + histogram * size;
  if (layout.bins == 2 && !layout.has_missing && fit.hessians <= 1)
    return search_flag(fit, node, feature, layout.usual_bin == 2, totals, sums,
                       subtrahend < 0 ? nullptr : sibling);
  int bin_lanes = 1;
  while (bin_lanes * MOST_RUN < layout.bins) bin_lanes *= 2;
  const int column_lanes = WARP / bin_lanes, run = (layout.bins + bin_lanes - 1) / bin_lanes;
  const int first_bin = 1 + threadIdx.x % WARP / column_lanes * run;
  const Search search{layout, totals, sums, fit.columns, column_lanes, first_bin, run};

  // Counts come first. A feature that is too rare here is so in every node below, and its other
  // columns are never looked at again.
  const int counts = fit.columns - 1;
  if (subtrahend >= 0) subtract(sums + counts, sibling + counts, slots, fit.columns, 1, -1);
  const bool holds_missing = layout.has_missing && sums[(i64)(slots - 1) * fit.columns + counts];
  bool is_whole = subtrahend < 0;
  u64 best = 0;
  int left_rows = 0;
  for (int missing_left = 1; missing_left >= !holds_missing; --missing_left) {
    i64 rows[MOST_RUN];
    const unsigned allowed = search.allowed(missing_left, fit.fewest_rows, rows);
    if (!__any_sync(ALL_LANES, allowed)) continue;
    if (!is_whole) subtract(sums, sibling, slots * fit.columns, 1, fit.columns, counts);
    is_whole = true;
    const u64 rank = best_of_lane(fit, search, feature, missing_left, allowed);
    if (rank <= best) continue;
    best = rank;
#pragma unroll
    for (int i = 0; i < MOST_RUN; ++i)
      if (255 - (int)(rank >> 1 & 255) == first_bin + i) left_rows = rows[i];
  }
  if (best == max_over(WARP, best) && best && threadIdx.x % column_lanes == 0)
    offer(fit, node, feature, best, left_rows);
}

extern "C" __global__ void __launch_bounds__(SEARCH_THREADS, 3) search_splits(const Fit fit) {
  const int begin = fit.state->level_begin;
  const i64 tasks = (i64)(fit.state->level_end - begin) * fit.feature_count;
  for (i64 task = thread_number() / WARP; task < tasks; task += thread_count() / WARP) {
    const int feature = task % fit.feature_count;
    if (fit.feature_sampled[feature])
      search_feature(fit, fit.nodes[begin + task / fit.feature_count], feature);
  }
}
