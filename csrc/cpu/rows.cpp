#include "cpu/rows.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

using Half = std::uint16_t;
using VecHalf = Half __attribute__((vector_size(2 * kLanes)));

// Intrinsics, because GCC would convert the two halves of the vector separately.
#if defined(TILEFUSE_X86_CALL) && TILEFUSE_LANES == 16
inline VecBits widen(VecHalf halves) { return (VecBits)_mm512_cvtepu16_epi32((__m256i)halves); }
inline VecHalf narrow(VecBits bits) { return (VecHalf)_mm512_cvtepi32_epi16((__m512i)bits); }
#elif defined(TILEFUSE_X86_CALL)
inline VecBits widen(VecHalf halves) { return (VecBits)_mm256_cvtepu16_epi32((__m128i)halves); }
inline VecHalf narrow(VecBits bits) {
  const __m256i all = (__m256i)bits;
  return (VecHalf)_mm_packus_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
}
#else
inline VecBits widen(VecHalf halves) { return __builtin_convertvector(halves, VecBits); }
inline VecHalf narrow(VecBits bits) { return __builtin_convertvector(bits, VecHalf); }
#endif

// load_first and store_first for n < kLanes 16-bit values.
#if defined(TILEFUSE_X86_CALL) && TILEFUSE_LANES == 16
inline VecHalf load_first_halves(const Half* in, Index n) {
  return (VecHalf)_mm256_maskz_loadu_epi16((1u << n) - 1, in);
}
inline void store_first_halves(Half* out, VecHalf halves, Index n) {
  _mm256_mask_storeu_epi16(out, (1u << n) - 1, (__m256i)halves);
}
#else
inline VecHalf load_first_halves(const Half* in, Index n) {
  VecHalf halves;
  for (Index lane = 0; lane < kLanes; ++lane) halves[lane] = lane < n ? in[lane] : 0;
  return halves;
}
inline void store_first_halves(Half* out, VecHalf halves, Index n) {
  for (Index lane = 0; lane < kLanes; ++lane) {
    if (lane < n) out[lane] = halves[lane];
  }
}
#endif

inline Vec from_bfloat16(VecHalf halves) { return (Vec)(widen(halves) << 16); }

inline VecHalf to_bfloat16(Vec v) {
  const VecBits bits = (VecBits)v;
  const VecBits nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return narrow(v == v ? nearest_even : VecBits{} + 0x7fc0);
}

#if defined(TILEFUSE_X86_CALL)
using PackedVecHalf = long long __attribute__((vector_size(2 * kLanes)));
inline Vec from_float16(VecHalf halves) { return TILEFUSE_X86_CALL(cvtph_ps)((PackedVecHalf)halves); }
inline VecHalf to_float16(Vec v) {
  return (VecHalf)TILEFUSE_X86_CALL(cvtps_ph)(v, _MM_FROUND_TO_NEAREST_INT);
}
#elif defined(__aarch64__)
inline Vec from_float16(VecHalf halves) { return vcvt_f32_f16((float16x4_t)halves); }
inline VecHalf to_float16(Vec v) { return (VecHalf)vcvt_f16_f32(v); }
#else
constexpr std::uint32_t kRebias = (127 - 15) << 23;

// A subnormal float16 with significand m is m·2^-24, the amount by which 0.5f grows when m is added to its
// bits.
inline Vec from_float16(VecHalf halves) {
  const VecBits bits = widen(halves), magnitude = bits & 0x7fff;
  VecBits result = (magnitude << 13) + kRebias;
  result = magnitude >= 0x7c00 ? result + kRebias : result;
  result = magnitude < 0x0400 ? (VecBits)((Vec)(magnitude + 0x3f000000) - 0.5f) : result;
  return (Vec)(result | (bits & 0x8000) << 16);
}

inline VecHalf to_float16(Vec v) {
  const VecBits magnitude = (VecBits)v & 0x7fffffff;
  VecBits result = (magnitude - kRebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  result = (Vec)magnitude < 0x1p-14f ? (VecBits)((Vec)magnitude + 0.5f) - 0x3f000000 : result;
  result = (Vec)magnitude >= 65520.0f ? VecBits{} + 0x7c00 : result;
  result = v == v ? result : VecBits{} + 0x7e00;
  return narrow(result | ((VecBits)v >> 16 & 0x8000));
}
#endif

// Calls whole(j) for vectors that cover [0, n); the last may overlap. If n < kLanes, calls partial().
template <typename Whole, typename Partial>
[[gnu::always_inline]] inline void for_each_vector(Index n, const Whole& whole, const Partial& partial) {
  if (n < kLanes) return partial();
  for (Index j = 0; j < n - kLanes; j += kLanes) whole(j);
  whole(n - kLanes);
}

template <Vec (*convert)(VecHalf)>
void load_halves(const Array& matrix, float* out, Index stride) {
  const Index n = matrix.size[1], step = matrix.stride[1], in_stride = matrix.stride[0];
  const Half* in = matrix.as<Half>();
  for (Index rows = matrix.size[0]; rows > 0; --rows, in += in_stride, out += stride) {
    VecHalf halves = {};
    if (step == 1) {
      const auto whole = [&](Index j) {
        std::memcpy(&halves, in + j, sizeof halves);
        store(out + j, convert(halves));
      };
      for_each_vector(n, whole, [&] { store_first(out, convert(load_first_halves(in, n)), n); });
    }
    for (Index j = 0; step != 1 && j < n; j += kLanes) {
      const Index count = min(kLanes, n - j);
      for (Index lane = 0; lane < count; ++lane) halves[lane] = in[(j + lane) * step];
      store_first(out + j, convert(halves), count);
    }
  }
}

void load_floats(const Array& matrix, float* out, Index stride) {
  const Index n = matrix.size[1], step = matrix.stride[1], in_stride = matrix.stride[0];
  const float* in = matrix.as<float>();
  for (Index rows = matrix.size[0]; rows > 0; --rows, in += in_stride, out += stride) {
    const auto whole = [&](Index j) { store(out + j, load(in + j)); };
    if (step == 1) for_each_vector(n, whole, [&] { store_first(out, load_first(in, n), n); });
    for (Index j = 0; step != 1 && j < n; ++j) out[j] = in[j * step];
  }
}

template <VecHalf (*convert)(Vec)>
void store_halves(const float* in, Index n, Half* out) {
  const auto whole = [&](Index j) {
    const VecHalf halves = convert(load(in + j));
    std::memcpy(out + j, &halves, sizeof halves);
  };
  for_each_vector(n, whole, [&] { store_first_halves(out, convert(load_first(in, n)), n); });
}

void load_column_major(const Array& matrix, float* out, Index stride) {
  const Index rows = matrix.size[0], columns = matrix.size[1];
  if (matrix.dtype == DType::kFloat32) {
    return transpose(matrix.as<float>(), matrix.stride[1], columns, rows, out, stride);
  }
  constexpr Index kSide = 32;
  float block[kSide * kSide];
  for (Index j = 0; j < columns; j += kSide) {
    for (Index i = 0; i < rows; i += kSide) {
      const Array view =
          matrix.slice(0, i, min(kSide, rows - i)).slice(1, j, min(kSide, columns - j)).transposed();
      load_rows(view, block, kSide);
      transpose(block, kSide, view.size[0], view.size[1], out + i * stride + j, stride);
    }
  }
}

}  // namespace

void load_rows(const Array& matrix, float* out, Index stride) {
  if (matrix.dtype == DType::kBFloat16) return load_halves<from_bfloat16>(matrix, out, stride);
  if (matrix.dtype == DType::kFloat16) return load_halves<from_float16>(matrix, out, stride);
  load_floats(matrix, out, stride);
}

void store_row(const float* values, const Array& row) {
  if (row.dtype == DType::kBFloat16) return store_halves<to_bfloat16>(values, row.size[0], row.as<Half>());
  if (row.dtype == DType::kFloat16) return store_halves<to_float16>(values, row.size[0], row.as<Half>());
  if (values != row.data) std::memcpy(row.data, values, row.size[0] * sizeof(float));
}

void load_matrix(const Array& matrix, float* out, Index stride) {
  const Index rows = matrix.size[0], columns = matrix.size[1];
  if (matrix.dtype == DType::kFloat32 && matrix.stride[1] == 1) {
    const float* in = matrix.as<float>();  // rows are often short, so avoid a call per row
    const Index whole = columns / kLanes * kLanes;
    for (Index i = 0; i < rows; ++i, in += matrix.stride[0], out += stride) {
      for (Index j = 0; j < whole; j += kLanes) store(out + j, load(in + j));
      if (whole < columns) store(out + whole, load_first(in + whole, columns - whole));
    }
    return;
  }
  if (columns % kLanes) {
    for (Index i = 0; i < rows; ++i) store(out + i * stride + padded(columns) - kLanes, Vec{});
  }
  if (is_column_major(matrix)) return load_column_major(matrix, out, stride);
  load_rows(matrix, out, stride);
}

void store_matrix(const float* values, Index stride, const Array& matrix) {
  const Index rows = matrix.size[0], columns = matrix.size[1];
  if (stride == columns && matrix.stride[0] == columns) {
    return store_row(values, {matrix.data, matrix.dtype, {rows * columns}, {1}});
  }
  if (matrix.dtype == DType::kFloat32)
    return load_floats(Array::matrix(values, rows, columns, stride), matrix.as<float>(), matrix.stride[0]);
  for (Index i = 0; i < rows; ++i) {
    if (i + 8 < rows) prefetch_row(matrix[i + 8]);
    store_row(values + i * stride, matrix[i]);
  }
}

}  // namespace tilefuse::TILEFUSE_ISA
