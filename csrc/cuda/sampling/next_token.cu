// Picks each sequence's next token from its logits, as onnx_ops/generation/sampling.py does on the
// host.
//
// One thread block per sequence, or on Hopper a cluster that divides the tokens. Nothing is sorted:
// top-k, top-p and the draw each ask where a running sum over some order of the tokens passes a
// target, and histograms answer that 11 bits at a time. Weights are integers, so their sums do not
// depend on the order of the additions. Bound by the latency of the L2 cache.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/util_ptx.cuh>

#include "core/ops/next_token.h"
#include "cuda/primitives/ptx.cuh"
#include "cuda/runtime/launch.h"

namespace ts::cuda {
namespace {

constexpr int kThreads = 1024, kDigitBits = 11, kBins = 1 << kDigitBits, kEach = kBins / kThreads;
constexpr int kLeastTokens = 4096;  // for each thread block of a cluster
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

struct Total {
  uint64_t amount;
  uint32_t latest;
};

struct Histogram {
  uint32_t low[kBins], high[kBins], latest[kBins];  // the halves of a bin's sum, and its last token
  Total merged[kBins / 2];  // a cluster's totals, for the bins that this thread block sees to
  Scan::TempStorage scan;
  Bin found;
};
__shared__ Histogram histogram;

TS_DEVICE Total total_in(const Histogram& counted, int bin) {
  return {uint64_t{counted.high[bin]} << 32 | counted.low[bin], counted.latest[bin]};
}

// Its methods are for the whole cluster, in which every thread gets the same results.
class Row {
 public:
  TS_DEVICE Row(const float* logits, int count, int cluster = 1, const Penalties& penalties = {})
      : logits_(logits),
        cluster_(cluster),
        begin_(count * rank() / cluster),
        end_(count * (rank() + 1) / cluster),
        penalties_(penalties) {}

  TS_DEVICE int rank() const { return blockIdx.x & cluster_ - 1; }
  TS_DEVICE void sync() const { cluster_ > 1 ? sync_cluster() : __syncthreads(); }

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
      merge_histograms();
      Total totals[kEach];
      uint64_t amounts[kEach], sums[kEach];
      for (int i = 0; i < kEach; ++i) {
        totals[i] = total_of(threadIdx.x * kEach + i);
        amounts[i] = totals[i].amount;
      }
      Scan(histogram.scan).ExclusiveSum(amounts, sums);
      for (int i = 0; i < kEach; ++i) {
        const uint64_t start = before + sums[i], end = start + amounts[i];
        if (start <= target && target < end)
          found = {threadIdx.x * kEach + i, totals[i].latest, start, end};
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

  // This thread block's tokens.
  template <class Visit>
  TS_DEVICE void for_each(Visit visit) const {
    constexpr int kInFlight = 8;
#pragma unroll 1
    for (int first = begin_ + threadIdx.x; first < end_; first += kInFlight * kThreads) {
      float logits[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) logits[i] = logits_[min(first + i * kThreads, end_ - 1)];
      if (penalties_.counts) {
#pragma unroll
        for (int i = 0; i < kInFlight; ++i)
          logits[i] =
              penalties_.apply(logits[i], penalties_.counts[min(first + i * kThreads, end_ - 1)]);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kThreads < end_) visit(first + i * kThreads, logits[i]);
      }
    }
  }

 private:
  // Each thread block adds up some of the bins.
  TS_DEVICE void merge_histograms() const {
    sync();
    if (cluster_ == 1) return;
    if (const int bins = kBins / cluster_; threadIdx.x < bins) {
      Total all{};
#pragma unroll 4
      for (int other = 0; other < cluster_; ++other) {
        const Total one = total_in(*in_block(&histogram, other), rank() * bins + threadIdx.x);
        all = {all.amount + one.amount, max(all.latest, one.latest)};
      }
      histogram.merged[threadIdx.x] = all;
    }
    sync_cluster();
  }

  TS_DEVICE Total total_of(int bin) const {
    if (cluster_ == 1) return total_in(histogram, bin);
    const int bins = kBins / cluster_;
    return in_block(&histogram, bin / bins)->merged[bin % bins];
  }

  template <class Value, class Join>
  TS_DEVICE Value reduce(Value mine, Join join) const {
    using Reduce = cub::BlockReduce<Value, kThreads>;
    __shared__ typename Reduce::TempStorage storage;
    __shared__ Value all;
    const Value joined = Reduce(storage).Reduce(mine, join);
    if (threadIdx.x == 0) all = joined;
    sync();
    if (cluster_ == 1) return all;
    // Lanes fetch the parts, so a warp reads each once.
    Value parts = *in_block(&all, lane_id() & cluster_ - 1);
    for (int step = 1; step < cluster_; step *= 2)
      parts = join(parts, cub::ShuffleIndex<32>(parts, lane_id() ^ step, kFullWarp));
    sync_cluster();  // before anybody writes its part again
    return parts;
  }

  const float* logits_;
  int cluster_, begin_, end_;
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
  int vocabulary, cluster;
};

__global__ __launch_bounds__(kThreads) void pick(Picks p) {
  const int64_t sequence = blockIdx.x / p.cluster;
  const Draw draw = p.draws[sequence];
  const Controls controls = p.controls ? p.controls[sequence] : Controls{};
  const float* const logits = p.logits + sequence * p.vocabulary;
  const bool has_counts = controls.counts_row >= 1 && controls.counts_row <= p.count_rows;
  int* const counts =
      has_counts ? p.counts + (int64_t(controls.counts_row) - 1) * p.vocabulary : nullptr;
  const Row row(
      logits, p.vocabulary, p.cluster,
      {counts, float(controls.repetition), float(controls.presence), float(controls.frequency)});

  const Extremes extremes = row.extremes();
  const int token = isinf(extremes.most) ? -1
                    : draw.temperature > 0
                        ? sample(row, p.vocabulary, extremes, draw, controls.min_p)
                        : extremes.best;
  row.sync();  // the counts, and this thread block's memory, have been read
  if (row.rank() > 0) return;
  if (threadIdx.x == 0) {
    p.tokens[sequence] = token;
    if (counts && token >= 0) counts[token] += 2;
  }
  if (p.logprobs && threadIdx.x < 2 * (1 + TS_MAX_LOGPROBS))
    p.logprobs[sequence * 2 * (1 + TS_MAX_LOGPROBS) + threadIdx.x] = 0;
  if (controls.logprobs >= 1 && token >= 0) {
    const int likeliest =
        int(fmin(controls.logprobs - 1, double(min(p.vocabulary, TS_MAX_LOGPROBS))));
    report(Row(logits, p.vocabulary), token, likeliest,
           p.logprobs + sequence * 2 * (1 + TS_MAX_LOGPROBS));
  }
}

}  // namespace

void next_token(const TsNextToken& c, const Launcher& launch) {
  // Clusters cannot fill every multiprocessor.
  const int64_t batch = c.logits.shape[0], room = launch.gpu().multiprocessors * 3 / 4;
  int cluster = launch.gpu().is_hopper ? 8 : 1;
  while (cluster > 1 && (cluster * batch > room || cluster * kLeastTokens > c.logits.shape[1]))
    cluster /= 2;
  const Picks picks{static_cast<const float*>(c.logits.data),
                    static_cast<const Draw*>(c.draws.data),
                    present(c.controls) ? static_cast<const Controls*>(c.controls.data) : nullptr,
                    static_cast<int*>(c.counts.data),
                    static_cast<int64_t*>(c.tokens.data),
                    present(c.controls) ? static_cast<float*>(c.logprobs.data) : nullptr,
                    c.counts.shape[0],
                    int(c.logits.shape[1]),
                    cluster};
  launch(pick, {batch * cluster, cluster}, kThreads, 0, picks);
}

}  // namespace ts::cuda
