// float32 tensors as Hopper's tensor cores take them: each number as the sum of three bf16 parts,
// high, middle and low, which together hold all its 24 bits and have its range.
#pragma once

#include <initializer_list>

#include "cuda/attention/sm90/operand.cuh"

namespace ts::cuda::sm90 {

constexpr int kParts = 3;

// A float32 tensor of the problem, and the operand that is to describe its parts.
struct ToSplit {
  Operand& parts;
  const View& floats;
  Rowwise rows;  // kQueries or kKeys
  int size;
};

// Writes the parts of up to five tensors to scratch memory, in one launch. A row there is `dim`
// high parts, then the middle ones, then the low ones, each with zeros after the tensor's own size.
void split_into_parts(const AttentionProblem& p, int dim, std::initializer_list<ToSplit> tensors,
                      const Launcher& launch);

}  // namespace ts::cuda::sm90
