// Not a registered kernel: module.cpp binds it by hand, because it first checks and flattens the tensors.
#pragma once

#include <vector>

#include "array.h"

namespace tilefuse::TILEFUSE_ISA {

// average += weight * (parameter - average), for pairs of contiguous 1-D arrays.
void ema_update(const std::vector<Array>& averages, const std::vector<Array>& parameters, float weight);

}  // namespace tilefuse::TILEFUSE_ISA
