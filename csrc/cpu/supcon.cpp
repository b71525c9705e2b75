// The supervised contrastive loss. Labels are compared in each tile of scores, so no mask is stored.
#include "cpu/pair_blocks.h"
#include "registry.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

// The rows of `statistics` (4, anchors). All but the first are 0 for an anchor with no positive.
enum SupConStatistic { kRowMax, kInverseSumExp, kHasPositive, kInverseCount };

// v in the lanes whose mask is set, and 0 in the others.
inline Vec where(VecBits mask, Vec v) { return (Vec)(mask & (VecBits)v); }

// The 64-bit labels as two arrays of 32-bit halves, which have as many lanes as the scores.
class Labels {
 public:
  Labels(Scratch& scratch, const Array& labels)
      : low_(scratch.filled<std::uint32_t>(labels.size[0] + kLanes, 0)),
        high_(scratch.filled<std::uint32_t>(labels.size[0] + kLanes, 0)) {
    for (Index i = 0; i < labels.size[0]; ++i) {
      const auto label = std::uint64_t(labels.at<std::int64_t>(i));
      low_[i] = std::uint32_t(label);
      high_[i] = std::uint32_t(label >> 32);
    }
  }

  // A function of (column, scores) that says which of a vector of columns are positives of `row`.
  auto positives_of(Index row) const {
    return [low = low_, high = high_, own_low = low_[row] + VecBits{}, own_high = high_[row] + VecBits{}](
               Index column, Vec scores) {
      VecBits other_low, other_high;
      std::memcpy(&other_low, low + column, sizeof(VecBits));
      std::memcpy(&other_high, high + column, sizeof(VecBits));
      return (VecBits)((((other_low ^ own_low) | (other_high ^ own_high)) == 0) & (scores != -kInfinity));
    };
  }

 private:
  std::uint32_t *const low_, *const high_;
};

// The rows in two halves, as Blocks takes them.
Blocks blocks_of(const Array& features) {
  const Index half = ceil_div(features.size[0], 2);
  return Blocks(features.slice(0, 0, half), features.slice(0, half, features.size[0] - half), false, true);
}

// The rows whose losses are wanted: all of them, or one rank's.
struct Anchors {
  Index begin, end;

  bool need(const Blocks& blocks, PairSchedule::Tile tile) const {
    const auto meets = [&](Index block) {
      return blocks.start(block) < end && begin < blocks.start(block) + blocks.count(block);
    };
    return blocks.count(tile.row_block) && blocks.count(tile.column_block) &&
           (meets(tile.row_block) || meets(tile.column_block));
  }
};

// For each row or each column of a tile: the sum of its positives' scores, and their number.
struct PositivePartials {
  float *sums, *counts;

  PositivePartials(Scratch& scratch, Index size) : sums(scratch.alloc(size)), counts(scratch.alloc(size)) {}
};

void sum_positives(const float* scores, Index stride, Index m, Index n, const Labels& labels, Index row,
                   Index column, PositivePartials rows, PositivePartials columns) {
  fill(columns.sums, padded(n), 0.0f);
  fill(columns.counts, padded(n), 0.0f);
  for (Index i = 0; i < m; ++i, scores += stride) {
    const auto are_positive = labels.positives_of(row + i);
    Vec sum = {}, count = {};
    for (Index j = 0; j < n; j += kLanes) {
      const Vec score = load(scores + j);
      const auto positive = are_positive(column + j, score);
      const Vec term = where(positive, score), one = where(positive, splat(1));
      sum += term;
      count += one;
      add_to(columns.sums + j, term);
      add_to(columns.counts + j, one);
    }
    rows.sums[i] = sum_lanes(sum);
    rows.counts[i] = sum_lanes(count);
  }
}

struct RowTotals {
  RunningSumExp softmax;
  double positive_sum, positive_count;
};

}  // namespace

// features (N, D); labels (N). The anchors are the rows from `start` on. losses (anchors) and statistics
// (4, anchors) are float32.
void supcon_forward(Array features, Array labels, float temperature, Index start, Array losses,
                    Array statistics) {
  const Blocks blocks = blocks_of(features);
  const Anchors anchors{start, start + losses.size[0]};
  const ScaledExp exp(temperature);
  Scratch shared;
  const Labels classes(shared, labels);
  RowTotals* totals = shared.filled(blocks.anchors, RowTotals{{kLowest, 0}, 0, 0});

  WorkQueue queue(blocks.schedule.tiles());
  ReductionOrder order(2 * blocks.per_side);
  in_parallel(blocks.workers, [&](int) {
    const FlushSubnormals flush;
    Scratch scratch;
    float* scores = scratch.alloc(blocks.size * blocks.tile_stride);
    const TilePartials rows(scratch, blocks.size), columns(scratch, blocks.size);
    const PositivePartials row_positives(scratch, blocks.size), column_positives(scratch, blocks.size);
    for (Index task; queue.pop(task);) {
      const auto tile = blocks.schedule[task];
      const bool needed = anchors.need(blocks, tile);
      if (needed) {
        const Index m = blocks.count(tile.row_block), n = blocks.count(tile.column_block);
        blocks.score(tile, scores);
        sum_shifted(scores, blocks.tile_stride, m, n, exp, rows, columns);
        sum_positives(scores, blocks.tile_stride, m, n, classes, blocks.start(tile.row_block),
                      blocks.start(tile.column_block), row_positives, column_positives);
      }
      const auto merge = [&](Index block, TilePartials softmax, PositivePartials positives) {
        order.wait(block, tile.round);
        for (Index i = 0, count = needed ? blocks.count(block) : 0; i < count; ++i) {
          RowTotals& row = totals[blocks.start(block) + i];
          row.softmax.merge(softmax.shifts[i], softmax.sums[i], exp);
          row.positive_sum += positives.sums[i];
          row.positive_count += positives.counts[i];
        }
        order.release(block);
      };
      merge(tile.row_block, rows, row_positives);
      if (tile.column_block != tile.row_block) merge(tile.column_block, columns, column_positives);
    }
  });

  for (Index i = 0; i < losses.size[0]; ++i) {
    const auto [softmax, sum, count] = totals[start + i];
    losses.at<float>(i) = count ? float(exp.logit(softmax.shift - sum / count) + std::log(softmax.sum)) : 0;
    statistics.at<float>(kRowMax, i) = softmax.shift;
    statistics.at<float>(kInverseSumExp, i) = count ? float(1 / softmax.sum) : 0;
    statistics.at<float>(kHasPositive, i) = count > 0;
    statistics.at<float>(kInverseCount, i) = count ? float(1 / count) : 0;
  }
}

// grad (anchors), float32. Returns the temperature's gradient.
double supcon_backward(Array grad, Array features, Array labels, float temperature, Index start,
                       Array statistics, Array grad_features) {
  const Blocks blocks = blocks_of(features);
  const Anchors anchors{start, start + grad.size[0]};
  const ScaledExp exp(temperature);
  Scratch shared;
  const Labels classes(shared, labels);

  // The weights are divided by max |grad|, so that they cannot overflow or underflow.
  float max_grad = std::numeric_limits<float>::min();
  for (Index i = 0; i < grad.size[0]; ++i) max_grad = max(std::abs(grad.at<float>(i)), max_grad);
  float* shifts =
      shared.filled(blocks.anchors + kLanes, 2.0f);  // above any cosine, for the other ranks' rows
  float* weights = shared.filled(blocks.anchors + kLanes, 0.0f);
  float* targets = shared.filled(blocks.anchors + kLanes, 0.0f);
  for (Index i = 0; i < grad.size[0]; ++i) {
    const float weight = grad.at<float>(i) / max_grad;
    shifts[start + i] = statistics.at<float>(kRowMax, i);
    weights[start + i] = weight * statistics.at<float>(kInverseSumExp, i);
    targets[start + i] = weight * statistics.at<float>(kInverseCount, i);
  }

  float* sums = shared.alloc(blocks.anchors * blocks.stride);
  blocks.sum_gradients(sums, [&](PairSchedule::Tile tile, float* scores) {
    if (!anchors.need(blocks, tile)) return false;
    blocks.score(tile, scores);
    const Index first = blocks.start(tile.row_block), end = first + blocks.count(tile.row_block);
    const Index column = blocks.start(tile.column_block), n = blocks.count(tile.column_block);
    const ScaledExp local_exp = exp;  // copies, which the stores below cannot alias
    const float *column_shifts = shifts + column, *column_weights = weights + column,
                *column_targets = targets + column;
    for (Index row = first; row < end; ++row, scores += blocks.tile_stride) {
      const auto are_positive = classes.positives_of(row);
      const Vec shift = splat(shifts[row]), weight = splat(weights[row]), target = splat(targets[row]);
      for (Index j = 0; j < n; j += kLanes) {
        const Vec score = load(scores + j);
        const auto positive = are_positive(column + j, score);
        // Each softmax minus its own target, so that a probability near 1 cancels exactly.
        const Vec by_row = local_exp(score - shift) * weight - where(positive, target);
        const Vec by_column = local_exp(score - load(column_shifts + j)) * load(column_weights + j) -
                              where(positive, load(column_targets + j));
        store(scores + j, by_row + by_column);
      }
    }
    return true;
  });

  double* block_products = shared.filled(2 * blocks.per_side, 0.0);
  blocks.for_each([&](Index block) {
    for (Index i = 0, row = blocks.start(block); i < blocks.count(block); ++i, ++row) {
      block_products[block] += store_row_gradient(sums + row * blocks.stride, double(max_grad) / temperature,
                                                  blocks.rows(block) + i * blocks.stride, blocks.width, true,
                                                  blocks.norms[row], grad_features[row]);
    }
  });
  // Each score was counted twice, once for each of its two rows.
  return -total(block_products, 2 * blocks.per_side) / (2.0 * temperature);
}

}  // namespace tilefuse::TILEFUSE_ISA

TILEFUSE_REGISTER_KERNEL(supcon_forward);
TILEFUSE_REGISTER_KERNEL(supcon_backward);
