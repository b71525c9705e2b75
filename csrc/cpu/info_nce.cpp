// InfoNCE against a set of negatives. The forward pass also computes the softmax-weighted mean of the
// negatives, so the gradients of the queries and keys are just scalings. Only the negatives' gradient
// recomputes the scores.
#include "cpu/score_tile.h"
#include "cpu/unit_rows.h"
#include "registry.h"
#include "runtime/threads.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

void write_negatives_gradient(const Candidates& negatives, const WeightedTargets& queries, float temperature,
                              const Array& out) {
  const Index count = negatives.rows.size[0], width = negatives.rows.size[1], stride = row_stride_for(width);
  const int workers = workers_for(2.0 * count * queries.count * width, ceil_div(count, 2 * kStripRows));
  const Index tasks = min(count, round_up(ceil_div(count, ScoreTile::kRows), workers));
  WorkQueue queue(tasks);
  in_parallel(workers, [&](int) {
    const FlushSubnormals flush;
    Scratch scratch;
    ScoreTile tile(scratch, width);
    float *sums = scratch.alloc(ScoreTile::kRows * stride), *row = scratch.alloc(width);
    for (Index task; queue.pop(task);) {
      const Range range(count, task, tasks);
      tile.select(negatives, range.begin, range.end);
      queries.add_gradient(tile, ScaledExp(temperature), padded(width), Mode::kSet, sums, stride);
      for (Index i = 0; i < tile.rows; ++i) {
        store_row_gradient(sums + i * stride, 1.0 / temperature, read_row(tile.features[i], row), width,
                           negatives.normalize, tile.norms[i], out[range.begin + i]);
      }
    }
  });
}

}  // namespace

// query, key (B, D); negatives (K, D). losses (B), statistics (3, B) and mean_negative (B, D) are float32.
// mean_negative, which may be empty, is the softmax-weighted mean of the negatives.
void info_nce_forward(Array query, Array key, Array negatives, float temperature, Index skip_start,
                      Index skip_span, bool normalize, Array losses, Array statistics, Array mean_negative) {
  Scratch shared;
  const UnitRows queries(shared, query, normalize), keys(shared, key, normalize);
  softmax_readout({negatives.batch_of_one(), normalize, skip_start, skip_span},
                  queries.array().batch_of_one(), {}, temperature, statistics.slice(0, kShift, 1),
                  statistics.slice(0, kSumExp, 1), mean_negative.batch_of_one());

  const ScaledExp exp(temperature);
  const Index batch = queries.count, width = queries.width;
  parallel_ranges(ceil_div(batch, kLanes), kLanes * (2 * kMoveCost * width + 2000),
                  [&](Index begin, Index end) {
                    Scratch scratch;
                    float* buffer = scratch.alloc(packed_size(width, kLanes));
                    for (Index first = begin * kLanes; first < min(end * kLanes, batch); first += kLanes) {
                      // The positives' scores use gemm too, so that a positive and an identical negative
                      // score the same.
                      const Index n = min(kLanes, batch - first);
                      float scores[kLanes * kLanes];
                      gemm(n, kLanes, width, Lhs::rows(keys[first], keys.stride),
                           pack(queries.array().slice(0, first, n).transposed(), buffer, negatives.dtype),
                           Mode::kSet, scores, kLanes);
                      for (Index i = first; i < first + n; ++i) {
                        const RunningSumExp negative_sum{statistics.at<float>(kShift, i),
                                                         statistics.at<float>(kSumExp, i)};
                        const ContrastiveLoss result(scores[(i - first) * (kLanes + 1)], negative_sum, exp);
                        losses.at<float>(i) = float(result.loss);
                        statistics.at<float>(kProbScale, i) = float(result.prob_scale);
                        if (!mean_negative || negative_sum.sum == 0) continue;
                        const float sum = float(negative_sum.sum);
                        for (Index d = 0; d < width; ++d) mean_negative[i].as<float>()[d] /= sum;
                      }
                    }
                  });
}

// grad (B), float32. Returns the temperature's gradient, which needs mean_negative.
double info_nce_backward(Array grad, Array query, Array key, Array negatives, float temperature,
                         Index skip_start, Index skip_span, bool normalize, Array statistics,
                         Array mean_negative, Array grad_query, Array grad_key, Array grad_negatives) {
  Scratch shared;
  const UnitRows queries(shared, query, normalize);
  const Index batch = queries.count, width = queries.width;
  double* score_products = shared.filled(batch, 0.0);
  float* terms = grad_negatives ? shared.alloc(batch * width) : nullptr;
  parallel_ranges(batch, 4 * kMoveCost * width, [&](Index begin, Index end) {
    Scratch scratch;
    float* __restrict row = scratch.alloc(width);
    float *key_row = scratch.alloc(padded(width)), key_norm;
    for (Index i = begin; i < end; ++i) {
      const float* __restrict query_row = queries[i];
      load_unit_rows(key.slice(0, i, 1), normalize, key_row, 0, &key_norm);
      const float weight = grad.at<float>(i) * statistics.at<float>(kProbScale, i);
      const double scale = double(weight) * statistics.at<float>(kSumExp, i) / temperature;
      if (mean_negative) {
        const float* __restrict mean = mean_negative[i].as<float>();
        for (Index d = 0; d < width; ++d) row[d] = mean[d] - key_row[d];
        score_products[i] =
            store_row_gradient(row, scale, query_row, width, normalize, queries.norms[i], grad_query[i]);
      }
      if (grad_key) {
        std::memcpy(row, query_row, width * sizeof(float));
        store_row_gradient(row, -scale, key_row, width, normalize, key_norm, grad_key[i]);
      }
      for (Index d = 0; d < width && terms; ++d) terms[i * width + d] = weight * query_row[d];
    }
  });

  if (grad_negatives) {
    float* shifts = shared.alloc(padded(batch));
    load_matrix(statistics.slice(0, kShift, 1), shifts, 0);
    const auto as_rhs = [&](const Array& matrix) {
      return pack_in_parallel(matrix, shared, negatives.dtype);
    };
    const WeightedTargets targets{batch, as_rhs(queries.array().transposed()), shifts,
                                  as_rhs(Array::matrix(terms, batch, width, width))};
    write_negatives_gradient({negatives, normalize, skip_start, skip_span}, targets, temperature,
                             grad_negatives);
  }
  return -total(score_products, batch) / temperature;
}

}  // namespace tilefuse::TILEFUSE_ISA

TILEFUSE_REGISTER_KERNEL(info_nce_forward);
TILEFUSE_REGISTER_KERNEL(info_nce_backward);
