#pragma once

#include "simd.h"

namespace fapr {

template <class... Rest>
INLINE Vec polynomial(Vec x, float lowest, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) return splat(lowest);
  else return polynomial(x, rest...) * x + lowest;
}

// P(Z > t) for a standard normal Z and 0 <= t <= 6, within 3e-6. The tail's eighth root is smooth enough
// for a minimax quintic, so this needs neither an exponential nor a division.
INLINE Vec normal_tail(Vec t) {
  Vec q = polynomial(t, 0.91700464f, -0.091482900f, -0.031762056f, -0.0010583809f, 0.0019167021f, -0.00018741266f);
  q *= q, q *= q;
  return q * q;
}

INLINE Vec tail_distance(Vec x) { return min(abs(x), splat(6)); }

// The erf form of GELU, within 3e-6.
INLINE Vec gelu(Vec x) {
  Vec t = tail_distance(x);
  return max(Vec{}, x) - t * normal_tail(t);
}

// Its derivative, within 5e-6.
INLINE Vec gelu_slope(Vec x) {
  Vec t = tail_distance(x);
  Vec left = normal_tail(t) * polynomial(t, 0.99998945f, -0.79780883f, -0.63619924f, -0.11158390f, 0.023534190f,
                                         -0.0033283054f, 0.00025760435f);
  return x > 0 ? 1 - left : left;
}

INLINE Vec sigmoid(Vec x) {
  Vec power = min(splat(120), max(splat(-120), x * -1.44269504f));
  Vec rounded = power + 0x1.8p23f;  // leaves the nearest integer in the low bits
  Vec fraction = power - (rounded - 0x1.8p23f);
  Vec rest = polynomial(fraction, 1.00000007f, 0.69314697f, 0.24022120f, 0.055507133f, 0.0096755454f, 0.0013276484f);
  return 1 / (1 + rest * Vec((Bits(rounded) + 127) << 23));
}

INLINE Vec uncertainty(Vec mask) { return 1 - 2 * abs(mask - 0.5f); }

INLINE Vec blend(Vec mask, Vec candidate, Vec gate) { return (1 - gate) * mask + gate * candidate; }

}  // namespace fapr
