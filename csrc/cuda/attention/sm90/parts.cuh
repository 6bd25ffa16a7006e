// float32 tensors as Hopper's tensor cores take them: each number as the sum of three bf16 parts,
// high, middle and low, which together hold all its 24 bits and have its range.
#pragma once

#include <initializer_list>

#include "cuda/primitives/sm90/operand.cuh"

namespace ts::cuda::sm90 {

constexpr int kParts = 3;

// A tensor of the problem, and the operand that is to describe it.
struct Described {
  Operand& operand;
  const View& view;
  Rowwise rows;  // kQueries or kKeys
  int size;
};

// Halves are read where they lie. Up to five float32 tensors are split into scratch memory, in one
// launch. A row there is `width` wide: high parts, then middle, then low, each padded with zeros.
void describe_operands(const AttentionProblem& p, int width,
                       std::initializer_list<Described> tensors, const Launcher& launch);

}  // namespace ts::cuda::sm90
