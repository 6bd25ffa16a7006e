// The fast kernels read a few layouts and types only. An operand in any other is first copied, at
// its own size, into one of those, so that the same kernel runs and gives the same bits.
#pragma once

#include <utility>
#include <vector>

#include "core/tensor.h"
#include "cuda/runtime/launch.h"

namespace ts::cuda {

class Staging {
 public:
  explicit Staging(const Launcher& launch) : launch_(launch) {}

  // The last axis is contiguous or repeats one element.
  void dense_rows(TsTensor& t, int dtype) {
    const bool dense = t.rank == 0 || t.shape[t.rank - 1] == 1 || t.strides[t.rank - 1] == 0 ||
                       t.strides[t.rank - 1] == 1;
    if (!dense || t.dtype != dtype) replace(t, dtype, /*full_rows=*/false, /*written=*/false);
  }

  // One byte per mask element; a bias in the scores' type or in float32.
  void mask_and_bias(TsTensor& mask, TsTensor& bias, int dtype) {
    if (present(mask)) dense_rows(mask, size_of(mask.dtype) == 1 ? mask.dtype : TS_BOOL);
    if (present(bias)) dense_rows(bias, bias.dtype == dtype ? dtype : TS_FLOAT32);
  }

  // A vector of float32 with no gaps.
  void floats(TsTensor& t) {
    if (!present(t) || numel(t) == 0 || (t.dtype == TS_FLOAT32 && is_contiguous(t))) return;
    replace(t, TS_FLOAT32, /*full_rows=*/true, /*written=*/false);
  }

  // Every row is contiguous and starts on a multiple of 16 bytes.
  void aligned_rows(TsTensor& t, bool written) {
    if (!present(t)) return;
    bool aligned = is_aligned(t.data) && t.strides[t.rank - 1] == 1;
    for (int axis = 0; axis < t.rank - 1; ++axis) {
      const int64_t bytes = t.strides[axis] * size_of(t.dtype);
      aligned &= t.shape[axis] == 1 || (bytes >= 0 && bytes % 16 == 0);
    }
    if (!aligned) replace(t, t.dtype, /*full_rows=*/true, written);
  }

  void aligned_output(TsTensor& t) {
    if (!is_aligned(t.data)) replace(t, t.dtype, /*full_rows=*/true, /*written=*/true);
  }

  bool has_copied() const { return has_copied_; }

  void write_back() {
    for (const auto& [original, copy] : written_) copy_tensor(original, copy, launch_);
  }

 private:
  // Axes along which `t` repeats stay repeats, the last one too unless `full_rows`.
  void replace(TsTensor& t, int dtype, bool full_rows, bool written) {
    if (numel(t) == 0) return;
    TsTensor from = t;
    for (int axis = 0; axis < t.rank - full_rows; ++axis) {
      if (t.strides[axis] == 0) from.shape[axis] = 1;
    }
    TsTensor to = contiguous(from);
    to.dtype = dtype;
    to.data = launch_.allocate(numel(to) * size_of(dtype));
    copy_tensor(to, from, launch_);
    has_copied_ = true;
    if (written) written_.emplace_back(from, to);
    t = broadcast(to, t);
  }

  const Launcher& launch_;
  bool has_copied_ = false;
  std::vector<std::pair<TsTensor, TsTensor>> written_;
};

}  // namespace ts::cuda
