// The order in which the tiles of a symmetric matrix are visited.
#pragma once

#include "cpu/simd.h"

namespace tilefuse::TILEFUSE_ISA {

// A round-robin tournament of blocks. Every block is in exactly one tile per round, so concurrent tiles
// seldom share rows, and a tile's round is its turn in the ReductionOrder of both its blocks.
class PairSchedule {
 public:
  struct Tile {
    Index row_block, column_block, round;
  };

  // There are two sides of `per_side` blocks. With `cross_only`, a block is paired only with the other
  // side's.
  PairSchedule(Index per_side, bool cross_only) : per_side_(per_side), cross_only_(cross_only) {}

  Index tiles() const { return cross_only_ ? per_side_ * per_side_ : per_side_ * (2 * per_side_ + 1); }

  Tile operator[](Index task) const {
    const Index round = task / per_side_, position = task % per_side_;
    if (cross_only_) return {position, per_side_ + (position + round) % per_side_, round};
    // The circle method: the last block is fixed and the others rotate. The cheaper diagonal tiles come last.
    const Index circle = 2 * per_side_ - 1;
    if (round >= circle) return {task - circle * per_side_, task - circle * per_side_, circle};
    return {(round + position) % circle, position ? (round + circle - position) % circle : circle, round};
  }

 private:
  Index per_side_;
  bool cross_only_;
};

}  // namespace tilefuse::TILEFUSE_ISA
