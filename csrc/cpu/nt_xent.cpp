// NT-Xent, and CLIP's loss as the case where each side is scored only against the other. The score matrix is
// symmetric, so one tile serves the softmaxes of both its rows and its columns. The backward pass recomputes
// it.
#include "cpu/pair_blocks.h"
#include "registry.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

// At or above this temperature, exp(cosine / temperature) and its reciprocal are well inside float32's range.
// Then no max is subtracted, and one exponential serves both an entry's row and its column.
constexpr float kMinUnshiftedTemperature = 0.02f;

// Masks the scores of the positives, which go to `positives` first unless it is null.
void mask_positives(const Blocks& blocks, PairSchedule::Tile tile, float* scores, float* positives) {
  if (tile.row_block == tile.column_block || (tile.row_block - tile.column_block) % blocks.per_side) return;
  for (Index i = 0; i < blocks.count(tile.row_block); ++i) {
    float& entry = scores[i * blocks.tile_stride + i];
    if (positives) positives[blocks.start(tile.row_block) % blocks.batch + i] = entry;
    entry = -kInfinity;
  }
}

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
  const Index batch = blocks.batch, tile_stride = blocks.tile_stride;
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
      blocks.score(tile, scores);
      mask_positives(blocks, tile, scores, positives);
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
  blocks.sum_gradients(sums, [&](PairSchedule::Tile tile, float* scores) {
    const Index row = blocks.start(tile.row_block), column = blocks.start(tile.column_block);
    blocks.score(tile, scores);
    mask_positives(blocks, tile, scores, nullptr);
    to_gradients(scores, blocks.tile_stride, blocks.count(tile.row_block), blocks.count(tile.column_block),
                 exp, shifts + row, weights + row, shifts + column, weights + column);
    return true;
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
