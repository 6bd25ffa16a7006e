// A layer norm or an RMS norm of one row, which some whole warps hold in their registers.
#pragma once

#include "cuda/layers/piece.cuh"

namespace ts::cuda {

struct NormProblem {
  const float *scale, *shift;  // either may be null
  int width;
  float share;  // of one element
  float epsilon;
  bool centred;

  NormProblem(const TsNormOptions& norm, int64_t width)
      : scale(static_cast<const float*>(norm.weights.data)),
        shift(norm.weights.shape[0] == 2 ? scale + width : nullptr),
        width(int(width)),
        share(1.f / width),
        epsilon(norm.epsilon),
        centred(norm.centred) {}
};

constexpr int kNormElements = 2 * kRowPiece;  // any row fits if each thread takes so many
constexpr int kMostNormThreads = TS_MAX_NORM_WIDTH / kNormElements;

// A thread has kPieces of the row.
template <class T, int kPieces>
class RowNorm {
 public:
  struct Row {
    Piece<T> pieces[kPieces];
  };

  // The thread block is cut into groups of `threads`, one for each row. This reads the weights.
  TS_DEVICE RowNorm(const NormProblem& p, int threads, int thread)
      : p_(p), threads_(threads), thread_(thread) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      scale_[i] = Piece<float>::load(p.scale + column(i), has(i));
      shift_[i] = Piece<float>::load(p.shift + column(i), has(i) && p.shift);
    }
  }

  // Where this thread's piece i starts, and whether the row reaches that far.
  TS_DEVICE int column(int i) const { return (thread_ + i * threads_) * kRowPiece; }
  TS_DEVICE bool has(int i) const { return column(i) < p_.width; }

  // `own` is the first of this thread's elements.
  TS_DEVICE Row load(const T* own, bool exists = true) const {
    Row row;
#pragma unroll
    for (int i = 0; i < kPieces; ++i)
      row.pieces[i] = Piece<T>::load(own + i * threads_ * kRowPiece, exists && has(i));
    return row;
  }

  // For the whole thread block.
  TS_DEVICE void measure(const Row& x) {
    mean_ = p_.centred ? mean_of(x, [](float sum, float value) { return sum + value; }) : 0;
    const float variance =
        mean_of(x, [&](float sum, float value) { return fmaf(value - mean_, value - mean_, sum); });
    factor_ = rsqrtf(variance + p_.epsilon);
  }

  // Element j of piece i of the row that was measured. Past its end that is 0.
  TS_DEVICE float normed(const Row& x, int i, int j) const {
    return fmaf((x.pieces[i][j] - mean_) * factor_, scale_[i][j], shift_[i][j]);
  }

 private:
  template <class Add>
  TS_DEVICE float mean_of(const Row& x, Add add) {
    // Sums take turns at two places, so one barrier each is enough.
    __shared__ __align__(16) float of_warps[2][kMostNormThreads / 32];
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      float parts[2] = {};
#pragma unroll
      for (int j = 0; j < kRowPiece; ++j) parts[j % 2] = add(parts[j % 2], x.pieces[i][j]);
      sum += has(i) ? parts[0] + parts[1] : 0;
    }
    sum = sum_over_lanes(sum);
    if (threads_ > 32) {
      float* const sums = of_warps[turn_ ^= 1] + (threadIdx.x - thread_) / 32;
      if (lane_id() == 0) sums[thread_ / 32] = sum;
      __syncthreads();
      if (threads_ == 256) {
        const float4 a = reinterpret_cast<float4*>(sums)[0], b = reinterpret_cast<float4*>(sums)[1];
        sum = ((a.x + a.y) + (a.z + a.w)) + ((b.x + b.y) + (b.z + b.w));
      } else {
        sum = 0;
#pragma unroll 2
        for (int warp = 0; warp < threads_ / 32; ++warp) sum += sums[warp];
      }
    }
    return sum * p_.share;
  }

  const NormProblem& p_;
  const int threads_, thread_;
  int turn_ = 0;
  float mean_, factor_;
  Piece<float> scale_[kPieces], shift_[kPieces];
};

}  // namespace ts::cuda
