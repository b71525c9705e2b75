// Working memory. A page's first touch costs more than filling it, so each thread keeps small blocks for
// the next call. Large ones are Pages.
#pragma once

#include <cstddef>

#include "array.h"

namespace tilefuse {

// Hands out uninitialised memory, aligned to a cache line, which lasts as long as the Scratch does.
class Scratch {
 public:
  struct Block;

  Scratch() = default;
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  template <typename T = float>
  T* take(Index count) {
    return static_cast<T*>(take_bytes(count * sizeof(T)));
  }

  template <typename T = float>
  T* filled(Index count, T value) {
    T* data = take<T>(count);
    for (Index i = 0; i < count; ++i) data[i] = value;
    return data;
  }

 private:
  void* take_bytes(std::size_t bytes);

  Block* blocks_ = nullptr;
};

}  // namespace tilefuse
