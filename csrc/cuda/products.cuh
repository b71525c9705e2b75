// The sums and matrix products of one sample, computed by a block in shared memory.
//
// A stream is a matrix with a row for each neuron. Its columns are kept in groups of four: the Quad at
// [group * rows + row]. Threads that take neighbouring rows so read neighbouring banks, 16 bytes each.
#pragma once

#include "cuda/storage.cuh"

namespace tilefuse::cuda {

// The loads that a thread starts before it uses the first.
constexpr int kInFlight = 8;

TF_DEVICE int ceil_div(int count, int size) { return (count + size - 1) / size; }

TF_DEVICE Quad operator*(float factor, Quad q) {
  return {factor * q.x, factor * q.y, factor * q.z, factor * q.w};
}

TF_DEVICE Quad multiply_add(float factor, Quad q, Quad sum) {
  return {fmaf(factor, q.x, sum.x), fmaf(factor, q.y, sum.y), fmaf(factor, q.z, sum.z),
          fmaf(factor, q.w, sum.w)};
}

TF_DEVICE float dot_add(Quad a, Quad b, float sum) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

// One thread's sum, in an order that depends on `count` alone.
TF_DEVICE float sum_of(const float* values, int count, int64_t stride) {
  float sums[kInFlight] = {};
  for (int first = 0; first < count; first += kInFlight) {
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) sums[j] += first + j < count ? values[(first + j) * stride] : 0.0f;
  }
  static_assert(kInFlight == 8);
  return ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
}

// A block's running sums over its samples, in global memory that starts out unwritten.
struct Tally {
  float* sums;
  bool first_sample;

  TF_DEVICE float so_far(int at) const { return first_sample ? 0.0f : sums[at]; }
  TF_DEVICE Tally from(int at) const { return {sums + at, first_sample}; }
};

// panel[row * pitch + column] = matrix[first_row + row, column]
template <class Block>
TF_DEVICE void copy_panel(Block& block, const Matrix& matrix, int first_row, int rows, int columns,
                          float* panel, int pitch) {
  // Neighbouring threads read along whichever dimension is denser in memory: along a "line".
  const bool by_rows = matrix.column_stride <= matrix.row_stride;
  const Matrix source = by_rows ? matrix : transposed(matrix);
  const int lines = by_rows ? rows : columns, length = by_rows ? columns : rows;
  const int line_pitch = by_rows ? pitch : 1, place_pitch = by_rows ? 1 : pitch;
  const int spacing = ceil_div(lines, kInFlight);

  with_elements(matrix, [&](auto* elements) {
    elements += offset(matrix, first_row, 0);
    block.for_each(spacing * length, [&](int item) {
      const int first_line = item / length, place = item % length;
      float values[kInFlight];
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        const int line = min(first_line + j * spacing, lines - 1);
        values[j] = static_cast<float>(__ldg(elements + offset(source, line, place)));
      }
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        const int line = first_line + j * spacing;
        if (line < lines) panel[line * line_pitch + place * place_pitch] = values[j];
      }
    });
  });
}

// product = matrix · stream, for a matrix of rows × inner in global memory.
template <class Block>
TF_DEVICE void multiply(Block& block, const Matrix& matrix, int rows, int inner, const Quad* stream,
                        int groups, Quad* product, float* panel) {
  const int pitch = inner | 1;  // odd, so that 32 neighbouring rows lie in 32 banks
  const int panel_rows = kPanelFloats / pitch;
  for (int first_row = 0; first_row < rows; first_row += panel_rows) {
    const int count = min(panel_rows, rows - first_row);
    copy_panel(block, matrix, first_row, count, inner, panel, pitch);
    block.for_each(groups * count, [&](int item) {
      const int group = item / count, row = item % count;
      Quad sum = {};
#pragma unroll 8
      for (int k = 0; k < inner; ++k)
        sum = multiply_add(panel[row * pitch + k], stream[group * inner + k], sum);
      product[group * rows + first_row + row] = sum;
    });
  }
}

// tally[row * columns + column] += left[row] · right[column], for two streams.
template <class Block>
TF_DEVICE void tally_products(Block& block, const Quad* left, int rows, const Quad* right, int columns,
                              int groups, Tally tally) {
  block.for_each(ceil_div(rows, kInFlight) * columns, [&](int item) {
    const int first_row = item / columns * kInFlight, column = item % columns;
    float earlier[kInFlight], sums[kInFlight] = {};
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      earlier[j] = first_row + j < rows ? tally.so_far((first_row + j) * columns + column) : 0.0f;
    }
#pragma unroll 1
    for (int group = 0; group < groups; ++group) {
      const Quad reused = right[group * columns + column];
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        sums[j] = dot_add(left[group * rows + min(first_row + j, rows - 1)], reused, sums[j]);
      }
    }
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      if (first_row + j < rows) tally.sums[(first_row + j) * columns + column] = earlier[j] + sums[j];
    }
  });
}

}  // namespace tilefuse::cuda
