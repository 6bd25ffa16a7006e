// Appends new keys and values to their caches, before a kernel that does not do so itself: as they
// are, rotated, or rounded to 8 bits. The first thread blocks check each sequence's pages. Bound by
// memory.
#include "cuda/attention/common/round_token.cuh"
#include "cuda/kernels.h"
#include "cuda/layers/rotation.cuh"

namespace ts::cuda {
namespace {

constexpr int kThreads = HeadLane::kThreads, kWarps = kThreads / 32;

// A warp gives a sequence the length -1 unless every key that it sees has a page.
TS_DEVICE void check_pages(const AttentionProblem& p, int64_t sequence, int64_t* lengths) {
  const Extent e = p.extent(sequence);
  bool is_bad = e.keys < 0;
  if (!is_bad && p.serves(e)) {
    const int64_t first = p.first_seen_key(e) - p.table.place_in_page(p.first_seen_key(e));
    for (int64_t key = first + lane_id() * p.table.page_size(); key < e.keys;
         key += 32 * p.table.page_size())
      is_bad |= p.table.page_of(sequence, key) < 0;
  }
  is_bad = __any_sync(kFullWarp, is_bad);
  if (lane_id() == 0) lengths[sequence] = is_bad ? -1 : e.keys - e.queries;
}

// Where a new token goes, if it has a slot.
struct Slot {
  Extent extent;
  int64_t index, key;  // among its sequence's new tokens, and among all its keys
  bool exists;

  TS_DEVICE Slot(const AttentionProblem& p, int64_t b, int64_t token)
      : extent(p.extent(p.packed ? p.sequence_of(token) : b)),
        index(token - extent.first_query),
        key(extent.keys - extent.queries + index),
        exists(p.serves(extent) && index >= 0 && index < extent.queries && extent.seen_keys() > 0 &&
               p.keys_of(extent, 0).has_slot(key)) {}
};

// A token's key and value of one K/V head, for kLanes neighbouring threads.
template <int kLanes>
struct NewToken {
  int64_t b, head, token;

  static int64_t blocks(const AttentionProblem& p) {
    return ceil_div(p.batch * p.kv_heads * p.queries * kLanes, kThreads);
  }

  TS_DEVICE NewToken(const AttentionProblem& p, int64_t block) {
    const int64_t index = (block * kThreads + threadIdx.x) / kLanes, flat = index / p.queries;
    b = flat / p.kv_heads, head = flat % p.kv_heads, token = index % p.queries;
  }
};

struct Copy {
  using Token = NewToken<8>;

  TS_DEVICE void operator()(const AttentionProblem& p, unsigned block) const {
    const Token own(p, block);
    if (own.b >= p.batch) return;
    // In a paged batch, the token is on its way while its place is looked up.
    if (const int offset = threadIdx.x % 8 / 2 * 128; p.is_paged()) {
      const bool is_value = threadIdx.x % 2;
      const View& from = is_value ? p.new_v : p.new_k;
      if (offset < (is_value ? p.v_dim : p.dim) * from.column)
        prefetch_line(from.at(own.b, own.head, own.token) + offset);
    }
    if (const Slot slot(p, own.b, own.token); slot.exists)
      p.append(slot.extent, own.head, slot.index, threadIdx.x % 8, 8);
  }
};

struct Round {
  using Token = NewToken<64>;  // a warp for the key, and one for the value

  TS_DEVICE void operator()(const AttentionProblem& p, unsigned block) const {
    const Token own(p, block);
    if (own.b >= p.batch) return;
    const Slot slot(p, own.b, own.token);
    if (!slot.exists) return;
    const KvCache cache = threadIdx.x / 32 % 2 ? p.values_of(slot.extent, own.head)
                                               : p.keys_of(slot.extent, own.head);
    round_token(cache, slot.index, slot.key);
  }
};

// Also rotates the queries.
template <class T>
struct Rotate {
  Rotation rotation;
  View queries;

  TS_DEVICE void operator()(const AttentionProblem& p, unsigned block) const {
    const int q_heads = p.q_heads(), kv_heads = p.kv_heads, heads = q_heads + 2 * kv_heads;
    const HeadLane own(rotation, heads, block);
    const unsigned b = own.token / unsigned(p.queries), token = own.token - b * unsigned(p.queries);
    const bool exists = own.head < heads && own.column < p.dim, is_query = own.head < q_heads,
               is_value = own.head >= q_heads + kv_heads;
    const int head = own.head - (is_query ? 0 : q_heads) - (is_value ? kv_heads : 0);
    const auto piece_of = [&](char* row) { return reinterpret_cast<T*>(row) + own.column; };

    const View& from = is_query ? p.q : is_value ? p.new_v : p.new_k;
    const auto given = Piece<T>::load(piece_of(from.at(b, head, token)), exists);
    const auto result =
        own.turn(rotation, q_heads, kv_heads).apply(given, 1 << rotation.lane_shift);
    if (!exists) return;
    if (is_query) return result.store(piece_of(queries.at(b, head, token)));
    const Slot slot(p, b, token);
    const KvCache cache = is_value ? p.values_of(slot.extent, head) : p.keys_of(slot.extent, head);
    if (slot.exists) result.store(piece_of(cache.slot(slot.key)));
  }
};

template <class Append>
__global__ __launch_bounds__(kThreads) void append_tokens(
    const __grid_constant__ AttentionProblem p, const __grid_constant__ Append append,
    int checking_blocks, int64_t* checked_lengths) {
  await_last_launch();
  allow_next_launch();
  if (blockIdx.x >= checking_blocks) return append(p, blockIdx.x - checking_blocks);
  const int64_t sequence = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  if (sequence < p.lengths.count) check_pages(p, sequence, checked_lengths);
}

}  // namespace

AttentionProblem append_to_cache(const AttentionProblem& p, const TsRotation& rotation,
                                 const Launcher& launch) {
  if (p.batch * p.kv_heads * p.queries == 0) return p;
  const int64_t checked = p.is_paged() ? p.lengths.count : 0;
  auto* const lengths = launch.allocate_array<int64_t>(checked);
  const auto run = [&](auto append, int64_t blocks) {
    const int checking_blocks = ceil_div(checked, kWarps);
    const Grid grid(checking_blocks + blocks, 1, launch.may_overlap(true));
    launch(append_tokens<decltype(append)>, grid, kThreads, 0, p, append, checking_blocks, lengths);
  };
  AttentionProblem result = p;
  result.is_appended = true;
  if (p.is_paged()) result.lengths = {lengths, checked, 1, /*wide=*/true};

  if (p.k_scales.data) {
    run(Round{}, Round::Token::blocks(p));
  } else if (!present(rotation.positions)) {
    run(Copy{}, Copy::Token::blocks(p));
  } else {
    result.q = scratch_heads(p, p.q_heads(), launch);
    const Rotation r(rotation, p.dim);
    with_element_type(p.q.dtype, [&](auto type) {
      run(Rotate<decltype(type)>{r, result.q},
          p.batch * p.queries * HeadLane::blocks_per_token(r, p.q_heads() + 2 * p.kv_heads));
    });
  }
  return result;
}

}  // namespace ts::cuda
