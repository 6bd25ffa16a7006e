// Orders and rotates heads that no cache takes as they come (rotation.cuh). Bound by memory, or by
// latency for a few tokens.
#include "cuda/kernels.h"
#include "cuda/layers/rotation.cuh"

namespace ts::cuda {
namespace {

struct Order {
  const int* sources;
  int heads, q_heads, k_heads;
};

template <class T>
__global__ __launch_bounds__(HeadLane::kThreads) void turn_heads(const __grid_constant__ Rotation r,
                                                                 Order order, const T* x, T* out) {
  allow_next_launch();
  const HeadLane own(r, order.heads, blockIdx.x);
  const bool exists = own.head < order.heads && own.column < r.size;
  const int source = exists ? order.sources[own.head] : -1;
  const bool has_source = unsigned(source) < unsigned(order.heads);
  const Turn turn = own.turn(r, order.q_heads, order.k_heads);
  const auto place_of = [&](int head) {
    return (int64_t{own.token} * order.heads + head) * r.size + own.column;
  };

  await_last_launch();
  const auto result =
      turn.apply(Piece<T>::load(x + place_of(source), has_source), 1 << r.lane_shift);
  if (exists)
    (has_source ? result : Piece<T>::of([](int) { return kNaN; })).store(out + place_of(own.head));
}

}  // namespace

void rotate(const TsRotate& c, const Launcher& launch) {
  const Order order{static_cast<const int*>(c.sources.data), int(c.sources.shape[0]),
                    int(c.q_heads), int(c.k_heads)};
  const Rotation r(c.rotation, width_of(c.x) / order.heads);
  const Grid grid(rows_of(c.x) * HeadLane::blocks_per_token(r, order.heads), 1,
                  launch.may_overlap(c.overlaps));
  with_element_type(c.x.dtype, [&](auto element) {
    using T = decltype(element);
    launch(turn_heads<T>, grid, HeadLane::kThreads, 0, r, order, static_cast<const T*>(c.x.data),
           static_cast<T*>(c.out.data));
  });
}

}  // namespace ts::cuda
