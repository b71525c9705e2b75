// One thread renders a whole view, from source pixels to normalised output, through an RgbImage in its cache.
#include <type_traits>
#include <utility>
#include <vector>

#include "cpu/rgb_image.h"
#include "cpu/rows.h"
#include "cpu/taps.h"
#include "registry.h"
#include "runtime/threads.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

using Byte = std::uint8_t;
using TILEFUSE_ISA::load;

Vec load(const Byte* source) {
#if defined(TILEFUSE_X86_CALL)
  __m128i bytes = {};
  std::memcpy(&bytes, source, kLanes);
  return TILEFUSE_X86_CALL(cvtepi32_ps)(TILEFUSE_X86_CALL(cvtepu8_epi32)(bytes));
#elif defined(__SSE2__) && TILEFUSE_LANES == 4
  int bytes;
  std::memcpy(&bytes, source, kLanes);
  return _mm_cvtepi32_ps(
      _mm_unpacklo_epi16(_mm_unpacklo_epi8(_mm_cvtsi32_si128(bytes), __m128i{}), __m128i{}));
#else
  Vec v;
  for (Index lane = 0; lane < kLanes; ++lane) v[lane] = source[lane];
  return v;
#endif
}

// Interleaves the lanes of a and b, from lane kFrom on.
template <int kFrom, int... kLane>
inline Vec zip(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kFrom + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, VecBits{(kFrom + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

[[gnu::always_inline]] inline void transpose_block(Vec (&block)[kLanes]) {
  constexpr std::make_integer_sequence<int, kLanes> kAll;
#pragma GCC unroll 4
  for (Index round = 1; round < kLanes; round *= 2) {
    Vec zipped[kLanes];
#pragma GCC unroll 8
    for (Index i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip<0>(block[i], block[i + kLanes / 2], kAll);
      zipped[2 * i + 1] = zip<kLanes / 2>(block[i], block[i + kLanes / 2], kAll);
    }
#pragma GCC unroll 16
    for (Index i = 0; i < kLanes; ++i) block[i] = zipped[i];
  }
}

// Output i of a filter, for three vectors that are `gap` floats apart. Consecutive inputs are `step` apart.
inline Rgb filtered(const Taps& taps, Index i, const float* inputs, Index step, Index gap) {
  Rgb sum = {};
  inputs += taps.first[i] * step;
  for (Index k = 0; k < taps.count; ++k, inputs += step) {
    const Vec weight = splat(taps.weight(i, k));
    sum = {fma(weight, load(inputs), sum.red), fma(weight, load(inputs + gap), sum.green),
           fma(weight, load(inputs + 2 * gap), sum.blue)};
  }
  return sum;
}

inline float* floats(Rgb* pixels) { return reinterpret_cast<float*>(pixels); }

// A copy of a box (3, h, w), with rows padded to whole vectors. Interleaved uint8 pixels stay interleaved.
// Otherwise each row holds its three channels one after another.
template <typename T>
struct Crop {
  static constexpr bool kBytes = std::is_same_v<T, Byte>;
  const bool interleaved;
  const Index stride, column_step, color_step;
  T* const values;

  Crop(Scratch& scratch, const Array& box)
      : interleaved(kBytes && box.stride[0] == 1 && box.stride[2] == 3),
        stride(padded(3 * box.size[2])),
        column_step(interleaved ? 3 : 1),
        color_step(interleaved ? 1 : box.size[2]),
        values(scratch.alloc<T>(box.size[1] * stride)) {
    const Index width = box.size[2];
    for (Index y = 0; y < box.size[1]; ++y) {
      T* row = values + y * stride;
      fill(row + stride - kLanes, kLanes, T{});
      if (interleaved) {
        std::memcpy(row, box[0][y].data, 3 * width);
      } else {
        for (Index color = 0; color < 3; ++color) copy(box[color][y], row + color * width);
      }
    }
  }

  static void copy(const Array& line, float* out) { load_row(line, out); }
  static void copy(const Array& line, Byte* out) {
    if (line.stride[0] == 1) return void(std::memcpy(out, line.data, line.size[0]));
    for (Index x = 0; x < line.size[0]; ++x) out[x] = line.at<Byte>(x);
  }
};

template <typename T>
void resize(const Array& box, const Taps& vertical, const Taps& horizontal, bool flip, const RgbImage image) {
  Scratch scratch;
  const Crop<T> crop(scratch, box);
  Vec* columns = scratch.alloc<Vec>(crop.stride);
  const float to_unit_range = crop.kBytes ? 1.0f / 255 : 1;
  for (Index strip = 0, y = 0; strip < image.strips; ++strip, y += kLanes) {
    for (Index j = 0; j < crop.stride; j += kLanes) {
      Vec block[kLanes];
#pragma GCC unroll 16
      for (Index i = 0; i < kLanes; ++i) block[i] = Vec{};
      for (Index k = 0; k < vertical.count; ++k) {
#pragma GCC unroll 16
        for (Index i = 0; i < kLanes; ++i) {
          const Vec values = load(crop.values + (vertical.first[y + i] + k) * crop.stride + j);
          block[i] = fma(splat(vertical.weight(y + i, k)), values, block[i]);
        }
      }
      transpose_block(block);
#pragma GCC unroll 16
      for (Index i = 0; i < kLanes; ++i) columns[j + i] = block[i];
    }
    for (Index x = 0; x < image.size; ++x) {
      const Rgb sum = filtered(horizontal, x, reinterpret_cast<float*>(columns), crop.column_step * kLanes,
                               crop.color_step * kLanes);
      image.strip(strip)[flip ? image.size - 1 - x : x] =
          sum.map([=](Vec v) { return clamped(v * to_unit_range); });
    }
  }
}

// Transposes a strip to rows of interleaved RGB, and calls visit(i, j, v) with v = row i's [j, j + kLanes).
template <typename Visit>
inline void for_each_row_vector(Rgb* strip, Index length, const Visit visit) {
  for (Index j = 0; j < length; j += kLanes) {
    Vec block[kLanes];
#pragma GCC unroll 16
    for (Index i = 0; i < kLanes; ++i) block[i] = load(floats(strip) + (j + i) * kLanes);
    transpose_block(block);
#pragma GCC unroll 16
    for (Index i = 0; i < kLanes; ++i) visit(i, j, block[i]);
  }
}

// `put` solarises, normalises and stores values [j, j + kLanes) of row y, clipped to the image.
struct Output {
  float* data;
  Index rows, length;
  const float *gains, *offsets;  // for each value of a row
  bool solarize;

  void put(Index y, Index j, Vec v) const {
    if (y >= rows || j >= length) return;
    if (solarize) v = v >= 0.5f ? 1 - v : v;
    v = fma(v, load(gains + j), load(offsets + j));
    if (j + kLanes <= length) return store(data + y * length + j, v);
    float last[kLanes];
    store(last, v);
    std::memcpy(data + y * length + j, last, (length - j) * sizeof(float));
  }
};

void write(const RgbImage image, const Output output) {
  for (Index strip = 0; strip < image.strips; ++strip) {
    for_each_row_vector(image.strip(strip), output.length,
                        [=](Index i, Index j, Vec v) { output.put(strip * kLanes + i, j, v); });
  }
}

// Blurs each strip horizontally and stores it back as rows, and then blurs those vertically.
void write_blurred(const RgbImage image, float sigma, const Output output) {
  Scratch scratch;
  const Taps taps(scratch, image.size, sigma);
  const Index stride = 3 * image.stride;
  Rgb* blurred = scratch.filled(image.stride, Rgb{});
  for (Index strip = 0; strip < image.strips; ++strip) {
    float* values = floats(image.strip(strip));
    for (Index x = 0; x < image.size; ++x) blurred[x] = filtered(taps, x, values, 3 * kLanes, kLanes);
    for_each_row_vector(blurred, stride, [=](Index i, Index j, Vec v) { store(values + i * stride + j, v); });
  }
  for (Index y = 0; y < image.size; ++y) {
    for (Index j = 0; j < stride; j += 3 * kLanes) {
      const Rgb vectors = filtered(taps, y, floats(image.pixels) + j, stride, kLanes);
      output.put(y, j, vectors.red);
      output.put(y, j + kLanes, vectors.green);
      output.put(y, j + 2 * kLanes, vectors.blue);
    }
  }
}

}  // namespace

// pixels (B, 3, H, W): floats or bytes. boxes to solarize are the fields of Draws, and may hold any values.
// mean and stddev have 3 entries. views (N, S, S, 3) is contiguous float32.
void render_views(Array pixels, Array boxes, Array flip, Array factors, Array order, Array grey, Array sigma,
                  Array solarize, bool bicubic, const std::vector<float>& mean,
                  const std::vector<float>& stddev, Array views) {
  const Index count = views.size[0], size = views.size[1], batch = pixels.size[0], copies = count / batch;
  Scratch shared;
  float *gains = shared.alloc(padded(3 * size)), *offsets = shared.alloc(padded(3 * size));
  for (Index j = 0; j < padded(3 * size); ++j) {
    gains[j] = 1 / stddev[j % 3];
    offsets[j] = -mean[j % 3] / stddev[j % 3];
  }

  const auto render = [&](Index n, const RgbImage& image) {
    Scratch scratch;
    const Span rows(boxes.at<float>(n, 0), boxes.at<float>(n, 2), pixels.size[2]);
    const Span columns(boxes.at<float>(n, 1), boxes.at<float>(n, 3), pixels.size[3]);
    const Array box =
        pixels[n % batch].slice(1, rows.first, rows.count).slice(2, columns.first, columns.count);
    const Taps vertical(scratch, size, rows, bicubic), horizontal(scratch, size, columns, bicubic);
    const auto resize_box = box.dtype == DType::kByte ? resize<Byte> : resize<float>;
    resize_box(box, vertical, horizontal, flip.at<Byte>(n), image);

    for (Index position = 0; position < 4; ++position) {
      const Index adjustment = order.at<Index>(n, position);
      if (adjustment >= 0 && adjustment < 4) image.jitter(adjustment, factors.at<float>(n, adjustment));
    }
    if (grey.at<Byte>(n)) image.to_grey();
    const Output output{views[n].as<float>(), size, 3 * size, gains, offsets, solarize.at<Byte>(n) != 0};
    sigma.at<float>(n) > 0 ? write_blurred(image, sigma.at<float>(n), output) : write(image, output);
  };

  // A task is a few views. Views of the same image are adjacent, so that its pixels stay in cache.
  const Index views_per_task = ceil_div(8192, size * size);
  WorkQueue queue(ceil_div(count, views_per_task));
  in_parallel(workers_for(8 * kMoveCost * count * size * size, ceil_div(count, views_per_task)), [&](int) {
    const FlushSubnormals flush;
    Scratch scratch;
    const RgbImage image(scratch, size);
    for (Index task; queue.pop(task);) {
      for (Index i = task * views_per_task; i < min(count, (task + 1) * views_per_task); ++i)
        render(i % copies * batch + i / copies, image);
    }
  });
}

}  // namespace tilefuse::TILEFUSE_ISA

TILEFUSE_REGISTER_KERNEL(render_views);
