// The dual stream of a narrow network. A block takes one sample at a time through all the layers.
//
// A layer's stream is [h | J]: its values in column 0, its Jacobian after them, then zeros to fill the last
// Quad. The input's is [x | I]. A layer multiplies the stream by its weight, which gives the product
// [z - bias | U], and its own stream is [p(z) | p'(z) U].
//
// `block.for_each(count, body)` shares `count` items among the threads and ends in a barrier. Memory is
// touched nowhere else, so the code is free of races if no item depends on another of the same call.
#pragma once

#include "cuda/products.cuh"

namespace tilefuse::cuda {

// One neuron's cubic at one sample.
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

// A sample's place in shared memory, and the steps that the two passes are made of.
template <class Block>
struct Sample {
  Block& block;
  const Network& network;
  int64_t index;

  TF_DEVICE float* panel() const { return reinterpret_cast<float*>(block.shared()); }
  TF_DEVICE float* squares() const { return panel() + kPanelFloats; }
  // One layer's stream or, going backward, its gradient.
  TF_DEVICE Quad* stream() const { return block.shared() + kFixedQuads; }
  TF_DEVICE Quad* product(const Layer& layer) const {
    return stream() + network.groups * (network.widest + layer.neurons_before);
  }

  // stream = [source's row | I], or [source's row | 0]
  TF_DEVICE void read_stream(const Matrix& source, int rows, bool identity) const {
    block.for_each(network.groups * rows, [&](int item) {
      const int group = item / rows, row = item % rows;
      const int one_at = identity ? row + 1 - 4 * group : -1;
      const float first = group == 0 ? load(source, index, row) : float(one_at == 0);
      stream()[item] = {first, float(one_at == 1), float(one_at == 2), float(one_at == 3)};
    });
  }

  TF_DEVICE void write_values(const Matrix& destination, int rows) const {
    block.for_each(rows, [&](int row) { store(destination, index, row, stream()[row].x); });
  }

  TF_DEVICE void apply_weight(const Layer& layer) const {
    multiply(block, layer.weight, layer.width, layer.inputs, stream(), network.groups, product(layer),
             panel());
  }

  // The layer's product -> its stream, and the squared norm of each row of its Jacobian.
  TF_DEVICE void activate(const Layer& layer) const {
    const Quad* products = product(layer);
    block.for_each(layer.width, [&](int row) {
      const Neuron neuron(layer, row, products[row].x);
      float square = 0;
      for (int group = 0; group < network.groups; ++group) {
        Quad jacobian = neuron.slope * products[group * layer.width + row];
        if (group == 0) jacobian.x = 0;
        square = dot_add(jacobian, jacobian, square);
        if (group == 0) jacobian.x = neuron.value;
        stream()[group * layer.width + row] = jacobian;
      }
      squares()[row] = square;
    });
  }

  // stream = what layer `level` takes in.
  TF_DEVICE void form_input(int level) const {
    if (level == 0) {
      read_stream(network.x, network.layers[0].inputs, true);
    } else {
      activate(network.layers[level - 1]);
    }
  }

  // Replaces the layer's product by its gradient, given the gradient of the layer's stream and of its norm.
  TF_DEVICE void activate_backward(int level, const Matrix& grad_norms, Tally tally) const {
    const Layer& layer = network.layers[level];
    Quad* products = product(layer);
    block.for_each(layer.width, [&](int row) {
      const int at_bias = layer.bias_at + row, at_cubic = layer.coefficients_at + 4 * row;
      const float bias_so_far = tally.so_far(at_bias);
      const Quad cubic_so_far = {tally.so_far(at_cubic), tally.so_far(at_cubic + 1),
                                 tally.so_far(at_cubic + 2), tally.so_far(at_cubic + 3)};
      const Neuron neuron(layer, row, products[row].x);
      const float from_norm = 2 * load(grad_norms, index, level) * neuron.slope;
      const float grad_value = stream()[row].x;
      float grad_slope = 0;
      for (int group = 0; group < network.groups; ++group) {
        const int at = group * layer.width + row;
        Quad u = products[at];
        Quad grad_jacobian = multiply_add(from_norm, u, stream()[at]);
        if (group == 0) u.x = grad_jacobian.x = 0;
        grad_slope = dot_add(grad_jacobian, u, grad_slope);
        products[at] = neuron.slope * grad_jacobian;
      }
      const float z = neuron.z, grad_z = grad_value * neuron.slope + grad_slope * neuron.curvature;
      products[row].x = grad_z;
      tally.sums[at_bias] = bias_so_far + grad_z;
      tally.sums[at_cubic] = cubic_so_far.x + grad_value;
      tally.sums[at_cubic + 1] = cubic_so_far.y + (grad_value * z + grad_slope);
      tally.sums[at_cubic + 2] = cubic_so_far.z + z * (grad_value * z + 2 * grad_slope);
      tally.sums[at_cubic + 3] = cubic_so_far.w + z * (z * (grad_value * z + 3 * grad_slope));
    });
  }
};

template <class Block>
TF_DEVICE void run(Block& block, const Forward& call) {
  const Network& network = call.network;
  for (int64_t index = block.index(); index < network.batch; index += block.count()) {
    const Sample<Block> sample{block, network, index};
    sample.form_input(0);
    for (int level = 0; level < network.depth; ++level) {
      const Layer& layer = network.layers[level];
      sample.apply_weight(layer);
      sample.activate(layer);
      block.for_each(1,
                     [&](int) { store(call.norms, index, level, sum_of(sample.squares(), layer.width, 1)); });
    }
    sample.write_values(call.hidden, network.layers[network.depth - 1].width);
  }
}

template <class Block>
TF_DEVICE void run(Block& block, const Backward& call) {
  const Network& network = call.network;
  for (int64_t index = block.index(); index < network.batch; index += block.count()) {
    const Sample<Block> sample{block, network, index};
    const Tally tally{call.partials + int64_t{block.index()} * network.parameters, index == block.index()};
    for (int level = 0; level < network.depth; ++level) {
      sample.form_input(level);
      sample.apply_weight(network.layers[level]);
    }
    sample.read_stream(call.grad_hidden, network.layers[network.depth - 1].width, false);
    for (int level = network.depth - 1; level >= 0; --level) {
      const Layer& layer = network.layers[level];
      const Quad* grad_product = sample.product(layer);
      sample.activate_backward(level, call.grad_norms, tally);
      sample.form_input(level);
      tally_products(block, grad_product, layer.width, sample.stream(), layer.inputs, network.groups,
                     tally.from(layer.weight_at));
      if (level == 0 && !call.grad_x.data) break;
      multiply(block, transposed(layer.weight), layer.inputs, layer.width, grad_product,
               level == 0 ? 1 : network.groups, sample.stream(), sample.panel());
    }
    if (call.grad_x.data) sample.write_values(call.grad_x, network.layers[0].inputs);
  }
}

// A block adds up kSumColumns columns of the partial sums: first in slices of the rows, then the slices.
template <class Block>
TF_DEVICE void run(Block& block, const SumPartials& call) {
  constexpr int kSlices = kThreads / kSumColumns;
  float* slices = reinterpret_cast<float*>(block.shared());
  const int first = block.index() * kSumColumns, columns = min(kSumColumns, call.parameters - first);
  const int used = min(kSlices, call.rows);
  block.for_each(used * columns, [&](int item) {
    const int slice = item / columns, column = first + item % columns;
    slices[item] = sum_of(call.partials + int64_t{slice} * call.parameters + column,
                          ceil_div(call.rows - slice, kSlices), int64_t{kSlices} * call.parameters);
  });
  block.for_each(columns, [&](int item) {
    const int column = first + item;
    int which = 0;
    while (column >= call.starts[which + 1]) ++which;
    store(call.gradients[which], 0, column - call.starts[which], sum_of(slices + item, used, columns));
  });
}

}  // namespace tilefuse::cuda
