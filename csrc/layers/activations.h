#pragma once

#include "simd.h"

namespace fapr {

template <class... Rest>
INLINE Vec polynomial(Vec x, float lowest, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) return splat(lowest);
  else return polynomial(x, rest...) * x + lowest;
}

// P(Z > t) for a standard normal Z and 0 <= t <= 6, within 5e-7. The tail's eighth root is smooth enough
// for a short minimax polynomial, so this needs neither an exponential nor a division.
INLINE Vec normal_tail(Vec t) {
  Vec q = polynomial(t, 0.917004086f, -0.0914601184f, -0.0319081932f, -0.000727728464f, 0.00157918115f,
                     -1.86136471e-05f, -4.01236172e-05f, 3.59912527e-06f);
  q *= q, q *= q;
  return q * q;
}

INLINE Vec tail_distance(Vec x) { return min(abs(x), splat(6)); }

// The erf form of GELU, within 1e-6.
INLINE Vec gelu(Vec x) {
  Vec t = tail_distance(x);
  return max(Vec{}, x) - t * normal_tail(t);
}

// Its derivative, within 1e-6.
INLINE Vec gelu_slope(Vec x) {
  Vec t = tail_distance(x);
  Vec left = normal_tail(t) * polynomial(t, 1.00000134f, -0.797963262f, -0.63591034f, -0.111314893f, 0.0226976273f,
                                         -0.00280505128f, 0.00015970351f);
  return x > 0 ? 1 - left : left;
}

// For powers from -120 to 120.
INLINE Vec exp2(Vec power) {
  Vec rounded = power + 0x1.8p23f;  // leaves the nearest integer in the low bits
  Vec fraction = power - (rounded - 0x1.8p23f);
  Vec rest = polynomial(fraction, 1.00000007f, 0.69314697f, 0.24022120f, 0.055507133f, 0.0096755454f, 0.0013276484f);
  return rest * Vec((Bits(rounded) + 127) << 23);
}

INLINE Vec sigmoid(Vec x) { return 1 / (1 + exp2(min(splat(120), max(splat(-120), x * -1.44269504f)))); }

INLINE Vec uncertainty(Vec mask) { return 1 - 2 * abs(mask - 0.5f); }

INLINE Vec blend(Vec mask, Vec candidate, Vec gate) { return (1 - gate) * mask + gate * candidate; }

}  // namespace fapr
