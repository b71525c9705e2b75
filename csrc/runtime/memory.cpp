#include "runtime/memory.h"

#include <cstdlib>
#include <cstring>
#include <new>

#include "runtime/pages.h"

namespace tilefuse {

// The header of an allocation. A block that is small enough to cache has 2^size_class bytes after it.
struct alignas(64) Scratch::Block {
  Block* next;
  int size_class;
  std::size_t page_bytes;  // 0 unless it came from acquire_pages
};

namespace {

#ifdef TILEFUSE_SANITIZE
constexpr int kCachedClasses = 0;  // exact sizes and no reuse, so that the sanitizer sees every overrun
#else
constexpr int kCachedClasses = 22;
#endif
constexpr std::size_t kMaxCachedBytes = std::size_t{8} << 20;  // per thread

struct BlockCache {
  Scratch::Block* by_class[kCachedClasses + 1] = {};
  std::size_t bytes = 0;

  ~BlockCache() {
    for (Scratch::Block* block : by_class) {
      while (block) {
        Scratch::Block* next = block->next;
        std::free(block);
        block = next;
      }
    }
  }
};

thread_local BlockCache cache;

Scratch::Block* allocate(std::size_t bytes, int size_class) {
  const std::size_t total = sizeof(Scratch::Block) + bytes;
#ifndef TILEFUSE_SANITIZE
  if (size_class == kCachedClasses) {
    const Pages pages = acquire_pages(total);
    return new (pages.data) Scratch::Block{nullptr, size_class, pages.bytes};
  }
#endif
  void* data = nullptr;
  if (posix_memalign(&data, alignof(Scratch::Block), total)) throw std::bad_alloc();
#ifdef TILEFUSE_SANITIZE
  std::memset(data, 0xff, total);  // NaN, to expose reads of uninitialised memory
#endif
  return new (data) Scratch::Block{nullptr, size_class, 0};
}

}  // namespace

void* Scratch::alloc_bytes(std::size_t bytes) {
  int size_class = 6;
  while (size_class < kCachedClasses && (std::size_t{1} << size_class) < bytes) ++size_class;
  Block* block;
  if (size_class >= kCachedClasses) {
    block = allocate(bytes, size_class);
  } else if ((block = cache.by_class[size_class])) {
    cache.by_class[size_class] = block->next;
    cache.bytes -= std::size_t{1} << size_class;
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
    if (block->size_class < kCachedClasses && cache.bytes + bytes <= kMaxCachedBytes) {
      block->next = cache.by_class[block->size_class];
      cache.by_class[block->size_class] = block;
      cache.bytes += bytes;
    } else if (block->page_bytes) {
      release_pages({block, block->page_bytes});
    } else {
      std::free(block);
    }
  }
}

}  // namespace tilefuse
