// A square of 8×8 targets is scored against the union of their windows, one row of a frame at a time.
#include "cpu/rows.h"
#include "cpu/score_tile.h"
#include "cpu/top_k.h"
#include "registry.h"
#include "runtime/threads.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

constexpr Index kSide = 8;
static_assert(kSide * kSide == TopK::kGroup && TopK::kGroup % kPanel == 0);

// A square's extent along one axis.
struct Span {
  Index first, count, radius;
  Index begin, end;  // the union of its targets' windows

  Span(Index first, Index length, Index radius)
      : first(first),
        count(min(kSide, length - first)),
        radius(radius),
        begin(max<Index>(first - radius, 0)),
        end(min(first + count + radius, length)) {}

  // The range of targets, counted from `first`, whose windows contain this position.
  Index first_in_window(Index position) const { return max<Index>(position - radius - first, 0); }
  Index end_in_window(Index position) const { return min(position + radius + 1 - first, count); }
};

// out (C) = the matches' labels (F, H, W, C), weighted by the softmax of their scores.
void weighted_labels(const Match* matches, Index k, const Array& labels, float temperature, float* buffer,
                     float* out) {
  const Index height = labels.size[1], width = labels.size[2], channels = labels.size[3];
  while (!matches[k - 1].key) --k;  // at least the target's own position matched
  const auto weight = [&](Index i) {
    return std::exp((double(matches[i].score()) - matches[0].score()) / temperature);
  };
  double sum = 0;
  for (Index i = 0; i < k; ++i) sum += weight(i);
  fill(out, channels, 0.0f);
  for (Index i = k - 1; i >= 0; --i) {  // the smallest terms first
    const Index at = matches[i].candidate();
    const float* label = read_row(labels[at / width / height][at / width % height][at % width], buffer);
    const float probability = float(weight(i) / sum);
    for (Index c = 0; c < channels; ++c) out[c] += probability * label[c];
  }
}

}  // namespace

// reference (F, H, W, D); target (H, W, D); labels (F, H, W, C); out (H, W, C).
void propagate_labels(Array reference, Array target, Array labels, float temperature, Index top_k,
                      Index radius, Array out) {
  const Index frames = reference.size[0], height = target.size[0], width = target.size[1];
  const Index depth = target.size[2], stride = row_stride_for(depth), channels = labels.size[3];
  Match::check_candidate_count(frames * height * width);
  const Index squares_per_row = ceil_div(width, kSide), squares = ceil_div(height, kSide) * squares_per_row;
  const double window_area =
      double(frames) * min(2 * radius + kSide, height) * min(2 * radius + kSide, width);
  // In a frame narrower than a square, one row is too small a GEMM, so several are scored together.
  const Index rows_per_gemm = width < kSide && reference.stride[1] == width * reference.stride[2] ? kSide : 1;

  // A square's targets fill the lanes in row-major order, `pitch` to a row.
  const Index pitch = min(kSide, width);
  std::uint64_t first_column = 0;
  for (Index y = 0; y < kSide; ++y) first_column |= std::uint64_t{1} << y * pitch;

  WorkQueue queue(squares);
  in_parallel(workers_for(window_area * squares * TopK::kGroup * (depth + 8), squares), [&](int) {
    Scratch scratch;
    ScoreTile tile(scratch, depth);
    TopK best(scratch, TopK::kGroup, top_k);
    float* target_rows = scratch.filled(min(height, kSide) * pitch * stride, 0.0f);
    float* target_columns = scratch.alloc(packed_size(depth, TopK::kGroup));
    float *label = scratch.alloc(channels), *mixed = scratch.alloc(channels);
    for (Index square; queue.pop(square);) {
      const Span ys(square / squares_per_row * kSide, height, radius),
          xs(square % squares_per_row * kSide, width, radius);
      for (Index y = 0; y < ys.count; ++y)
        load_matrix(target[ys.first + y].slice(0, xs.first, xs.count), target_rows + y * pitch * stride,
                    stride);
      const Rhs columns = pack(Array::matrix(target_rows, ys.count * pitch, depth, stride).transposed(),
                               target_columns, target.dtype);

      best.start(TopK::kGroup);
      for (Index frame = 0; frame < frames; ++frame) {
        for (Index y = ys.begin; y < ys.end; y += rows_per_gemm) {
          const Index extra_rows = min(rows_per_gemm, ys.end - y) - 1, stop = extra_rows * width + xs.end;
          // Skip the square's rows whose windows miss these rows of the frame.
          const Index step = kPanel == TopK::kGroup ? kLanes : kPanel;
          const Index skipped = ys.first_in_window(y) * pitch / step * step;
          for (Index at = xs.begin; at < stop; at += tile.rows) {
            tile.select({reference[frame][y]}, at, stop);
            gemm(tile.features, padded(ys.end_in_window(y + extra_rows) * pitch) - skipped,
                 columns.from(0, skipped), Mode::kSet, tile.scores + skipped, ScoreTile::kStride);
            for (Index i = 0; i < tile.rows; ++i) {
              const Index row = y + (at + i) / width, x = (at + i) % width;
              best.push((frame * height + row) * width + x, tile.scores + i * ScoreTile::kStride, 1, 0,
                        bit_range(xs.first_in_window(x), xs.end_in_window(x)) * first_column &
                            bit_range(ys.first_in_window(row) * pitch, ys.end_in_window(row) * pitch));
            }
          }
        }
      }
      for (Index y = 0; y < ys.count; ++y) {
        for (Index x = 0; x < xs.count; ++x) {
          weighted_labels(best.sorted(y * pitch + x), top_k, labels, temperature, label, mixed);
          store_row(mixed, out[ys.first + y][xs.first + x]);
        }
      }
    }
  });
}

}  // namespace tilefuse::TILEFUSE_ISA

TILEFUSE_REGISTER_KERNEL(propagate_labels);
