#include "core/dispatch/kernels.h"

#include <atomic>

#include "core/ops/linear.h"

namespace ts {
namespace {

constexpr int kKernels = int(Kernel::kCount);
#define TS_NAME(enumerator, name) name,
constexpr const char* kNames[] = {TS_KERNELS(TS_NAME)};
std::atomic<int64_t> launches[kKernels];

bool suits_tensor_cores(const AttentionProblem& p, const Gpu& gpu) {
  // The backward pass holds 192 KB of float32 rows at head size 256.
  const int largest = is_half(p.q.dtype) || gpu.shared_bytes > 200 * 1024 ? 256 : 128;
  const auto fits = [&](int size) {
    return size > 0 && size <= largest && size * size_of(p.q.dtype) % 16 == 0;
  };
  // These kernels count rows and keys in 32 bits.
  const bool short_enough = greater(p.shared_rows(), p.capacity) < kShortLength;
  return gpu.code_version >= 80 && fits(p.dim) && fits(p.v_dim) && p.group > 0 && short_enough;
}

// The TMA takes no empty tensor, and items of work are counted in 32 bits.
bool suits_hopper(const AttentionProblem& p, const Gpu& gpu) {
  const int64_t blocks =
      greater(p.row_blocks(Rowwise::kQueries, 64), p.row_blocks(Rowwise::kKeys, 64));
  return gpu.is_hopper && p.queries > 0 && p.capacity > 0 && (!p.is_paged() || p.table.pages > 0) &&
         p.batch * p.q_heads() * blocks < kShortLength;
}

// Splitting float32 operands into parts is a pass of its own, which pays only if each row is then
// used often. Its scratch memory follows a cache's capacity, so that must not dwarf the job.
bool pays_to_split(const AttentionProblem& p) {
  return greater(p.dim, p.v_dim) <= 128 && lesser(p.shared_rows(), p.capacity) > 128 &&
         !p.is_paged() && (!p.cached || p.capacity <= 8 * p.queries);
}

// The decode kernel takes any paged batch, and is the quicker if that has a token per sequence.
bool is_decode_step(const AttentionProblem& p) {
  if (p.is_paged()) return p.queries <= greater<int64_t>(kDecodeQueries, p.lengths.count);
  return !p.packed && !p.dropout.seed && p.queries <= kDecodeQueries;
}

// Hopper's product saves a pass over the result, or two launches, if its tiles fill the GPU.
bool beats_cublas(const TsLinear& c, const Gpu& gpu) {
  const int64_t tiles =
      ceil_div(rows_of(c.x), kProductRows) * ceil_div(all_columns_of(c), kProductColumns);
  const bool saves = c.activation != TS_IDENTITY || matrices_of(c) > 1;
  return gpu.is_hopper && is_half(c.x.dtype) && !c.head && !present(c.residual) && saves &&
         tiles >= gpu.multiprocessors / 2 && tiles < kShortLength;
}

}  // namespace

Kernel choose_cpu_attention(const AttentionProblem& p, int64_t queries) {
  if (p.invariant) return Kernel::kCpuAttentionInvariant;
  const bool decodes = !p.dropout.seed && queries * p.group < 8;
  return decodes ? Kernel::kCpuAttentionDecode : Kernel::kCpuAttentionPrefill;
}

Kernel choose_cuda_attention(const AttentionProblem& p, const Gpu& gpu) {
  if (!suits_tensor_cores(p, gpu)) return Kernel::kCudaAttentionGeneral;
  if (p.invariant) return Kernel::kCudaAttentionInvariant;
  if (is_decode_step(p)) return Kernel::kCudaAttentionDecode;
  if (!suits_hopper(p, gpu)) return Kernel::kCudaAttentionPrefill;
  if (is_half(p.q.dtype)) return Kernel::kCudaAttentionPrefillSm90;
  return pays_to_split(p) ? Kernel::kCudaAttentionPrefillFloat32Sm90
                          : Kernel::kCudaAttentionPrefill;
}

Kernel choose_cuda_attention_backward(const AttentionProblem& p, const Gpu& gpu) {
  if (!suits_tensor_cores(p, gpu)) return Kernel::kCudaAttentionGeneralBackward;
  // float32 shows any difference between the two passes' scores, so both must split alike.
  if (!is_half(p.q.dtype)) {
    return choose_cuda_attention(p, gpu) == Kernel::kCudaAttentionPrefillFloat32Sm90
               ? Kernel::kCudaAttentionBackwardFloat32Sm90
               : Kernel::kCudaAttentionBackward;
  }
  return suits_hopper(p, gpu) ? Kernel::kCudaAttentionBackwardSm90 : Kernel::kCudaAttentionBackward;
}

Kernel choose_cuda_linear(const TsLinear& call, const Gpu& gpu) {
  if (call.invariant && gpu.code_version < 80)
    fail(TS_BAD_VALUE, "an invariant product needs a GPU of sm_80 or later");
  // Widening a quantised weight takes as long as several passes over it, and a head's is large.
  const int64_t few = !is_quantised(call) ? kFewRows : call.head ? INT64_MAX : 2 * kFewRows;
  if (gpu.code_version >= 80 && (call.invariant || rows_of(call.x) <= few))
    return Kernel::kCudaLinearFewRows;
  return beats_cublas(call, gpu) ? Kernel::kCudaLinearSm90 : Kernel::kCudaLinearManyRows;
}

void count_launch(Kernel kernel) { launches[int(kernel)].fetch_add(1, std::memory_order_relaxed); }

}  // namespace ts

const char* ts_kernel_name(int32_t kernel) {
  return kernel >= 0 && kernel < ts::kKernels ? ts::kNames[kernel] : nullptr;
}

int64_t ts_kernel_launches(int32_t kernel) {
  return ts_kernel_name(kernel) ? ts::launches[kernel].load(std::memory_order_relaxed) : 0;
}
