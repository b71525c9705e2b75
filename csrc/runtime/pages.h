// Large allocations. malloc maps each one anew, and the OS takes as long to zero the pages as a memory-bound
// kernel takes to run. So these blocks use huge pages, and a few are cached for the next step.
#pragma once

#include <cstddef>

namespace tilefuse {

constexpr std::size_t kHugePage = std::size_t{2} << 20;

struct Pages {
  void* data;
  std::size_t bytes;
};

// At least this many bytes, uninitialised.
Pages acquire_pages(std::size_t bytes);

// Caches the pages if they fit the limit. The OS may still reclaim them under memory pressure (MADV_FREE).
void release_pages(Pages pages);

// Sets the cache's size limit, frees the oldest blocks beyond it, and returns the previous limit.
std::size_t set_page_cache_limit(std::size_t max_bytes);

// Asks Linux to back this range with huge pages. Does nothing elsewhere.
void advise_huge_pages(void* data, std::size_t bytes);

}  // namespace tilefuse
