#include "cpu/gram_schmidt.h"

#include <cmath>

namespace tilefuse::TILEFUSE_ISA {
namespace {

constexpr int kBlockRows = 4;  // these stay in L1 while the finished rows stream past

// Subtracts from kRows rows their projections onto the unit rows [begin, end), in order. Each pass subtracts
// one projection and computes the next.
template <int kRows>
void project_out(float* rows, Index stride, Index length, Index first, Index begin, Index end, float* upper,
                 Index upper_stride) {
  float* const block = rows + first * stride;
  Vec projections[kRows] = {};
  for (Index q = begin; q <= end && begin < end; ++q) {
    const float* const last = rows + max(q - 1, begin) * stride;
    const float* const next = rows + min(q, end - 1) * stride;
    Vec sums[kRows] = {};
    for (Index j = 0; j < length; j += kLanes) {
      const Vec last_q = load(last + j), next_q = load(next + j);
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i) {
        const Vec residual = fma(projections[i], last_q, load(block + i * stride + j));
        store(block + i * stride + j, residual);
        sums[i] = fma(residual, next_q, sums[i]);
      }
    }
    for (int i = 0; i < kRows && q < end; ++i)
      projections[i] = splat(-(upper[q * upper_stride + first + i] = sum_lanes(sums[i])));
  }
}

// In double, because the square of a dependent row's residual may underflow.
float normalize(float* row, Index length) {
  VecDouble squares = {};
  for (Index j = 0; j < length; j += kLanes) squares += widen(load(row + j)) * widen(load(row + j));
  const float norm = float(std::sqrt(sum_lanes(squares)));
  const float scale = norm < 1e-30f ? 0 : 1 / norm;
  for (Index j = 0; j < length; j += kLanes) store(row + j, load(row + j) * scale);
  return norm;
}

}  // namespace

void orthonormalize(float* rows, Index stride, Index count, Index length, float* upper, Index upper_stride) {
  for (Index first = 0; first < count; first += kBlockRows) {
    const bool whole = first + kBlockRows <= count;
    if (whole) project_out<kBlockRows>(rows, stride, length, first, 0, first, upper, upper_stride);
    for (Index i = first; i < min(first + kBlockRows, count); ++i) {
      project_out<1>(rows, stride, length, i, whole ? first : 0, i, upper, upper_stride);
      upper[i * upper_stride + i] = normalize(rows + i * stride, length);
    }
  }
}

}  // namespace tilefuse::TILEFUSE_ISA
