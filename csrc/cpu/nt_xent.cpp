// NT-Xent, and CLIP's loss as the case where each side is scored only against the other. The score matrix is
// symmetric, so one tile serves the softmaxes of both its rows and its columns. The backward pass recomputes
// it.
#include "cpu/gemm.h"
#include "cpu/pair_schedule.h"
#include "cpu/softmax.h"
#include "cpu/unit_rows.h"
#include "registry.h"
#include "runtime/threads.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

constexpr Index kMaxBlockRows = 192;

// At or above this temperature, exp(cosine / temperature) and its reciprocal are well inside float32's range.
// Then no max is subtracted, and one exponential serves both an entry's row and its column.
constexpr float kMinUnshiftedTemperature = 0.02f;

// The normalised rows of both sides, in blocks. Anchors [0, B) are `first`, and [B, 2B) are `second`.
class Blocks {
 public:
  Blocks(const Array& first, const Array& second, bool cross_only, bool normalize)
      : dtype(first.dtype),
        batch(first.size[0]),
        width(first.size[1]),
        stride(row_stride_for(width)),
        workers(workers_for(2.0 * batch * batch * (width + 16), ceil_div(batch, kPanel))),
        size(round_up(ceil_div(batch, max<Index>(ceil_div(batch, kMaxBlockRows), 2 * workers)), kPanel)),
        per_side(ceil_div(batch, size)),
        schedule(per_side, cross_only),
        norms(scratch_.alloc(2 * batch)),
        rows_(scratch_.alloc(2 * batch * stride)),
        columns_(scratch_.alloc(2 * per_side * size * width)) {
    for_each([&](Index block) {
      const Array source =
          (block < per_side ? first : second).slice(0, block % per_side * size, count(block));
      load_unit_rows(source, normalize, rows(block), stride, norms + start(block));
      pack(Array::matrix(rows(block), count(block), width, stride).transposed(),
           columns_ + block * size * width, dtype);
    });
  }

  Index start(Index block) const { return block / per_side * batch + block % per_side * size; }
  Index count(Index block) const { return min(size, batch - block % per_side * size); }
  float* rows(Index block) const { return rows_ + start(block) * stride; }

  // Whether the tile's diagonal scores each row against itself or its positive.
  bool has_self_or_positive(PairSchedule::Tile tile) const {
    return tile.row_block % per_side == tile.column_block % per_side;
  }

  // Computes a tile's scores, and masks self, positive and padding entries with -infinity. The positives'
  // scores go to `positives` first, unless it is null.
  void score(PairSchedule::Tile tile, float* scores, Index scores_stride, float* positives) const {
    const Index m = count(tile.row_block), n = count(tile.column_block);
    const Rhs columns = packed(columns_ + tile.column_block * size * width, width, dtype);
    gemm(m, padded(n), width, Lhs::rows(rows(tile.row_block), stride), columns, Mode::kSet, scores,
         scores_stride);
    for (Index i = 0; i < m && n % kLanes; ++i)
      fill(scores + i * scores_stride + n, padded(n) - n, -kInfinity);
    if (!has_self_or_positive(tile)) return;
    for (Index i = 0; i < m; ++i) {
      float& entry = scores[i * scores_stride + i];
      if (positives && tile.row_block != tile.column_block)
        positives[start(tile.row_block) % batch + i] = entry;
      entry = -kInfinity;
    }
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
  const Index batch, width, stride;
  const int workers;
  const Index size, per_side;  // rows per block, blocks per side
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

void sum_unshifted(const float* scores, Index stride, Index m, Index n, ScaledExp exp, TilePartials rows,
                   TilePartials columns) {
  fill(columns.sums, padded(n), 0.0f);
  for (Index i = 0; i < m; ++i, scores += stride) {
    Vec sum = {};
#pragma GCC unroll 2
    for (Index j = 0; j < n; j += kLanes) {
      const Vec weights = exp(load(scores + j));
      sum += weights;
      add_to(columns.sums + j, weights);
    }
    rows.sums[i] = sum_lanes(sum);
  }
}

void sum_shifted(const float* scores, Index stride, Index m, Index n, ScaledExp exp, TilePartials rows,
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

// Overwrites a tile's scores with their gradient. Each pointer starts at the tile's first row or column.
template <bool kShifted>
void score_gradients(float* scores, Index stride, Index m, Index n, ScaledExp exp, const float* row_shifts,
                     const float* row_weights, const float* column_shifts, const float* column_weights) {
  for (Index i = 0; i < m; ++i, scores += stride) {
    const Vec shift = splat(row_shifts[i]), weight = splat(row_weights[i]);
#pragma GCC unroll 2
    for (Index j = 0; j < n; j += kLanes) {
      const Vec score = load(scores + j), column_weight = load(column_weights + j);
      store(scores + j,
            kShifted ? exp(score - shift) * weight + exp(score - load(column_shifts + j)) * column_weight
                     : exp(score) * (weight + column_weight));
    }
  }
}

bool needs_shift(float temperature, bool normalize) {
  return !normalize || temperature < kMinUnshiftedTemperature;
}

}  // namespace

// first, second (B, D): the two rows of each positive pair. With `cross_only`, a row is scored only against
// the other side's rows, which is CLIP's loss. losses (2, B) and statistics (3, 2B) are float32. Returns the
// sum of the losses.
double nt_xent_forward(Array first, Array second, float temperature, bool cross_only, bool normalize,
                       Array losses, Array statistics) {
  const Blocks blocks(first, second, cross_only, normalize);
  const Index batch = blocks.batch, tile_stride = row_stride_for(blocks.size);
  const bool shifted = needs_shift(temperature, normalize);
  const ScaledExp exp(temperature);
  Scratch shared;
  float* positives = shared.alloc(batch);
  RunningSumExp* negatives = shared.filled(2 * batch, RunningSumExp{shifted ? kLowest : 0, 0});

  WorkQueue queue(blocks.schedule.tiles());
  ReductionOrder order(2 * blocks.per_side);
  in_parallel(blocks.workers, [&](int) {
    const FlushSubnormals flush;
    Scratch scratch;
    float* scores = scratch.alloc(blocks.size * tile_stride);
    const TilePartials rows(scratch, blocks.size), columns(scratch, blocks.size);
    for (Index task; queue.pop(task);) {
      const auto tile = blocks.schedule[task];
      const auto merge = [&](Index block, TilePartials partial) {
        order.wait(block, tile.round);
        RunningSumExp* totals = negatives + blocks.start(block);
        for (Index i = 0, count = blocks.count(block); i < count; ++i)
          totals[i].merge(partial.shifts[i], partial.sums[i], exp);
        order.release(block);
      };
      blocks.score(tile, scores, tile_stride, positives);
      (shifted ? sum_shifted : sum_unshifted)(scores, tile_stride, blocks.count(tile.row_block),
                                              blocks.count(tile.column_block), exp, rows, columns);
      merge(tile.row_block, rows);
      if (tile.column_block != tile.row_block) merge(tile.column_block, columns);
    }
  });

  double* block_losses = shared.filled(2 * blocks.per_side, 0.0);
  blocks.for_each([&](Index block) {
    const Index side = block / blocks.per_side, end = blocks.start(block) + blocks.count(block);
    double sum = 0;
    for (Index anchor = blocks.start(block); anchor < end; ++anchor) {
      const Index pair = anchor - side * batch;
      const ContrastiveLoss result(positives[pair], negatives[anchor], exp);
      statistics.at<float>(kShift, anchor) = negatives[anchor].shift;
      statistics.at<float>(kSumExp, anchor) = float(negatives[anchor].sum);
      statistics.at<float>(kProbScale, anchor) = float(result.prob_scale);
      if (losses) losses.at<float>(side, pair) = float(result.loss);
      sum += result.loss;
    }
    block_losses[block] = sum;
  });
  return total(block_losses, 2 * blocks.per_side);
}

// The losses' gradient is grad (2, B) * grad_scale. Returns the temperature's gradient.
double nt_xent_backward(Array grad, double grad_scale, Array first, Array second, float temperature,
                        bool cross_only, bool normalize, Array statistics, Array grad_first,
                        Array grad_second) {
  const Blocks blocks(first, second, cross_only, normalize);
  const Index batch = blocks.batch, width = blocks.width, stride = blocks.stride;
  const Index tile_stride = row_stride_for(blocks.size);
  const ScaledExp exp(temperature);
  const auto to_gradients =
      needs_shift(temperature, normalize) ? score_gradients<true> : score_gradients<false>;

  // The weights are divided by max |grad|, so that they cannot overflow or underflow.
  float max_grad = std::numeric_limits<float>::min();
  for (Index side = 0; side < 2; ++side) {
    for (Index pair = 0; pair < batch; ++pair) max_grad = max(std::abs(grad.at<float>(side, pair)), max_grad);
  }
  Scratch shared;
  float* shifts = shared.filled(2 * batch + kLanes, 0.0f);
  float* weights = shared.filled(2 * batch + kLanes, 0.0f);
  float* positives = shared.filled(batch, 0.0f);  // the gradient of each positive score
  for (Index side = 0, anchor = 0; side < 2; ++side) {
    for (Index pair = 0; pair < batch; ++pair, ++anchor) {
      shifts[anchor] = statistics.at<float>(kShift, anchor);
      weights[anchor] = grad.at<float>(side, pair) / max_grad * statistics.at<float>(kProbScale, anchor);
      positives[pair] -= weights[anchor] * statistics.at<float>(kSumExp, anchor);
    }
  }

  float* sums = shared.alloc(2 * batch * stride);
  WorkQueue queue(blocks.schedule.tiles());
  ReductionOrder order(2 * blocks.per_side);
  in_parallel(blocks.workers, [&](int) {
    const FlushSubnormals flush;
    Scratch scratch;
    float* scores = scratch.alloc(blocks.size * tile_stride);
    for (Index task; queue.pop(task);) {
      const auto tile = blocks.schedule[task];
      const auto add = [&](Index block, Lhs grad_scores, Index other) {
        order.wait(block, tile.round);
        gemm(blocks.count(block), padded(width), blocks.count(other), grad_scores,
             Rhs::rows(blocks.rows(other), stride), tile.round ? Mode::kAdd : Mode::kSet,
             sums + blocks.start(block) * stride, stride, blocks.dtype);
        order.release(block);
      };
      const Index row = blocks.start(tile.row_block), column = blocks.start(tile.column_block);
      blocks.score(tile, scores, tile_stride, nullptr);
      to_gradients(scores, tile_stride, blocks.count(tile.row_block), blocks.count(tile.column_block), exp,
                   shifts + row, weights + row, shifts + column, weights + column);
      add(tile.row_block, Lhs::rows(scores, tile_stride), tile.column_block);
      if (row != column) add(tile.column_block, Lhs::rows(scores, tile_stride).transposed(), tile.row_block);
    }
  });

  // The positive's term is the largest, so it is added last for accuracy.
  double* block_products = shared.filled(2 * blocks.per_side, 0.0);
  blocks.for_each([&](Index block) {
    const Index start = blocks.start(block), first_pair = start % batch;
    const float* positive_rows = blocks.rows((block + blocks.per_side) % (2 * blocks.per_side));
    double products = 0;
    for (Index i = 0; i < blocks.count(block); ++i) {
      float* sum = sums + (start + i) * stride;
      const Vec grad_positive = splat(positives[first_pair + i]);
      for (Index d = 0; d < width; d += kLanes)
        store(sum + d, fma(grad_positive, load(positive_rows + i * stride + d), load(sum + d)));
      products += store_row_gradient(
          sum, grad_scale * max_grad / temperature, blocks.rows(block) + i * stride, width, normalize,
          blocks.norms[start + i], (start < batch ? grad_first : grad_second)[first_pair + i]);
    }
    block_products[block] = products;
  });
  // Each score was counted twice, once for each of its two rows.
  return -total(block_products, 2 * blocks.per_side) / (2.0 * temperature);
}

}  // namespace tilefuse::TILEFUSE_ISA

TILEFUSE_REGISTER_KERNEL(nt_xent_forward);
TILEFUSE_REGISTER_KERNEL(nt_xent_backward);
