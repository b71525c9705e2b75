// One-dimensional filters that resize or blur.
#pragma once

#include "cpu/simd.h"
#include "runtime/memory.h"

namespace tilefuse::TILEFUSE_ISA {

// A box's extent along one axis, clipped to the image. It covers at least one pixel, even for NaN inputs.
struct Span {
  Index first, count;   // the pixels that it touches
  float start, extent;  // relative to `first`

  Span(float box_start, float box_extent, Index length) {
    const float begin = min<float>(max(box_start, 0.0f), length);  // max maps NaN to 0
    const float end = min<float>(begin + max(box_extent, 0.0f), length);
    first = min(static_cast<Index>(begin), length - 1);
    count = max<Index>(min(static_cast<Index>(__builtin_ceilf(end)), length) - first, 1);
    start = begin - first;
    extent = end - begin;
  }
};

// Output i is the sum over k < count of weight(i, k) times input first[i] + k. Outputs past `size`, up to a
// whole vector, have weights of 0 in a resize.
struct Taps {
  const Index size, stride;
  Index count = 0;
  Index* first;
  float* weights;

  // An antialiased resize of the span's pixels.
  Taps(Scratch& scratch, Index size, const Span& span, bool bicubic);
  // A Gaussian truncated at 3 sigma, with reflect padding.
  Taps(Scratch& scratch, Index size, float sigma);

  float& weight(Index i, Index k) const { return weights[k * stride + i]; }
};

}  // namespace tilefuse::TILEFUSE_ISA
