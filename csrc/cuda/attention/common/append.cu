// Appends new keys and values to their caches, before a kernel that does not do so itself. Eight
// threads copy a token. The first thread blocks check each sequence's pages. Bound by memory.
#include "cuda/kernels.h"
#include "cuda/primitives/ptx.cuh"

namespace ts::cuda {
namespace {

constexpr int kThreads = 256, kThreadsPerToken = 8, kSequencesPerBlock = kThreads / 32;

// A warp gives a sequence the length -1 unless every key that it sees has a page.
TS_DEVICE void check_pages(const AttentionProblem& p, int64_t sequence, int64_t* lengths) {
  const Extent e = p.extent(sequence);
  bool is_bad = e.keys < 0;
  if (!is_bad && p.serves(e)) {
    const int64_t first = p.first_seen_key(e) - p.table.place_in_page(p.first_seen_key(e));
    for (int64_t key = first + lane_id() * p.table.page_size(); key < e.keys;
         key += 32 * p.table.page_size())
      is_bad |= p.table.page_of(sequence, key) < 0;
  }
  is_bad = __any_sync(kFullWarp, is_bad);
  if (lane_id() == 0) lengths[sequence] = is_bad ? -1 : e.keys - e.queries;
}

__global__ void append_tokens(const __grid_constant__ AttentionProblem p, int checking_blocks,
                              int64_t* checked_lengths) {
  if (blockIdx.x < checking_blocks) {
    const int64_t sequence = int64_t{blockIdx.x} * kSequencesPerBlock + threadIdx.x / 32;
    if (sequence < p.lengths.count) check_pages(p, sequence, checked_lengths);
    return;
  }
  const int64_t index =
      (int64_t{blockIdx.x - checking_blocks} * kThreads + threadIdx.x) / kThreadsPerToken;
  const int64_t head = index / p.queries, b = head / p.kv_heads, token = index % p.queries;
  if (b >= p.batch) return;
  // In a paged batch, the token is on its way while its place is looked up.
  if (const int offset = threadIdx.x % kThreadsPerToken / 2 * 128; p.is_paged()) {
    const bool is_value = threadIdx.x % 2;
    const View& from = is_value ? p.new_v : p.new_k;
    if (offset < (is_value ? p.v_dim : p.dim) * from.column)
      prefetch_line(from.at(b, head % p.kv_heads, token) + offset);
  }
  const Extent e = p.extent(p.packed ? p.sequence_of(token) : b);
  const int64_t i = token - e.first_query;
  if (p.serves(e) && i >= 0 && i < e.queries)
    p.append(e, head % p.kv_heads, i, threadIdx.x % kThreadsPerToken, kThreadsPerToken);
}

}  // namespace

AttentionProblem append_to_cache(const AttentionProblem& p, const Launcher& launch) {
  const int64_t tokens = p.batch * p.kv_heads * p.queries;
  if (tokens == 0) return p;
  const int64_t checked = p.is_paged() ? p.lengths.count : 0;
  auto* const lengths = launch.allocate_array<int64_t>(checked);
  const int checking_blocks = ceil_div(checked, kSequencesPerBlock);
  launch(append_tokens, checking_blocks + ceil_div(tokens * kThreadsPerToken, kThreads), kThreads,
         0, p, checking_blocks, lengths);
  AttentionProblem result = p;
  if (p.is_paged()) result.lengths = {lengths, checked, 1, /*wide=*/true};
  return result;
}

}  // namespace ts::cuda
