#include "runtime/memory.h"

#include <cstdlib>
#include <cstring>
#include <new>

#include "runtime/pages.h"

namespace tilefuse {

// The header of an allocation, followed by 2^size_class bytes if it is small enough to keep.
struct alignas(64) Scratch::Block {
  Block* next;
  int size_class;
  std::size_t page_bytes;  // 0 unless it is Pages
};

namespace {

#ifdef TILEFUSE_SANITIZE
constexpr int kKeptClasses = 0;  // exact sizes and no reuse, so that the sanitizer sees every overrun
#else
constexpr int kKeptClasses = 22;
#endif
constexpr std::size_t kMostKeptBytes = std::size_t{8} << 20;  // by each thread

struct KeptBlocks {
  Scratch::Block* by_class[kKeptClasses + 1] = {};
  std::size_t bytes = 0;

  ~KeptBlocks() {
    for (Scratch::Block* block : by_class) {
      while (block) {
        Scratch::Block* next = block->next;
        std::free(block);
        block = next;
      }
    }
  }
};

thread_local KeptBlocks kept;

Scratch::Block* allocate(std::size_t bytes, int size_class) {
  const std::size_t total = sizeof(Scratch::Block) + bytes;
#ifndef TILEFUSE_SANITIZE
  if (size_class == kKeptClasses) {
    const Pages pages = take_pages(total);
    return new (pages.data) Scratch::Block{nullptr, size_class, pages.bytes};
  }
#endif
  void* data = nullptr;
  if (posix_memalign(&data, alignof(Scratch::Block), total)) throw std::bad_alloc();
#ifdef TILEFUSE_SANITIZE
  std::memset(data, 0xff, total);  // NaN, so that a read of what was never written shows
#endif
  return new (data) Scratch::Block{nullptr, size_class, 0};
}

}  // namespace

void* Scratch::take_bytes(std::size_t bytes) {
  int size_class = 6;
  while (size_class < kKeptClasses && (std::size_t{1} << size_class) < bytes) ++size_class;
  Block* block;
  if (size_class >= kKeptClasses) {
    block = allocate(bytes, size_class);
  } else if ((block = kept.by_class[size_class])) {
    kept.by_class[size_class] = block->next;
    kept.bytes -= std::size_t{1} << size_class;
  } else {
    block = allocate(std::size_t{1} << size_class, size_class);
  }
  block->next = blocks_;
  blocks_ = block;
  return block + 1;
}

Scratch::~Scratch() {
  while (Block* block = blocks_) {
    blocks_ = block->next;
    const std::size_t bytes = std::size_t{1} << block->size_class;
    if (block->size_class < kKeptClasses && kept.bytes + bytes <= kMostKeptBytes) {
      block->next = kept.by_class[block->size_class];
      kept.by_class[block->size_class] = block;
      kept.bytes += bytes;
    } else if (block->page_bytes) {
      return_pages({block, block->page_bytes});
    } else {
      std::free(block);
    }
  }
}

}  // namespace tilefuse
