// Divides a call into tasks and runs them on the caller's threads.
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "core/dispatch/devices.h"
#include "core/dispatch/kernels.h"
#include "core/error.h"
#include "core/tensor.h"
#include "cpu/kernels.h"

namespace ts::cpu {
namespace {

// The widest instruction set this processor has, or a narrower one named by TE_SOFTMAX_CPU_ISA.
const KernelTable& choose_table() {
  std::vector<const KernelTable*> usable{&baseline::kTable};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    usable.push_back(&avx2::kTable);
  if (__builtin_cpu_supports("avx512f")) usable.push_back(&avx512::kTable);
#endif
  const char* const wanted = std::getenv("TE_SOFTMAX_CPU_ISA");
  if (!wanted || !*wanted) return *usable.back();
  std::string names;
  for (const KernelTable* table : usable) {
    if (std::strcmp(table->name, wanted) == 0) return *table;
    names += std::string(" ") + table->name;
  }
  fail(TS_BAD_VALUE, "TE_SOFTMAX_CPU_ISA is '", wanted, "'; this processor runs:", names);
}

const KernelTable& table() {
  static const KernelTable& chosen = choose_table();
  return chosen;
}

// `work` is a rough count of operations. Below kWorthThreads, waking threads costs more than it
// saves.
template <class Task>
void run_tasks(const TsContext& context, int64_t count, int64_t work, Task task) {
  constexpr int64_t kWorthThreads = 1 << 16;
  if (!context.parallel_for || count < 2 || work < kWorthThreads) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  struct Job {
    Task& task;
    std::atomic<bool> out_of_memory{false};
  } job{task};
  const TsTask run_one = [](void* argument, size_t i) {
    Job& job = *static_cast<Job*>(argument);
    try {
      job.task(int64_t(i));
    } catch (const std::exception&) {
      job.out_of_memory = true;
    }
  };
  if (context.parallel_for(context.owner, count, run_one, &job) != 0)
    fail(TS_FAILED, "the thread pool failed");
  if (job.out_of_memory) fail(TS_FAILED, "out of memory for a kernel's scratch space");
}

int64_t work_of(const AttentionProblem& p) {
  return int64_t(lesser(
      double(p.batch * p.kv_heads * p.shared_rows()) * p.capacity * (p.dim + p.v_dim), 1e18));
}

// Points `t` to a contiguous float32 copy of itself, which the result owns.
std::vector<float> to_floats(TsTensor& t) {
  if (!present(t)) return {};
  std::vector<float> floats(t.shape[0]);
  table().read_row(floats.data(), static_cast<const char*>(t.data), t.dtype,
                   t.strides[0] * size_of(t.dtype), t.shape[0]);
  t = {floats.data(), TS_FLOAT32, 1, {t.shape[0]}, {1}};
  return floats;
}

// attention/mask_summary.h says what it holds.
struct MaskSummary {
  std::vector<uint8_t> bytes;
  View view{};

  MaskSummary(const AttentionProblem& p, const TsContext& context) {
    if (!p.mask.data || p.shared_rows() == 0) return;
    int64_t longest = 0;
    for (int64_t b = 0; b < p.batch; ++b) longest = greater(longest, p.keys(b, p.queries));
    const int64_t batch = p.mask.batch ? p.batch : 1, heads = p.mask.head ? p.kv_heads : 1,
                  runs = p.mask.row ? ceil_div(p.queries, kSummaryQueries) : 1,
                  keys = p.mask.column ? longest : 1, rows = batch * heads * runs;
    bytes.resize(rows * keys);
    view = {reinterpret_cast<char*>(bytes.data()),
            batch > 1 ? heads * runs * keys : 0,
            heads > 1 ? runs * keys : 0,
            runs > 1 ? keys : 0,
            keys > 1,
            TS_UINT8};
    run_tasks(context, rows, rows * keys / 4, [&](int64_t i) {
      table().summarise_mask(p, i / runs / heads, i / runs % heads, i % runs,
                             bytes.data() + i * keys, keys);
    });
  }
};

// `choose` gives the kernel of a sequence, or kCount to leave it out. Tasks go sequence by
// sequence, and then head by head, so that neighbours read the same keys.
template <class Choose>
void attend(const AttentionProblem& p, const MaskSummary& mask, const TsContext& context,
            Choose choose) {
  const KernelTable& kernels = table();
  const auto blocks_of = [&](const Extent& e) {
    return choose(e) == Kernel::kCount ? 0 : ceil_div(e.queries * p.group, kPrefillRows);
  };
  std::vector<int64_t> starts(p.sequences() + 1);
  for (int64_t s = 0; s < p.sequences(); ++s)
    starts[s + 1] = starts[s] + p.kv_heads * blocks_of(p.extent(s));
  run_tasks(context, starts.back(), work_of(p), [&](int64_t task) {
    const auto start = std::upper_bound(starts.begin(), starts.end(), task) - 1;
    const Extent extent = p.extent(start - starts.begin());
    const int64_t blocks = blocks_of(extent), index = task - *start;
    const KeyHead head{extent.b, index / blocks, extent, mask.view};
    // Under a causal mask the last rows take longest, so they start first.
    const int64_t first_row = (blocks - 1 - index % blocks) * kPrefillRows;
    switch (choose(extent)) {
      case Kernel::kCpuAttentionDecode: return kernels.attention_decode(p, head);
      case Kernel::kCpuAttentionInvariant: return kernels.attention_invariant(p, head, first_row);
      default: return kernels.attention_prefill(p, head, first_row);
    }
  });
}

bool runs(Kernel kernel, const AttentionProblem& p) {
  for (int64_t sequence = 0; sequence < p.sequences(); ++sequence) {
    const int64_t queries = p.extent(sequence).queries;
    if (queries > 0 && choose_cpu_attention(p, queries) == kernel) return true;
  }
  return false;
}

void append(const AttentionProblem& p, const TsContext& context) {
  const int64_t elements = p.batch * p.kv_heads * p.queries * (p.dim + p.v_dim);
  if (elements == 0) return;
  run_tasks(context, p.sequences() * p.kv_heads, elements, [&](int64_t i) {
    const Extent extent = p.extent(i / p.kv_heads);
    if (p.k.dtype == TS_INT8) return table().append_in_8_bits(p, extent, i % p.kv_heads);
    for (int64_t token = 0; token < extent.queries; ++token)
      p.append(extent, i % p.kv_heads, token);
  });
}

std::vector<Sequence> sequences_of(const SoftmaxProblem& p) {
  std::vector<Sequence> sequences;
  int64_t start = 0, first_key = 0;
  for (int64_t b = 0; b < p.seqlens.count; ++b) {
    const int64_t length = p.seqlens[b];
    if (length > 0) sequences.push_back({length, start, first_key});
    start += p.heads * length * length;
    first_key += length;
  }
  return sequences;
}

void sum_per_key(const SoftmaxProblem& p, const Sequence& s) {
  const float* grad = reinterpret_cast<const float*>(p.extra) + s.start;
  std::vector<double> sums(s.length);
  for (int64_t r = 0; r < p.heads * s.length; ++r, grad += s.length) {
    for (int64_t j = 0; j < s.length; ++j) sums[j] += grad[j];
  }
  std::copy(sums.begin(), sums.end(), p.grad_key_bias + s.first_key);
}

// A task takes the rows that start within its stretch of the elements.
void run_softmax(const SoftmaxProblem& p, const TsContext& context) {
  if (p.elements == 0) return;
  constexpr int64_t kStretch = 1 << 13;
  const auto kernel = p.backward ? table().softmax_backward_row : table().softmax_row;
  const std::vector<Sequence> sequences = sequences_of(p);
  count_launch(p.backward ? Kernel::kCpuSoftmaxBackward : Kernel::kCpuSoftmax);
  run_tasks(context, ceil_div(p.elements, kStretch), 4 * p.elements, [&](int64_t task) {
    const int64_t begin = task * kStretch, end = lesser(begin + kStretch, p.elements);
    if (!p.packed) {
      for (int64_t r = ceil_div(begin, p.width); r * p.width < end; ++r) kernel(p, p.dense_row(r));
      return;
    }
    auto s = std::partition_point(sequences.begin(), sequences.end(),
                                  [&](const Sequence& other) { return other.start <= begin; });
    for (--s; s != sequences.end() && s->start < end; ++s) {
      const int64_t last = lesser(p.heads * s->length, ceil_div(end - s->start, s->length));
      for (int64_t r = ceil_div(greater<int64_t>(begin - s->start, 0), s->length); r < last; ++r) {
        kernel(p, p.packed_row(*s, r));
      }
    }
  });
  if (p.grad_key_bias) {
    run_tasks(context, sequences.size(), p.elements,
              [&](int64_t i) { sum_per_key(p, sequences[i]); });
  }
}

}  // namespace

float* scratch(int64_t floats) {
  struct alignas(64) Line {
    float values[16];
  };
  thread_local std::vector<Line> memory;
  if (int64_t(memory.size()) * 16 <= floats) memory.resize(floats / 16 + 1);
  return memory.front().values;
}

const char* instructions() { return table().name; }

void run(const TsAttention& given, const TsContext& context) {
  TsAttention call = given;
  const std::vector<float> sinks = to_floats(call.sinks), slopes = to_floats(call.alibi_slopes);
  const AttentionProblem p = describe(call);
  if (p.cached) append(p, context);
  if (p.batch * p.kv_heads * p.shared_rows() == 0) return;
  if (p.v_dim == 0 && !p.log_sum_exp && !p.lse.data) return;

  for (const Kernel kernel : {Kernel::kCpuAttentionPrefill, Kernel::kCpuAttentionDecode,
                              Kernel::kCpuAttentionInvariant}) {
    if (runs(kernel, p)) count_launch(kernel);
  }
  attend(p, MaskSummary(p, context), context,
         [&](const Extent& e) { return choose_cpu_attention(p, e.queries); });
}

void run(const TsAttentionBackward& given, const TsContext& context) {
  const KernelTable& kernels = table();
  TsAttentionBackward call = given;
  const std::vector<float> sinks = to_floats(call.forward.sinks),
                           slopes = to_floats(call.forward.alibi_slopes);
  call.forward.lse = {};
  call.deterministic = true;
  GradientProblem g = describe(call);
  AttentionProblem& p = g.forward;
  if (p.batch * p.kv_heads == 0) return;
  const MaskSummary mask(p, context);

  // The backward kernel adds up a score as the prefill kernel does, and needs its very bits.
  std::vector<LogSumExp> matching;
  if (runs(Kernel::kCpuAttentionDecode, p)) {
    matching.assign(p.log_sum_exp, p.log_sum_exp + p.batch * p.kv_heads * p.shared_rows());
    p.log_sum_exp = matching.data();
    AttentionProblem without_values = p;
    without_values.v_dim = 0;
    attend(without_values, mask, context, [&](const Extent& e) {
      const bool decoded = choose_cpu_attention(p, e.queries) == Kernel::kCpuAttentionDecode;
      return decoded ? Kernel::kCpuAttentionPrefill : Kernel::kCount;
    });
  }

  count_launch(Kernel::kCpuAttentionBackward);
  run_tasks(context, p.sequences() * p.kv_heads / g.turns(), 2 * work_of(p), [&](int64_t task) {
    for (int64_t turn = 0; turn < g.turns(); ++turn) {
      const Heads heads = g.heads_of_turn(turn);
      const int64_t head = heads.first + task * heads.step, sequence = head / p.kv_heads;
      kernels.attention_backward(
          g, {p.packed ? 0 : sequence, head % p.kv_heads, p.extent(sequence), mask.view});
    }
  });
}

void run(const TsSoftmax& call, const TsContext& context) { run_softmax(describe(call), context); }

void run(const TsSoftmaxBackward& call, const TsContext& context) {
  run_softmax(describe(call), context);
}

}  // namespace ts::cpu
