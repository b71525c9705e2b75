#include "runtime/pages.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <new>
#include <thread>

namespace tilefuse {
namespace {

constexpr int kMaxBlocks = 16;

std::mutex lock;
Pages cached[kMaxBlocks + 1];  // oldest first
int count = 0;
std::size_t cached_bytes = 0, max_cached_bytes = 0;

// Gives up after a few tries, and the caller then bypasses the cache: after a fork the lock may never be
// released.
std::unique_lock<std::mutex> try_lock_briefly() {
  std::unique_lock held(lock, std::try_to_lock);
  for (int tries = 0; !held && tries < 100; ++tries) {
    std::this_thread::yield();
    (void)held.try_lock();
  }
  return held;
}

std::uintptr_t round_up(std::uintptr_t n) { return (n + kHugePage - 1) / kHugePage * kHugePage; }

Pages map(std::size_t bytes) {
  void* data = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  const std::size_t before = round_up(std::uintptr_t(data)) - std::uintptr_t(data);
  char* aligned = static_cast<char*>(data) + before;
  if (before) munmap(data, before);
  munmap(aligned + bytes, kHugePage - before);
  advise_huge_pages(aligned, bytes);
  return {aligned, bytes};
}

void unmap(Pages pages) { munmap(pages.data, pages.bytes); }

Pages remove(int i) {
  const Pages pages = cached[i];
  std::copy(cached + i + 1, cached + count, cached + i);
  --count;
  cached_bytes -= pages.bytes;
  return pages;
}

void trim() {
  while (count > kMaxBlocks || cached_bytes > max_cached_bytes) unmap(remove(0));
}

}  // namespace

Pages acquire_pages(std::size_t bytes) {
  bytes = round_up(bytes);
  if (const auto held = try_lock_briefly()) {
    int best = -1;
    for (int i = 0; i < count; ++i) {
      const bool fits = cached[i].bytes >= bytes && cached[i].bytes <= bytes + bytes / 2;
      if (fits && (best < 0 || cached[i].bytes <= cached[best].bytes)) best = i;
    }
    if (best >= 0) return remove(best);
    // Free the slightly smaller blocks, whose requests the new one can serve. Sizes may vary between steps.
    for (int i = count - 1; i >= 0; --i) {
      if (cached[i].bytes < bytes && bytes <= cached[i].bytes + cached[i].bytes / 2) unmap(remove(i));
    }
  }
  return map(bytes);
}

void release_pages(Pages pages) {
#ifdef MADV_FREE
  madvise(pages.data, pages.bytes, MADV_FREE);
#endif
  const auto held = try_lock_briefly();
  if (!held || pages.bytes > max_cached_bytes) return unmap(pages);
  cached[count++] = pages;
  cached_bytes += pages.bytes;
  trim();
}

std::size_t set_page_cache_limit(std::size_t max_bytes) {
  const std::lock_guard held(lock);
  std::swap(max_bytes, max_cached_bytes);
  trim();
  return max_bytes;
}

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  const auto begin = round_up(std::uintptr_t(data)),
             end = (std::uintptr_t(data) + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace tilefuse
