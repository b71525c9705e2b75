// A ChainzRule network's parameters, packed for the dual stream, and the layout of their gradient buffer.
#pragma once

#include <vector>

#include "cpu/cubics.h"
#include "cpu/gemm.h"

namespace tilefuse::TILEFUSE_ISA {

// Every buffer has a layer's neurons along the SIMD lanes, zero-padded to whole vectors.
struct Layer {
  Index inputs, width, input_stride, stride;
  Rhs forward;   // Wᵀ (inputs, width)
  Rhs backward;  // W (width, inputs), if the layer's input needs a gradient
  float* bias;
  Cubics cubics;
  Index weight_offset, vector_offset;  // of its gradients in the gradient buffer
};

class CubicNetwork {
 public:
  enum class Pass { kForward, kBackward, kBackwardToInput };
  // The rows at a layer's vector_offset. kRowNorm is the gradient of squared_row_norms (first layer only).
  enum VectorGradient { kCoefficients = 0, kBias = 4, kRowNorm, kVectorGradients };

  CubicNetwork(const std::vector<Array>& parameters, Index batch, Pass pass);

  // Multiply-adds for one sample's forward pass.
  double work() const;

  // Converts a gradient buffer of sums_size floats to the parameters' gradients. Overwrites `sums`.
  void store_gradients(float* sums, const std::vector<Array>& grad_parameters) const;

  Index depth;
  Layer* layers;
  float* squared_row_norms;  // of W1, the first weight

  // The first layer's Jacobian is diag(slopes)·seedᵀ, with seedᵀ = W1 (H1, D). The norms depend on W1 only
  // through W1·W1ᵀ. So a wide W1 is factored as L·Q, and seedᵀ = L, which is triangular and has H1 columns
  // instead of D. A network of one layer needs no seed.
  Index columns;
  float* seed;  // (columns, H1)
  bool triangular;
  Index seed_offset, sums_size;

 private:
  Scratch scratch_;
  Array first_weight_;
  float* q_ = nullptr;  // Q (H1, D), if triangular
};

}  // namespace tilefuse::TILEFUSE_ISA
