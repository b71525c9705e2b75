// The order in which the tiles of a symmetric matrix are visited.
#pragma once

#include "cpu/simd.h"

namespace tilefuse::TILEFUSE_ISA {

// Pairs of blocks in rounds, as in a tournament: every block is in exactly one tile of each round, so tiles
// that run at the same time seldom share rows, and a tile's round is its turn at both blocks' sums.
class PairSchedule {
 public:
  struct Tile {
    Index row_block, column_block, round;
  };

  // There are two sides of `side` blocks each. With `across`, a block meets only the other side's.
  PairSchedule(Index side, bool across) : side_(side), across_(across) {}

  Index tiles() const { return across_ ? side_ * side_ : side_ * (2 * side_ + 1); }

  Tile operator[](Index ticket) const {
    const Index round = ticket / side_, seat = ticket % side_;
    if (across_) return {seat, side_ + (seat + round) % side_, round};
    // The last block sits still while the others circle. The diagonal's smaller tiles fill the end.
    const Index circle = 2 * side_ - 1;
    if (round >= circle) return {ticket - circle * side_, ticket - circle * side_, circle};
    return {(round + seat) % circle, seat ? (round + circle - seat) % circle : circle, round};
  }

 private:
  Index side_;
  bool across_;
};

}  // namespace tilefuse::TILEFUSE_ISA
