// Rotary positions, after any RMS norm of each head of the queries and keys. A head takes up to 32
// neighbouring lanes, each with eight elements, and its halves meet through shuffles. Bound by
// memory, or by latency for a few tokens.
#include "cuda/kernels.h"
#include "cuda/layers/piece.cuh"

namespace ts::cuda {
namespace {

constexpr int kThreads = 128;

struct Rotation {
  const float *angles, *norms;  // the second may be null
  const int64_t* positions;
  const int* sources;
  int64_t position_count;
  int heads, q_heads, turned_heads, size, turned;
  int lane_shift = 0, blocks_per_row;  // a head has 2^lane_shift lanes
  float epsilon;
  bool interleaved;

  explicit Rotation(const TsRotate& c)
      : angles(static_cast<const float*>(c.angles.data)),
        norms(static_cast<const float*>(c.norms.data)),
        positions(static_cast<const int64_t*>(c.positions.data)),
        sources(static_cast<const int*>(c.sources.data)),
        position_count(c.angles.shape[0]),
        heads(int(c.sources.shape[0])),
        q_heads(int(c.q_heads)),
        turned_heads(int(c.q_heads + c.k_heads)),
        size(int(width_of(c.x) / heads)),
        turned(int(c.angles.shape[1])),
        epsilon(c.epsilon),
        interleaved(c.interleaved) {
    while (kRowPiece << lane_shift < size) ++lane_shift;
    blocks_per_row = ceil_div(heads << lane_shift, kThreads);
  }

  // For the piece at `column`, from a row of cosines or sines.
  TS_DEVICE Piece<float> angles_of(const float* row, int column, bool exist) const {
    if (!interleaved) return Piece<float>::load(row + column % greater(turned / 2, 1), exist);
    const float4 four = exist ? *reinterpret_cast<const float4*>(row + column / 2) : float4{};
    const float each[] = {four.x, four.y, four.z, four.w};
    return Piece<float>::of([&](int i) { return each[i / 2]; });
  }
};

template <class T>
__global__ __launch_bounds__(kThreads) void turn(const __grid_constant__ Rotation p, const T* x,
                                                 T* out) {
  allow_next_launch();
  const int64_t row = blockIdx.x / p.blocks_per_row;
  const int thread = blockIdx.x % p.blocks_per_row * kThreads + threadIdx.x;
  const int lanes = 1 << p.lane_shift, head = thread >> p.lane_shift, half = p.turned / 2;
  const int column = (thread & lanes - 1) * kRowPiece;
  const bool exists = head < p.heads && column < p.size;
  const bool is_query_or_key = exists && head < p.turned_heads;
  const bool turns = is_query_or_key && column < p.turned;

  const int source = exists ? p.sources[head] : -1;
  const int64_t position = p.positions[row];
  const bool has_source = unsigned(source) < unsigned(p.heads),
             has_angles = uint64_t(position) < uint64_t(p.position_count);
  const float* const angles = p.angles + (has_angles ? position : 0) * p.turned;
  const auto cos = p.angles_of(angles, column, turns && has_angles),
             sin = p.angles_of(angles + half, column, turns && has_angles);
  const auto scale = Piece<float>::load(p.norms + (head >= p.q_heads) * p.size + column,
                                        is_query_or_key && p.norms);

  await_last_launch();
  const auto given = Piece<T>::load(x + (row * p.heads + source) * p.size + column, has_source);
  float mine[kRowPiece], squares = 0;
#pragma unroll
  for (int i = 0; i < kRowPiece; ++i) mine[i] = given[i], squares += given[i] * given[i];
  if (p.norms) {
    const float factor = rsqrtf(sum_over_lanes(squares, lanes) / p.size + p.epsilon);
#pragma unroll
    for (int i = 0; i < kRowPiece; ++i) mine[i] *= is_query_or_key ? factor * scale[i] : 1.f;
  }
  const int partner = lane_id() + (column < half ? half : -half) / kRowPiece;
  const auto result = Piece<T>::of([&](int i) {
    const float across = __shfl_sync(kFullWarp, mine[i], partner);
    const bool is_first = p.interleaved ? i % 2 == 0 : column < half;
    const float other = p.interleaved ? mine[i ^ 1] : across;
    if (!has_source || (turns && !has_angles)) return kNaN;
    return turns ? mine[i] * cos[i] + (is_first ? -other : other) * sin[i] : mine[i];
  });
  if (exists) result.store(out + (row * p.heads + head) * p.size + column);
}

}  // namespace

void rotate(const TsRotate& c, const Launcher& launch) {
  const Rotation p(c);
  const Grid grid(rows_of(c.x) * p.blocks_per_row, 1, launch.may_overlap(c.overlaps));
  with_element_type(c.x.dtype, [&](auto element) {
    using T = decltype(element);
    launch(turn<T>, grid, kThreads, 0, p, static_cast<const T*>(c.x.data),
           static_cast<T*>(c.out.data));
  });
}

}  // namespace ts::cuda
