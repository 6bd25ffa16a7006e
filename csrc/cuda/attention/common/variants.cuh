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
  static bool round_up([[maybe_unused]] int size, [[maybe_unused]] Body body) {
    return ((size <= kSizes && (body(std::integral_constant<int, kSizes>{}), true)) || ...);
  }
};

// The modifiers that a kernel has code for, in the order in which they apply. One that stands alone
// is always on. Of several, the kernel asks the problem.
template <class... Modifiers>
struct Variant {
  template <class Modifier>
  static constexpr bool kHas = (std::is_same_v<Modifier, Modifiers> || ...);
  static constexpr bool kIsPlain = sizeof...(Modifiers) == 0, kIsSmall = false;

  template <class Modifier>
  static TS_DEVICE bool uses(const AttentionProblem& p) {
    return kHas<Modifier> && (sizeof...(Modifiers) == 1 || Modifier::is_wanted(p));
  }

  // Calls after(modifier) after each, used or not.
  template <class Scores, class Element, class After>
  static TS_DEVICE void modify([[maybe_unused]] const AttentionProblem& p,
                               [[maybe_unused]] Scores& scores, [[maybe_unused]] Element element,
                               [[maybe_unused]] After after) {
    ((uses<Modifiers>(p) ? Modifiers::apply(p, scores, element) : void(), after(Modifiers{})), ...);
  }

  template <class Scores, class Element>
  static TS_DEVICE void modify(const AttentionProblem& p, Scores& scores, Element element) {
    modify(p, scores, element, [](auto) {});
  }

  // Whether the problem wants just those of these modifiers that Other has.
  template <class Other>
  static bool wants_exactly(const AttentionProblem& p) {
    return ((Modifiers::is_wanted(p) == Other::template kHas<Modifiers>) && ...);
  }
};

// Plain needs no more than a folded scale, the band and a padding mask. Flexible serves any
// problem.
using Plain = Variant<>;
using Dropped = Variant<Dropping>;
using Flexible = Variant<Scale, Softcap, Bias, DenseMask, Dropping>;

// With blocks of half as many rows, to fill the GPU when there are few.
template <class Base>
struct Small : Base {
  static constexpr bool kIsSmall = true;
};

template <class V>
constexpr bool kIsFlexible = std::is_same_v<V, Flexible>;

// Flexible leaves its registers to the modifiers.
template <class V>
constexpr bool kHasSmallBlocks = V::kIsSmall || kIsFlexible<V>;

// A variant, and the head sizes that it is compiled for.
template <class V, int... kSizes>
struct Compiled {
  template <class Body>
  static bool try_with(const AttentionProblem& p, bool few, Body body) {
    return (few || !V::kIsSmall) && (kIsFlexible<V> || Flexible::wants_exactly<V>(p)) &&
           HeadSizes<kSizes...>::round_up(greater(p.dim, p.v_dim),
                                          [&](auto dim) { body(dim, V{}); });
  }
};

// Calls body(T{}, head size, variant) for the first of the choices that serves the problem. Small
// ones serve only if the rows are `few`.
template <class... Choices, class Body>
void with_float32_variant(const AttentionProblem& p, Body body, bool few = false) {
  (Choices::try_with(p, few, [&](auto dim, auto variant) { body(float{}, dim, variant); }) || ...);
}

template <class... Choices, class Body>
void with_half_variant(const AttentionProblem& p, Body body, bool few = false) {
  const auto with_type = [&](auto dim, auto variant) {
    p.q.dtype == TS_FLOAT16 ? body(__half{}, dim, variant) : body(__nv_bfloat16{}, dim, variant);
  };
  (Choices::try_with(p, few, with_type) || ...);
}

}  // namespace ts::cuda
