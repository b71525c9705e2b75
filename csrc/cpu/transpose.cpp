#include "cpu/rows.h"

namespace tilefuse::TILEFUSE_ISA {

#if defined(TILEFUSE_X86_CALL) && TILEFUSE_LANES == 16
namespace {

// Transposes a 16 × 16 block by four perfect shuffles. Entries outside m × n are masked.
[[gnu::always_inline]] inline void transpose_square(const float* in, Index in_stride, Index m, Index n,
                                                    float* out, Index out_stride) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
  Vec rows[16], zipped[16];
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i) rows[i] = i < m ? load_first(in + i * in_stride, n) : Vec{};
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      zipped[2 * i] = _mm512_permutex2var_ps(rows[i], low, rows[i + 8]);
      zipped[2 * i + 1] = _mm512_permutex2var_ps(rows[i], high, rows[i + 8]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) rows[i] = zipped[i];
  }
#pragma GCC unroll 16
  for (int j = 0; j < 16; ++j) {
    if (j < n) store_first(out + j * out_stride, rows[j], m);
  }
}

}  // namespace

void transpose(const float* in, Index in_stride, Index rows, Index columns, float* out, Index out_stride) {
  for (Index i = 0; i < rows; i += 16) {
    for (Index j = 0; j < columns; j += 16) {
      const float* from = in + i * in_stride + j;
      float* to = out + j * out_stride + i;
      if (i + 16 <= rows && j + 16 <= columns) {
        transpose_square(from, in_stride, 16, 16, to, out_stride);
      } else {
        transpose_square(from, in_stride, min<Index>(16, rows - i), min<Index>(16, columns - j), to,
                         out_stride);
      }
    }
  }
}

#else
namespace {

using Float4 = float __attribute__((vector_size(16)));

inline void transpose_4x4(const float* in, Index in_stride, float* out, Index out_stride) {
  Float4 r[4];
  for (Index i = 0; i < 4; ++i) std::memcpy(&r[i], in + i * in_stride, sizeof(Float4));
  const Float4 low01 = shuffle<0, 4, 1, 5>(r[0], r[1]), high01 = shuffle<2, 6, 3, 7>(r[0], r[1]);
  const Float4 low23 = shuffle<0, 4, 1, 5>(r[2], r[3]), high23 = shuffle<2, 6, 3, 7>(r[2], r[3]);
  const Float4 columns[4] = {shuffle<0, 1, 4, 5>(low01, low23), shuffle<2, 3, 6, 7>(low01, low23),
                             shuffle<0, 1, 4, 5>(high01, high23), shuffle<2, 3, 6, 7>(high01, high23)};
  for (Index j = 0; j < 4; ++j) std::memcpy(out + j * out_stride, &columns[j], sizeof(Float4));
}

}  // namespace

void transpose(const float* in, Index in_stride, Index rows, Index columns, float* out, Index out_stride) {
  const Index whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
  for (Index i = 0; i < whole_rows; i += 4) {
    for (Index j = 0; j < whole_columns; j += 4) {
      transpose_4x4(in + i * in_stride + j, in_stride, out + j * out_stride + i, out_stride);
    }
  }
  for (Index i = 0; i < rows; ++i) {
    for (Index j = i < whole_rows ? whole_columns : 0; j < columns; ++j)
      out[j * out_stride + i] = in[i * in_stride + j];
  }
}

#endif

}  // namespace tilefuse::TILEFUSE_ISA
