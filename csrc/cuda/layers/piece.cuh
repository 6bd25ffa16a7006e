// Eight neighbouring elements of a row, as they lie in memory.
#pragma once

#include "core/ops/norm.h"
#include "cuda/primitives/ptx.cuh"

namespace ts::cuda {

template <class T>
struct alignas(16) Piece {
  uint32_t words[kRowPiece * sizeof(T) / 4];

  // Zeros unless it `exists`.
  static TS_DEVICE Piece load(const T* first, bool exists = true) {
    Piece piece{};
    if (exists) piece = *reinterpret_cast<const Piece*>(first);
    return piece;
  }

  // Element i is value(i), rounded.
  template <class Value>
  static TS_DEVICE Piece of(Value value) {
    Piece piece;
#pragma unroll
    for (int i = 0; i < sizeof words / 4; ++i) {
      if constexpr (kIsFloat32<T>) {
        piece.words[i] = __float_as_uint(value(i));
      } else {
        piece.words[i] = pack<T>(value(2 * i), value(2 * i + 1));
      }
    }
    return piece;
  }

  TS_DEVICE float operator[](int i) const {
    if constexpr (kIsFloat32<T>) {
      return __uint_as_float(words[i]);
    } else {
      return unpack<T>(words[i / 2], i % 2);
    }
  }

  TS_DEVICE void store(T* first) const { *reinterpret_cast<Piece*>(first) = *this; }
};

}  // namespace ts::cuda
