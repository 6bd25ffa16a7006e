// How the kernel for few rows (few_rows.cu) cuts a linear layer into thread blocks.
#pragma once

#include "core/ops/linear.h"
#include "cuda/layers/panels.cuh"
#include "cuda/layers/row_norm.cuh"
#include "cuda/runtime/launch.h"

namespace ts::cuda {

constexpr int kLinearThreads = 256;
// A row of sums is padded, so that a warp's accumulators reach it without bank conflicts.
constexpr int kSumsPitch = kPanelColumns + 4;
constexpr int kMostSplits = 8;
// The splits of a launch, as a percentage of the multiprocessors, that keep the memory busy.
constexpr int kLeastPercent = 90, kLeastQuantisedPercent = 60;
constexpr int kLongSteps = 8;

// What the plan must know of a kind of panel. A stage holds two: one of the gate and one of its
// partner, or else two that follow each other.
struct PanelSizes {
  int bytes, slices, most_rows, stages;
};

// The threads that normalise each of so many rows inside the kernel, or 0 if they are too few.
inline int norm_threads(int64_t rows, int64_t width) {
  int threads = kLinearThreads;
  while (threads >= 32 && threads * rows > kLinearThreads) threads /= 2;
  return threads >= 32 && threads * kNormElements >= width ? threads : 0;
}

struct LinearPlan {
  const char *x, *bias, *residual;
  char* out;
  Weight weights[3];
  NormProblem norm;
  int rows, width, columns;  // of x, and of the result
  int activation;
  bool gated;

  int tiles = 0, tile_rows, row_blocks;
  int steps;            // of a whole tile; a step is one stage
  int split_shift = 0;  // 2^split_shift thread blocks share a tile's steps
  bool has_clusters;
  // Whether the next launch starts only once this one has its rows. Otherwise a multiprocessor may
  // get three thread blocks of one launch, which the arithmetic of float32 notices.
  bool yields_late;
  int stages, norm_threads;
  int slices;  // of the rows, in a step
  int shared_bytes;
  float* sums = nullptr;  // where splits meet if they form no cluster
  unsigned* counters = nullptr;

  LinearPlan(const TsLinear& c, const PanelSizes& panel, const Launcher& launch)
      : x(static_cast<const char*>(c.x.data)),
        bias(static_cast<const char*>(c.bias.data)),
        residual(static_cast<const char*>(c.residual.data)),
        out(static_cast<char*>(c.out.data)),
        norm(c.norm, width_of(c.x)),
        rows(int(rows_of(c.x))),
        width(int(width_of(c.x))),
        columns(int(width_of(c.out))),
        activation(c.activation),
        gated(c.gated),
        tile_rows(lesser(rows, panel.most_rows)),
        row_blocks(ceil_div(rows, panel.most_rows)),
        has_clusters(launch.gpu().is_hopper),
        yields_late(c.x.dtype == TS_FLOAT32),
        norm_threads(norm.scale ? cuda::norm_threads(rows, width) : 0),
        slices((gated ? 1 : 2) * panel.slices) {
    for (int i = 0, first_column = 0; i < 3; first_column += weights[i++].columns) {
      weights[i] = {Stored::of(c.weights[i]),
                    Stored::of(c.scales[i]),
                    Stored::of(c.zeros[i]),
                    int(columns_of(c, i)),
                    first_column,
                    tiles};
      if (i == 0 || !gated) tiles += ceil_div(weights[i].columns, kPanelColumns);
    }
    steps = int(ceil_div(int64_t{width} * size_of(c.x.dtype), slices * kSliceBytes));

    const int multiprocessors = launch.gpu().multiprocessors;
    // Only clusters can split any number of row blocks.
    const int most = has_clusters || !c.invariant ? lesser(steps, kMostSplits) : 1;
    const int64_t items = int64_t{tiles} * (c.invariant ? 1 : row_blocks);
    const int least = is_quantised(c) ? kLeastQuantisedPercent : kLeastPercent;
    while (2 * splits() <= most && 100 * items * splits() < least * multiprocessors) ++split_shift;
    // A long split keeps up with the memory only if another runs beside it.
    const bool is_long = steps >= kLongSteps * splits() && !c.invariant;
    if (is_long && 2 * splits() <= most && items * splits() <= multiprocessors) ++split_shift;

    const int own_steps = ceil_div(steps, splits());
    stages = lesser(panel.stages, own_steps);
    const int x_bytes = (norm_threads ? own_steps : stages) * slices * slice_bytes();
    shared_bytes =
        greater<int>(stages * 2 * panel.bytes + x_bytes, sums_per_block() * sizeof(float));

    if (splits() > 1 && !has_clusters) {
      sums = launch.allocate_array<float>(blocks() * sums_per_block());
      counters = launch.counters();
    }
  }

  TS_INLINE int splits() const { return 1 << split_shift; }
  TS_INLINE int slice_bytes() const { return tile_rows * kSliceBytes; }
  TS_INLINE int sums_per_block() const { return 2 * tile_rows * kSumsPitch; }
  int64_t blocks() const { return int64_t{tiles} * row_blocks * splits(); }
};

}  // namespace ts::cuda
