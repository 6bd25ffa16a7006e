// Questions about a TsTensor, and the checks that several operators share.
#pragma once

#include <initializer_list>
#include <string>

#include "core/dropout.h"
#include "core/dtype.h"
#include "core/mask_rule.h"
#include "te_softmax.h"

namespace ts {

inline bool present(const TsTensor& t) { return t.dtype != TS_ABSENT; }
int64_t numel(const TsTensor& t);
bool is_contiguous(const TsTensor& t);
inline bool is_aligned(const void* data) { return reinterpret_cast<uintptr_t>(data) % 16 == 0; }
std::string dtype_name(int dtype);
std::string shape_text(const TsTensor& t);

// A tensor of this shape with no data, to check or broadcast others against.
TsTensor shaped(int dtype, std::initializer_list<int64_t> shape);
// `t` with the strides of a contiguous tensor.
TsTensor contiguous(TsTensor t);
// `t` with the shape of `target`. Every axis it repeats along, or of size 1, gets stride 0.
TsTensor broadcast(const TsTensor& t, const TsTensor& target);
Integers integers(const TsTensor& t);

// `layout` names the axes for the message; a rank of -1 accepts any.
void check_values(const char* name, const TsTensor& t, int rank, const char* layout);
void check_like(const char* name, const TsTensor& t, const TsTensor& expected, const char* why);
void check_contiguous(const char* name, const TsTensor& t, const TsTensor& expected,
                      const char* why);
void check_writable(const char* name, const TsTensor& t);
void check_lengths(const char* name, const TsTensor& t, const char* layout = "[batch]",
                   int rank = 1);
void check_bias_type(const char* name, const TsTensor& bias);
void check_mask_and_bias(const TsTensor& mask, const TsTensor& bias, const TsTensor& scores);
void check_scale(float scale);
void check_dropout(float p, const TsTensor& seed, TsDevice device);
Dropout dropout_of(float p, const TsTensor& seed);
Band checked_band(const TsBand& band);

}  // namespace ts
