// A linear layer for up to 64 rows at a time, with its norm, bias, activation, gate and residual,
// in one launch on sm_80 and later. Bound by reading the weights, or by latency under some 10 MB.
//
// A tile is 64 columns of the result. Up to eight thread blocks split its depth (few_rows_plan.cuh)
// and stream their weights, as the model stores them, through a cp.async ring. Each half of a
// thread block copies and multiplies one of a stage's two panels (panels.cuh).
//
// No earlier launch writes the weights, so on Hopper the ring is filled while that one still runs.
// The splits then add their sums through each other's shared memory. On other GPUs they leave them
// in scratch memory, and the last to arrive adds them. The order is the same.
#include "cuda/kernels.h"
#include "cuda/layers/activation.cuh"
#include "cuda/layers/few_rows_plan.cuh"
#include "cuda/layers/quantised_panels.cuh"

namespace ts::cuda {
namespace {

#if __CUDA_ARCH__ >= 800
// What a thread block works on.
struct Place {
  int rank, first_step, steps;  // its split of the tile
  int first_row, rows;
  int matrix, first_column;  // the column counts within the matrix

  TS_DEVICE explicit Place(const LinearPlan& p)
      : rank(blockIdx.x & p.splits() - 1),
        first_step(p.steps * rank >> p.split_shift),
        steps((p.steps * (rank + 1) >> p.split_shift) - first_step) {
    const unsigned item = blockIdx.x >> p.split_shift;
    const int tile = p.row_blocks == 1 ? item : item / p.row_blocks;
    first_row = (item - tile * p.row_blocks) * p.tile_rows;
    rows = min(p.rows - first_row, p.tile_rows);
    matrix = (tile >= p.weights[1].first_tile) + (tile >= p.weights[2].first_tile);
    first_column = (tile - p.weights[matrix].first_tile) * kPanelColumns;
  }
};

// A thread block's split of a tile of up to kRows rows.
template <class T, int kRows, class Panel>
class Split : Place {
  using Out = std::conditional_t<Panel::kIsHead, float, T>;
  static constexpr int kDepth = kSliceBytes / sizeof(T), kChunk = 16 / sizeof(T);  // of a slice
  using Slice = TileOf<T, kDepth>;
  static constexpr int kStages = Panel::stages_for(kRows), kStageBytes = 2 * Panel::kBytes;
  static constexpr int kRowThreads = 2 * Panel::kSlices * Slice::kChunks;
  static constexpr int kRowsPerTurn = kLinearThreads / kPanelColumns;

 public:
  TS_DEVICE Split(const LinearPlan& p, char* shared)
      : Place(p),
        p_(p),
        shared_(shared),
        weights_(p.weights[p.gated ? panel() : matrix], depth_of(0, first_slice()), p.width,
                 first_column, p.gated ? 1 : 2) {
    aim_at_rows();
  }

  TS_DEVICE void run() {
    if (Panel::kSlices > 1) look_ahead();
#pragma unroll 1
    for (int step = 0; step < min(kStages, steps); ++step) fetch_weights(step);
    if (Panel::kSlices == 1) look_ahead();
    const Out bias = load_bias(matrix), up_bias = p_.gated ? load_bias(1) : Out(0.f);
    if (is_normed()) {
      normalise_rows();
    } else {
      await();
    }
#pragma unroll 1
    for (int step = 0; step < kStages; ++step) {
      if (step < steps) fetch_rows(step);
      commit_copies();
    }
    const Out residual = load_residual(own_first_row());

#pragma unroll 1
    for (int step = 0, stage = 0, free_stage = 0; step < steps; ++step) {
      wait_for_copies<kStages - 2>();
      __syncthreads();
      if (step > 0) {
        if (step + kStages - 1 < steps) fetch_weights(free_stage), fetch_rows(free_stage);
        commit_copies();
      }
      multiply(stage, is_normed() ? step : stage);
      free_stage = stage;
      if (++stage == kStages) stage = 0;
    }

    if (p_.late == 2) allow_next_launch();
    if (!share_sums()) return;
    finish(bias, up_bias, residual);
    if (is_cluster()) sync_cluster();  // nobody may leave while another still reads its sums
  }

 private:
  static TS_DEVICE int panel() { return threadIdx.x / kTileThreads; }
  TS_DEVICE int first_slice() const { return p_.gated ? 0 : panel() * Panel::kSlices; }
  TS_DEVICE int depth_of(int step, int slice = 0) const {
    return ((first_step + step) * p_.slices + slice) * kDepth;
  }
  TS_DEVICE uint32_t panel_at(int stage) const {
    return shared_address(shared_) + stage * kStageBytes + panel() * Panel::kBytes;
  }
  // Slices of the rows follow the ring of weights. Normalised rows stay there whole.
  TS_DEVICE int slice_at(int index) const {
    return p_.stages * kStageBytes + index * p_.slice_bytes();
  }

  TS_DEVICE void await() const {
    await_last_launch();
    if (p_.late == 1) allow_next_launch();
  }

  TS_DEVICE bool is_normed() const { return kRows == 8 && p_.norm_threads; }

  TS_DEVICE void fetch_weights(int stage) {
    weights_.fetch(panel_at(stage), p_.gated ? 1 : 2, policy_);
  }

  // Whole rows of the weights, which the tiles take in turn.
  TS_DEVICE void look_ahead() const {
    if (Panel::kIsHead || first_row > 0 || (panel() && !p_.gated)) return;
    const Weight& weight = p_.weights[p_.gated ? panel() : matrix];
    const int tiles = ceil_div(weight.columns, kPanelColumns),
              end = min(depth_of(min(p_.end_ahead, steps)), p_.width);
#pragma unroll 1
    for (int row = depth_of(p_.first_ahead) + first_column / kPanelColumns +
                   threadIdx.x % kTileThreads * tiles;
         row < end; row += kTileThreads * tiles)
      Panel::prefetch_row(weight, row);
  }

  // A thread copies 16 bytes of every few rows, at one step after another.
  struct Cursor {
    const char* from;
    int rows_left, depth_left;  // from its first element on
    uint32_t to;                // in the first stage
  };

  TS_DEVICE void aim_at_rows() {
    const int chunk = threadIdx.x % Slice::kChunks,
              slice = threadIdx.x % kRowThreads / Slice::kChunks, row = threadIdx.x / kRowThreads,
              depth = depth_of(0, slice) + chunk * kChunk;
    x_ = {reinterpret_cast<const char*>(x_row(row) + depth),
          slice < p_.slices && !is_normed() ? rows - row : 0, p_.width - depth,
          shared_address(shared_) + slice_at(slice) + Slice::offset(row, chunk)};
  }

  TS_DEVICE void fetch_rows(int stage) {
    constexpr int kRowsPerPass = kLinearThreads / kRowThreads;
    const uint32_t to = x_.to + stage * p_.slices * p_.slice_bytes();
#pragma unroll
    for (int row = 0; row < kRows; row += kRowsPerPass) {
      copy_async_if(row < x_.rows_left, to + row * Slice::kPitch,
                    x_.from + int64_t{p_.width} * (row * int(sizeof(T))), x_.depth_left > 0);
    }
    x_.from += p_.slices * kSliceBytes;
    x_.depth_left -= p_.slices * kDepth;
  }

  TS_DEVICE const T* x_row(int row) const {
    return reinterpret_cast<const T*>(p_.x) + int64_t{first_row + row} * p_.width;
  }

  // Every thread block finds the statistics of the whole rows for itself.
  TS_DEVICE void normalise_rows() const {
    RowNorm<T> norm(p_.norm, p_.norm_threads);
    const int row = threadIdx.x / p_.norm_threads;
    await();
    const auto normed = norm.apply(norm.load(x_row(row), row < rows));
#pragma unroll
    for (int i = 0; i < kNormPieces; ++i) {
      const int column = norm.column(i) - depth_of(0);
      if (row >= rows || column < 0 || norm.column(i) >= depth_of(steps)) continue;
#pragma unroll
      for (int part = 0; part < kRowPiece / kChunk; ++part) {
        const uint32_t* const words = normed.pieces[i].words + 4 * part;
        *reinterpret_cast<uint4*>(shared_ + slice_at(column / kDepth) +
                                  Slice::offset(row, column % kDepth / kChunk + part)) = {
            words[0], words[1], words[2], words[3]};
      }
    }
  }

  // Rows past the last repeat it, so that they can be computed and ignored.
  TS_DEVICE void multiply(int stage, int x_stage) {
    const uint32_t x = shared_address(shared_) + slice_at(x_stage * p_.slices + first_slice());
    Panel::multiply(sums_, panel_at(stage), [&](int row, unsigned byte) {
      return x + byte / kSliceBytes * p_.slice_bytes() +
             Slice::offset(min(row, rows - 1), byte % kSliceBytes / 16) + byte % 16;
    });
  }

  TS_DEVICE bool is_cluster() const { return p_.has_clusters && p_.split_shift; }

  // A split's sums, as [panel][row][column]. In shared memory they take the ring's place.
  TS_DEVICE float* sums_of(int owner) const {
    if (p_.sums) return p_.sums + (blockIdx.x - rank + owner) * p_.sums_per_block();
    float* const mine = reinterpret_cast<float*>(shared_);
    return owner == rank ? mine : const_cast<float*>(in_block(mine, owner));
  }

  // Whether this thread block has rows to finish.
  TS_DEVICE bool share_sums() const {
    __syncthreads();
    float* const to = sums_of(rank) + panel() * p_.tile_rows * kSumsPitch;
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      const int row = i / 4 * 8 + lane_id() % 4 * 2 + i % 2;
      if (row < rows) to[row * kSumsPitch + Panel::column(i / 2 % 2)] = sums_[i / 4][i % 4];
    }
    if (is_cluster()) return sync_cluster(), true;
    __syncthreads();
    if (!p_.sums) return true;
    const unsigned last = p_.splits() - 1;
    unsigned* const counter = p_.counters + (blockIdx.x >> p_.split_shift);
    return __syncthreads_or(threadIdx.x == 0 && count_in(counter, last) == last);
  }

  // A thread finishes one column. The thread blocks of a cluster take turns at the rows.
  TS_DEVICE int own_first_row() const {
    return (is_cluster() ? rank * kRowsPerTurn : 0) + threadIdx.x / kPanelColumns;
  }
  TS_DEVICE int own_column() const { return first_column + threadIdx.x % kPanelColumns; }
  TS_DEVICE bool has_column() const { return own_column() < p_.weights[matrix].columns; }
  TS_DEVICE int64_t place_of(int row) const {
    return int64_t{first_row + row} * p_.columns + p_.weights[matrix].first_column + own_column();
  }

  TS_DEVICE Out load_bias(int index) const {
    if (!p_.bias || !has_column()) return Out(0.f);
    return reinterpret_cast<const Out*>(p_.bias)[p_.weights[index].first_column + own_column()];
  }

  TS_DEVICE Out load_residual(int row) const {
    if (!p_.residual || row >= rows || !has_column()) return Out(0.f);
    return reinterpret_cast<const Out*>(p_.residual)[place_of(row)];
  }

  TS_DEVICE void finish(float bias, float up_bias, Out residual) const {
    const int turn = kRowsPerTurn << (is_cluster() ? p_.split_shift : 0);
#pragma unroll 1
    for (int row = own_first_row(); row < rows && has_column(); row += turn) {
      const Out next_residual = load_residual(row + turn);
      float parts[kMostSplits][2] = {}, first = 0, second = 0;
#pragma unroll
      for (int owner = 0; owner < kMostSplits; ++owner) {
        if (owner >= p_.splits()) break;
        const float* const at = sums_of(owner) + row * kSumsPitch + threadIdx.x % kPanelColumns;
        parts[owner][0] = at[0], parts[owner][1] = at[p_.tile_rows * kSumsPitch];
      }
#pragma unroll
      for (const auto& part : parts) first += part[0], second += part[1];
      const float activated = activate((p_.gated ? first : first + second) + bias, p_.activation);
      const float result = __fmul_rn(activated, p_.gated ? second + up_bias : 1.f);
      reinterpret_cast<Out*>(p_.out)[place_of(row)] = Out(result + float(residual));
      residual = next_residual;
    }
  }

  const LinearPlan& p_;
  char* const shared_;
  Panel weights_;
  const uint64_t policy_ = eviction_policy(p_.streams);
  Cursor x_;
  float sums_[kRows / 8][4] = {};
};
#endif

template <class T, int kRows, class Panel>
__global__ __launch_bounds__(kLinearThreads, kRows* Panel::kSlices > 32 ? 2 : 3) void few_rows(
    const __grid_constant__ LinearPlan p) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) char shared[];
  if (!p.late) allow_next_launch();
  Split<T, kRows, Panel>(p, shared).run();
#endif
}

template <class T, class Panel>
void launch_with(const TsLinear& call, const Launcher& launch) {
  constexpr int kMost = Panel::kMostRows;
  const int64_t rows = rows_of(call.x);
  const LinearPlan p(call, {Panel::kBytes, Panel::kSlices, kMost, Panel::stages_for(rows)}, launch);
  const Grid grid(p.blocks(), p.has_clusters ? p.splits() : 1, launch.may_overlap(call.overlaps));
  const auto kernel = rows <= 8    ? few_rows<T, 8, Panel>
                      : rows <= 16 ? few_rows<T, 16, Panel>
                      : rows <= 32 ? few_rows<T, 32, Panel>
                      : rows <= 48 ? few_rows<T, lesser(kMost, 48), Panel>
                                   : few_rows<T, kMost, Panel>;
  launch(kernel, grid, kLinearThreads, p.shared_bytes, p);
}

}  // namespace

void linear_few_rows(const TsLinear& call, const Launcher& launch) {
  // The order of a norm's sums follows its threads, and so here the number of rows.
  const bool normalises = !call.invariant && norm_threads(rows_of(call.x), width_of(call.x));
  const TsLinear c = normalises ? call : after_norm(call, launch);
  with_element_type(c.x.dtype, [&](auto element) {
    using T = decltype(element);
    const auto run =
        !is_quantised(c)
            ? (c.head ? launch_with<T, WholePanel<T, true>> : launch_with<T, WholePanel<T, false>>)
        : c.head        ? launch_with<T, QuantisedPanel<T, 8, true>>
        : has_4_bits(c) ? launch_with<T, QuantisedPanel<T, 4, false>>
                        : launch_with<T, QuantisedPanel<T, 8, false>>;
    run(c, launch);
  });
}

}  // namespace ts::cuda
