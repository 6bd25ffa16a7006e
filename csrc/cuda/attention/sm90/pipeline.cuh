// What the warps of a Hopper attention kernel share. There is one thread block per multiprocessor,
// for the whole launch.
//
// One warp, the producer, takes items of work and fetches their tiles. An item is up to one unit of
// 64 rows for each consumer warpgroup, all of which read the same streamed tiles. Two rings in
// shared memory join them:
//
//   own        for each consumer, a Task and the tiles of its rows
//   streamed   tiles of the columns, in pairs: k and v, or q and grad_out
//
// Every consumer takes and releases every slot, also those that it has no use for.
#pragma once

#include "cuda/attention/common/key_mask.cuh"
#include "cuda/attention/common/query_terms.cuh"
#include "cuda/attention/common/schedule.cuh"
#include "cuda/attention/common/variants.cuh"
#include "cuda/attention/sm90/operand.cuh"

namespace ts::cuda::sm90 {

constexpr int kGroupThreads = 128, kSharedLimit = 227 * 1024;

enum class Pass { kForward, kQueryGradient, kKeyGradient };

template <Pass kPassGiven, int kDimGiven, int kConsumersGiven, int kTileGiven, int kStagesGiven>
struct PipelineShape {
  static constexpr Pass kPass = kPassGiven;
  static constexpr int kDim = kDimGiven, kConsumers = kConsumersGiven;
  static constexpr int kTile = kTileGiven;      // columns per streamed tile
  static constexpr int kStages = kStagesGiven;  // of the own ring

  static constexpr bool kOwnsKeys = kPass == Pass::kKeyGradient;
  static constexpr Rowwise kRowwise = kOwnsKeys ? Rowwise::kKeys : Rowwise::kQueries;
  static constexpr int kOwnTiles = kPass == Pass::kForward ? 1 : 2;
  using Own = Panels<kBox, kDim>;
  using Streamed = Panels<kTile, kDim>;
  // As many slots as fit beside the tasks and barriers. Either kind may carry QueryNotes.
  static constexpr int kUnitBytes =
                           kOwnTiles * Own::kBytes + (kPass == Pass::kQueryGradient) * 8 * kBox,
                       kSlotBytes = Streamed::kBytes + kOwnsKeys * 6 * kTile;
  static constexpr int kFit = (kSharedLimit - 768 - kStages * kConsumers * kUnitBytes) / kSlotBytes;
  static constexpr int kSlots = lesser(kOwnsKeys ? kFit / 2 * 2 : kFit, 1024 / kTile);

  static constexpr int kThreads = (kConsumers + 1) * kGroupThreads;
  // With one consumer, every thread has all the registers that it can name.
  static constexpr int kProducerRegisters = kConsumers == 2 ? 40 : 32,
                       kConsumerRegisters = kConsumers == 2 ? 232 : 160;
};

// One consumer's part of an item. Rows and columns count from the start of their sequence.
struct alignas(16) Task {
  int begin, end;          // the item's columns; begin < 0 when no items are left
  int any_begin, any_end;  // those that some row of the unit sees
  int all_begin, all_end;  // those that all its rows see
  int columns, rows;       // of the sequence
  int b, head, row;        // row >= rows if the consumer sits this item out
  int first_row;           // where the sequence starts in the tensor
  int sequence;
  bool is_out_of_range;
};

// The first kWriters lanes of the producer arrive for a slot that is full. One lane of a reading
// warp arrives for the warp, or with kEveryLane each for itself. That is for slots that lanes read
// with loads of their own, since compute-sanitizer can follow no ordering through another lane.
template <int kSlots, int kWriters, bool kEveryLane>
struct Ring {
  Barrier full[kSlots], empty[kSlots];

  TS_DEVICE void set_up(int reading_warps) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      full[slot].set_up(kWriters);
      empty[slot].set_up(reading_warps * (kEveryLane ? 32 : 1));
    }
  }

  // Where one reader or the writer has got to.
  struct Cursor {
    int slot = 0, lap = 0;

    TS_DEVICE int next() {
      const int taken = slot;
      if (++slot == kSlots) slot = 0, lap ^= 1;
      return taken;
    }
  };

  TS_DEVICE int take_empty(Cursor& at) {
    empty[at.slot].wait(at.lap ^ 1);
    return at.next();
  }

  TS_DEVICE int take_full(Cursor& at) {
    full[at.slot].wait(at.lap);
    return at.next();
  }

  // Both are called by whole warps.
  TS_DEVICE void fill(int slot, int bytes) {
    __syncwarp();
    if (kWriters == 1 ? is_elected() : lane_id() < kWriters)
      full[slot].arrive_expecting(kWriters == 1 || lane_id() == 0 ? bytes : 0);
    __syncwarp();
  }

  TS_DEVICE void release(int slot) {
    if (kEveryLane || is_elected()) empty[slot].arrive();
    __syncwarp();
  }
};

// What the backward pass needs of each query, beside its tiles.
template <class S, Pass = S::kPass>
struct QueryNotes {};

template <class S>
struct QueryNotes<S, Pass::kQueryGradient> {
  LogSumExp totals[S::kStages][S::kConsumers][kBox];
};

template <class S>
struct QueryNotes<S, Pass::kKeyGradient> {
  alignas(16) float2 terms[S::kSlots / 2][S::kTile];
  float early[S::kSlots / 2][S::kTile];
};

template <class S>
struct Shared {
  char own[S::kStages][S::kConsumers][S::kOwnTiles][S::Own::kBytes];
  char streamed[S::kSlots][S::Streamed::kBytes];
  QueryNotes<S> notes;
  Task tasks[S::kStages][S::kConsumers];
  Ring<S::kStages, S::kConsumers, true> own_ring;
  Ring<S::kSlots, 1, S::kPass != Pass::kForward> ring;
};

// A launch's work.
struct Work {
  Operand own[2], streamed[2], out;
  Schedule schedule;
  Divisor group;      // of the heads whose rows may share an item
  int units;          // per item
  unsigned* tickets;  // a counter at 0; null if no thread block has more than two items
  KeyMask key_mask;
  QueryTerms* terms;
};

// The streamed tiles of an item, in order. An owner of keys takes each run of queries from all the
// heads that share them, so that items which start together read the same memory at the same time.
template <class S>
struct Walk {
  KeyBits kept;
  int end, heads, column, head = 0;

  TS_DEVICE Walk(const AttentionProblem& p, const Work& work, int b, int begin, int end)
      : kept(S::kOwnsKeys ? KeyMask{} : work.key_mask, b),
        end(end),
        heads(S::kOwnsKeys ? p.group : 1),
        column(kept.next_tile<S::kTile>(begin, end)) {}

  TS_DEVICE void advance() {
    if (S::kOwnsKeys && ++head < heads) return;
    head = 0;
    column = kept.next_tile<S::kTile>(column + S::kTile, end);
  }
};

}  // namespace ts::cuda::sm90
