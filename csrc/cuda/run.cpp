// Takes a checked call to its CUDA kernel.
//
// The fast kernels read a few layouts and types only. An operand in any other is first copied, at
// its own size, into one of those, so that the same kernel runs and gives the same bits.
#include <utility>
#include <vector>

#include "core/operators.h"
#include "core/tensor.h"
#include "cuda/launch.h"

namespace ts::cuda {
namespace {

bool is_aligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16 == 0; }

class Staging {
 public:
  explicit Staging(const Launcher& launch) : launch_(launch) {}

  // The last axis is contiguous or repeats one element.
  void dense_rows(TsTensor& t, int dtype) {
    const bool dense = t.rank == 0 || t.shape[t.rank - 1] == 1 || t.strides[t.rank - 1] == 0 ||
                       t.strides[t.rank - 1] == 1;
    if (!dense || t.dtype != dtype) replace(t, dtype, /*full_rows=*/false, /*written=*/false);
  }

  // One byte per mask element; a bias in the scores' type or in float32.
  void mask_and_bias(TsTensor& mask, TsTensor& bias, int dtype) {
    if (present(mask)) dense_rows(mask, size_of(mask.dtype) == 1 ? mask.dtype : TS_BOOL);
    if (present(bias)) dense_rows(bias, bias.dtype == dtype ? dtype : TS_FLOAT32);
  }

  // Every row is contiguous and starts on a multiple of 16 bytes.
  void aligned_rows(TsTensor& t, bool written) {
    if (!present(t)) return;
    bool aligned = is_aligned(t.data) && t.strides[t.rank - 1] == 1;
    for (int axis = 0; axis < t.rank - 1; ++axis) {
      const int64_t bytes = t.strides[axis] * size_of(t.dtype);
      aligned &= t.shape[axis] == 1 || (bytes >= 0 && bytes % 16 == 0);
    }
    if (!aligned) replace(t, t.dtype, /*full_rows=*/true, written);
  }

  void aligned_output(TsTensor& t) {
    if (!is_aligned(t.data)) replace(t, t.dtype, /*full_rows=*/true, /*written=*/true);
  }

  void write_back() {
    for (const auto& [original, copy] : written_) copy_tensor(original, copy, launch_);
  }

 private:
  // Axes along which `t` repeats stay repeats, the last one too unless `full_rows`.
  void replace(TsTensor& t, int dtype, bool full_rows, bool written) {
    if (numel(t) == 0) return;
    TsTensor from = t;
    for (int axis = 0; axis < t.rank - full_rows; ++axis) {
      if (t.strides[axis] == 0) from.shape[axis] = 1;
    }
    TsTensor to = from;
    to.dtype = dtype;
    int64_t count = 1;
    for (int axis = t.rank - 1; axis >= 0; count *= to.shape[axis--]) to.strides[axis] = count;
    to.data = launch_.allocate(count * size_of(dtype));
    copy_tensor(to, from, launch_);
    if (written) written_.emplace_back(from, to);
    t = broadcast(to, t);
  }

  const Launcher& launch_;
  std::vector<std::pair<TsTensor, TsTensor>> written_;
};

}  // namespace

void run(const TsAttention& call, const TsContext& context) {
  const Launcher launch(context);
  AttentionProblem p = describe(call);
  if (numel(call.out) == 0) return p.cached ? append_to_cache(p, launch) : void();

  const Kernel kernel = choose_cuda_attention(p, launch.gpu());
  TsAttention c = call;
  Staging staging(launch);
  staging.mask_and_bias(c.mask, c.bias, c.q.dtype);
  if (kernel != Kernel::kCudaAttentionGeneral) {
    for (TsTensor* t : {&c.q, &c.k, &c.v}) staging.aligned_rows(*t, /*written=*/false);
    for (TsTensor* t : {&c.k_cache, &c.v_cache, &c.out}) staging.aligned_rows(*t, /*written=*/true);
  }
  p = describe(c);

  count_launch(kernel);
  switch (kernel) {
    case Kernel::kCudaAttentionPrefill: attention_prefill(p, launch); break;
    case Kernel::kCudaAttentionPrefillSm90:
      if constexpr (TS_HAS_HOPPER) hopper::attention_prefill(p, launch);
      break;
    case Kernel::kCudaAttentionPrefillFloat32Sm90:
      if constexpr (TS_HAS_HOPPER) hopper::attention_prefill_float32(p, launch);
      break;
    case Kernel::kCudaAttentionDecode: attention_decode(p, launch); break;
    default: attention_general(p, launch);
  }
  staging.write_back();
}

void run(const TsAttentionBackward& call, const TsContext& context) {
  const Launcher launch(context);
  const AttentionProblem p = describe(call.forward);
  if (p.batch * p.kv_heads == 0) return;

  const Kernel kernel = choose_cuda_attention_backward(p, launch.gpu());
  TsAttentionBackward c = call;
  TsAttention& forward = c.forward;
  Staging staging(launch);
  staging.mask_and_bias(forward.mask, forward.bias, forward.q.dtype);
  if (kernel != Kernel::kCudaAttentionGeneralBackward) {
    for (TsTensor* t : {&forward.q, &forward.k, &forward.v, &forward.out, &c.grad_out})
      staging.aligned_rows(*t, /*written=*/false);
    for (TsTensor* t : {&c.grad_q, &c.grad_k, &c.grad_v})
      staging.aligned_rows(*t, /*written=*/true);
  }

  count_launch(kernel);
  switch (kernel) {
    case Kernel::kCudaAttentionBackward: attention_backward(describe(c), launch); break;
    case Kernel::kCudaAttentionBackwardSm90:
      if constexpr (TS_HAS_HOPPER) hopper::attention_backward(describe(c), launch);
      break;
    case Kernel::kCudaAttentionBackwardFloat32Sm90:
      if constexpr (TS_HAS_HOPPER) hopper::attention_backward_float32(describe(c), launch);
      break;
    default: attention_general_backward(describe(c), launch);
  }
  staging.write_back();
}

void run(const TsSoftmax& call, const TsContext& context) {
  if (numel(call.scores) == 0) return;
  const Launcher launch(context);
  TsSoftmax c = call;
  Staging staging(launch);
  staging.dense_rows(c.scores, c.scores.dtype);
  staging.mask_and_bias(c.mask, c.bias, c.scores.dtype);
  for (TsTensor* t : {&c.out, &c.probabilities}) staging.aligned_output(*t);
  count_launch(Kernel::kCudaSoftmax);
  softmax_forward(describe(c), launch);
  staging.write_back();
}

void run(const TsSoftmaxBackward& call, const TsContext& context) {
  if (numel(call.probabilities) == 0) return;
  const Launcher launch(context);
  TsSoftmaxBackward c = call;
  Staging staging(launch);
  for (TsTensor* t : {&c.probabilities, &c.grad_out}) staging.dense_rows(*t, t->dtype);
  for (TsTensor* t : {&c.grad_scores, &c.grad_logits}) staging.aligned_output(*t);
  count_launch(Kernel::kCudaSoftmaxBackward);
  softmax_backward(describe(c), launch);
  staging.write_back();
}

void run(const TsNextToken& call, const TsContext& context) {
  if (numel(call.tokens) == 0) return;
  count_launch(Kernel::kCudaNextToken);
  next_token(call, Launcher(context));
}

}  // namespace ts::cuda
