// Appends a sequence's new tokens to 8-bit pages, each row with a scale of its own.
#pragma once

#include "core/ops/attention.h"
#include "cpu/simd/convert.h"

namespace ts::cpu::TS_ISA {

inline void append_rounded(const KvCache& cache, int64_t token, int64_t key) {
  float row[kMaxHeadSize], largest = 0.f;
  read_row(row, cache.new_token(token), cache.fresh.dtype, cache.fresh.column, cache.size);
  bool is_finite = true;
  for (int i = 0; i < cache.size; ++i) {
    largest = greater(largest, __builtin_fabsf(row[i]));
    is_finite &= __builtin_fabsf(row[i]) < kInf;
  }
  const float scale = cache.scale(key) = is_finite ? largest / kMostSteps : kNaN;
  for_each<int8_t>(cache.slot(key), cache.stored.column, 0, cache.size, [&](int64_t i, int8_t& x) {
    x = int8_t(scale > 0.f ? clamp(__builtin_rintf(row[i] / scale), -kMostSteps, kMostSteps) : 0.f);
  });
}

inline void append_in_8_bits(const AttentionProblem& p, const Extent& e, int64_t kv_head) {
  for (int64_t token = 0; token < e.seeing_queries(); ++token) {
    const int64_t key = e.keys - e.queries + token;
    append_rounded(p.keys_of(e, kv_head), token, key);
    append_rounded(p.values_of(e, kv_head), token, key);
  }
}

}  // namespace ts::cpu::TS_ISA
