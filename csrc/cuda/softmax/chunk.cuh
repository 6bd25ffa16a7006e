// Eight neighbouring elements in registers, moved with the widest accesses their address allows.
// A `part` of a chunk has bit i set for element i; its higher bits are ignored.
#pragma once

#include "cuda/primitives/ptx.cuh"

namespace ts::cuda {

constexpr int kChunk = 8;
constexpr uint32_t kWholeChunk = 0xFF;

TS_DEVICE bool is_empty(uint32_t part) { return (part & kWholeChunk) == 0; }
TS_DEVICE bool is_whole(uint32_t part) { return (~part & kWholeChunk) == 0; }

template <class E>
struct Chunk {
  static constexpr int kSize = sizeof(E), kWords = 2 * kSize, kAccess = kSize == 1 ? 8 : 16;
  uint32_t words[kWords];

  static TS_DEVICE int misalignment(const void* first) {
    return reinterpret_cast<uintptr_t>(first) % kAccess;
  }

  // An aligned access is made only if it holds some of `part`. The others give zeros.
  TS_DEVICE void load_aligned(const char* first, uint32_t part) { read(words, first, part); }

  TS_DEVICE void load_shared(const char* first, uint32_t part) {
    read</*kGlobal=*/false>(words, first, part);
  }

  // For a chunk that starts `shift` bytes past `aligned`: reads around it and shifts it out.
  TS_DEVICE void load_shifted(const char* aligned, int shift, uint32_t part) {
    uint32_t around[kWords + kAccess / 4];
    read(around, aligned, (part & kWholeChunk) << shift / kSize);
    if constexpr (kAccess == 16) {
#pragma unroll
      for (int w = 0; w < kWords + 2; ++w) around[w] = shift & 8 ? around[w + 2] : around[w];
    }
#pragma unroll
    for (int w = 0; w < kWords + 1; ++w) around[w] = shift & 4 ? around[w + 1] : around[w];
#pragma unroll
    for (int w = 0; w < kWords; ++w)
      words[w] = kSize == 4 ? around[w] : __funnelshift_r(around[w], around[w + 1], 8 * shift);
  }

  // Fills in `part`, which a load has left as zeros, and reads not a byte more.
  TS_DEVICE void complete(const char* first, uint32_t part) {
    using Bits =
        std::conditional_t<kSize == 4, uint32_t, std::conditional_t<kSize == 2, uint16_t, uint8_t>>;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (part >> i & 1)
        words[i * kSize / 4] |= uint32_t{reinterpret_cast<const Bits*>(first)[i]}
                                << i * kSize % 4 * 8;
    }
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

  // For a chunk of bytes: the part that is not zero.
  TS_DEVICE uint32_t nonzero() const {
    const auto top_bits = [](uint32_t w) {
      return (((w & 0x7F7F7F7F) + 0x7F7F7F7F) | w) & 0x80808080;
    };
    // The product lines all eight up in its top byte.
    return (top_bits(words[0]) >> 4 | top_bits(words[1])) * 0x00204081 >> 24;
  }

  TS_DEVICE void zero_unless(int i, bool keep) {
    const uint32_t bits = ~0u >> (32 - 8 * kSize) << i * kSize % 4 * 8;
    if (!keep) words[i * kSize / 4] &= ~bits;
  }

  // Makes the compiler convert the elements again rather than keep twice the registers alive.
  TS_DEVICE void forget_conversions() {
#pragma unroll
    for (int w = 0; w < kWords; ++w) asm volatile("" : "+r"(words[w]));
  }

  // Rounds x to E and writes `part` of it, which is one run of elements.
  static TS_DEVICE void store(char* first, uint32_t part, bool may_start_late,
                              const float (&x)[kChunk]) {
    uint32_t w[kWords];
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kSize == 4) {
        w[i] = __float_as_uint(x[i]);
      } else {
        w[i] = pack<E>(x[2 * i], x[2 * i + 1]);
      }
    }
    if (is_whole(part)) {
#pragma unroll
      for (int i = 0; i < kWords; i += 4)
        reinterpret_cast<uint4*>(first)[i / 4] = {w[i], w[i + 1], w[i + 2], w[i + 3]};
    } else if (kSize == 2 && (!may_start_late || part & 1)) {
      store_front(first, __popc(part & kWholeChunk), w);
    } else if (kSize == 2 && part & 0x80) {
      store_back(first + 16, __popc(part & kWholeChunk), w);
    } else {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if (part >> i & 1) reinterpret_cast<E*>(first)[i] = x[i];
      }
    }
  }

 private:
  // Each store to part of a sector is costly, so `count` 16-bit elements leave in at most three.
  static TS_DEVICE void store_front(char* first, int count, const uint32_t* w) {
    const uint2 rest = count & 4 ? uint2{w[2], w[3]} : uint2{w[0], w[1]};
    if (count & 4) *reinterpret_cast<uint2*>(first) = {w[0], w[1]};
    if (count & 2) *reinterpret_cast<uint32_t*>(first + 2 * (count & 4)) = rest.x;
    if (count & 1)
      *reinterpret_cast<uint16_t*>(first + 2 * (count & 6)) = count & 2 ? rest.y : rest.x;
  }

  static TS_DEVICE void store_back(char* end, int count, const uint32_t* w) {
    const uint2 rest = count & 4 ? uint2{w[0], w[1]} : uint2{w[2], w[3]};
    if (count & 4) *reinterpret_cast<uint2*>(end - 8) = {w[2], w[3]};
    if (count & 2) *reinterpret_cast<uint32_t*>(end - 2 * (count & 6)) = rest.y;
    if (count & 1)
      *reinterpret_cast<uint16_t*>(end - 2 * count) = (count & 2 ? rest.x : rest.y) >> 16;
  }

  template <bool kGlobal = true, int kCount>
  static TS_DEVICE void read(uint32_t (&to)[kCount], const char* aligned, uint32_t wanted) {
    constexpr int kElements = kAccess / kSize;
    using Access = std::conditional_t<kAccess == 8, uint2, uint4>;
#pragma unroll
    for (int a = 0; a < kCount * 4 / kAccess; ++a) {
      Access access{};
      const Access* const from = reinterpret_cast<const Access*>(aligned) + a;
      if (wanted >> a * kElements & ((1 << kElements) - 1)) access = kGlobal ? __ldg(from) : *from;
      memcpy(to + a * kAccess / 4, &access, kAccess);
    }
  }
};

}  // namespace ts::cuda
