#include "cpu/matmul.h"

#include "cpu/rows.h"
#include "registry.h"
#include "runtime/threads.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

// One task per block of the result. Its accumulators stay in L2 over the whole depth.
constexpr Index kMaxRows = 384, kMaxColumns = 256, kMaxDepth = 256;  // twice the depth for bfloat16 pairs

// The grid of blocks over the result. A small grid is refined until the workers get equal numbers of blocks.
struct Grid {
  Index row_blocks, column_blocks;

  Grid(Index problems, Index strips, Index panels, int workers)
      : row_blocks(ceil_div(strips, kMaxRows / kStripRows)),
        column_blocks(ceil_div(panels, kMaxColumns / kPanel)) {
    for (Index tasks; (tasks = problems * row_blocks * column_blocks) < 4 * workers && tasks % workers;) {
      const bool wider = panels * kPanel / column_blocks > strips * kStripRows / row_blocks;
      if (column_blocks < panels && (wider || row_blocks == strips)) {
        ++column_blocks;
      } else if (row_blocks < strips) {
        ++row_blocks;
      } else {
        break;
      }
    }
  }
};

}  // namespace

void batched_matmul(const Array& a, const Array& b, const Array& addend, const Array& out) {
  const Index problems = a.size[0], m = a.size[1], k = a.size[2], n = b.size[2];
  const DType inputs = a.dtype == DType::kFloat32 ? b.dtype : a.dtype;  // the other may be a float32 copy
  const double work = double(problems) * m * n * (k + kMoveCost);
  const Index strips = ceil_div(m, kStripRows), panels = ceil_div(n, kPanel);
  const int workers = workers_for(work, problems * strips * panels);
  const Grid grid(problems, strips, panels, workers);
  const Index max_rows = ceil_div(strips, grid.row_blocks) * kStripRows,
              max_columns = ceil_div(panels, grid.column_blocks) * kPanel;
  const Index depth_block =
      round_up(ceil_div(k, ceil_div(k, kMaxDepth << uses_bfloat16_pairs(inputs, k))), 2);
  const Index stride = row_stride_for(max_columns);

  WorkQueue queue(problems * grid.row_blocks * grid.column_blocks);
  in_parallel(workers, [&](int) {
    const FlushSubnormals flush;
    Scratch scratch;
    float *sums = scratch.alloc(max_rows * stride),
          *buffer = scratch.alloc(packed_size(depth_block, max_columns));
    for (Index task; queue.pop(task);) {
      const Index problem = task / grid.column_blocks / grid.row_blocks;
      const Range strip_range(strips, task / grid.column_blocks % grid.row_blocks, grid.row_blocks),
          panel_range(panels, task % grid.column_blocks, grid.column_blocks);
      const Index row = strip_range.begin * kStripRows, rows = min(strip_range.end * kStripRows, m) - row;
      const Index column = panel_range.begin * kPanel, columns = min(panel_range.end * kPanel, n) - column;
      const auto block_of = [&](const Array& all) {
        return all[problem].slice(0, row, rows).slice(1, column, columns);
      };
      if (addend) load_matrix(block_of(addend), sums, stride);
      for (Index depth = 0; depth < k; depth += depth_block) {
        const Index depth_count = min(depth_block, k - depth);
        const Rhs right =
            pack(b[problem].slice(0, depth, depth_count).slice(1, column, columns), buffer, inputs);
        gemm(a[problem].slice(0, row, rows).slice(1, depth, depth_count), padded(columns), right,
             addend || depth ? Mode::kAdd : Mode::kSet, sums, stride);
      }
      store_matrix(sums, stride, block_of(out));
    }
  });
}

void matmul(Array a, Array b, bool accumulate, Array out) {
  batched_matmul(a.batch_of_one(), b.batch_of_one(), accumulate ? out.batch_of_one() : Array{},
                 out.batch_of_one());
}

}  // namespace tilefuse::TILEFUSE_ISA

TILEFUSE_REGISTER_KERNEL(matmul);
