// Where a warp's scores lie, as the modifiers need to know it. A site gives for row r
//
//   head(r)               the query head
//   distance(band, r, i)  the steps from the key of score (r, i) to the query's position
//
// and applies the problem's bias and dense mask, each from wherever its kernel keeps them.
#pragma once

#include "cuda/attention/common/mask_blocks.cuh"

namespace ts::cuda {

// element(view, r, i) is the address of score (r, i)'s element.
template <class Scores, class Element, class T = typename Scores::Operand>
TS_DEVICE void add_bias_elements(const View& bias, Scores& scores, Element element) {
  const auto add = [&](auto type) {
    scores.for_each([&](float& s, int r, int i) {
      s = add_bias(s, __ldg(reinterpret_cast<const decltype(type)*>(element(bias, r, i))));
    });
  };
  kIsFloat32<T> || bias.dtype == TS_FLOAT32 ? add(float{}) : add(T{});
}

// Neighbouring rows of one head. They are queries, or keys if kTransposed.
template <class Scores, bool kTransposed = false>
struct PatchSite {
  Patch at;
  MaskWords<4 * Scores::kColumns> kept;

  TS_DEVICE int head(int) const { return at.head; }
  // In this form, the scores on one diagonal share their subtraction.
  TS_DEVICE float distance(const Band& band, int r, int i) const {
    const float first = band.position_of<int>(at.row + Scores::row(0), at.rows, at.columns) -
                        at.column - Scores::column(0);
    return first - (Scores::column_step(i) - 8 * r);
  }

  TS_DEVICE void apply_mask(const View&, Scores& scores) const { kept.hide(scores); }
  TS_DEVICE void apply_bias(const View& bias, Scores& scores) const {
    add_bias_elements(bias, scores, [&](const View& view, int r, int i) {
      const int down = min(at.row + Scores::row(r), at.rows - 1),
                across = min(at.column + Scores::column(i), at.columns - 1);
      return view.at(at.b, at.head, kTransposed ? across : down) +
             unsigned(kTransposed ? down : across) * unsigned(view.column);
    });
  }
};

struct SharedRow {
  unsigned head, query;  // the query counts from the start of its sequence
};

// Rows of any of the heads that share the keys from `key` on.
template <class Scores>
struct SharedRowSite {
  const SharedRow (&rows)[Scores::kRows];
  unsigned b;
  int queries, key, keys;

  TS_DEVICE int head(int r) const { return rows[r].head; }
  TS_DEVICE float distance(const Band& band, int r, int i) const {
    const float first =
        band.position_of<int>(rows[r].query, queries, keys) - key - Scores::column(0);
    return first - Scores::column_step(i);
  }

  TS_DEVICE void apply_mask(const View& mask, Scores& scores) const {
    scores.for_each([&](float& s, int r, int i) { s = __ldg(element(mask, r, i)) ? s : -kInf; });
  }
  TS_DEVICE void apply_bias(const View& bias, Scores& scores) const {
    add_bias_elements(bias, scores,
                      [&](const View& view, int r, int i) { return element(view, r, i); });
  }

  TS_DEVICE const char* element(const View& view, int r, int i) const {
    return view.at(b, rows[r].head, rows[r].query) +
           unsigned(min(key + Scores::column(i), keys - 1)) * unsigned(view.column);
  }
};

}  // namespace ts::cuda
