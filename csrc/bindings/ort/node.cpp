#include "bindings/ort_node.h"

#include <array>
#include <memory>

#include "core/error.h"
#include "core/tensor.h"

namespace ts::ort {

void require(const Api& api, OrtStatus* status) {
  if (!status) return;
  const std::string message = api.GetErrorMessage(status);
  api.ReleaseStatus(status);
  fail(TS_FAILED, message);
}

namespace {

void require(TsStatus status) {
  if (status != TS_OK) fail(status, ts_last_error());
}

TsTensor contiguous(TsTensor t) {
  int64_t stride = 1;
  for (int axis = t.rank - 1; axis >= 0; stride *= t.shape[axis--]) t.strides[axis] = stride;
  return t;
}

TsTensor swap_heads_and_tokens(TsTensor t) {
  if (t.rank != 4) return t;
  std::swap(t.shape[1], t.shape[2]);
  std::swap(t.strides[1], t.strides[2]);
  return t;
}

// Cuts [batch, tokens, q | k | v] into views. The caches tell the heads and sizes of k and v.
void unstack(const TsTensor& qkv, TsAttention& call) {
  check_values("qkv", qkv, 3, "[batch, tokens, width]");
  check_values("k_cache", call.k_cache, 4, "[batch, key heads, capacity, head size]");
  check_values("v_cache", call.v_cache, 4, "[batch, key heads, capacity, head size]");
  const int64_t kv_heads = call.k_cache.shape[1], size = call.k_cache.shape[3],
                v_size = call.v_cache.shape[3], q_width = qkv.shape[2] - kv_heads * (size + v_size);
  if (q_width < 0 || size == 0 || q_width % size != 0) {
    fail(TS_BAD_VALUE, "qkv is ", qkv.shape[2], " wide; expected whole query heads of size ", size,
         ", then the caches' ", kv_heads, " heads of keys and of values");
  }
  int64_t column = 0;
  const auto cut = [&](int64_t heads, int64_t head_size) -> TsTensor {
    char* const data = static_cast<char*>(qkv.data) + column * size_of(qkv.dtype);
    column += heads * head_size;
    return {data,
            qkv.dtype,
            4,
            {qkv.shape[0], heads, qkv.shape[1], head_size},
            {qkv.strides[0], head_size, qkv.strides[1], 1}};
  };
  call.q = cut(q_width / size, size);
  call.k = cut(kv_heads, size);
  call.v = cut(kv_heads, v_size);
}

}  // namespace

// One execution of a node: its tensors, and the stream, memory and threads it may use.
class Node::Run {
 public:
  Run(Node& node, OrtKernelContext* ort) : node_(node), api_(node.api_), ort_(ort) {
    context = {node.variant_.device, -1, nullptr, allocate, parallel_for, this};
    if (context.device == TS_CUDA)
      require(api_, api_.KernelContext_GetGPUComputeStream(ort, &context.cuda_stream));
  }

  TsTensor next_input() {
    const OrtValue* value = nullptr;
    require(api_, api_.KernelContext_GetInput(ort_, inputs_++, &value));
    if (!value) fail(TS_BAD_VALUE, "input ", inputs_ - 1, " is missing");
    OrtTensorTypeAndShapeInfo* info = nullptr;
    require(api_, api_.GetTensorTypeAndShape(value, &info));
    const std::unique_ptr<OrtTensorTypeAndShapeInfo, void (*)(OrtTensorTypeAndShapeInfo*)> owner(
        info, api_.ReleaseTensorTypeAndShapeInfo);
    TsTensor t{};
    size_t rank = 0;
    require(api_, api_.GetTensorElementType(info, &t.dtype));
    require(api_, api_.GetDimensionsCount(info, &rank));
    if (rank > TS_MAX_RANK) {
      fail(TS_BAD_VALUE, "input ", inputs_ - 1, " has ", rank, " axes; at most ", TS_MAX_RANK,
           " are supported");
    }
    t.rank = int32_t(rank);
    require(api_, api_.GetDimensions(info, t.shape, rank));
    require(api_, api_.GetTensorMutableData(const_cast<OrtValue*>(value), &t.data));
    return contiguous(t);
  }

  TsTensor next_output(TsTensor like) {
    OrtValue* value = nullptr;
    require(api_, api_.KernelContext_GetOutput(ort_, outputs_++, like.shape, like.rank, &value));
    if (!value) fail(TS_BAD_VALUE, "output ", outputs_ - 1, " is missing");
    require(api_, api_.GetTensorMutableData(value, &like.data));
    if (!first_output_) first_output_ = value;
    return contiguous(like);
  }

  TsContext context;

 private:
  static void* allocate(void* owner, size_t bytes) {
    Run& run = *static_cast<Run*>(owner);
    Node& node = run.node_;
    const Api& api = run.api_;
    if (!node.allocator_) {
      const OrtMemoryInfo* memory = nullptr;
      require(api, api.GetTensorMemoryInfo(run.first_output_, &memory));
      require(api, api.KernelContext_GetAllocator(run.ort_, memory, &node.allocator_));
    }
    Buffer& buffer = node.scratch_[{run.context.cuda_stream, run.allocations_++}];
    if (buffer.bytes < bytes) {
      Buffer larger{nullptr, greater(bytes, 2 * buffer.bytes)};
      require(api, api.AllocatorAlloc(node.allocator_, larger.bytes, &larger.data));
      node.allocations_.push_back(larger.data);
      buffer = larger;
    }
    return buffer.data;
  }

  static int32_t parallel_for(void* owner, size_t count, TsTask task, void* argument) {
    const Run& run = *static_cast<Run*>(owner);
    require(run.api_, run.api_.KernelContext_ParallelFor(run.ort_, task, count, 0, argument));
    return 0;
  }

  Node& node_;
  const Api& api_;
  OrtKernelContext* ort_;
  const OrtValue* first_output_ = nullptr;
  size_t inputs_ = 0, outputs_ = 0;
  int allocations_ = 0;
};

Node::Node(const Api& api, Variant variant, const OrtKernelInfo* info)
    : api_(api), variant_(variant) {
  const auto found = [&](const char* name, const char* kind, OrtStatus* status) {
    if (!status) return;
    api.ReleaseStatus(status);
    fail(TS_BAD_VALUE, "the attribute '", name, "' is missing or is not ", kind,
         "; export the model again");
  };
  const auto real = [&](const char* name) {
    float value = 0;
    found(name, "a float", api.KernelInfoGetAttribute_float(info, name, &value));
    return value;
  };
  const auto integer = [&](const char* name) {
    int64_t value = 0;
    found(name, "an integer", api.KernelInfoGetAttribute_int64(info, name, &value));
    return value;
  };
  const auto flag = [&](const char* name) {
    const int64_t value = integer(name);
    if (value != 0 && value != 1) fail(TS_BAD_VALUE, name, " is ", value, "; expected 0 or 1");
    return int32_t(value);
  };

  if (variant.op == Operator::kNextToken) return;
  scale_ = real("scale");
  if (variant.op == Operator::kPackedSoftmax) {
    heads_ = integer("heads");
    return;
  }
  const bool cached = variant.is_cached();
  const bool packed = variant.op == Operator::kPackedAttention;
  band_ = {integer("window_left"), cached ? 0 : integer("window_right"), 0,
           cached || packed ? 0 : flag("top_left")};
  if (variant.op == Operator::kSoftmax) return;

  softcap_ = real("softcap");
  default_scale_ = flag("default_scale");
  tokens_first_ = variant.is_stacked();
  if (packed || variant.is_stacked()) return;

  using Axes = std::array<int64_t, 4>;
  Axes perm{};
  size_t count = perm.size();
  found("perm", "four integers",
        api.KernelInfoGetAttributeArray_int64(info, "perm", perm.data(), &count));
  tokens_first_ = perm == Axes{0, 2, 1, 3};
  if (!tokens_first_ && perm != Axes{0, 1, 2, 3})
    fail(TS_BAD_VALUE, "perm must be [0, 1, 2, 3] or [0, 2, 1, 3]");
}

Node::~Node() {
  for (void* data : allocations_) api_.ReleaseStatus(api_.AllocatorFree(allocator_, data));
  if (allocator_) api_.ReleaseAllocator(allocator_);
}

void Node::compute(OrtKernelContext* context) {
  // Runs may share a stream, and so its scratch memory. Their launches must then not interleave.
  std::unique_lock lock(mutex_, std::defer_lock);
  if (variant_.device == TS_CUDA) lock.lock();
  Run run(*this, context);
  switch (variant_.op) {
    case Operator::kSoftmax:
    case Operator::kPackedSoftmax: return softmax(run);
    case Operator::kNextToken: return next_token(run);
    default: return attention(run);
  }
}

void Node::next_token(Run& run) {
  TsNextToken call{};
  call.logits = run.next_input();
  call.draws = run.next_input();
  call.tokens = run.next_output(shaped(TS_INT64, {call.logits.shape[0]}));
  require(ts_next_token(&call, &run.context));
}

void Node::softmax(Run& run) const {
  TsSoftmax call{};
  call.options.band = band_;
  call.options.scale = scale_;
  call.options.heads = heads_;
  call.scores = run.next_input();
  if (variant_.op == Operator::kPackedSoftmax) call.options.seqlens = run.next_input();
  if (variant_.masked) call.mask = run.next_input();
  if (variant_.biased) call.bias = run.next_input();
  call.out = run.next_output(call.scores);
  require(ts_softmax(&call, &run.context));
}

void Node::attention(Run& run) const {
  const auto laid_out = [&](const TsTensor& t) {
    return tokens_first_ ? swap_heads_and_tokens(t) : t;
  };
  const bool cached = variant_.is_cached();
  TsAttention call{};
  call.band = band_;
  call.scale = scale_;
  call.softcap = softcap_;
  call.default_scale = default_scale_;
  TsTensor qkv{};
  if (variant_.is_stacked()) {
    qkv = run.next_input();
  } else {
    for (TsTensor* t : {&call.q, &call.k, &call.v}) *t = laid_out(run.next_input());
  }
  if (cached) {
    for (TsTensor* t : {&call.k_cache, &call.v_cache, &call.lengths}) *t = run.next_input();
  }
  if (variant_.is_stacked()) unstack(qkv, call);
  if (variant_.op == Operator::kPackedAttention) {
    for (TsTensor* t : {&call.cu_seqlens_q, &call.cu_seqlens_k}) *t = run.next_input();
  }
  if (variant_.masked) call.mask = run.next_input();
  if (variant_.biased) call.bias = run.next_input();

  // Output shapes come from the inputs, so those are checked before anything is allocated.
  const TsContext check_only{};
  require(ts_attention(&call, &check_only));
  TsTensor out = call.q;
  out.shape[out.rank - 1] = call.v.shape[out.rank - 1];
  out = contiguous(laid_out(out));
  const TsTensor merged =
      shaped(out.dtype, {out.shape[0], out.shape[1], out.shape[2] * out.shape[3]});
  out.data = run.next_output(variant_.is_stacked() ? merged : out).data;
  call.out = laid_out(out);

  // A present that is not bound to its past starts as a copy of it.
  for (TsTensor* cache : {&call.k_cache, &call.v_cache}) {
    if (!cached) break;
    const TsTensor present = run.next_output(*cache);
    if (present.data != cache->data) {
      require(ts_copy(present.data, cache->data, numel(present) * size_of(present.dtype),
                      &run.context));
    }
    *cache = present;
  }
  require(ts_attention(&call, &run.context));
}

}  // namespace ts::ort
