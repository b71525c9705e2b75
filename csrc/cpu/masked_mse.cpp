// Processes one masked patch at a time, in L1: copies it from the image, standardises it, and compares it
// with the prediction.
#include <cmath>
#include <utility>

#include "cpu/patches.h"
#include "cpu/row_writer.h"
#include "registry.h"
#include "runtime/threads.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

constexpr float kVarianceEps = 1e-6f;

// Interleaving kLanes RGB pixels gives three vectors. This returns vector kPart of them.
template <int kPart, std::size_t... kLane>
inline Vec interleaved(Vec red, Vec green, Vec blue, std::index_sequence<kLane...>) {
  constexpr int kFirst = kPart * kLanes;
  const Vec two = shuffle<((kFirst + kLane) / 3 + ((kFirst + kLane) % 3 == 1) * kLanes)...>(red, green);
  return shuffle<((kFirst + kLane) % 3 == 2 ? (kFirst + kLane) / 3 + kLanes : kLane)...>(two, blue);
}

// Permutes float32 planes (3, rows, columns >= kLanes) to (rows, columns, 3). Prefetches `ahead` floats on.
void interleave_three(const Array& planes, Index ahead, float* out) {
  const Index plane = planes.stride[0], step = planes.stride[1], n = planes.size[2];
  const auto lanes = std::make_index_sequence<kLanes>();
  const float* row = planes.as<float>();
  for (Index rows = planes.size[1]; rows > 0; --rows, row += step, out += 3 * n) {
    for (Index next = 0; next < n; next += kLanes) {
      const Index j = min(next, n - kLanes);  // the last vector overlaps the one before
      const Vec red = load(row + j), green = load(row + plane + j), blue = load(row + 2 * plane + j);
      for (Index channel = 0; channel < 3; ++channel) prefetch(row + channel * plane + j, ahead);
      store(out + 3 * j, interleaved<0>(red, green, blue, lanes));
      store(out + 3 * j + kLanes, interleaved<1>(red, green, blue, lanes));
      store(out + 3 * j + 2 * kLanes, interleaved<2>(red, green, blue, lanes));
    }
  }
}

// `origin` is the patch's first value. Subtracting it first makes a constant patch exactly 0, where `scale`,
// up to 1000, would otherwise amplify the mean's rounding error.
struct Standardize {
  float origin = 0, mean = 0, scale = 1;

  template <typename T>
  T operator()(T x) const {
    return (x - origin - mean) * scale;
  }
};

// Iterates over one thread's range of the batch's patches.
class TargetReader {
 public:
  TargetReader(const Array& prediction, const Array& images, const Array& mask, Index patch_size,
               bool norm_pix)
      : patches(images, patch_size),
        values(scratch_.alloc(patches.size)),
        prediction_(prediction),
        mask_(mask),
        norm_pix_(norm_pix),
        planes_(scratch_.alloc(patches.size)),
        buffer_(scratch_.alloc(patches.size)) {}

  // For a masked patch, sets `values` and `standardize` to its target and calls masked(sample, patch,
  // prediction). For any other, calls visible(sample, patch).
  template <typename Masked, typename Visible>
  void for_each(Range range, const Masked& masked, const Visible& visible) {
    const Index length = mask_.size[1];
    for (Index sample = range.begin / length; sample * length < range.end; ++sample) {
      const Index end = min(range.end - sample * length, length);
      for (Index patch = max<Index>(range.begin - sample * length, 0); patch < end; ++patch) {
        if (!mask_.at<bool>(sample, patch)) {
          visible(sample, patch);
          continue;
        }
        Index next = min(patch + 1, end - 1);
        while (next < end - 1 && !mask_.at<bool>(sample, next)) ++next;
        load_target(patches(sample, patch), patches(sample, next));
        if (norm_pix_) {
          compute_moments(prediction_[sample][next]);
        } else {
          prefetch_row(prediction_[sample][next]);
        }
        masked(sample, patch, read_row(prediction_[sample][patch], buffer_));
      }
    }
  }

  // out = (predicted - target) * factor * grad. `grad` is applied last, so that the bits equal those of the
  // forward pass followed by masked_mse_scale.
  float* scaled_errors(const float* __restrict predicted, float factor, float grad,
                       float* __restrict out) const {
    const float* __restrict pixels = values;
    const Standardize target = standardize;
    for (Index i = 0, n = patches.size; i < n; ++i)
      out[i] = (predicted[i] - target(pixels[i])) * factor * grad;
    return out;
  }

  // Backpropagates the target's gradient `grad`, which it overwrites, to the patch's gradient (C, P, P).
  void write_gradient(float* grad, const Array& out) {
    const Index n = patches.size, side = patches.side;
    if (norm_pix_) {
      const float mean = sum_of(grad, grad, n, [](auto x, auto) { return x; }) / n;
      const Standardize target = standardize;
      const float projection =
          sum_of(grad, values, n, [=](auto g, auto x) { return g * target(x); }) / (n - 1);
      for (Index i = 0; i < n; ++i)
        grad[i] = (grad[i] - mean - projection * target(values[i])) * target.scale;
    }
    transpose(grad, patches.channels, side * side, patches.channels, planes_, side * side);
    for (Index row = 0; row < patches.channels * side; ++row)
      store_row(planes_ + row * side, out[row / side][row % side]);
  }

 private:
  Scratch scratch_;

 public:
  const Patches patches;
  float* const values;  // in (row, column, channel) order
  Standardize standardize;

 private:
  void load_target(const Array& patch, const Array& next) {
    const Index channels = patches.channels, side = patches.side;
    if (channels == 1) return patches.load_planes(patch, next, values);
    if (patch.stride[0] == 1 && patch.stride[2] == channels) {  // channels last: already in order
      const Array rows = {patch.data, patch.dtype, {side, side * channels}, {patch.stride[1], 1}};
      return load_rows(rows, values, side * channels);
    }
    const Index pixels = side * side;
    if (channels == 3 && side >= kLanes && is_float_row(patch[0][0]))
      return interleave_three(patch, next.as<float>() - patch.as<float>(), values);
    patches.load_planes(patch, next, planes_);
    if (channels == 3 && pixels >= kLanes)
      return interleave_three({planes_, DType::kFloat32, {3, 1, pixels}, {pixels, 0, 1}}, 0, values);
    transpose(planes_, pixels, channels, pixels, values, channels);
  }

  // Prefetches next_prediction one cache line at a time, because doing it at once would stall the arithmetic.
  void compute_moments(const Array& next_prediction) {
    const Index n = patches.size,
                step = next_prediction.stride[0] * size_of(next_prediction.dtype) * kLanes / 2;
    const char* line = next_prediction.as<char>();
    const auto average = [&](Index count, auto term) {
      const auto prefetching = [&](Vec x, Vec) {
        __builtin_prefetch(line), line += step;
        return term(x);
      };
      return sum_of(values, values, n, prefetching) / count;
    };
    const float origin = values[0], mean = average(n, [=](Vec x) { return x - origin; });
    const float variance = average(n - 1, [=](Vec x) { return (x - origin - mean) * (x - origin - mean); });
    standardize = {origin, mean, 1 / std::sqrt(variance + kVarianceEps)};
  }

  const Array prediction_, mask_;
  const bool norm_pix_;
  float *const planes_, *const buffer_;
};

// d(loss)/d(prediction) = (prediction - target) * gradient_factor
float gradient_factor(Index masked_count, Index patch_values) {
  return float(2.0 / max<Index>(masked_count, 1) / patch_values);
}

int workers_for_patches(const Array& prediction) {
  const Index count = prediction.size[0] * prediction.size[1];
  return workers_for(2 * kMoveCost * count * (prediction.size[2] + 64), count);
}

}  // namespace

// prediction (B, L, P·P·C); mask (B, L). Returns the loss, and writes its gradient too if grad_prediction is
// given.
double masked_mse_forward(Array prediction, Array images, Array mask, Index patch_size, bool norm_pix,
                          Index masked_count, Array grad_prediction) {
  const Index n = prediction.size[2];
  const int workers = workers_for_patches(prediction);
  Scratch shared;
  double* sums = shared.alloc<double>(workers);
  in_parallel(workers, [&](int worker) {
    TargetReader targets(prediction, images, mask, patch_size, norm_pix);
    Scratch scratch;
    float* buffer = scratch.alloc(n);
    const RowWriter writer(grad_prediction);
    double sum = 0;
    const auto masked = [&, factor = gradient_factor(masked_count, n)](Index sample, Index patch,
                                                                       const float* predicted) {
      const Standardize target = targets.standardize;
      sum += sum_of(predicted, targets.values, n,
                    [=](Vec y, Vec x) { return (y - target(x)) * (y - target(x)); });
      if (!grad_prediction) return;
      const Array out = grad_prediction[sample][patch];
      writer.store(targets.scaled_errors(predicted, factor, 1, writer.buffer_for(out, buffer)), out);
    };
    const auto visible = [&](Index sample, Index patch) {
      if (grad_prediction) writer.zero(grad_prediction[sample][patch]);
    };
    targets.for_each(Range(mask.size[0] * mask.size[1], worker, workers), masked, visible);
    sums[worker] = sum;
  });
  return total(sums, workers) / n / max<Index>(masked_count, 1);
}

// Multiplies the forward pass's gradient, which is contiguous float32, by `grad` in place.
void masked_mse_scale(float grad, Array mask, Array grad_prediction) {
  const Index length = mask.size[1], n = grad_prediction.size[2];
  parallel_ranges(mask.size[0] * length, kMoveCost * n, [&](Index begin, Index end) {
    for (Index patch = begin; patch < end; ++patch) {
      if (!mask.at<bool>(patch / length, patch % length)) continue;  // 0 stays 0, even if `grad` is infinite
      float* const row = grad_prediction.as<float>() + patch * n;
      for (Index i = 0; i < n; ++i) row[i] *= grad;
    }
  });
}

// Recomputes the gradients of `grad` times the loss. The bits equal those of masked_mse_scale.
void masked_mse_backward(float grad, Array prediction, Array images, Array mask, Index patch_size,
                         bool norm_pix, Index masked_count, Array grad_prediction, Array grad_images) {
  const Index n = prediction.size[2];
  const int workers = workers_for_patches(prediction);
  const Patches grad_patches(grad_images ? grad_images : images, patch_size);
  in_parallel(workers, [&](int worker) {
    TargetReader targets(prediction, images, mask, patch_size, norm_pix);
    Scratch scratch;
    float* buffer = scratch.alloc(n);
    const RowWriter writer(grad_prediction);
    const auto masked = [&, factor = gradient_factor(masked_count, n)](Index sample, Index patch,
                                                                       const float* predicted) {
      const Array out = grad_prediction[sample][patch];
      if (out)
        writer.store(targets.scaled_errors(predicted, factor, grad, writer.buffer_for(out, buffer)), out);
      if (!grad_images) return;
      targets.write_gradient(targets.scaled_errors(predicted, factor, -grad, buffer),
                             grad_patches(sample, patch));
    };
    const auto visible = [&](Index sample, Index patch) {
      if (grad_prediction) writer.zero(grad_prediction[sample][patch]);
      for (Index row = 0; grad_images && row < n / patch_size; ++row) {
        zero_row(grad_patches(sample, patch)[row / patch_size][row % patch_size]);
      }
    };
    targets.for_each(Range(mask.size[0] * mask.size[1], worker, workers), masked, visible);
  });
}

}  // namespace tilefuse::TILEFUSE_ISA

TILEFUSE_REGISTER_KERNEL(masked_mse_forward);
TILEFUSE_REGISTER_KERNEL(masked_mse_scale);
TILEFUSE_REGISTER_KERNEL(masked_mse_backward);
