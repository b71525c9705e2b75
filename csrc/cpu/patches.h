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

  // Copies a patch in (channel, row, column) order.
  void load_planes(const Array& patch, float* out) const {
    const bool whole_vectors = is_float_row(patch[0][0]) && side % kLanes == 0;
    for (Index channel = 0; channel < channels; ++channel) {
      const Array plane = patch[channel];
      for (Index row = 0; row < side; ++row, out += side) {
        if (!whole_vectors) load_row(plane[row], out);
        for (Index i = 0; whole_vectors && i < side; i += kLanes)
          store(out + i, load(&plane.at<float>(row) + i));
      }
    }
  }

  // A patch's rows are too many streams for the processor to follow.
  void prefetch(const Array& patch) const {
    const Index bytes = size_of(patch.dtype), last = (side - 1) * patch.stride[2];
    for (Index channel = 0; channel < channels; ++channel) {
      const char* row = patch[channel].as<char>() + last * bytes;
      for (Index i = 0; i < side; ++i) __builtin_prefetch(row + i * patch.stride[1] * bytes);
    }
  }

  const Index side, channels, size;

 private:
  const Array images_;
  const Index across_;
};

}  // namespace tilefuse::TILEFUSE_ISA
