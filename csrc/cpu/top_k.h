// A running top-k for many targets, in one pass over the scores.
#pragma once

#include <cmath>
#include <stdexcept>

#include "cpu/simd.h"
#include "runtime/memory.h"

namespace tilefuse::TILEFUSE_ISA {

// A score and its candidate's index, packed in one sortable key. A greater key is better: NaN first, then the
// higher score, then the lower index.
struct Match {
  std::uint64_t key;

  static constexpr Match none() { return {0}; }

  static Match of(float score, Index candidate) {
    std::uint32_t bits;
    score += 0.0f;  // -0 ties with 0
    std::memcpy(&bits, &score, sizeof bits);
    bits = score != score ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
    return {std::uint64_t{bits} << 32 | std::uint32_t(~candidate)};
  }

  static void check_candidate_count(Index candidates) {
    if (candidates >> 32) throw std::length_error("a search takes fewer than 2^32 candidates");
  }

  Index candidate() const { return std::uint32_t(~key); }

  // NaN for none().
  float score() const {
    const std::uint32_t ordered = key >> 32, bits = ordered >> 31 ? ordered ^ 1u << 31 : ~ordered;
    float score;
    std::memcpy(&score, &bits, sizeof score);
    return score;
  }
};

class TopK {
 public:
  static constexpr Index kGroup = 64;  // targets per bit mask

  TopK(Scratch& scratch, Index targets, Index k)
      : k_(k), heaps_(scratch.alloc<Match>(targets * k)), worst_(scratch.alloc(round_up(targets, kGroup))) {}

  void start(Index targets) {
    fill(heaps_, targets * k_, Match::none());
    fill(worst_, round_up(targets, kGroup), Match::none().score());
  }

  // Pushes a candidate, with scores `scale * scores`, to each target in [first, first + kGroup) whose bit is
  // set in `allowed`. Candidates must come in increasing order.
  void push(Index candidate, const float* scores, float scale, Index first, std::uint64_t allowed) {
    std::uint64_t hits = 0;
    for (Index j = 0; j < kGroup; j += kLanes)
      hits |= greater_or_nan_mask(load(scores + j) * scale, load(worst_ + first + j)) << j;
    for (hits &= allowed; hits; hits &= hits - 1) {
      const Index j = __builtin_ctzll(hits);
      push(first + j, Match::of(scores[j] * scale, candidate));
    }
  }

  void push(Index target, Match match) {
    Match* heap = heaps_ + target * k_;
    if (match.key <= heap[0].key) return;
    replace_worst(heap, k_, match);
    worst_[target] = heap[0].score();
  }

  // A target's k matches, best first, padded with none(). This destroys its heap: push no more to it.
  const Match* sorted(Index target) {
    Match* heap = heaps_ + target * k_;
    for (Index size = k_ - 1; size > 0; --size) {
      const Match worst = heap[0];
      replace_worst(heap, size, heap[size]);
      heap[size] = worst;
    }
    return heap;
  }

 private:
  static void replace_worst(Match* heap, Index size, Match match) {
    Index at = 0;
    for (Index child = 1; child < size; at = child, child = 2 * at + 1) {
      child += child + 1 < size && heap[child + 1].key < heap[child].key;
      if (match.key <= heap[child].key) break;
      heap[at] = heap[child];
    }
    heap[at] = match;
  }

  const Index k_;
  Match* const heaps_;  // (targets, k): min-heaps
  float* const worst_;
};

// A mask of bits [begin, end), clipped to [0, 64).
constexpr std::uint64_t bit_range(Index begin, Index end) {
  begin = max<Index>(begin, 0), end = min<Index>(end, 64);
  return begin < end ? ~std::uint64_t{0} >> (64 - (end - begin)) << begin : 0;
}

}  // namespace tilefuse::TILEFUSE_ISA
