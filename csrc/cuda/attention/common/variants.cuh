// What the attention kernels are compiled for, and the choice among those forms.
#pragma once

#include "cuda/attention/common/modifiers.cuh"
#include "cuda/runtime/launch.h"

namespace ts::cuda {

// Kernels are compiled for each head size in such a list, and round others up.
template <int... kSizes>
struct HeadSizes {
  // False if `size` is larger than all of them.
  template <class Body>
  static bool round_up(int size, Body body) {
    return ((size <= kSizes && (body(std::integral_constant<int, kSizes>{}), true)) || ...);
  }
};

enum class Pages { kMaybe, kNever, kAlways };

// The modifiers that a kernel has code for, in the order in which they apply.
template <bool kAsks, class... Modifiers>
struct Modified {
  template <class Modifier>
  static constexpr bool kHas = (std::is_same_v<Modifier, Modifiers> || ...);
  static constexpr bool kIsPlain = sizeof...(Modifiers) == 0, kIsFlexible = kAsks;
  static constexpr bool kIsSmall = false, kHasNarrowValues = false;
  static constexpr bool kIsQuantised = false, kIsBare = false;
  static constexpr Pages kPages = Pages::kMaybe;

  template <class Modifier>
  static TS_DEVICE bool uses(const AttentionProblem& p) {
    return kHas<Modifier> && (!kAsks || Modifier::is_wanted(p));
  }

  // Calls after(modifier) after each, used or not.
  template <class Scores, class Site, class After>
  static TS_DEVICE void modify([[maybe_unused]] const AttentionProblem& p,
                               [[maybe_unused]] Scores& scores, [[maybe_unused]] const Site& site,
                               [[maybe_unused]] After after) {
    (modify_by<Modifiers>(p, scores, site, after), ...);
  }

  template <class Scores, class Site>
  static TS_DEVICE void modify(const AttentionProblem& p, Scores& scores, const Site& site) {
    modify(p, scores, site, [](auto) {});
  }

  // Whether the problem wants just those of these modifiers that Other has.
  template <class Other>
  static bool wants_exactly(const AttentionProblem& p) {
    return ((Modifiers::is_wanted(p) == Other::template kHas<Modifiers>) && ...);
  }

 private:
  template <class Modifier, class Scores, class Site, class After>
  static TS_DEVICE void modify_by(const AttentionProblem& p, Scores& scores, const Site& site,
                                  After after) {
    if (uses<Modifier>(p)) Modifier::apply(p, scores, site);
    after(Modifier{});
  }
};

// A variant always applies its modifiers. Plain needs no more than a folded scale, the band and a
// padding mask. Flexible asks the problem, and so serves any.
template <class... Modifiers>
using Variant = Modified<false, Modifiers...>;
using Plain = Variant<>;
using Dropped = Variant<Dropping>;
using Capped = Variant<Softcap>;
using Sloped = Variant<Alibi>;
using Masked = Variant<DenseMask>;
using Biased = Variant<Scale, Bias>;
using Flexible = Modified<true, Scale, Softcap, Alibi, Bias, DenseMask, Dropping>;

// With blocks of half as many rows, to fill the GPU when there are few.
template <class Base>
struct Small : Base {
  static constexpr bool kIsSmall = true;
};

// The commonest calls are quicker without the code for the other layout.
template <class Base>
struct Contiguous : Base {
  static constexpr Pages kPages = Pages::kNever;
};

template <class Base>
struct Paged : Base {
  static constexpr Pages kPages = Pages::kAlways;
};

// Reads 8-bit pages.
template <class Base>
struct Quantised : Paged<Base> {
  static constexpr bool kIsQuantised = true;
};

// Decodes with no code to rotate, or to start beside another launch.
template <class Base>
struct Bare : Base {
  static constexpr bool kIsBare = true;
};

template <Pages kPages, class ProblemOrCache>
TS_INLINE bool is_paged(const ProblemOrCache& p) {
  return kPages == Pages::kMaybe ? p.is_paged() : kPages == Pages::kAlways;
}

// For values of at most kNarrowValues columns beside wider keys.
constexpr int kNarrowValues = 128;
template <class Base>
struct NarrowValues : Base {
  static constexpr bool kHasNarrowValues = true;
};

// Flexible leaves its registers to the modifiers.
template <class V>
constexpr bool kHasSmallBlocks = V::kIsSmall || V::kIsFlexible;

// Whether a variant's few registers go to nothing but its arithmetic.
template <class V>
constexpr bool kIsLight = !V::template kHas<Bias> && !V::template kHas<Dropping>;

template <class V>
bool serves(const AttentionProblem& p, bool is_light) {
  if (is_paged<V::kPages>(p) != p.is_paged()) return false;
  if (V::kIsQuantised != (p.k_scales.data != nullptr)) return false;
  if (V::kIsFlexible) return true;
  if ((V::kIsSmall || V::kIsBare) && !is_light) return false;
  if (V::kHasNarrowValues && (p.v_dim > kNarrowValues || p.dim <= kNarrowValues)) return false;
  // Biased has room for halves only. Capped takes the cap's derivative from the score as weighed,
  // which is the capped one unless that is huge.
  if (V::template kHas<Bias> && p.bias.dtype != p.q.dtype) return false;
  if (V::template kHas<Softcap> && p.softcap > kLargestOffset / 2) return false;
  return Flexible::wants_exactly<V>(p);
}

// A variant, and the head sizes that it is compiled for.
template <class V, int... kSizes>
struct Compiled {
  template <class Body>
  static bool try_with(const AttentionProblem& p, bool is_light, Body body) {
    return serves<V>(p, is_light) &&
           HeadSizes<kSizes...>::round_up(greater(p.dim, p.v_dim),
                                          [&](auto dim) { body(dim, V{}); });
  }
};

// Calls body(T{}, head size, variant) for the first of the choices that serves the problem. Small
// and bare ones serve only if the caller says that it `is_light`.
template <class... Choices, class Body>
void with_float32_variant(const AttentionProblem& p, Body body, bool is_light = false) {
  (Choices::try_with(p, is_light, [&](auto dim, auto variant) { body(float{}, dim, variant); }) ||
   ...);
}

template <class... Choices, class Body>
void with_half_variant(const AttentionProblem& p, Body body, bool is_light = false) {
  const auto with_type = [&](auto dim, auto variant) {
    p.q.dtype == TS_FLOAT16 ? body(__half{}, dim, variant) : body(__nv_bfloat16{}, dim, variant);
  };
  (Choices::try_with(p, is_light, with_type) || ...);
}

}  // namespace ts::cuda
