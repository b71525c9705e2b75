// The single-threaded GEMM on tiles that every compute-bound kernel is built on.
#pragma once

#include "cpu/simd.h"
#include "runtime/memory.h"

namespace tilefuse::TILEFUSE_ISA {

// The micro-kernel's block is kStripRows × kPanel. It takes 12 of 16 vector registers, or 24 of 32.
constexpr Index kStripRows = 6;
#if TILEFUSE_LANES == 16 || defined(__aarch64__)
constexpr Index kPanelVectors = 4;
#else
constexpr Index kPanelVectors = 2;
#endif
constexpr Index kPanel = kPanelVectors * kLanes;

// The left operand, row-major or column-major. Its entries are broadcast one by one, so it is never packed.
struct Lhs {
  const float* data;
  Index row_stride, depth_stride;

  static Lhs rows(const float* data, Index stride) { return {data, stride, 1}; }
  Lhs transposed() const { return {data, depth_stride, row_stride}; }
  Lhs from(Index row, Index depth) const {
    return {data + row * row_stride + depth * depth_stride, row_stride, depth_stride};
  }
};

// The right operand, in panels of kPanel columns. Its rows must be readable up to whole vectors.
struct Rhs {
  const float* data;
  Index depth_stride, panel_stride;
  bool paired = false;  // an entry is two bfloat16s of adjacent depth: see gemm

  static Rhs rows(const float* data, Index stride) { return {data, stride, kPanel}; }
  // The operand from (depth, column) on. `depth` must be even if paired. `column` must be a multiple of
  // kPanel, or of kLanes if the columns that are used end within the same panel.
  Rhs from(Index depth, Index column) const {
    const Index offset = (depth >> paired) * depth_stride + column / kPanel * panel_stride + column % kPanel;
    return {data + offset, depth_stride, panel_stride, paired};
  }
};

// The number of floats that `pack` writes.
constexpr Index packed_size(Index depth, Index columns) { return depth * round_up(columns, kPanel); }

// Packs a (depth, columns) matrix into contiguous panels, zero-padded to whole vectors. `inputs` is as for
// gemm: any rounding to bfloat16 happens here.
Rhs pack(const Array& matrix, float* buffer, DType inputs = DType::kFloat32);

// The Rhs for a buffer that `pack` has already filled.
Rhs packed(const float* buffer, Index depth, DType inputs);

// `pack` on all threads, into a buffer from `scratch`.
Rhs pack_in_parallel(const Array& matrix, Scratch& scratch, DType inputs = DType::kFloat32);

enum class Mode { kSet, kAdd };

// In float32, gemm sums the depth in blocks of this size, and adds the blocks in order. Blocks of 128 are as
// fast as longer ones, and have less rounding error.
constexpr Index depth_block_for(Index k) { return ceil_div(k, ceil_div(k, 128)); }

// Whether gemm rounds the operands of such a product to bfloat16.
bool uses_bfloat16_pairs(DType inputs, Index depth);

// c (m, n) = a (m, k) · b (k, n), or += with Mode::kAdd, for k > 0. An entry's bits depend only on its row of
// a and its column of b, not on its position in the tile. `inputs` is the operands' original dtype. If it is
// bfloat16 they may be rounded to it, which some CPUs multiply twice as fast. Accumulation is always in
// float32.
void gemm(Index m, Index n, Index k, Lhs a, Rhs b, Mode mode, float* c, Index c_stride,
          DType inputs = DType::kFloat32);

// The same, with the same bits, for a left operand (m, k) of any dtype and strides.
void gemm(const Array& a, Index n, Rhs b, Mode mode, float* c, Index c_stride,
          DType inputs = DType::kFloat32);

}  // namespace tilefuse::TILEFUSE_ISA
