// Packs a padding mask into bits. One thread per key. Bound by latency.
#include "cuda/attention/common/key_mask.cuh"

namespace ts::cuda {
namespace {

constexpr int kThreads = 256, kWidestTile = 128;

__global__ void pack_keys(View mask, int64_t keys, int64_t padded_keys, int64_t count,
                          uint32_t* words) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= count) return;
  const int64_t key = index % padded_keys;
  const uint32_t bits =
      __ballot_sync(kFullWarp, key < keys && mask.at(index / padded_keys, 0, 0)[key * mask.column]);
  if (lane_id() == 0) words[index / 32] = bits;
}

}  // namespace

KeyMask pack_key_mask(const AttentionProblem& p, const Launcher& launch) {
  if (!p.mask_is_per_key() || p.capacity == 0) return {};
  const int64_t padded_keys = round_up(p.capacity, kWidestTile),
                count = (p.mask.batch ? p.batch : 1) * padded_keys;
  void* const words = launch.allocate(count / 8);
  launch(pack_keys, ceil_div(count, kThreads), kThreads, 0, p.mask, p.capacity, padded_keys, count,
         static_cast<uint32_t*>(words));
  return {static_cast<const uint64_t*>(words), p.mask.batch ? padded_keys / 64 : 0};
}

}  // namespace ts::cuda
