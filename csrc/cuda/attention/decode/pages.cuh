// How the decode kernel finds the pages of its tiles.
#pragma once

#include "cuda/attention/decode/plan.cuh"
#include "cuda/primitives/tile.cuh"

namespace ts::cuda {

#if __CUDA_ARCH__ >= 800
// Lane l of each warp holds the table's entry for rows 16 l to 16 l + 15 of a tile, if any of them
// is seen. The table is read a turn before its tile is fetched.
template <int kKeys, class Split>
class TilePages {
 public:
  bool lacks_one = false;

  TS_DEVICE TilePages(const AttentionProblem& p, const Split& split) : p_(p), split_(split) {
    if (split.is_paged()) next_ = read(split.first_key);
  }

  // Moves on to the tile at `key`.
  TS_DEVICE void advance(int key) {
    pages_ = p_.table.has_page(next_) ? int(next_) : -1;
    lacks_one |= pages_ < 0 && is_needed(key);
    next_ = read(key + kKeys);
  }

  // For the whole warp. -1 for none.
  TS_DEVICE int of_row(int row) const {
    return __shfl_sync(kFullWarp, pages_, row / kLeastPageSize);
  }

 private:
  TS_DEVICE bool is_needed(int key) const {
    const int first = key + lane_id() * kLeastPageSize;
    return first < min(split_.end_key, key + kKeys) &&
           first + kLeastPageSize > split_.first_seen_key();
  }

  TS_DEVICE int64_t read(int key) const {
    const unsigned first = key + lane_id() * kLeastPageSize;
    return is_needed(key) ? p_.table.row(split_.sequence)[first >> p_.table.shift] : -1;
  }

  const AttentionProblem& p_;
  const Split& split_;
  int64_t next_ = 0;
  int pages_ = 0;
};
#endif

}  // namespace ts::cuda
