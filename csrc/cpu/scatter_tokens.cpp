// One pass over the tokens forward, and one backward.
#include "cpu/row_sum.h"
#include "cpu/token_indices.h"
#include "registry.h"
#include "runtime/threads.h"

namespace tilefuse::TILEFUSE_ISA {

// visible (B, K, D); keep (B, K); mask_token (D); position (L, D) or empty; tokens (B, L, D).
void scatter_tokens_forward(Array visible, Array keep, Array mask_token, Array position, Array tokens) {
  const TokenIndices indices(keep, tokens.size[1], TokenIndices::Repeats::kForbidden);
  const Index width = tokens.size[2];
  // A masked token is mask_token + position, the same in every sample, so it is computed once.
  Scratch shared;
  const bool small = indices.sample_fits_l1(width), per_token = position || small;
  const Index distinct = per_token ? indices.length : 1, stride = small ? width : padded(width);
  const Array masked{
      shared.alloc(distinct * stride), tokens.dtype, {distinct, width}, {per_token ? stride : 0, 1}};
  parallel_ranges(distinct, kMoveCost * (width + 16), [&](Index begin, Index end) {
    RowAdder adder(width);
    for (Index token = begin; token < end; ++token) adder.write(mask_token, position[token], masked[token]);
  });
  if (small) {
    return parallel_ranges(indices.batch, kMoveCost * indices.length * width, [&](Index begin, Index end) {
      RowAdder adder(width);
      for (Index sample = begin; sample < end; ++sample) {
        std::memcpy(tokens[sample].data, masked.data, indices.length * width * size_of(tokens.dtype));
        for (Index slot = 0; slot < indices.slots; ++slot) {
          const Index token = indices.token(sample, slot);
          adder.write(visible[sample][slot], position[token], tokens[sample][token]);
        }
      }
    });
  }
  parallel_ranges(indices.batch * indices.length, kMoveCost * (width + 16), [&](Index begin, Index end) {
    RowAdder adder(width, tokens);
    for (Index row = begin; row < end; ++row) {
      const Index sample = row / indices.length, token = row % indices.length,
                  slot = indices.first_slot(sample, token);
      if (slot == TokenIndices::kNone) {
        adder.write(masked[token], {}, tokens[sample][token]);
      } else {
        adder.write(visible[sample][slot], position[token], tokens[sample][token]);
      }
    }
  });
}

void scatter_tokens_backward(Array grad, Array keep, Array grad_visible, Array grad_mask_token,
                             Array grad_position) {
  const TokenIndices indices(keep, grad.size[1], TokenIndices::Repeats::kForbidden);
  const Index width = grad.size[2];
  // Sample-major order is faster, but grad_position is summed over the batch one token at a time.
  const bool by_token = grad_position || indices.batch < 8;
  const Index outer_count = by_token ? indices.length : indices.batch,
              inner_count = by_token ? indices.batch : indices.length;
  const int workers = workers_for(kMoveCost * outer_count * inner_count * (width + 16), outer_count);
  Scratch shared;
  const Index stride = row_stride_for(width);
  double* masked_sums = shared.filled(workers * stride, 0.0);
  in_parallel(workers, [&](int worker) {
    RowAdder masked(width), unmasked(width);
    const Range range(outer_count, worker, workers);
    for (Index outer = range.begin; outer < range.end; ++outer) {
      masked.start_sum();
      unmasked.start_sum();
      for (Index inner = 0; inner < inner_count; ++inner) {
        const Index sample = by_token ? inner : outer, token = by_token ? outer : inner;
        const Array row = grad[sample][token];
        const Index slot = indices.first_slot(sample, token);
        if (by_token && sample + 1 < indices.batch) prefetch_row(grad[sample + 1][token]);
        if (slot == TokenIndices::kNone && (grad_mask_token || grad_position)) masked.add(row);
        if (slot != TokenIndices::kNone && grad_position) unmasked.add(row);
        if (slot != TokenIndices::kNone && grad_visible) unmasked.write(row, {}, grad_visible[sample][slot]);
      }
      accumulate(masked_sums + worker * stride, masked.sum(), width);
      accumulate(unmasked.sum(), masked.sum(), width);
      if (grad_position) unmasked.write_sum(grad_position[outer]);
    }
  });

  if (!grad_mask_token) return;
  RowAdder total_sum(width);
  total_sum.start_sum();
  for (int worker = 0; worker < workers; ++worker)
    accumulate(total_sum.sum(), masked_sums + worker * stride, width);
  total_sum.write_sum(grad_mask_token);
}

}  // namespace tilefuse::TILEFUSE_ISA

TILEFUSE_REGISTER_KERNEL(scatter_tokens_forward);
TILEFUSE_REGISTER_KERNEL(scatter_tokens_backward);
