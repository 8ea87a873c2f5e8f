// Winograd's F(4x4, 3x3): a 4x4 tile of outputs from 36 multiplications in place of 144.
#pragma once

#include <array>

#include "simd.h"

namespace fapr::winograd {

constexpr int positions = 36;

// The interpolation points are 0, +-a, +-b and infinity. With a * b = 1 they round several times less
// than the textbook 1 and 2.
constexpr float a = 0.70710678f, b = 1.41421356f, a2 = 0.5f, b2 = 2.0f;
constexpr float a_scale = 1 / (2 * a2 * (a2 - b2)), b_scale = 1 / (2 * b2 * (b2 - a2));

template <size_t N>
using Line = std::array<Vec, N>;

INLINE Line<6> input(Line<6> d) {
  Vec even_a = d[4] - b2 * d[2], odd_a = d[3] - b2 * d[1], even_b = d[4] - a2 * d[2], odd_b = d[3] - a2 * d[1];
  return {
      d[0] + d[4] - (a2 + b2) * d[2], even_a + a * odd_a, even_a - a * odd_a, even_b + b * odd_b, even_b - b * odd_b,
      d[1] + d[5] - (a2 + b2) * d[3]};
}

INLINE Line<6> filter(Line<3> g) {
  Vec even_a = a_scale * g[0] + a_scale * a2 * g[2], even_b = b_scale * g[0] + b_scale * b2 * g[2];
  return {g[0],
          even_a + a_scale * a * g[1],
          even_a - a_scale * a * g[1],
          even_b + b_scale * b * g[1],
          even_b - b_scale * b * g[1],
          g[2]};
}

INLINE Line<4> output(Line<6> m) {
  Vec even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  return {m[0] + even_a + even_b, a * odd_a + b * odd_b, a2 * even_a + b2 * even_b,
          m[5] + a * a2 * odd_a + b * b2 * odd_b};
}

template <int Side>
struct Tiling;

template <>
struct Tiling<4> {
  // The most that `input`, along both axes, makes of a tile whose Euclidean length is 1.
  static constexpr float gain = 2 + (a2 + b2) * (a2 + b2);
  static constexpr auto &input = winograd::input;
  static constexpr auto &filter = winograd::filter;
  static constexpr auto &output = winograd::output;
};

// F(2x2, 3x3) saves fewer multiplications, but its transformed weights are less than half as large.
template <>
struct Tiling<2> {
  static constexpr float gain = 2;
  static INLINE Line<4> input(Line<4> d) { return {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]}; }
  static INLINE Line<4> filter(Line<3> g) {
    return {g[0], 0.5f * (g[0] + g[2] + g[1]), 0.5f * (g[0] + g[2] - g[1]), g[2]};
  }
  static INLINE Line<2> output(Line<4> m) { return {m[0] + m[1] + m[2], m[1] - m[2] + m[3]}; }
};

// The transposes of `output` and `filter`, for the weight's gradient.
INLINE Line<6> output_transposed(Line<4> y) {
  Vec even_a = y[0] + a2 * y[2], odd_a = y[1] + a2 * y[3], even_b = y[0] + b2 * y[2], odd_b = y[1] + b2 * y[3];
  return {y[0], even_a + a * odd_a, even_a - a * odd_a, even_b + b * odd_b, even_b - b * odd_b, y[3]};
}

INLINE Line<3> filter_transposed(Line<6> u) {
  Vec even_a = u[1] + u[2], even_b = u[3] + u[4];
  return {u[0] + a_scale * even_a + b_scale * even_b, a_scale * a * (u[1] - u[2]) + b_scale * b * (u[3] - u[4]),
          u[5] + a_scale * a2 * even_a + b_scale * b2 * even_b};
}

// Applies a transform along both axes of the square that get(row, column) reads, and calls put(row, column, value).
template <size_t In, size_t Out, class Get, class Put>
INLINE void both_axes(Line<Out> transform(Line<In>), Get get, Put put) {
  Vec half[Out][In];
  UNROLL for (size_t row = 0; row < In; ++row) {
    Line<In> line;
    UNROLL for (size_t column = 0; column < In; ++column) line[column] = get(row, column);
    Line<Out> result = transform(line);
    UNROLL for (size_t column = 0; column < Out; ++column) half[column][row] = result[column];
  }
  UNROLL for (size_t column = 0; column < Out; ++column) {
    Line<In> line;
    UNROLL for (size_t row = 0; row < In; ++row) line[row] = half[column][row];
    Line<Out> result = transform(line);
    UNROLL for (size_t row = 0; row < Out; ++row) put(row, column, result[row]);
  }
}

// The 36 values of a tile lie `stride` apart, in the order in which `both_axes` visits them. Stepping a
// pointer that the compiler cannot see through stops it from keeping 36 offsets on the stack.
struct Cursor {
  Vec* at;
  Index stride;

  INLINE Vec& next() {
    Vec& value = *at;
    at += stride;
    asm("" : "+r"(at));
    return value;
  }
};

// Into the Winograd domain. Each pass through it swaps the axes, so coming back swaps them again.
template <size_t In, size_t Out, class Get>
INLINE void scatter(Line<Out> transform(Line<In>), Get get, Cursor to) {
  both_axes(transform, get, [&](int, int, Vec value) INLINE_LAMBDA { to.next() = value; });
}

template <size_t In, size_t Out, class Put>
INLINE void gather(Line<Out> transform(Line<In>), Cursor from, Put put) {
  both_axes(
      transform, [&](int, int) INLINE_LAMBDA { return from.next(); },
      [&](int column, int row, Vec value) INLINE_LAMBDA { put(row, column, value); });
}

}  // namespace fapr::winograd
