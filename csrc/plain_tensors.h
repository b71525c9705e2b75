// Decides whether a kernel can read tensors directly, bypassing torch's dispatcher. In Python these checks
// would cost as much as a small kernel.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "array.h"

namespace tilefuse {

// Whether every tensor in `arguments`, which may nest lists and tuples, is plain: not a subclass, with real
// strided storage and no lazy negation. With `forbid_grad`, none may require a gradient either.
bool all_plain(pybind11::handle arguments, bool forbid_grad);

// Views each pair (first[i], second[i]) as two 1-D arrays. Returns false unless every pair is plain CPU
// floats with the same shape and dense layout, and the tensors of `first` have distinct data pointers.
bool flatten_pairs(const pybind11::list& first, const pybind11::list& second, std::vector<Array>& flat_first,
                   std::vector<Array>& flat_second);

}  // namespace tilefuse
