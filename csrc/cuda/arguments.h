// The kernels' parameters. They are passed by value with the launch, so there is no host-to-device copy and a
// CUDA graph can replay it.
#pragma once

#include <cstdint>

#include "array.h"

namespace tilefuse::cuda {

constexpr int kThreads = 256;
constexpr int kMaxLayers = 8;
constexpr int kMaxWidth = 128;
constexpr int kSumColumns = 32;

struct alignas(16) Float4 {
  float x, y, z, w;
};

// Shared memory holds a panel of a weight matrix, one float per neuron of a layer, and then the streams (see
// dual_stream.cuh). Every GPU gives a block 48 KiB without opting in.
constexpr int kPanelFloats = 64 * 65;
constexpr int kFixedFloat4s = (kPanelFloats + kMaxWidth) / 4;
constexpr int kSharedFloat4s = 48 * 1024 / sizeof(Float4);

// A 2-D Array, to keep the parameters small. A vector has one column.
struct Matrix {
  void* data;
  int64_t row_stride, column_stride;
  DType dtype;
};

struct Layer {
  Matrix weight, bias, coefficients;
  int width, inputs, neuron_offset;
  int weight_offset, bias_offset, coefficients_offset;  // where each gradient starts in a row of partial sums
};

struct Network {
  Matrix x;
  int64_t batch;
  int groups;  // Float4s in a row of a stream
  int depth, neurons, parameters;
  int max_width;  // over the layers and the input
  Layer layers[kMaxLayers];
};

struct ForwardParams {
  Network network;
  Matrix hidden, norms;
};

struct BackwardParams {
  Network network;
  Matrix grad_hidden, grad_norms;
  Matrix grad_x;    // null data if it is not needed
  float* partials;  // (blocks, parameters): each block's sums over its samples
};

struct SumPartialsParams {
  const float* partials;
  int rows, parameters;
  Matrix gradients[3 * kMaxLayers];  // each as one row
  int starts[3 * kMaxLayers + 1];    // their first columns in `partials`, then `parameters`
};

// Launches the kernel for `Params` on a stream of the current device. Throws if the launch fails.
template <class Params>
void launch(const Params& params, int blocks, int shared_float4s, uintptr_t stream);

}  // namespace tilefuse::cuda
