// Compiled once per instruction set, with TS_ISA naming it.
#include "cpu/kernels.h"

#include "cpu/attention/append.h"
#include "cpu/attention/backward.h"
#include "cpu/attention/decode.h"
#include "cpu/attention/invariant.h"
#include "cpu/attention/prefill.h"
#include "cpu/softmax/softmax.h"

namespace ts::cpu::TS_ISA {

const KernelTable kTable{TS_ISA_NAME,          softmax_row,
                         softmax_backward_row, attention_prefill,
                         attention_decode,     attention_invariant,
                         attention_backward,   append_in_8_bits,
                         summarise_mask,       read_row};

}  // namespace ts::cpu::TS_ISA
