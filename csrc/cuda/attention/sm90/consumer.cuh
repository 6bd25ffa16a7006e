// A consumer warpgroup's side of the pipeline.
#pragma once

#include "cuda/attention/sm90/producer.cuh"
#include "cuda/attention/sm90/wgmma_float32.cuh"

namespace ts::cuda::sm90 {

// A site whose bias has come through shared memory, if the kernel has room for that.
template <class S, class Scores>
struct PipelineSite : PatchSite<Scores, S::kOwnsKeys> {
  const typename S::WarpBias& tile;

  TS_DEVICE void apply_bias(const View& bias, Scores& scores) const {
    if constexpr (S::kBiasBytes) {
      tile.add_to(scores, bias, this->at);
    } else {
      PatchSite<Scores, S::kOwnsKeys>::apply_bias(bias, scores);
    }
  }
};

template <class S>
class Consumer {
 public:
  static constexpr int kNoSlot = -1;

  const int index;
  int stage;

  TS_DEVICE Consumer(Shared<S>& shared, int index) : index(index), shared_(shared) {
    if (S::kTakesTurns && index == S::kConsumers - 1) end_turn();
  }

  // False when no work is left.
  TS_DEVICE bool take_task() {
    stage = shared_.own_ring.take_full(own_at_);
    return uniform(task().begin) >= 0;
  }

  TS_DEVICE void release_task() { shared_.own_ring.release(stage); }

  TS_DEVICE const Task& task() const { return shared_.tasks[stage][index]; }
  TS_DEVICE int warp_offset() const { return threadIdx.x / 32 % 4 * 16; }
  TS_DEVICE Descriptor<kBox, S::kDim> own_left() const {
    return {shared_address(shared_.own_tile(stage, index, 0))};
  }
  TS_DEVICE Descriptor<kBox, S::kValueDim> own_right() const {
    return {shared_address(shared_.own_tile(stage, index, 1))};
  }

  TS_DEVICE Walk<S> walk(const AttentionProblem& p, const Work& work) const {
    return {p, work, shared_.tasks[stage]};
  }

  // Where this warp's scores for the tile at `column` lie.
  TS_DEVICE Patch patch(int head, int column) const {
    const Task& t = task();
    return {t.b, head, t.row + warp_offset(), t.rows, column, t.columns};
  }

  // Starts fetching the bias and the mask of the next site. The last one's must have been applied.
  TS_DEVICE void prepare_site(const AttentionProblem& p, const Work& work, int head, int column) {
    mask_words_ = {work.mask, patch(head, column), S::V::template uses<DenseMask>(p)};
    if constexpr (S::kBiasBytes) {
      if (S::V::template uses<Bias>(p)) bias_tile().fetch(p.bias, patch(head, column));
    }
  }

  template <class Scores>
  TS_DEVICE PipelineSite<S, Scores> site(int head, int column) const {
    return {{patch(head, column), mask_words_}, bias_tile()};
  }

  TS_DEVICE int take_tile() { return shared_.ring.take_full(at_); }
  TS_DEVICE void release(int slot) { shared_.ring.release(slot); }
  TS_DEVICE Descriptor<S::kTile, S::kDim> left(int slot) const { return {shared_.slot(slot)}; }
  TS_DEVICE Descriptor<S::kTile, S::kValueDim> right(int slot) const {
    return {shared_.slot(slot)};
  }

  // Lets the tiles go by that start before `step`.
  TS_DEVICE void pass(Walk<S>& walk, int step = kShortLength) {
    for (; walk.step < min(step, walk.end); walk.advance()) {
      release(take_tile());
      release(take_tile());
      begin_turn();
      end_turn();
    }
  }

  // Consumers start their products in turn, so that one's run while the others' weights are made.
  TS_DEVICE void begin_turn() {
    if (S::kTakesTurns) sync_group(1 + index, 2 * kGroupThreads);
  }
  TS_DEVICE void end_turn() {
    if (S::kTakesTurns) signal_group(index + 1 == S::kConsumers ? 1 : 2 + index, 2 * kGroupThreads);
  }

  // Writes this warp's rows of `sums`, as Fragment::store does. Halves go by way of own tile i.
  template <class T, int kWidth, class Factor>
  TS_DEVICE void store(Fragment<T, 1, kWidth>& sums, int i, const View& to, int size,
                       Factor factor) const {
    const Task& t = task();
    const int row = t.row + warp_offset();
    char* const first = to.at(unsigned(t.b), unsigned(t.head), unsigned(t.first_row + row));
    if constexpr (kIsFloat32<T>) {
      store_floats(sums, first, to.row, t.rows - row, size, factor);
    } else {
      char* const staging = shared_.own_tile(stage, index, i) + warp_offset() * S::Own::kPitch;
      sums.template store<typename S::Own>(first, to.row, t.rows - row, size, staging, factor);
    }
  }

  // Ends this warp's rows of the forward pass.
  template <class Softmax>
  TS_DEVICE void store_result(const AttentionProblem& p, Softmax& softmax) const {
    const Task& t = task();
    if (uniform(t.row >= t.rows)) return;
    store(softmax.values, 0, p.out, p.v_dim, [&](int r) {
      const unsigned query = t.row + warp_offset() + softmax.values.row(r);
      return p.finish_row(unsigned(t.b), unsigned(t.head), t.first_row + query, softmax.total(r),
                          t.is_out_of_range, lane_id() % 4 == 0 && query < t.rows);
    });
  }

  TS_DEVICE const QueryNotes<S>& notes() const { return shared_.notes; }

 private:
  TS_DEVICE auto& bias_tile() const { return shared_.bias[4 * index + threadIdx.x / 32 % 4]; }

  Shared<S>& shared_;
  typename decltype(Shared<S>::own_ring)::Cursor own_at_;
  typename decltype(Shared<S>::ring)::Cursor at_;
  MaskWords<S::kTile> mask_words_;
};

// An own tile as the left operand of many products: in registers, or left where it is.
template <bool kInRegisters, int kDim>
TS_DEVICE auto left_operand(Descriptor<kBox, kDim> tile) {
  if constexpr (kInRegisters) {
    Packed<kDim> rows;
    rows.load(tile);
    return rows;
  } else {
    return tile;
  }
}

// ptxas 13.0 gives away the registers of a left operand after a loop's last product with it, as if
// the loop did not come round again. A use after the loop, which never runs, prevents that.
template <class Left>
TS_DEVICE void keep_to_here(const Left& left, const Work& work) {
  if constexpr (sizeof(Left) > sizeof(uint32_t)) {
    if (work.units > 0) return;
    for (const auto& block : left.blocks) store_matrices(0, block);
  }
}

template <int kDim, bool kHoldsHigh>
TS_DEVICE void keep_to_here(const LeftParts<kDim, kHoldsHigh>& left, const Work& work) {
  if constexpr (kHoldsHigh) keep_to_here(left.high, work);
}

}  // namespace ts::cuda::sm90
