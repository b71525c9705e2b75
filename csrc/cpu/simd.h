// The vector types that every kernel is written on, and the few operations that need intrinsics.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>

#include "array.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if TILEFUSE_LANES == 16 && defined(__AVX512F__)
#define TILEFUSE_X86_CALL(name) _mm512_##name
#elif TILEFUSE_LANES == 8 && defined(__AVX2__)
#define TILEFUSE_X86_CALL(name) _mm256_##name
#endif

namespace tilefuse::TILEFUSE_ISA {

constexpr Index kLanes = TILEFUSE_LANES;
using Vec = float __attribute__((vector_size(4 * kLanes)));
using VecBits = std::uint32_t __attribute__((vector_size(4 * kLanes)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();

// Not std::min and std::max: the linker may merge copies of a function outside this namespace that were
// compiled for different instruction sets.
template <typename T>
constexpr T min(T a, T b) {
  return a < b ? a : b;
}
template <typename T>
constexpr T max(T a, T b) {
  return a > b ? a : b;
}
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index step) { return ceil_div(a, step) * step; }

// n, rounded up to whole vectors.
constexpr Index padded(Index n) { return round_up(n, kLanes); }

// A row stride for n columns: an odd number of cache lines, so that a column spreads over all cache sets.
constexpr Index row_stride_for(Index n) { return (ceil_div(n, 16) | 1) * 16; }

inline Vec splat(float x) { return x - Vec{}; }

inline Vec load(const float* source) {
  Vec v;
  std::memcpy(&v, source, sizeof v);
  return v;
}

inline void store(float* target, Vec v) { std::memcpy(target, &v, sizeof v); }

// Masked load and store of the first n <= kLanes lanes. Other lanes load as 0, and touch no memory.
#if defined(TILEFUSE_X86_CALL) && TILEFUSE_LANES == 16
inline Vec load_first(const float* source, Index n) { return _mm512_maskz_loadu_ps((1u << n) - 1, source); }
inline void store_first(float* target, Vec v, Index n) { _mm512_mask_storeu_ps(target, (1u << n) - 1, v); }
#else
inline Vec load_first(const float* source, Index n) {
#if defined(TILEFUSE_X86_CALL) && !defined(TILEFUSE_SANITIZE)
  return _mm256_maskload_ps(
      source, _mm256_cmpgt_epi32(_mm256_set1_epi32(n), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)));
#else
  Vec v = {};
  for (Index lane = 0; lane < kLanes; ++lane) v[lane] = lane < n ? source[lane] : 0;
  return v;
#endif
}
inline void store_first(float* target, Vec v, Index n) {
  for (Index lane = 0; lane < kLanes; ++lane) {
    if (lane < n) target[lane] = v[lane];
  }
}
#endif

// The first n lanes of v, and the others of `rest`.
inline Vec keep_first(Vec v, Index n, Vec rest = Vec{}) {
  VecBits lanes;
  for (Index lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes < std::uint32_t(n) ? v : rest;
}

// A non-temporal store, which bypasses the caches and does not read its line first. `target` must be aligned
// to a vector. Other threads see it only after end_streaming.
inline void stream(float* target, Vec v) {
#if defined(TILEFUSE_X86_CALL)
  TILEFUSE_X86_CALL(stream_ps)(target, v);
#else
  store(target, v);
#endif
}

inline void end_streaming() {
#if defined(TILEFUSE_X86_CALL)
  _mm_sfence();
#endif
}

inline void add_to(float* target, Vec v) { store(target, load(target) + v); }

// Long sums are kept in doubles.
using VecDouble = double __attribute__((vector_size(8 * kLanes)));

inline VecDouble widen(Vec v) { return __builtin_convertvector(v, VecDouble); }

inline VecDouble load(const double* source) {
  VecDouble v;
  std::memcpy(&v, source, sizeof v);
  return v;
}

inline void store(double* target, VecDouble v) { std::memcpy(target, &v, sizeof v); }

inline void scale_and_add(double* target, Vec factor, Vec v) {
  store(target, load(target) * widen(factor) + widen(v));
}

// Prefetches at[ahead] into L2. The address may be past the array's end.
inline void prefetch(const float* at, Index ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(at) + 4 * ahead), 0, 2);
}

// a * b + c. An intrinsic, because some compilers' tunings split a chain of FMAs into multiplies and adds.
inline Vec fma(Vec a, Vec b, Vec c) {
#if defined(TILEFUSE_X86_CALL)
  return TILEFUSE_X86_CALL(fmadd_ps)(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Returns b where either is NaN.
inline Vec max(Vec a, Vec b) {
#if defined(TILEFUSE_X86_CALL) && TILEFUSE_LANES == 8
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

// A bit for each lane in which a > b, or either is NaN.
inline std::uint64_t greater_or_nan_mask(Vec a, Vec b) {
#if defined(TILEFUSE_X86_CALL) && TILEFUSE_LANES == 16
  return _mm512_cmp_ps_mask(a, b, _CMP_NLE_UQ);
#elif defined(TILEFUSE_X86_CALL)
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_NLE_UQ));
#elif defined(__SSE2__) && TILEFUSE_LANES == 4
  return _mm_movemask_ps(_mm_cmpnle_ps(a, b));
#else
  const auto less_or_equal = a <= b;
  std::uint64_t bits = 0;
  for (Index lane = 0; lane < kLanes; ++lane) bits |= ~less_or_equal[lane] & 1 << lane;
  return bits;
#endif
}

// Selects lanes by index from the concatenation of a and b.
template <int... kIndices, typename Vector>
inline Vector shuffle(Vector a, Vector b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kIndices...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){kIndices...});
#endif
}

// A tree reduction across the lanes.
template <typename Combine>
inline float reduce_lanes(Vec v, Combine combine) {
  using Float4 = float __attribute__((vector_size(16)));
  Float4 parts[kLanes / 4];
  std::memcpy(parts, &v, sizeof v);
  for (Index half = kLanes / 8; half > 0; half /= 2) {
    for (Index i = 0; i < half; ++i) parts[i] = combine(parts[i], parts[i + half]);
  }
  return combine(combine(parts[0][0], parts[0][2]), combine(parts[0][1], parts[0][3]));
}

inline float sum_lanes(Vec v) {
  return reduce_lanes(v, [](auto a, auto b) { return a + b; });
}

inline double sum_lanes(VecDouble v) {
  using Double2 = double __attribute__((vector_size(16)));
  Double2 pairs[kLanes / 2];
  std::memcpy(pairs, &v, sizeof v);
  for (Index half = kLanes / 4; half > 0; half /= 2) {
    for (Index i = 0; i < half; ++i) pairs[i] += pairs[i + half];
  }
  return pairs[0][0] + pairs[0][1];
}

inline float max_lanes(Vec v) {
  return reduce_lanes(v, [](auto a, auto b) { return a > b ? a : b; });
}

template <typename Term>
inline float block_sum_of(const float* a, const float* b, Index n, Term term) {
  Vec sums[4] = {};
  Index i = 0;
  for (; i + 4 * kLanes <= n; i += 4 * kLanes) {
    for (Index v = 0; v < 4; ++v) sums[v] += term(load(a + i + v * kLanes), load(b + i + v * kLanes));
  }
  for (; i + kLanes <= n; i += kLanes) sums[0] += term(load(a + i), load(b + i));
  if (i < n) sums[1] += keep_first(term(load_first(a + i, n - i), load_first(b + i, n - i)), n - i);
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// The sum of term(a[i], b[i]) over [0, n). `term` takes vectors. A long sum adds its blocks in double, so
// that its error does not grow with n.
template <typename Term>
inline float sum_of(const float* a, const float* b, Index n, Term term) {
  constexpr Index kBlock = 256 * kLanes;
  double sum = 0;
  for (Index i = 0; i < n; i += kBlock) sum += block_sum_of(a + i, b + i, min(kBlock, n - i), term);
  return float(sum);
}

inline float dot(const float* a, const float* b, Index n) {
  return sum_of(a, b, n, [](auto x, auto y) { return x * y; });
}

template <typename T>
inline void fill(T* target, Index n, T value) {
  for (Index i = 0; i < n; ++i) target[i] = value;
}

// target[i] += source[i]
template <typename T, typename Source>
inline void accumulate(T* __restrict target, const Source* __restrict source, Index n) {
  for (Index i = 0; i < n; ++i) target[i] += source[i];
}

inline double total(const double* values, Index n) {
  double sum = 0;
  for (Index i = 0; i < n; ++i) sum += values[i];
  return sum;
}

// Flushes subnormals to 0 on this thread while in scope. A softmax produces many, and each costs over a
// hundred cycles on some x86 CPUs.
class FlushSubnormals {
#ifdef __SSE2__
 public:
  FlushSubnormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#else
 public:
  FlushSubnormals() {}
#endif
};

}  // namespace tilefuse::TILEFUSE_ISA
