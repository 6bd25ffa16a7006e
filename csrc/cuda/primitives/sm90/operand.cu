// Describes a tensor to the TMA.
#include "core/error.h"
#include "cuda/primitives/sm90/operand.cuh"

namespace ts::cuda::sm90 {

Operand::Operand(const View& view, int64_t batch, int64_t heads, int64_t rows, int size,
                 int box_rows)
    : view_(view), rows_(int(rows)), size_(size), box_rows_(box_rows) {
  static const auto encode = TS_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  const auto stride = [](int64_t count, int64_t bytes) {
    return cuuint64_t(count > 1 ? bytes : 16);
  };
  const cuuint64_t shape[] = {cuuint64_t(size), cuuint64_t(rows), cuuint64_t(heads),
                              cuuint64_t(batch)};
  const cuuint64_t strides[] = {stride(rows, view.row), stride(heads, view.head),
                                stride(batch, view.batch)};
  const cuuint32_t box[] = {kBox, cuuint32_t(box_rows), 1, 1}, steps[] = {1, 1, 1, 1};
  const CUresult status =
      encode(&map_, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, view.data, shape, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail(TS_FAILED, "the driver refused a tensor of shape [", batch, ", ", heads, ", ", rows, ", ",
         size, "] with error ", int(status), "; TE_SOFTMAX_CUDA_ISA=sm_80 goes round this");
  }
}

}  // namespace ts::cuda::sm90
