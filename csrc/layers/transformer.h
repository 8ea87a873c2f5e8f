// One block of a vision transformer, in inference.
#pragma once

#include "team.h"

namespace fapr {

constexpr Index head_width = 64;

struct WeightAndBias {
  const float *weight, *bias;
};

// Attention or the MLP: tokens += gain * out(f(in(norm(tokens)))). Contiguous FP32, outputs first.
struct Branch {
  WeightAndBias norm, in, out;
  const float* gain;
};

// `x` and `y` are contiguous (samples, tokens, width). The MLP is four times as wide.
void transformer_block(const float* x, Index samples, Index tokens, Index width, const Branch& attention,
                       const Branch& mlp, float eps, float* y, int threads);

}  // namespace fapr
