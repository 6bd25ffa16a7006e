// Rows in shared memory, as the tensor-core kernels keep Q, K and V.
//
// A row is made of 16-byte chunks, and chunk c of row r is stored at position c ^ (r % 8). Eight
// rows' copies of one chunk then lie in eight different banks, so neither the row-wise copies in
// nor ldmatrix's column-wise reads conflict. A tile starts on a multiple of 128 bytes.
#pragma once

#include "cuda/primitives/ptx.cuh"

namespace ts::cuda {

constexpr int kTileThreads = 128;

template <int kDim, int kElementBytes = 2>
struct Tile {
  static constexpr int kChunkElements = 16 / kElementBytes;
  static constexpr int kPitch = round_up(kDim * kElementBytes, 128), kChunks = kPitch / 16;
  static constexpr int kRowsPerPass = kTileThreads / kChunks;

  static TS_DEVICE uint32_t offset(int row, int chunk) {
    return row * kPitch + 16 * (chunk ^ row % 8);
  }

  // A block is 16 rows of 32 bytes. This is where a lane points ldmatrix for one that is a left
  // operand, or a right one transposed.
  static TS_DEVICE uint32_t operand_offset() { return offset(lane_id() % 16, lane_id() / 16); }

  // Moves an address from offset() by whole blocks. With constant arguments this folds into
  // one of four registers and an immediate.
  static TS_DEVICE uint32_t block(uint32_t address, int down, int across) {
    return (address ^ across % 4 * 32) + across / 4 * 128 + down * 16 * kPitch;
  }

  // The whole thread block starts copying `rows` rows of `size` elements; the rest becomes zeros.
  template <int kRows>
  static TS_DEVICE void load(uint32_t tile, int rows, int size, const char* first_row,
                             int64_t stride) {
    const int chunk = threadIdx.x % kChunks, first = threadIdx.x / kChunks;
    const char* row = first_row + first * stride;
    if (kChunks * kChunkElements > kDim && chunk * kChunkElements >= kDim) return;
    const int rows_left = chunk * kChunkElements < size ? rows - first : 0;
#pragma unroll
    for (int r = 0; r < kRows; r += kRowsPerPass, row += kRowsPerPass * stride) {
      const uint32_t to = tile + offset(first + r % 8, chunk) + r / 8 * 8 * kPitch;
      copy_async(to, row + 16 * chunk, r < rows_left);
    }
  }
};

template <class T, int kDim>
using TileOf = Tile<kDim, sizeof(T)>;

}  // namespace ts::cuda
