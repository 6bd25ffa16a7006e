// The warp that takes items of work, divides them among the consumers and fetches their tiles.
#pragma once

#include "cuda/attention/sm90/token_range.cuh"
#include "cuda/attention/sm90/walk.cuh"

namespace ts::cuda::sm90 {

template <class S>
class Producer {
 public:
  TS_DEVICE Producer(const AttentionProblem& p, const Work& work, Shared<S>& shared)
      : p_(p), work_(work), shared_(shared) {}

  // Items come longest first. A thread block's first two are fixed, the second in reverse order.
  // It draws each later one as late as it can, which balances what the host cannot know.
  TS_DEVICE void run() {
    const int items = work_.schedule.blocks(), blocks = gridDim.x;
    for (int item = blockIdx.x; item < items;) {
      int next = item < blocks ? 2 * blocks - 1 - item : items;
      serve_item(item, [&] {
        // The last draw of the launch takes the counter back to 0.
        if (item >= blocks && work_.tickets && lane_id() == 0)
          next = 2 * blocks + atomicInc(work_.tickets, items - blocks - 1);
        __syncwarp();
      });
      item = uniform(next);
    }
    const int stage = shared_.own_ring.take_empty(own_at_);
    if (lane_id() < S::kConsumers) shared_.tasks[stage][lane_id()].begin = -1;
    shared_.own_ring.fill(stage, 0);
    wait_for_all_copies();
  }

 private:
  TS_DEVICE bool is_paged() const { return cuda::is_paged<S::kPages>(p_); }

  // Calls body(width) with the width of a pair's left or right tile.
  template <class Body>
  static TS_DEVICE auto with_width(int side, Body body) {
    if constexpr (S::kValueDim != S::kDim) {
      if (side == 1) return body(std::integral_constant<int, S::kValueDim>{});
    }
    return body(std::integral_constant<int, S::kDim>{});
  }

  // Calls draw_next() once, shortly before the end.
  template <class DrawNext>
  TS_DEVICE void serve_item(int item, DrawNext draw_next) {
    const Schedule::Place place = work_.schedule.place(S::kRowwise, item);
    const int size = work_.units * kBox;
    if constexpr (S::kPages == Pages::kNever) {
      serve(place, p_.row_block(S::kRowwise, size, place.b, place.index), draw_next);
    } else {
      TokenRange range(place.index * size, size);
      if (is_paged() && !range.start(p_)) return draw_next();
      bool has_more;
#pragma unroll 1
      do {
        const RowBlock block =
            is_paged() ? range.take(p_) : p_.row_block(S::kRowwise, size, place.b, place.index);
        has_more = is_paged() && range.seek(p_);
        serve(place, block, [&] {
          if (!has_more) draw_next();
        });
      } while (has_more);
    }
  }

  template <class DrawNext>
  TS_DEVICE void serve(const Schedule::Place& place, const RowBlock& block, DrawNext draw_next) {
    const Task task = plan(place, block);
    const int busy = __popc(__ballot_sync(kFullWarp, task.row < task.rows));
    if (busy == 0) return draw_next();
    first_consumer_ = (first_consumer_ + busy) % S::kConsumers;

    const int stage = shared_.own_ring.take_empty(own_at_);
    if (lane_id() < S::kConsumers) shared_.tasks[stage][lane_id()] = task;
    __syncwarp();
    const Extent& extent = block.extent;
    const int first = uniform(S::kOwnsKeys ? extent.first_query : extent.first_key),
              end = first + uniform(task.columns);
    fetch_own(stage, task);
    if constexpr (S::kPass == Pass::kQueryGradient) fetch_results(stage);

    Walk<S> walk(p_, work_, shared_.tasks[stage]);
    if (walk.step >= walk.end) return draw_next();
    do {
      const int head = S::kOwnsKeys ? place.head * walk.heads + walk.head : place.kv_head;
      const Rows rows{place.b, head, first + walk.column(), end};
      if constexpr (S::kBiasBytes) prefetch_bias(stage, walk);
      walk.advance();
      if (walk.step >= walk.end) draw_next();
      is_paged() ? fetch_pages(shared_.tasks[stage][0], rows) : fetch_pair(rows);
    } while (walk.step < walk.end);
  }

  // Lane c plans consumer c's task. Heads that share keys come first within a block of rows, since
  // they see the same tiles. Units go round the consumers, so short items keep all of them busy.
  TS_DEVICE Task plan(const Schedule::Place& place, const RowBlock& block) const {
    const Extent& extent = block.extent;
    const int columns = S::kOwnsKeys ? extent.seeing_queries() : extent.seen_keys();
    const int unit = (lane_id() + S::kConsumers - first_consumer_) % S::kConsumers;
    const int group = work_.group.value, first_head = place.kv_head * group;
    const int index = (place.head - first_head) * work_.units + unit,
              run = work_.group.quotient(index);
    Task task;
    task.b = place.b;
    task.head = first_head + index - run * group;
    task.sequence = extent.sequence;
    task.rows = S::kOwnsKeys ? extent.keys : extent.queries;
    task.first_row = S::kOwnsKeys ? extent.first_key : extent.first_query;
    task.row =
        lane_id() < S::kConsumers && unit < work_.units ? int(block.first) + run * kBox : task.rows;
    task.columns = max(columns, 0);
    task.is_out_of_range = columns < 0;

    const Band band = S::kOwnsKeys ? p_.band.transposed() : p_.band;
    const auto top = band.keys_of<int>(task.row, task.rows, task.columns),
               bottom =
                   band.keys_of<int>(min(task.row + kBox, task.rows) - 1, task.rows, task.columns);
    bool sees = task.row < task.rows && top.begin < bottom.end;
    if (S::kOwnsKeys && sees) sees = KeyBits(work_.key_mask, task.b).from<kBox>(task.row);
    SpanOf<int> any{top.begin, sees ? bottom.end : 0}, all{bottom.begin, top.end};
    if (S::V::template uses<DenseMask>(p_)) any = unmasked(task, any);
    if constexpr (S::kWalksBack) {
      const int last = round_up(task.columns, S::kTile);
      any = {last - any.end, last - any.begin};
      all = {last - all.end, last - all.begin};
    }
    task.any_begin = any.begin < any.end ? any.begin : kShortLength;
    task.any_end = any.begin < any.end ? any.end : 0;
    task.all_begin = all.begin;
    task.all_end = all.end;
    task.begin = __reduce_min_sync(kFullWarp, task.any_begin) / S::kTile * S::kTile;
    task.end = __reduce_max_sync(kFullWarp, task.any_end);
    if (S::V::template uses<DenseMask>(p_)) {
      const int64_t start = task.any_end > 0 ? mask_start(task) : -1;
      task.first_visible =
          visible_tiles<S>(work_.mask, heads(), task.begin, task.end,
                           [&](int consumer) { return __shfl_sync(kFullWarp, start, consumer); });
    }
    return task;
  }

  // The query heads whose tiles pass by one unit of rows.
  TS_DEVICE int heads() const { return S::kOwnsKeys ? p_.group : 1; }
  TS_DEVICE int64_t mask_start(const Task& task) const {
    return work_.mask.start(task.b, task.head * heads(), task.row);
  }

  // Cuts each task's span down to the blocks from its first visible one to its last.
  TS_DEVICE SpanOf<int> unmasked(const Task& task, SpanOf<int> span) const {
    constexpr int kLaneColumns = 4 * kMaskBlock;
    const int64_t start = mask_start(task);
    const int from =
                  __reduce_min_sync(kFullWarp, span.begin < span.end ? span.begin : kShortLength),
              to = __reduce_max_sync(kFullWarp, span.end);
    SpanOf<int> visible{kShortLength, 0};
#pragma unroll 1
    for (int run = from / kLaneColumns * kLaneColumns; run < to; run += 32 * kLaneColumns) {
      const int column = run + lane_id() * kLaneColumns;
      uint32_t flags[S::kConsumers];
#pragma unroll
      for (int c = 0; c < S::kConsumers; ++c) {
        const int64_t theirs = __shfl_sync(kFullWarp, start, c);
        flags[c] = column < __shfl_sync(kFullWarp, span.end, c)
                       ? work_.mask.four_flags(theirs, heads(), column)
                       : 0;
      }
#pragma unroll
      for (int c = 0; c < S::kConsumers; ++c) {
        const int first = column + (__ffs(flags[c]) - 1) / 8 * kMaskBlock,
                  last = column + (4 - __clz(flags[c]) / 8) * kMaskBlock;
        const int begin = __reduce_min_sync(kFullWarp, flags[c] ? first : kShortLength),
                  end = __reduce_max_sync(kFullWarp, flags[c] ? last : 0);
        if (lane_id() == c) visible = {min(visible.begin, begin), max(visible.end, end)};
      }
    }
    return {max(span.begin, visible.begin), min(span.end, visible.end)};
  }

  // The consumers fetch a bias only a turn ahead, which is too late for the memory. The producer is
  // further on, and brings it as far as the L2 cache.
  TS_DEVICE void prefetch_bias(int stage, const Walk<S>& walk) const {
    if (!S::V::template uses<Bias>(p_) || p_.bias.row == 0) return;
#pragma unroll 1
    for (int consumer = 0; consumer < S::kConsumers; ++consumer) {
      const Task& t = shared_.tasks[stage][consumer];
      if (walk.step >= t.any_end) continue;
      S::WarpBias::prefetch(
          p_.bias, {t.b, t.head * walk.heads + walk.head, t.row, t.rows, walk.column(), t.columns});
    }
  }

  // Empty if the consumer needs none.
  static TS_DEVICE Rows rows_of(const Task& task) {
    const bool wanted = S::kPass == Pass::kQueryGradient || task.any_end > 0;
    return {task.b, task.head, task.first_row + task.row, wanted ? task.first_row + task.rows : 0};
  }

  TS_DEVICE Rows own_rows(int stage, int consumer) const {
    const Rows rows = rows_of(shared_.tasks[stage][consumer]);
    return {uniform(rows.b), uniform(rows.head), uniform(rows.first), uniform(rows.end)};
  }

  // Each lane starts its own task's tiles if they are whole. The warp sees to the rest.
  TS_DEVICE void fetch_own(int stage, const Task& task) {
    Barrier& barrier = shared_.own_ring.full[stage];
    const Rows mine = rows_of(task);
    const bool is_whole = mine.first < mine.end && work_.own[0].is_whole<kBox>(mine);
    if (is_whole) {
#pragma unroll
      for (int i = 0; i < S::kOwnTiles; ++i) {
        with_width(i, [&](auto width) {
          work_.own[i].template fetch_whole<kBox, width.value>(
              shared_address(shared_.own_tile(stage, lane_id(), i)), barrier, mine);
        });
      }
    }
    const unsigned wanted = __ballot_sync(kFullWarp, mine.first < mine.end),
                   done = __ballot_sync(kFullWarp, is_whole);
    int bytes = __popc(done) * S::kOwnBytes;
#pragma unroll 1
    for (unsigned left = S::kPass == Pass::kQueryGradient ? wanted : wanted & ~done; left;
         left &= left - 1) {
      const int consumer = __ffs(left) - 1;
      const Rows rows = own_rows(stage, consumer);
#pragma unroll 1
      for (int i = 0; i < S::kOwnTiles && !(done >> consumer & 1); ++i) {
        bytes += with_width(i, [&](auto width) {
          return work_.own[i].template fetch<kBox, width.value>(
              shared_address(shared_.own_tile(stage, consumer, i)), barrier, rows);
        });
      }
      if constexpr (S::kPass == Pass::kQueryGradient) {
        const LogSumExp* const totals = p_.log_sum_exp + p_.flat_row(rows.b, rows.head, rows.first);
        for (int i = lane_id(); i < kBox; i += 32) {
          copy_async<8>(shared_address(shared_.notes.totals[stage][consumer] + i), totals + i,
                        rows.first + i < rows.end);
        }
        barrier.hold_for_copies();
      }
    }
    shared_.own_ring.fill(stage, bytes);
  }

  // The forward pass's result is needed once, so it goes through the streamed ring.
  TS_DEVICE void fetch_results(int stage) {
#pragma unroll 1
    for (int consumer = 0; consumer < S::kConsumers; ++consumer) {
      const Rows rows = own_rows(stage, consumer);
      const int slot = shared_.ring.take_empty(at_);
      int bytes = 0;
      if (rows.first < rows.end) {
        bytes =
            work_.out.fetch<kBox, S::kValueDim>(shared_.slot(slot), shared_.ring.full[slot], rows);
      }
      shared_.ring.fill(slot, bytes);
    }
  }

  // Calls fetch(operand, width, slot) for tile i of a pair, once there is room.
  template <class Fetch>
  TS_DEVICE void fetch_tile(int i, const Rows& rows, Fetch fetch) {
    const int slot = shared_.ring.take_empty(at_), side = i ^ S::kStreamsRightFirst;
    if constexpr (S::kOwnsKeys) {
      if (i == S::kNotedTile) fetch_terms(S::note_of(slot), shared_.ring.full[slot], rows);
    }
    with_width(side, [&](auto width) { fetch(work_.streamed[side], width, slot); });
  }

  TS_DEVICE void fetch_pair(const Rows& rows) {
    auto& ring = shared_.ring;
    if (work_.streamed[0].is_whole<S::kTile>(rows)) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        fetch_tile(i, rows, [&](const Operand& operand, auto width, int slot) {
          if (is_elected()) {
            operand.fetch_whole<S::kTile, width.value>(shared_.slot(slot), ring.full[slot], rows);
            ring.full[slot].arrive_expecting(Panels<S::kTile, width.value>::kBytes);
          }
          __syncwarp();
        });
      }
      return;
    }
#pragma unroll 1
    for (int i = 0; i < 2; ++i) {
      fetch_tile(i, rows, [&](const Operand& operand, auto width, int slot) {
        ring.fill(slot,
                  operand.fetch<S::kTile, width.value>(shared_.slot(slot), ring.full[slot], rows));
      });
    }
  }

  // Each lane looks up one box. The pages of the keys that the sequence sees have been checked.
  TS_DEVICE void fetch_pages(const Task& task, Rows rows) {
    auto& ring = shared_.ring;
    const int box = work_.streamed[0].box_rows(), key = rows.first + lane_id() * box;
    const bool is_seen = key < min(rows.end, rows.first + S::kTile) &&
                         key + box > p_.band.keys_of<int>(0, task.rows, task.columns).begin;
    rows.b = is_seen ? p_.table.row(task.sequence)[key >> p_.table.shift] : -1;
#pragma unroll 1
    for (int i = 0; i < 2; ++i) {
      fetch_tile(i, rows, [&](const Operand& operand, auto width, int slot) {
        ring.fill(slot, operand.fetch_pages<S::kTile, width.value>(shared_.slot(slot),
                                                                   ring.full[slot], rows));
      });
    }
  }

  TS_DEVICE void fetch_terms(int note, Barrier& barrier, const Rows& rows) {
    const QueryTerms* const terms = work_.terms + p_.flat_row(rows.b, rows.head, rows.first);
#pragma unroll
    for (int run = 0; run < S::kTile; run += 32) {
      const int i = run + lane_id();
      const bool exists = rows.first + i < rows.end;
      copy_async<8>(shared_address(shared_.notes.terms[note] + i), &terms[i].divisor, exists);
      copy_async<4>(shared_address(shared_.notes.early[note] + i), &terms[i].early, exists);
    }
    barrier.hold_for_copies();
    __syncwarp();
  }

  const AttentionProblem& p_;
  const Work& work_;
  Shared<S>& shared_;
  typename decltype(Shared<S>::own_ring)::Cursor own_at_;
  typename decltype(Shared<S>::ring)::Cursor at_;
  int first_consumer_ = 0;
};

}  // namespace ts::cuda::sm90
