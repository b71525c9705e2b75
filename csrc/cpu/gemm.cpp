#include "cpu/gemm.h"

#include "cpu/bfloat16_pairs.h"
#include "cpu/rows.h"
#include "runtime/threads.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

// A strip of `a` stays in L1 while a block of `b` streams past it from L2.
constexpr Index kRhsBlockFloats = 48 << 10;

// The operands' element type: Floats or BFloat16Pairs.
struct Floats {
  static Vec broadcast(const float* entry) { return splat(*entry); }
  static Vec multiply_add(Vec a, Vec b, Vec c) { return fma(a, b, c); }
};

template <typename Element, int kRows, int kVectors>
[[gnu::always_inline]] inline void multiply_block(Index k, Lhs a, const float* b, Index b_stride, Mode mode,
                                                  float* c, Index c_stride) {
  Vec sums[kRows][kVectors] = {};
  const float* column = a.data;
  for (int i = 0; i < kRows; ++i) {  // often in another core's cache
    for (int j = 0; j < kVectors * kLanes; j += 16) __builtin_prefetch(c + i * c_stride + j, 1);
  }
#pragma GCC unroll 2
  for (Index step = 0; step < k; ++step, column += a.depth_stride, b += b_stride) {
    Vec right[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) right[v] = load(b + v * kLanes);
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      const Vec left = Element::broadcast(column + i * a.row_stride);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[i][v] = Element::multiply_add(left, right[v], sums[i][v]);
    }
  }
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      float* target = c + i * c_stride + v * kLanes;
      store(target, mode == Mode::kAdd ? load(target) + sums[i][v] : sums[i][v]);
    }
  }
}

// The last n < kPanel columns, with as few vectors as cover them.
template <typename Element, int kRows, int kVectors = kPanelVectors>
void multiply_edge(Index n, Index k, Lhs a, Rhs b, Mode mode, float* c, Index c_stride) {
  if constexpr (kVectors > 1) {
    if (n <= (kVectors - 1) * kLanes)
      return multiply_edge<Element, kRows, kVectors - 1>(n, k, a, b, mode, c, c_stride);
  }
  float block[kRows * kPanel];
  const bool whole = n == kVectors * kLanes;
  multiply_block<Element, kRows, kVectors>(k, a, b.data, b.depth_stride, whole ? mode : Mode::kSet,
                                           whole ? c : block, whole ? c_stride : kPanel);
  for (Index i = 0; i < kRows && !whole; ++i, c += c_stride) {
    for (Index j = 0; j < n; j += kLanes) {
      const Index count = min(kLanes, n - j);
      const Vec previous = mode == Mode::kAdd ? load_first(c + j, count) : Vec{};
      store_first(c + j, load(block + i * kPanel + j) + previous, count);
    }
  }
}

template <typename Element, int kRows>
void multiply_strip(Index n, Index k, Lhs a, Rhs b, Mode mode, float* c, Index c_stride) {
  for (; n >= kPanel; n -= kPanel, b.data += b.panel_stride, c += kPanel) {
    multiply_block<Element, kRows, kPanelVectors>(k, a, b.data, b.depth_stride, mode, c, c_stride);
  }
  if (n > 0) multiply_edge<Element, kRows>(n, k, a, b, mode, c, c_stride);
}

// Fewer than 4 rows cannot hide the FMA latency, so a remainder of 7 to 9 rows is split about evenly.
constexpr Index strip_height(Index rows_left) {
  return rows_left <= kStripRows ? rows_left : rows_left < kStripRows + 4 ? rows_left - 4 : kStripRows;
}

template <typename Element>
void multiply_strips(Index m, Index n, Index k, Lhs a, Rhs b, Mode mode, float* c, Index c_stride) {
  static constexpr decltype(&multiply_strip<Element, 1>) kStrips[kStripRows] = {
      multiply_strip<Element, 1>, multiply_strip<Element, 2>, multiply_strip<Element, 3>,
      multiply_strip<Element, 4>, multiply_strip<Element, 5>, multiply_strip<Element, 6>};
  for (Index row = 0, height; row < m; row += height) {
    height = strip_height(m - row);
    kStrips[height - 1](n, k, a.from(row, 0), b, mode, c + row * c_stride, c_stride);
  }
}

// An Lhs that needs converting goes to the stack, one block at a time. It stays in cache however wide it is,
// and no allocation can throw while other tasks wait on a ReductionOrder.
constexpr Index kBlockRows = 96, kBlockDepth = 256;
constexpr Index kRowMajorStride = row_stride_for(kBlockDepth),
                kColumnMajorStride = row_stride_for(kBlockRows);

// Calls use(block, row, rows, depth, depth_count) for each block of `a`. A column-major `a` goes through
// convert_transposed, so that both converters read along rows.
template <typename Convert, typename Use>
void for_each_converted_block(const Array& a, Index depth_block, Convert convert, Convert convert_transposed,
                              const Use& use) {
  alignas(64) float buffer[max(kBlockRows * kRowMajorStride, kBlockDepth * kColumnMajorStride)];
  const Index m = a.size[0], k = a.size[1];
  const Index row_block = round_up(ceil_div(m, ceil_div(m, kBlockRows)), kStripRows);
  for (Index row = 0; row < m; row += row_block) {
    for (Index depth = 0; depth < k; depth += depth_block) {
      const Index rows = min(row_block, m - row), depth_count = min(depth_block, k - depth);
      const Array view = a.slice(0, row, rows).slice(1, depth, depth_count);
      if (is_column_major(a)) {
        convert_transposed(view.transposed(), buffer, kColumnMajorStride);
        use(Lhs::rows(buffer, kColumnMajorStride).transposed(), row, rows, depth, depth_count);
      } else {
        convert(view, buffer, kRowMajorStride);
        use(Lhs::rows(buffer, kRowMajorStride), row, rows, depth, depth_count);
      }
    }
  }
}

#ifdef TILEFUSE_HAS_PAIRS
static_assert(kMaxPairedColumns <= 2 * kBlockDepth, "a block of pairs must fit the blocks on the stack");

void gemm_in_pairs(const Array& a, Index n, Rhs b, Mode mode, float* c, Index c_stride) {
  const auto multiply = [&](Lhs block, Index row, Index rows, Index depth, Index depth_count) {
    alignas(64) float buffer[kBlockDepth * kPanel];
    for (Index column = 0; column < n; column += kPanel) {
      const Index columns = min(kPanel, n - column);
      Rhs panel = b.from(depth, column);
      if (!b.paired) {
        pair_rows(Array::matrix(panel.data, depth_count, columns, b.depth_stride), buffer, kPanel);
        panel = Rhs::rows(buffer, kPanel);
      }
      multiply_strips<BFloat16Pairs>(rows, columns, ceil_div(depth_count, 2), block, panel,
                                     depth ? Mode::kAdd : mode, c + row * c_stride + column, c_stride);
    }
  };
  const Index m = a.size[0], k = a.size[1],
              depth_block = round_up(ceil_div(k, ceil_div(k, kMaxPairedColumns)), 2);
  if (!is_stored_as_pairs(a))
    return for_each_converted_block(a, depth_block, pair_columns, pair_rows, multiply);
  const Lhs pairs = Lhs::rows(a.as<float>(), a.stride[0] / 2);
  for (Index depth = 0; depth < k; depth += depth_block)
    multiply(pairs.from(0, depth / 2), 0, m, depth, min(depth_block, k - depth));
}

void pack_pairs(const Array& panel, float* out) {
  if (!is_column_major(panel)) return pair_rows(panel, out, kPanel);
  const Index depth = panel.size[0], columns = panel.size[1];
  alignas(64) float pairs[kPanel * kRowMajorStride];
  fill(pairs + columns * kRowMajorStride, (padded(columns) - columns) * kRowMajorStride, 0.0f);
  for (Index first = 0; first < depth; first += kMaxPairedColumns) {
    const Index depth_count = min(kMaxPairedColumns, depth - first);
    pair_columns(panel.slice(0, first, depth_count).transposed(), pairs, kRowMajorStride);
    transpose(pairs, kRowMajorStride, padded(columns), ceil_div(depth_count, 2), out + first / 2 * kPanel,
              kPanel);
  }
}
#endif

}  // namespace

bool uses_bfloat16_pairs([[maybe_unused]] DType inputs, [[maybe_unused]] Index depth) {
#ifdef TILEFUSE_HAS_PAIRS
  return inputs == DType::kBFloat16 && depth >= 32 && BFloat16Pairs::are_faster();
#else
  return false;
#endif
}

void gemm(const Array& a, Index n, Rhs b, Mode mode, float* c, Index c_stride,
          [[maybe_unused]] DType inputs) {
  const Index m = a.size[0], k = a.size[1];
#ifdef TILEFUSE_HAS_PAIRS
  if (b.paired || uses_bfloat16_pairs(inputs, k)) return gemm_in_pairs(a, n, b, mode, c, c_stride);
#endif
  if (is_float_row(a[0])) return gemm(m, n, k, Lhs::rows(a.as<float>(), a.stride[0]), b, mode, c, c_stride);
  const auto multiply = [&](Lhs block, Index row, Index rows, Index depth, Index depth_count) {
    gemm(rows, n, depth_count, block, b.from(depth, 0), depth ? Mode::kAdd : mode, c + row * c_stride,
         c_stride);
  };
  for_each_converted_block(a, depth_block_for(k), load_matrix, load_matrix, multiply);
}

void gemm(Index m, Index n, Index k, Lhs a, Rhs b, Mode mode, float* c, Index c_stride, DType inputs) {
  if (b.paired || uses_bfloat16_pairs(inputs, k)) {
    const Array floats{const_cast<float*>(a.data), DType::kFloat32, {m, k}, {a.row_stride, a.depth_stride}};
    return gemm(floats, n, b, mode, c, c_stride, inputs);
  }
  const Index depth_block = depth_block_for(k);
  const Index column_block = round_up(ceil_div(n, ceil_div(n * depth_block, kRhsBlockFloats)), kPanel);
  for (Index column = 0; column < n; column += column_block) {
    for (Index depth = 0; depth < k; depth += depth_block) {
      multiply_strips<Floats>(m, min(column_block, n - column), min(depth_block, k - depth), a.from(0, depth),
                              b.from(depth, column), depth ? Mode::kAdd : mode, c + column, c_stride);
    }
  }
}

Rhs packed(const float* buffer, Index depth, DType inputs) {
  return {buffer, kPanel, depth * kPanel, uses_bfloat16_pairs(inputs, depth)};
}

Rhs pack(const Array& matrix, float* buffer, DType inputs) {
  const Index depth = matrix.size[0], columns = matrix.size[1];
  const Rhs right = packed(buffer, depth, inputs);
  for (Index column = 0; column < columns; column += kPanel) {
    const Array panel = matrix.slice(1, column, min(kPanel, columns - column));
    float* const out = buffer + column * depth;
    if (!right.paired) load_matrix(panel, out, kPanel);
#ifdef TILEFUSE_HAS_PAIRS
    if (right.paired) pack_pairs(panel, out);
#endif
  }
  return right;
}

Rhs pack_in_parallel(const Array& matrix, Scratch& scratch, DType inputs) {
  const Index depth = matrix.size[0], columns = matrix.size[1];
  float* buffer = scratch.alloc(packed_size(depth, columns));
  parallel_ranges(ceil_div(columns, kPanel), kMoveCost * depth * kPanel, [&](Index begin, Index end) {
    const Index first = begin * kPanel;
    pack(matrix.slice(1, first, min(end * kPanel, columns) - first), buffer + first * depth, inputs);
  });
  return packed(buffer, depth, inputs);
}

}  // namespace tilefuse::TILEFUSE_ISA
