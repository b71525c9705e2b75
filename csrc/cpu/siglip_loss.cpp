// SigLIP's loss. A logit's derivative depends on no other logit, so one pass over the tiles gives the losses
// and both products of the gradient. The backward pass only scales them.
#include "cpu/gemm.h"
#include "cpu/softmax.h"
#include "cpu/unit_rows.h"
#include "registry.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

constexpr Index kMaxTile = 192, kStride = row_stride_for(kMaxTile);

// log(1 + x) for x in [0, 1], by a polynomial fit whose relative error is below 5e-8.
inline Vec log1p_unit(Vec x) {
  constexpr float kTerms[] = {-0.00354608428f, 0.0212559458f, -0.0596956909f, 0.108931631f, -0.154858038f,
                              0.197426766f,    -0.249682665f, 0.333315015f,   -0.499999702f};
  Vec sum = splat(kTerms[0]);
#pragma GCC unroll 8
  for (int i = 1; i < 9; ++i) sum = fma(sum, x, splat(kTerms[i]));
  return fma(sum, x * x, x);
}

struct RowTerms {
  float loss, grad_scale, grad_bias;
};

// Turns n scores into `weight` times their logits' derivatives. The positive is at `diagonal`, if that is in
// [0, n).
RowTerms differentiate_row(float* row, Index n, Index diagonal, float scale, float bias, float weight) {
  // With the positive's logit negated, every loss is softplus(z) and every derivative sigmoid(z).
  const bool has_positive = 0 <= diagonal && diagonal < n;
  alignas(64) float terms[kMaxTile];
  for (Index j = 0; j < n; j += kLanes) store(terms + j, fma(load(row + j), splat(scale), splat(bias)));
  fill(terms + n, padded(n) - n, -kInfinity);
  if (has_positive) terms[diagonal] = -terms[diagonal];

  const ScaledExp exp(1);
  Vec losses = {}, grad_scale = {}, grad_bias = {};
#pragma GCC unroll 2
  for (Index j = 0; j < n; j += kLanes) {
    const Vec z = load(terms + j), small = exp((Vec)((VecBits)z | 0x80000000u));  // exp(-|z|)
    losses += max(Vec{}, z) + log1p_unit(small);
    store(terms + j, (z > 0 ? splat(1) : small) / (1 + small) * weight);
  }
  if (has_positive) terms[diagonal] = -terms[diagonal];
  for (Index j = 0; j < n; j += kLanes) {
    const Vec derivative = load(terms + j);
    grad_scale += derivative * load(row + j);
    grad_bias += derivative;
    store(row + j, derivative);
  }
  return {sum_lanes(losses), sum_lanes(grad_scale), sum_lanes(grad_bias)};
}

}  // namespace

// a (M, D); b (N, D). Row i's positive is row start + i of b. With G = weights[:, None] * d(loss)/d(logits):
//   by_row (3, M) = each row's loss, its sum of G * scores, and its sum of G
//   a_sums (M, D) = G · b, and b_sums (N, D) = Gᵀ · a, of the normalised rows
// The outputs are float32. `weights` (M) and the sums may be empty.
void siglip_forward(Array a, Array b, float scale, float bias, Array weights, Index start, bool normalize,
                    Array by_row, Array a_sums, Array b_sums) {
  Scratch shared;
  const UnitRows candidates(shared, b, normalize);
  const Rhs columns = pack_in_parallel(candidates.array().transposed(), shared, b.dtype);
  const Index count = a.size[0], width = candidates.width, stride = candidates.stride;
  const int workers =
      workers_for(3.0 * count * candidates.count * (width + 16), ceil_div(count, 2 * kStripRows));
  const Index tasks = min(count, round_up(ceil_div(count, kMaxTile), workers));
  const Index length =
      round_up(ceil_div(candidates.count, max<Index>(ceil_div(candidates.count, kMaxTile), workers)), kPanel);

  // A task is a strip of rows. The strips add to each block of b_sums in their order.
  WorkQueue queue(tasks);
  ReductionOrder order(ceil_div(candidates.count, length));
  in_parallel(workers, [&](int) {
    const FlushSubnormals flush;
    Scratch scratch;
    float *rows = scratch.alloc(kMaxTile * stride), *tile = scratch.alloc(kMaxTile * kStride);
    float norms[kMaxTile];
    for (Index task; queue.pop(task);) {
      const Range range(count, task, tasks);
      const Index m = range.count();
      load_unit_rows(a.slice(0, range.begin, m), normalize, rows, stride, norms);
      double losses[kMaxTile] = {}, grad_scale[kMaxTile] = {}, grad_bias[kMaxTile] = {};
      for (Index first = 0; first < candidates.count; first += length) {
        const Index n = min(length, candidates.count - first);
        gemm(m, padded(n), width, Lhs::rows(rows, stride), columns.from(0, first), Mode::kSet, tile, kStride);
        for (Index i = 0; i < m; ++i) {
          const RowTerms terms =
              differentiate_row(tile + i * kStride, n, start + range.begin + i - first, scale, bias,
                                weights ? weights.at<float>(range.begin + i) : 1);
          losses[i] += terms.loss;
          grad_scale[i] += terms.grad_scale;
          grad_bias[i] += terms.grad_bias;
        }
        const Lhs derivatives = Lhs::rows(tile, kStride);
        if (a_sums) {
          gemm(m, width, n, derivatives, Rhs::rows(candidates[first], stride),
               first ? Mode::kAdd : Mode::kSet, a_sums[range.begin].as<float>(), width, a.dtype);
        }
        if (!b_sums) continue;
        order.wait(first / length, task);
        gemm(n, width, m, derivatives.transposed(), Rhs::rows(rows, stride), task ? Mode::kAdd : Mode::kSet,
             b_sums[first].as<float>(), width, a.dtype);
        order.release(first / length);
      }
      for (Index i = 0; i < m; ++i) {
        by_row.at<float>(0, range.begin + i) = float(losses[i]);
        by_row.at<float>(1, range.begin + i) = float(grad_scale[i]);
        by_row.at<float>(2, range.begin + i) = float(grad_bias[i]);
      }
    }
  });
}

// Given factor * sums (N, D) as the gradient of the normalised rows of `source`, writes that of `source`.
void siglip_backward(Array sums, double factor, Array source, bool normalize, Array out) {
  const Index width = source.size[1];
  parallel_ranges(source.size[0], 4 * kMoveCost * width, [&](Index begin, Index end) {
    Scratch scratch;
    float *unit = scratch.alloc(padded(width)), *sum = scratch.alloc(padded(width)), norm;
    for (Index i = begin; i < end; ++i) {
      load_unit_rows(source.slice(0, i, 1), normalize, unit, 0, &norm);
      load_row(sums[i], sum);
      store_row_gradient(sum, factor, unit, width, normalize, norm, out[i]);
    }
  });
}

}  // namespace tilefuse::TILEFUSE_ISA

TILEFUSE_REGISTER_KERNEL(siglip_forward);
TILEFUSE_REGISTER_KERNEL(siglip_backward);
