// GroupNorm followed by GELU.
#pragma once

#include "activations.h"
#include "view.h"

namespace fapr {

struct Sums {
  double first = 0, second = 0;
};

struct Statistics {
  float mean, inverse_deviation;
};

// From the sums of (x - pivot) and of its square.
Statistics statistics_of(Sums sums, double count, double pivot, double eps);

// One vector's worth of the normalisation. Centring comes first, so a large mean costs no accuracy.
struct Affine {
  Vec mean, scale, shift;
  INLINE Vec operator()(Vec x) const { return (x - mean) * scale + shift; }
};

// A norm's parameters, with the statistics of the samples at hand.
struct Norm {
  Index channels = 0, groups = 1;
  const float* weight = nullptr;
  const float* bias = nullptr;
  Statistics* statistics = nullptr;  // (samples, groups)

  Statistics of(Index n, Index channel) const { return statistics[n * groups + channel / (channels / groups)]; }

  Norm from_sample(Index n) const { return {channels, groups, weight, bias, statistics + n * groups}; }

  // For a block of L channels. Spare lanes give 0.
  Affine affine(Index n, Index block) const {
    Affine result{};
    for (Index lane = 0, c = block * L; lane < L && c < channels; ++lane, ++c) {
      auto [mean, inverse_deviation] = of(n, c);
      result.mean[lane] = mean, result.scale[lane] = inverse_deviation * weight[c], result.shift[lane] = bias[c];
    }
    return result;
  }
};

// The tensors of a call are dense and share a dtype and a layout: contiguous, channels-last or blocked.
// Fills the norm's statistics.
void group_norm_gelu(const View& x, const Norm& norm, double eps, const View& y, int threads);

// Adds to grad_weight and grad_bias. grad_x may be grad.
void group_norm_gelu_backward(const View& grad, const View& x, const Norm& norm, const View& grad_x, float* grad_weight,
                              float* grad_bias, int threads);

}  // namespace fapr
