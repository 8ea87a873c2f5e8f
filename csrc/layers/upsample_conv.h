#pragma once

#include "convolution.h"

namespace fapr {

// Gradients of a convolution whose input is doubled. Adds to grad_weight; a view without channels is not computed.
void upsample_conv_backward(const Input& input, const Weight& weight, const View& grad, const View& grad_main,
                            const View& grad_skip, const Weight& grad_weight, int threads);

}  // namespace fapr
