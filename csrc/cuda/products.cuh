// Sums and matrix products for one sample, computed by a block in shared memory.
//
// A stream is a matrix with one row per neuron. Its columns are stored in groups of four, as the Float4 at
// [group * rows + row], so threads on adjacent rows read adjacent banks.
#pragma once

#include "cuda/storage.cuh"

namespace tilefuse::cuda {

// Loads that a thread issues before it uses the first, to hide their latency.
constexpr int kInFlight = 8;

TF_DEVICE int ceil_div(int count, int size) { return (count + size - 1) / size; }

TF_DEVICE Float4 operator*(float factor, Float4 q) {
  return {factor * q.x, factor * q.y, factor * q.z, factor * q.w};
}

TF_DEVICE Float4 multiply_add(float factor, Float4 q, Float4 sum) {
  return {fmaf(factor, q.x, sum.x), fmaf(factor, q.y, sum.y), fmaf(factor, q.z, sum.z),
          fmaf(factor, q.w, sum.w)};
}

TF_DEVICE float dot_add(Float4 a, Float4 b, float sum) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

// A sum by one thread. The order of additions depends only on `count`.
TF_DEVICE float sum_of(const float* values, int count, int64_t stride) {
  float sums[kInFlight] = {};
  for (int first = 0; first < count; first += kInFlight) {
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) sums[j] += first + j < count ? values[(first + j) * stride] : 0.0f;
  }
  static_assert(kInFlight == 8);
  return ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
}

// A block's gradient sums over its samples, in uninitialised global memory: the first sample overwrites.
struct Partials {
  float* sums;
  bool first_sample;

  TF_DEVICE float previous(int at) const { return first_sample ? 0.0f : sums[at]; }
  TF_DEVICE Partials from(int at) const { return {sums + at, first_sample}; }
};

// panel[row * pitch + column] = matrix[first_row + row, column]
template <class Block>
TF_DEVICE void copy_panel(Block& block, const Matrix& matrix, int first_row, int rows, int columns,
                          float* panel, int pitch) {
  // For coalescing, adjacent threads read along the dimension with the smaller stride. A "line" is a row or a
  // column accordingly.
  const bool by_rows = matrix.column_stride <= matrix.row_stride;
  const Matrix source = by_rows ? matrix : transposed(matrix);
  const int lines = by_rows ? rows : columns, length = by_rows ? columns : rows;
  const int line_pitch = by_rows ? pitch : 1, position_pitch = by_rows ? 1 : pitch;
  const int spacing = ceil_div(lines, kInFlight);

  dispatch_dtype(matrix, [&](auto* elements) {
    elements += offset(matrix, first_row, 0);
    block.for_each(spacing * length, [&](int item) {
      const int first_line = item / length, position = item % length;
      float values[kInFlight];
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        const int line = min(first_line + j * spacing, lines - 1);
        values[j] = static_cast<float>(__ldg(elements + offset(source, line, position)));
      }
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        const int line = first_line + j * spacing;
        if (line < lines) panel[line * line_pitch + position * position_pitch] = values[j];
      }
    });
  });
}

// product = matrix · stream, for a matrix of rows × inner in global memory.
template <class Block>
TF_DEVICE void multiply(Block& block, const Matrix& matrix, int rows, int inner, const Float4* stream,
                        int groups, Float4* product, float* panel) {
  const int pitch = inner | 1;  // odd, to avoid bank conflicts
  const int panel_rows = kPanelFloats / pitch;
  for (int first_row = 0; first_row < rows; first_row += panel_rows) {
    const int count = min(panel_rows, rows - first_row);
    copy_panel(block, matrix, first_row, count, inner, panel, pitch);
    block.for_each(groups * count, [&](int item) {
      const int group = item / count, row = item % count;
      Float4 sum = {};
#pragma unroll 8
      for (int k = 0; k < inner; ++k)
        sum = multiply_add(panel[row * pitch + k], stream[group * inner + k], sum);
      product[group * rows + first_row + row] = sum;
    });
  }
}

// partials[row * columns + column] += dot(left[row], right[column]), where left and right are streams.
template <class Block>
TF_DEVICE void accumulate_products(Block& block, const Float4* left, int rows, const Float4* right,
                                   int columns, int groups, Partials partials) {
  block.for_each(ceil_div(rows, kInFlight) * columns, [&](int item) {
    const int first_row = item / columns * kInFlight, column = item % columns;
    float previous[kInFlight], sums[kInFlight] = {};
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      previous[j] = first_row + j < rows ? partials.previous((first_row + j) * columns + column) : 0.0f;
    }
#pragma unroll 1
    for (int group = 0; group < groups; ++group) {
      const Float4 right_value = right[group * columns + column];
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        sums[j] = dot_add(left[group * rows + min(first_row + j, rows - 1)], right_value, sums[j]);
      }
    }
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      if (first_row + j < rows) partials.sums[(first_row + j) * columns + column] = previous[j] + sums[j];
    }
  });
}

}  // namespace tilefuse::cuda
