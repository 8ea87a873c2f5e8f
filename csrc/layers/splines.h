// U-KAN's cubic B-splines.
#pragma once

#include "team.h"

namespace fapr {

constexpr Index spline_count = 8;
constexpr float steps_per_unit = 2.5f;

// In knot steps, spline j peaks at j - 3.5.
INLINE Vec from_peak(Vec x, Index j) { return x * steps_per_unit - (j - 3.5f); }

INLINE Vec spline(Vec x, Index j) {
  const Vec outer = max(Vec{}, 2 - abs(from_peak(x, j))), inner = max(Vec{}, outer - 1);
  return (outer * outer * outer - 4 * inner * inner * inner) * (1.0f / 6);
}

INLINE Vec spline_slope(Vec x, Index j) {
  const Vec offset = from_peak(x, j), outer = max(Vec{}, 2 - abs(offset)), inner = max(Vec{}, outer - 1);
  return sign(offset) * (4 * inner * inner - outer * outer) * (steps_per_unit / 2);
}

// `x` is (rows, channels), and `basis` and its gradient are (rows, spline, channels).
void splines(const float* x, Index rows, Index channels, float* basis, int threads);

void splines_backward(const float* grad, const float* x, Index rows, Index channels, float* grad_x, int threads);

}  // namespace fapr
