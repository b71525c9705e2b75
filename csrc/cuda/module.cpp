// tilefuse._cuda: packs a call's tensors into the kernels' parameters, and launches the kernels.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "array_caster.h"
#include "cuda/arguments.h"

namespace tilefuse::cuda {
namespace {

using Arrays = std::vector<Array>;

void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(std::string("the CUDA dual stream needs ") + what);
}

// The torch operators can be called without the public function's checks, so sizes are checked again here.
Matrix matrix(const Array& array, Index rows, Index columns = 1) {
  require(array && array.dtype <= DType::kFloat16, "float32, bfloat16 or float16 tensors");
  require(array.size[0] == rows && array.size[1] == columns && array.size[2] == 1,
          "shapes that fit each other");
  return {array.data, array.stride[0], array.stride[1], array.dtype};
}

int checked_width(Index width) {
  require(width >= 1 && width <= kMaxWidth, "a narrower network");
  return static_cast<int>(width);
}

int shared_float4s(const Network& network) {
  return kFixedFloat4s + network.groups * (network.max_width + network.neurons);
}

Network describe(const Array& x, const Arrays& weights, const Arrays& biases, const Arrays& coefficients) {
  require(!weights.empty() && biases.size() == weights.size() && coefficients.size() == weights.size(),
          "a weight, a bias and coefficients for each layer");
  require(weights.size() <= kMaxLayers, "a shallower network");
  Network network{};
  int inputs = checked_width(x.size[1]), weight_count = 0;
  network.batch = x.size[0];
  network.x = matrix(x, network.batch, inputs);
  network.groups = inputs / 4 + 1;
  network.depth = static_cast<int>(weights.size());
  network.max_width = inputs;
  for (int l = 0; l < network.depth; ++l) {
    Layer& layer = network.layers[l];
    layer.width = checked_width(weights[l].size[0]);
    layer.inputs = inputs;
    layer.weight = matrix(weights[l], layer.width, inputs);
    layer.bias = matrix(biases[l], layer.width);
    layer.coefficients = matrix(coefficients[l], layer.width, 4);
    layer.neuron_offset = network.neurons;
    layer.weight_offset = weight_count;
    network.neurons += layer.width;
    network.max_width = std::max(network.max_width, layer.width);
    weight_count += layer.width * inputs;
    inputs = layer.width;
  }
  require(shared_float4s(network) <= kSharedFloat4s, "a narrower network");

  // A row of the partials holds the gradients of all weights, then all biases, then all coefficients.
  for (int l = 0; l < network.depth; ++l) {
    Layer& layer = network.layers[l];
    layer.bias_offset = weight_count + layer.neuron_offset;
    layer.coefficients_offset = weight_count + network.neurons + 4 * layer.neuron_offset;
  }
  network.parameters = weight_count + 5 * network.neurons;
  return network;
}

SumPartialsParams describe_sum(const Array& partials, const Arrays& gradients, const Network& network) {
  require(partials.dtype == DType::kFloat32 && partials.size[1] == network.parameters &&
              partials.size[0] <= network.batch,
          "float32 partial sums, with a column for each parameter and at most a row for each sample");
  require(gradients.size() == size_t(3 * network.depth), "a gradient for each parameter");
  SumPartialsParams sum{partials.as<float>(), static_cast<int>(partials.size[0]), network.parameters, {}, {}};
  for (int tensor = 0; tensor < 3 * network.depth; ++tensor) {
    const Array& gradient = gradients[tensor];  // contiguous, so it can be written as one row
    sum.gradients[tensor] = {gradient.data, 0, 1, gradient.dtype};
    sum.starts[tensor + 1] = sum.starts[tensor] + static_cast<int>(gradient.size[0] * gradient.size[1]);
  }
  require(sum.starts[3 * network.depth] == network.parameters, "gradients of the parameters' shapes");
  return sum;
}

void forward(const Array& x, const Arrays& weights, const Arrays& biases, const Arrays& coefficients,
             const Array& hidden, const Array& norms, uintptr_t stream) {
  constexpr Index kMaxBlocks = 1 << 16;  // above this, a block loops over samples
  const Network network = describe(x, weights, biases, coefficients);
  const ForwardParams params{network, matrix(hidden, network.batch, weights.back().size[0]),
                             matrix(norms, network.batch, network.depth)};
  launch(params, static_cast<int>(std::min(network.batch, kMaxBlocks)), shared_float4s(network), stream);
}

void backward(const Array& grad_hidden, const Array& grad_norms, const Array& x, const Arrays& weights,
              const Arrays& biases, const Arrays& coefficients, const Array& grad_x, const Arrays& gradients,
              const Array& partials, uintptr_t stream) {
  const Network network = describe(x, weights, biases, coefficients);
  const SumPartialsParams sum = describe_sum(partials, gradients, network);
  const BackwardParams params{network, matrix(grad_hidden, network.batch, weights.back().size[0]),
                              matrix(grad_norms, network.batch, network.depth),
                              grad_x ? matrix(grad_x, network.batch, x.size[1]) : Matrix{},
                              partials.as<float>()};
  launch(params, sum.rows, shared_float4s(network), stream);
  launch(sum, (sum.parameters + kSumColumns - 1) / kSumColumns, kThreads / 4, stream);
}

}  // namespace
}  // namespace tilefuse::cuda

PYBIND11_MODULE(_cuda, module) {
  // A launch blocks while the GPU's queue is full.
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
  module.def("dual_stream_forward", &tilefuse::cuda::forward, without_gil);
  module.def("dual_stream_backward", &tilefuse::cuda::backward, without_gil);
}
