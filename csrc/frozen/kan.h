// One round of U-KAN's token block: a KAN layer, a depthwise 3x3 convolution with a bias, and ReLU.
#pragma once

#include <vector>

#include "maps.h"
#include "matrix.h"

namespace fapr {

class KanRound {
 public:
  // `edges` is contiguous (outputs, inputs, functions): SiLU, then the last `functions - 1` of the 8 splines.
  // `filters` is contiguous (channels, 3, 3).
  KanRound(Precision precision, Index channels, Index functions, const float* edges, const float* filters,
           const float* bias);

  void operator()(const Maps& x, const Maps& y, int threads) const;

 private:
  void mix(const Maps& x, Range tokens, const Sheet& sums, Vec* scratch) const;
  void depthwise_relu(const Sheet& sums, const Maps& y, Range rows) const;

  Index functions_;
  Weights edges_;
  std::vector<Parameter> taps_;
  Parameter bias_;
};

}  // namespace fapr
