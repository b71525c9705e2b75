// The token indices `keep` (B, K): visible token j, or slot j, is token keep[b, j] of the sequence.
#pragma once

#include "array.h"
#include "runtime/memory.h"

namespace tilefuse::TILEFUSE_ISA {

// A validated copy of `keep`, and its inverse.
class TokenIndices {
 public:
  static constexpr Index kNone = -1;
  enum class Repeats { kAllowed, kForbidden };

  // Throws std::out_of_range for an index outside [0, length), or for a repeat if repeats are forbidden.
  TokenIndices(const Array& keep, Index length, Repeats repeats);

  // keep[sample, slot]
  Index token(Index sample, Index slot) const { return tokens_[sample * slots + slot]; }

  // The slots that hold a token form a linked list, which ends with kNone.
  Index first_slot(Index sample, Index token) const { return first_slots_[sample * length + token]; }
  Index next_slot(Index sample, Index slot) const { return next_slots_[sample * slots + slot]; }

  // If a sample fits in L1, it is faster to fill it whole and overwrite the visible tokens than to branch on
  // every token.
  bool sample_fits_l1(Index width) const { return length * width <= 4096; }

  const Index batch, slots, length;

 private:
  Scratch scratch_;
  Index *const tokens_, *const first_slots_, *const next_slots_;
};

}  // namespace tilefuse::TILEFUSE_ISA
