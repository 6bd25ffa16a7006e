// The CPU kernels are compiled once per instruction set. A kernel is a set of independent tasks
// whose division does not depend on the number of threads, so neither does the result.
#pragma once

#include "core/attention_problem.h"
#include "core/softmax_problem.h"

namespace ts::cpu {

constexpr int kPrefillRows = 64;

// One K/V head of one sequence.
struct KeyHead {
  int64_t b, kv_head;
  Extent extent;

  TS_INLINE char* key_in(const View& view, int64_t key) const {
    return view.at(b, kv_head, extent.first_key + key);
  }
};

struct KernelTable {
  const char* name;
  void (*softmax_row)(const SoftmaxProblem&, const Row&);
  void (*softmax_backward_row)(const SoftmaxProblem&, const Row&);
  void (*attention_prefill)(const AttentionProblem&, const KeyHead&, int64_t first_row);
  void (*attention_decode)(const AttentionProblem&, const KeyHead&);
  void (*attention_backward)(const GradientProblem&, const KeyHead&);
};

namespace baseline {
extern const KernelTable kTable;
}
namespace avx2 {
extern const KernelTable kTable;
}
namespace avx512 {
extern const KernelTable kTable;
}

// The calling thread's scratch memory, 64-byte aligned and valid until it asks again.
float* scratch(int64_t floats);

}  // namespace ts::cpu
