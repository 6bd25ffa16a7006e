// A packed batch's key bias, copied once for each way in which it can lie against a row's chunks.
// Whatever a row's start, a thread then reads its bias with aligned loads, as it does its scores.
#pragma once

#include "cuda/runtime/launch.h"
#include "cuda/softmax/row.cuh"

namespace ts::cuda {

// Copy s starts s keys later than copy 0. Each has zeros around it, as far as chunks may reach.
template <class T>
struct ShiftedBias {
  static constexpr int kCopies = 16 / sizeof(T), kMargin = 2 * kSector<T>;

  static TS_INLINE int pitch(int keys) { return round_up(keys, kCopies) + 2 * kMargin; }

  // The problem with copy 0 as its bias.
  static SoftmaxProblem replace_in(SoftmaxProblem p, const Launcher& launch);

  // Where the bias from `column` on is aligned.
  static TS_DEVICE const char* find(const SoftmaxProblem& p, const Row& row, int column) {
    const char* const start = row.addend + column * int{sizeof(T)};
    return start + Chunk<T>::misalignment(start) * (pitch(p.key_count) - 1);
  }
};

template <class T>
__global__ void shift_bias(T* copies, const char* bias, int64_t step, int keys) {
  using Shifted = ShiftedBias<T>;
  const int pitch = Shifted::pitch(keys), i = blockIdx.x * blockDim.x + threadIdx.x;
  const int key = i % pitch - Shifted::kMargin + i / pitch;
  if (i < Shifted::kCopies * pitch)
    copies[i] = key >= 0 && key < keys ? *reinterpret_cast<const T*>(bias + key * step) : T(0.f);
}

template <class T>
SoftmaxProblem ShiftedBias<T>::replace_in(SoftmaxProblem p, const Launcher& launch) {
  const int count = kCopies * pitch(p.key_count);
  T* const copies = launch.allocate_array<T>(count);
  launch(shift_bias<T>, ceil_div(count, 256), 256, 0, copies, p.addend.data, p.addend.column,
         p.key_count);
  p.addend = Rows{};
  p.addend.data = reinterpret_cast<const char*>(copies + kMargin);
  p.addend.dtype = p.input.dtype;
  p.addend.column = sizeof(T);
  return p;
}

}  // namespace ts::cuda
