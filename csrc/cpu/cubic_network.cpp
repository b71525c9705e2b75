#include "cpu/cubic_network.h"

#include "cpu/gram_schmidt.h"
#include "cpu/matmul.h"
#include "runtime/threads.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

bool worth_factoring(const std::vector<Array>& parameters, Index batch) {
  const double width = parameters[0].size[0], inputs = parameters[0].size[1];
  double column_work = 0;
  for (std::size_t l = 1; l < parameters.size() / 3; ++l)
    column_work += parameters[l].size[0] * parameters[l].size[1];
  return batch * (inputs - width) * column_work > 2 * width * width * inputs;
}

}  // namespace

CubicNetwork::CubicNetwork(const std::vector<Array>& parameters, Index batch, Pass pass)
    : depth(parameters.size() / 3),
      triangular(worth_factoring(parameters, batch)),
      sums_size(0),
      first_weight_(parameters[0]) {
  layers = scratch_.alloc<Layer>(depth);
  for (Index l = 0; l < depth; ++l) {
    const Array& weight = parameters[l];
    Layer& layer = layers[l];
    layer.width = weight.size[0];
    layer.inputs = weight.size[1];
    layer.stride = row_stride_for(layer.width);
    layer.input_stride = row_stride_for(layer.inputs);
    layer.forward = pack_in_parallel(weight.transposed(), scratch_);
    const bool needs_input_gradient = l ? pass != Pass::kForward : pass == Pass::kBackwardToInput;
    layer.backward = needs_input_gradient ? pack_in_parallel(weight, scratch_) : Rhs{};
    layer.bias = scratch_.filled(layer.stride, 0.0f);
    load_row(parameters[depth + l], layer.bias);
    layer.cubics = Cubics(scratch_, parameters[2 * depth + l]);
    layer.weight_offset = sums_size;
    layer.vector_offset = layer.weight_offset + layer.width * layer.input_stride;
    sums_size = layer.vector_offset + kVectorGradients * layer.stride;
  }

  const Layer& first = layers[0];
  squared_row_norms = scratch_.filled(first.stride, 0.0f);
  float* buffer = scratch_.alloc(first.inputs);
  for (Index i = 0; i < first.width; ++i) {
    const float* row = read_row(first_weight_[i], buffer);
    squared_row_norms[i] = dot(row, row, first.inputs);
  }

  columns = depth == 1 ? 0 : triangular ? first.width : first.inputs;
  seed = scratch_.alloc(columns * first.stride);
  if (triangular) {
    q_ = scratch_.alloc(first.width * first.input_stride);
    load_matrix(first_weight_, q_, first.input_stride);
    fill(seed, columns * first.stride, 0.0f);
    orthonormalize(q_, first.input_stride, first.width, first.inputs, seed, first.stride);
  } else if (columns) {
    load_matrix(first_weight_.transposed(), seed, first.stride);
  }
  seed_offset = sums_size;
  sums_size += columns * first.stride;
}

double CubicNetwork::work() const {
  double work = 0;
  for (Index l = 0; l < depth; ++l)
    work += (l ? columns + 1.0 : 1.0) * (layers[l].inputs + 8) * padded(layers[l].width);
  return work;
}

void CubicNetwork::store_gradients(float* sums, const std::vector<Array>& grad_parameters) const {
  const Layer& first = layers[0];
  Scratch scratch;
  float* buffer = scratch.alloc(first.inputs);
  float* seed_gradient = scratch.alloc(first.width * columns);
  transpose(sums + seed_offset, first.stride, columns, first.width, seed_gradient, columns);
  if (triangular) {  // Q can be treated as a constant
    matmul(Array::matrix(seed_gradient, first.width, columns, columns),
           Array::matrix(q_, columns, first.inputs, first.input_stride), true,
           Array::matrix(sums + first.weight_offset, first.width, first.inputs, first.input_stride));
  }
  for (Index i = 0; i < first.width; ++i) {
    float* __restrict gradient = sums + first.weight_offset + i * first.input_stride;
    const float* __restrict row = read_row(first_weight_[i], buffer);
    const float scale = 2 * sums[first.vector_offset + kRowNorm * first.stride + i];
    for (Index j = 0; j < first.inputs; ++j) gradient[j] += scale * row[j];
    if (!triangular) accumulate(gradient, seed_gradient + i * columns, columns);
  }

  for (Index l = 0; l < depth; ++l) {
    const Layer& layer = layers[l];
    store_matrix(sums + layer.weight_offset, layer.input_stride, grad_parameters[l]);
    store_row(sums + layer.vector_offset + kBias * layer.stride, grad_parameters[depth + l]);
    store_coefficients(sums + layer.vector_offset + kCoefficients * layer.stride, layer.stride,
                       grad_parameters[2 * depth + l]);
  }
}

}  // namespace tilefuse::TILEFUSE_ISA
