// Summarises a dense mask. A thread block packs 64 rows of four blocks into bits in shared memory,
// and then deals them out as the tensor cores hold scores. Bound by reading the mask.
#include "cuda/attention/common/mask_blocks.cuh"

namespace ts::cuda {
namespace {

constexpr int kThreads = 128, kBlocks = 4, kPiece = 16, kPieces = kBlocks * kMaskBlock / kPiece;
using Thread = Accumulators<1, kMaskBlock>;

// The part of the mask that does not repeat.
struct Extents {
  int heads, queries, keys;
  int down, runs;  // rows of blocks, and runs of kBlocks in each
  bool skips_band;
};

// A bit for each byte that is not 0.
TS_DEVICE uint32_t bits_of(uint32_t bytes) {
  const uint32_t high = ((bytes & 0x7F7F7F7F) + 0x7F7F7F7F | bytes) & 0x80808080;
  return high * 0x00204081 >> 28;
}

TS_DEVICE uint32_t bits_of(const uint4& x) {
  return bits_of(x.x) | bits_of(x.y) << 4 | bits_of(x.z) << 8 | bits_of(x.w) << 12;
}

// Of `count` elements, at any alignment.
TS_DEVICE uint32_t read_slowly(const char* from, int step, int count) {
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < kPiece; ++i) bits |= uint32_t{i < count && __ldg(from + i * step)} << i;
  return bits;
}

TS_DEVICE void write(const MaskBlocks& to, int64_t block, uint32_t word, bool keeps_any) {
  to.words[block * kThreads + threadIdx.x] = word;
  if (threadIdx.x == 0) to.keeps_any[block] = keeps_any;
}

__global__ __launch_bounds__(kThreads) void summarise(const __grid_constant__ AttentionProblem p,
                                                      Extents e, MaskSummary summary) {
  constexpr int kStep = kThreads / kPieces, kPasses = kMaskBlock / kStep;
  __shared__ __align__(8) uint16_t bits[kMaskBlock][kPieces + 4];
  const unsigned strip = blockIdx.x / e.runs, flat = strip / e.down;
  const int b = flat / e.heads, head = flat % e.heads;
  const int first_query = strip % e.down * kMaskBlock,
            first_key = blockIdx.x % e.runs * kBlocks * kMaskBlock;

  const int piece = threadIdx.x % kPieces, row = threadIdx.x / kPieces,
            key = first_key + piece * kPiece;
  const auto seen =
      p.band.keys_of<int>(first_query, first_query + kMaskBlock - 1, e.queries, e.keys);
  const bool is_wanted = !e.skips_band || (key < seen.end && key + kPiece > seen.begin);
  const int rows = is_wanted && key < e.keys ? e.queries - first_query - row : 0;
  const char* const from = p.mask.at(b, head, first_query + row) + key * p.mask.column;
  const int64_t step = kStep * p.mask.row;
  if (p.mask.column == 1 && key + kPiece <= e.keys &&
      (reinterpret_cast<int64_t>(from) | step) % kPiece == 0) {
    uint4 loaded[kPasses] = {};
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      if (i * kStep < rows) loaded[i] = __ldcs(reinterpret_cast<const uint4*>(from + i * step));
    }
#pragma unroll
    for (int i = 0; i < kPasses; ++i) bits[row + i * kStep][piece] = bits_of(loaded[i]);
  } else {
#pragma unroll 2
    for (int i = 0; i < kPasses; ++i) {
      bits[row + i * kStep][piece] =
          read_slowly(from + i * step, p.mask.column, i * kStep < rows ? e.keys - key : 0);
    }
  }
  __syncthreads();

  const int warp = threadIdx.x / 32;
#pragma unroll 1
  for (int n = 0; n < kBlocks; ++n) {
    const int column = first_key + n * kMaskBlock;
    if (n > 0 && p.mask.column == 0) break;
    const auto row_of = [&](int r) { return reinterpret_cast<const uint64_t*>(bits[r])[n]; };
    const uint64_t low = row_of(lane_id()), high = row_of(lane_id() + 32);
    const bool keeps_any = __any_sync(kFullWarp, (low | high) != 0),
               is_mixed = keeps_any && __any_sync(kFullWarp, ~(low & high) != 0);
    uint32_t by_queries = keeps_any && !is_mixed ? ~0u : 0, by_keys = by_queries;
    if (is_mixed) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const uint64_t mine = row_of(16 * warp + Thread::row(r)) >> Thread::column(0);
#pragma unroll
        for (int i = 0; i < Thread::kColumns; i += 2)
          by_queries |= uint32_t(mine >> Thread::column_step(i) & 3) << (16 * r + i);
      }
    }
    const MaskBlocks &one = summary.by_queries, &other = summary.by_keys;
    write(one, one.start(b, head, first_query) + column / kMaskBlock * one.across, by_queries,
          keeps_any);
    if (!other.words || column >= e.keys) continue;
    if (is_mixed) {
#pragma unroll
      for (int i = 0; i < Thread::kColumns; ++i) {
        const uint32_t two = bits[Thread::column(i)][4 * n + warp] >> Thread::row(0);
        by_keys |= (two & 1 | (two & 1 << 8) << 8) << i;
      }
    }
    write(other, other.start(b, head, column) + first_query / kMaskBlock * other.across, by_keys,
          keeps_any);
  }
}

}  // namespace

MaskSummary summarise_mask(const AttentionProblem& p, bool by_keys_too, const Launcher& launch) {
  if (!p.mask_is_dense() || p.queries == 0 || p.capacity == 0) return {};
  const View& mask = p.mask;
  const int64_t batch = mask.batch ? p.batch : 1;
  Extents e;
  e.heads = mask.head ? p.q_heads() : 1;
  e.queries = mask.row ? p.queries : kMaskBlock;
  e.keys = mask.column ? p.capacity : kMaskBlock;
  e.down = round_up(ceil_div(e.queries, kMaskBlock), by_keys_too && mask.row ? kBlocks : 1);
  e.runs = ceil_div(e.keys, kBlocks * kMaskBlock);
  e.skips_band = mask.row && mask.column && !p.cached;

  const auto allocate = [&](int down, int across, bool rows_differ, bool columns_differ) {
    const int64_t each = int64_t{down} * across, blocks = batch * e.heads * each;
    auto* const words = static_cast<uint32_t*>(launch.allocate(blocks * (4 * kThreads + 1)));
    return MaskBlocks{words,
                      reinterpret_cast<uint8_t*>(words + blocks * kThreads),
                      batch > 1 ? e.heads * each : 0,
                      e.heads > 1 ? each : 0,
                      rows_differ ? across : 0,
                      columns_differ};
  };
  const int across = ceil_div(e.keys, kMaskBlock);
  MaskSummary summary{allocate(e.down, round_up(across, kBlocks), mask.row, mask.column), {}};
  if (by_keys_too) summary.by_keys = allocate(across, e.down, mask.column, mask.row);
  launch(summarise, batch * e.heads * e.down * e.runs, kThreads, 0, p, e, summary);
  return summary;
}

}  // namespace ts::cuda
