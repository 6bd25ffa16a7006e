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
#include "cuda/attention/sm90/bias_tile.cuh"
#include "cuda/primitives/sm90/wgmma.cuh"

namespace ts::cuda::sm90 {

constexpr int kGroupThreads = 128, kSharedLimit = 227 * 1024;

enum class Pass { kForward, kQueryGradient, kKeyAndValueGradients, kKeyGradient, kValueGradient };

// Of a pair of tiles, the left one is q or k, and the right one v or grad_out. A bias goes through
// a BiasTile if kBiasBytes, the most that an element may have, is not 0.
template <Pass kPassGiven, class VGiven, int kDimGiven, int kConsumersGiven, int kTileGiven,
          int kStagesGiven, int kBiasBytesGiven = 0>
struct PipelineShape {
  using V = VGiven;
  static constexpr Pass kPass = kPassGiven;
  static constexpr int kDim = kDimGiven, kValueDim = V::kHasNarrowValues ? kNarrowValues : kDim;
  static constexpr int kConsumers = kConsumersGiven, kBiasBytes = kBiasBytesGiven;
  static constexpr int kTile = kTileGiven;      // columns per streamed tile
  static constexpr int kStages = kStagesGiven;  // of the own ring

  // A kernel may declare these again.
  static constexpr bool kStreamsRightFirst = false;
  static constexpr bool kWalksBack = false;  // from the last tile to the first
  static constexpr Pages kPages = Pages::kNever;

  static constexpr bool kOwnsKeys = kPass != Pass::kForward && kPass != Pass::kQueryGradient;
  static constexpr bool kSumsBoth = kPass == Pass::kKeyAndValueGradients;
  static constexpr Rowwise kRowwise = kOwnsKeys ? Rowwise::kKeys : Rowwise::kQueries;
  static constexpr int kOwnTiles = kPass == Pass::kForward || kPass == Pass::kValueGradient ? 1 : 2;
  // The tile of a pair that QueryNotes come and go with.
  static constexpr int kNotedTile = kSumsBoth ? 0 : 1;
  using Own = Panels<kBox, kDim>;
  using WarpBias = BiasTile<kTile, kOwnsKeys, kBiasBytes>;
  static constexpr int kOwnBytes = Own::kBytes + (kOwnTiles - 1) * Panels<kBox, kValueDim>::kBytes;

  // As many slots as fit beside the rest. In the forward pass, those for narrow values are smaller.
  // If slots differ, or two tiles are done with together, a pair always has the same two.
  static constexpr int kOddDim = kPass == Pass::kForward ? kValueDim : kDim;
  static constexpr int kEvenBytes = Panels<kTile, kDim>::kBytes,
                       kOddBytes = Panels<kTile, kOddDim>::kBytes;
  static constexpr int kUnitBytes = kOwnBytes + (kPass == Pass::kQueryGradient) * 8 * kBox,
                       kRoom = kSharedLimit - 768 - kStages * kConsumers * kUnitBytes -
                               (kBiasBytes ? 4 * kConsumers * int(sizeof(WarpBias)) : 0);
  static constexpr bool kKeepsPairs = kEvenBytes != kOddBytes || kSumsBoth;
  static constexpr int kFit = kKeepsPairs
                                  ? kRoom / (kEvenBytes + kOddBytes + kOwnsKeys * 12 * kTile) * 2
                                  : kRoom / (kEvenBytes + kOwnsKeys * 12 * kTile);
  static constexpr int kSlots = lesser(kFit, 1024 / kTile);

  static TS_INLINE constexpr int slot_offset(int slot) {
    return kEvenBytes == kOddBytes ? slot * kEvenBytes
                                   : slot / 2 * (kEvenBytes + kOddBytes) + slot % 2 * kEvenBytes;
  }
  static TS_INLINE constexpr int note_of(int slot) { return kKeepsPairs ? slot / 2 : slot; }

  static constexpr int kThreads = (kConsumers + 1) * kGroupThreads;
  // With one consumer, every thread has all the registers that it can name.
  static constexpr int kProducerRegisters = kConsumers == 2 ? 40 : 32,
                       kConsumerRegisters = kConsumers == 2 ? 232 : 160;
};

// What a variant's BiasTile must have room for.
template <class V>
constexpr int kBiasBytesOf = V::kIsFlexible ? 4 : 2 * V::template kHas<Bias>;

// One consumer's part of an item. Rows and columns count from the start of their sequence. In a
// kernel that walks back, spans of columns count from the end of the sequence's last tile.
struct alignas(16) Task {
  int begin, end;          // the item's columns; begin < 0 when no items are left
  int any_begin, any_end;  // those that some row of the unit sees
  int all_begin, all_end;  // those that all its rows see
  int columns, rows;       // of the sequence
  int b, head, row;        // row >= rows if the consumer sits this item out
  int first_row;           // where the sequence starts in the tensor
  int sequence;
  unsigned first_visible;  // under a dense mask, visible_tiles from `begin` on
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
template <class S, bool = S::kPass != Pass::kForward, bool = S::kOwnsKeys>
struct QueryNotes {};

template <class S>
struct QueryNotes<S, true, false> {
  LogSumExp totals[S::kStages][S::kConsumers][kBox];
};

template <class S>
struct QueryNotes<S, true, true> {
  alignas(16) float2 terms[S::note_of(S::kSlots)][S::kTile];
  float early[S::note_of(S::kSlots)][S::kTile];
};

template <class S>
struct Shared {
  char own[S::kStages][S::kConsumers][S::kOwnBytes];
  char streamed[S::slot_offset(S::kSlots)];
  typename S::WarpBias bias[4 * S::kConsumers];
  QueryNotes<S> notes;
  Task tasks[S::kStages][S::kConsumers];
  Ring<S::kStages, S::kConsumers, true> own_ring;
  Ring<S::kSlots, 1, S::kPass != Pass::kForward> ring;

  TS_DEVICE char* own_tile(int stage, int consumer, int i) {
    return own[stage][consumer] + i * S::Own::kBytes;
  }
  TS_DEVICE uint32_t slot(int index) const {
    return shared_address(streamed) + S::slot_offset(index);
  }
};

// A launch's work.
struct Work {
  Operand own[2], streamed[2], out;
  Schedule schedule;
  Divisor group;      // of the heads whose rows may share an item
  int units;          // per item
  unsigned* tickets;  // a counter at 0; null if no thread block has more than two items
  KeyMask key_mask;
  MaskBlocks mask;
  QueryTerms* terms;
};

}  // namespace ts::cuda::sm90
