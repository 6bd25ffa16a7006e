// How the decode kernel rotates its queries and its new keys, before its loop over the tiles.
#pragma once

#include "cuda/layers/rotation.cuh"
#include "cuda/primitives/tile.cuh"

namespace ts::cuda {

// With a rotation, the problem's new keys are scratch memory, which the kernel fills from `keys`.
struct DecodeRotation : Rotation {
  View keys;
};

// A thread block takes several rows at a time, and each thread one piece of a row.
template <class T, int kDim>
struct RotatedRows {
  static constexpr int kLanes = kDim / kRowPiece, kRowsPerPass = kTileThreads / kLanes;

  static TS_DEVICE int first_row() { return threadIdx.x / kLanes; }
  static TS_DEVICE int column() { return threadIdx.x % kLanes * kRowPiece; }

  static TS_DEVICE void store(char* tile, int row, const Piece<T>& piece) {
    constexpr int kChunks = sizeof piece / 16;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const uint32_t at = TileOf<T, kDim>::offset(row, threadIdx.x % kLanes * kChunks + i);
      *reinterpret_cast<uint4*>(tile + at) = reinterpret_cast<const uint4*>(piece.words)[i];
    }
  }
};

}  // namespace ts::cuda
