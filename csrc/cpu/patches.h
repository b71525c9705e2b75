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
        across_(images.size[3] / side) {}

  // (C, P, P)
  Array operator()(Index sample, Index patch) const {
    return images_[sample].slice(1, patch / across_ * side, side).slice(2, patch % across_ * side, side);
  }

  // Copies a patch in (channel, row, column) order. Its rows are too many streams for the processor to
  // follow, so with each it asks for the same row of the `next` patch.
  void load_planes(const Array& patch, const Array& next, float* out) const {
    const Index n = side, bytes = size_of(patch.dtype), step = patch.stride[1] * bytes;
    const Index ahead = next.as<char>() - patch.as<char>() + (n - 1) * patch.stride[2] * bytes;
    const bool whole_vectors = is_float_row(patch[0][0]) && n % kLanes == 0;
    for (Index channel = 0; channel < channels; ++channel) {
      Array row = patch[channel][0];
      char* const first = row.as<char>();
      for (Index i = 0; i < n; ++i, out += n) {
        char* const at = first + i * step;
        __builtin_prefetch(at + ahead, 0, 2);
        if (whole_vectors) {
          for (Index j = 0; j < n; j += kLanes) store(out + j, load(reinterpret_cast<float*>(at) + j));
        } else {
          row.data = at;
          load_row(row, out);
        }
      }
    }
  }

  const Index side, channels, size;

 private:
  const Array images_;
  const Index across_;
};

}  // namespace tilefuse::TILEFUSE_ISA
