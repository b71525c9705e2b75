#include "cpu/keep.h"

#include <cstdio>
#include <stdexcept>

namespace tilefuse::TILEFUSE_ISA {
namespace {

[[noreturn]] void refuse(const char* fault, long long sample, long long k, long long place,
                         long long length) {
  char message[200];
  std::snprintf(message, sizeof message, "keep[%lld, %lld] is %lld, %s a sequence of %lld", sample, k, place,
                fault, length);
  throw std::out_of_range(message);
}

}  // namespace

Keep::Keep(const Array& keep, Index length, Repeats repeats)
    : batch(keep.size[0]),
      kept(keep.size[1]),
      length(length),
      places_(scratch_.take<Index>(batch * kept)),
      firsts_(scratch_.filled(batch * length, kNone)),
      nexts_(scratch_.take<Index>(batch * kept)) {
  for (Index sample = 0; sample < batch; ++sample) {
    for (Index k = kept - 1; k >= 0; --k) {
      const Index place = keep.at<Index>(sample, k);
      if (place < 0 || place >= length) refuse("outside", sample, k, place, length);
      Index& first = firsts_[sample * length + place];
      if (first != kNone && repeats == Repeats::kRefused)
        refuse("which repeats a place in", sample, k, place, length);
      places_[sample * kept + k] = place;
      nexts_[sample * kept + k] = first;
      first = k;
    }
  }
}

}  // namespace tilefuse::TILEFUSE_ISA
