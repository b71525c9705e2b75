// The square RGB image that a view is rendered into, and torchvision's colour adjustments.
#pragma once

#include "cpu/simd.h"
#include "runtime/memory.h"

namespace tilefuse::TILEFUSE_ISA {

// kLanes pixels.
struct Rgb {
  Vec red, green, blue;

  template <typename Transform>
  Rgb map(Transform transform) const {
    return {transform(red), transform(green), transform(blue)};
  }
  Vec grey() const { return 0.2989f * red + 0.587f * green + 0.114f * blue; }
};

// Clamps to [0, 1], and propagates NaN.
inline Vec clamped(Vec v) { return max(Vec{}, v > 1 ? splat(1) : v); }

// Stored in strips of kLanes rows, with one vector per column and channel. So a horizontal filter is a sum of
// whole vectors, and transposing a strip gives rows of interleaved RGB. The padding rows past `size` start
// black.
struct RgbImage {
  const Index size, stride, strips;
  Rgb* const pixels;

  RgbImage(Scratch& scratch, Index size)
      : size(size),
        stride(padded(size)),
        strips(stride / kLanes),
        pixels(scratch.alloc<Rgb>(strips * stride)) {}

  Rgb* strip(Index index) const { return pixels + index * stride; }

  // `adjustment` is a column of Draws.factors: brightness, contrast, saturation or hue.
  void jitter(Index adjustment, float factor) const;
  void to_grey() const;
};

}  // namespace tilefuse::TILEFUSE_ISA
