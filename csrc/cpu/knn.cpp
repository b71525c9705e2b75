// The top-k is updated from each tile of scores while it is in cache. The bank is not copied: the scores are
// divided by its norms instead.
#include "cpu/knn.h"

#include "cpu/rows.h"
#include "cpu/score_tile.h"
#include "cpu/top_k.h"
#include "registry.h"
#include "runtime/threads.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

// Divides each query by its norm rounded down to a power of two, which is exact in bfloat16. The scores must
// still be multiplied by residual_scales.
Rhs pack_scaled_columns(const Array& queries, float min_norm, float* rows, float* columns,
                        float* residual_scales) {
  const Index count = queries.size[0], width = queries.size[1], stride = row_stride_for(width);
  fill(residual_scales, padded(count), 1.0f);
  for (Index first = 0; first < count; first += kPanel) {
    const Index n = min(kPanel, count - first);
    load_matrix(queries.slice(0, first, n), rows, stride);
    for (Index i = 0; i < n; ++i) {
      float* const row = rows + i * stride;
      const float norm = max(min_norm, std::sqrt(dot(row, row, padded(width))));
      const Vec scale = 1 / (Vec)((VecBits)splat(norm) & 0x7f800000);
      for (Index j = 0; j < width; j += kLanes) store(row + j, load(row + j) * scale);
      if (norm < kInfinity) residual_scales[first + i] = 1 / (norm * scale[0]);
    }
    pack(Array::matrix(rows, n, width, stride).transposed(), columns + first * width, queries.dtype);
  }
  return packed(columns, width, queries.dtype);
}

}  // namespace

void knn(Array queries, Array bank, Index self_start, float min_norm, Array cosines, Array indices) {
  const Index count = queries.size[0], width = queries.size[1], rows = bank.size[0], k = indices.size[1];
  Match::check_candidate_count(rows);
  const Index tiles = ceil_div(rows, ScoreTile::kRows);
  const int workers =
      workers_for(double(rows) * padded(count) * (width + 8), ceil_div(count, kPanel) * tiles);
  const Index block = target_block_size(1, count, tiles >= 4 * workers ? 1 : workers);
  const Index blocks = ceil_div(count, block), splits = splits_for(blocks, workers, ceil_div(tiles, 4));

  WorkQueue queue(blocks * splits);
  ReductionOrder order(blocks);
  in_parallel(workers, [&](int) {
    Scratch scratch;
    ScoreTile tile(scratch, width);
    TopK best(scratch, block, k);
    float* query_rows = scratch.alloc(kPanel * row_stride_for(width));
    float* query_columns = scratch.alloc(packed_size(width, block));
    float* residual_scales = scratch.alloc(block);
    for (Index item; queue.pop(item);) {
      const Index task = item % blocks, split = item / blocks;
      const Index first = task * block, n = min(block, count - first);
      const Rhs columns = pack_scaled_columns(queries.slice(0, first, n), min_norm, query_rows, query_columns,
                                              residual_scales);
      const Range range(rows, split, splits);
      best.start(n);
      for (Index row = range.begin; row < range.end; row += tile.rows) {
        tile.select({bank}, row, range.end);
        tile.score(columns, first, n);
        for (Index i = 0; i < tile.rows; ++i) {
          const float* features = read_row(tile.features[i], query_rows);
          const float scale = 1 / max(min_norm, std::sqrt(dot(features, features, width)));
          const Index self_column = self_start < 0 ? -1 : row + i - self_start - first;
          float* const scores = tile.scores + i * ScoreTile::kStride;
          for (Index j = 0; j < n; j += kLanes)
            store(scores + j, load(scores + j) * load(residual_scales + j));
          for (Index j = 0; j < n; j += TopK::kGroup) {
            best.push(row + i, scores + j, scale, j,
                      bit_range(0, n - j) & ~bit_range(self_column - j, self_column - j + 1));
          }
        }
      }

      // Between splits, `indices` stores the partial top-k as Match keys.
      order.wait(task, split);
      for (Index t = 0; t < n; ++t) {
        Index* out = &indices.at<Index>(first + t);
        for (Index i = 0; split && i < k; ++i) best.push(t, Match{std::uint64_t(out[i])});
        const Match* matches = best.sorted(t);
        const bool last = split == splits - 1;
        for (Index i = 0; i < k; ++i) out[i] = last ? matches[i].candidate() : Index(matches[i].key);
        for (Index i = 0; last && cosines && i < k; ++i) cosines.at<float>(first + t, i) = matches[i].score();
      }
      order.release(task);
    }
  });
}

}  // namespace tilefuse::TILEFUSE_ISA

TILEFUSE_REGISTER_KERNEL(knn);
