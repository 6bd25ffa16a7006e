// grad_q's float32 sums in the one-pass backward kernel, and the order in which they are added to.
//
// A sum is 64 queries by 64 columns, laid out as a consumer holds it. The blocks of keys that see
// its queries add to it one after the other, lowest first, so the result repeats bit for bit.
#pragma once

#include "cuda/attention/common/query_terms.cuh"
#include "cuda/attention/sm90/wgmma.cuh"

namespace ts::cuda::sm90 {

struct QuerySum {
  float4 fours[kBox / 8][128];  // by group of 8 columns and by thread
};

struct QuerySums {
  static constexpr int kDim = 128, kPerTile = kDim / kBox;
  QuerySum* sums;   // [batch, head, tile of queries, kPerTile]
  unsigned* turns;  // for each, 1 + the last block of keys that has added to it, or 0
  int tiles;        // per head
};

// Works out the terms of every query, and makes room for sums that nobody has added to.
QuerySums start_query_sums(const GradientProblem& g, QueryTerms* terms, const Launcher& launch);
// Writes grad_q.
void finish_query_sums(const GradientProblem& g, const QuerySums& sums, const Launcher& launch);

// Takes a consumer's addends through shared memory to a thread that waits for their turn.
class Outbox {
 public:
  struct Label {
    int sum, key_block;  // sum < 0 closes the outbox
    bool is_first;       // of the blocks that add to this sum
  };

  TS_DEVICE void set_up() {
    full_.set_up(128);
    empty_.set_up(1);
  }

  // For the whole warpgroup. `lap` counts its posts.
  TS_DEVICE void post(Accumulators<1, kBox>& addend, const Label& label, int& lap) {
    empty_.wait(++lap & 1);
#pragma unroll
    for (int n = 0; n < kBox / 8; ++n) {
      const float* const x = addend.blocks[0][n];
      addend_.fours[n][threadIdx.x % 128] = {x[0], x[1], x[2], x[3]};
    }
    if (threadIdx.x % 128 == 0) label_ = label;
    publish_to_async_units();
    full_.arrive();
  }

  TS_DEVICE void close(int lap) {
    Accumulators<1, kBox> nothing;
    post(nothing, {-1}, lap);
  }

  // For one thread.
  TS_DEVICE void deliver_all(const QuerySums& to) {
#pragma unroll 1
    for (int lap = 0;; lap ^= 1) {
      full_.wait(lap);
      const Label label = label_;
      if (label.sum < 0) return;
#if TS_X == 0
      while (!label.is_first && load_acquire(to.turns + label.sum) != label.key_block) continue;
      order_async_units();
#elif TS_X == 1
      while (!label.is_first && *(volatile unsigned*)(to.turns + label.sum) != label.key_block) continue;
#endif
#if TS_X != 3
      send_floats(to.sums + label.sum, shared_address(&addend_), sizeof addend_, !label.is_first);
      wait_until_sends_are_read();
#endif
      empty_.arrive();
#if TS_X == 0
      wait_for_sends<0>();
      order_async_units();
      store_release(to.turns + label.sum, label.key_block + 1);
#else
#if TS_X == 1
      wait_for_sends<0>();
#endif
      *(volatile unsigned*)(to.turns + label.sum) = label.key_block + 1;
#endif
    }
  }

 private:
  QuerySum addend_;
  Label label_;
  Barrier full_, empty_;
};

}  // namespace ts::cuda::sm90
