// Joins the results of those who shared an item's keys: warps, then the thread blocks of a cluster
// through each other's shared memory, then clusters.
//
// A cluster leaves its part in scratch memory and counts itself in. The last to do so joins all the
// parts, always in the same order, so no cluster waits for another. Within a cluster, each thread
// block sees to rows of its own.
#pragma once

#include "cuda/attention/decode/splits.cuh"
#include "cuda/primitives/tile.cuh"

namespace ts::cuda {

// A row's weighted values over some of its keys, with weights relative to the score `reference`.
template <int kDim>
struct alignas(16) Part {
  float values[kDim];
  LogSumExp total, padding;
};

// Four columns of one.
struct Columns {
  float4 values{};
  LogSumExp total{-kInf, 0.f};
};

template <int kDim>
TS_DEVICE void put(Part<kDim>& to, int column, const Columns& columns) {
  *reinterpret_cast<float4*>(to.values + column) = columns.values;
  if (column == 0) to.total = columns.total, to.padding = {};  // it is copied whole
}

// Joins *part_at(0) to *part_at(count - 1), kBatch at a time.
template <int kBatch, class PartAt>
TS_DEVICE Columns join(int count, int column, float to_log2, PartAt part_at) {
  __builtin_assume(count > 0);
  Columns all;
#pragma unroll 1
  for (int first = 0; first < count; first += kBatch) {
    Columns batch[kBatch + 1];
    batch[kBatch] = all;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const auto& part = *part_at(min(first + i, count - 1));
      batch[i] = {*reinterpret_cast<const float4*>(part.values + column), part.total};
      if (first + i >= count) batch[i].total.reference = -kInf;
    }
    all = {};
    for (const Columns& one : batch)
      all.total.reference = fmaxf(all.total.reference, one.total.reference);
    for (const Columns& one : batch) {
      const float weight = fast_exp2((one.total.reference - pivot(all.total.reference)) * to_log2);
      all.total.sum += weight * one.total.sum;
      all.values.x += weight * one.values.x;
      all.values.y += weight * one.values.y;
      all.values.z += weight * one.values.z;
      all.values.w += weight * one.values.w;
    }
  }
  return all;
}

// Where the parts of cut items meet, as [thread block of the cluster][its row][owner]. The next cut
// item's first owner is at least this one's last, so two places for each cluster keep them apart.
template <int kDim>
class Partials {
 public:
  Partials(const AttentionProblem& p, const DecodePlan& plan, const Launcher& launch)
      : rows_(plan.block_rows(p)),
        parts_(launch.allocate_array<Part<kDim>>(
            plan.may_cut ? 2 * plan.clusters * plan.cluster_size() * rows_ : 0)),
        counters_(plan.may_cut ? launch.counters() : nullptr) {}

  // This thread block's rows.
  TS_DEVICE Part<kDim>* parts(const DecodePlan& plan, Owners owners) const {
    return parts_ +
           unsigned(((2 * owners.first << plan.cluster_shift) + plan.rank() * owners.count) *
                    rows_);
  }

  // For the whole thread block, after a barrier that follows the writing of its parts.
  TS_DEVICE bool is_last(const DecodePlan& plan, Owners owners) const {
    unsigned* const counter = counters_ + (owners.first << plan.cluster_shift) + plan.rank();
    const unsigned last = owners.count - 1;
    return __syncthreads_or(threadIdx.x == 0 && count_in(counter, last) == last);
  }

 private:
  int rows_;
  Part<kDim>* parts_;
  unsigned* counters_;
};

// Calls write(row, column, joined) once for every four columns of an item, in one of the thread
// blocks that share it. `parts` is shared memory that holds [row][warp] and has room for kRoom.
template <int kRoom, int kDim, class Write>
TS_DEVICE void join_all(const DecodePlan& plan, const Partials<kDim>& partials, Owners owners,
                        Part<kDim>* parts, int rows, int warps, float to_log2, Write write) {
  constexpr int kRowThreads = kDim / 4, kStep = kTileThreads / kRowThreads;
  const int column = threadIdx.x % kRowThreads * 4, first = threadIdx.x / kRowThreads;
  const auto own_row = [&](int i) { return (i << plan.cluster_shift) + plan.rank(); };
  const int own_rows = rows - plan.rank() + plan.cluster_size() - 1 >> plan.cluster_shift;
  const auto of_warps = [&](int row) {
    __builtin_assume(warps <= 4);
    return join<4>(warps, column, to_log2, [&](int i) { return parts + row * warps + i; });
  };

  if (plan.cluster_shift > 0) {
#pragma unroll 1
    for (int row = first; row - first < rows; row += kStep) {
      const Columns all = of_warps(min(row, rows - 1));
      __syncthreads();
      if (row < rows) put(parts[row * warps], column, all);
    }
    sync_cluster();
  }
  Part<kDim>* const left = partials.parts(plan, owners);
#pragma unroll 1
  for (int i = first; i < own_rows; i += kStep) {
    const Part<kDim>* const row = parts + own_row(i) * warps;
    const Columns all = plan.cluster_shift == 0
                            ? of_warps(i)
                            : join<8>(plan.cluster_size(), column, to_log2,
                                      [&](int rank) { return in_block(row, rank); });
    if (owners.count == 1) {
      write(own_row(i), column, all);
    } else {
      put(left[i * owners.count + plan.cluster() - owners.first], column, all);
    }
  }
  // Nobody may leave, or fetch the next piece over the parts, while another still reads them.
  if (plan.cluster_shift > 0) sync_cluster();
  __syncthreads();  // which, unlike that, also orders the writes to `left`
  if (owners.count == 1 || own_rows == 0 || !partials.is_last(plan, owners)) return;

  const int fit = __fdividef(kRoom + 0.5f, owners.count);
#pragma unroll 1
  for (int done = 0; done < own_rows; done += fit) {
    const int count = min(fit, own_rows - done);
    const char* const from = reinterpret_cast<const char*>(left + done * owners.count);
#pragma unroll 1
    for (unsigned at = 16 * threadIdx.x; at < count * owners.count * sizeof *parts;
         at += 16 * kTileThreads)
      copy_async(shared_address(parts) + at, from + at, true);
    await_copies();
#pragma unroll 1
    for (int i = first; i < count; i += kStep) {
      write(own_row(done + i), column, join<4>(owners.count, column, to_log2, [&](int j) {
              return parts + i * owners.count + j;
            }));
    }
    __syncthreads();
  }
}

}  // namespace ts::cuda
