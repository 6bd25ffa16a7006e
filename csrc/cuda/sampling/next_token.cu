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
constexpr int kInFlight = 16;       // of each thread's loads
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

  // Every pass must get the same bits, so the compiler may fuse nothing here.
  TS_DEVICE float apply(float logit, int count) const {
    if (count) logit = logit < 0 ? __fmul_rn(logit, repetition) : logit / repetition;
    return count > 1 ? __fsub_rn(logit, fmaf(frequency, count >> 1, presence)) : logit;
  }
};

struct Extremes {
  float most, least;  // `most` is inf if a logit is NaN; `least` ignores -inf
  int best;           // the first token with the most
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

  TS_DEVICE uint64_t rank_of(int token, float logit) const {
    return key == kByToken ? token : likeliest_first(token, logit);
  }

  TS_DEVICE uint64_t amount_of(int token, float logit) const {
    const uint64_t weight = __float2ull_rn(fast_exp2((logit - most) * to_log2) * kOne);
    const bool is_kept = likeliest_first(token, logit) <= last && weight >= lightest;
    return counts ? 1 : is_kept ? weight : 0;
  }

  TS_DEVICE uint64_t likeliest_first(unsigned token, float logit) const {
    const float gap = most - logit;
    // A share of the whole range fills the bins evenly. The bits of a gap grow with it too.
    const uint32_t place =
        key == kByGap ? __float_as_uint(fabsf(gap)) : __float2uint_rz(gap * to_share);
    return uint64_t{place} << kTokenBits | token;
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

struct Histogram {
  // The halves of a bin's sum, and its last token
  alignas(16) uint32_t low[kBins], high[kBins], latest[kBins];
  Scan::TempStorage scan;
  uint64_t total;  // over the cluster, of the bins that this thread block sees to
  Bin found[2];    // searches take turns at these, so one barrier each is enough

  // Returns what is left for `add_high`.
  TS_DEVICE uint32_t add_low(uint32_t bin, uint64_t amount, uint32_t token) {
    const uint32_t part = amount;
    uint32_t before = 0;
    if (amount) before = atomicAdd(low + bin, part), atomicMax(latest + bin, token);
    return (amount >> 32) + (before + part < part);
  }

  TS_DEVICE void add_high(uint32_t bin, uint32_t carry) {
    if (carry) atomicAdd(high + bin, carry);
  }
};
__shared__ Histogram histogram;

// `values[i]`, for an array that must stay in registers
template <int kCount>
TS_DEVICE float select(const float* values, int i) {
  if constexpr (kCount == 1) {
    return *values;
  } else {
    const float low = select<kCount / 2>(values, i),
                high = select<kCount / 2>(values + kCount / 2, i);
    return i & kCount / 2 ? high : low;
  }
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

  // Adds up the amounts in the order of rank. Ranks differ. A search that goes `again` over the
  // last one's order starts from its first histogram.
  TS_DEVICE Crossing cross(const Order& order, const Target& target, bool again) {
    uint64_t prefix = 0, before = 0, passed = 0;
    const int top = greater(order.bits() - kDigitBits, 0);
#pragma unroll 1
    for (int shift = top, last_shift = 63;;
         last_shift = shift, shift = greater(shift - kDigitBits, 0)) {
      Level level = first_;
      if (shift < top || !again) level = count(order, shift, last_shift, prefix);
      if (shift == top) first_ = level, passed = target.within(level.all);
      if (level.all == 0) return {};
      const Bin found = find(level, passed - before);
      // A bin soon holds a single item, at the latest after the last digit.
      const float logit = (*this)[found.token];
      const uint64_t rank = order.rank_of(found.token, logit);
      if (shift == 0 || order.amount_of(found.token, logit) == found.end - found.start)
        return {rank, before + found.end};
      prefix = rank >> shift;
      before += found.start;
    }
  }

  TS_DEVICE float log_sum_exp(float most) const {
    float mine = 0;
    for_each([&](int, float logit) { mine += expf(logit - most); });
    return logf(reduce(mine, [](float a, float b) { return a + b; }));
  }

  // This thread block's tokens
  template <class Visit>
  TS_DEVICE void for_each(Visit visit) const {
    in_rounds([&](int first, const float (&logits)[kInFlight]) {
      const int left = end_ - first;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (i * kThreads < left) visit(first + i * kThreads, logits[i]);
      }
    });
  }

  // The same for a long `visit`, whose code is then fetched only once.
  template <class Filter, class Visit>
  TS_DEVICE void for_each(Filter is_wanted, Visit visit) const {
    in_rounds([&](int first, const float (&logits)[kInFlight]) {
      const int left = end_ - first;
      uint32_t wanted = 0;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        wanted |= uint32_t(i * kThreads < left & is_wanted(first + i * kThreads, logits[i])) << i;
#pragma unroll 1
      for (; wanted; wanted &= wanted - 1) {
        const int i = __ffs(wanted) - 1;
        const float logit = select<kInFlight>(logits, i);
        visit(first + i * kThreads, logit);
      }
    });
  }

 private:
  // A cluster's barrier empties the L1 cache, so each pass waits for the L2, and asks for many at
  // once.
  template <class Round>
  TS_DEVICE void in_rounds(Round round) const {
#pragma unroll 1
    for (int first = begin_ + threadIdx.x; first < end_; first += kInFlight * kThreads) {
      const int left = end_ - first;
      float logits[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        logits[i] = i * kThreads < left ? (logits_ + first)[i * kThreads] : 0;
      if (penalties_.counts) {
        int counts[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i)
          counts[i] = i * kThreads < left ? (penalties_.counts + first)[i * kThreads] : 0;
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) logits[i] = penalties_.apply(logits[i], counts[i]);
      }
      round(first, logits);
    }
  }

  // A histogram of the whole cluster. Each thread block sees to a run of its bins.
  struct Level {
    uint32_t latest[kEach];                  // of this thread's bins
    uint64_t amounts[kEach], starts[kEach];  // a start is the sum before a bin
    uint64_t block_start, all;               // lane l has the start of thread block l's run
  };

  // By the digit at `shift`, of the ranks that have this prefix from `last_shift` up.
  TS_DEVICE Level count(const Order& order, int shift, int last_shift, uint64_t prefix) const {
    for (int bin = threadIdx.x; bin < kBins; bin += kThreads)
      histogram.low[bin] = histogram.high[bin] = histogram.latest[bin] = 0;
    __syncthreads();
    if (shift == kRankBits - kDigitBits) {
      add_all(order);
    } else {
      add_in_runs(order, shift, last_shift, prefix);
    }
    sync();
    return merged();
  }

  // By the first digit. No addition waits for the result of the one before.
  TS_DEVICE void add_all(const Order& order) const {
    in_rounds([&](int first, const float (&logits)[kInFlight]) {
      uint32_t bins[kInFlight], carries[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int token = first + i * kThreads;
        const uint64_t own = order.amount_of(token, logits[i]), amount = token < end_ ? own : 0;
        bins[i] = order.likeliest_first(token, logits[i]) >> kRankBits - kDigitBits;
        carries[i] = histogram.add_low(bins[i], amount, token);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) histogram.add_high(bins[i], carries[i]);
    });
  }

  // Additions to one bin wait for each other, so a thread first sums its run of tokens in a bin.
  TS_DEVICE void add_in_runs(const Order& order, int shift, int last_shift, uint64_t prefix) const {
    uint32_t bin = 0, last = 0;
    uint64_t run = 0;
    const auto end_run = [&] { histogram.add_high(bin, histogram.add_low(bin, run, last)); };
    const auto has_prefix = [&](int token, float logit) {
      return order.rank_of(token, logit) >> last_shift == prefix;
    };
    for_each(has_prefix, [&](int token, float logit) {
      const uint64_t amount = order.amount_of(token, logit);
      if (amount == 0) return;
      const uint32_t its_bin = (order.rank_of(token, logit) >> shift) % kBins;
      if (its_bin != bin) end_run(), run = 0;
      bin = its_bin, last = token, run += amount;
    });
    end_run();
  }

  // Reading another thread block's memory is slow, so each bin is read once. Neighbouring lanes
  // fetch the same four bins, one from each thread block, and the first of them keeps their sums.
  TS_DEVICE Level merged() const {
    static_assert(kEach == 4);
    const int other = threadIdx.x & cluster_ - 1;
    const int quad = (rank() * kThreads + threadIdx.x) >> __ffs(cluster_) - 1;
    const Histogram& theirs = *in_block(&histogram, other);
    const auto load = [&](uint32_t (&to)[kEach], const uint32_t* bins) {
      const uint4 four = reinterpret_cast<const uint4*>(bins)[quad];
      memcpy(to, &four, sizeof to);
    };
    Level level;
    uint32_t low[kEach], high[kEach];
    load(low, theirs.low), load(high, theirs.high), load(level.latest, theirs.latest);
    for (int i = 0; i < kEach; ++i) level.amounts[i] = uint64_t{high[i]} << 32 | low[i];
#pragma unroll 1
    for (int step = 1; step < cluster_; step *= 2) {
      for (int i = 0; i < kEach; ++i) {
        level.amounts[i] += __shfl_xor_sync(kFullWarp, level.amounts[i], step);
        level.latest[i] = max(level.latest[i], __shfl_xor_sync(kFullWarp, level.latest[i], step));
      }
    }
    for (uint64_t& amount : level.amounts) amount = other ? 0 : amount;
    uint64_t total;
    Scan(histogram.scan).ExclusiveSum(level.amounts, level.starts, total);
    if (threadIdx.x == 0) histogram.total = total;
    sync();
    total = lane_id() < cluster_ ? *in_block(&histogram.total, lane_id()) : 0;
    level.block_start = sum_before_lane(total);
    level.all = __shfl_sync(kFullWarp, level.block_start, 31);
    const uint64_t before = __shfl_sync(kFullWarp, level.block_start, rank());
    for (uint64_t& start : level.starts) start += before;
    return level;
  }

  // The bin in which the running sum exceeds `passed`, which is less than that of all.
  TS_DEVICE Bin find(const Level& level, uint64_t passed) {
    Bin& found = histogram.found[turn_ ^= 1];
    for (int i = 0; i < kEach; ++i) {
      const uint64_t start = level.starts[i], end = start + level.amounts[i];
      if (start <= passed && passed < end) found = {level.latest[i], start, end};
    }
    sync();
    return *in_block(&found, __popc(__ballot_sync(kFullWarp, level.block_start <= passed)) - 1);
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
  int turn_ = 0;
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
    if (ranked.rank_of(token, logit) <= last) write(atomicAdd(&written, 1), token, logit);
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
