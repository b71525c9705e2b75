// The tiles of a batch's scores against itself. The matrix is symmetric, so one tile serves both its rows and
// its columns.
#pragma once

#include "cpu/gemm.h"
#include "cpu/pair_schedule.h"
#include "cpu/softmax.h"
#include "cpu/unit_rows.h"
#include "runtime/threads.h"

namespace tilefuse::TILEFUSE_ISA {

constexpr Index kMaxBlockRows = 192;

// The normalised rows of both sides, in blocks. Anchors [0, B) are `first`, and the rest are `second`,
// which may be one row shorter. Its last block may then be empty.
class Blocks {
 public:
  Blocks(const Array& first, const Array& second, bool cross_only, bool normalize)
      : dtype(first.dtype),
        batch(first.size[0]),
        anchors(batch + second.size[0]),
        width(first.size[1]),
        stride(row_stride_for(width)),
        workers(workers_for(2.0 * batch * batch * (width + 16), ceil_div(batch, kPanel))),
        size(round_up(ceil_div(batch, max<Index>(ceil_div(batch, kMaxBlockRows), 2 * workers)), kPanel)),
        tile_stride(row_stride_for(size)),
        per_side(ceil_div(batch, size)),
        schedule(per_side, cross_only),
        norms(scratch_.alloc(2 * batch)),
        rows_(scratch_.alloc(2 * batch * stride)),
        columns_(scratch_.alloc(2 * per_side * size * width)) {
    for_each([&](Index block) {
      if (!count(block)) return;
      const Array source =
          (block < per_side ? first : second).slice(0, block % per_side * size, count(block));
      load_unit_rows(source, normalize, rows(block), stride, norms + start(block));
      pack(Array::matrix(rows(block), count(block), width, stride).transposed(),
           columns_ + block * size * width, dtype);
    });
  }

  Index start(Index block) const { return block / per_side * batch + block % per_side * size; }
  Index count(Index block) const { return min(size, (block < per_side ? batch : anchors) - start(block)); }
  float* rows(Index block) const { return rows_ + start(block) * stride; }

  // Computes a tile's scores. Padding, and a row's score against itself, get -infinity.
  void score(PairSchedule::Tile tile, float* scores) const {
    const Index m = count(tile.row_block), n = count(tile.column_block);
    const Rhs columns = packed(columns_ + tile.column_block * size * width, width, dtype);
    gemm(m, padded(n), width, Lhs::rows(rows(tile.row_block), stride), columns, Mode::kSet, scores,
         tile_stride);
    for (Index i = 0; i < m && n % kLanes; ++i) fill(scores + i * tile_stride + n, padded(n) - n, -kInfinity);
    for (Index i = 0; i < m && tile.row_block == tile.column_block; ++i)
      scores[i * tile_stride + i] = -kInfinity;
  }

  // sums (anchors, stride) = the scores' gradient · the rows. score_gradients(tile, out) writes a tile of
  // that gradient, or returns false if it is all zero.
  template <typename ScoreGradients>
  void sum_gradients(float* sums, const ScoreGradients& score_gradients) const {
    WorkQueue queue(schedule.tiles());
    ReductionOrder order(2 * per_side);
    in_parallel(workers, [&](int) {
      const FlushSubnormals flush;
      Scratch scratch;
      float* grad_scores = scratch.alloc(size * tile_stride);
      for (Index task; queue.pop(task);) {
        const auto tile = schedule[task];
        const bool nonzero = score_gradients(tile, grad_scores);
        const auto add = [&](Index block, Lhs left, Index other) {
          order.wait(block, tile.round);
          float* out = sums + start(block) * stride;
          if (nonzero) {
            gemm(count(block), padded(width), count(other), left, Rhs::rows(rows(other), stride),
                 tile.round ? Mode::kAdd : Mode::kSet, out, stride, dtype);
          } else if (!tile.round) {
            fill(out, count(block) * stride, 0.0f);
          }
          order.release(block);
        };
        const Lhs left = Lhs::rows(grad_scores, tile_stride);
        add(tile.row_block, left, tile.column_block);
        if (tile.row_block != tile.column_block) add(tile.column_block, left.transposed(), tile.row_block);
      }
    });
  }

  template <typename Work>
  void for_each(const Work& work) const {
    in_parallel(workers, [&](int worker) {
      const Range range(2 * per_side, worker, workers);
      for (Index block = range.begin; block < range.end; ++block) work(block);
    });
  }

 private:
  Scratch scratch_;

 public:
  const DType dtype;
  const Index batch, anchors, width, stride;
  const int workers;
  const Index size, tile_stride, per_side;  // rows per block, a tile's row stride, blocks per side
  const PairSchedule schedule;
  float* const norms;

 private:
  float *const rows_, *const columns_;
};

// One tile's partial shift and sumexp for each of its rows, or each of its columns.
struct TilePartials {
  float *shifts, *sums;

  TilePartials(Scratch& scratch, Index size)
      : shifts(scratch.filled(size, 0.0f)), sums(scratch.alloc(size)) {}
};

inline void sum_shifted(const float* scores, Index stride, Index m, Index n, ScaledExp exp, TilePartials rows,
                        TilePartials columns) {
  fill(columns.shifts, padded(n), kLowest);
  for (Index i = 0; i < m; ++i) {
    Vec row_max = splat(kLowest);
    for (Index j = 0; j < n; j += kLanes) {
      const Vec score = load(scores + i * stride + j);
      row_max = max(score, row_max);
      store(columns.shifts + j, max(score, load(columns.shifts + j)));
    }
    rows.shifts[i] = max_lanes(row_max);
  }
  fill(columns.sums, padded(n), 0.0f);
  for (Index i = 0; i < m; ++i, scores += stride) {
    const Vec shift = splat(rows.shifts[i]);
    Vec sum = {};
    for (Index j = 0; j < n; j += kLanes) {
      const Vec score = load(scores + j);
      sum += exp(score - shift);
      add_to(columns.sums + j, exp(score - load(columns.shifts + j)));
    }
    rows.sums[i] = sum_lanes(sum);
  }
}

}  // namespace tilefuse::TILEFUSE_ISA
