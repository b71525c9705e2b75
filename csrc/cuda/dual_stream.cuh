// The dual stream of a narrow network. A block takes one sample at a time through all the layers.
//
// A layer's "stream" is the matrix [h | J]: activations in column 0, then the Jacobian dh/dx, zero-padded to
// whole Float4s. The input's stream is [x | I]. A layer multiplies the incoming stream by its weight to get
// the "product" [z - bias | U], and outputs the stream [p(z) | p'(z) U].
//
// `block.for_each(count, body)` distributes `count` items over the threads and ends with a barrier. All
// memory accesses are inside such calls, so there is no race if the items of each call are independent.
#pragma once

#include "cuda/products.cuh"

namespace tilefuse::cuda {

// One neuron's cubic p for one sample: z, p(z), p'(z) and p''(z).
struct Neuron {
  float z, value, slope, curvature;

  TF_DEVICE Neuron(const Layer& layer, int neuron, float weighted_sum) {
    const float c0 = load(layer.coefficients, neuron, 0), c1 = load(layer.coefficients, neuron, 1);
    const float c2 = load(layer.coefficients, neuron, 2), c3 = load(layer.coefficients, neuron, 3);
    z = weighted_sum + load(layer.bias, neuron);
    value = c0 + z * (c1 + z * (c2 + z * c3));
    slope = c1 + z * (2 * c2 + z * (3 * c3));
    curvature = 2 * c2 + z * (6 * c3);
  }
};

// One sample's shared-memory buffers, and the steps of the forward and backward passes.
template <class Block>
struct Sample {
  Block& block;
  const Network& network;
  int64_t index;

  TF_DEVICE float* panel() const { return reinterpret_cast<float*>(block.shared()); }
  TF_DEVICE float* squared_norms() const { return panel() + kPanelFloats; }
  // One layer's stream or, in the backward pass, its gradient.
  TF_DEVICE Float4* stream() const { return block.shared() + kFixedFloat4s; }
  TF_DEVICE Float4* product(const Layer& layer) const {
    return stream() + network.groups * (network.max_width + layer.neuron_offset);
  }

  // stream = [source[index] | I], or [source[index] | 0]
  TF_DEVICE void read_stream(const Matrix& source, int rows, bool identity) const {
    block.for_each(network.groups * rows, [&](int item) {
      const int group = item / rows, row = item % rows;
      const int identity_lane = identity ? row + 1 - 4 * group : -1;
      const float first = group == 0 ? load(source, index, row) : float(identity_lane == 0);
      stream()[item] = {first, float(identity_lane == 1), float(identity_lane == 2),
                        float(identity_lane == 3)};
    });
  }

  TF_DEVICE void write_values(const Matrix& destination, int rows) const {
    block.for_each(rows, [&](int row) { store(destination, index, row, stream()[row].x); });
  }

  TF_DEVICE void apply_weight(const Layer& layer) const {
    multiply(block, layer.weight, layer.width, layer.inputs, stream(), network.groups, product(layer),
             panel());
  }

  // Computes the layer's stream from its product, and the squared norm of each row of its Jacobian.
  TF_DEVICE void activate(const Layer& layer) const {
    const Float4* products = product(layer);
    block.for_each(layer.width, [&](int row) {
      const Neuron neuron(layer, row, products[row].x);
      float squared_norm = 0;
      for (int group = 0; group < network.groups; ++group) {
        Float4 jacobian = neuron.slope * products[group * layer.width + row];
        if (group == 0) jacobian.x = 0;
        squared_norm = dot_add(jacobian, jacobian, squared_norm);
        if (group == 0) jacobian.x = neuron.value;
        stream()[group * layer.width + row] = jacobian;
      }
      squared_norms()[row] = squared_norm;
    });
  }

  // stream = the input of layer l.
  TF_DEVICE void load_input(int l) const {
    if (l == 0) {
      read_stream(network.x, network.layers[0].inputs, true);
    } else {
      activate(network.layers[l - 1]);
    }
  }

  // Replaces the layer's product by its gradient, given the gradient of the layer's stream and of its norm.
  TF_DEVICE void activate_backward(int l, const Matrix& grad_norms, Partials partials) const {
    const Layer& layer = network.layers[l];
    Float4* products = product(layer);
    block.for_each(layer.width, [&](int row) {
      const int bias_index = layer.bias_offset + row, cubic_index = layer.coefficients_offset + 4 * row;
      const float previous_bias = partials.previous(bias_index);
      const Float4 previous_cubic = {partials.previous(cubic_index), partials.previous(cubic_index + 1),
                                     partials.previous(cubic_index + 2), partials.previous(cubic_index + 3)};
      const Neuron neuron(layer, row, products[row].x);
      const float norm_factor = 2 * load(grad_norms, index, l) * neuron.slope;
      const float grad_value = stream()[row].x;
      float grad_slope = 0;
      for (int group = 0; group < network.groups; ++group) {
        const int at = group * layer.width + row;
        Float4 u = products[at];
        Float4 grad_jacobian = multiply_add(norm_factor, u, stream()[at]);
        if (group == 0) u.x = grad_jacobian.x = 0;
        grad_slope = dot_add(grad_jacobian, u, grad_slope);
        products[at] = neuron.slope * grad_jacobian;
      }
      const float z = neuron.z, grad_z = grad_value * neuron.slope + grad_slope * neuron.curvature;
      products[row].x = grad_z;
      partials.sums[bias_index] = previous_bias + grad_z;
      partials.sums[cubic_index] = previous_cubic.x + grad_value;
      partials.sums[cubic_index + 1] = previous_cubic.y + (grad_value * z + grad_slope);
      partials.sums[cubic_index + 2] = previous_cubic.z + z * (grad_value * z + 2 * grad_slope);
      partials.sums[cubic_index + 3] = previous_cubic.w + z * (z * (grad_value * z + 3 * grad_slope));
    });
  }
};

template <class Block>
TF_DEVICE void run(Block& block, const ForwardParams& params) {
  const Network& network = params.network;
  for (int64_t index = block.index(); index < network.batch; index += block.count()) {
    const Sample<Block> sample{block, network, index};
    sample.load_input(0);
    for (int l = 0; l < network.depth; ++l) {
      const Layer& layer = network.layers[l];
      sample.apply_weight(layer);
      sample.activate(layer);
      block.for_each(
          1, [&](int) { store(params.norms, index, l, sum_of(sample.squared_norms(), layer.width, 1)); });
    }
    sample.write_values(params.hidden, network.layers[network.depth - 1].width);
  }
}

template <class Block>
TF_DEVICE void run(Block& block, const BackwardParams& params) {
  const Network& network = params.network;
  for (int64_t index = block.index(); index < network.batch; index += block.count()) {
    const Sample<Block> sample{block, network, index};
    const Partials partials{params.partials + int64_t{block.index()} * network.parameters,
                            index == block.index()};
    for (int l = 0; l < network.depth; ++l) {
      sample.load_input(l);
      sample.apply_weight(network.layers[l]);
    }
    sample.read_stream(params.grad_hidden, network.layers[network.depth - 1].width, false);
    for (int l = network.depth - 1; l >= 0; --l) {
      const Layer& layer = network.layers[l];
      const Float4* grad_product = sample.product(layer);
      sample.activate_backward(l, params.grad_norms, partials);
      sample.load_input(l);
      accumulate_products(block, grad_product, layer.width, sample.stream(), layer.inputs, network.groups,
                          partials.from(layer.weight_offset));
      if (l == 0 && !params.grad_x.data) break;
      multiply(block, transposed(layer.weight), layer.inputs, layer.width, grad_product,
               l == 0 ? 1 : network.groups, sample.stream(), sample.panel());
    }
    if (params.grad_x.data) sample.write_values(params.grad_x, network.layers[0].inputs);
  }
}

// A block reduces kSumColumns columns of the partials: first within slices of the rows, then across slices.
template <class Block>
TF_DEVICE void run(Block& block, const SumPartialsParams& params) {
  constexpr int kSlices = kThreads / kSumColumns;
  float* slices = reinterpret_cast<float*>(block.shared());
  const int first = block.index() * kSumColumns, columns = min(kSumColumns, params.parameters - first);
  const int used = min(kSlices, params.rows);
  block.for_each(used * columns, [&](int item) {
    const int slice = item / columns, column = first + item % columns;
    slices[item] = sum_of(params.partials + int64_t{slice} * params.parameters + column,
                          ceil_div(params.rows - slice, kSlices), int64_t{kSlices} * params.parameters);
  });
  block.for_each(columns, [&](int item) {
    const int column = first + item;
    int tensor = 0;
    while (column >= params.starts[tensor + 1]) ++tensor;
    store(params.gradients[tensor], 0, column - params.starts[tensor], sum_of(slices + item, used, columns));
  });
}

}  // namespace tilefuse::cuda
