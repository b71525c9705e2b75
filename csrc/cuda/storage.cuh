// Reading and writing tensors of any dtype as float32.
#pragma once

#ifdef __CUDACC__  // a host compiler is given stand-ins by tests/cuda/emulator.cpp
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "cuda/arguments.h"

#define TF_DEVICE __device__ __forceinline__

namespace tilefuse::cuda {

// Calls `body` with the matrix's data as a pointer to its element type.
template <class Body>
TF_DEVICE auto dispatch_dtype(const Matrix& matrix, Body body) {
  if (matrix.dtype == DType::kBFloat16) return body(static_cast<__nv_bfloat16*>(matrix.data));
  if (matrix.dtype == DType::kFloat16) return body(static_cast<__half*>(matrix.data));
  return body(static_cast<float*>(matrix.data));
}

TF_DEVICE int64_t offset(const Matrix& matrix, int64_t row, int64_t column) {
  return row * matrix.row_stride + column * matrix.column_stride;
}

TF_DEVICE Matrix transposed(const Matrix& matrix) {
  return {matrix.data, matrix.column_stride, matrix.row_stride, matrix.dtype};
}

// Only for inputs: __ldg assumes read-only memory, which lets several loads be in flight.
TF_DEVICE float load(const Matrix& matrix, int64_t row, int64_t column = 0) {
  const int64_t at = offset(matrix, row, column);
  return dispatch_dtype(matrix, [&](auto* elements) { return static_cast<float>(__ldg(elements + at)); });
}

TF_DEVICE void store(const Matrix& matrix, int64_t row, int64_t column, float value) {
  const int64_t at = offset(matrix, row, column);
  dispatch_dtype(matrix, [&](auto* elements) { elements[at] = value; });
}

}  // namespace tilefuse::cuda
