// A consumer's task in any run of the backward pass, apart from its matrix products.
#pragma once

#include "cuda/attention/common/score_gradients.cuh"
#include "cuda/attention/sm90/consumer.cuh"

namespace ts::cuda::sm90 {

template <class T, class S>
class GradientTask {
  using V = typename S::V;
  static constexpr bool kOwnsKeys = S::kOwnsKeys;

 public:
  using Gradients = ScoreGradients<T, 1, S::kTile, V, kOwnsKeys>;

  // A streamed tile.
  struct Place {
    int column, head, note;
    bool is_cut, has_early;
  };

  TS_DEVICE GradientTask(const GradientProblem& g, const Work& work, Consumer<S>& consumer)
      : g_(g),
        p_(g.forward),
        work_(work),
        consumer_(consumer),
        task_(consumer.task()),
        any_end_(uniform(task_.any_end)),
        walk_(consumer.walk(p_, work)) {}

  // Goes to the first tile that the task's rows see. `grad_out` is own tile 1, as a left operand.
  template <class Left>
  TS_DEVICE void start(const Left& grad_out) {
    if constexpr (!kOwnsKeys) find_terms(grad_out);
    has_early_row_ = __any_sync(kFullWarp, terms_[0].early != 0.f || terms_[1].early != 0.f);
    consumer_.pass(walk_, uniform(task_.any_begin) - S::kTile + 1);
    first_stream_ = V::template uses<Dropping>(p_) ? p_.dropout_stream(task_.sequence, 0) : 0;
    prepare_site();
  }

  TS_DEVICE bool has_tiles() const { return walk_.step < any_end_; }

  // Steps over the pair of tiles whose notes came with `slot`, and says where that lies.
  TS_DEVICE Place advance(int slot) {
    const int column = walk_.column();
    // Read again for each tile, since three consumers have not a register to spare.
    const bool is_cut =
        uniform(walk_.step < task_.all_begin || walk_.step + S::kTile > task_.all_end);
    Place place{column, head(), S::note_of(slot), is_cut, kIsFloat32<T> || has_early_row_};
    walk_.advance();
    if constexpr (kOwnsKeys && !kIsFloat32<T>) {
      bool any = false;
#pragma unroll
      for (int run = 0; run < S::kTile; run += 32)
        any |= consumer_.notes().early[place.note][run + lane_id()] != 0.f;
      place.has_early = __any_sync(kFullWarp, any);
    }
    return place;
  }

  // Modifies and masks q . k.
  TS_DEVICE void to_scores(Gradients& tile, const Place& place) const {
    tile.modify(p_, consumer_.template site<typename Gradients::Weights>(place.head, place.column));
    prepare_site();
    walk_.kept.hide(tile.weights, place.column);
    if (place.is_cut)
      tile.weights.keep_band(kOwnsKeys ? p_.band.transposed() : p_.band, patch(place));
    if (!place.has_early) return;
    tile.weights.for_each([&](float& s, int r, int i) {
      if constexpr (kOwnsKeys) {
        s -= consumer_.notes().early[place.note][tile.weights.column(i)];
      } else {
        s -= terms_[r].early;
      }
    });
  }

  // Turns the scores and the other dot products into P and dS.
  TS_DEVICE void to_gradients(Gradients& tile, const Place& place) const {
    tile.differentiate(g_, patch(place), first_stream_ + place.head,
                       V::template kHas<Bias> ? kept_rows() : 0, terms_at(place));
  }

  // P alone.
  TS_DEVICE void to_weights(Gradients& tile, const Place& place) const {
    tile.weigh(p_, patch(place), first_stream_ + place.head, terms_at(place));
  }

  // Writes those gradients that the run sums, and lets the item's other tiles go by.
  template <class Sums>
  TS_DEVICE void finish(Sums& grad_own, [[maybe_unused]] Sums& grad_v) {
    if (uniform(task_.row < task_.rows)) {
      const uint32_t kept = kept_rows();
      const auto store = [&](Sums& sums, int i, const View& to, int size, float factor) {
        consumer_.store(sums, i, to, size,
                        [&](int r) { return kept >> Sums::row(r) & 1 ? factor : 0.f; });
      };
      if constexpr (S::kPass != Pass::kValueGradient)
        store(grad_own, 0, kOwnsKeys ? g_.grad_k : g_.grad_q, p_.dim, p_.scale * p_.dropout.gain);
      if constexpr (kOwnsKeys && S::kPass != Pass::kKeyGradient)
        store(grad_v, S::kOwnTiles - 1, g_.grad_v, p_.v_dim, p_.dropout.gain);
    }
    consumer_.pass(walk_);
  }

 private:
  // A hidden key that the warp owns is computed like any other, and its gradients discarded.
  TS_DEVICE uint32_t kept_rows() const {
    const int row = task_.row + consumer_.warp_offset(), count = clamp(task_.rows - row, 0, 16);
    if (count == 0 || task_.any_end == 0) return 0;
    return (1 << count) - 1 &
           KeyBits(kOwnsKeys ? work_.key_mask : KeyMask{}, task_.b).from<16>(row);
  }

  // The query head of the walk's tile.
  TS_DEVICE int head() const {
    return kOwnsKeys ? task_.head * walk_.heads + walk_.head : task_.head;
  }
  TS_DEVICE Patch patch(const Place& place) const {
    return consumer_.patch(place.head, place.column);
  }

  TS_DEVICE void prepare_site() const {
    if (has_tiles()) consumer_.prepare_site(p_, work_, head(), walk_.column());
  }

  TS_DEVICE auto terms_at(const Place& place) const {
    return [this, note = place.note](int r, int i) {
      if constexpr (kOwnsKeys) {
        return consumer_.notes().terms[note][Gradients::Weights::column(i)];
      } else {
        return float2{terms_[r].divisor, terms_[r].mean};
      }
    };
  }

  // Works out the terms of this thread's two queries, and saves them for the second run.
  template <class Left>
  TS_DEVICE void find_terms(const Left& grad_out) {
    int mine = 0;
#pragma unroll 1
    for (int other = 0; other < S::kConsumers; ++other) {
      const int slot = consumer_.take_tile();
      if (other == consumer_.index) {
        mine = slot;
      } else {
        consumer_.release(slot);
      }
    }
    if (uniform(task_.row >= task_.rows)) return consumer_.release(mine);

    Fragment<T, 1, kBox> dots;
    begin_products();
    start_dots(dots, grad_out, consumer_.right(mine));
    commit_products();
    wait_for_products<0>(dots);
    consumer_.release(mine);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = consumer_.warp_offset() + dots.row(r);
      float diagonal = 0.f;
#pragma unroll
      for (int warp = 0; warp < 4; ++warp) {
        const int i = 4 * warp + 2 * r;
        if (consumer_.warp_offset() == 16 * warp) diagonal = row % 2 ? dots(r, i + 1) : dots(r, i);
      }
      const LogSumExp total = consumer_.notes().totals[consumer_.stage][consumer_.index][row];
      const unsigned query = task_.first_row + task_.row + row, b = task_.b, head = task_.head;
      const bool exists = task_.row + row < task_.rows, saves = exists && lane_id() % 4 == 0;
      const float dot = __shfl_sync(kFullWarp, diagonal, row % 8 / 2, 4);
      terms_[r] =
          terms_of<T>(p_, total, exists ? g_.start_row(b, head, query, total, dot, saves) : 0.f);
      if (saves) work_.terms[p_.flat_row(b, head, query)] = terms_[r];
    }
  }

  const GradientProblem& g_;
  const AttentionProblem& p_;
  const Work& work_;
  Consumer<S>& consumer_;
  const Task& task_;
  const int any_end_;
  Walk<S> walk_;
  QueryTerms terms_[2] = {};
  bool has_early_row_;
  uint64_t first_stream_;
};

}  // namespace ts::cuda::sm90
