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
#include "cuda/layers/one_row_panels.cuh"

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

  // Little is left to work out once the rows have come: a lone warp takes four cycles an
  // instruction.
  TS_DEVICE void run() {
    const int first_steps = min(kStages, steps);
#pragma unroll 1
    for (int step = 0; step < first_steps; ++step) {
      fetch_weights(step);
      if (is_normed()) commit_copies();
    }
    const Out bias = load_bias(matrix), up_bias = p_.gated ? load_bias(1) : Out(0.f);
    const int64_t place = computed_now(int64_t{first_row + own_first_row()} * p_.columns +
                                       p_.weights[matrix].first_column + own_column());
    const int own_rows = computed_now(has_column() ? rows - own_first_row() : 0);
    if (!is_normed()) {
      await_rows();
#pragma unroll 1
      for (int step = 0; step < first_steps; ++step) fetch_rows(step), commit_copies();
    } else if (p_.width <= p_.norm_threads * kRowPiece) {
      normalise_rows<1>();
    } else {
      normalise_rows<2>();
    }
#pragma unroll
    for (int step = 1; step < kStages; ++step) {
      if (step >= first_steps) commit_copies();
    }
    const Out residual = load_residual(place, own_rows > 0);

#pragma unroll 1
    for (int step = 0, stage = 0, free_stage = 0; step < steps; ++step) {
      wait_for_copies<kStages - 2>();
      __syncthreads();
      if (step > 0) {
        if (step + kStages - 1 < steps) {
          fetch_weights(free_stage);
          if (!is_normed()) fetch_rows(free_stage);
        }
        commit_copies();
      }
      multiply(stage, is_normed() ? step : stage);
      free_stage = stage;
      if (++stage == kStages) stage = 0;
    }

    if (!share_sums()) return;
    finish(place, own_rows, bias, up_bias, residual);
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

  TS_DEVICE void await_rows() const {
    await_last_launch();
    if (p_.yields_late) allow_next_launch();
  }

  TS_DEVICE bool is_normed() const { return kRows == 8 && p_.norm_threads; }

  TS_DEVICE void fetch_weights(int stage) {
    weights_.fetch(panel_at(stage), p_.gated ? 1 : 2, policy_);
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
  template <int kPieces>
  TS_DEVICE void normalise_rows() const {
    const int row = threadIdx.x >> __ffs(p_.norm_threads) - 1;
    RowNorm<T, kPieces> norm(p_.norm, p_.norm_threads, threadIdx.x & p_.norm_threads - 1);
    const T* const from = computed_now(x_row(row) + norm.column(0));
    uint32_t to[kPieces];  // 0 for a piece of another split
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const unsigned column = norm.column(i) - depth_of(0);
      const uint32_t at = shared_address(shared_) + slice_at(column / kDepth) +
                          Slice::offset(row, column % kDepth / kChunk);
      to[i] = computed_now(row < rows && column < depth_of(steps) - depth_of(0) ? at : 0);
    }
    await_rows();
    const auto x = norm.load(from, row < rows);
    norm.measure(x);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (!to[i]) continue;
      const auto piece = Piece<T>::of([&](int j) { return norm.normed(x, i, j); });
#pragma unroll
      for (int part = 0; part < kRowPiece / kChunk; ++part)
        store_words(to[i] ^ 16 * part, piece.words + 4 * part);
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

  // A split's sums are [panel][row][column]. In shared memory they take the ring's place.
  TS_DEVICE float* sums_in_scratch(int owner) const {
    return p_.sums + (blockIdx.x - rank + owner) * p_.sums_per_block();
  }

  TS_DEVICE void spill(float* to) const {
    to += panel() * p_.tile_rows * kSumsPitch;
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      const int row = i / 4 * 8 + lane_id() % 4 * 2 + i % 2;
      if (row < rows) to[row * kSumsPitch + Panel::column(i / 2 % 2)] = sums_[i / 4][i % 4];
    }
  }

  // Whether this thread block has rows to finish.
  TS_DEVICE bool share_sums() {
    Panel::settle(sums_);
    if (p_.sums) {
      spill(sums_in_scratch(rank));
      __syncthreads();
      const unsigned last = p_.splits() - 1;
      unsigned* const counter = p_.counters + (blockIdx.x >> p_.split_shift);
      return __syncthreads_or(threadIdx.x == 0 && count_in(counter, last) == last);
    }
    __syncthreads();
    spill(reinterpret_cast<float*>(shared_));
    is_cluster() ? sync_cluster() : __syncthreads();
    return true;
  }

  // A thread finishes one column. The thread blocks of a cluster take turns at the rows.
  TS_DEVICE int own_first_row() const {
    return (is_cluster() ? rank * kRowsPerTurn : 0) + threadIdx.x / kPanelColumns;
  }
  TS_DEVICE int own_column() const { return first_column + threadIdx.x % kPanelColumns; }
  TS_DEVICE bool has_column() const { return own_column() < p_.weights[matrix].columns; }

  TS_DEVICE Out load_bias(int index) const {
    if (!p_.bias || !has_column()) return Out(0.f);
    return reinterpret_cast<const Out*>(p_.bias)[p_.weights[index].first_column + own_column()];
  }

  TS_DEVICE Out load_residual(int64_t place, bool exists) const {
    return p_.residual && exists ? reinterpret_cast<const Out*>(p_.residual)[place] : Out(0.f);
  }

  // Of each panel, over so many splits in their order. read(owner, index) gives one's sum.
  template <int kSplits, class Read>
  TS_DEVICE float2 totals(int index, Read read) const {
    if constexpr (kSplits > 1) {
      if (p_.splits() < kSplits) return totals<kSplits / 2>(index, read);
    }
    float2 parts[kSplits], all{};
#pragma unroll
    for (int i = 0; i < kSplits; ++i)
      parts[i] = {read(i, index), read(i, index + p_.tile_rows * kSumsPitch)};
#pragma unroll
    for (const float2& part : parts) all.x += part.x, all.y += part.y;
    return all;
  }

  // `place` is that of this thread's first result, and `rows_left` count from there.
  TS_DEVICE void finish(int64_t place, int rows_left, float bias, float up_bias,
                        Out residual) const {
    const int turn = kRowsPerTurn << (is_cluster() ? p_.split_shift : 0);
    int index = own_first_row() * kSumsPitch + threadIdx.x % kPanelColumns;
#pragma unroll 1
    for (; rows_left > 0; rows_left -= turn, index += turn * kSumsPitch) {
      const int64_t next = place + int64_t{turn} * p_.columns;
      const Out next_residual = load_residual(next, rows_left > turn);
      const auto in_scratch = [&](int owner, int i) { return sums_in_scratch(owner)[i]; };
      const auto in_cluster = [&](int owner, int i) {
        return load_float_in(shared_address(shared_) + 4 * i, owner);
      };
      const auto [first, second] =
          p_.sums ? totals<kMostSplits>(index, in_scratch) : totals<kMostSplits>(index, in_cluster);
      const float activated = activate((p_.gated ? first : first + second) + bias, p_.activation);
      const float result = __fmul_rn(activated, p_.gated ? second + up_bias : 1.f);
      reinterpret_cast<Out*>(p_.out)[place] = Out(result + float(residual));
      residual = next_residual, place = next;
    }
  }

  const LinearPlan& p_;
  char* const shared_;
  Panel weights_;
  const uint64_t policy_ = eviction_policy(/*is_read_once=*/p_.row_blocks == 1);
  Cursor x_;
  float sums_[kRows / 8][4] = {};
};
#endif

template <class T, int kRows, class Panel>
__global__ __launch_bounds__(kLinearThreads, kRows* Panel::kSlices > 32 ? 2 : 3) void few_rows(
    const __grid_constant__ LinearPlan p) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) char shared[];
  if (!p.yields_late) allow_next_launch();
  Split<T, kRows, Panel>(p, shared).run();
#endif
}

template <class T, class Panel, class OneRow = Panel>
void launch_with(const TsLinear& call, const Launcher& launch) {
  constexpr int kMost = Panel::kMostRows;
  const int64_t rows = rows_of(call.x);
  const LinearPlan p(call, {Panel::kBytes, Panel::kSlices, kMost, Panel::stages_for(rows)}, launch);
  const Grid grid(p.blocks(), p.has_clusters ? p.splits() : 1, launch.may_overlap(call.overlaps));
  const auto kernel = rows == 1 && !call.invariant ? few_rows<T, 8, OneRow>
                      : rows <= 8                  ? few_rows<T, 8, Panel>
                      : rows <= 16                 ? few_rows<T, 16, Panel>
                      : rows <= 32                 ? few_rows<T, 32, Panel>
                      : rows <= 48                 ? few_rows<T, lesser(kMost, 48), Panel>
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
    auto run = c.head ? launch_with<T, WholePanel<T, true>>
                      : launch_with<T, WholePanel<T, false>, OneRowOf<T, 0>>;
    if (is_quantised(c)) {
      run = c.head          ? launch_with<T, QuantisedPanel<T, 8, true>>
            : has_4_bits(c) ? launch_with<T, QuantisedPanel<T, 4, false>, OneRowOf<T, 4>>
                            : launch_with<T, QuantisedPanel<T, 8, false>, OneRowOf<T, 8>>;
    }
    run(c, launch);
  });
}

}  // namespace ts::cuda
