// Gathers the visible patches into the rows of a matrix, and embeds them with one GEMM.
#include "cpu/matmul.h"
#include "cpu/patches.h"
#include "cpu/row_sum.h"
#include "cpu/token_indices.h"
#include "registry.h"
#include "runtime/threads.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

void gather(const Patches& patches, const TokenIndices& indices, const Array& out) {
  parallel_ranges(indices.batch * indices.slots, kMoveCost * patches.size, [&](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) {
      const Index sample = row / indices.slots, slot = row % indices.slots;
      const Array next = patches(sample, indices.token(sample, min(slot + 1, indices.slots - 1)));
      patches.load_planes(patches(sample, indices.token(sample, slot)), next, &out.at<float>(row));
    }
  });
}

Index patch_count(const Array& images, Index side) { return images.size[2] / side * (images.size[3] / side); }

}  // namespace

// images (B, C, H, W); keep (B, K); patches (B·K, C·P·P), float32.
void gather_patches(Array images, Array keep, Index patch_size, Array patches) {
  gather(Patches(images, patch_size),
         TokenIndices(keep, patch_count(images, patch_size), TokenIndices::Repeats::kAllowed), patches);
}

// images (B, C, H, W); weight (D, C·P·P); keep (B, K); tokens (B·K, D), float32.
void embed_visible_forward(Array images, Array weight, Array bias, Array position, Array keep,
                           Index patch_size, Array tokens) {
  const TokenIndices indices(keep, patch_count(images, patch_size), TokenIndices::Repeats::kAllowed);
  const Patches patches(images, patch_size);
  const Index rows = tokens.size[0], width = tokens.size[1], stride = row_stride_for(patches.size);
  Scratch scratch;
  const Array visible = Array::matrix(scratch.alloc(rows * stride), rows, patches.size, stride);
  gather(patches, indices, visible);

  if (bias || position) {
    parallel_ranges(rows, kMoveCost * width, [&](Index begin, Index end) {
      RowAdder adder(width);
      for (Index row = begin; row < end; ++row) {
        const Array position_row = position[indices.token(row / indices.slots, row % indices.slots)];
        adder.write(bias ? bias : position_row, bias ? position_row : Array{}, tokens[row]);
      }
    });
  }
  matmul(visible, weight.transposed(), bias || position, tokens);
}

}  // namespace tilefuse::TILEFUSE_ISA

TILEFUSE_REGISTER_KERNEL(gather_patches);
TILEFUSE_REGISTER_KERNEL(embed_visible_forward);
