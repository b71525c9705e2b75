// Every output row is written by one thread.
#include "cpu/row_sum.h"
#include "cpu/token_indices.h"
#include "registry.h"
#include "runtime/threads.h"

namespace tilefuse::TILEFUSE_ISA {

// tokens (B, L, D); keep (B, K); position (L, D) or empty; visible (B, K, D).
void gather_tokens_forward(Array tokens, Array keep, Array position, Array visible) {
  const TokenIndices indices(keep, tokens.size[1], TokenIndices::Repeats::kAllowed);
  const Index width = tokens.size[2];
  parallel_ranges(indices.batch * indices.slots, kMoveCost * (width + 16), [&](Index begin, Index end) {
    RowAdder adder(width, visible);
    for (Index row = begin; row < end; ++row) {
      const Index sample = row / indices.slots, slot = row % indices.slots,
                  token = indices.token(sample, slot);
      if (slot + 1 < indices.slots) prefetch_row(tokens[sample][indices.token(sample, slot + 1)]);
      adder.write(tokens[sample][token], position[token], visible[sample][slot]);
    }
  });
}

void gather_tokens_backward(Array grad, Array keep, Index length, Array grad_tokens, Array grad_position) {
  const TokenIndices indices(keep, length, TokenIndices::Repeats::kAllowed);
  const Index width = grad.size[2];
  const auto add_slots = [&](RowAdder& adder, Index sample, Index token) {
    for (Index slot = indices.first_slot(sample, token); slot != TokenIndices::kNone;
         slot = indices.next_slot(sample, slot))
      adder.add(grad[sample][slot]);
  };
  const auto write_token_gradient = [&](RowAdder& adder, Index sample, Index slot, const Array& out) {
    if (indices.next_slot(sample, slot) == TokenIndices::kNone)
      return adder.write(grad[sample][slot], {}, out);
    adder.start_sum();
    add_slots(adder, sample, indices.token(sample, slot));
    adder.write_sum(out);
  };

  if (grad_tokens && indices.sample_fits_l1(width)) {
    parallel_ranges(indices.batch, kMoveCost * length * width, [&](Index begin, Index end) {
      RowAdder adder(width);
      for (Index sample = begin; sample < end; ++sample) {
        std::memset(grad_tokens[sample].data, 0, length * width * size_of(grad_tokens.dtype));
        for (Index slot = 0; slot < indices.slots; ++slot) {
          const Index token = indices.token(sample, slot);
          if (indices.first_slot(sample, token) == slot)
            write_token_gradient(adder, sample, slot, grad_tokens[sample][token]);
        }
      }
    });
  } else if (grad_tokens) {
    parallel_ranges(indices.batch * length, kMoveCost * (width + 16), [&](Index begin, Index end) {
      RowAdder adder(width, grad_tokens);
      for (Index row = begin; row < end; ++row) {
        const Index sample = row / length, token = row % length, slot = indices.first_slot(sample, token);
        const Index prefetch_slot =
            token + 2 < length ? indices.first_slot(sample, token + 2) : TokenIndices::kNone;
        if (prefetch_slot != TokenIndices::kNone) prefetch_row(grad[sample][prefetch_slot]);
        if (slot == TokenIndices::kNone) {
          adder.writer.zero(grad_tokens[sample][token]);
        } else {
          write_token_gradient(adder, sample, slot, grad_tokens[sample][token]);
        }
      }
    });
  }
  if (grad_position) {
    parallel_ranges(length, kMoveCost * width * (1.0 + double(indices.batch) * indices.slots / length),
                    [&](Index begin, Index end) {
                      RowAdder adder(width);
                      for (Index token = begin; token < end; ++token) {
                        adder.start_sum();
                        for (Index sample = 0; sample < indices.batch; ++sample)
                          add_slots(adder, sample, token);
                        adder.write_sum(grad_position[token]);
                      }
                    });
  }
}

}  // namespace tilefuse::TILEFUSE_ISA

TILEFUSE_REGISTER_KERNEL(gather_tokens_forward);
TILEFUSE_REGISTER_KERNEL(gather_tokens_backward);
