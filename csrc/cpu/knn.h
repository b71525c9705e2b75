// Nearest neighbours by cosine similarity.
#pragma once

#include "array.h"

namespace tilefuse::TILEFUSE_ISA {

// queries (Q, D); bank (N, D); cosines (Q, k), float32 or empty; indices (Q, k). Each row is divided by
// max(norm, min_norm). If self_start >= 0, query i is bank row self_start + i, and does not match itself.
void knn(Array queries, Array bank, Index self_start, float min_norm, Array cosines, Array indices);

}  // namespace tilefuse::TILEFUSE_ISA
