// Rows of a table, perhaps of 8 bits, plus a residual. A thread moves eight elements. Bound by
// memory, or by latency for a few rows.
#include "core/ops/lookup.h"
#include "cuda/kernels.h"
#include "cuda/layers/piece.cuh"

namespace ts::cuda {
namespace {

constexpr int kThreads = 256;

struct Rows {
  const void *table, *scales, *indices, *residual;
  void* out;
  int64_t rows, count, all_pieces;  // of the table, the indices and the result
  int64_t repeats;                  // how many tokens in a row share an index
  int pieces, first;                // of a row, and the index of the table's first
  bool has_long_indices;
};

template <class T>
TS_DEVICE Piece<T> piece_of(const Rows& p, int64_t row, int piece) {
  const int64_t at = row * p.pieces + piece;
  if (!p.scales) return Piece<T>::load(static_cast<const T*>(p.table) + at * kRowPiece);
  constexpr int kEach = TS_WEIGHT_BLOCK / kRowPiece;
  const float scale =
      static_cast<const T*>(p.scales)[row * ceil_div(p.pieces, kEach) + piece / kEach];
  const uint64_t values = static_cast<const uint64_t*>(p.table)[at];
  return Piece<T>::of([&](int i) { return int8_t(values >> 8 * i) * scale; });
}

template <class T>
__global__ __launch_bounds__(kThreads) void look_up(const __grid_constant__ Rows p) {
  allow_next_launch();
  const int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t token = at / p.pieces,
                place = p.repeats == 1 && token < p.count ? token : token / p.repeats % p.count;
  await_last_launch();
  if (at >= p.all_pieces) return;
  int64_t row = p.has_long_indices ? static_cast<const int64_t*>(p.indices)[place]
                                   : static_cast<const int32_t*>(p.indices)[place];
  row = row < 0 ? row + p.rows : row - p.first;
  const auto added = Piece<T>::load(static_cast<const T*>(p.residual) + at * kRowPiece, p.residual);
  Piece<T> found{};
  if (row >= 0 && row < p.rows) found = piece_of<T>(p, row, int(at - token * p.pieces));
  if (p.residual) found = Piece<T>::of([&](int i) { return found[i] + added[i]; });
  found.store(static_cast<T*>(p.out) + at * kRowPiece);
}

}  // namespace

void lookup(const TsLookup& c, const Launcher& launch) {
  const Rows p{c.table.data,
               c.scales.data,
               c.indices.data,
               c.residual.data,
               c.out.data,
               c.table.shape[0],
               numel(c.indices),
               numel(c.out) / kRowPiece,
               c.indices.rank == 2 ? c.out.shape[1] / c.indices.shape[1] : 1,
               int(c.table.shape[1] / kRowPiece),
               c.zero_row != 0,
               c.indices.dtype == TS_INT64};
  const Grid grid(ceil_div(p.all_pieces, kThreads), 1, launch.may_overlap(c.overlaps));
  with_element_type(
      c.out.dtype, [&](auto element) { launch(look_up<decltype(element)>, grid, kThreads, 0, p); });
}

}  // namespace ts::cuda
