// The backward pass of scores = rows · columnsᵀ for wide features.
//
// Tile by tile, the gradients' accumulators would outgrow the cache and be reloaded for every tile. So the
// scores' gradient is written out for a slab of rows, and two large GEMMs follow. A slab has at most D rows,
// so it takes no more memory than the columns' accumulators.
#pragma once

#include "cpu/matmul.h"

namespace tilefuse::TILEFUSE_ISA {

constexpr bool is_wide(Index width) { return width >= 512; }

// A (batch, rows, columns) array whose rows are an odd number of cache lines apart.
inline Array alloc_array(Scratch& scratch, DType dtype, Index batch, Index rows, Index columns) {
  const Index stride = row_stride_for(ceil_div(columns * size_of(dtype), 4)) * 4 / size_of(dtype);
  return {scratch.alloc<char>(batch * rows * stride * size_of(dtype)),
          dtype,
          {batch, rows, columns},
          {rows * stride, stride, 1}};
}

// A float32 accumulator for a gradient (B, R, D): the gradient itself if it is float32.
inline Array float_accumulator(Scratch& scratch, const Array& grad) {
  if (!grad || grad.dtype == DType::kFloat32) return grad;
  return alloc_array(scratch, DType::kFloat32, grad.size[0], grad.size[1], grad.size[2]);
}

// rows (B, R, D); columns (B, T, D). Either gradient may be empty. score_gradients(first, out) must write the
// scores' gradient (B, n, T) for rows [first, first + n). If `transposed`, `out` is stored as (B, T, n).
template <typename ScoreGradients>
void write_wide_gradients(const Array& rows, const Array& columns, bool transposed, const Array& grad_rows,
                          const Array& grad_columns, const ScoreGradients& score_gradients) {
  const Index batch = rows.size[0], count = rows.size[1], width = rows.size[2],
              column_count = columns.size[1];
  const Index slab = ceil_div(count, ceil_div(count, width));
  Scratch scratch;
  const DType dtype = uses_bfloat16_pairs(rows.dtype, min(slab, column_count)) ? rows.dtype : DType::kFloat32;
  const Array buffer = transposed ? alloc_array(scratch, dtype, batch, column_count, slab).batch_transposed()
                                  : alloc_array(scratch, dtype, batch, slab, column_count);
  const Array sums = slab < count ? float_accumulator(scratch, grad_columns) : Array{};
  for (Index first = 0; first < count; first += slab) {
    const Index n = min(slab, count - first);
    const Array grad_scores = buffer.slice(1, 0, n);
    score_gradients(first, grad_scores);
    if (grad_rows) batched_matmul(grad_scores, columns, {}, grad_rows.slice(1, first, n));
    if (!grad_columns) continue;
    batched_matmul(grad_scores.batch_transposed(), rows.slice(1, first, n), first ? sums : Array{},
                   first + n < count ? sums : grad_columns);
  }
}

}  // namespace tilefuse::TILEFUSE_ISA
