// The warp that takes items of work, divides them among the consumers and fetches their tiles.
#pragma once

#include "cuda/attention/sm90/pipeline.cuh"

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
      serve(item, [&] {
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
  // Calls draw_next() once, shortly before the end.
  template <class DrawNext>
  TS_DEVICE void serve(int item, DrawNext draw_next) {
    const Schedule::Place place = work_.schedule.place(p_, S::kRowwise, work_.units * kBox, item);
    const Task task = plan(place);
    const int busy = __popc(__ballot_sync(kFullWarp, task.row < task.rows));
    if (busy == 0) return draw_next();
    first_consumer_ = (first_consumer_ + busy) % S::kConsumers;

    const int stage = shared_.own_ring.take_empty(own_at_);
    if (lane_id() < S::kConsumers) shared_.tasks[stage][lane_id()] = task;
    __syncwarp();
    const Extent& extent = place.block.extent;
    const int first = uniform(S::kOwnsKeys ? extent.first_query : extent.first_key),
              end = first + uniform(task.columns);
    fetch_own(stage, task);
    if constexpr (S::kPass == Pass::kQueryGradient) fetch_results(stage);

    Walk<S> walk(p_, work_, place.b, task.begin, task.end);
    if (walk.column >= walk.end) return draw_next();
    do {
      const int head = S::kOwnsKeys ? place.head * walk.heads + walk.head : place.kv_head;
      const Rows rows{place.b, head, first + walk.column, end};
      walk.advance();
      if (walk.column >= walk.end) draw_next();
      fetch_pair(rows);
    } while (walk.column < walk.end);
  }

  // Lane c plans consumer c's task. Heads that share keys come first within a block of rows, since
  // they see the same tiles. Units go round the consumers, so short items keep all of them busy.
  TS_DEVICE Task plan(const Schedule::Place& place) const {
    const Extent& extent = place.block.extent;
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
    task.row = lane_id() < S::kConsumers && unit < work_.units ? int(place.block.first) + run * kBox
                                                               : task.rows;
    task.columns = max(columns, 0);
    task.is_out_of_range = columns < 0;

    const Band band = S::kOwnsKeys ? p_.band.transposed() : p_.band;
    const auto top = band.keys_of<int>(task.row, task.rows, task.columns),
               bottom =
                   band.keys_of<int>(min(task.row + kBox, task.rows) - 1, task.rows, task.columns);
    bool sees = task.row < task.rows && top.begin < bottom.end;
    if (S::kOwnsKeys && sees) sees = KeyBits(work_.key_mask, task.b).from<kBox>(task.row);
    task.any_begin = sees ? top.begin : kShortLength;
    task.any_end = sees ? bottom.end : 0;
    task.all_begin = bottom.begin;
    task.all_end = top.end;
    task.begin = __reduce_min_sync(kFullWarp, task.any_begin) / S::kTile * S::kTile;
    task.end = __reduce_max_sync(kFullWarp, task.any_end);
    return task;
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
        work_.own[i].fetch_whole<kBox, S::kDim>(shared_address(shared_.own[stage][lane_id()][i]),
                                                barrier, mine);
      }
    }
    const unsigned wanted = __ballot_sync(kFullWarp, mine.first < mine.end),
                   done = __ballot_sync(kFullWarp, is_whole);
    int bytes = __popc(done) * S::kOwnTiles * S::Own::kBytes;
#pragma unroll 1
    for (unsigned left = S::kPass == Pass::kQueryGradient ? wanted : wanted & ~done; left;
         left &= left - 1) {
      const int consumer = __ffs(left) - 1;
      const Rows rows = own_rows(stage, consumer);
#pragma unroll 1
      for (int i = 0; i < S::kOwnTiles && !(done >> consumer & 1); ++i) {
        bytes += work_.own[i].fetch<kBox, S::kDim>(shared_address(shared_.own[stage][consumer][i]),
                                                   barrier, rows);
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
        bytes = work_.out.fetch<kBox, S::kDim>(shared_address(shared_.streamed[slot]),
                                               shared_.ring.full[slot], rows);
      }
      shared_.ring.fill(slot, bytes);
    }
  }

  TS_DEVICE void fetch_whole_pair(const Rows& rows) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int slot = shared_.ring.take_empty(at_);
      Barrier& barrier = shared_.ring.full[slot];
      if constexpr (S::kOwnsKeys) {
        if (i == 0) fetch_terms(slot / 2, barrier, rows);
      }
      if (is_elected()) {
        work_.streamed[i].fetch_whole<S::kTile, S::kDim>(shared_address(shared_.streamed[slot]),
                                                         barrier, rows);
        barrier.arrive_expecting(S::Streamed::kBytes);
      }
      __syncwarp();
    }
  }

  TS_DEVICE void fetch_pair(const Rows& rows) {
    if (work_.streamed[0].is_whole<S::kTile>(rows)) return fetch_whole_pair(rows);
#pragma unroll 1
    for (int i = 0; i < 2; ++i) {
      const int slot = shared_.ring.take_empty(at_);
      Barrier& barrier = shared_.ring.full[slot];
      const int bytes = work_.streamed[i].fetch<S::kTile, S::kDim>(
          shared_address(shared_.streamed[slot]), barrier, rows);
      if constexpr (S::kOwnsKeys) {
        if (i == 0) fetch_terms(slot / 2, barrier, rows);
      }
      shared_.ring.fill(slot, bytes);
    }
  }

  TS_DEVICE void fetch_terms(int pair, Barrier& barrier, const Rows& rows) {
    const QueryTerms* const terms = work_.terms + p_.flat_row(rows.b, rows.head, rows.first);
#pragma unroll
    for (int run = 0; run < S::kTile; run += 32) {
      const int i = run + lane_id();
      const bool exists = rows.first + i < rows.end;
      copy_async<8>(shared_address(shared_.notes.terms[pair] + i), &terms[i].divisor, exists);
      copy_async<4>(shared_address(shared_.notes.early[pair] + i), &terms[i].early, exists);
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
