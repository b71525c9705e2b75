// Images as rows of patches.
#pragma once

#include "cpu/rows.h"

namespace tilefuse::TILEFUSE_ISA {

// Square patches of images (B, C, H, W), numbered in row-major order.
class Patches {
 public:
  Patches(const Array& images, Index side)
      : side(side),
        channels(images.size[1]),
        size(channels * side * side),
        images_(images),
        patches_per_row_(images.size[3] / side) {}

  // (C, P, P)
  Array operator()(Index sample, Index patch) const {
    return images_[sample]
        .slice(1, patch / patches_per_row_ * side, side)
        .slice(2, patch % patches_per_row_ * side, side);
  }

  // Copies a patch in (channel, row, column) order. The hardware prefetcher cannot track so many rows, so
  // each row prefetches the same row of the `next` patch.
  void load_planes(const Array& patch, const Array& next, float* out) const {
    const Index n = side, bytes = size_of(patch.dtype), step = patch.stride[1] * bytes;
    const Index ahead = next.as<char>() - patch.as<char>() + (n - 1) * patch.stride[2] * bytes;
    for (Index channel = 0; channel < channels; ++channel, out += n * n) {
      const Array plane = patch[channel];
      for (Index i = 0; i < n; ++i) __builtin_prefetch(plane.as<char>() + i * step + ahead, 0, 2);
      load_rows(plane, out, n);
    }
  }

  const Index side, channels, size;

 private:
  const Array images_;
  const Index patches_per_row_;
};

}  // namespace tilefuse::TILEFUSE_ISA
