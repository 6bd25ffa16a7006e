// The CPU kernels are compiled once per instruction set. A kernel is a set of independent tasks
// whose division does not depend on the number of threads, so neither does the result.
#pragma once

#include "core/ops/softmax.h"
#include "cpu/attention/tasks.h"

namespace ts::cpu {

struct KernelTable {
  const char* name;
  void (*softmax_row)(const SoftmaxProblem&, const Row&);
  void (*softmax_backward_row)(const SoftmaxProblem&, const Row&);
  void (*attention_prefill)(const AttentionProblem&, const KeyHead&, int64_t first_row);
  void (*attention_decode)(const AttentionProblem&, const KeyHead&);
  void (*attention_invariant)(const AttentionProblem&, const KeyHead&, int64_t first_row);
  void (*attention_backward)(const GradientProblem&, const KeyHead&);
  void (*append_in_8_bits)(const AttentionProblem&, const Extent&, int64_t kv_head);
  void (*summarise_mask)(const AttentionProblem&, int64_t b, int64_t kv_head, int64_t run,
                         uint8_t* summary, int64_t keys);
  void (*read_row)(float* to, const char* row, int dtype, int64_t stride, int64_t n);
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

}  // namespace ts::cpu
