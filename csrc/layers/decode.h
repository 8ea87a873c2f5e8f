// A whole decoder. Only raw convolution outputs exist in memory: each reader normalises and activates them.
#pragma once

#include "view.h"

namespace fapr {

// In the order of fapr_fast.ops.decode.
struct Decoder {
  std::vector<View> features;
  std::vector<Elements> parameters;
  std::vector<Index> widths;
  Index groups;
};

// For training, `saved` receives each layer's blocked output, then each layer's statistics. Otherwise it is null.
void decode(const Decoder& decoder, const View& logits, float* saved, int threads);

// Adds to the FP32 `grad_parameters`, and writes `grad_features` unless it is empty.
void decode_backward(const Decoder& decoder, const View& grad, float* saved,
                     const std::vector<Elements>& grad_parameters, const std::vector<View>& grad_features, int threads);

}  // namespace fapr
