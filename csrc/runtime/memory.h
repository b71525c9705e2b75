// Scratch memory. A page fault costs more than filling the page, so each thread caches small blocks for the
// next call. Large blocks come from pages.h.
#pragma once

#include <cstddef>

#include "array.h"

namespace tilefuse {

// An arena of uninitialised, cache-line-aligned memory, which its destructor frees.
class Scratch {
 public:
  struct Block;

  Scratch() = default;
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  template <typename T = float>
  T* alloc(Index count) {
    return static_cast<T*>(alloc_bytes(count * sizeof(T)));
  }

  template <typename T = float>
  T* filled(Index count, T value) {
    T* data = alloc<T>(count);
    for (Index i = 0; i < count; ++i) data[i] = value;
    return data;
  }

 private:
  void* alloc_bytes(std::size_t bytes);

  Block* blocks_ = nullptr;
};

}  // namespace tilefuse
