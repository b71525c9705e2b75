#include "cpu/token_indices.h"

#include <cstdio>
#include <stdexcept>

namespace tilefuse::TILEFUSE_ISA {
namespace {

[[noreturn]] void throw_bad_index(const char* problem, long long sample, long long slot, long long token,
                                  long long length) {
  char message[200];
  std::snprintf(message, sizeof message, "keep[%lld, %lld] is %lld, %s a sequence of %lld", sample, slot,
                token, problem, length);
  throw std::out_of_range(message);
}

}  // namespace

TokenIndices::TokenIndices(const Array& keep, Index length, Repeats repeats)
    : batch(keep.size[0]),
      slots(keep.size[1]),
      length(length),
      tokens_(scratch_.alloc<Index>(batch * slots)),
      first_slots_(scratch_.filled(batch * length, kNone)),
      next_slots_(scratch_.alloc<Index>(batch * slots)) {
  for (Index sample = 0; sample < batch; ++sample) {
    for (Index slot = slots - 1; slot >= 0; --slot) {
      const Index token = keep.at<Index>(sample, slot);
      if (token < 0 || token >= length) throw_bad_index("outside", sample, slot, token, length);
      Index& first = first_slots_[sample * length + token];
      if (first != kNone && repeats == Repeats::kForbidden)
        throw_bad_index("a repeated index into", sample, slot, token, length);
      tokens_[sample * slots + slot] = token;
      next_slots_[sample * slots + slot] = first;
      first = slot;
    }
  }
}

}  // namespace tilefuse::TILEFUSE_ISA
