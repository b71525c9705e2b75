// LQ factorisation by modified Gram-Schmidt.
#pragma once

#include "cpu/simd.h"

namespace tilefuse::TILEFUSE_ISA {

// Factors W = L·Q. `rows` (count, length) holds W, zero-padded to whole vectors, and becomes Q. `upper`
// (count, count) must start as zeros, and becomes Lᵀ. L·Lᵀ equals W·Wᵀ up to a rounding of W, even if
// dependent rows leave Q far from orthogonal.
void orthonormalize(float* rows, Index stride, Index count, Index length, float* upper, Index upper_stride);

}  // namespace tilefuse::TILEFUSE_ISA
