// The kept patches as the rows of a matrix, then one product.
#include "cpu/keep.h"
#include "cpu/kernels.h"
#include "cpu/patches.h"
#include "cpu/row_sum.h"
#include "runtime/threads.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

void gather(const Patches& patches, const Keep& keep, const Array& out) {
  parallel_ranges(keep.batch * keep.kept, kMoveCost * patches.size, [&](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) {
      const Index sample = row / keep.kept, k = row % keep.kept;
      const Array next = patches(sample, keep.place(sample, min(k + 1, keep.kept - 1)));
      patches.load_planes(patches(sample, keep.place(sample, k)), next, &out.at<float>(row));
    }
  });
}

Index patch_count(const Array& images, Index side) { return images.size[2] / side * (images.size[3] / side); }

}  // namespace

void gather_patches(Array images, Array indices, Index patch_size, Array patches) {
  gather(Patches(images, patch_size), Keep(indices, patch_count(images, patch_size), Keep::Repeats::kAllowed),
         patches);
}

void embed_visible_forward(Array images, Array weight, Array bias, Array position, Array indices,
                           Index patch_size, Array tokens) {
  const Keep keep(indices, patch_count(images, patch_size), Keep::Repeats::kAllowed);
  const Patches patches(images, patch_size);
  const Index rows = tokens.size[0], width = tokens.size[1], stride = row_stride_for(patches.size);
  Scratch scratch;
  const Array kept = Array::matrix(scratch.take(rows * stride), rows, patches.size, stride);
  gather(patches, keep, kept);

  if (bias || position) {
    parallel_ranges(rows, kMoveCost * width, [&](Index begin, Index end) {
      RowAdder adder(width);
      for (Index row = begin; row < end; ++row) {
        const Array place = position[keep.place(row / keep.kept, row % keep.kept)];
        adder.write(bias ? bias : place, bias ? place : Array{}, tokens[row]);
      }
    });
  }
  matmul(kept, weight.transposed(), bias || position, tokens);
}

}  // namespace tilefuse::TILEFUSE_ISA
