// A linear layer for up to 64 rows at a time, with its norm, bias, activation, gate and residual,
// in one launch on sm_80 and later. Bound by reading the weights, or by latency under some 10 MB.
//
// A tile is 64 columns of the result. Up to eight thread blocks split its depth (few_rows_plan.cuh)
// and stream their weights, as the model stores them, through a cp.async ring. Each half of a
// thread block copies and multiplies one of a stage's two panels, 16 columns a warp. The weights
// are the tensor cores' left operand, so eight rows fill the right one.
//
// No earlier launch writes the weights, so on Hopper the ring is filled while that one still runs.
// The splits then add their sums through each other's shared memory. On other GPUs they leave them
// in scratch memory, and the last to arrive adds them. The order is the same.
#include "cuda/kernels.h"
#include "cuda/layers/activation.cuh"
#include "cuda/layers/few_rows_plan.cuh"
#include "cuda/primitives/fragment_float32.cuh"

namespace ts::cuda {
namespace {

#if __CUDA_ARCH__ >= 800
// A thread block's split of a tile of up to kRows rows. A head's weight is stored transposed.
template <class T, int kRows, bool kHead>
class Split {
  using Out = std::conditional_t<kHead, float, T>;
  static constexpr int kDepth = kPanelDepthBytes / sizeof(T), kChunk = 16 / sizeof(T);
  using Rows = TileOf<T, kDepth>;
  using Panel = TileOf<T, kHead ? kDepth : kPanelColumns>;
  static constexpr int kStages = stages_for(kRows), kRowThreads = 2 * Rows::kChunks;
  static constexpr int kRowsPerTurn = kLinearThreads / kPanelColumns;

 public:
  TS_DEVICE Split(const LinearPlan& p, char* shared)
      : p_(p),
        shared_(shared),
        rank_(blockIdx.x & p.splits() - 1),
        first_step_(p.steps * rank_ >> p.split_shift),
        steps_((p.steps * (rank_ + 1) >> p.split_shift) - first_step_) {
    const unsigned item = blockIdx.x >> p.split_shift;
    const int tile = p.row_blocks == 1 ? item : item / p.row_blocks;
    first_row_ = (item - tile * p.row_blocks) * kFewRows;
    rows_ = min(p.rows - first_row_, kFewRows);
    matrix_ = (tile >= p.matrices[1].first_tile) + (tile >= p.matrices[2].first_tile);
    first_column_ = (tile - p.matrices[matrix_].first_tile) * kPanelColumns;
    aim_at_weights();
    aim_at_rows();
  }

  TS_DEVICE void run() {
#pragma unroll 1
    for (int step = 0; step < min(kStages, steps_); ++step) fetch_weights(step);
    const Out bias = load_bias(matrix_), up_bias = p_.gated ? load_bias(1) : Out(0.f);
    if (is_normed()) {
      normalise_rows();
    } else {
      await_last_launch();
    }
#pragma unroll 1
    for (int step = 0; step < kStages; ++step) {
      if (step < steps_) fetch_rows(step);
      commit_copies();
    }
    const Out residual = load_residual(own_first_row());

#pragma unroll 1
    for (int step = 0, stage = 0, free_stage = 0; step < steps_; ++step) {
      wait_for_copies<kStages - 2>();
      __syncthreads();
      if (step > 0) {
        if (step + kStages - 1 < steps_) fetch_weights(free_stage), fetch_rows(free_stage);
        commit_copies();
      }
      multiply(stage, is_normed() ? step : stage);
      free_stage = stage;
      if (++stage == kStages) stage = 0;
    }

    if (!share_sums()) return;
    finish(bias, up_bias, residual);
    if (is_cluster()) sync_cluster();  // nobody may leave while another still reads its sums
  }

 private:
  static TS_DEVICE int panel() { return threadIdx.x / kTileThreads; }
  static TS_DEVICE int warp() { return threadIdx.x % kTileThreads / 32; }
  TS_DEVICE int x_panel() const { return p_.gated ? 0 : panel(); }
  TS_DEVICE int depth_of(int step, int x_panel = 0) const {
    return ((first_step_ + step) * p_.x_panels + x_panel) * kDepth;
  }
  TS_DEVICE uint32_t panel_at(int stage) const {
    return shared_address(shared_) + stage * kStageBytes + panel() * kPanelBytes;
  }
  // Panels of the rows follow the ring of weights. Normalised rows stay there whole.
  TS_DEVICE int x_panel_at(int index) const {
    return p_.stages * kStageBytes + index * p_.x_panel_bytes();
  }

  TS_DEVICE bool is_normed() const { return kRows == 8 && p_.norm_threads; }

  // What a thread copies: 16 bytes of every few rows of a panel, at one step after another.
  struct Cursor {
    const char* from;
    int64_t pitch;   // in bytes, from one of its rows to the next
    int depth_left;  // from its first element on; not positive if it has nothing to copy
    uint32_t to;     // in the first stage
  };

  TS_DEVICE void aim_at_weights() {
    const LinearPlan::Matrix& matrix = p_.matrices[p_.gated ? panel() : matrix_];
    const int chunk = threadIdx.x % Panel::kChunks,
              row = threadIdx.x % kTileThreads / Panel::kChunks;
    const int depth = depth_of(0, x_panel()) + (kHead ? chunk * kChunk : row),
              column = first_column_ + (kHead ? row : chunk * kChunk);
    const int64_t pitch = matrix.pitch;
    weights_ = {matrix.data + (kHead ? column * pitch + depth : depth * pitch + column) * sizeof(T),
                pitch * Panel::kRowsPerPass * int(sizeof(T)),
                column < matrix.columns ? p_.width - depth : 0,
                panel_at(0) + Panel::offset(row, chunk)};
    columns_left_ = matrix.columns - column;
  }

  TS_DEVICE void fetch_weights(int stage) {
    const int depth = p_.x_panels * kDepth;
#pragma unroll
    for (int pass = 0; pass < kPanelBytes / 16 / kTileThreads; ++pass) {
      const int row = pass * Panel::kRowsPerPass;
      copy_async(
          weights_.to + stage * kStageBytes + row * Panel::kPitch,
          weights_.from + pass * weights_.pitch,
          kHead ? weights_.depth_left > 0 && row < columns_left_ : row < weights_.depth_left);
    }
    weights_.from += kHead ? depth * sizeof(T) : depth / Panel::kRowsPerPass * weights_.pitch;
    weights_.depth_left -= depth;
  }

  TS_DEVICE void aim_at_rows() {
    const int chunk = threadIdx.x % Rows::kChunks, x_panel = threadIdx.x / Rows::kChunks % 2,
              row = threadIdx.x / kRowThreads, depth = depth_of(0, x_panel) + chunk * kChunk;
    x_ = {reinterpret_cast<const char*>(x_row(row) + depth),
          int64_t{p_.width} * (kLinearThreads / kRowThreads * int(sizeof(T))), p_.width - depth,
          shared_address(shared_) + x_panel_at(x_panel) + Rows::offset(row, chunk)};
    rows_left_ = x_panel < p_.x_panels && !is_normed() ? rows_ - row : 0;
  }

  TS_DEVICE void fetch_rows(int stage) {
    constexpr int kRowsPerPass = kLinearThreads / kRowThreads;
    const uint32_t to = x_.to + stage * p_.x_panels * p_.x_panel_bytes();
#pragma unroll
    for (int pass = 0; pass * kRowsPerPass < kRows; ++pass) {
      copy_async_if(pass * kRowsPerPass < rows_left_, to + pass * kRowsPerPass * Rows::kPitch,
                    x_.from + pass * x_.pitch, x_.depth_left > 0);
    }
    x_.from += p_.x_panels * kPanelDepthBytes;
    x_.depth_left -= p_.x_panels * kDepth;
  }

  TS_DEVICE const T* x_row(int row) const {
    return reinterpret_cast<const T*>(p_.x) + int64_t{first_row_ + row} * p_.width;
  }

  // Every thread block finds the statistics of the whole rows for itself.
  TS_DEVICE void normalise_rows() const {
    RowNorm<T> norm(p_.norm, p_.norm_threads);
    const int row = threadIdx.x / p_.norm_threads;
    await_last_launch();
    const auto normed = norm.apply(norm.load(x_row(row), row < rows_));
#pragma unroll
    for (int i = 0; i < kNormPieces; ++i) {
      const int column = norm.column(i) - depth_of(0);
      if (row >= rows_ || column < 0 || norm.column(i) >= depth_of(steps_)) continue;
#pragma unroll
      for (int part = 0; part < kRowPiece / kChunk; ++part) {
        const uint32_t* const words = normed.pieces[i].words + 4 * part;
        *reinterpret_cast<uint4*>(shared_ + x_panel_at(column / kDepth) +
                                  Rows::offset(row, column % kDepth / kChunk + part)) = {
            words[0], words[1], words[2], words[3]};
      }
    }
  }

  // This warp's 16 columns of a panel over 32 bytes of its depth, as a left operand.
  TS_DEVICE void load_weights(uint32_t (&to)[4], uint32_t panel, int block) const {
    if constexpr (kHead) {
      load_matrices(to, Panel::block(panel + Panel::operand_offset(), warp(), block));
    } else if constexpr (kIsFloat32<T>) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = 8 * block + lane_id() % 4 + i / 2 * 4,
                  column = 16 * warp() + lane_id() / 4 + i % 2 * 8;
        to[i] = load_word(panel + Panel::offset(row, column / 4) + column % 4 * 4);
      }
    } else {
      const int row = 16 * block + lane_id() % 8 + lane_id() / 16 * 8;
      load_matrices_transposed(to, panel + Panel::offset(row, 2 * warp() + lane_id() / 8 % 2));
    }
  }

  // Rows past the last repeat it, so that they can be computed and ignored.
  TS_DEVICE void multiply(int stage, int x_stage) {
    const uint32_t x = shared_address(shared_) + x_panel_at(x_stage * p_.x_panels + x_panel());
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t weights[2][4];
      Tf32Parts left[2];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (i % 4 == 0) load_weights(weights[i / 4], panel_at(stage), 2 * half + i / 4);
        if (kIsFloat32<T>) left[i / 4].set(i % 4, __uint_as_float(weights[i / 4][i % 4]));
      }
#pragma unroll
      for (int n = 0; n < kRows / 8; ++n) {
        const uint32_t eight_rows =
            x + Rows::offset(min(8 * n + lane_id() % 8, rows_ - 1), 4 * half + lane_id() / 8);
        if constexpr (kIsFloat32<T>) {
          add_float32(sums_[n], left, eight_rows);
        } else {
          uint32_t right[4];
          load_matrices(right, eight_rows);
          multiply_add<T>(sums_[n], weights[0], right[0], right[1]);
          multiply_add<T>(sums_[n], weights[1], right[2], right[3]);
        }
      }
    }
  }

  // One run, as fragment_float32.cuh explains.
  static TS_DEVICE void add_float32(float (&sums)[4], const Tf32Parts (&left)[2], uint32_t rows) {
    Tf32Parts right;
    right.load(rows);
    float run[4] = {};
#pragma unroll
    for (int i = 0; i < 6; ++i) {
      const Tf32Parts& a = left[i % 2];
      const uint32_t* const b = (i / 2 == 1 ? right.low : right.high) + i % 2 * 2;
      multiply_add<Tf32>(run, i / 2 == 0 ? a.low : a.high, b[0], b[1]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += run[i];
  }

  TS_DEVICE bool is_cluster() const { return p_.has_clusters && p_.split_shift; }

  // A split's sums, as [panel][row][column]. In shared memory they take the ring's place.
  TS_DEVICE float* sums_of(int rank) const {
    if (p_.sums) return p_.sums + (blockIdx.x - rank_ + rank) * p_.sums_per_block();
    float* const mine = reinterpret_cast<float*>(shared_);
    return rank == rank_ ? mine : const_cast<float*>(in_block(mine, rank));
  }

  // Whether this thread block has rows to finish.
  TS_DEVICE bool share_sums() const {
    __syncthreads();
    float* const to =
        sums_of(rank_) + panel() * p_.tile_rows * kSumsPitch + 16 * warp() + lane_id() / 4;
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      const int row = i / 4 * 8 + lane_id() % 4 * 2 + i % 2;
      if (row < rows_) to[row * kSumsPitch + i / 2 % 2 * 8] = sums_[i / 4][i % 4];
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
    return (is_cluster() ? rank_ * kRowsPerTurn : 0) + threadIdx.x / kPanelColumns;
  }
  TS_DEVICE int own_column() const { return first_column_ + threadIdx.x % kPanelColumns; }
  TS_DEVICE bool has_column() const { return own_column() < p_.matrices[matrix_].columns; }
  TS_DEVICE int64_t place_of(int row) const {
    return int64_t{first_row_ + row} * p_.columns + p_.matrices[matrix_].first_column +
           own_column();
  }

  TS_DEVICE Out load_bias(int matrix) const {
    if (!p_.bias || !has_column()) return Out(0.f);
    return reinterpret_cast<const Out*>(p_.bias)[p_.matrices[matrix].first_column + own_column()];
  }

  TS_DEVICE Out load_residual(int row) const {
    if (!p_.residual || row >= rows_ || !has_column()) return Out(0.f);
    return reinterpret_cast<const Out*>(p_.residual)[place_of(row)];
  }

  TS_DEVICE void finish(float bias, float up_bias, Out residual) const {
    const int turn = kRowsPerTurn << (is_cluster() ? p_.split_shift : 0);
#pragma unroll 1
    for (int row = own_first_row(); row < rows_ && has_column(); row += turn) {
      const Out next_residual = load_residual(row + turn);
      float parts[kMostSplits][2] = {}, first = 0, second = 0;
#pragma unroll
      for (int rank = 0; rank < kMostSplits; ++rank) {
        if (rank >= p_.splits()) break;
        const float* const at = sums_of(rank) + row * kSumsPitch + threadIdx.x % kPanelColumns;
        parts[rank][0] = at[0], parts[rank][1] = at[p_.tile_rows * kSumsPitch];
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
  const int rank_, first_step_, steps_;
  int first_row_, rows_, matrix_, first_column_;  // the column counts within the matrix
  Cursor weights_, x_;
  int columns_left_, rows_left_;  // from this thread's first on
  float sums_[kRows / 8][4] = {};
};
#endif

template <class T, int kRows, bool kHead>
__global__ __launch_bounds__(kLinearThreads,
                             kRows > 32 ? 2
                                        : 3) void few_rows(const __grid_constant__ LinearPlan p) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) char shared[];
  allow_next_launch();
  Split<T, kRows, kHead>(p, shared).run();
#endif
}

template <class T, bool kHead>
auto kernel_for(int rows) {
  return rows <= 8    ? few_rows<T, 8, kHead>
         : rows <= 16 ? few_rows<T, 16, kHead>
         : rows <= 32 ? few_rows<T, 32, kHead>
                      : few_rows<T, kFewRows, kHead>;
}

}  // namespace

void linear_few_rows(const TsLinear& call, const Launcher& launch) {
  // The order of a norm's sums follows its threads, and so here the number of rows.
  const bool normalises = !call.invariant && norm_threads(rows_of(call.x), width_of(call.x));
  const LinearPlan p(normalises ? call : after_norm(call, launch), launch);
  const Grid grid(p.blocks(), p.has_clusters ? p.splits() : 1, launch.may_overlap(call.overlaps));
  with_element_type(call.x.dtype, [&](auto element) {
    using T = decltype(element);
    launch(call.head ? kernel_for<T, true>(p.rows) : kernel_for<T, false>(p.rows), grid,
           kLinearThreads, p.shared_bytes, p);
  });
}

}  // namespace ts::cuda
