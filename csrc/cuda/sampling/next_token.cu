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

struct Controls {
  double min_p, repetition, presence, frequency, counts_row, logprobs;
};

struct Penalties {
  const int* counts;  // null for none
  float repetition, presence, frequency;

  TS_DEVICE float apply(float logit, int count) const {
    if (count) logit = logit < 0 ? logit * repetition : logit / repetition;
    return count > 1 ? logit - (presence + frequency * (count >> 1)) : logit;
  }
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
  TS_DEVICE Row(const float* logits, int count, const Penalties& penalties = {})
      : logits_(logits), count_(count), penalties_(penalties) {}

  TS_DEVICE float operator[](int token) const {
    return penalties_.apply(logits_[token], penalties_.counts ? penalties_.counts[token] : 0);
  }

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
      const Item one = item_of(found.token, (*this)[found.token]);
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

  TS_DEVICE float log_sum_exp(float most) const {
    float mine = 0;
    for_each([&](int, float logit) { mine += expf(logit - most); });
    return logf(reduce(mine, [](float a, float b) { return a + b; }));
  }

  template <class Visit>
  TS_DEVICE void for_each(Visit visit) const {
    constexpr int kInFlight = 8;
#pragma unroll 1
    for (int first = threadIdx.x; first < count_; first += kInFlight * kThreads) {
      float logits[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        logits[i] = logits_[min(first + i * kThreads, count_ - 1)];
      if (penalties_.counts) {
#pragma unroll
        for (int i = 0; i < kInFlight; ++i)
          logits[i] =
              penalties_.apply(logits[i], penalties_.counts[min(first + i * kThreads, count_ - 1)]);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kThreads < count_) visit(first + i * kThreads, logits[i]);
      }
    }
  }

 private:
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
  Penalties penalties_;
};

TS_DEVICE int sample(const Row& row, int count, const Extremes& extremes, const Draw& draw,
                     double min_p) {
  // The likeliest token weighs 2^32, so one that is kFarthest powers of two below it weighs 0.
  constexpr float kOne = 0x1p32f, kFarthest = 33, kLargest = 1e38f;
  const float to_log2 = fminf(kLog2e / draw.temperature, kLargest);
  const float to_rank =
      fminf(kOne / fminf(extremes.most - extremes.least, kFarthest / to_log2), kLargest);
  uint64_t last = ~uint64_t{0};  // the rank of the least likely token that is kept
  uint64_t lightest = 0;         // and the least weight
  const auto weighed = [&](int token, float logit) {
    const float gap = extremes.most - logit;
    const uint64_t rank = uint64_t{__float2uint_rz(gap * to_rank)} << kTokenBits | token;
    const uint64_t weight = __float2ull_rn(fast_exp2(-gap * to_log2) * kOne);
    return Item{rank, rank <= last && weight >= lightest ? weight : 0};
  };
  const auto share = [](double part, uint64_t whole) {
    return lesser<uint64_t>(__double2ull_rd(part * whole), whole - 1);
  };

  if (draw.top_k >= 1 && draw.top_k < count) {
    last = row.cross(kRankBits, uint64_t(draw.top_k) - 1,
                     [&](int token, float logit) { return Item{weighed(token, logit).rank, 1}; })
               .rank;
  }
  const bool has_nucleus = draw.top_p < 1;
  uint64_t total = 0;
  if (has_nucleus) {
    total = row.sum(weighed);
    if (total == 0) return -1;
    const uint64_t reach = clamp<uint64_t>(__double2ull_ru(draw.top_p * total), 1, total);
    const Crossing end = row.cross(kRankBits, reach - 1, weighed);
    last = end.rank, total = end.sum;
  }
  if (!has_nucleus || min_p > 0) {
    lightest = __double2ull_ru(fmin(min_p, 1.0) * kOne);
    total = row.sum(weighed);
    if (total == 0) return -1;
  }
  if (has_nucleus)
    return row.cross(kRankBits, share(draw.uniform, total), weighed).rank % (1 << kTokenBits);
  const auto in_token_order = [&](int token, float logit) {
    return Item{uint64_t(token), weighed(token, logit).amount};
  };
  return row.cross(kTokenBits, share(draw.uniform, total), in_token_order).rank;
}

// Writes pairs of a token and its log-probability: the picked one, then the `likeliest`.
TS_DEVICE void report(const Row& row, int picked, int likeliest, float* pairs) {
  const float most = row.extremes().most, log_sum = row.log_sum_exp(most);
  const auto write = [&](int place, int token, float logit) {
    pairs[2 * place] = token;
    pairs[2 * place + 1] = logit - most - log_sum;
  };
  __shared__ int written;
  if (threadIdx.x == 0) write(0, picked, row[picked]), written = 1;
  if (likeliest == 0) return;
  const auto ranked = [&](int token, float logit) {  // the bits of a gap grow with it
    return Item{uint64_t{__float_as_uint(fabsf(most - logit))} << kTokenBits | token, 1};
  };
  const uint64_t last = row.cross(kRankBits, likeliest - 1, ranked).rank;
  row.for_each([&](int token, float logit) {
    if (ranked(token, logit).rank <= last) write(atomicAdd(&written, 1), token, logit);
  });
}

struct Picks {
  const float* logits;
  const Draw* draws;
  const Controls* controls;  // may be null
  int* counts;
  int64_t* tokens;
  float* logprobs;
  int64_t count_rows;
  int vocabulary;
};

__global__ __launch_bounds__(kThreads) void pick(Picks p) {
  const int64_t sequence = blockIdx.x;
  const Draw draw = p.draws[sequence];
  const Controls controls = p.controls ? p.controls[sequence] : Controls{};
  const float* const logits = p.logits + sequence * p.vocabulary;
  const bool has_counts = controls.counts_row >= 1 && controls.counts_row <= p.count_rows;
  int* const counts =
      has_counts ? p.counts + (int64_t(controls.counts_row) - 1) * p.vocabulary : nullptr;
  const Row row(
      logits, p.vocabulary,
      {counts, float(controls.repetition), float(controls.presence), float(controls.frequency)});

  const Extremes extremes = row.extremes();
  const int token = isinf(extremes.most) ? -1
                    : draw.temperature > 0
                        ? sample(row, p.vocabulary, extremes, draw, controls.min_p)
                        : extremes.best;
  __syncthreads();  // the counts have been read
  if (threadIdx.x == 0) {
    p.tokens[sequence] = token;
    if (counts && token >= 0) counts[token] += 2;
  }
  if (controls.logprobs >= 1 && token >= 0) {
    const int likeliest =
        int(fmin(controls.logprobs - 1, double(min(p.vocabulary, TS_MAX_LOGPROBS))));
    report(Row(logits, p.vocabulary), token, likeliest,
           p.logprobs + sequence * 2 * (1 + TS_MAX_LOGPROBS));
  }
}

}  // namespace

void next_token(const TsNextToken& c, const Launcher& launch) {
  const Picks picks{static_cast<const float*>(c.logits.data),
                    static_cast<const Draw*>(c.draws.data),
                    present(c.controls) ? static_cast<const Controls*>(c.controls.data) : nullptr,
                    static_cast<int*>(c.counts.data),
                    static_cast<int64_t*>(c.tokens.data),
                    static_cast<float*>(c.logprobs.data),
                    c.counts.shape[0],
                    int(c.logits.shape[1])};
  launch(pick, c.logits.shape[0], kThreads, 0, picks);
}

}  // namespace ts::cuda
