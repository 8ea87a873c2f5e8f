// The register tile of a matrix product.
#pragma once

#include "simd.h"

namespace fapr {

// Accumulators that leave room for the operands, among 32 registers or 16.
constexpr int accumulators = L == 16 ? 24 : 12;

// A number format is a 32-bit word that holds one or more numbers, and the dot product of two such words.
struct Float32 {
  using Word = float;
  using Words = Vec;
  static constexpr int per_word = 1;
  static INLINE Vec dot(Vec sum, Vec row, Vec column) { return sum + row * column; }
};

template <int Rows, int Columns, class Format = Float32>
struct Tile {
  using Words = typename Format::Words;
  Words sums[Rows][Columns];

  template <class Value>
  INLINE void fill(Value value) {
    each([&](int row, int column, Words& sum) INLINE_LAMBDA { sum = value(row, column); });
  }

  INLINE void clear() {
    fill([](int, int) INLINE_LAMBDA { return Words{}; });
  }

  // Adds the outer product of scalars[row * stride] and the vectors at `columns`.
  INLINE void add(const float* scalars, Index stride, const float* columns) {
    Words vectors[Columns];
    UNROLL for (int column = 0; column < Columns; ++column) vectors[column] = Words(load(columns + column * L));
    UNROLL for (int row = 0; row < Rows; ++row) {
      const Words scalar = read<typename Format::Word>(scalars + row * stride) - Words{};
      UNROLL for (int column = 0; column < Columns; ++column)
        sums[row][column] = Format::dot(sums[row][column], scalar, vectors[column]);
    }
  }

  template <class Visit>
  INLINE void each(Visit visit) {
    UNROLL for (int row = 0; row < Rows; ++row)
      UNROLL for (int column = 0; column < Columns; ++column) visit(row, column, sums[row][column]);
  }
};

// Calls work.operator()<count>() for a run-time count from 1 to Most.
template <int Most, class Work>
INLINE void with_constant(Index count, Work work) {
  if constexpr (Most > 1)
    if (count < Most) return with_constant<Most - 1>(count, work);
  work.template operator()<Most>();
}

}  // namespace fapr
