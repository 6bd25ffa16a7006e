// A warpgroup's products of float32 operands, from their bf16 parts (parts.cuh).
//
// Of the nine products of parts, six are large enough to show in a float32. The tensor cores round
// their sums towards zero. So they take the small products first, and sum no more than one tile
// before an ordinary add takes over.
#pragma once

#include "cuda/attention/sm90/parts.cuh"
#include "cuda/primitives/fragment_float32.cuh"
#include "cuda/primitives/sm90/wgmma.cuh"

namespace ts::cuda::sm90 {

template <int kPart>
using Part = std::integral_constant<int, kPart>;

// Calls multiply(adds, depth, left part, right part) for each 16 of kDepth. Part 0 is the high one.
template <int kDepth, class Multiply>
TS_DEVICE void for_each_product(Multiply multiply) {
  constexpr std::true_type kAdds;
  const auto small_ones = [&](auto first_adds, int depth) {
    multiply(first_adds, depth, Part<2>{}, Part<0>{});
    multiply(kAdds, depth, Part<0>{}, Part<2>{});
    multiply(kAdds, depth, Part<1>{}, Part<1>{});
    multiply(kAdds, depth, Part<1>{}, Part<0>{});
    multiply(kAdds, depth, Part<0>{}, Part<1>{});
  };
  small_ones(std::false_type{}, 0);
#pragma unroll
  for (int depth = 16; depth < kDepth; depth += 16) small_ones(kAdds, depth);
#pragma unroll
  for (int depth = 0; depth < kDepth; depth += 16) multiply(kAdds, depth, Part<0>{}, Part<0>{});
}

// An own tile as the left operand of many products. Half of them take its high part, which can stay
// in registers and so leave shared memory's bandwidth to the right operand.
template <int kDim, bool kHoldsHigh>
struct LeftParts {
  Descriptor<kBox, kParts * kDim> tile;
  Packed<kDim> high;

  TS_DEVICE explicit LeftParts(Descriptor<kBox, kParts * kDim> tile) : tile(tile) {
    if constexpr (kHoldsHigh) high.load({tile.tile});
  }

  // 16 columns of one part.
  template <int kPart>
  TS_DEVICE decltype(auto) at(int column) const {
    if constexpr (kHoldsHigh && kPart == 0) {
      return (high.blocks[column / 16]);
    } else {
      return tile.at(0, kPart * kDim + column);
    }
  }
};

// Starts dots = left * right^T. With the two tiles swapped, kSwapped gives the same bits.
template <bool kSwapped = false, int kDim, bool kHoldsHigh>
TS_DEVICE void start_dots(Fragment<float, 1, kBox>& dots, const LeftParts<kDim, kHoldsHigh>& left,
                          Descriptor<kBox, kParts * kDim> right) {
  for_each_product<kDim>([&](auto adds, int column, auto first, auto second) {
    constexpr int kLeft = kSwapped ? second.value : first.value,
                  kRight = kSwapped ? first.value : second.value;
    instruction::multiply<__nv_bfloat16, kBox, adds.value, /*kWeighted=*/false>(
        dots.blocks[0], left.template at<kLeft>(column), right.at(0, kRight * kDim + column));
  });
}

// sums += weights * rows, 64 columns at a time. It waits for all the warpgroup's products.
template <int kDim>
TS_DEVICE void add_weighted(Fragment<float, 1, kDim>& sums, Fragment<float, 1, kBox>& weights,
                            Descriptor<kBox, kParts * kDim> rows) {
  Packed<kBox> parts[kParts];
  weights.for_each([&](float even, int r, int i) {
    if (i % 2) return;
    float odd = weights(r, i + 1);
#pragma unroll
    for (Packed<kBox>& part : parts) {
      const uint32_t pair = part(r, i) = pack<__nv_bfloat16>(even, odd);
      even -= unpack<__nv_bfloat16>(pair, false);
      odd -= unpack<__nv_bfloat16>(pair, true);
    }
  });
#pragma unroll
  for (int column = 0; column < kDim; column += kBox) {
    Fragment<float, 1, kBox> run;
    begin_products();
    for_each_product<kBox>([&](auto adds, int row, auto left, auto right) {
      instruction::multiply<__nv_bfloat16, kBox, adds.value, /*kWeighted=*/true>(
          run.blocks[0], parts[left.value].blocks[row / 16],
          rows.at(row, right.value * kDim + column));
    });
    commit_products();
    wait_for_products<0>(run);
    run.for_each([&](float x, int r, int i) { sums(r, column / 4 + i) += x; });
  }
}

// As Fragment::store, for the results of add_weighted.
template <int kDim, class Factor>
TS_DEVICE void store_floats(Fragment<float, 1, kDim>& sums, char* first_row, int64_t stride,
                            int rows, int size, Factor factor) {
#pragma unroll
  for (int r = 0; r < sums.kRows; ++r) {
    const float by = factor(r);
    auto* const to = reinterpret_cast<float*>(first_row + sums.row(r) * stride);
    const int columns = sums.row(r) < rows ? size : 0;
#pragma unroll
    for (int i = 0; i < sums.kColumns; i += 2) {
      const float2 pair = by == 0.f ? float2{} : float2{sums(r, i) * by, sums(r, i + 1) * by};
      if (sums.column(i) < columns) *reinterpret_cast<float2*>(to + sums.column(i)) = pair;
    }
  }
}

}  // namespace ts::cuda::sm90
