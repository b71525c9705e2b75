#include "runtime/memory.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <new>

namespace tilefuse {

// The header of an allocation, followed by 2^size_class bytes if it is small enough to keep.
struct alignas(64) Scratch::Block {
  Block* next;
  int size_class;
};

namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;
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

Scratch::Block* allocate(std::size_t bytes) {
  const std::size_t total = sizeof(Scratch::Block) + bytes;
  const bool huge = bytes > kHugePage;
  void* data = nullptr;
  if (posix_memalign(&data, huge ? kHugePage : alignof(Scratch::Block), total)) throw std::bad_alloc();
  if (huge) advise_huge_pages(data, total);
#ifdef TILEFUSE_SANITIZE
  std::memset(data, 0xff, total);  // NaN, so that a read of what was never written shows
#endif
  return static_cast<Scratch::Block*>(data);
}

}  // namespace

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const auto begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const auto end = (address + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

void* Scratch::take_bytes(std::size_t bytes) {
  int size_class = 6;
  while (size_class < kKeptClasses && (std::size_t{1} << size_class) < bytes) ++size_class;
  Block* block;
  if (size_class >= kKeptClasses) {
    block = allocate(bytes);
  } else if ((block = kept.by_class[size_class])) {
    kept.by_class[size_class] = block->next;
    kept.bytes -= std::size_t{1} << size_class;
  } else {
    block = allocate(std::size_t{1} << size_class);
  }
  *block = {blocks_, size_class};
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
    } else {
      std::free(block);
    }
  }
}

}  // namespace tilefuse
