// AVX-512 BF16's dot product of bfloat16 pairs. A pair is as wide as a float, so gemm's blocking serves both.
// The two instructions are inline assembly, so that no other code is compiled with -mavx512bf16.
#pragma once

#include "cpu/rows.h"

#if defined(TILEFUSE_X86_CALL) && TILEFUSE_LANES == 16
#define TILEFUSE_HAS_PAIRS

namespace tilefuse::TILEFUSE_ISA {

struct BFloat16Pairs {
  // AMD CPUs issue two of these per cycle, as many as FMAs. No gain has been measured on Intel CPUs.
  static bool are_faster() { return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16"); }

  static Vec broadcast(const float* pair) { return _mm512_set1_ps(*pair); }

  static Vec multiply_add(Vec a, Vec b, Vec c) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
  }
};

// Whether the matrix's memory can be read as pairs of columns without a copy.
inline bool is_stored_as_pairs(const Array& matrix) {
  const bool even = (matrix.size[1] | matrix.stride[0] | std::uintptr_t(matrix.data) / 2) % 2 == 0;
  return matrix.dtype == DType::kBFloat16 && matrix.stride[1] == 1 && even;
}

// The maximum number of a row's entries that are paired in one call.
constexpr Index kMaxPairedColumns = 512;

// Loads n <= 32 entries as bfloat16, rounded to nearest and zero-padded.
inline __m512i load_bfloat16s(const float* in, Index n) {
  const Vec first = n >= kLanes ? load(in) : load_first(in, n);
  const Vec second = n > kLanes ? load_first(in + kLanes, n - kLanes) : Vec{};
  __m512i both;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first), "v"(second));
  return both;
}
inline __m512i load_bfloat16s(const std::uint16_t* in, Index n) {
  return _mm512_maskz_loadu_epi16((std::uint64_t{1} << n) - 1, in);
}

// Calls use(row), where row(i, buffer) returns row i as contiguous bfloat16s or floats.
template <typename Use>
inline void with_row_reader(const Array& matrix, const Use& use) {
  const Index stride = matrix.stride[0];
  if (matrix.stride[1] == 1 && matrix.dtype == DType::kBFloat16) {
    use([stride, data = matrix.as<std::uint16_t>()](Index i, float*) { return data + i * stride; });
  } else if (is_float_row(matrix[0])) {
    use([stride, data = matrix.as<float>()](Index i, float*) { return data + i * stride; });
  } else {
    use([&](Index i, float* buffer) { return read_row(matrix[i], buffer); });
  }
}

// out[i][j] = (in[i][2j], in[i][2j + 1]). An odd last column is paired with 0.
inline void pair_columns(const Array& in, float* out, Index out_stride) {
  const Index rows = in.size[0], whole = in.size[1] / 32 * 32, tail = in.size[1] - whole;
  with_row_reader(in, [=](auto row) {
    float buffer[kMaxPairedColumns];
    for (Index i = 0; i < rows; ++i) {
      const auto* entries = row(i, buffer);
      float* const pairs = out + i * out_stride;
      for (Index j = 0; j < whole; j += 32) store(pairs + j / 2, (Vec)load_bfloat16s(entries + j, 32));
      if (tail) store(pairs + whole / 2, (Vec)load_bfloat16s(entries + whole, tail));
    }
  });
}

// out[i][j] = (in[2i][j], in[2i + 1][j]), zero-padded to whole vectors. An odd last row is paired with 0.
inline void pair_rows(const Array& in, float* out, Index out_stride) {
  const Index rows = in.size[0], whole = in.size[1] / 32 * 32, tail = in.size[1] - whole;
  VecBits zip;
  for (std::uint32_t lane = 0; lane < kLanes; ++lane) zip[lane] = lane | (lane + 32) << 16;
  const __m512i low = (__m512i)zip, high = (__m512i)(zip + 0x100010);
  with_row_reader(in, [=](auto row) {
    float buffers[2][kMaxPairedColumns];
    for (Index i = 0; i < rows; i += 2) {
      const auto *even = row(i, buffers[0]), *odd = i + 1 < rows ? row(i + 1, buffers[1]) : nullptr;
      float* const pairs = out + i / 2 * out_stride;
      const auto write = [&](Index j, Index n) {
        const __m512i first = load_bfloat16s(even + j, n),
                      second = odd ? load_bfloat16s(odd + j, n) : __m512i{};
        store(pairs + j, (Vec)_mm512_permutex2var_epi16(first, low, second));
        if (n > kLanes) store(pairs + j + kLanes, (Vec)_mm512_permutex2var_epi16(first, high, second));
      };
      for (Index j = 0; j < whole; j += 32) write(j, 32);
      if (tail) write(whole, tail);
    }
  });
}

}  // namespace tilefuse::TILEFUSE_ISA
#endif
