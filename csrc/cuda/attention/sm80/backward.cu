// The gradients of attention, padded or packed, on the tensor cores of sm_80 and later.
//
// One kernel runs twice. First a thread block owns queries and streams keys, which gives grad_q.
// Then it owns keys and streams the queries of every head that shares them, with all matrices
// transposed, which gives grad_k and grad_v. With weights P computed again from the log-sum-exp,
// and dS = P * (grad_out . v - grad_out . out):
//
//   owns           streams        adds
//   q, grad_out    k, v           grad_q += dS k
//   k, v           q, grad_out    grad_k += dS q, grad_v += P grad_out
//
// That is seven products where one pass would make five. In return P and dS never leave registers
// and no two blocks add to the same sum, so results repeat. Tiles are streamed and skipped as in
// prefill.cu. Bound by the mma.sync rate and by reading operands from shared memory.
#include "cuda/attention/common/key_mask.cuh"
#include "cuda/attention/common/schedule.cuh"
#include "cuda/attention/common/score_gradients.cuh"

namespace ts::cuda {

// A warp owns kBlocks * 16 rows, and takes each streamed tile in slices.
template <class T, int kDim, class V, bool kOwnsKeys>
struct Tiling {
  static constexpr int kStages = 2;
  static constexpr int kBlocks = kHasSmallBlocks<V> || kDim > (kOwnsKeys ? 64 : 128) ? 1 : 2;
  static constexpr int kTile = kDim == 64 ? 64 : kDim == 128 ? 64 / kBlocks : 16;
  static constexpr int kSlice = lesser(kTile, V::kIsFlexible || kBlocks == 2 ? 32 : 64);
  static constexpr int kResident = kDim == 64 && (kBlocks == 1 || !kOwnsKeys) ? 3 : 2;
  static constexpr int kUnrolled = kOwnsKeys && !V::kIsFlexible ? kTile / kSlice : 1;
};

// With one stage, the other thread block works while this one waits for a tile.
template <int kDim, class V, bool kOwnsKeys>
struct Tiling<float, kDim, V, kOwnsKeys> {
  static constexpr int kStages = kDim == 64 ? 2 : 1;
  static constexpr int kBlocks = kHasSmallBlocks<V> || kDim > 64 || kOwnsKeys ? 1 : 2;
  static constexpr int kTile = 32, kSlice = kDim > 128 ? 16 : 32, kResident = 2, kUnrolled = 1;
};

template <class T, int kDim, class V, bool kOwnsKeys>
struct BackwardShape : Tiling<T, kDim, V, kOwnsKeys> {
  using Base = Tiling<T, kDim, V, kOwnsKeys>;
  using Base::kBlocks, Base::kStages, Base::kTile;
  // Two gradients of 256 columns would not fit the registers, so two thread blocks take half each.
  static constexpr int kWidth = kOwnsKeys ? lesser(kDim, 128) : kDim, kParts = kDim / kWidth;
  static constexpr int kPartBytes = kWidth * sizeof(T);

  static constexpr int kWarpRows = 16 * kBlocks, kRows = 4 * kWarpRows,
                       kPitch = TileOf<T, kDim>::kPitch;
  static constexpr int kTerms = kOwnsKeys ? kStages * kTile : kRows;

  struct Shared {
    char own[2][kRows * kPitch], streamed[kStages][2][kTile * kPitch];
    float2 terms[kTerms];
    float early[kTerms];
  };
};

namespace {

template <class T, int kDim, class V, bool kOwnsKeys>
__global__
__launch_bounds__(kTileThreads, BackwardShape<T, kDim, V, kOwnsKeys>::kResident) void backward(
    const __grid_constant__ GradientProblem g, const __grid_constant__ Schedule schedule,
    const __grid_constant__ KeyMask key_mask, const __grid_constant__ MaskBlocks mask,
    QueryTerms* all_terms) {
#if __CUDA_ARCH__ >= 800
  using S = BackwardShape<T, kDim, V, kOwnsKeys>;
  using Layout = TileOf<T, kDim>;
  using Weights = Scores<T, S::kBlocks, S::kSlice>;
  using Sums = Fragment<T, S::kBlocks, S::kWidth>;
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<typename S::Shared*>(memory);
  const AttentionProblem& p = g.forward;

  constexpr Rowwise kRowwise = kOwnsKeys ? Rowwise::kKeys : Rowwise::kQueries;
  const Schedule::Place place = schedule.place(kRowwise, blockIdx.x / S::kParts);
  const RowBlock block = p.row_block(kRowwise, S::kRows, place.b, place.index);
  if (block.rows <= 0) return;
  const Extent& extent = block.extent;
  const int b = place.b, part = blockIdx.x % S::kParts, block_row = block.first;
  const int rows = kOwnsKeys ? extent.keys : extent.queries,
            columns = kOwnsKeys ? extent.seeing_queries() : extent.seen_keys();
  const int first_row = kOwnsKeys ? extent.first_key : extent.first_query,
            first_column = kOwnsKeys ? extent.first_query : extent.first_key;
  const int warp_offset = uniform(threadIdx.x / 32 * S::kWarpRows);
  const int warp_row = block_row + warp_offset,
            warp_rows = clamp(rows - warp_row, 0, +S::kWarpRows);

  // A hidden key that the warp owns is computed like any other, and its gradients discarded.
  const KeyBits kept(key_mask, b);
  uint32_t kept_rows = (uint64_t{1} << warp_rows) - 1;
  if (kOwnsKeys && kept_rows) kept_rows &= kept.from<S::kWarpRows>(warp_row);

  const Band band = kOwnsKeys ? p.band.transposed() : p.band;
  const auto columns_of = [&](int row) {
    return band.keys_of<int>(min(row, rows - 1), rows, columns);
  };
  const int begin = columns_of(block_row).begin / S::kTile * S::kTile;
  const int end =
      kOwnsKeys && !__syncthreads_or(kept_rows) ? 0 : columns_of(block_row + S::kRows - 1).end;
  const auto top = columns_of(warp_row), bottom = columns_of(warp_row + S::kWarpRows - 1);
  const int any_begin = top.begin, any_end = kept_rows ? bottom.end : 0;
  const int all_begin = bottom.begin, all_end = top.end;

  struct Position {
    int head, column;  // of the streamed tile; past `end` when there are no more
  };
  const int group = p.group, last_head = place.head * group + group - 1;
  const bool is_masked = V::template uses<DenseMask>(p);
  const auto first_from = [&](Position at) {
    for (;; at = {at.head + 1, begin}) {
      if (is_masked) {
        const int64_t start = mask.start(b, kOwnsKeys ? at.head : place.head, block_row);
        at.column = mask.next_tile<S::kTile>(start, at.column, end);
      } else if (!kOwnsKeys) {
        at.column = kept.next_tile<S::kTile>(at.column, end);
      }
      if (!kOwnsKeys || at.column < end || at.head == last_head) return at;
    }
  };
  // Starts loading q and grad_out, or k and v.
  const auto load_pair = [&](auto& tiles, bool of_keys, int head, int first, int count) {
    constexpr int kCount = sizeof tiles[0] / S::kPitch;
    const View &left = of_keys ? p.k : p.q, &right = of_keys ? p.v : g.grad_out;
    Layout::template load<kCount>(shared_address(tiles[0]), count, p.dim, left.at(b, head, first),
                                  left.row);
    Layout::template load<kCount>(shared_address(tiles[1]), count, p.v_dim,
                                  right.at(b, head, first), right.row);
  };
  const auto fetch = [&](Position at, int stage) {
    if (at.column >= end) return;
    const int first = first_column + at.column, left = end - at.column;
    load_pair(shared.streamed[stage], !kOwnsKeys, at.head, first, left);
    if (const int i = threadIdx.x; kOwnsKeys && i < S::kTile) {
      const QueryTerms* const terms = all_terms + p.flat_row(b, at.head, first + i);
      copy_async<8>(shared_address(shared.terms + stage * S::kTile + i), &terms->divisor, i < left);
      copy_async<4>(shared_address(shared.early + stage * S::kTile + i), &terms->early, i < left);
    }
  };

  const auto rows_of = [&](const View& view) {
    return view.at(b, place.head, first_row + warp_row) + part * S::kPartBytes;
  };
  Position at = first_from({kOwnsKeys ? last_head - group + 1 : place.kv_head, begin});
  if (kOwnsKeys && at.column >= end) {
    Sums::store_zeros(rows_of(g.grad_k), g.grad_k.row, warp_rows, p.dim - part * S::kWidth);
    return Sums::store_zeros(rows_of(g.grad_v), g.grad_v.row, warp_rows,
                             p.v_dim - part * S::kWidth);
  }
  load_pair(shared.own, kOwnsKeys, place.head, first_row + block_row, rows - block_row);
  const auto own = [&](int which) { return shared.own[which] + warp_offset * S::kPitch; };
  constexpr bool kCorrects = kIsFloat32<T> && V::kIsFlexible && !kOwnsKeys;
  std::conditional_t<kCorrects, MeanCorrection<Weights>, NoCorrection> correction;
  if constexpr (kOwnsKeys) {
    fetch(at, 0);
    await_copies();
  } else {
    // The forward pass's result borrows the end of the ring, which may leave its first stage free.
    constexpr int kFreeRows = S::kStages * 2 * S::kTile - S::kRows;
    constexpr bool kFirstIsFree = kFreeRows >= 2 * S::kTile;
    static_assert(kFreeRows >= 0);
    const uint32_t out = shared_address(shared.streamed) + kFreeRows * S::kPitch;
    Layout::template load<S::kRows>(out, rows - block_row, p.v_dim,
                                    p.out.at(b, place.head, first_row + block_row), p.out.row);
    if (kFirstIsFree) fetch(at, 0);
    const int query = first_row + warp_row + lane_id();
    const int64_t flat_row = p.flat_row(b, place.head, query);
    const LogSumExp total = lane_id() < warp_rows ? p.log_sum_exp[flat_row] : LogSumExp{};
    await_copies();
    float mean =
        dots_of_rows<T, kDim, S::kBlocks>(shared_address(own(1)), out + warp_offset * S::kPitch);
    if (lane_id() < warp_rows) mean = g.start_row(b, place.head, query, total, mean, true);
    correction.start(
        p, lane_id() < warp_rows ? measured_excess(g, b, place.head, query, total, mean) : 0.f);
    const QueryTerms terms = terms_of<T>(p, total, mean);
    if (lane_id() < warp_rows) all_terms[flat_row] = terms;
    if (lane_id() < S::kWarpRows) {
      shared.terms[warp_offset + lane_id()] = {terms.divisor, terms.mean};
      shared.early[warp_offset + lane_id()] = terms.early;
    }
    __syncthreads();
    if (!kFirstIsFree) {
      fetch(at, 0);
      await_copies();
    }
  }
  const uint64_t first_stream =
      V::template uses<Dropping>(p) ? p.dropout_stream(extent.sequence, 0) : 0;

  Sums grad_own;
  [[maybe_unused]] Sums grad_v;
  for (int stage = 0; at.column < end; stage ^= S::kStages - 1) {
    const Position next = first_from({at.head, at.column + S::kTile});
    if (S::kStages == 2) fetch(next, stage ^ 1);
    const int head = kOwnsKeys ? at.head : place.head;
#pragma unroll S::kUnrolled
    for (int slice = 0; slice < S::kTile; slice += S::kSlice) {
      const int column = at.column + slice;
      if (column >= any_end || column + S::kSlice <= any_begin) continue;
      constexpr uint64_t kAll = KeyBits::kAll<S::kSlice>;
      const uint64_t kept_columns = kOwnsKeys ? kAll : kept.from<S::kSlice>(column);
      if (!kept_columns) continue;
      const auto streamed = [&](int which) {
        return shared_address(shared.streamed[stage][which]) + slice * S::kPitch;
      };
      const int first_term = kOwnsKeys ? stage * S::kTile + slice : warp_offset;
      const auto term = [&](int r, int i) {
        return first_term + (kOwnsKeys ? Weights::column(i) : Weights::row(r));
      };

      ScoreGradients<T, S::kBlocks, S::kSlice, V, kOwnsKeys> tile;
      Weights& weights = tile.weights;
      const Patch patch{b, head, warp_row, rows, column, columns};
      const PatchSite<Weights, kOwnsKeys> site{patch, {mask, patch, is_masked}};
      weights.template add_dots<kDim, kOwnsKeys>(shared_address(own(0)), streamed(0));
      tile.modify(p, site);
      if (kept_columns != kAll) weights.keep_columns(kept_columns);
      if (column < all_begin || column + S::kSlice > all_end) weights.keep_band(band, patch);
      constexpr int kTerms = kOwnsKeys ? S::kSlice : S::kWarpRows;
      const float* const early = shared.early + first_term + lane_id() % kTerms;
      if (kIsFloat32<T> ||
          __any_sync(kFullWarp, early[0] != 0.f || (kTerms > 32 && early[32] != 0.f)))
        weights.for_each([&](float& s, int r, int i) { s -= shared.early[term(r, i)]; });

      tile.grads.template add_dots<kDim, kOwnsKeys>(shared_address(own(1)), streamed(1));
      tile.differentiate(
          g, patch, first_stream + head, part == 0 ? kept_rows : 0,
          [&](int r, int i) { return shared.terms[term(r, i)]; }, correction);
      if constexpr (kOwnsKeys)
        grad_v.template add_weighted<kDim>(weights, streamed(1) + part * S::kPartBytes);
      grad_own.template add_weighted<kDim>(tile.grads, streamed(0) + part * S::kPartBytes);
    }
    at = next;
    if (at.column >= end) break;
    if (S::kStages == 1) {
      __syncthreads();
      fetch(at, 0);
    }
    await_copies();
  }

  correction.finish(g, p.flat_row(b, place.head, first_row + warp_row), warp_rows);
  const auto store = [&](auto& sums, const View& to, int size, int which, float factor) {
    sums.store(rows_of(to), to.row, warp_rows, size - part * S::kWidth, own(which),
               [&](int r) { return kept_rows >> Weights::row(r) & 1 ? factor : 0.f; });
  };
  store(grad_own, kOwnsKeys ? g.grad_k : g.grad_q, p.dim, 0, p.scale * p.dropout.gain);
  if constexpr (kOwnsKeys) store(grad_v, g.grad_v, p.v_dim, 1, p.dropout.gain);
#endif
}

template <bool kOwnsKeys>
void launch_backward(const GradientProblem& g, Heads heads, const KeyMask& key_mask,
                     const MaskBlocks& mask, QueryTerms* terms, const Launcher& launch) {
  const AttentionProblem& p = g.forward;
  const auto run = [&](auto element, auto dim, auto variant) {
    using S = BackwardShape<decltype(element), dim(), decltype(variant), kOwnsKeys>;
    constexpr Rowwise kRowwise = kOwnsKeys ? Rowwise::kKeys : Rowwise::kQueries;
    const Schedule schedule(p, kRowwise, heads, p.row_blocks(kRowwise, S::kRows), launch.gpu());
    launch(backward<decltype(element), dim(), decltype(variant), kOwnsKeys>,
           schedule.blocks() * S::kParts, kTileThreads, sizeof(typename S::Shared), g, schedule,
           key_mask, mask, terms);
  };
  const bool few = are_few(heads.count, kOwnsKeys ? p.capacity : p.queries, launch.gpu());
  if (g.trial_sums || g.measured_sums) {  // the code for them would slow Plain by 5%
    with_float32_variant<Compiled<Flexible, 64, 128, 256>>(p, run);
  } else if (p.q.dtype == TS_FLOAT32) {
    with_float32_variant<Compiled<Plain, 64, 128>, Compiled<Flexible, 64, 128, 256>>(p, run, few);
  } else {
    constexpr int kWidestSmall = kOwnsKeys ? 64 : 128;
    with_half_variant<Compiled<Small<Plain>, 64, kWidestSmall>,
                      Compiled<Small<Dropped>, 64, kWidestSmall>, Compiled<Plain, 64, 128, 256>,
                      Compiled<Dropped, 64, 128>, Compiled<Flexible, 64, 128, 256>>(p, run, few);
  }
}

}  // namespace

void attention_backward(const GradientProblem& g, const Launcher& launch) {
  const AttentionProblem& p = g.forward;
  const int64_t heads = p.batch * p.q_heads();
  const KeyMask key_mask = pack_key_mask(p, launch);
  const MaskSummary mask = summarise_mask(p, /*by_keys_too=*/true, launch);
  auto* const terms = launch.allocate_array<QueryTerms>(heads * p.queries);
  with_corrected_means(g, launch, [&](const GradientProblem& run) {
    launch_backward<false>(run, {0, 1, heads}, key_mask, mask.by_queries, terms, launch);
  });
  for (int64_t turn = 0; turn < g.turns(); ++turn)
    launch_backward<true>(g, g.heads_of_turn(turn), key_mask, mask.by_keys, terms, launch);
}

}  // namespace ts::cuda
