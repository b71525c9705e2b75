// Large blocks of memory. The allocator maps each afresh, and the system's clearing of its pages then costs
// as much as a memory-bound kernel. So they ask for huge pages, and a few are kept for the next step.
#pragma once

#include <cstddef>

namespace tilefuse {

constexpr std::size_t kHugePage = std::size_t{2} << 20;

struct Pages {
  void* data;
  std::size_t bytes;
};

// At least this many bytes, uninitialised.
Pages take_pages(std::size_t bytes);

// The system may still reclaim pages that are kept, if it runs short.
void return_pages(Pages pages);

// Sets how many bytes may be kept, frees the oldest blocks beyond that, and returns the earlier limit.
std::size_t keep_pages(std::size_t most_bytes);

// Asks Linux to back this range with huge pages. Does nothing elsewhere.
void advise_huge_pages(void* data, std::size_t bytes);

}  // namespace tilefuse
