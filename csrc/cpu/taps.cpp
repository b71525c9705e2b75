#include "cpu/taps.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

// Keys' cubic with a = -0.5, as in Pillow.
Vec cubic(Vec x) {
  const Vec rest = max(2 - x, Vec{});
  return x < 1 ? (1.5f * x - 2.5f) * x * x + 1 : -0.5f * (x - 1) * rest * rest;
}

}  // namespace

Taps::Taps(Scratch& scratch, Index size, const Span& span, bool bicubic) : size(size), stride(padded(size)) {
  const float step = span.extent / size, stretch = max(step, 1.0f), reach = stretch * (bicubic ? 2 : 1);
  count = min(static_cast<Index>(__builtin_ceilf(2 * reach)), span.count);
  first = scratch.take<Index>(stride);
  weights = scratch.take(count * stride);
  float *offsets = scratch.take(stride), *shares = scratch.take(stride);
  for (Index i = 0; i < stride; ++i) {
    const float center = span.start + step * (min(i, size - 1) + 0.5f);
    first[i] = min(static_cast<Index>(max(center - reach + 0.5f, 0.0f)), span.count - count);
    offsets[i] = first[i] + 0.5f - center;
    shares[i] = i < size;
  }
  for (Index i = 0; i < stride; i += kLanes) {
    Vec sum = {};
    for (Index k = 0; k < count; ++k) {
      const Vec offset = (load(offsets + i) + float(k)) / stretch, x = max(offset, -offset);
      const Vec value = bicubic ? cubic(x) : max(1 - x, Vec{});
      store(&weight(i, k), value);
      sum += value;
    }
    const Vec scale = load(shares + i) / sum;
    for (Index k = 0; k < count; ++k) store(&weight(i, k), load(&weight(i, k)) * scale);
  }
}

Taps::Taps(Scratch& scratch, Index size, float sigma) : size(size), stride(padded(size)) {
  const Index last = size - 1,
              radius = min(static_cast<Index>(min<float>(__builtin_ceilf(3 * sigma), size)), last);
  float* bell = scratch.take(2 * radius + 1) + radius;
  float sum = bell[0] = 1;
  for (Index d = 1; d <= radius; ++d) {
    bell[d] = bell[-d] = __builtin_expf(-0.5f * (d / sigma) * (d / sigma));
    sum += 2 * bell[d];
  }
  for (Index d = -radius; d <= radius; ++d) bell[d] /= sum;

  count = min(2 * radius + 1, size);
  first = scratch.take<Index>(size);
  weights = scratch.filled(count * stride, 0.0f);
  for (Index i = 0; i < size; ++i) {
    first[i] = min(max<Index>(i - radius, 0), size - count);
    for (Index j = i - radius; j <= i + radius; ++j) {
      const Index mirrored = j < 0 ? -j : j > last ? 2 * last - j : j;
      weight(i, mirrored - first[i]) += bell[j - i];
    }
  }
}

}  // namespace tilefuse::TILEFUSE_ISA
