// Which tensors a kernel may read as they are, with no pass through torch's dispatcher. In C++, because in
// Python the questions cost as much as a small kernel.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "array.h"

namespace tilefuse {

// Whether every tensor among these arguments, or in a list or tuple among them, is plain: no subclass, and
// its values in memory as its strides say. With `constant`, none may require a gradient either.
bool all_plain(pybind11::handle arguments, bool constant);

// Each pair's memory as two rows. False unless all pairs are plain CPU floats of one shape that fill their
// memory in the same order, and no two of `first` start at the same place.
bool pair_up(const pybind11::list& first, const pybind11::list& second, std::vector<Array>& first_rows,
             std::vector<Array>& second_rows);

}  // namespace tilefuse
