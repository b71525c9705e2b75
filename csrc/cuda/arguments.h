// What the kernels are given. It travels by value with the launch, so nothing is copied from the host and a
// CUDA graph can replay it.
#pragma once

#include <cstdint>

#include "array.h"

namespace tilefuse::cuda {

constexpr int kThreads = 256;
constexpr int kMaxLayers = 8;
constexpr int kMaxWidth = 128;
constexpr int kSumColumns = 32;

struct alignas(16) Quad {
  float x, y, z, w;
};

// Shared memory holds a panel of a weight, a float for each neuron of a layer, and then the streams. Every
// GPU gives a block 48 KiB without being asked.
constexpr int kPanelFloats = 64 * 65;
constexpr int kFixedQuads = (kPanelFloats + kMaxWidth) / 4;
constexpr int kSharedQuads = 48 * 1024 / sizeof(Quad);

// The part of an Array that the kernels need, which keeps a launch small. A vector has one column.
struct Matrix {
  void* data;
  int64_t row_stride, column_stride;
  DType dtype;
};

struct Layer {
  Matrix weight, bias, coefficients;
  int width, inputs, neurons_before;
  int weight_at, bias_at, coefficients_at;  // where each gradient starts in a row of partial sums
};

struct Network {
  Matrix x;
  int64_t batch;
  int groups;  // Quads in a row of a stream
  int depth, neurons, parameters;
  int widest;  // of the layers and the input
  Layer layers[kMaxLayers];
};

struct Forward {
  Network network;
  Matrix hidden, norms;
};

struct Backward {
  Network network;
  Matrix grad_hidden, grad_norms;
  Matrix grad_x;    // without data if it is not needed
  float* partials;  // (blocks, parameters): each block's sums over its samples
};

struct SumPartials {
  const float* partials;
  int rows, parameters;
  Matrix gradients[3 * kMaxLayers];  // each as one row
  int starts[3 * kMaxLayers + 1];    // their first columns in `partials`, then `parameters`
};

// Queues the kernel that takes `Call` on a stream of the current device. Throws if the launch fails.
template <class Call>
void launch(const Call& call, int blocks, int shared_quads, uintptr_t stream);

}  // namespace tilefuse::cuda
