// Each thread processes its samples in batches. The activations go through all layers first, which gives
// every slope p'(z). The Jacobians' columns are independent, so they follow in tiles that stay in cache
// through all layers. The backward pass recomputes each tile just before it backpropagates through it.
#include "cpu/cubic_network.h"
#include "registry.h"
#include "runtime/threads.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

constexpr Index kBatch = 96, kTileRows = 96;
constexpr Index kTriangleStep = 16;              // columns whose zeros are skipped together
constexpr double kMaxGradientFloats = 64 << 20;  // over all threads' gradient buffers

// A range of Jacobian columns for a range of samples, stored transposed as (samples · columns, width).
struct Tile {
  Index first_sample, samples, first_column, columns;

  Index rows() const { return samples * columns; }
};

// One thread's buffers for one layer.
struct LayerState {
  float *z, *hidden, *slopes, *grad_slopes;  // (batch, width)
  float *product, *jacobian;  // (tile rows, width): W·J of the previous layer, and that times the slopes
};

class DualStream {
 public:
  explicit DualStream(const CubicNetwork& network)
      : network_(network), states_(scratch_.alloc<LayerState>(network.depth)) {
    Index max_stride = 0;
    for (Index l = 0; l < network.depth; ++l) {
      const Index stride = network.layers[l].stride;
      const auto alloc = [&](Index rows) { return scratch_.alloc(rows * stride); };
      states_[l] = {alloc(kBatch),   alloc(kBatch), alloc(kBatch), alloc(kBatch), alloc(l ? kTileRows : 0),
                    alloc(kTileRows)};
      max_stride = max(max_stride, stride);
    }
    inputs_ = scratch_.alloc(kBatch * network.layers[0].input_stride);
    grad_output_ = scratch_.alloc(max(kBatch, kTileRows) * max_stride);
    norms_ = scratch_.alloc<double>(kBatch * network.depth);
    grad_norms_ = scratch_.alloc(kBatch * padded(network.depth));
  }

  void forward(const Array& x, const Array& hidden, const Array& norms) {
    const Index depth = network_.depth;
    const Layer& first = network_.layers[0];
    forward_values(x);
    store_matrix(states_[depth - 1].hidden, network_.layers[depth - 1].stride, hidden);

    fill(norms_, samples_ * depth, 0.0);
    for (Index sample = 0; sample < samples_; ++sample) {
      norms_[sample * depth] =
          sum_of(states_[0].slopes + sample * first.stride, network_.squared_row_norms, padded(first.width),
                 [](auto slope, auto norm) { return slope * slope * norm; });
    }
    for_each_tile([&](Tile tile) { forward_tile<true>(tile); });
    for (Index i = 0; i < samples_ * depth; ++i) norms.at<float>(i / depth, i % depth) = float(norms_[i]);
  }

  // Adds the parameters' gradients to `sums`.
  void backward(const Array& grad_hidden, const Array& grad_norms, const Array& x, const Array& grad_x,
                float* sums) {
    forward_values(x);
    load_matrix(grad_norms, grad_norms_, padded(network_.depth));
    for (Index l = 1; l < network_.depth; ++l)
      fill(states_[l].grad_slopes, samples_ * network_.layers[l].stride, 0.0f);
    backward_first_norm(sums);
    for_each_tile([&](Tile tile) {
      forward_tile<false>(tile);
      backward_tile(tile, sums);
    });
    backward_values(grad_hidden, grad_x, sums);
  }

 private:
  float grad_norm(Index sample, Index l) const { return grad_norms_[sample * padded(network_.depth) + l]; }
  const float* layer_input(Index l) const { return l ? states_[l - 1].hidden : inputs_; }

  // The number of leading neurons that are known to be 0 in layer l's input Jacobian.
  Index leading_zeros(Index l, Tile tile) const {
    return l == 1 && network_.triangular ? tile.first_column : 0;
  }

  template <typename Work>
  void for_each_tile(const Work& work) {
    const Index all = network_.columns;
    if (!all) return;
    const Index columns =
        network_.triangular ? min(all, kTriangleStep) : ceil_div(all, ceil_div(all, kTileRows));
    const Index groups = ceil_div(samples_, kTileRows / columns);
    for (Index group = 0; group < groups; ++group) {
      const Range range(samples_, group, groups);
      for (Index column = 0; column < all; column += columns)
        work(Tile{range.begin, range.count(), column, min(columns, all - column)});
    }
  }

  void forward_values(const Array& x) {
    samples_ = x.size[0];
    load_matrix(x, inputs_, network_.layers[0].input_stride);
    for (Index l = 0; l < network_.depth; ++l) {
      const Layer layer = network_.layers[l];
      const LayerState state = states_[l];
      gemm(samples_, padded(layer.width), layer.inputs, Lhs::rows(layer_input(l), layer.input_stride),
           layer.forward, Mode::kSet, state.z, layer.stride);
      for (Index j = 0, end = samples_ * layer.stride; j < layer.width; j += kLanes) {
        const Cubic cubic = layer.cubics.at(j);
        const Vec bias = load(layer.bias + j);
        for (Index at = j; at < end; at += layer.stride) {
          const Vec z = load(state.z + at) + bias;
          store(state.z + at, z);
          store(state.hidden + at, cubic.value(z));
          store(state.slopes + at, cubic.slope(z));
        }
      }
    }
  }

  template <bool kWithNorms>
  void forward_tile(Tile tile) {
    for (Index l = 0; l < network_.depth; ++l) {
      const Layer layer = network_.layers[l];
      const LayerState state = states_[l];
      const bool last = l + 1 == network_.depth;
      if (l) {
        const Index zeros = leading_zeros(l, tile);
        gemm(tile.rows(), padded(layer.width), layer.inputs - zeros,
             Lhs::rows(states_[l - 1].jacobian + zeros, layer.input_stride), layer.forward.from(zeros, 0),
             Mode::kSet, state.product, layer.stride);
      }
      if (last && !kWithNorms) return;
      const Index span = tile.columns * layer.stride;
      for (Index s = 0; s < tile.samples; ++s) {
        const Index sample = tile.first_sample + s;
        const float* product =
            l ? state.product + s * span : network_.seed + tile.first_column * layer.stride;
        const float* slopes = state.slopes + sample * layer.stride;
        float* jacobian = state.jacobian + s * span;
        Vec norm = {};
        for (Index j = leading_zeros(l + 1, tile); j < layer.width; j += kLanes) {
          const Vec slope = load(slopes + j);
          Vec squares = {};
          for (Index at = j; at < span; at += layer.stride) {
            const Vec entry = load(product + at) * slope;
            if (!last) store(jacobian + at, entry);
            if (kWithNorms) squares += entry * entry;
          }
          norm += squares;
        }
        if (kWithNorms && l) norms_[sample * network_.depth + l] += sum_lanes(norm);
      }
    }
  }

  // The first layer's norm is sum(slope² · squared_row_norm), so it needs no Jacobian.
  void backward_first_norm(float* sums) {
    const Layer layer = network_.layers[0];
    for (Index j = 0; j < layer.width; j += kLanes) {
      const Vec row_norm = load(network_.squared_row_norms + j);
      Vec grad_row_norm = {};
      for (Index sample = 0; sample < samples_; ++sample) {
        const Vec slope = load(states_[0].slopes + sample * layer.stride + j),
                  scaled = grad_norm(sample, 0) * slope;
        store(states_[0].grad_slopes + sample * layer.stride + j, 2 * scaled * row_norm);
        grad_row_norm += scaled * slope;
      }
      add_to(sums + layer.vector_offset + CubicNetwork::kRowNorm * layer.stride + j, grad_row_norm);
    }
  }

  // grad_output_ holds the gradient of the current layer's Jacobian from later layers. Each `product` is
  // overwritten with its gradient.
  void backward_tile(Tile tile, float* sums) {
    for (Index l = network_.depth - 1; l > 0; --l) {
      const Layer layer = network_.layers[l];
      const LayerState state = states_[l];
      const bool last = l + 1 == network_.depth;
      const Index span = tile.columns * layer.stride;
      for (Index s = 0; s < tile.samples; ++s) {
        const Index sample = tile.first_sample + s;
        const float* grad_output = grad_output_ + s * span;
        float* product = state.product + s * span;
        const float twice_grad_norm = 2 * grad_norm(sample, l);
        for (Index j = 0; j < layer.width; j += kLanes) {
          const Vec slope = load(state.slopes + sample * layer.stride + j),
                    norm_factor = twice_grad_norm * slope;
          Vec grad_slope = {};
          for (Index at = j; at < span; at += layer.stride) {
            const Vec entry = load(product + at),
                      grad = last ? norm_factor * entry : fma(norm_factor, entry, load(grad_output + at));
            grad_slope += grad * entry;
            store(product + at, grad * slope);
          }
          add_to(state.grad_slopes + sample * layer.stride + j, grad_slope);
        }
      }
      const Index zeros = leading_zeros(l, tile);
      const Lhs grad_product = Lhs::rows(state.product, layer.stride);
      gemm(layer.width, padded(layer.inputs) - zeros, tile.rows(), grad_product.transposed(),
           Rhs::rows(states_[l - 1].jacobian + zeros, layer.input_stride), Mode::kAdd,
           sums + layer.weight_offset + zeros, layer.input_stride);
      gemm(tile.rows(), padded(layer.inputs), layer.width, grad_product, layer.backward, Mode::kSet,
           grad_output_, layer.input_stride);
    }
    backward_seed(tile, sums);
  }

  void backward_seed(Tile tile, float* sums) {
    const Index width = network_.layers[0].width, stride = network_.layers[0].stride,
                span = tile.columns * stride;
    const LayerState state = states_[0];
    const float* seed = network_.seed + tile.first_column * stride;
    float* grad_seed = sums + network_.seed_offset + tile.first_column * stride;
    for (Index s = 0; s < tile.samples; ++s) {
      const float* grad_output = grad_output_ + s * span;
      for (Index j = 0, offset = (tile.first_sample + s) * stride; j < width; j += kLanes) {
        const Vec slope = load(state.slopes + offset + j);
        Vec grad_slope = {};
        for (Index at = j; at < span; at += stride) {
          const Vec grad = load(grad_output + at);
          grad_slope += grad * load(seed + at);
          store(grad_seed + at, fma(grad, slope, load(grad_seed + at)));
        }
        add_to(state.grad_slopes + offset + j, grad_slope);
      }
    }
  }

  // grad_output_ holds the gradient of the current layer's activations. Each z is overwritten with its
  // gradient.
  void backward_values(const Array& grad_hidden, const Array& grad_x, float* sums) {
    load_matrix(grad_hidden, grad_output_, network_.layers[network_.depth - 1].stride);
    for (Index l = network_.depth - 1; l >= 0; --l) {
      const Layer layer = network_.layers[l];
      const LayerState state = states_[l];
      for (Index j = 0, end = samples_ * layer.stride; j < layer.width; j += kLanes) {
        const Cubic cubic = layer.cubics.at(j);
        Vec totals[CubicNetwork::kBias + 1] = {};
        for (Index at = j; at < end; at += layer.stride) {
          const Vec z = load(state.z + at), grad = load(grad_output_ + at),
                    grad_slope = load(state.grad_slopes + at);
          const Vec grad_z = grad * load(state.slopes + at) + grad_slope * cubic.curvature(z);
          store(state.z + at, grad_z);
          totals[0] += grad;
          totals[1] += grad * z + grad_slope;
          totals[2] += (grad * z + 2 * grad_slope) * z;
          totals[3] += (grad * z + 3 * grad_slope) * z * z;
          totals[CubicNetwork::kBias] += grad_z;
        }
        for (Index row = 0; row <= CubicNetwork::kBias; ++row)
          add_to(sums + layer.vector_offset + row * layer.stride + j, totals[row]);
      }
      const Lhs grad_z = Lhs::rows(state.z, layer.stride);
      gemm(layer.width, padded(layer.inputs), samples_, grad_z.transposed(),
           Rhs::rows(layer_input(l), layer.input_stride), Mode::kAdd, sums + layer.weight_offset,
           layer.input_stride);
      if (!l && !grad_x) return;
      gemm(samples_, padded(layer.inputs), layer.width, grad_z, layer.backward, Mode::kSet,
           l ? grad_output_ : inputs_, layer.input_stride);
    }
    store_matrix(inputs_, network_.layers[0].input_stride, grad_x);
  }

  const CubicNetwork& network_;
  Scratch scratch_;
  LayerState* const states_;
  float *inputs_, *grad_output_, *grad_norms_;
  double* norms_;
  Index samples_ = 0;
};

// Calls work(batch_slice, batch_index) for each batch of `samples`. batch_slice(array) is the batch's rows.
template <typename Work>
void for_each_batch(Range samples, const Work& work) {
  const Index batches = ceil_div(samples.count(), kBatch);
  for (Index batch_index = 0; batch_index < batches; ++batch_index) {
    const Range batch(samples.count(), batch_index, batches);
    work([&](const Array& all) { return all.slice(0, samples.begin + batch.begin, batch.count()); },
         batch_index);
  }
}

}  // namespace

// `parameters` lists all weights, then all biases, then all coefficients.
void dual_stream_forward(Array x, const std::vector<Array>& parameters, Array hidden, Array norms) {
  const CubicNetwork network(parameters, x.size[0], CubicNetwork::Pass::kForward);
  const int workers = workers_for(network.work() * x.size[0], x.size[0]);
  in_parallel(workers, [&](int worker) {
    DualStream stream(network);
    for_each_batch(Range(x.size[0], worker, workers), [&](auto batch_slice, Index) {
      stream.forward(batch_slice(x), batch_slice(hidden), batch_slice(norms));
    });
  });
}

// grad_parameters has the order of `parameters`.
void dual_stream_backward(Array grad_hidden, Array grad_norms, Array x, const std::vector<Array>& parameters,
                          Array grad_x, const std::vector<Array>& grad_parameters) {
  const CubicNetwork network(parameters, x.size[0],
                             grad_x ? CubicNetwork::Pass::kBackwardToInput : CubicNetwork::Pass::kBackward);
  const Index size = network.sums_size;
  const int workers =
      workers_for(3 * network.work() * x.size[0], min(x.size[0], max<Index>(2, kMaxGradientFloats / size)));
  Scratch shared;
  float* sums = shared.alloc(workers * size);
  in_parallel(workers, [&](int worker) {
    DualStream stream(network);
    Scratch scratch;
    const Range samples(x.size[0], worker, workers);
    // Each later batch is summed in its own buffer, so that the rounding error does not grow with every tile.
    float *worker_sums = sums + worker * size,
          *batch_sums = scratch.alloc(samples.count() > kBatch ? size : 0);
    for_each_batch(samples, [&](auto batch_slice, Index batch_index) {
      float* target = batch_index ? batch_sums : worker_sums;
      fill(target, size, 0.0f);
      stream.backward(batch_slice(grad_hidden), batch_slice(grad_norms), batch_slice(x), batch_slice(grad_x),
                      target);
      if (batch_index) accumulate(worker_sums, batch_sums, size);
    });
  });
  parallel_ranges(size, kMoveCost * (workers - 1), [&](Index begin, Index end) {
    for (int worker = 1; worker < workers; ++worker)
      accumulate(sums + begin, sums + worker * size + begin, end - begin);
  });
  network.store_gradients(sums, grad_parameters);
}

}  // namespace tilefuse::TILEFUSE_ISA

TILEFUSE_REGISTER_KERNEL(dual_stream_forward);
TILEFUSE_REGISTER_KERNEL(dual_stream_backward);
