// Picks each sequence's next token from its logits, as onnx_ops/generation/sampling.py does on the
// host.
//
// One thread block per sequence. Nothing is sorted: top-k, top-p and the draw each ask where a
// running sum over some order of the tokens passes a target, and histograms answer that 11 bits at
// a time. Weights are integers, so their sums do not depend on the order of the additions. Bound by
// the latency of the L2 cache.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "core/ops/next_token.h"
#include "cuda/primitives/ptx.cuh"
#include "cuda/runtime/launch.h"

namespace ts::cuda {
namespace {

constexpr int kThreads = 1024, kDigitBits = 11, kBins = 1 << kDigitBits, kEach = kBins / kThreads;
constexpr int kRankBits = 32 + kTokenBits;

struct Draw {
  double temperature, top_k, top_p, uniform;
};

struct Extremes {
  float most, least;  // `most` is inf if a logit is NaN; `least` ignores -inf
  int best;           // the first token with the most
};

struct Item {
  uint64_t rank, amount;
};

struct Crossing {
  uint64_t rank, sum;  // of the item that passes the target, and of all up to and including it
};

struct Bin {
  uint32_t digit, token;  // one of those in it
  uint64_t start, end;    // the running sum before it and after it
};

using Scan = cub::BlockScan<uint64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

struct Histogram {
  uint32_t low[kBins], high[kBins], latest[kBins];  // the halves of a bin's sum, and its last token
  Scan::TempStorage scan;
  Bin found;
};
__shared__ Histogram histogram;

class Row {
 public:
  TS_DEVICE Row(const float* logits, int count) : logits_(logits), count_(count) {}

  TS_DEVICE Extremes extremes() const {
    Extremes mine{-kInf, kInf, 0};
    for_each([&](int token, float logit) {
      if (logit != logit) logit = kInf;
      if (logit > mine.most) mine.most = logit, mine.best = token;
      if (logit > -kInf) mine.least = fminf(mine.least, logit);
    });
    return reduce(mine, [](const Extremes& a, const Extremes& b) {
      const bool first = a.most > b.most || (a.most == b.most && a.best < b.best);
      return Extremes{first ? a.most : b.most, fminf(a.least, b.least), first ? a.best : b.best};
    });
  }

  // Adds up item(token, logit).amount in the order of rank, until the sum exceeds `target`. Ranks
  // differ, and have at most `bits` bits. The whole sum must exceed the target.
  template <class ItemOf>
  TS_DEVICE Crossing cross(int bits, uint64_t target, ItemOf item_of) const {
    uint32_t *const low = histogram.low, *const high = histogram.high,
                    *const latest = histogram.latest;
    Bin& found = histogram.found;
    uint64_t prefix = 0, before = 0;
#pragma unroll 1
    for (int shift = (bits - 1) / kDigitBits * kDigitBits;; shift -= kDigitBits) {
      for (int bin = threadIdx.x; bin < kBins; bin += kThreads)
        low[bin] = high[bin] = latest[bin] = 0;
      __syncthreads();
      for_each([&](int token, float logit) {
        const Item item = item_of(token, logit);
        if (item.amount == 0 || item.rank >> shift >> kDigitBits != prefix) return;
        const uint32_t bin = (item.rank >> shift) % kBins, part = item.amount;
        const uint32_t carry = (item.amount >> 32) + (atomicAdd(low + bin, part) + part < part);
        if (carry) atomicAdd(high + bin, carry);
        atomicMax(latest + bin, token);
      });
      __syncthreads();
      uint64_t amounts[kEach], sums[kEach];
      for (int i = 0; i < kEach; ++i)
        amounts[i] = uint64_t{high[threadIdx.x * kEach + i]} << 32 | low[threadIdx.x * kEach + i];
      Scan(histogram.scan).ExclusiveSum(amounts, sums);
      for (int i = 0; i < kEach; ++i) {
        const uint64_t start = before + sums[i], end = start + amounts[i];
        if (start <= target && target < end)
          found = {threadIdx.x * kEach + i, latest[threadIdx.x * kEach + i], start, end};
      }
      __syncthreads();
      // A bin soon holds a single item, at the latest after the last digit.
      const Item one = item_of(found.token, logits_[found.token]);
      if (shift == 0 || one.amount == found.end - found.start) return {one.rank, found.end};
      prefix = prefix * kBins + found.digit;
      before = found.start;
    }
  }

  template <class ItemOf>
  TS_DEVICE uint64_t sum(ItemOf item_of) const {
    uint64_t mine = 0;
    for_each([&](int token, float logit) { mine += item_of(token, logit).amount; });
    return reduce(mine, [](uint64_t a, uint64_t b) { return a + b; });
  }

 private:
  template <class Visit>
  TS_DEVICE void for_each(Visit visit) const {
    constexpr int kInFlight = 8;
#pragma unroll 1
    for (int first = threadIdx.x; first < count_; first += kInFlight * kThreads) {
      float logits[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        logits[i] = logits_[min(first + i * kThreads, count_ - 1)];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kThreads < count_) visit(first + i * kThreads, logits[i]);
      }
    }
  }

  // Every thread gets the result.
  template <class Value, class Join>
  static TS_DEVICE Value reduce(Value mine, Join join) {
    using Reduce = cub::BlockReduce<Value, kThreads>;
    __shared__ typename Reduce::TempStorage storage;
    __shared__ Value all;
    const Value joined = Reduce(storage).Reduce(mine, join);
    if (threadIdx.x == 0) all = joined;
    __syncthreads();
    return all;
  }

  const float* logits_;
  int count_;
};

TS_DEVICE int sample(const Row& row, int count, const Extremes& extremes, const Draw& draw) {
  // The likeliest token weighs 2^32, so one that is kFarthest powers of two below it weighs 0.
  constexpr float kOne = 0x1p32f, kFarthest = 33, kLargest = 1e38f;
  const float to_log2 = fminf(kLog2e / draw.temperature, kLargest);
  const float to_rank =
      fminf(kOne / fminf(extremes.most - extremes.least, kFarthest / to_log2), kLargest);
  uint64_t last = ~uint64_t{0};  // the rank of the least likely token that is kept
  const auto weighed = [&](int token, float logit) {
    const float gap = extremes.most - logit;
    const uint64_t rank = uint64_t{__float2uint_rz(gap * to_rank)} << kTokenBits | token;
    return Item{rank, rank <= last ? __float2ull_rn(fast_exp2(-gap * to_log2) * kOne) : 0};
  };
  const auto share = [](double part, uint64_t whole) {
    return lesser<uint64_t>(__double2ull_rd(part * whole), whole - 1);
  };

  if (draw.top_k >= 1 && draw.top_k < count) {
    last = row.cross(kRankBits, uint64_t(draw.top_k) - 1,
                     [&](int token, float logit) { return Item{weighed(token, logit).rank, 1}; })
               .rank;
  }
  uint64_t total = row.sum(weighed);
  if (total == 0) return -1;
  if (!(draw.top_p < 1)) {
    return row
        .cross(kTokenBits, share(draw.uniform, total),
               [&](int token, float logit) {
                 return Item{uint64_t(token), weighed(token, logit).amount};
               })
        .rank;
  }
  const uint64_t reach = clamp<uint64_t>(__double2ull_ru(draw.top_p * total), 1, total);
  total = row.cross(kRankBits, reach - 1, weighed).sum;
  return row.cross(kRankBits, share(draw.uniform, total), weighed).rank % (1 << kTokenBits);
}

__global__ __launch_bounds__(kThreads) void pick(const float* logits, int count, const Draw* draws,
                                                 int64_t* tokens) {
  const Row row(logits + int64_t{blockIdx.x} * count, count);
  const Draw draw = draws[blockIdx.x];
  const Extremes extremes = row.extremes();
  const int token = isinf(extremes.most)   ? -1
                    : draw.temperature > 0 ? sample(row, count, extremes, draw)
                                           : extremes.best;
  if (threadIdx.x == 0) tokens[blockIdx.x] = token;
}

}  // namespace

void next_token(const TsNextToken& c, const Launcher& launch) {
  launch(pick, c.logits.shape[0], kThreads, 0, static_cast<const float*>(c.logits.data),
         int(c.logits.shape[1]), static_cast<const Draw*>(c.draws.data),
         static_cast<int64_t*>(c.tokens.data));
}

}  // namespace ts::cuda
