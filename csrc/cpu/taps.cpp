#include "cpu/taps.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

// Keys' cubic with a = -0.5, as in Pillow.
Vec cubic(Vec x) {
  const Vec to_edge = max(2 - x, Vec{});
  return x < 1 ? (1.5f * x - 2.5f) * x * x + 1 : -0.5f * (x - 1) * to_edge * to_edge;
}

}  // namespace

Taps::Taps(Scratch& scratch, Index size, const Span& span, bool bicubic) : size(size), stride(padded(size)) {
  const float step = span.extent / size, filter_scale = max(step, 1.0f),
              support = filter_scale * (bicubic ? 2 : 1);
  count = min(static_cast<Index>(__builtin_ceilf(2 * support)), span.count);
  first = scratch.alloc<Index>(stride);
  weights = scratch.alloc(count * stride);
  float *offsets = scratch.alloc(stride), *is_valid = scratch.alloc(stride);
  for (Index i = 0; i < stride; ++i) {
    const float center = span.start + step * (min(i, size - 1) + 0.5f);
    first[i] = min(static_cast<Index>(max(center - support + 0.5f, 0.0f)), span.count - count);
    offsets[i] = first[i] + 0.5f - center;
    is_valid[i] = i < size;
  }
  for (Index i = 0; i < stride; i += kLanes) {
    Vec sum = {};
    for (Index k = 0; k < count; ++k) {
      const Vec offset = (load(offsets + i) + float(k)) / filter_scale, x = max(offset, -offset);
      const Vec value = bicubic ? cubic(x) : max(1 - x, Vec{});
      store(&weight(i, k), value);
      sum += value;
    }
    const Vec scale = load(is_valid + i) / sum;
    for (Index k = 0; k < count; ++k) store(&weight(i, k), load(&weight(i, k)) * scale);
  }
}

Taps::Taps(Scratch& scratch, Index size, float sigma) : size(size), stride(padded(size)) {
  const Index last = size - 1,
              radius = min(static_cast<Index>(min<float>(__builtin_ceilf(3 * sigma), size)), last);
  float* gaussian = scratch.alloc(2 * radius + 1) + radius;
  float sum = gaussian[0] = 1;
  for (Index d = 1; d <= radius; ++d) {
    gaussian[d] = gaussian[-d] = __builtin_expf(-0.5f * (d / sigma) * (d / sigma));
    sum += 2 * gaussian[d];
  }
  for (Index d = -radius; d <= radius; ++d) gaussian[d] /= sum;

  count = min(2 * radius + 1, size);
  first = scratch.alloc<Index>(size);
  weights = scratch.filled(count * stride, 0.0f);
  for (Index i = 0; i < size; ++i) {
    first[i] = min(max<Index>(i - radius, 0), size - count);
    for (Index j = i - radius; j <= i + radius; ++j) {
      const Index mirrored = j < 0 ? -j : j > last ? 2 * last - j : j;
      weight(i, mirrored - first[i]) += gaussian[j - i];
    }
  }
}

}  // namespace tilefuse::TILEFUSE_ISA
