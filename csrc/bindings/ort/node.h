// One fused node of a running ONNX Runtime session. docs/onnx.md lists inputs and attributes.
#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "bindings/ort_api.h"
#include "te_softmax.h"

namespace ts::ort {

enum class Operator {
  kSoftmax,
  kPackedSoftmax,
  kAttention,
  kCachedAttention,
  kStackedCachedAttention,
  kPackedAttention,
  kNextToken
};

struct Variant {
  Operator op;
  bool masked, biased;
  TsDevice device;

  bool is_stacked() const { return op == Operator::kStackedCachedAttention; }
  bool is_cached() const { return op == Operator::kCachedAttention || is_stacked(); }
};

// Throws if ONNX Runtime reports a failure.
void require(const Api& api, OrtStatus* status);

class Node {
 public:
  Node(const Api& api, Variant variant, const OrtKernelInfo* info);
  Node(const Node&) = delete;
  ~Node();

  void compute(OrtKernelContext* context);
  const Api& api() const { return api_; }

 private:
  class Run;
  struct Buffer {
    void* data;
    size_t bytes;
  };

  void softmax(Run& run) const;
  void attention(Run& run) const;
  static void next_token(Run& run);

  const Api& api_;
  const Variant variant_;
  TsBand band_{-1, -1, 0, 0};
  float scale_ = 1, softcap_ = 0;
  int32_t default_scale_ = 0;
  int64_t heads_ = 0;
  bool tokens_first_ = false;

  // GPU scratch memory comes from the session's allocator, which does not know when a stream is
  // done with it, and a captured CUDA graph keeps its address. So it is kept, per stream, for as
  // long as the node lives.
  std::mutex mutex_;
  OrtAllocator* allocator_ = nullptr;
  std::map<std::pair<void*, int>, Buffer> scratch_;  // by stream and by order within a run
  std::vector<void*> allocations_;
};

}  // namespace ts::ort
