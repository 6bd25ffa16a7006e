// A layer norm or an RMS norm of one row, which some whole warps hold in their registers.
#pragma once

#include "cuda/layers/piece.cuh"

namespace ts::cuda {

struct NormProblem {
  const float *scale, *shift;  // either may be null
  int width;
  float epsilon;
  bool centred;

  NormProblem(const TsNormOptions& norm, int64_t width)
      : scale(static_cast<const float*>(norm.weights.data)),
        shift(norm.weights.shape[0] == 2 ? scale + width : nullptr),
        width(int(width)),
        epsilon(norm.epsilon),
        centred(norm.centred) {}
};

constexpr int kNormPieces = 2, kNormElements = kNormPieces * kRowPiece;  // of each thread
constexpr int kMostNormThreads = TS_MAX_NORM_WIDTH / kNormElements;

template <class T>
class RowNorm {
 public:
  struct Row {
    Piece<T> pieces[kNormPieces];
  };

  // The thread block is cut into groups of `threads`, one for each row. This reads the weights.
  TS_DEVICE RowNorm(const NormProblem& p, int threads)
      : p_(p), threads_(threads), thread_(threadIdx.x % threads) {
#pragma unroll
    for (int i = 0; i < kNormPieces; ++i) {
      scale_[i] = Piece<float>::load(p.scale + column(i), has(i));
      shift_[i] = Piece<float>::load(p.shift + column(i), has(i) && p.shift);
    }
  }

  // Where this thread's piece i starts, and whether the row reaches that far.
  TS_DEVICE int column(int i) const { return (thread_ + i * threads_) * kRowPiece; }
  TS_DEVICE bool has(int i) const { return column(i) < p_.width; }

  TS_DEVICE Row load(const T* first, bool exists = true) const {
    Row row;
#pragma unroll
    for (int i = 0; i < kNormPieces; ++i)
      row.pieces[i] = Piece<T>::load(first + column(i), exists && has(i));
    return row;
  }

  // norm(x) + added, with zeros past the row's end. For the whole thread block.
  TS_DEVICE Row apply(const Row& x, const Row& added = {}) {
    const float mean = p_.centred ? mean_of(x, [](float value) { return value; }) : 0;
    const float variance = mean_of(x, [&](float value) { return (value - mean) * (value - mean); });
    const float factor = rsqrtf(variance + p_.epsilon);
    Row result;
#pragma unroll
    for (int i = 0; i < kNormPieces; ++i) {
      result.pieces[i] = Piece<T>::of([&](int j) {
        return (x.pieces[i][j] - mean) * factor * scale_[i][j] + shift_[i][j] + added.pieces[i][j];
      });
    }
    return result;
  }

 private:
  template <class Term>
  TS_DEVICE float mean_of(const Row& x, Term term) {
    // Sums take turns at two places, so one barrier each is enough.
    __shared__ float of_warps[2][kMostNormThreads / 32];
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kNormPieces; ++i) {
      float part = 0;
#pragma unroll
      for (int j = 0; j < kRowPiece; ++j) part += term(x.pieces[i][j]);
      sum += has(i) ? part : 0;
    }
    sum = sum_over_lanes(sum);
    if (threads_ > 32) {
      float* const sums = of_warps[turn_ ^= 1] + (threadIdx.x - thread_) / 32;
      if (lane_id() == 0) sums[thread_ / 32] = sum;
      __syncthreads();
      sum = 0;
#pragma unroll 4
      for (int warp = 0; warp < threads_ / 32; ++warp) sum += sums[warp];
    }
    return __fdividef(sum, p_.width);
  }

  const NormProblem& p_;
  const int threads_, thread_;
  int turn_ = 0;
  Piece<float> scale_[kNormPieces], shift_[kNormPieces];
};

}  // namespace ts::cuda
