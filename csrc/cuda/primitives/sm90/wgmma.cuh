// A warpgroup's asynchronous matrix products. The result has 64 rows, of which each warp holds 16
// as a Fragment. Between begin_products and wait_for_products its registers must be left alone.
#pragma once

#include "cuda/primitives/fragment.cuh"
#include "cuda/primitives/sm90/operand.cuh"

namespace ts::cuda::sm90 {

TS_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TS_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// In the branch that has no products. Were its text the same, the compiler would move both commits
// to after the branch, where ptxas counts the other branch's products twice.
TS_DEVICE void commit_nothing() {
  asm volatile("wgmma.commit_group.sync.aligned; // nothing" ::: "memory");
}

// Waits for all but the latest kStillRunning commits. The compiler uses no result before that.
template <int kStillRunning, class... Results>
TS_DEVICE void wait_for_products(Results&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
  (results.for_each([](float& x, int, int) { asm volatile("" : "+f"(x)); }), ...);
}

// How wgmma is told of a tile of Panels.
template <int kRows, int kDim>
struct Descriptor {
  using Layout = Panels<kRows, kDim>;
  uint32_t tile;

  TS_DEVICE uint64_t at(int row, int column) const {
    constexpr uint32_t kSwizzle128 = 1 << 30, kEightRows = 8 * Layout::kPitch;
    const int offset =
        column / kBox * Layout::kPanelBytes + row * Layout::kPitch + column % kBox * 2;
    const uint32_t low = tile / 16 + (offset / 16 | Layout::kPanelBytes / 16 << 16);
    return uint64_t{kSwizzle128 | kEightRows / 16} << 32 | low;
  }
};

// A warp's 16 rows of a left operand in registers: one ldmatrix for each 16 columns.
template <int kWidth>
struct Packed {
  uint32_t blocks[kWidth / 16][4];

  // Columns i and i + 1 of row r, counted as in Fragment.
  TS_DEVICE uint32_t& operator()(int r, int i) { return blocks[i / 4][i / 2 % 2 * 2 + r]; }

  TS_DEVICE void load(Descriptor<kBox, kWidth> from) {
    using Layout = Panels<kBox, kWidth>;
    const uint32_t lane =
        Layout::block(from.tile + Layout::operand_offset(), threadIdx.x / 32 % 4, 0);
#pragma unroll
    for (int n = 0; n < kWidth / 16; ++n) load_matrices(blocks[n], Layout::block(lane, 0, n));
  }

  template <class T>
  TS_DEVICE void round(Fragment<T, 1, kWidth>& from) {
    from.for_each([&](float& x, int r, int i) {
      if (i % 2 == 0) (*this)(r, i) = pack<T>(x, from(r, i + 1));
    });
  }
};

namespace instruction {

template <class T>
struct Types {
  static constexpr char kNames[] = "f32.bf16.bf16";
};
template <>
struct Types<__half> {
  static constexpr char kNames[] = "f32.f16.f16";
};

// clang-format off
#define TS_4(use, n) use(d[n][0]), use(d[n][1]), use(d[n][2]), use(d[n][3])
#define TS_16(use, n) TS_4(use, n), TS_4(use, n + 1), TS_4(use, n + 2), TS_4(use, n + 3)
#define TS_32(use) TS_16(use, 0), TS_16(use, 4)
#define TS_64(use) TS_32(use), TS_16(use, 8), TS_16(use, 12)
#define TS_LOW "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
               ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define TS_HIGH ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
                ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define TS_96(use) TS_64(use), TS_16(use, 16), TS_16(use, 20)
#define TS_TOP ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
               ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define TS_WGMMA(text, results, ...)                                                  \
  if constexpr (kAdd) {                                                               \
    asm volatile("wgmma.mma_async.sync.aligned." text : results("+f")                 \
                 : "C"(Types<T>::kNames), __VA_ARGS__, "n"(1), "n"(+kWeighted));      \
  } else {                                                                            \
    asm volatile("wgmma.mma_async.sync.aligned." text : results("=f")                 \
                 : "C"(Types<T>::kNames), __VA_ARGS__, "n"(0), "n"(+kWeighted));      \
  }

// d (64 x kWidth) = left (64 x 16) * right + (kAdd ? d : 0). The rows of `right` are columns of d,
// unless kWeighted. `left` is a descriptor or four registers.
template <class T, int kWidth, bool kAdd, bool kWeighted>
TS_DEVICE void multiply(float (*d)[4], uint64_t left, uint64_t right) {
  if constexpr (kWidth == 64) {
    TS_WGMMA("m64n64k16.%32 {" TS_LOW "}, %33, %34, %35, 1, 1, 0, %36;", TS_32, "l"(left), "l"(right))
  } else {
    TS_WGMMA("m64n128k16.%64 {" TS_LOW TS_HIGH "}, %65, %66, %67, 1, 1, 0, %68;", TS_64, "l"(left), "l"(right))
  }
}

template <class T, int kWidth, bool kAdd, bool kWeighted>
TS_DEVICE void multiply(float (*d)[4], const uint32_t (&left)[4], uint64_t right) {
  if constexpr (kWidth == 64) {
    TS_WGMMA("m64n64k16.%32 {" TS_LOW "}, {%33, %34, %35, %36}, %37, %38, 1, 1, %39;", TS_32,
             "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right))
  } else {
    TS_WGMMA("m64n128k16.%64 {" TS_LOW TS_HIGH "}, {%65, %66, %67, %68}, %69, %70, 1, 1, %71;", TS_64,
             "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right))
  }
}

// d (64 x 192) = left^T * right^T + (adds ? d : 0), where `left` is 16 x 64.
template <class T>
TS_DEVICE void multiply_turned(float (*d)[4], uint64_t left, uint64_t right, bool adds) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %99, 0;"
               "wgmma.mma_async.sync.aligned.m64n192k16.%96 {" TS_LOW TS_HIGH TS_TOP "}, %97, %98, p, 1, 1, 1, 0; }"
               : TS_96("+f") : "C"(Types<T>::kNames), "l"(left), "l"(right), "r"(int{adds}));
}
// clang-format on
#undef TS_WGMMA
#undef TS_TOP
#undef TS_96
#undef TS_HIGH
#undef TS_LOW
#undef TS_64
#undef TS_32
#undef TS_16
#undef TS_4

}  // namespace instruction

// Starts dots = left * right^T. `left` is a Descriptor or Packed.
template <class T, int kWidth, class Left, int kRows, int kDim>
TS_DEVICE void start_dots(Fragment<T, 1, kWidth>& dots, const Left& left,
                          Descriptor<kRows, kDim> right) {
  const auto step = [&](auto add, int column) {
    const auto multiply = [&](const auto& block) {
      instruction::multiply<T, kWidth, decltype(add)::value, false>(dots.blocks[0], block,
                                                                    right.at(0, column));
    };
    if constexpr (std::is_same_v<Left, Packed<kDim>>) {
      multiply(left.blocks[column / 16]);
    } else {
      multiply(left.at(0, column));
    }
  };
  step(std::false_type{}, 0);
#pragma unroll
  for (int column = 16; column < kDim; column += 16) step(std::true_type{}, column);
}

// Starts sums += weights * rows.
template <class T, int kDim, int kRows>
TS_DEVICE void start_weighted(Fragment<T, 1, kDim>& sums, const Packed<kRows>& weights,
                              Descriptor<kRows, kDim> rows) {
#pragma unroll
  for (int row = 0; row < kRows; row += 16) {
    const auto multiply = [&](auto width, int column) {
      instruction::multiply<T, width.value, true, true>(
          sums.blocks[0] + column / 8, weights.blocks[row / 16], rows.at(row, column));
    };
#pragma unroll
    for (int column = 0; column + 128 <= kDim; column += 128)
      multiply(std::integral_constant<int, 128>{}, column);
    if constexpr (kDim % 128) multiply(std::integral_constant<int, 64>{}, kDim - 64);
  }
}

}  // namespace ts::cuda::sm90
