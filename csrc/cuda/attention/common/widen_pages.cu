// Widens the 8-bit pages that a call sees into scratch memory, for the kernels that read each key
// many times. A thread block takes one head of every few pages of a sequence. Bound by memory.
#include "cuda/kernels.h"
#include "cuda/primitives/ptx.cuh"

namespace ts::cuda {
namespace {

constexpr int kThreads = 256, kEnoughBlocks = 4096;

struct WidePages {
  View k, v;
  int* table;
  int64_t entries;  // of each sequence
  bool is_compact;  // each entry has a page of its own; otherwise pages keep their numbers
  int turns;        // the thread blocks that share a head of a sequence
};

TS_DEVICE void widen_row(const KvCache& from, int64_t key, const View& wide, int64_t page) {
  const char* const values = from.slot(key);
  char* const to = wide.at(page, from.head, from.table.place_in_page(key));
  const float scale = from.scale(key);
#pragma unroll 4
  for (int i = lane_id(); i < from.size; i += 32)
    store_float(to + i * wide.column, wide.dtype, int8_t(values[i * from.stored.column]) * scale);
}

__global__ __launch_bounds__(kThreads) void widen(const __grid_constant__ AttentionProblem p,
                                                  const __grid_constant__ WidePages wide) {
  const int64_t flat = blockIdx.x / wide.turns, head = flat % p.kv_heads,
                size = p.table.page_size();
  const Extent e = p.extent(flat / p.kv_heads);
  if (!p.serves(e)) return;
  for (int64_t entry = p.first_seen_key(e) / size + blockIdx.x % wide.turns; entry * size < e.keys;
       entry += wide.turns) {
    const int64_t place = e.sequence * wide.entries + entry;
    const int64_t page = wide.is_compact ? place : p.table.page_of(e.sequence, entry * size);
    if (head == 0 && threadIdx.x == 0) wide.table[place] = int(page);
    for (int64_t key = entry * size + threadIdx.x / 32; key < lesser((entry + 1) * size, e.keys);
         key += kThreads / 32) {
      widen_row(p.keys_of(e, head), key, wide.k, page);
      widen_row(p.values_of(e, head), key, wide.v, page);
    }
  }
}

}  // namespace

AttentionProblem widen_pages(AttentionProblem p, const Launcher& launch) {
  const int64_t sequences = p.lengths.count, entries = p.capacity >> p.table.shift;
  const int64_t pages = lesser(p.table.pages, sequences * entries), heads = sequences * p.kv_heads;
  const auto pool = [&](int size) {
    const int64_t element = size_of(p.q.dtype), row = size * element, head = row << p.table.shift;
    char* const data = launch.allocate_array<char>(greater<int64_t>(pages, 1) * p.kv_heads * head);
    return View{data, p.kv_heads * head, head, row, element, p.q.dtype};
  };
  const WidePages wide{
      pool(p.dim),
      pool(p.v_dim),
      launch.allocate_array<int>(sequences * entries),
      entries,
      pages < p.table.pages,
      int(lesser<int64_t>(entries, ceil_div(kEnoughBlocks, greater<int64_t>(heads, 1))))};
  // Entries that no query sees name no page, since the decode kernel looks ahead at them.
  require(cudaMemsetAsync(wide.table, 0xFF, sequences * entries * sizeof(int), launch.stream()),
          "clearing a page table");
  count_launch(Kernel::kCudaWidenPages);
  launch(widen, heads * wide.turns, kThreads, 0, p, wide);
  p.k = wide.k, p.v = wide.v, p.k_scales = p.v_scales = {};
  p.table = {{wide.table, entries, 1, /*wide=*/false}, entries * 4, pages, p.table.shift};
  return p;
}

}  // namespace ts::cuda
