// Splits float32 tensors into bf16 parts. A thread takes eight neighbouring numbers of each of a
// few rows. Bound by memory.
#include "core/divisor.h"
#include "cuda/attention/sm90/parts.cuh"

namespace ts::cuda::sm90 {
namespace {

constexpr int kThreads = 256, kRowsPerThread = 2, kMostTensors = 5;

struct Tensors {
  struct {
    View floats, parts;
    Divisor row_blocks, heads;
    int first_block, rows, size;
    bool is_cache;
  } all[kMostTensors];
  int count, dim;
};

struct Split {
  float high, middle, low;
};

// An infinity times a part that is 0, or of the other sign, would be NaN. So an infinity becomes
// the low part, which meets only high ones, and leaves a high part with its sign.
TS_DEVICE Split split(float x) {
  if (isinf(x)) return {copysignf(1, x), 0, x};
  // Cut, since rounding would make the largest floats infinite.
  const float high = __uint_as_float(__float_as_uint(x) & 0xFFFF0000);
  const float middle = __bfloat162float(__float2bfloat16(x - high));
  return {high, middle, x - high - middle};
}

__global__ __launch_bounds__(kThreads) void split_rows(const __grid_constant__ AttentionProblem p,
                                                       const __grid_constant__ Tensors tensors) {
  int which = tensors.count - 1;
  while (int(blockIdx.x) < tensors.all[which].first_block) --which;
  const auto& t = tensors.all[which];
  const int block = blockIdx.x - t.first_block, flat_head = t.row_blocks.quotient(block);
  const int b = t.heads.quotient(flat_head), head = flat_head - b * int(t.heads.value);
  const int row_threads = tensors.dim / 8, step = kThreads / row_threads;
  const int column = threadIdx.x % row_threads * 8;
  const int first = (block - flat_head * int(t.row_blocks.value)) * step * kRowsPerThread +
                    threadIdx.x / row_threads;
  const int rows = t.is_cache ? p.keys(b, p.queries) : t.rows;

  float4 floats[kRowsPerThread][2] = {};
#pragma unroll
  for (int i = 0; i < 2 * kRowsPerThread; ++i) {
    const int row = first + i / 2 * step, at = column + i % 2 * 4;
    if (row < rows && at < t.size)
      floats[i / 2][i % 2] =
          __ldg(reinterpret_cast<const float4*>(t.floats.at(b, head, row)) + at / 4);
  }
#pragma unroll
  for (int r = 0; r < kRowsPerThread; ++r) {
    uint32_t pairs[kParts][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 four = floats[r][i / 2];
      const Split even = split(i % 2 ? four.z : four.x), odd = split(i % 2 ? four.w : four.y);
      pairs[0][i] = pack<__nv_bfloat16>(even.high, odd.high);
      pairs[1][i] = pack<__nv_bfloat16>(even.middle, odd.middle);
      pairs[2][i] = pack<__nv_bfloat16>(even.low, odd.low);
    }
    const int row = first + r * step;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const uint32_t* const w = pairs[part];
      store_if(row < rows, t.parts.at(b, head, row) + 2 * (part * tensors.dim + column),
               {w[0], w[1], w[2], w[3]});
    }
  }
}

}  // namespace

void describe_operands(const AttentionProblem& p, int width,
                       std::initializer_list<Described> wanted, const Launcher& launch) {
  Tensors tensors{};
  const int dim = tensors.dim = width / kParts;
  int64_t blocks = 0;
  for (const Described& one : wanted) {
    const bool has_keys = one.rows == Rowwise::kKeys, is_cache = has_keys && p.cached;
    const int64_t heads = has_keys ? p.kv_heads : p.q_heads(),
                  rows = has_keys ? p.capacity : p.queries;
    if (has_keys && p.is_paged()) {
      const int64_t page_size = p.table.page_size();
      one.operand = Operand(one.view, p.table.pages, heads, page_size, one.size,
                            lesser<int64_t>(page_size, kBox));
      continue;
    }
    if (is_half(one.view.dtype)) {
      one.operand = Operand(one.view, p.batch, heads, rows, one.size);
      continue;
    }
    // What a tensor repeats is split once. Each sequence of a cache has a length of its own.
    const int64_t own_batch = one.view.batch || is_cache ? p.batch : 1,
                  own_heads = one.view.head ? heads : 1;
    const int64_t row_bytes = width * 2, head_bytes = rows * row_bytes;
    const View parts{launch.allocate_array<char>(own_batch * own_heads * head_bytes),
                     own_batch > 1 ? own_heads * head_bytes : 0,
                     own_heads > 1 ? head_bytes : 0,
                     row_bytes,
                     2,
                     TS_BFLOAT16};
    one.operand = Operand(parts, p.batch, heads, rows, width);
    const int64_t row_blocks = ceil_div(rows, kThreads / (dim / 8) * kRowsPerThread);
    tensors.all[tensors.count++] = {one.view,           parts,       Divisor(row_blocks),
                                    Divisor(own_heads), int(blocks), int(rows),
                                    one.size,           is_cache};
    blocks += own_batch * own_heads * row_blocks;
  }
  launch(split_rows, blocks, kThreads, 0, p, tensors);
}

}  // namespace ts::cuda::sm90
