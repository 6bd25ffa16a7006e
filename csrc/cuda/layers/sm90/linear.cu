// A linear layer of halves for many rows on Hopper, with its bias, activation and gate as the
// epilogue. Bound by the tensor cores.
//
// A tile is 192 rows by two panels of 64 columns: one of the gate and one of its partner, or else
// two neighbours. The weights are wgmma's left operand, as the model stores them. A thread block
// stays on its multiprocessor. One thread feeds a ring through the TMA, and two warpgroups take
// alternate tiles, so that one multiplies while the other finishes. The two thread blocks of a
// cluster have neighbouring tiles, and each fetches half of the rows for both.
#include "core/divisor.h"
#include "core/ops/linear.h"
#include "cuda/kernels.h"
#include "cuda/layers/activation.cuh"
#include "cuda/primitives/sm90/wgmma.cuh"

namespace ts::cuda::sm90 {
namespace {

constexpr int kRows = kProductRows, kStages = 5, kThreads = 3 * kTileThreads;
constexpr int kPartRows = 48;  // the sums go out through shared memory, so many rows at a time
constexpr int kBandTiles = 8;  // tiles that run together have so many blocks of rows, for the L2
constexpr int kPitch = Tile<kBox>::kPitch;
// Named barriers: a warpgroup's turn to multiply, and its own.
constexpr int kTurnBarrier = 1, kOwnBarrier = 3;

struct Stage {
  char weights[2][kBox * kPitch], rows[kRows * kPitch];
};

struct Shared {
  Stage stages[kStages];
  char parts[2][2][kPartRows * kPitch];  // by warpgroup and panel
  Barrier full[kStages], empty[kStages];
};

struct Matrix {
  Operand weight, out;
  int columns, first_column, first_panel;
};

struct Product {
  Operand x;
  Matrix matrices[3];
  const void* bias;
  int rows, steps;
  int row_tiles, pairs;  // a pair of tiles is a cluster's work
  Divisor band_pairs;
  int activation;
  bool gated;
};

// This thread block's tile of a pair. It may lie past the last column.
struct OwnTile {
  int first_row, across;

  TS_DEVICE OwnTile(const Product& p, int pair) {
    const int band = p.band_pairs.quotient(pair), within = pair - band * p.band_pairs.value;
    const unsigned height = min(p.row_tiles - band * kBandTiles, kBandTiles);
    first_row = (band * kBandTiles + within % height) * kRows;
    across = within / height * 2 + blockIdx.x % 2;
  }

  struct Panel {
    const Matrix& matrix;
    int column;
  };

  TS_DEVICE Panel panel(const Product& p, int i) const {
    if (p.gated) return {p.matrices[i], across * kBox};
    const int index = 2 * across + i;
    const Matrix& matrix =
        p.matrices[(index >= p.matrices[1].first_panel) + (index >= p.matrices[2].first_panel)];
    return {matrix, (index - matrix.first_panel) * kBox};
  }
};

// A place in the ring.
struct Cursor {
  int stage = 0, parity = 0;

  TS_DEVICE void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
  TS_DEVICE void skip(int steps) {
    parity ^= (stage + steps) / kStages % 2;
    stage = (stage + steps) % kStages;
  }
};

TS_DEVICE int first_pair() { return blockIdx.x / 2; }
TS_DEVICE int clusters() { return gridDim.x / 2; }

TS_DEVICE void produce(const Product& p, Shared& shared) {
  const int own_rows = blockIdx.x % 2 * kRows / 2;
  Cursor at;
#pragma unroll 1
  for (int pair = first_pair(); pair < p.pairs; pair += clusters()) {
    const OwnTile tile(p, pair);
    const OwnTile::Panel panels[] = {tile.panel(p, 0), tile.panel(p, 1)};
#pragma unroll 1
    for (int depth = 0; depth < p.steps * kBox; depth += kBox, at.advance()) {
      Stage& stage = shared.stages[at.stage];
      Barrier& full = shared.full[at.stage];
      shared.empty[at.stage].wait(at.parity ^ 1);
      full.arrive_expecting(sizeof stage);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        copy_box(shared_address(stage.weights[i]), full, panels[i].matrix.weight.map(),
                 panels[i].column, depth, 0, 0);
      }
      copy_box_to_pair(shared_address(stage.rows) + own_rows * kPitch, full, p.x.map(), depth,
                       tile.first_row + own_rows);
    }
  }
}

template <class T>
class Consumer {
 public:
  TS_DEVICE Consumer(const Product& p, Shared& shared, int index)
      : p_(p), shared_(shared), index_(index) {}

  TS_DEVICE void run() {
    at_.skip(index_ * p_.steps);
#pragma unroll 1
    for (int pair = first_pair() + index_ * clusters(); pair < p_.pairs; pair += 2 * clusters()) {
      const OwnTile tile(p_, pair);
      const uint32_t biases[] = {load_biases(tile.panel(p_, 0)), load_biases(tile.panel(p_, 1))};
      if (pair > first_pair()) sync_group(kTurnBarrier + index_, 2 * kTileThreads);
      multiply(/*is_last=*/pair + clusters() >= p_.pairs);
      at_.skip(p_.steps);
      finish(biases);
#pragma unroll
      for (int row = 0; row < kRows; row += kPartRows) {
        if (thread() == 0) wait_for_boxes();
        sync_group(kOwnBarrier + index_, kTileThreads);
        spill(0, row);
        if (!p_.gated) spill(1, row);
        publish_writes();
        sync_group(kOwnBarrier + index_, kTileThreads);
        if (thread() == 0) store(tile, tile.first_row + row);
      }
    }
    if (thread() == 0) wait_for_stores();
  }

 private:
  static TS_DEVICE int thread() { return threadIdx.x % kTileThreads; }

  // Of the two columns whose sums this thread holds.
  TS_DEVICE uint32_t load_biases(const OwnTile::Panel& panel) const {
    const auto bias_of = [&](int column) {
      const bool exists = p_.bias && column < panel.matrix.columns;
      return exists ? static_cast<const uint16_t*>(p_.bias)[panel.matrix.first_column + column] : 0;
    };
    const int first = panel.column + thread() / 32 * 16 + lane_id() / 4;
    return bias_of(first) | uint32_t(bias_of(first + 8)) << 16;
  }

  TS_DEVICE void release(int stage) {
    if (lane_id() < 2) shared_.empty[stage].arrive_in(lane_id());
  }

  TS_DEVICE void multiply(bool is_last) {
    int last_stage = 0;
#pragma unroll 1
    for (int step = 0; step < p_.steps; ++step, at_.advance()) {
      const Stage& stage = shared_.stages[at_.stage];
      const Descriptor<kRows, kBox> rows{shared_address(stage.rows)};
      shared_.full[at_.stage].wait(at_.parity);
      begin_products();
#pragma unroll
      for (int depth = 0; depth < kBox; depth += 16) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const Descriptor<kBox, kBox> weights{shared_address(stage.weights[i])};
          instruction::multiply_turned<T>(sums_[i].blocks[0], weights.at(depth, 0),
                                          rows.at(0, depth), step > 0 || depth > 0);
        }
      }
      commit_products();
      if (step == p_.steps - 1 && !is_last)
        signal_group(kTurnBarrier + (index_ ^ 1), 2 * kTileThreads);
      wait_for_products<1>();
      if (step > 0) release(last_stage);
      last_stage = at_.stage;
    }
    wait_for_products<0>(sums_[0], sums_[1]);
    release(last_stage);
  }

  TS_DEVICE void finish(const uint32_t (&biases)[2]) {
#pragma unroll
    for (int panel = 0; panel < 2; ++panel) {
      const float both[] = {unpack<T>(biases[panel], false), unpack<T>(biases[panel], true)};
      sums_[panel].for_each([&](float& sum, int r, int) { sum += both[r]; });
      with_activation(panel && p_.gated ? TS_IDENTITY : p_.activation, [&](int kind) {
        sums_[panel].for_each([&](float& sum, int, int) { sum = activate(sum, kind); });
      });
    }
    if (p_.gated) sums_[0].for_each([&](float& gate, int r, int i) { gate *= sums_[1](r, i); });
  }

  // The results from this row of the tile on, rounded and turned back into rows.
  TS_DEVICE void spill(int panel, int first_row) {
    const uint32_t lane = Tile<kBox>::offset(lane_id() % 8 + lane_id() / 16 * 8,
                                             thread() / 32 * 2 + lane_id() / 8 % 2);
#pragma unroll
    for (int row = 0; row < kPartRows; row += 16) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* const two = sums_[panel].blocks[0][(first_row + row) / 8 + i / 2] + i % 2 * 2;
        pairs[i] = pack<T>(two[0], two[1]);
      }
      store_matrices_transposed(part(panel) + lane + row * kPitch, pairs);
    }
  }

  TS_DEVICE void store(const OwnTile& tile, int row) const {
#pragma unroll 1
    for (int i = 0; i < (p_.gated ? 1 : 2); ++i) {
      const OwnTile::Panel panel = tile.panel(p_, i);
      if (row < p_.rows && panel.column < panel.matrix.columns)
        store_box(panel.matrix.out.map(), panel.column, row, part(i));
    }
  }

  TS_DEVICE uint32_t part(int panel) const { return shared_address(shared_.parts[index_][panel]); }

  const Product& p_;
  Shared& shared_;
  const int index_;
  Cursor at_;
  Fragment<T, 1, kRows> sums_[2];  // by panel, with the columns as rows
};

template <class T>
__global__ __launch_bounds__(kThreads, 1) void product(const __grid_constant__ Product p) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  allow_next_launch();
  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].set_up(1);
    shared.empty[threadIdx.x].set_up(2 * kTileThreads / 32);  // a warpgroup of each thread block
    publish_barriers();
  }
  __syncthreads();
  sync_cluster();
  await_last_launch();
  if (const int warpgroup = uniform(threadIdx.x / kTileThreads); warpgroup == 0) {
    shrink_registers<40>();
    if (threadIdx.x < 32 && is_elected()) produce(p, shared);
  } else {
    grow_registers<232>();
    Consumer<T>(p, shared, warpgroup - 1).run();
  }
  sync_cluster();  // nobody may leave while another can still reach its barriers
}

Operand operand_of(const void* data, int64_t rows, int64_t columns, int64_t pitch, int box_rows) {
  const View view{static_cast<char*>(const_cast<void*>(data)), 0, 0, 2 * pitch, 2, TS_FLOAT16};
  return {view, 1, 1, rows, int(columns), box_rows};
}

}  // namespace

void linear(const TsLinear& c, const Launcher& launch) {
  Product p{};
  const int64_t width = width_of(c.x);
  p.rows = rows_of(c.x), p.steps = ceil_div(width, kBox);
  p.x = operand_of(c.x.data, p.rows, width, width, kRows / 2);
  int panels = 0;
  for (int i = 0, first_column = 0; i < 3; first_column += p.matrices[i++].columns) {
    const TsTensor& weight = c.weights[i];
    p.matrices[i].first_panel = INT32_MAX;
    if (!present(weight)) continue;
    p.matrices[i] = {operand_of(weight.data, width, weight.shape[1], weight.strides[0], kBox),
                     operand_of(static_cast<uint16_t*>(c.out.data) + (c.gated ? 0 : first_column),
                                p.rows, weight.shape[1], width_of(c.out), kPartRows),
                     int(weight.shape[1]), first_column, panels};
    panels += ceil_div(p.matrices[i].columns, kBox);
  }
  p.bias = c.bias.data;
  p.activation = c.activation, p.gated = c.gated;
  p.row_tiles = ceil_div(p.rows, kRows);
  p.pairs = p.row_tiles * ceil_div(panels, 4);
  p.band_pairs = Divisor(kBandTiles * ceil_div(panels, 4));
  const Grid grid(2 * lesser(p.pairs, launch.gpu().multiprocessors / 2), 2, c.overlaps);
  launch(c.x.dtype == TS_FLOAT16 ? product<__half> : product<__nv_bfloat16>, grid, kThreads,
         sizeof(Shared), p);
}

}  // namespace ts::cuda::sm90
