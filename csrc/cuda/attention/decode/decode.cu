// Attention for a few queries against many keys, on sm_80 and later, in one launch.
//
// All query heads that share a K/V head become rows of one tensor-core tile, up to 64 of them, so
// each K and V row is read once. Thread blocks take equal splits of the filled slots
// (splits.cuh), stream them through a cp.async ring and join their results (merge.cuh).
// With few rows, the four warps take different slices of each tile. New tokens are read from where
// they came, and are rotated and appended on their way through. A paged batch may bring any number
// for each sequence. Bound by memory, or by latency under some 20 MB.
#include "cuda/attention/common/round_token.cuh"
#include "cuda/attention/common/variants.cuh"
#include "cuda/attention/common/warp_attention.cuh"
#include "cuda/attention/decode/merge.cuh"
#include "cuda/attention/decode/pages.cuh"
#include "cuda/attention/decode/rotating.cuh"
#include "cuda/attention/decode/rounded_tiles.cuh"
#include "cuda/kernels.h"

namespace ts::cuda {
namespace {

template <class T, int kDim, class V>
struct Shape {
  static constexpr int kPitch = V::kIsQuantised ? kDim : TileOf<T, kDim>::kPitch;
  static constexpr int kKeys = clamp(16384 / kPitch, 32, 128), kTileBytes = kKeys * kPitch;
  static constexpr int kStages = kPitch == 64 ? 4 : kDim > 128 && !kIsFloat32<T> ? 3 : 2;
  static constexpr int kResident = kDim * sizeof(T) > 256 ? 2 : 3;
  using Rounded = RoundedTiles<kKeys, kDim>;
  static constexpr int kRingBytes = kStages * (V::kIsQuantised ? sizeof(Rounded) : 2 * kTileBytes);
  static_assert(kRingBytes + (kIsFloat32<T> ? kItemRows * kPitch : 0) <= kLeastSharedBytes ||
                (kIsFloat32<T> && kDim > 128));

  // Queries of halves stay in registers. Those of float32 follow the ring.
  static int shared_bytes(const AttentionProblem& p) {
    const int rows = round_up(int(lesser<int64_t>(p.shared_rows(), kItemRows)), 16);
    return kRingBytes + (kIsFloat32<T> ? rows * kPitch : 0);
  }
};

#if __CUDA_ARCH__ >= 800
constexpr int kWarps = kTileThreads / 32;

// Parts take the ring's place once the keys are done.
template <class T, int kDim, class V>
constexpr int kMostParts = Shape<T, kDim, V>::kRingBytes / sizeof(Part<kDim>);

// A thread block's work on one piece of an item.
template <class T, int kDim, class V>
class Attending {
  using S = Shape<T, kDim, V>;
  static constexpr int kSlice = greater(S::kKeys / kWarps, kIsFloat32<T> ? 8 : 16);
  static constexpr int kAhead = (S::kStages - 1) * S::kKeys;  // keys on their way
  using Layout = TileOf<T, kDim>;
  using Warp = WarpAttention<T, kDim, 1, kSlice>;
  using Weights = typename Warp::Weights;
  using Split = DecodeSplit<S::kKeys, kMostParts<T, kDim, V>, V::kPages>;
  using Rotated = RotatedRows<T, kDim>;
  using Rounded = typename S::Rounded;

 public:
  TS_DEVICE Attending(const AttentionProblem& p, const DecodeRotation& rotation, const Split& split,
                      char* shared, bool awaits_tokens)
      : p_(p),
        rotation_(rotation),
        split_(split),
        shared_(shared),
        padding_(!split.is_paged() && p.mask_is_per_key()
                     ? reinterpret_cast<const uint8_t*>(p.mask.at(split.b(), 0, 0))
                     : nullptr),
        old_keys_(split.keys() -
                  (p.cached && (V::kIsBare || !p.is_appended) ? split.queries() : 0)),
        key_shift_(split.rows <= 16 ? 2 : split.rows <= 32),
        warp_row_(threadIdx.x / 32 >> key_shift_ << 4),
        to_log2_(p.to_log2),
        pages_(p, split),
        awaits_tokens_(awaits_tokens) {}

  TS_DEVICE void attend() {
    const unsigned first = split_.first_key + first_row();
    if (!split_.is_paged()) {
      next_k_ = slot(keys(), first) + 16 * chunk();
      next_v_ = slot(values(), first) + 16 * chunk();
    }
    const int64_t position = rotates() ? position_of(Rotated::first_row()) : 0;
#pragma unroll 1
    for (int stage = 0; stage < S::kStages - 1; ++stage)
      fetch(split_.first_key + stage * S::kKeys, stage, true);
    if (rotates()) rotate(position);
    await_tokens();
    if (kIsFloat32<T> && !rotates() && split_.first_key < split_.end_key) fetch_queries();
    load_queries();
    // The padding mask is read a turn before a tile would be fetched, so no fetch waits for it.
    Padding upcoming = read_tile_padding(split_.first_key + kAhead);
    int stage = 0, free_stage = S::kStages - 1;
#pragma unroll 1
    for (int key = split_.first_key; key < split_.end_key; key += S::kKeys) {
      const unsigned kept = read_padding(key + key_group() * kSlice);
      wait_for_copies<S::kStages - 2>();
      __syncthreads();
      const bool wanted = __any_sync(kFullWarp, upcoming.any());
      upcoming = read_tile_padding(key + kAhead + S::kKeys);
      fetch(key + kAhead, free_stage, wanted);
      add_tile(key, stage, kept);
      if (has_new_keys(key) && split_.first_row == 0) append(key, stage);
      free_stage = stage;
      if (++stage == S::kStages) stage = 0;
    }
  }

  // New tokens are rounded into their pages while the first tiles are on their way.
  TS_DEVICE void attend_to_8_bit_pages() {
    const auto fetch = [&](int key, int stage) {
      if (key < split_.end_key) {
        pages_.advance(key);
        rounded(stage).fetch(p_, pages_, split_.kv_head, key, split_.end_key - key);
      }
      commit_copies();
    };
    bool has_rounded = false;
#pragma unroll 1
    for (int stage = 0; stage < S::kStages; ++stage) {
      const int key = split_.first_key + stage * S::kKeys;
      const bool is_last = stage == S::kStages - 1;
      if (!has_rounded && (is_last || has_new_keys(key))) round_new_tokens(), has_rounded = true;
      if (!is_last) fetch(key, stage);
    }
    load_queries();
    int stage = 0, free_stage = S::kStages - 1;
#pragma unroll 1
    for (int key = split_.first_key; key < split_.end_key; key += S::kKeys) {
      wait_for_copies<S::kStages - 2>();
      __syncthreads();
      fetch(key + kAhead, free_stage);
      add_tile(key, stage, 1);
      free_stage = stage;
      if (++stage == S::kStages) stage = 0;
    }
  }

  TS_DEVICE void finish(const DecodePlan& plan, const Partials<kDim>& partials) {
    static_assert(kWarps * 16 <= kMostParts<T, kDim, V>);
    auto* const parts = reinterpret_cast<Part<kDim>*>(shared_);
    const Owners owners = split_.owners();
    __syncthreads();
    spill(parts);
    __syncthreads();
    join_all<kMostParts<T, kDim, V>>(
        plan, partials, owners, parts, split_.rows, 1 << key_shift_, to_log2_,
        [&](int row, int column, const Columns& all) { write(row, column, all); });
  }

 private:
  // This lane's elements of the padding mask, for one tile.
  struct Padding {
    unsigned kept[S::kKeys / 32];

    TS_DEVICE unsigned any() const {
      unsigned all = 0;
      for (const unsigned one : kept) all |= one;
      return all;
    }
  };

  // What this thread copies of a tile.
  static TS_DEVICE int first_row() { return threadIdx.x / Layout::kChunks; }
  static TS_DEVICE int chunk() { return threadIdx.x % Layout::kChunks; }
  static TS_DEVICE int column() { return Layout::kChunkElements * chunk(); }

  TS_DEVICE KvCache keys() const { return p_.keys_of(split_.extent(), split_.kv_head); }
  TS_DEVICE KvCache values() const { return p_.values_of(split_.extent(), split_.kv_head); }
  TS_DEVICE char* slot(const KvCache& cache, unsigned key) const {
    __builtin_assume(cache.is_paged() == split_.is_paged());
    return cache.slot(key);
  }
  TS_DEVICE bool has_new_keys(int key) const { return key + S::kKeys > old_keys_; }
  TS_DEVICE int key_group() const { return threadIdx.x / 32 & (1 << key_shift_) - 1; }
  TS_DEVICE int tile_at(int stage) const { return stage * 2 * S::kTileBytes; }

  TS_DEVICE Rounded& rounded(int stage) const { return reinterpret_cast<Rounded*>(shared_)[stage]; }

  TS_DEVICE char* in(const View& view, SharedRow row) const {
    return view.at(split_.b(), row.head, split_.first_query() + row.query);
  }

  // Rotated queries of halves pass through the stage that is still empty.
  static constexpr int kQueriesAt = S::kRingBytes - (kIsFloat32<T> ? 0 : 2 * S::kTileBytes);
  TS_DEVICE uint32_t q_tile() const { return shared_address(shared_) + kQueriesAt; }

  TS_DEVICE void await_tokens() const {
    if (!V::kIsBare && awaits_tokens_) await_last_launch();
  }

  TS_DEVICE bool rotates() const { return !V::kIsBare && !V::kIsQuantised && rotation_.positions; }

  // The rows to rotate are the queries, and then the new keys of this thread block's tiles.
  TS_DEVICE int query_rows() const { return round_up(split_.rows, kIsFloat32<T> ? 16 : 1); }
  TS_DEVICE int key_of(int row) const {
    return max(old_keys_, split_.first_key) + row - query_rows();
  }
  TS_DEVICE int token_of(int row) const {
    const bool is_key = row >= query_rows() && key_of(row) < split_.end_key;
    return split_.first_query() + (is_key ? key_of(row) - old_keys_ : split_.row(row).query);
  }
  TS_DEVICE int64_t position_of(int row) const {
    return rotation_.positions[split_.b() * p_.queries + token_of(row)];
  }

  // Keys go straight into the tiles that are on their way, and later tiles fetch them from scratch
  // memory. `position` is that of this thread's first row.
  TS_DEVICE void rotate(int64_t position) const {
    const int rows = query_rows() + max(split_.end_key - key_of(query_rows()), 0);
#pragma unroll 1
    for (int r = Rotated::first_row(); __any_sync(kFullWarp, r < rows);
         r += Rotated::kRowsPerPass) {
      const bool is_query = r < query_rows(), exists = r < rows && Rotated::column() < p_.dim;
      const Turn turn(rotation_, r < Rotated::kRowsPerPass ? position : position_of(r),
                      is_query ? Head::kQuery : Head::kKey, Rotated::column());
      const auto piece_of = [&](const View& view) {
        const unsigned head = is_query ? split_.row(r).head : split_.kv_head;
        return reinterpret_cast<T*>(view.at(split_.b(), head, token_of(r))) + Rotated::column();
      };
      const T* const from = piece_of(is_query ? p_.q : rotation_.keys);
      await_tokens();
      const Piece<T> rotated = turn.apply(Piece<T>::load(from, exists), Rotated::kLanes);
      const unsigned place = key_of(r) - split_.first_key;
      if (is_query) {
        Rotated::store(shared_ + kQueriesAt, r, rotated);
      } else if (r < rows && is_early(key_of(r))) {
        Rotated::store(shared_ + tile_at(place / S::kKeys), place % S::kKeys, rotated);
      } else if (exists) {
        rotated.store(piece_of(p_.new_k));
      }
    }
    __syncthreads();
  }

  TS_DEVICE bool is_early(int key) const { return key < split_.first_key + kAhead; }

  TS_DEVICE void fetch_queries() const {
#pragma unroll 1
    for (int r = first_row(); r < round_up(split_.rows, 16); r += Layout::kRowsPerPass) {
      copy_async(q_tile() + Layout::offset(r, chunk()), in(p_.q, split_.row(r)) + 16 * chunk(),
                 r < split_.rows && column() < p_.dim);
    }
    static_assert(S::kStages == 2 || !kIsFloat32<T>, "the first tile's wait must cover these");
    commit_copies();
  }

  TS_DEVICE void load_queries() {
#pragma unroll
    for (int r = 0; r < Warp::kRows; ++r) {
      rows_[r] = split_.row(warp_row_ + Weights::row(r));
      visible_[r] = p_.band.keys_of<int>(rows_[r].query, split_.queries(), max(split_.keys(), 0));
      if (kIsFloat32<T>) continue;
      if (rotates()) continue;
      if constexpr (V::kIsQuantised) {
#pragma unroll
        for (int i = 0; i < kDim / 16; ++i) {
          const uint2 two =
              16 * i < p_.dim ? Rounded::query_of(in(p_.q, rows_[r]) + 32 * i) : uint2{};
          q_[i][r] = two.x, q_[i][2 + r] = two.y;
        }
        continue;
      }
      const char* const from = in(p_.q, rows_[r]) + 2 * Weights::column(0);
#pragma unroll
      for (int i = 0; i < kDim / 8; ++i)
        q_[i / 2][i % 2 * 2 + r] =
            8 * i < p_.dim ? *reinterpret_cast<const uint32_t*>(from + 16 * i) : 0;
    }
    if (kIsFloat32<T> || !rotates()) return;
    const int row = min(warp_row_ + lane_id() % 16, split_.rows - 1);
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i)
      load_matrices(q_[i], q_tile() + Layout::offset(row, 2 * i + lane_id() / 16));
  }

  // Whether the padding mask keeps `key + lane`.
  TS_DEVICE unsigned read_padding(int key) const {
    if (!padding_ || key >= split_.end_key) return 1;
    return padding_[unsigned(min(key + lane_id(), split_.end_key - 1)) * unsigned(p_.mask.column)];
  }

  TS_DEVICE Padding read_tile_padding(int key) const {
    Padding padding;
    for (unsigned& kept : padding.kept) kept = 1;
    if (!padding_) return padding;
#pragma unroll
    for (int i = 0; i < S::kKeys / 32; ++i) padding.kept[i] = read_padding(key + 32 * i);
    return padding;
  }

  TS_DEVICE void fetch(int key, int stage, bool wanted) {
    if (key < split_.end_key && (wanted || has_new_keys(key))) {
      const uint32_t k = shared_address(shared_) + tile_at(stage), v = k + S::kTileBytes;
      const int old_rows = min(old_keys_, split_.end_key) - key;
      if (split_.is_paged()) {
        fetch_pages(key, old_rows, k);
      } else {
        fetch_rows<S::kKeys>(old_rows, k, next_k_, next_v_, true);
      }
      if (old_rows < S::kKeys) fetch_new(key, max(old_rows, 0), k, v);
    }
    commit_copies();
    next_k_ += S::kKeys * p_.k.row;
    next_v_ += S::kKeys * p_.v.row;
  }

  // Fetches the first `rows` of kRows rows of both tiles, or zeros unless they `exist`.
  template <int kRows>
  TS_DEVICE void fetch_rows(int rows, uint32_t k, const char* from_k, const char* from_v,
                            bool exist) const {
#pragma unroll
    for (int r = 0; r < kRows; r += Layout::kRowsPerPass) {
      const uint32_t at =
          k + Layout::offset(first_row() + r % 8, chunk()) + r / 8 * 8 * Layout::kPitch;
      copy_async_if(r < rows - first_row(), at, from_k, exist && column() < p_.dim);
      copy_async_if(r < rows - first_row(), at + S::kTileBytes, from_v,
                    exist && column() < p_.v_dim);
      from_k += Layout::kRowsPerPass * p_.k.row;
      from_v += Layout::kRowsPerPass * p_.v.row;
    }
  }

  TS_DEVICE void fetch_pages(int key, int old_rows, uint32_t k) {
    pages_.advance(key);
#pragma unroll 2
    for (int row = 0; row < S::kKeys; row += kLeastPageSize) {
      const int page = pages_.of_row(row);
      const unsigned safe = max(page, 0), first = key + row + first_row();
      fetch_rows<kLeastPageSize>(old_rows - row, k + row * Layout::kPitch,
                                 keys().slot_in(safe, first) + 16 * chunk(),
                                 values().slot_in(safe, first) + 16 * chunk(), page >= 0);
    }
  }

  // The rows after the old ones: any new keys, then zeros to the end of the slice.
  TS_DEVICE void fetch_new(int key, int old_rows, uint32_t k, uint32_t v) const {
    const unsigned rows = min(split_.end_key - key, S::kKeys);
    await_tokens();
#pragma unroll 1
    for (unsigned r = old_rows + first_row(); r < round_up(rows, kSlice);
         r += Layout::kRowsPerPass) {
      const unsigned token = key + r - old_keys_, at = Layout::offset(r, chunk());
      copy_async_if(r >= rows || !rotates() || !is_early(key), k + at,
                    keys().new_token(token) + 16 * chunk(), r < rows && column() < p_.dim);
      copy_async(v + at, values().new_token(token) + 16 * chunk(), r < rows && column() < p_.v_dim);
    }
  }

  // New tokens are written from the ring, which saves reading them again. Half the threads write
  // keys, and half values.
  TS_DEVICE void append(int key, int stage) const {
    constexpr int kHalf = kTileThreads / 2;
    const int i = threadIdx.x / kHalf;
    if (column() >= (i ? p_.v_dim : p_.dim)) return;
#pragma unroll 1
    for (int r = max(old_keys_ - key, 0) + threadIdx.x % kHalf / Layout::kChunks;
         r < min(split_.keys() - key, S::kKeys); r += kHalf / Layout::kChunks) {
      if (split_.is_paged() && !keys().has_slot(unsigned(key + r))) continue;
      *reinterpret_cast<uint4*>(slot(i ? values() : keys(), key + r) + 16 * chunk()) =
          *reinterpret_cast<const uint4*>(shared_ + tile_at(stage) + i * S::kTileBytes +
                                          Layout::offset(r, chunk()));
    }
  }

  // Every thread block that reads a new token writes it first, and all write the same bytes.
  TS_DEVICE void round_new_tokens() const {
    await_tokens();
    const int warp = threadIdx.x / 32;
    const KvCache cache = warp % 2 ? values() : keys();
#pragma unroll 1
    for (int key = max(old_keys_, split_.first_key) + warp / 2; key < split_.end_key;
         key += kWarps / 2) {
      if (cache.has_slot(key)) round_token(cache, key - old_keys_, key);
    }
    __syncthreads();
  }

  TS_DEVICE void add_tile(int tile_key, int stage, unsigned kept) {
    if (warp_row_ >= split_.rows) return;
#pragma unroll 1
    for (int slice = key_group() * kSlice; slice < min(S::kKeys, split_.end_key - tile_key);
         slice += kSlice << key_shift_) {
      const int key = tile_key + slice;
      [[maybe_unused]] const uint32_t k =
          shared_address(shared_) + tile_at(stage) + slice * Layout::kPitch;
      if (slice >= kSlice << key_shift_) kept = read_padding(key);
      const uint32_t unpadded = __ballot_sync(kFullWarp, kept) & ~0u >> 32 - kSlice;
      if (unpadded == 0) continue;
      Weights scores;
      if constexpr (V::kIsQuantised) {
        rounded(stage).score(scores, q_, slice);
      } else if constexpr (kIsFloat32<T>) {
        scores.template add_dots<kDim>(q_tile() + warp_row_ * Layout::kPitch, k);
      } else {
        scores.template add_dots<kDim>(
            [&](uint32_t (&to)[4], int, int step) { memcpy(to, q_[step], sizeof to); }, k);
      }
      V::modify(p_, scores,
                SharedRowSite<Weights>{rows_, split_.b(), split_.queries(), key, split_.keys()});
#pragma unroll
      for (int r = 0; r < Warp::kRows; ++r) {
        const auto before = [&](int end) { return __funnelshift_lc(~0u, 0, max(end - key, 0)); };
        const uint32_t bits =
            (unpadded & before(visible_[r].end) & ~before(visible_[r].begin)) >> Weights::column(0);
#pragma unroll
        for (int i = 0; i < Weights::kColumns; ++i)
          scores(r, i) = bits >> Weights::column_step(i) & 1 ? scores(r, i) : -kInf;
      }
      warp_.template to_weights</*kSumsRounded=*/!kIsFloat32<T> && !V::kIsQuantised>(scores,
                                                                                     to_log2_);
      if constexpr (V::kIsQuantised) {
        rounded(stage).add_weighted(warp_.values, unit_, scores, slice);
      } else {
        warp_.values.template add_weighted<kDim>(scores, k + S::kTileBytes);
      }
    }
  }

  TS_DEVICE void spill(Part<kDim>* parts) {
    if (split_.is_paged() && __any_sync(kFullWarp, pages_.lacks_one))
      warp_.sum[0] = warp_.sum[1] = kNaN;
#pragma unroll
    for (int r = 0; r < Warp::kRows; ++r) {
      const int row = warp_row_ + Weights::row(r);
      const LogSumExp total = warp_.total(r);
      if (row >= split_.rows) continue;
      Part<kDim>& to = parts[(row << key_shift_) + key_group()];
      if (lane_id() % 4 == 0) to.total = total;
      if constexpr (V::kIsQuantised) {
        Rounded::spill_row(warp_.values, unit_, r, to.values);
      } else {
        warp_.values.spill_row(r, to.values);
      }
    }
  }

  TS_DEVICE void write(int r, int column, Columns all) const {
    if (column >= p_.v_dim) return;
    const SharedRow row = split_.row(r);
    const float factor = p_.finish_row(split_.b(), row.head, split_.first_query() + row.query,
                                       all.total, split_.keys() < 0, column == 0);
    store_four<T>(in(p_.out, row) + sizeof(T) * column, all.values, factor);
  }

  const AttentionProblem& p_;
  const DecodeRotation& rotation_;
  const Split& split_;
  char* const shared_;
  const uint8_t* const padding_;
  const int old_keys_;
  const int key_shift_;  // 2^key_shift_ warps divide the keys of each 16 rows
  const int warp_row_;
  const float to_log2_;
  SharedRow rows_[Warp::kRows];
  SpanOf<int> visible_[Warp::kRows];
  uint32_t q_[kDim / 16][4];
  // Where the next tile to fetch lies: its pages, or else this thread's first row.
  TilePages<S::kKeys, Split> pages_;
  const char *next_k_ = nullptr, *next_v_ = nullptr;
  const bool awaits_tokens_;
  float unit_ = Rounded::kLeastUnit;
  Warp warp_;
};
#endif

template <class T, int kDim, class V>
__global__ __launch_bounds__(kTileThreads, Shape<T, kDim, V>::kResident) void decode(
    const __grid_constant__ AttentionProblem p, const __grid_constant__ DecodePlan plan,
    const __grid_constant__ LookAhead look_ahead, const __grid_constant__ Partials<kDim> partials,
    const __grid_constant__ DecodeRotation rotation) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) char shared[];
  using Split = DecodeSplit<Shape<T, kDim, V>::kKeys, kMostParts<T, kDim, V>, V::kPages>;
  const bool awaits_tokens = !V::kIsBare && plan.awaits_tokens;
  if (awaits_tokens) allow_next_launch();
  for (Split split = look_ahead.during<V::kPages>(p, [&] { return Split(p, plan); });
       split.advance();) {
    Attending<T, kDim, V> piece(p, rotation, split, shared, awaits_tokens);
    if constexpr (V::kIsQuantised) {
      piece.attend_to_8_bit_pages();
    } else {
      piece.attend();
    }
    piece.finish(plan, partials);
  }
  if (!V::kIsBare) await_last_launch();
#endif
}

}  // namespace

void attention_decode(AttentionProblem p, const TsRotation& rotation, Beside beside,
                      const Launcher& launch) {
  const DecodeRotation turning{{rotation, p.dim}, p.new_k};
  if (turning.positions) p.new_k = scratch_heads(p, p.kv_heads, launch);
  const auto run = [&](auto element, auto dim, auto variant) {
    using S = Shape<decltype(element), dim(), decltype(variant)>;
    const int shared_bytes = S::shared_bytes(p);
    const Gpu& gpu = launch.gpu();
    const int resident = clamp(gpu.shared_bytes / (shared_bytes + 1024), 1, S::kResident);
    DecodePlan plan(p, S::kKeys, gpu.multiprocessors * resident, gpu.is_hopper);
    plan.awaits_tokens = beside == Beside::kProducer;
    Grid grid = plan.grid(p);
    grid.overlaps = beside != Beside::kNothing;
    launch(decode<decltype(element), dim(), decltype(variant)>, grid, kTileThreads, shared_bytes, p,
           plan, LookAhead(p, grid.blocks), Partials<dim()>(p, plan, launch), turning);
  };
  if (p.q.dtype == TS_FLOAT32) {
    with_float32_variant<Compiled<Contiguous<Flexible>, 64, 128, 256>,
                         Compiled<Paged<Flexible>, 64, 128, 256>>(p, run);
  } else {
    const bool is_bare = beside == Beside::kNothing && !turning.positions;
    with_half_variant<
        Compiled<Bare<Contiguous<Plain>>, 64, 128, 256>, Compiled<Contiguous<Plain>, 64, 128, 256>,
        Compiled<Paged<Plain>, 64, 128, 256>, Compiled<Flexible, 64, 128, 256>,
        Compiled<Quantised<Plain>, 64, 128>, Compiled<Quantised<Flexible>, 64, 128, 256>>(p, run,
                                                                                          is_bare);
  }
}

}  // namespace ts::cuda
