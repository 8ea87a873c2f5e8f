// Binary entropy in bits, without calls or branches so that it vectorises. Relative error is below 1e-5.
#pragma once

#include "bits.h"

namespace masks {

// log2((1 + s) / (1 - s)) for |s| <= 1/3, by the series of atanh.
SHARED inline float log2_ratio(float s) {
  constexpr float k = 2.88539008f;  // 2 / ln 2
  const float t = s * s;
  return s * (k + t * (k / 3 + t * (k / 5 + t * (k / 7 + t * (k / 9)))));
}

SHARED inline float entropy(float probability) {
  float q = least(probability, 1 - probability);
  q = q < 1e-12f ? 0 : q;  // keeps denormals, which are slow, out of the series
  int32_t bits;
  memcpy(&bits, &q, sizeof q);
  const int exponent = (bits >> 23) - 126;
  bits = (bits & 0x007FFFFF) | 0x3F000000;
  float mantissa;  // in [0.5, 1)
  memcpy(&mantissa, &bits, sizeof q);
  return q * (log2_ratio((1 - mantissa) / (1 + mantissa)) - float(exponent)) + (1 - q) * log2_ratio(q / (2 - q));
}

}  // namespace masks
