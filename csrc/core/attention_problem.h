// One checked attention call, as every attention kernel receives it.
#pragma once

#include "core/dtype.h"
#include "core/mask_rule.h"

namespace ts {

constexpr int kMaxHeadSize = 512;

// A [batch, head, row, column] tensor. Strides count bytes.
struct View {
  char* data;
  int64_t batch, head, row, column;
  int dtype;

  TS_INLINE char* at(int64_t b, int64_t h, int64_t r) const {
    return data + b * batch + h * head + r * row;
  }
};

struct AttentionProblem {
  View q, k, v, out;  // with a cache, k and v are the caches
  View new_k, new_v;  // what to append to them
  View mask, bias;    // broadcast to the scores; null when absent
  Integers lengths;
  Band band;
  int64_t batch, kv_heads, group, queries, capacity;
  int dim, v_dim;
  float scale, softcap;
  bool cached;

  TS_INLINE int64_t q_heads() const { return kv_heads * group; }

  // The query rows that read one K/V head. Row r is query r / group of its head r % group.
  TS_INLINE int64_t shared_rows() const { return queries * group; }

  // How many keys sequence b has once the new ones are in, or -1 if its length is out of range.
  TS_INLINE int64_t keys(int64_t b) const {
    if (!cached) return capacity;
    const int64_t length = lengths[b];
    return length < 0 || length > capacity - queries ? -1 : length + queries;
  }

  // True when one mask row serves all heads and queries of a sequence, as a padding mask does.
  TS_INLINE bool mask_is_per_key() const { return mask.data && mask.head == 0 && mask.row == 0; }
};

}  // namespace ts
