// Turns 8-bit and 4-bit numbers into pairs of halves, exactly, with no conversion instruction.
#pragma once

#include "cuda/primitives/ptx.cuh"

namespace ts::cuda {

// Two halves whose last place is worth 1, so that a small number can be put into their low bits.
template <class Half>
constexpr uint32_t kUnits = std::is_same_v<Half, __half> ? 0x64006400 : 0x43004300;

// The low or high 4 bits of a word's first and third byte, each plus the same power of two.
template <class Half>
TS_DEVICE uint32_t raised_nibbles(uint32_t word, bool is_high) {
  // In a float16 of 64, the high bits are worth 1 where they are.
  if (is_high && std::is_same_v<Half, __half>) return bits_in(word, 0x00F000F0, 0x54005400);
  return bits_in(word >> 4 * is_high, 0x000F000F, kUnits<Half>);
}

// A word's first and third byte, which are signed, each plus the same number. As float16.
TS_DEVICE uint32_t raised_bytes(uint32_t word) {
  return bits_in(word, 0x00FF00FF, kUnits<__half> | 0x00800080);
}

// The same bytes, as they are.
template <class Half>
TS_DEVICE uint32_t even_bytes(uint32_t word) {
  constexpr uint32_t kSigns = 0x00800080;
  if (std::is_same_v<Half, __half>)
    return subtract_pairs<Half>(raised_bytes(word), kUnits<Half> | kSigns);
  // bfloat16 has room for seven bits. The sign bit doubles what is taken off.
  return subtract_pairs<Half>(bits_in(word, 0x007F007F, kUnits<Half>),
                              bits_in(word, kSigns, kUnits<Half>));
}

}  // namespace ts::cuda
