// How the decode kernel divides a batch among its clusters (plan.cuh), by the real lengths.
//
// If the lengths are about even and there are clusters enough, each takes one item. Otherwise all
// items are laid end to end and cut into equal splits:
//
//   items    |----------------------|--|--|--------|-|
//   splits   |-------|-------|-------|-------|-------|
//
// Every warp works this out for itself, so it needs no barrier.
#pragma once

#include "cuda/attention/decode/plan.cuh"

namespace ts::cuda {

// The clusters first, first + 1, ... that have a piece of one item.
struct Owners {
  int first, count;
};

#if __CUDA_ARCH__ >= 800
// A thread block's part of its cluster's split, one piece of an item at a time. No item is cut into
// more than kMostOwners.
template <int kKeys, int kMostOwners>
class DecodeSplit {
 public:
  unsigned b, kv_head;
  int first_row, rows;
  int keys;                // of the sequence; < 0 if its length is out of range
  int first_key, end_key;  // of this thread block

  TS_DEVICE DecodeSplit(const AttentionProblem& p, const DecodePlan& plan) : p_(p), plan_(plan) {
    const int batch = p.batch, items = plan.items.value;
    b = plan.items.quotient(plan.cluster());
    Sequence mine;
    int total = 0, longest = 0, first = (plan.may_cut ? batch - 1 : b) / 32 * 32;
#pragma unroll 1
    do {
      mine = read_from(first);
      if (first == b / 32 * 32) sequence_ = mine;
      total += mine.tiles, longest = max(longest, mine.tiles);
    } while (plan.may_cut && (first -= 32) >= 0);
    total = __reduce_add_sync(kFullWarp, total) * items;
    longest = __reduce_max_sync(kFullWarp, longest);

    const bool is_even = longest <= plan.least_split || 2u * longest * plan.clusters <= 3u * total;
    if (plan.may_cut && !(is_even && plan.clusters >= batch * items)) {
      find_start(mine, total, longest);
    } else if (b < batch) {
      item_ = plan.cluster() - b * items;
      sequence_ = of_lane(sequence_, b % 32);
      end_ = sequence_.tiles;
    }
  }

  // Moves to the first piece, or the next. False when there is none.
  TS_DEVICE bool advance() {
    if (at_ >= end_) return false;
    if (started_) {
      start_ = at_;
      if (++item_ == int(plan_.items.value)) item_ = 0, sequence_ = read(++b);
    }
    started_ = true;
    const int stop = min(end_, start_ + sequence_.tiles);
    const auto key_of = [&](int rank) {
      const int tile = at_ - start_ + ((stop - at_) * rank >> plan_.cluster_shift);
      return sequence_.first_key + tile * kKeys;
    };
    keys = sequence_.keys;
    first_key = key_of(plan_.rank());
    end_key = min(key_of(plan_.rank() + 1), sequence_.end_key);
    at_ = stop;
    kv_head = plan_.row_blocks.quotient(item_);
    first_row = (item_ - kv_head * int(plan_.row_blocks.value)) * kItemRows;
    rows = min(int(p_.queries) * int(p_.group) - first_row, kItemRows);
    return true;
  }

  TS_DEVICE Owners owners() const {
    if (size_ == 0) return {0, 1};
    const auto owner_before = [&](unsigned tile) {
      return int(((tile << DecodePlan::kFractionBits) - 1) / size_);
    };
    const int first = owner_before(start_ + 1);
    return {first, owner_before(start_ + sequence_.tiles) - first + 1};
  }

  struct Row {
    unsigned head, query;
  };

  // Rows past the last repeat it, so that they can be computed and ignored.
  TS_DEVICE Row row(int r) const {
    const int shared = first_row + min(r, rows - 1);
    const unsigned query = plan_.group.quotient(shared);
    return {(kv_head - query) * unsigned(p_.group) + shared, query};
  }

 private:
  struct Sequence {
    int keys, first_key, end_key, tiles;
  };

  // One that sees nothing has a tile all the same, since its result must be written.
  TS_DEVICE Sequence read(unsigned index) const {
    const int count = p_.keys(index, p_.queries), queries = p_.queries;
    const auto seen = p_.band.keys_of<int>(0, queries - 1, queries, max(count, 0));
    const int first = unsigned(seen.begin) / kKeys * kKeys;
    return {count, first, seen.end, max(int(ceil_div(unsigned(seen.end - first), kKeys)), 1)};
  }

  // Each lane reads one.
  TS_DEVICE Sequence read_from(int first) const {
    Sequence mine = read(min(first + lane_id(), int(p_.batch) - 1));
    if (first + lane_id() >= int(p_.batch)) mine.tiles = 0;
    return mine;
  }

  static TS_DEVICE Sequence of_lane(const Sequence& mine, int lane) {
    const auto theirs = [&](int x) { return __shfl_sync(kFullWarp, x, lane); };
    return {theirs(mine.keys), theirs(mine.first_key), theirs(mine.end_key), theirs(mine.tiles)};
  }

  // In fractions of a tile. The time to join an item's parts bounds how fine a cut pays. A split
  // grows by up to half if sequences of one length are then all cut alike, or not at all.
  TS_DEVICE unsigned split_size(unsigned total, unsigned longest) const {
    constexpr float kOne = 1 << DecodePlan::kFractionBits, kMargin = 1 + 0x1p-18f;
    const float even = __fdividef(total, plan_.clusters) * kMargin,
                finest = fmaxf(fast_sqrt(longest * plan_.part_cost),
                               longest * (1.f / (kMostOwners - 2)));
    const float fair = fmaxf(fmaxf(even, finest), plan_.least_split),
                parts = __fdividef(longest, fair);
    const unsigned least = __float2uint_ru(fair * kOne),
                   whole = longest << DecodePlan::kFractionBits;
    const unsigned aligned = parts >= 1 ? ceil_div(whole, unsigned(parts))
                                        : whole * __float2uint_ru(__fdividef(1, parts));
    return aligned - least <= least / 2 ? aligned : least;
  }

  // `mine` is from the first 32 sequences.
  TS_DEVICE void find_start(Sequence mine, int total, int longest) {
    size_ = split_size(total, longest);
    const auto start_of = [&](unsigned cluster) {
      return int(lesser<uint64_t>(uint64_t{cluster} * size_ >> DecodePlan::kFractionBits, total));
    };
    at_ = start_of(plan_.cluster()), end_ = start_of(plan_.cluster() + 1);
    if (at_ >= end_) return;

    int passed;
#pragma unroll 1
    for (b = 0;; mine = read_from(b)) {
      const int tiles = mine.tiles * int(plan_.items.value);
      const bool is_before = start_ + sum_before_lane(tiles) + tiles <= at_;
      start_ += __reduce_add_sync(kFullWarp, is_before ? tiles : 0);
      b += passed = __popc(__ballot_sync(kFullWarp, is_before));
      if (passed < 32) break;
    }
    sequence_ = of_lane(mine, passed);
    item_ = unsigned(at_ - start_) / unsigned(sequence_.tiles);
    start_ += item_ * sequence_.tiles;
  }

  const AttentionProblem& p_;
  const DecodePlan& plan_;
  unsigned size_ = 0;         // of a split; 0 if nothing is cut
  int at_ = 0, end_ = 0;      // what is left of the split, in tiles
  int item_ = 0, start_ = 0;  // the item's number in its sequence, and its first tile
  Sequence sequence_{};
  bool started_ = false;
};
#endif

}  // namespace ts::cuda
