// Multithreaded matrix products.
#pragma once

#include "cpu/gemm.h"

namespace tilefuse::TILEFUSE_ISA {

// out (B, M, N) = a (B, M, K) · b (B, K, N) + addend. `addend` may be empty, or alias `out`. The rows of
// `out` are contiguous. The four dtypes are independent.
void batched_matmul(const Array& a, const Array& b, const Array& addend, const Array& out);

// out (M, N) = a (M, K) · b (K, N), or += with `accumulate`.
void matmul(Array a, Array b, bool accumulate, Array out);

}  // namespace tilefuse::TILEFUSE_ISA
