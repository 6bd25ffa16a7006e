// Rotary positions, after any RMS norm of each head of the queries and keys. A head takes up to 32
// neighbouring lanes, each with eight elements, and its halves meet through shuffles.
#pragma once

#include "cuda/layers/piece.cuh"

namespace ts::cuda {

struct Rotation {
  const float *angles = nullptr, *norms = nullptr;  // the second may be null
  const int64_t* positions = nullptr;               // null if nothing is to be rotated
  int64_t position_count = 0;
  int size = 0, turned = 0;
  int lane_shift = 0;  // a head has 2^lane_shift lanes
  float epsilon = 0;
  bool interleaved = false;

  Rotation(const TsRotation& r, int64_t size)
      : angles(static_cast<const float*>(r.angles.data)),
        norms(static_cast<const float*>(r.norms.data)),
        positions(static_cast<const int64_t*>(r.positions.data)),
        position_count(r.angles.shape[0]),
        size(int(size)),
        turned(int(r.angles.shape[1])),
        epsilon(r.epsilon),
        interleaved(r.interleaved) {
    while (kRowPiece << lane_shift < size) ++lane_shift;
  }
};

enum class Head { kQuery, kKey, kOther };

// What one lane does to its piece of a head. It can be prepared before that piece is written.
class Turn {
 public:
  TS_DEVICE Turn(const Rotation& r, int64_t position, Head head, int column)
      : r_(r),
        column_(column),
        is_normed_(r.norms && head != Head::kOther && column < r.size),
        turns_(head != Head::kOther && column < r.turned),
        has_angles_(uint64_t(position) < uint64_t(r.position_count)) {
    const float* const row = r.angles + (has_angles_ ? position : 0) * r.turned;
    cos_ = angles_from(row), sin_ = angles_from(row + r.turned / 2);
    scale_ = Piece<float>::load(r.norms + (head == Head::kKey) * r.size + column, is_normed_);
  }

  // For the whole warp. A head has so many `lanes`, and those past its end give zeros.
  template <class T>
  TS_DEVICE Piece<T> apply(const Piece<T>& given, int lanes) const {
    float mine[kRowPiece], squares = 0;
#pragma unroll
    for (int i = 0; i < kRowPiece; ++i)
      mine[i] = given[i], squares = fmaf(mine[i], mine[i], squares);
    if (r_.norms) {
      const float factor = rsqrtf(sum_over_lanes(squares, lanes) / r_.size + r_.epsilon);
#pragma unroll
      for (int i = 0; i < kRowPiece; ++i) mine[i] *= is_normed_ ? factor * scale_[i] : 1.f;
    }
    const int half = r_.turned / 2;
    const int partner = lane_id() + (column_ < half ? half : -half) / kRowPiece;
    return Piece<T>::of([&](int i) {
      const float across = __shfl_sync(kFullWarp, mine[i], partner);
      const bool is_first = r_.interleaved ? i % 2 == 0 : column_ < half;
      const float other = r_.interleaved ? mine[i ^ 1] : across;
      const float turned = fmaf(mine[i], cos_[i], (is_first ? -other : other) * sin_[i]);
      return !turns_ ? mine[i] : has_angles_ ? turned : kNaN;
    });
  }

 private:
  // From a row of cosines or sines.
  TS_DEVICE Piece<float> angles_from(const float* row) const {
    const bool exist = turns_ && has_angles_;
    const int half = r_.turned / 2;
    if (!r_.interleaved)
      return Piece<float>::load(row + (column_ < half ? column_ : column_ - half), exist);
    const float4 four = exist ? *reinterpret_cast<const float4*>(row + column_ / 2) : float4{};
    const float each[] = {four.x, four.y, four.z, four.w};
    return Piece<float>::of([&](int i) { return each[i / 2]; });
  }

  const Rotation& r_;
  const int column_;
  const bool is_normed_, turns_, has_angles_;
  Piece<float> cos_, sin_, scale_;
};

// A thread's place in a launch that gives each of a token's heads its lanes.
struct HeadLane {
  static constexpr int kThreads = 128;
  unsigned token;
  int head, column;  // either may be past the last

  static TS_INLINE int blocks_per_token(const Rotation& r, int heads) {
    return ceil_div(heads << r.lane_shift, kThreads);
  }

  TS_DEVICE HeadLane(const Rotation& r, int heads, unsigned block) {
    const unsigned blocks = blocks_per_token(r, heads),
                   thread = block % blocks * kThreads + threadIdx.x;
    token = block / blocks, head = thread >> r.lane_shift;
    column = (thread & (1 << r.lane_shift) - 1) * kRowPiece;
  }

  TS_DEVICE Turn turn(const Rotation& r, int q_heads, int k_heads) const {
    const Head kind = head < q_heads             ? Head::kQuery
                      : head < q_heads + k_heads ? Head::kKey
                                                 : Head::kOther;
    return {r, r.positions[token], kind, column};
  }
};

}  // namespace ts::cuda
