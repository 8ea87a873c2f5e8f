// Vectors of floats as wide as the instruction set, and their conversion to and from tensor elements.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __SSE2__
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")
#define UNROLL_BY_4 _Pragma("GCC unroll 4")
#define NO_UNROLL _Pragma("GCC unroll 1")

namespace fapr {

#if defined(__AVX512F__)
constexpr int L = 16;
#elif defined(__AVX2__)
constexpr int L = 8;
#else
constexpr int L = 4;
#endif

using Index = int64_t;
typedef float Vec __attribute__((vector_size(4 * L)));
typedef int32_t Ints __attribute__((vector_size(4 * L)));
typedef uint32_t Bits __attribute__((vector_size(4 * L)));
typedef uint16_t Shorts __attribute__((vector_size(2 * L)));

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec abs(Vec x) { return Vec(Bits(x) & 0x7fffffff); }
INLINE Vec sign(Vec x) { return (x > 0 ? splat(1) : Vec{}) - (x < 0 ? splat(1) : Vec{}); }

// If either is NaN, these give the second.
#if defined(__AVX512F__)
INLINE Vec max(Vec a, Vec b) { return _mm512_maskz_max_ps(0xffff, a, b); }
INLINE Vec min(Vec a, Vec b) { return _mm512_maskz_min_ps(0xffff, a, b); }
#elif defined(__AVX2__)
INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
#else
INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
#endif

INLINE float total(Vec x) {
  UNROLL for (int half = L / 2; half > 0; half /= 2)
    UNROLL for (int lane = 0; lane < half; ++lane) x[lane] += x[lane + half];
  return x[0];
}

template <class Source, int... Lane>
INLINE Vec shuffle(Vec a, Vec b, Source source, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, source(Lane)...);
#else
  return __builtin_shuffle(a, b, Ints{source(Lane)...});
#endif
}

// Lane i of the result is lane source(i) of a followed by b.
template <class Source>
INLINE Vec shuffle(Vec a, Vec b, Source source) {
  return shuffle(a, b, source, std::make_integer_sequence<int, L>{});
}

// Zero all but the first `count` lanes.
INLINE Vec keep_first(Vec x, Index count) {
  Ints lanes;
  UNROLL for (int lane = 0; lane < L; ++lane) lanes[lane] = lane;
  return lanes < int32_t(std::min<Index>(count, L)) ? x : Vec{};
}

constexpr auto plus = [](Vec a, Vec b) INLINE_LAMBDA { return a + b; };
constexpr auto larger = [](Vec a, Vec b) INLINE_LAMBDA { return max(a, b); };

// Every lane of the result combines all the lanes of x.
template <int Step = L / 2, class Combine>
INLINE Vec across(Vec x, Combine combine) {
  if constexpr (Step == 0) return x;
  else return across<Step / 2>(combine(x, shuffle(x, x, [](int i) { return i ^ Step; })), combine);
}

// Lane i of the result combines all the lanes of rows[i].
template <int Step = L / 2, class Combine>
INLINE Vec across_each(Vec (&rows)[L], Combine combine) {
  UNROLL for (int row = 0; row < Step; ++row)
    rows[row] = combine(shuffle(rows[row], rows[row + Step], [](int i) { return i & Step ? L + i - Step : i; }),
                        shuffle(rows[row], rows[row + Step], [](int i) { return i & Step ? L + i : i + Step; }));
  if constexpr (Step == 1) return rows[0];
  else return across_each<Step / 2>(rows, combine);
}

INLINE Vec sqrt(Vec x) {
  UNROLL for (int lane = 0; lane < L; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

template <int Step>
INLINE void swap_quadrants(Vec (&rows)[L]) {
  if constexpr (Step < L) {
    UNROLL for (int row = 0; row < L; ++row) {
      if (row & Step) continue;
      Vec a = rows[row], b = rows[row + Step];
      rows[row] = shuffle(a, b, [](int i) { return i & Step ? L + i - Step : i; });
      rows[row + Step] = shuffle(a, b, [](int i) { return i & Step ? L + i : i + Step; });
    }
    swap_quadrants<2 * Step>(rows);
  }
}

// 4x4 blocks first, since shuffles within 128 bits are the cheap ones.
INLINE void transpose(Vec (&rows)[L]) {
  auto low = [](int i) { return (i & ~3) + (i & 3) / 2 + (i & 1) * L; };
  auto high = [](int i) { return (i & ~3) + 2 + (i & 3) / 2 + (i & 1) * L; };
  UNROLL for (int round = 0; round < 2; ++round)
    UNROLL for (int row = 0; row < L; row += 4) {
      Vec a = rows[row], b = rows[row + 1], c = rows[row + 2], d = rows[row + 3];
      rows[row] = shuffle(a, c, low), rows[row + 1] = shuffle(a, c, high);
      rows[row + 2] = shuffle(b, d, low), rows[row + 3] = shuffle(b, d, high);
    }
  swap_quadrants<4>(rows);
}

struct BFloat16 {
  uint16_t bits;
};
struct Half {
  uint16_t bits;
};

template <class To>
INLINE To read(const void* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class From>
INLINE void write(void* to, From value) {
  std::memcpy(to, &value, sizeof value);
}

typedef float Unaligned __attribute__((vector_size(4 * L), aligned(4)));
INLINE Vec load(const float* from) { return *reinterpret_cast<const Unaligned*>(from); }
INLINE void store(float* to, Vec x) { *reinterpret_cast<Unaligned*>(to) = x; }

#if defined(__AVX512F__)
INLINE Bits widen(const void* from) { return Bits(_mm512_maskz_cvtepu16_epi32(0xffff, read<__m256i>(from))); }
INLINE Vec load(const Half* from) { return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from)); }
INLINE void store(Half* to, Vec x) { write(to, _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT)); }
#elif defined(__AVX2__)
INLINE Bits widen(const void* from) { return Bits(_mm256_cvtepu16_epi32(read<__m128i>(from))); }
INLINE Vec load(const Half* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
INLINE void store(Half* to, Vec x) { write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
#else
INLINE Bits widen(const void* from) { return __builtin_convertvector(read<Shorts>(from), Bits); }

// Scaling by 2^112 moves between the two exponent biases, subnormals included.
INLINE Vec load(const Half* from) {
  Bits bits = widen(from), magnitude = (bits & 0x7fff) << 13;
  Bits wide = magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : Bits(Vec(magnitude) * 0x1p112f);
  return Vec(wide | (bits & 0x8000) << 16);
}

INLINE void store(Half* to, Vec x) {
  Vec size = min(splat(65536), abs(x));
  Bits normal = (Bits(size) - (112u << 23) + 0xfff + (Bits(size) >> 13 & 1)) >> 13;
  Bits subnormal = Bits(size + 0.5f) - Bits(splat(0.5f));
  Bits bits = size != size ? Bits{} + 0x7e00 : size < 0x1p-14f ? subnormal : normal;
  write(to, __builtin_convertvector(bits | (Bits(x) >> 16 & 0x8000), Shorts));
}
#endif

INLINE Vec load(const BFloat16* from) { return Vec(widen(from) << 16); }

INLINE void store(BFloat16* to, Vec x) {
  Bits nearest_even = (Bits(x) + 0x7fff + (Bits(x) >> 16 & 1)) >> 16;
  write(to, __builtin_convertvector(x != x ? Bits{} + 0x7fc0 : nearest_even, Shorts));
}

#if defined(__AVX512F__)
INLINE __mmask16 first_lanes(Index count) { return (1 << std::max<Index>(count, 0)) - 1; }
INLINE Vec load_masked(const float* from, Index count) { return _mm512_maskz_loadu_ps(first_lanes(count), from); }
INLINE void store_masked(float* to, Vec x, Index count) { _mm512_mask_storeu_ps(to, first_lanes(count), x); }
#elif defined(__AVX2__)
INLINE __m256i first_lanes(Index count) { return __m256i(keep_first(splat(-1), count)); }
INLINE Vec load_masked(const float* from, Index count) { return _mm256_maskload_ps(from, first_lanes(count)); }
INLINE void store_masked(float* to, Vec x, Index count) { _mm256_maskstore_ps(to, first_lanes(count), x); }
#endif

// The first min(count, L) elements, and zeros after them.
template <class T>
INLINE Vec load(const T* from, Index count, Index stride = 1) {
  if (count >= L && stride == 1) [[likely]] return load(from);
#ifdef __AVX2__
  if constexpr (std::is_same_v<T, float>)
    if (stride == 1) return load_masked(from, count);
#endif
  T lanes[L] = {};
  for (Index lane = 0; lane < std::min<Index>(count, L); ++lane) lanes[lane] = from[lane * stride];
  return load(lanes);
}

template <class T>
INLINE void store(T* to, Vec x, Index count) {
  if (count >= L) [[likely]] return store(to, x);
#ifdef __AVX2__
  if constexpr (std::is_same_v<T, float>) return store_masked(to, x, count);
#endif
  T lanes[L];
  store(lanes, x);
  for (Index lane = 0; lane < count; ++lane) to[lane] = lanes[lane];
}

template <Index Value>
constexpr std::integral_constant<Index, Value> constant{};

// Calls visit(at, lanes) across `count` elements. For whole vectors `lanes` is a compile-time L.
template <class Visit>
INLINE void for_each_vector(Index count, Visit visit) {
  Index at = 0;
  for (; at + L <= count; at += L) visit(at, constant<L>);
  if (at < count) visit(at, count - at);
}

INLINE float* floats(Vec* vectors) { return reinterpret_cast<float*>(vectors); }
INLINE const float* floats(const Vec* vectors) { return reinterpret_cast<const float*>(vectors); }

}  // namespace fapr
