// Eight neighbouring elements in registers, moved with the widest accesses their address allows.
#pragma once

#include "cuda/ptx.cuh"

namespace ts::cuda {

constexpr int kChunk = 8;

// The elements [begin, end) of a chunk. Either end may lie outside it.
struct Part {
  int begin, end;

  TS_DEVICE bool any() const { return end > 0 && begin < kChunk; }
  TS_DEVICE bool all() const { return begin <= 0 && end >= kChunk; }
  TS_DEVICE bool has(int i) const { return i >= begin && i < end; }
  TS_DEVICE uint32_t bits() const {
    return (1 << clamp(end, 0, kChunk)) - (1 << clamp(begin, 0, kChunk));
  }
};

template <class E>
struct Chunk {
  static constexpr int kSize = sizeof(E), kWords = 2 * kSize, kAccess = kSize == 1 ? 8 : 16;
  uint32_t words[kWords];

  static TS_DEVICE bool is_aligned(const void* first) {
    return reinterpret_cast<uintptr_t>(first) % kAccess == 0;
  }

  // Only `part` is defined afterwards. An aligned access is made only if it holds an element of
  // `part`, so it cannot cross into a page that the tensor does not touch.
  TS_DEVICE void load_aligned(const char* first, Part part) { read(words, first, 0, part); }

  // Reads the aligned accesses around the chunk and shifts it out of them.
  TS_DEVICE void load_unaligned(const char* first, Part part) {
    const int shift = reinterpret_cast<uintptr_t>(first) % kAccess;
    uint32_t around[kWords + kAccess / 4];
    // An empty part must not look as if it reached into the extra access.
    read(around, first - shift, shift / kSize,
         part.any() ? Part{max(part.begin, 0), min(part.end, kChunk)} : Part{2 * kChunk, 0});
#pragma unroll
    for (int step = kAccess / 8; step > 0; step /= 2) {
#pragma unroll
      for (int w = 0; w < kWords + step; ++w)
        around[w] = select(shift & 4 * step, around[w + step], around[w]);
    }
#pragma unroll
    for (int w = 0; w < kWords; ++w)
      words[w] = kSize == 4 ? around[w] : __funnelshift_r(around[w], around[w + 1], 8 * shift);
  }

  TS_DEVICE void load_repeated(const char* only) {
    const uint32_t word = kSize == 4   ? *reinterpret_cast<const uint32_t*>(only)
                          : kSize == 2 ? *reinterpret_cast<const uint16_t*>(only) * 0x00010001u
                                       : *reinterpret_cast<const uint8_t*>(only) * 0x01010101u;
#pragma unroll
    for (int w = 0; w < kWords; ++w) words[w] = word;
  }

  TS_DEVICE float operator[](int i) const {
    if constexpr (kSize == 4) {
      return __uint_as_float(words[i]);
    } else {
      return unpack<E>(words[i / 2], i % 2);
    }
  }

  // For a chunk of bytes: bit i says whether byte i is non-zero.
  TS_DEVICE uint32_t nonzero_bits() const {
    const auto four = [](uint32_t w) {
      const uint32_t top_bits = (((w & 0x7F7F7F7F) + 0x7F7F7F7F) | w) & 0x80808080;
      return top_bits * 0x00204081 >> 28;  // the product lines them up in the top four bits
    };
    return four(words[0]) | four(words[1]) << 4;
  }

  TS_DEVICE void zero_unless(int i, bool keep) { words[i * kSize / 4] &= keep ? ~0u : ~bits_of(i); }

  // Makes the compiler convert the elements again rather than keep twice the registers alive.
  TS_DEVICE void forget_conversions() {
#pragma unroll
    for (int w = 0; w < kWords; ++w) asm volatile("" : "+r"(words[w]));
  }

  // Rounds x to E and writes `part` of it.
  static TS_DEVICE void store(char* first, Part part, const float (&x)[kChunk]) {
    uint32_t w[kWords];
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kSize == 4) {
        w[i] = __float_as_uint(x[i]);
      } else {
        w[i] = pack<E>(x[2 * i], x[2 * i + 1]);
      }
    }
    if (part.all()) {
#pragma unroll
      for (int i = 0; i < kWords; i += 4)
        reinterpret_cast<uint4*>(first)[i / 4] = {w[i], w[i + 1], w[i + 2], w[i + 3]};
      return;
    }
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (!part.has(i)) continue;
      if constexpr (kSize == 4) {
        reinterpret_cast<uint32_t*>(first)[i] = w[i];
      } else {
        reinterpret_cast<uint16_t*>(first)[i] = w[i / 2] >> i % 2 * 16;
      }
    }
  }

 private:
  static TS_DEVICE constexpr uint32_t bits_of(int i) {
    return ~0u >> (32 - 8 * kSize) << i * kSize % 4 * 8;
  }

  // `aligned` lies `lead` elements before the chunk.
  template <int kCount>
  static TS_DEVICE void read(uint32_t (&to)[kCount], const char* aligned, int lead, Part part) {
    constexpr int kElements = kAccess / kSize;
    using Access = std::conditional_t<kAccess == 8, uint2, uint4>;
#pragma unroll
    for (int a = 0; a < kCount * 4 / kAccess; ++a) {
      const bool wanted =
          part.end + lead > a * kElements && part.begin + lead < (a + 1) * kElements;
      const Access access = wanted ? __ldg(reinterpret_cast<const Access*>(aligned) + a) : Access{};
      memcpy(to + a * kAccess / 4, &access, kAccess);
    }
  }
};

}  // namespace ts::cuda
