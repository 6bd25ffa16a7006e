// Takes a checked call to its CUDA kernel.
#include "core/dispatch/devices.h"
#include "cuda/kernels.h"
#include "cuda/runtime/staging.h"

namespace ts::cuda {
namespace {

bool has_whole_chunks(const AttentionProblem& p) { return (p.dim | p.v_dim) % 16 == 0; }

// Only the decode kernel reads 8-bit pages as they are, in chunks of 16, and only into halves.
bool must_widen(Kernel kernel, const AttentionProblem& p) {
  return p.k_scales.data &&
         !(kernel == Kernel::kCudaAttentionDecode && is_half(p.q.dtype) && has_whole_chunks(p));
}

void attend(Kernel kernel, AttentionProblem p, const TsRotation& rotation, const Launcher& launch,
            Beside beside = Beside::kNothing) {
  const bool appends_itself = kernel == Kernel::kCudaAttentionDecode
                                  ? !must_widen(kernel, p)
                                  : kernel == Kernel::kCudaAttentionGeneral && !p.is_paged() &&
                                        !present(rotation.positions);
  if (p.cached && !appends_itself) {
    p = append_to_cache(p, rotation, launch);
    if (must_widen(kernel, p)) p = widen_pages(p, launch);
    beside = Beside::kNothing;
  }
  count_launch(kernel);
  switch (kernel) {
    case Kernel::kCudaAttentionPrefill: attention_prefill(p, launch); break;
    case Kernel::kCudaAttentionPrefillSm90:
      if constexpr (TS_HAS_HOPPER) sm90::attention_prefill(p, launch);
      break;
    case Kernel::kCudaAttentionPrefillFloat32Sm90:
      if constexpr (TS_HAS_HOPPER) sm90::attention_prefill_float32(p, launch);
      break;
    case Kernel::kCudaAttentionDecode: attention_decode(p, rotation, beside, launch); break;
    case Kernel::kCudaAttentionInvariant: attention_invariant(p, launch); break;
    default: attention_general(p, launch);
  }
}

void attend(const TsAttention& call, const TsRotation& rotation, const TsContext& context) {
  const Launcher launch(context);
  AttentionProblem p = describe(call);
  const Kernel kernel = choose_cuda_attention(p, launch.gpu());
  const bool is_empty = p.batch * p.q_heads() * p.queries == 0;
  if (is_empty && !p.cached) return;

  TsAttention c = call;
  Staging staging(launch);
  staging.mask_and_bias(c.mask, c.bias, c.q.dtype);
  for (TsTensor* t : {&c.sinks, &c.alibi_slopes}) staging.floats(*t);
  if (kernel != Kernel::kCudaAttentionGeneral || present(rotation.positions)) {
    for (TsTensor* t : {&c.q, &c.k, &c.v}) staging.aligned_rows(*t, /*written=*/false);
    staging.aligned_rows(c.out, /*written=*/true);
    if (!p.k_scales.data || has_whole_chunks(p)) {
      for (TsTensor* t : {&c.k_cache, &c.v_cache}) staging.aligned_rows(*t, /*written=*/true);
    }
  }
  p = describe(c);

  // A paged batch may mix prompts with decode steps. Only the GPU knows, so both kernels run.
  const bool is_prefill =
      kernel == Kernel::kCudaAttentionPrefill || kernel == Kernel::kCudaAttentionPrefillSm90;
  if (is_empty) {
    append_to_cache(p, rotation, launch);
  } else if (is_prefill && p.is_paged() && p.lengths.count > 1) {
    p.served = {kDecodeQueries + 1, INT64_MAX};
    attend(kernel, p, rotation, launch);
    p.served = {1, kDecodeQueries + 1};
    const bool overlaps = kernel == Kernel::kCudaAttentionPrefillSm90;
    attend(Kernel::kCudaAttentionDecode, p, rotation, launch,
           overlaps ? Beside::kPrefill : Beside::kNothing);
  } else {
    const bool overlaps = p.cached && launch.may_overlap(call.overlaps) && !staging.has_copied();
    attend(kernel, p, rotation, launch, overlaps ? Beside::kProducer : Beside::kNothing);
  }
  staging.write_back();
}

}  // namespace

void run(const TsAttention& call, const TsContext& context) { attend(call, {}, context); }

void run(const TsRotaryAttention& call, const TsContext& context) {
  attend(call.attention, call.rotation, context);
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
  for (TsTensor* t : {&forward.sinks, &forward.alibi_slopes}) staging.floats(*t);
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
      if constexpr (TS_HAS_HOPPER) sm90::attention_backward(describe(c), launch);
      break;
    case Kernel::kCudaAttentionBackwardFloat32Sm90:
      if constexpr (TS_HAS_HOPPER) sm90::attention_backward_float32(describe(c), launch);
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

void run(const TsNorm& call, const TsContext& context) {
  if (numel(call.out) > 0) norm(call, Launcher(context));
}

void run(const TsLookup& call, const TsContext& context) {
  if (numel(call.out) == 0) return;
  count_launch(Kernel::kCudaLookup);
  lookup(call, Launcher(context));
}

void run(const TsRotate& call, const TsContext& context) {
  if (numel(call.out) == 0) return;
  count_launch(Kernel::kCudaRotate);
  rotate(call, Launcher(context));
}

void run(const TsLinear& call, const TsContext& context) {
  if (numel(call.out) == 0) return;
  const Launcher launch(context);
  const Kernel kernel = choose_cuda_linear(call, launch.gpu());
  count_launch(kernel);
  if (kernel == Kernel::kCudaLinearFewRows) return linear_few_rows(call, launch);
  const TsLinear plain = after_norm(widen_weights(call, launch), launch);
  if (kernel == Kernel::kCudaLinearManyRows) return linear_many_rows(plain, launch);
  if constexpr (TS_HAS_HOPPER) sm90::linear(plain, launch);
}

}  // namespace ts::cuda
