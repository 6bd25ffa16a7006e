// What the host decides about a launch of the decode kernel, without knowing the lengths.
#pragma once

#include "core/divisor.h"
#include "cuda/attention/common/variants.cuh"

namespace ts::cuda {

// An item is up to this many query rows that share a K/V head, with the tiles of keys they see.
constexpr int kItemRows = 64;

// The thread blocks of a cluster work on one item at a time. It has more than one only
// on Hopper, and only if there are too few items to fill the GPU.
struct DecodePlan {
  // Splits are counted in 1/1024 of a tile, which places up to kCounters of them exactly.
  static constexpr int kFractionBits = 10, kMostTiles = 1 << (31 - kFractionBits);
  static constexpr int kMostSequences = 1024;

  Divisor items;  // per sequence; one of a paged batch may turn out to have more, or none
  Divisor row_blocks, group;
  int clusters, cluster_shift = 0;
  bool may_cut;     // false gives each item a cluster, however many that makes
  int least_split;  // the tiles that a cluster gets through in the time it takes to meet others
  float part_cost;  // the tiles that it gets through in the time it takes to join one's part
  bool awaits_tokens = false;  // it may start before its queries and new tokens are written

  DecodePlan(const AttentionProblem& p, int tile_keys, int resident, bool has_clusters)
      : group(p.group) {
    const int64_t batch = greater<int64_t>(batch_of(p), 1), rows = usual_queries(p) * p.group;
    row_blocks = Divisor(ceil_div(rows, kItemRows));
    items = Divisor(p.kv_heads * row_blocks.value);
    const int64_t all = batch * items.value,
                  longest = greater<int64_t>(ceil_div(p.capacity, tile_keys), 1);
    resident = lesser(resident, kCounters - 1);
    // The arithmetic of float32 nearly keeps pace with the memory, so a long step needs the same
    // load on every multiprocessor.
    const bool needs_even_load = p.q.dtype == TS_FLOAT32 && all * longest > 4 * resident;
    // Clusters cannot fill every multiprocessor, and those of 16 load them too unevenly.
    const int64_t largest = has_clusters && !needs_even_load ? lesser<int64_t>(8, longest) : 1;
    while (cluster_size() < largest && 2 * cluster_size() * all <= resident * 3 / 4)
      ++cluster_shift;
    // Otherwise two thirds of the thread blocks that fit are enough to keep the memory busy.
    const int size = cluster_size(), fit = resident / size;
    const int64_t wanted = needs_even_load ? fit : clamp<int64_t>(all, fit - fit / 3, fit);
    clusters = int(lesser(all * ceil_div(longest, size), wanted));
    least_split = size > 1 ? 4 * size : 2;
    // A page table may name far more than is ever used, so there the kernel counts the tiles.
    may_cut = (p.is_paged() || all * longest < kMostTiles) &&
              longest > greater<int64_t>(least_split, 2 * all / resident) &&
              batch <= kMostSequences;
    part_cost = float((ceil_div(lesser<int64_t>(rows, kItemRows), size) + 1) * size) / tile_keys;
  }

  static int64_t batch_of(const AttentionProblem& p) {
    return p.is_paged() ? p.lengths.count : p.batch;
  }

  // A paged batch with many tokens has prompts, beside which the others likely bring one.
  static int64_t usual_queries(const AttentionProblem& p) {
    const int64_t mean = p.is_paged() ? p.queries / greater<int64_t>(batch_of(p), 1) : p.queries;
    return mean > kDecodeQueries ? 1 : greater<int64_t>(mean, 1);
  }

  Grid grid(const AttentionProblem& p) const {
    return {(may_cut ? clusters : p.sequences() * items.value) * cluster_size(), cluster_size()};
  }

  // The most rows of an item that one thread block of a cluster finishes.
  int block_rows(const AttentionProblem& p) const {
    return ceil_div(int(lesser<int64_t>(p.shared_rows(), kItemRows)), cluster_size());
  }

  TS_INLINE int cluster_size() const { return 1 << cluster_shift; }
  TS_DEVICE int cluster() const { return blockIdx.x >> cluster_shift; }
  TS_DEVICE int rank() const { return blockIdx.x & cluster_size() - 1; }
};

// The first keys are asked for two microseconds into the kernel, once the lengths have come. So
// that the memory is not idle until then, the start of every head is brought into the L2 cache.
class LookAhead {
 public:
  LookAhead(const AttentionProblem& p, int64_t blocks)
      : heads_(greater<int64_t>(DecodePlan::batch_of(p), 1) * p.kv_heads), kv_heads_(p.kv_heads) {
    constexpr int64_t kBytes = 4 << 20;
    const bool is_dense = p.k.row == p.k.column * p.dim && p.v.row == p.v.column * p.v_dim;
    if (p.lengths.count == 0 || !is_dense || p.band.left < p.capacity) return;
    const int64_t runs = greater<int64_t>(blocks / heads_.value, 1);
    rows_ = int(lesser(p.capacity, kBytes / (heads_.value * (p.k.row + p.v.row))) / runs);
    if (p.is_paged()) {
      while (2 * step_ <= lesser<int64_t>(rows_, p.table.page_size())) step_ *= 2;
      rows_ = rows_ / step_ * step_;
    }
    blocks_ = rows_ ? int(lesser(runs * heads_.value, blocks)) : 0;
  }

  // Returns read_lengths(). They are asked for first, or they would queue behind it all.
  template <Pages kPages, class ReadLengths>
  TS_DEVICE auto during(const AttentionProblem& p, ReadLengths read_lengths) const {
    const unsigned b = 4 * threadIdx.x;
    const uint32_t word = b < unsigned(p.lengths.count) ? load_now(p.lengths.address(b)) : 0;
    const bool paged = is_paged<kPages>(p);
    const uint32_t offset =
        paged && b < unsigned(p.query_offsets.count) ? load_now(p.query_offsets.address(b)) : 0;
    if ((paged ? threadIdx.x >= 96 : threadIdx.x == 96) && blockIdx.x < blocks_) start(p, paged);
    const auto result = read_lengths();
    // Never true. It keeps the load, which unlike a prefetch the hardware cannot drop.
    if (p.dim == 0) *reinterpret_cast<uint32_t*>(p.out.data) = word ^ offset;
    return result;
  }

 private:
  TS_DEVICE void start(const AttentionProblem& p, bool paged) const {
    const unsigned run = heads_.quotient(int(blockIdx.x)),
                   flat = blockIdx.x - run * unsigned(heads_.value),
                   b = kv_heads_.quotient(int(flat)), head = flat - b * unsigned(kv_heads_.value);
    if (!paged) {
      for (const View* cache : {&p.k, &p.v})
        prefetch(cache->at(b, head, run * rows_), rows_ * unsigned(cache->row));
      return;
    }
#pragma unroll 1
    for (unsigned row = lane_id() * step_; row < rows_; row += 32 * step_) {
      const unsigned key = run * rows_ + row;
      const int64_t page = p.table.page_of(b, key);
      if (page < 0) continue;
      for (const View* pages : {&p.k, &p.v})
        prefetch(pages->at(page, head, p.table.place_in_page(key)), step_ * unsigned(pages->row));
    }
  }

  Divisor heads_, kv_heads_;
  unsigned blocks_ = 0, rows_ = 0;  // each of these thread blocks fetches this many rows
  unsigned step_ = 1;               // and this many of a page at a time
};

}  // namespace ts::cuda
