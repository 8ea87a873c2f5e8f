// The register tile of a matrix product.
#pragma once

#include "simd.h"

namespace fapr {

// Accumulators that leave room for the operands, among 32 registers or 16.
constexpr int accumulators = L == 16 ? 24 : 12;

template <int Rows, int Columns>
struct Tile {
  Vec sums[Rows][Columns];

  template <class Value>
  INLINE void fill(Value value) {
    each([&](int row, int column, Vec& sum) INLINE_LAMBDA { sum = value(row, column); });
  }

  INLINE void clear() {
    fill([](int, int) INLINE_LAMBDA { return Vec{}; });
  }

  // Adds the outer product of scalars[row * stride] and the vectors at `columns`.
  INLINE void add(const float* scalars, Index stride, const float* columns) {
    Vec vectors[Columns];
    UNROLL for (int column = 0; column < Columns; ++column) vectors[column] = load(columns + column * L);
    UNROLL for (int row = 0; row < Rows; ++row) {
      Vec scalar = splat(scalars[row * stride]);
      UNROLL for (int column = 0; column < Columns; ++column) sums[row][column] += scalar * vectors[column];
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
