// The learned activation p(z) = c0 + c1 z + c2 z² + c3 z³ of each neuron. slope is p', and curvature is p''.
#pragma once

#include "cpu/rows.h"
#include "runtime/memory.h"

namespace tilefuse::TILEFUSE_ISA {

// The cubics of one vector of neurons.
struct Cubic {
  Vec c0, c1, c2, c3;

  Vec value(Vec z) const { return fma(z, fma(z, fma(z, c3, c2), c1), c0); }
  Vec slope(Vec z) const { return fma(z, fma(z, 3 * c3, 2 * c2), c1); }
  Vec curvature(Vec z) const { return fma(z, 6 * c3, 2 * c2); }
};

// Coefficients (H, 4) as four rows of padded(H) floats. The cubics past H are 0.
class Cubics {
 public:
  Cubics() = default;
  Cubics(Scratch& scratch, const Array& coefficients)
      : stride_(padded(coefficients.size[0])), rows_(scratch.alloc(4 * stride_)) {
    load_matrix(coefficients.transposed(), rows_, stride_);
  }

  Cubic at(Index neuron) const {
    const float* c = rows_ + neuron;
    return {load(c), load(c + stride_), load(c + 2 * stride_), load(c + 3 * stride_)};
  }

 private:
  Index stride_ = 0;
  float* rows_ = nullptr;
};

// Writes four rows, `stride` apart, as the columns of the contiguous `out` (H, 4).
inline void store_coefficients(const float* rows, Index stride, const Array& out) {
  Scratch scratch;
  const Index width = out.size[0];
  float* columns = scratch.alloc(4 * width);
  transpose(rows, stride, 4, width, columns, 4);
  store_row(columns, {out.data, out.dtype, {4 * width}, {1}});
}

}  // namespace tilefuse::TILEFUSE_ISA
