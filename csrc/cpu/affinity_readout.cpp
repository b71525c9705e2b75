// Attention with narrow values. The backward pass recomputes each tile of scores unless they were saved, and
// computes only the products that the requested gradients need.
#include "cpu/rows.h"
#include "cpu/score_tile.h"
#include "cpu/wide_gradients.h"
#include "registry.h"
#include "runtime/threads.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

constexpr Index kStride = ScoreTile::kStride;

// A block of targets and the gradients of their readouts, packed for the backward GEMMs.
class TargetBlock {
 public:
  TargetBlock(Scratch& scratch, Index targets, Index width, Index channels)
      : shifts(scratch.alloc(kStride)),
        deltas(scratch.alloc(kStride)),
        sumexp_(scratch.alloc(kStride)),
        columns_(scratch.alloc(packed_size(width, targets))),
        rows_(scratch.alloc(packed_size(targets, width))),
        grad_columns_(scratch.alloc(channels * kStride)),
        grad_rows_(scratch.alloc(packed_size(targets, channels))),
        readout_(scratch.alloc(channels * kStride)) {}

  // target (n, D); grad, readout (n, C); row_max, sumexp (n)
  void prepare(const Array& target, const Array& grad, const Array& readout, const Array& row_max,
               const Array& sumexp, bool with_columns, bool with_rows) {
    const Index n = target.size[0], channels = grad.size[1];
    columns = with_columns ? pack(target.transposed(), columns_, target.dtype) : Rhs{};
    rows = with_rows ? pack(target, rows_, target.dtype) : Rhs{};
    load_matrix(row_max.batch_of_one(), shifts, kStride);
    load_matrix(grad.transposed(), grad_columns_, kStride);
    load_matrix(readout.transposed(), readout_, kStride);
    fill(sumexp_, kStride, 1.0f);
    load_row(sumexp, sumexp_);
    const Index end = channels * kStride, chunk = depth_block_for(channels) * kStride;
    for (Index j = 0; j < n; j += kLanes) {
      // Summed in gemm's order, so that grad_probs - delta is exactly 0 when one reference has probability 1.
      const Vec sum = load(sumexp_ + j);
      Vec delta = {};
      for (Index first = j; first < end; first += chunk) {
        Vec partial = {};
        for (Index at = first; at < min(first + chunk, end); at += kStride) {
          store(grad_columns_ + at, load(grad_columns_ + at) / sum);
          partial = fma(load(readout_ + at), load(grad_columns_ + at), partial);
        }
        delta += partial;
      }
      store(deltas + j, delta);
    }
    grad_columns = Rhs::rows(grad_columns_, kStride);
    grad_rows =
        pack(Array::matrix(grad_columns_, channels, n, kStride).transposed(), grad_rows_, target.dtype);
  }

  // For a tile that holds all references. With so few, the readout's rounding would dominate the gradients'
  // error, so delta is corrected to sum(p * grad_probs), where grad_probs = values · grad.
  void refine_deltas(const ScoreTile& tile, const float* grad_probs, Index n, ScaledExp exp) {
    for (Index j = 0; j < n; j += kLanes) {
      const Vec shift = load(shifts + j), delta = load(deltas + j);
      Vec correction = {};
      for (Index at = j; at < tile.rows * kStride; at += kStride)
        correction = fma(exp(load(tile.scores + at) - shift), load(grad_probs + at) - delta, correction);
      store(deltas + j, delta + correction / load(sumexp_ + j));
    }
  }

  Rhs columns, rows;            // (D, n), (n, D)
  Rhs grad_columns, grad_rows;  // (C, n), (n, C), divided by sumexp
  float* const shifts;
  float* const deltas;  // dot(readout, grad) / sumexp: flash-attention's delta

 private:
  float *const sumexp_, *const columns_, *const rows_;
  float *const grad_columns_, *const grad_rows_, *const readout_;
};

// On entry grad_tile holds values · grad. On exit it holds the scores' gradient, and the tile holds
// exp(score - row_max).
void softmax_backward(ScoreTile& tile, const TargetBlock& block, Index n, float temperature,
                      float* grad_tile) {
  const ScaledExp exp(temperature);
  const Vec scale = splat(1 / temperature);
  const float *const shifts = block.shifts, *const deltas = block.deltas;
  float* scores = tile.scores;
  for (Index rows = tile.rows; rows > 0; --rows, scores += kStride, grad_tile += kStride) {
#pragma GCC unroll 2
    for (Index j = 0; j < n; j += kLanes) {
      const Vec weights = exp(load(scores + j) - load(shifts + j));
      store(scores + j, weights);
      store(grad_tile + j, (load(grad_tile + j) - load(deltas + j)) * scale * weights);
    }
  }
}

// Converts float32 sums to the gradient's dtype, unless they were accumulated in place.
void store_gradient(const Array& sums, const Array& out) {
  if (sums.data == out.data) return;
  const Index rows = out.size[1];
  parallel_ranges(out.size[0] * rows, kMoveCost * out.size[2], [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i)
      store_row(&sums.at<float>(i / rows, i % rows), out[i / rows][i % rows]);
  });
}

// The backward pass, tile by tile.
struct Backward {
  Array grad, reference, target, values, readout, statistics;
  float temperature;

  Backward slice_targets(Index first, Index n) const {
    return {grad.slice(1, first, n),
            reference,
            target.slice(1, first, n),
            values,
            readout.slice(1, first, n),
            statistics.slice(2, first, n),
            temperature};
  }

  // The gradients are float32 or empty. `mode` applies to those that are sums over the targets. grad_scores
  // is (B, R, T).
  void compute(Array grad_reference, Array grad_target, Array grad_values, Array grad_scores,
               Mode mode) const;
};

void Backward::compute(Array grad_reference, Array grad_target, Array grad_values, Array grad_scores,
                       Mode mode) const {
  const Index batch = target.size[0], targets = target.size[1], width = target.size[2];
  const Index references = values.size[1], channels = values.size[2];
  const double work = double(batch) * references * padded(targets) * (2 * width + channels + 16);
  const int workers = workers_for(work, batch * ceil_div(targets, kPanel / 2));
  const Index block_size = target_block_size(batch, targets, workers);
  const Index tiles = ceil_div(references, ScoreTile::kRows), sums_stride = row_stride_for(block_size);
  const Array saved = saved_scores(statistics).transposed();

  // One task per block of targets. The blocks add to each tile of references in a fixed order.
  WorkQueue queue(batch * ceil_div(targets, block_size));
  ReductionOrder order(batch * tiles);
  in_parallel(workers, [&](int) {
    const FlushSubnormals flush;
    Scratch scratch;
    ScoreTile tile(scratch, width);
    TargetBlock block(scratch, block_size, width, channels);
    float* grad_tile = scratch.alloc(ScoreTile::kRows * kStride);
    float* target_sums = grad_target ? scratch.alloc(width * sums_stride) : nullptr;  // (D, n)
    for (Index task; queue.pop(task);) {
      const Index sample = task % batch, turn = task / batch;
      const Index first = turn * block_size, n = min(block_size, targets - first);
      const auto target_slice = [&](const Array& all) { return all[sample].slice(0, first, n); };
      block.prepare(target_slice(target), target_slice(grad), target_slice(readout),
                    target_slice(statistics[kShift]), target_slice(statistics[kSumExp]), !saved,
                    bool(grad_reference));

      for (Index t = 0; t < tiles; ++t) {
        const Index row = t * ScoreTile::kRows;
        const auto add = [&](const float* left, Rhs right, const Array& out) {
          if (!out) return;
          gemm(tile.rows, out.size[2], n, Lhs::rows(left, kStride), right, turn ? Mode::kAdd : mode,
               &out.at<float>(sample, row), out.stride[1]);
        };
        tile.select({reference[sample]}, row, references);
        if (saved) {
          load_matrix(saved[sample].slice(0, row, tile.rows).slice(1, first, n), tile.scores, kStride);
        } else {
          tile.score(block.columns, first, n);
        }
        if (grad_reference || grad_target || grad_scores) {
          gemm(values[sample].slice(0, row, tile.rows), padded(n), block.grad_columns, Mode::kSet, grad_tile,
               kStride);
          if (tiles == 1) block.refine_deltas(tile, grad_tile, n, ScaledExp(temperature));
          softmax_backward(tile, block, n, temperature, grad_tile);
        } else {
          tile.exponentiate(block.shifts, n, ScaledExp(temperature));
        }
        if (grad_scores)
          store_matrix(grad_tile, kStride, grad_scores[sample].slice(0, row, tile.rows).slice(1, first, n));
        if (grad_target) {
          gemm(tile.features.transposed(), padded(n), Rhs::rows(grad_tile, kStride),
               t ? Mode::kAdd : Mode::kSet, target_sums, sums_stride, tile.dtype());
        }
        order.wait(sample * tiles + t, turn);
        add(grad_tile, block.rows, grad_reference);
        add(tile.scores, block.grad_rows, grad_values);
        order.release(sample * tiles + t);
      }
      if (grad_target)
        transpose(target_sums, sums_stride, width, n, target_slice(grad_target).as<float>(),
                  grad_target.stride[1]);
    }
  });
}

}  // namespace

// reference (B, R, D); target (B, T, D); values (B, R, C). readout (B, T, C) and statistics are float32.
// statistics is (2, B, T), or (2 + R, B, T) to save the scores too.
void affinity_readout_forward(Array reference, Array target, Array values, float temperature, Array readout,
                              Array statistics) {
  const Array sumexp = statistics[kSumExp];
  softmax_readout({reference}, target, values, temperature, statistics[kShift], sumexp, readout,
                  saved_scores(statistics).transposed());
  const Index targets = readout.size[1], channels = readout.size[2];
  parallel_ranges(readout.size[0] * targets, kMoveCost * channels, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) {
      const float sum = sumexp.as<float>()[i];
      for (Index c = 0; c < channels; ++c) readout.as<float>()[i * channels + c] /= sum;
    }
  });
}

// grad_values is float32. The features' gradients may have any float dtype.
void affinity_readout_backward(Array grad, Array reference, Array target, Array values, float temperature,
                               Array readout, Array statistics, Array grad_reference, Array grad_target,
                               Array grad_values) {
  const Backward pass{grad, reference, target, values, readout, statistics, temperature};
  if (!is_wide(target.size[2]) || !(grad_reference || grad_target)) {
    Scratch scratch;
    const Array reference_sums = float_accumulator(scratch, grad_reference),
                target_sums = float_accumulator(scratch, grad_target);
    pass.compute(reference_sums, target_sums, grad_values, {}, Mode::kSet);
    store_gradient(reference_sums, grad_reference);
    return store_gradient(target_sums, grad_target);
  }
  write_wide_gradients(
      target, reference, true, grad_target, grad_reference, [&](Index first, const Array& out) {
        pass.slice_targets(first, out.size[1])
            .compute({}, {}, grad_values, out.batch_transposed(), first ? Mode::kAdd : Mode::kSet);
      });
}

}  // namespace tilefuse::TILEFUSE_ISA

TILEFUSE_REGISTER_KERNEL(affinity_readout_forward);
TILEFUSE_REGISTER_KERNEL(affinity_readout_backward);
