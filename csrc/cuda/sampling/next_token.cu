// Picks each sequence's next token from its logits, as onnx_ops/generation/sampling.py does on the
// host.
//
// One thread block per sequence, or on Hopper a cluster that divides the tokens. Nothing is sorted:
// top-k, top-p and the draw each ask where a running sum over some order of the tokens passes a
// target, and histograms answer that 11 bits at a time. Weights are integers, so their sums do not
// depend on the order of the additions. Bound by latency, not least that of
// fetching its instructions, so all those questions share one piece of code.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/util_ptx.cuh>

#include "core/ops/next_token.h"
#include "cuda/primitives/ptx.cuh"
#include "cuda/runtime/launch.h"

namespace ts::cuda {
namespace {

constexpr int kThreads = 512, kDigitBits = 11, kBins = 1 << kDigitBits, kEach = kBins / kThreads;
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

// An order of the tokens, and what each adds to a running sum.
struct Order {
  // The likeliest token weighs 2^32, so one that is kFarthest powers of two below it weighs 0.
  static constexpr float kOne = 0x1p32f, kFarthest = 33;
  enum { kByShare, kByGap, kByToken } key;  // the first two are from the likeliest down
  bool counts;                              // each adds 1, not its weight
  float most, to_log2, to_share;
  uint64_t last = ~uint64_t{0};  // the rank by share of the least likely token that is kept
  uint64_t lightest = 0;         // and the least weight

  TS_DEVICE int bits() const { return key == kByToken ? kTokenBits : kRankBits; }

  TS_DEVICE Item operator()(int token, float logit) const {
    const float gap = most - logit;
    // A share of the whole range fills the bins evenly. The bits of a gap grow with it too.
    const uint32_t place =
        key == kByGap ? __float_as_uint(fabsf(gap)) : __float2uint_rz(gap * to_share);
    const uint64_t rank = uint64_t{place} << kTokenBits | token;
    const uint64_t weight = __float2ull_rn(fast_exp2(-gap * to_log2) * kOne);
    return {key == kByToken ? token : rank, counts                               ? 1
                                            : rank <= last && weight >= lightest ? weight
                                                                                 : 0};
  }
};

// A place in a running sum: so far along, plus a share of `whole`, or of the whole sum if that is
// 0.
struct Target {
  uint64_t count;
  double share;
  bool is_reach = false;  // the sum must reach it, and need not pass it
  uint64_t whole = 0;

  // What the sum must exceed.
  TS_DEVICE uint64_t within(uint64_t all) const {
    if (whole) all = whole;
    if (is_reach) return clamp<uint64_t>(__double2ull_ru(share * all), 1, all) - 1;
    return lesser<uint64_t>(count + __double2ull_rd(share * all), all - 1);
  }
};

// Of the item that passes the target, and of all up to and including it. The sum is 0 if none does.
struct Crossing {
  uint64_t rank, sum;
};

struct Bin {
  uint32_t token;       // one of those in it
  uint64_t start, end;  // the running sum before it and after it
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
    for_each<16>([&](int token, float logit) {
      if (logit != logit) logit = kInf;
      if (logit > mine.most) mine.most = logit, mine.best = token;
      if (logit > -kInf) mine.least = fminf(mine.least, logit);
    });
    return reduce(mine, [](const Extremes& a, const Extremes& b) {
      const bool first = a.most > b.most || (a.most == b.most && a.best < b.best);
      return Extremes{first ? a.most : b.most, fminf(a.least, b.least), first ? a.best : b.best};
    });
  }

  // Adds up the amounts in the order of rank. Ranks differ. A search that goes `again` over the
  // last one's order starts from its first histogram.
  TS_DEVICE Crossing cross(const Order& order, const Target& target, bool again) {
    Bin& found = histogram.found;
    uint64_t prefix = 0, before = 0, passed = 0;
    const int top = greater(order.bits() - kDigitBits, 0);
#pragma unroll 1
    for (int shift = top, last_shift = 63;;
         last_shift = shift, shift = greater(shift - kDigitBits, 0)) {
      Level level = first_;
      if (shift < top || !again) level = count(order, shift, last_shift, prefix);
      if (shift == top) first_ = level, passed = target.within(level.all);
      if (level.all == 0) return {};
      __syncthreads();
      for (int i = 0; i < kEach; ++i) {
        const uint64_t start = before + level.starts[i], end = start + level.totals[i].amount;
        if (start <= passed && passed < end) found = {level.totals[i].latest, start, end};
      }
      __syncthreads();
      // A bin soon holds a single item, at the latest after the last digit.
      const Item one = order(found.token, (*this)[found.token]);
      if (shift == 0 || one.amount == found.end - found.start) return {one.rank, found.end};
      prefix = one.rank >> shift;
      before = found.start;
    }
  }

  TS_DEVICE float log_sum_exp(float most) const {
    float mine = 0;
    for_each([&](int, float logit) { mine += expf(logit - most); });
    return logf(reduce(mine, [](float a, float b) { return a + b; }));
  }

  // This thread block's tokens.
  template <int kInFlight = 4, class Visit>
  TS_DEVICE void for_each(Visit visit) const {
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
  // This thread's bins of a histogram, with the sum before each and the sum of all bins.
  struct Level {
    Total totals[kEach];
    uint64_t starts[kEach], all;
  };

  // By the digit at `shift`, of the ranks that have this prefix from `last_shift` up.
  TS_DEVICE Level count(const Order& order, int shift, int last_shift, uint64_t prefix) const {
    uint32_t *const low = histogram.low, *const high = histogram.high,
                    *const latest = histogram.latest;
    for (int bin = threadIdx.x; bin < kBins; bin += kThreads)
      low[bin] = high[bin] = latest[bin] = 0;
    __syncthreads();
    for_each([&](int token, float logit) {
      const Item item = order(token, logit);
      if (item.rank >> last_shift != prefix || item.amount == 0) return;
      const uint32_t bin = (item.rank >> shift) % kBins, part = item.amount;
      const uint32_t carry = (item.amount >> 32) + (atomicAdd(low + bin, part) + part < part);
      if (carry) atomicAdd(high + bin, carry);
      atomicMax(latest + bin, token);
    });
    merge_histograms();
    Level level;
    uint64_t amounts[kEach];
    for (int i = 0; i < kEach; ++i) {
      level.totals[i] = total_of(threadIdx.x * kEach + i);
      amounts[i] = level.totals[i].amount;
    }
    Scan(histogram.scan).ExclusiveSum(amounts, level.starts, level.all);
    return level;
  }

  // Each thread block adds up some of the bins.
  TS_DEVICE void merge_histograms() const {
    sync();
    if (cluster_ == 1) return;
    const int bins = kBins / cluster_;
    for (int bin = threadIdx.x; bin < bins; bin += kThreads) {
      Total all{};
#pragma unroll 8
      for (int other = 0; other < cluster_; ++other) {
        const Total one = total_in(*in_block(&histogram, other), rank() * bins + bin);
        all = {all.amount + one.amount, max(all.latest, one.latest)};
      }
      histogram.merged[bin] = all;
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
  Level first_{};
};

// Asks for the end of the top k, the end of the nucleus and the draw, in turn.
TS_DEVICE int sample(Row& row, int count, const Extremes& extremes, const Draw& draw,
                     double min_p) {
  constexpr float kLargest = 1e38f;
  const float to_log2 = fminf(kLog2e / draw.temperature, kLargest);
  const float range = fminf(extremes.most - extremes.least, Order::kFarthest / to_log2);
  Order order{Order::kByShare, false, extremes.most, to_log2, fminf(Order::kOne / range, kLargest)};
  const bool has_top_k = draw.top_k >= 1 && draw.top_k < count, has_nucleus = draw.top_p < 1;
  enum Question { kTopK, kNucleus, kDraw };
  uint64_t nucleus = 0;
#pragma unroll 1
  for (Question asked = has_top_k     ? kTopK
                        : has_nucleus ? kNucleus
                                      : kDraw;
       ; asked = asked == kTopK && has_nucleus ? kNucleus : kDraw) {
    const bool again = asked == kDraw && has_nucleus && !(min_p > 0);
    const Target target = asked == kTopK      ? Target{uint64_t(draw.top_k) - 1, 0}
                          : asked == kNucleus ? Target{0, draw.top_p, /*is_reach=*/true}
                                              : Target{0, draw.uniform, false, again ? nucleus : 0};
    order.counts = asked == kTopK;
    if (asked == kDraw && !again) order.lightest = __double2ull_ru(fmin(min_p, 1.0) * Order::kOne);
    if (asked == kDraw && !has_nucleus) order.key = Order::kByToken;
    const Crossing end = row.cross(order, target, again);
    if (end.sum == 0) return -1;
    if (asked == kDraw) return end.rank % (1 << kTokenBits);
    // A search that goes again must see the same amounts, and its target keeps it to the nucleus.
    if (asked == kTopK || min_p > 0) order.last = end.rank;
    nucleus = end.sum;
  }
}

// Writes pairs of a token and its log-probability: the picked one, then the `likeliest`.
TS_DEVICE void report(Row row, int picked, int likeliest, float* pairs) {
  const float most = row.extremes().most, log_sum = row.log_sum_exp(most);
  const auto write = [&](int place, int token, float logit) {
    pairs[2 * place] = token;
    pairs[2 * place + 1] = logit - most - log_sum;
  };
  __shared__ int written;
  if (threadIdx.x == 0) write(0, picked, row[picked]), written = 1;
  if (likeliest == 0) return;
  const Order ranked{Order::kByGap, /*counts=*/true, most};
  const uint64_t last = row.cross(ranked, {uint64_t(likeliest) - 1, 0}, /*again=*/false).rank;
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
  await_last_launch();
  const int64_t sequence = blockIdx.x / p.cluster;
  const Draw draw = p.draws[sequence];
  const Controls controls = p.controls ? p.controls[sequence] : Controls{};
  const float* const logits = p.logits + sequence * p.vocabulary;
  const bool has_counts = controls.counts_row >= 1 && controls.counts_row <= p.count_rows;
  int* const counts =
      has_counts ? p.counts + (int64_t(controls.counts_row) - 1) * p.vocabulary : nullptr;
  Row row(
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
  launch(pick, {batch * cluster, cluster, launch.may_overlap(true)}, kThreads, 0, picks);
}

}  // namespace ts::cuda
