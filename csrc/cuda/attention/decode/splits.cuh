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

#include "cuda/attention/common/variants.cuh"
#include "cuda/attention/decode/plan.cuh"

namespace ts::cuda {

// The clusters first, first + 1, ... that have a piece of one item.
struct Owners {
  int first, count;
};

#if __CUDA_ARCH__ >= 800
// A thread block's part of its cluster's split, one piece of an item at a time. No item is cut into
// more than kMostOwners.
template <int kKeys, int kMostOwners, Pages kPages>
class DecodeSplit {
 public:
  unsigned sequence, kv_head;
  int first_row, rows;
  int first_key, end_key;  // of this thread block

  TS_DEVICE DecodeSplit(const AttentionProblem& p, const DecodePlan& plan) : p_(p), plan_(plan) {
    const int count = sequences(), batch = count - is_paged(), items = plan.items.value;
    sequence = plan.items.quotient(plan.cluster());
    Sequence mine;
    int total = 0, longest = 0, first = (plan.may_cut ? count - 1 : sequence) / 32 * 32;
    bool is_usual = true;
#pragma unroll 1
    do {
      mine = read_from(first);
      if (first == sequence / 32 * 32) current_ = mine;
      const int64_t tiles = int64_t{mine.tiles} * items_of(mine);
      total = is_paged() ? int(lesser<int64_t>(total + tiles, DecodePlan::kMostTiles))
                         : total + int(tiles);
      longest = max(longest, mine.tiles);
      is_usual &= items_of(mine) <= (first + lane_id() < batch ? items : 0);
    } while (plan.may_cut && (first -= 32) >= 0);
    total = __reduce_add_sync(kFullWarp, total);
    longest = __reduce_max_sync(kFullWarp, longest);
    is_usual = !is_paged() || __all_sync(kFullWarp, is_usual);

    const bool is_even = longest <= plan.least_split || 2u * longest * plan.clusters <= 3u * total;
    if (plan.may_cut && (!is_paged() || total < DecodePlan::kMostTiles) &&
        !(is_even && is_usual && plan.clusters >= batch * items)) {
      find_start(mine, total, longest);
    } else {
      at_ = plan.cluster();
      end_ = (plan.may_cut && is_usual ? batch : count) * items;
      item_ = at_ - sequence * items;
      current_ = of_lane(current_, sequence % 32);
    }
  }

  // Moves to the first piece, or the next. False when there is none.
  TS_DEVICE bool advance() {
    if (at_ >= end_ || !(size_ ? next_piece() : next_item())) return false;
    started_ = true;
    const int from = size_ ? at_ - start_ : 0,
              tiles = (size_ ? min(end_ - start_, current_.tiles) : current_.tiles) - from;
    const auto key_of = [&](int rank) {
      const int tile = from + (tiles * rank >> plan_.cluster_shift);
      return int(unsigned(current_.seen.begin) / kKeys + tile) * kKeys;
    };
    first_key = key_of(plan_.rank());
    end_key = min(key_of(plan_.rank() + 1), current_.seen.end);
    if (size_) at_ += tiles;
    const unsigned row_blocks = row_blocks_of(current_);
    kv_head = !is_paged()       ? plan_.row_blocks.quotient(item_)
              : row_blocks == 1 ? item_
                                : item_ / row_blocks;
    first_row = (item_ - kv_head * row_blocks) * kItemRows;
    rows = min(queries() * int(p_.group) - first_row, kItemRows);
    return true;
  }

  TS_DEVICE bool is_paged() const { return cuda::is_paged<kPages>(p_); }
  TS_DEVICE unsigned b() const { return is_paged() ? 0 : sequence; }
  TS_DEVICE int keys() const { return current_.keys; }  // < 0 if its length is out of range
  TS_DEVICE int queries() const { return is_paged() ? current_.queries : int(p_.queries); }
  TS_DEVICE int first_query() const { return is_paged() ? current_.first_query : 0; }
  TS_DEVICE int first_seen_key() const { return current_.seen.begin; }
  TS_DEVICE Extent extent() const { return {sequence, b(), first_query(), queries(), 0, keys()}; }

  TS_DEVICE Owners owners() const {
    if (size_ == 0) return {0, 1};
    const auto owner_before = [&](unsigned tile) {
      return int(((tile << DecodePlan::kFractionBits) - 1) / size_);
    };
    const int first = owner_before(start_ + 1);
    return {first, owner_before(start_ + current_.tiles) - first + 1};
  }

  // Rows past the last repeat it, so that they can be computed and ignored.
  TS_DEVICE SharedRow row(int r) const {
    const int shared = first_row + min(r, rows - 1);
    const unsigned query = plan_.group.quotient(shared);
    return {(kv_head - query) * unsigned(p_.group) + shared, query};
  }

 private:
  struct Sequence {
    int first_query, queries, keys;
    SpanOf<int> seen;
    int tiles;  // of each item
  };

  // A paged batch's tail counts as one.
  TS_DEVICE int sequences() const { return is_paged() ? p_.query_offsets.count : p_.batch; }
  TS_DEVICE int row_blocks_of(const Sequence& s) const {
    if (!is_paged()) return plan_.row_blocks.value;
    return ceil_div(unsigned(s.queries) * unsigned(p_.group), kItemRows);
  }
  TS_DEVICE int items_of(const Sequence& s) const {
    return is_paged() ? row_blocks_of(s) * int(p_.kv_heads) : int(plan_.items.value);
  }

  // One that sees nothing has a tile all the same, since its result must be written.
  TS_DEVICE Sequence read(unsigned index) const {
    Sequence s{0, int(p_.queries)};
    if (is_paged()) {
      __builtin_assume(p_.packed && p_.cached);
      const Extent e = p_.extent(index);
      s = {int(e.first_query), p_.serves(e) ? int(e.queries) : 0, int(e.keys)};
    } else {
      s.keys = p_.keys(index, p_.queries);
    }
    s.seen = p_.band.keys_of<int>(0, s.queries - 1, s.queries, max(s.keys, 0));
    const int tiles = ceil_div(unsigned(s.seen.end), kKeys) - unsigned(s.seen.begin) / kKeys;
    s.tiles = !is_paged() || s.queries ? max(tiles, 1) : 0;
    return s;
  }

  // Each lane reads one.
  TS_DEVICE Sequence read_from(int first) const {
    const int count = sequences();
    Sequence mine = read(min(first + lane_id(), count - 1));
    if (first + lane_id() >= count) mine.queries = mine.tiles = 0;
    return mine;
  }

  static TS_DEVICE Sequence of_lane(const Sequence& mine, int lane) {
    const auto theirs = [&](int x) { return __shfl_sync(kFullWarp, x, lane); };
    return {theirs(mine.first_query),
            theirs(mine.queries),
            theirs(mine.keys),
            {theirs(mine.seen.begin), theirs(mine.seen.end)},
            theirs(mine.tiles)};
  }

  // Of a split.
  TS_DEVICE bool next_piece() {
    if (!started_) return true;
    start_ = at_;
    if (++item_ < items_of(current_)) return true;
    item_ = 0;
    if (!is_paged()) return current_ = read(++sequence), true;
#pragma unroll 1
    for (++sequence; sequence < sequences(); sequence += 32) {
      const Sequence mine = read_from(sequence);
      const int lane = __ffs(__ballot_sync(kFullWarp, mine.tiles > 0)) - 1;
      if (lane < 0) continue;
      sequence += lane;
      current_ = of_lane(mine, lane);
      return true;
    }
    return false;
  }

  // Uncut, each sequence has the planned number of places, which the clusters take in turn. The
  // owner of a place takes its item, and those a multiple of that number after it.
  TS_DEVICE bool next_item() {
    if (!is_paged()) return !started_;
    const int items = plan_.items.value;
    if (started_) item_ += items;
#pragma unroll 1
    while (item_ >= items_of(current_)) {
      at_ += gridDim.x >> plan_.cluster_shift;
      if (at_ >= end_) return false;
      sequence = plan_.items.quotient(at_);
      item_ = at_ - sequence * items;
      current_ = read(sequence);
    }
    return true;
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
    if (is_paged() && total == 0) return;
    size_ = split_size(total, longest);
    const auto start_of = [&](unsigned cluster) {
      return int(lesser<uint64_t>(uint64_t{cluster} * size_ >> DecodePlan::kFractionBits, total));
    };
    at_ = start_of(plan_.cluster()), end_ = start_of(plan_.cluster() + 1);
    if (at_ >= end_) return;

    int passed;
#pragma unroll 1
    for (sequence = 0;; mine = read_from(sequence)) {
      const int tiles = mine.tiles * items_of(mine);
      const bool is_before = start_ + sum_before_lane(tiles) + tiles <= at_;
      start_ += __reduce_add_sync(kFullWarp, is_before ? tiles : 0);
      sequence += passed = __popc(__ballot_sync(kFullWarp, is_before));
      if (passed < 32) break;
    }
    current_ = of_lane(mine, passed);
    item_ = unsigned(at_ - start_) / unsigned(current_.tiles);
    start_ += item_ * current_.tiles;
  }

  const AttentionProblem& p_;
  const DecodePlan& plan_;
  unsigned size_ = 0;         // of a split; 0 if nothing is cut
  int at_ = 0, end_ = 0;      // what is left of the split, in tiles, or of the places if uncut
  int item_ = 0, start_ = 0;  // the item's number in its sequence, and its first tile
  Sequence current_{};
  bool started_ = false;
};
#endif

}  // namespace ts::cuda
