// A square RGB image in the making, and the changes of colour that torchvision defines.
#pragma once

#include "cpu/simd.h"
#include "runtime/memory.h"

namespace tilefuse::TILEFUSE_ISA {

// A vector's worth of pixels.
struct Rgb {
  Vec red, green, blue;

  template <typename Change>
  Rgb each(Change change) const {
    return {change(red), change(green), change(blue)};
  }
  Vec grey() const { return 0.2989f * red + 0.587f * green + 0.114f * blue; }
};

// Within [0, 1]. NaN stays.
inline Vec clamped(Vec v) { return max(Vec{}, v > 1 ? splat(1) : v); }

// Strips of kLanes rows, with a vector for each column and colour. So a filter along the rows is a sum of
// whole vectors, and a transposed strip is rows of interleaved colours. Rows past `size` start black.
struct Canvas {
  const Index size, stride, strips;
  Rgb* const pixels;

  Canvas(Scratch& scratch, Index size)
      : size(size),
        stride(padded(size)),
        strips(stride / kLanes),
        pixels(scratch.take<Rgb>(strips * stride)) {}

  Rgb* strip(Index index) const { return pixels + index * stride; }

  // The kinds are the columns of Draws.factors.
  void jitter(Index kind, float factor) const;
  void turn_grey() const;
};

}  // namespace tilefuse::TILEFUSE_ISA
