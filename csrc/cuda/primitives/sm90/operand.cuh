// Tiles of a [batch, head, row, column] tensor in shared memory, and how one warp fetches them.
#pragma once

#include "cuda/primitives/sm90/async.cuh"
#include "cuda/primitives/tile.cuh"
#include "cuda/runtime/launch.h"

namespace ts::cuda::sm90 {

// The rows and columns that the TMA copies at a time.
constexpr int kBox = 64;

// A tile is one Tile<64> for each 64 columns, whose layout is the TMA's and wgmma's 128-byte
// swizzle. It starts on a multiple of 1024 bytes.
template <int kRows, int kDim>
struct Panels {
  static constexpr int kPitch = Tile<kBox>::kPitch, kPanelBytes = kRows * kPitch;
  static constexpr int kBytes = kDim / kBox * kPanelBytes;

  static TS_DEVICE uint32_t offset(int row, int chunk) {
    return chunk / 8 * kPanelBytes + Tile<kBox>::offset(row, chunk % 8);
  }

  // As in Tile.
  static TS_DEVICE uint32_t operand_offset() { return Tile<kBox>::operand_offset(); }
  static TS_DEVICE uint32_t block(uint32_t address, int down, int across) {
    return Tile<kBox>::block(address, down, across % 4) + across / 4 * kPanelBytes;
  }
};

// The rows from `first` on of one head. Those from `end` on belong to another sequence, or to none.
struct Rows {
  int b, head, first, end;
};

class Operand {
 public:
  Operand() = default;
  // Pages take the place of the batch, and may be shorter than kBox.
  Operand(const View& view, int64_t batch, int64_t heads, int64_t rows, int size,
          int box_rows = kBox);

  TS_DEVICE const CUtensorMap& map() const { return map_; }
  TS_DEVICE void prefetch() const { prefetch_map(map_); }

  // The TMA stops only at the end of the tensor. What follows a sequence may be NaN, which a weight
  // of 0 would not hide.
  template <int kRows>
  TS_DEVICE bool is_whole(const Rows& rows) const {
    return rows.first + kRows <= rows.end || rows.end == rows_;
  }

  // One thread starts filling a tile that is whole.
  template <int kRows, int kDim, class Layout = Panels<kRows, kDim>>
  TS_DEVICE void fetch_whole(uint32_t tile, Barrier& barrier, const Rows& rows) const {
#pragma unroll
    for (int row = 0; row < kRows; row += kBox) {
#pragma unroll
      for (int column = 0; column < kDim; column += kBox) {
        copy_box(tile + column / kBox * Layout::kPanelBytes + row * Layout::kPitch, barrier, map_,
                 column, rows.first + row, rows.head, rows.b);
      }
    }
  }

  // A warp starts filling any tile, with zeros past the end. Returns the bytes that `barrier` must
  // be told to expect.
  template <int kRows, int kDim>
  TS_DEVICE int fetch(uint32_t tile, Barrier& barrier, const Rows& rows) const {
    using Layout = Panels<kRows, kDim>;
    int bytes = 0;
#pragma unroll 1
    for (int row = rows.first; row < rows.first + kRows; row += kBox) {
      const Rows box{rows.b, rows.head, row < rows.end ? row : rows_, rows.end};
      if (row < rows.end && !is_whole<kBox>(box)) {
        fetch_part<Layout, kDim>(tile, box, kBox);
        barrier.hold_for_copies();
      } else {
        if (is_elected()) fetch_whole<kBox, kDim, Layout>(tile, barrier, box);
        __syncwarp();
        bytes += kBox * kDim * 2;
      }
      tile += kBox * Layout::kPitch;
    }
    return bytes;
  }

  TS_DEVICE int box_rows() const { return box_rows_; }

  // The same from pages. `rows` count from the start of their sequence, and lane l gives as `b` the
  // page of the tile's box l, or -1 for zeros.
  template <int kRows, int kDim>
  TS_DEVICE int fetch_pages(uint32_t tile, Barrier& barrier, const Rows& rows) const {
    using Layout = Panels<kRows, kDim>;
    const int offset = lane_id() * box_rows_, left = rows.end - rows.first - offset;
    const int first = rows.first + offset & rows_ - 1;
    const bool is_cut = offset < kRows && left > 0 && left < box_rows_;
#pragma unroll 2
    for (int box = 0, row = rows.first; row < rows.first + kRows; ++box, row += box_rows_) {
      const int page = __shfl_sync(kFullWarp, rows.b, box);
      if ((row >= rows.end || row + box_rows_ <= rows.end) && is_elected()) {
        fetch_whole<kBox, kDim, Layout>(tile + (row - rows.first) * Layout::kPitch, barrier,
                                        {page, rows.head, row & rows_ - 1, rows_});
      }
      __syncwarp();
    }
    const int cut = __ffs(__ballot_sync(kFullWarp, is_cut)) - 1;
    if (cut < 0) return Layout::kBytes;
    const auto theirs = [&](int x) { return __shfl_sync(kFullWarp, x, cut); };
    fetch_part<Layout, kDim>(tile + cut * box_rows_ * Layout::kPitch,
                             {theirs(rows.b), rows.head, theirs(first), theirs(first + left)},
                             box_rows_);
    barrier.hold_for_copies();
    return Layout::kBytes - box_rows_ * kDim * 2;
  }

 private:
  // The lanes copy the box in which a sequence ends.
  template <class Layout, int kDim>
  TS_DEVICE void fetch_part(uint32_t tile, const Rows& box, int box_rows) const {
    // Lanes take a row's chunks in passes of a power of two.
    constexpr int kChunks = kDim / 8, kAcross = kChunks & -kChunks, kStep = 32 / kAcross;
    const int first = lane_id() / kAcross;
#pragma unroll 1
    for (int pass = 0; pass < kChunks; pass += kAcross) {
      const int chunk = pass + lane_id() % kAcross;
      const int count = chunk * 8 < size_ ? box.end - box.first : 0;
      const char* from =
          view_.at(unsigned(box.b), unsigned(box.head), unsigned(box.first + first)) + 16 * chunk;
#pragma unroll 4
      for (int row = first; row < box_rows; row += kStep, from += kStep * view_.row)
        copy_async(tile + Layout::offset(row, chunk), from, row < count);
    }
  }

  CUtensorMap map_;
  View view_;
  int rows_, size_, box_rows_;
};

}  // namespace ts::cuda::sm90
