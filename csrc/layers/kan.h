// One round of U-KAN's token block: a KAN layer, a depthwise 3x3 convolution, a scale and shift, and ReLU.
#pragma once

#include "view.h"

namespace fapr {

// Contiguous FP32, for C channels.
struct KanWeights {
  const float *base, *spline, *scaler;  // (C, C), (C, C, 8) and (C, C), outputs first
  const float *filter, *scale, *shift;  // (C, 3, 3), (C) and (C)
};

// `x` and `y` are dense, FP32 and channels-last.
void kan_round(const View& x, const KanWeights& weights, const View& y, int threads);

}  // namespace fapr
