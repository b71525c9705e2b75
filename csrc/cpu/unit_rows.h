// L2 normalisation of a row, as F.normalize does it.
#pragma once

#include <cmath>

#include "cpu/rows.h"
#include "runtime/threads.h"

namespace tilefuse::TILEFUSE_ISA {

constexpr float kMinNorm = 1e-12f;

// out = row / max(norm, min_norm), zero-padded to whole vectors. Returns the norm. `out` may alias `row`.
inline float normalize_row(const float* row, Index n, float* out, float min_norm) {
  const float norm = std::sqrt(dot(row, row, n));
  const Vec divisor = splat(max(min_norm, norm));
  Index i = 0;
  for (; i + kLanes <= n; i += kLanes) store(out + i, load(row + i) / divisor);
  if (i < n) store(out + i, load_first(row + i, n - i) / divisor);
  return norm;
}

// load_matrix, with the rows normalised if `normalize` is set. Writes their norms, or 1, to `norms`.
inline void load_unit_rows(const Array& matrix, bool normalize, float* out, Index stride, float* norms,
                           float min_norm = kMinNorm) {
  const bool skip_copy = normalize && is_float_row(matrix[0]);  // the division makes the copy
  if (!skip_copy) load_matrix(matrix, out, stride);
  for (Index i = 0; i < matrix.size[0]; ++i, out += stride) {
    const float* row = skip_copy ? &matrix.at<float>(i) : out;
    norms[i] = normalize ? normalize_row(row, matrix.size[1], out, min_norm) : 1;
  }
}

// A float32 copy of a matrix, with its rows L2-normalised if `normalize` is set.
struct UnitRows {
  const Index count, width, stride;
  float *const rows, *const norms;

  UnitRows(Scratch& scratch, const Array& source, bool normalize)
      : count(source.size[0]),
        width(source.size[1]),
        stride(row_stride_for(width)),
        rows(scratch.alloc(count * stride)),
        norms(scratch.alloc(count)) {
    parallel_ranges(count, 2 * kMoveCost * width, [&](Index begin, Index end) {
      load_unit_rows(source.slice(0, begin, end - begin), normalize, rows + begin * stride, stride,
                     norms + begin);
    });
  }

  const float* operator[](Index i) const { return rows + i * stride; }
  Array array() const { return Array::matrix(rows, count, width, stride); }
};

// The backward pass of the normalisation. Given scale * grad as the gradient of `unit`, writes the original
// row's gradient to `out`, unless that is empty. Overwrites `grad`. Returns scale * dot(grad, unit).
inline double store_row_gradient(float* __restrict grad, double scale, const float* __restrict unit, Index n,
                                 bool normalized, float norm, const Array& out, float min_norm = kMinNorm) {
  const float projection = dot(grad, unit, n);
  if (out) {
    const float radial = normalized && norm >= min_norm ? projection : 0;
    const float factor = float(scale / max(min_norm, norm));
    for (Index i = 0; i < n; ++i) grad[i] = (normalized ? grad[i] - radial * unit[i] : grad[i]) * factor;
    store_row(grad, out);
  }
  return projection * scale;
}

}  // namespace tilefuse::TILEFUSE_ISA
