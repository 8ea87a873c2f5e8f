// The integer formats. Each row and each column of a product has a scale of its own, taken from its own values.
#pragma once

#include <tuple>

#include "../layers/product.h"

namespace fapr {

enum class Precision { fp32, int16, int8 };

struct Int16 {
  using Word = int32_t;
  using Words = Ints;
  static constexpr int per_word = 2, row_offset = 0;
  static constexpr Index depth_step = per_word * L;

  // A row is scaled to this Euclidean length. By Cauchy-Schwarz, no dot product of two can then overflow.
  static constexpr float range = 32000;
  static INLINE Vec part(Vec x) { return x * x; }
  static INLINE Vec join(Vec a, Vec b) { return a + b; }
  static INLINE Vec size(Vec joined) { return sqrt(joined + 1e-30f); }

  static constexpr int mixed = 1, group = 0;

  static INLINE Ints dot(Ints sum, Ints row, Ints column) {
#if defined(__AVX512VNNI__)
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(column), "v"(row));  // GCC copies the intrinsic's sum at each step
#elif defined(__AVX2__)
    Ints products;  // given the intrinsics, GCC loads the columns anew for each row
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(row), "v"(column));
#elif defined(__SSE2__)
    sum += Ints(_mm_madd_epi16(__m128i(row), __m128i(column)));
    asm("" : "+v"(sum));  // or GCC reorders the additions, and runs out of registers
#else
    sum += (row << 16 >> 16) * (column << 16 >> 16) + (row >> 16) * (column >> 16);
#endif
    return sum;
  }
};

// Every build multiplies the same integers. One without a product of bytes holds them in 16 bits.
struct Int8 : Int16 {
#ifdef __AVX512VNNI__
  static constexpr int per_word = 4, row_offset = 128;  // vpdpbusd takes unsigned rows

  static INLINE Ints dot(Ints sum, Ints row, Ints column) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(row), "v"(column));
    return sum;
  }
#elif defined(__AVX2__) && !defined(__AVX512F__)
  static constexpr int per_word = 4, row_offset = 128;

  // Each half of the word sums one group, and `widened` then adds the two.
  static INLINE Ints dot(Ints sum, Ints row, Ints column) {
    Ints products;
    asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(row), "v"(column));
    return sum;
  }
  static INLINE Ints widened(Ints sum) { return Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1))); }
#endif

  // AVX2 multiplies bytes twice as fast as int16, but only into 16 bits. So in each group of 16 neighbours, a row and
  // a column have at most these Euclidean lengths, and their dot product fits even once they are rounded. In a column,
  // the sum of two numbers half a group apart is within the range too, or vpmaddubsw would saturate.
  static constexpr int group = 16;
  static constexpr float row_length = 190, column_length = 168;

  // A row is scaled so that its values are at most this. Compared as integers, NaN is the largest of all.
  static constexpr float range = 127;
  static INLINE Vec part(Vec x) { return abs(x); }
  static INLINE Vec join(Vec a, Vec b) { return Vec(Ints(a) > Ints(b) ? Ints(a) : Ints(b)); }
  static INLINE Vec size(Vec joined) { return joined + 1e-30f; }

  // Both factors first have each 8 numbers that lie 16 apart mixed by a Hadamard matrix. That leaves the
  // product as it was and spreads the outliers, which halves the error in a vision transformer.
  static constexpr int mixed = 8, mixed_apart = 16;
  static constexpr Index depth_step = mixed * mixed_apart;
};

template <class Work>
INLINE auto with_format(Precision precision, Work work) {
  if (precision == Precision::fp32) return work(Float32{});
  if (precision == Precision::int16) return work(Int16{});
  return work(Int8{});
}

template <class Format>
constexpr bool is_integer = Format::per_word > 1;

template <class Format>
constexpr bool has_narrow_sums = requires { Format::widened; };

// Mixes the values[i * stride] in place, and returns them joined.
template <class Format>
INLINE Vec mix(Vec* values, Index stride) {
  constexpr int count = Format::mixed;
  Vec x[count];
  UNROLL for (int i = 0; i < count; ++i) x[i] = values[i * stride];
  UNROLL for (int step = 1; step < count; step *= 2)
    UNROLL for (int i = 0; i < count; ++i)
      if (!(i & step)) std::tie(x[i], x[i + step]) = std::pair(x[i] + x[i + step], x[i] - x[i + step]);
  Vec joined = Format::part(x[0]);
  UNROLL for (int i = 1; i < count; ++i) joined = Format::join(joined, Format::part(x[i]));
  UNROLL for (int i = 0; count > 1 && i < count; ++i) values[i * stride] = x[i];
  return joined;
}

// Rounds x * factor + Offset to the nearest integer, which is left in the low bits.
template <int Offset = 0>
INLINE Bits rounded(Vec x, Vec factor) {
  return Bits(x * factor + (0x1.8p23f + Offset));
}

// The low `bits` of `low`, with `high` above them.
INLINE Bits beside(Bits low, Bits high, int bits) { return (low & ((1u << bits) - 1)) | high << bits; }

// Rounds each values[i * stride], and puts them side by side.
template <class Format, int Offset>
INLINE Vec to_words(const Vec* values, Index stride, Vec factor) {
  Bits words = rounded<Offset>(values[0], factor);
  UNROLL for (int i = 1; i < Format::per_word; ++i)
    words = beside(words, rounded<Offset>(values[i * stride], factor), i * 32 / Format::per_word);
  return Vec(words);
}

}  // namespace fapr
