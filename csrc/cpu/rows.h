// Conversions between Arrays of any dtype and strides, and the contiguous float32 that kernels compute on.
#pragma once

#include "cpu/simd.h"

namespace tilefuse::TILEFUSE_ISA {

inline bool is_float_row(const Array& row) {
  return row.dtype == DType::kFloat32 && (row.stride[0] == 1 || row.size[0] == 1);
}

inline bool is_column_major(const Array& matrix) { return matrix.stride[0] == 1 && matrix.stride[1] != 1; }

// Copies a matrix to rows `stride` apart.
void load_rows(const Array& matrix, float* out, Index stride);

inline void load_row(const Array& row, float* out) { load_rows(row.batch_of_one(), out, 0); }

// The row's data if it is contiguous float32, else a converted copy in `buffer`.
inline const float* read_row(const Array& row, float* buffer) {
  if (is_float_row(row)) return row.as<float>();
  load_row(row, buffer);
  return buffer;
}

// Converts to the dtype of the contiguous `row`. Does nothing if `values` is the row's data.
void store_row(const float* values, const Array& row);

// Where to compute an output row before store_row: the row itself if it is float32, else `buffer`.
inline float* row_to_write(const Array& row, float* buffer) {
  return row && row.dtype == DType::kFloat32 ? row.as<float>() : buffer;
}

inline void zero_row(const Array& row) { std::memset(row.data, 0, row.size[0] * size_of(row.dtype)); }

// As load_rows, with each row zero-padded to whole vectors. Column-major matrices are transposed in blocks.
void load_matrix(const Array& matrix, float* out, Index stride);

// Converts rows that are `stride` apart to the dtype of `matrix`, whose rows are contiguous.
void store_matrix(const float* values, Index stride, const Array& matrix);

// out[j][i] = in[i][j]
void transpose(const float* in, Index in_stride, Index rows, Index columns, float* out, Index out_stride);

// Prefetches a row, for access patterns that the hardware prefetcher cannot predict.
inline void prefetch_row(const Array& row) {
  if (row.stride[0] != 1) return;
  for (Index byte = 0; byte < row.size[0] * size_of(row.dtype); byte += 64) {
    __builtin_prefetch(row.as<char>() + byte);
  }
}

}  // namespace tilefuse::TILEFUSE_ISA
