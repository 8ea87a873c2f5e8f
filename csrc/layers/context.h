#pragma once

#include "view.h"

namespace fapr {

// (samples, 3): the means of the mask, its square and its uncertainty.
void moments(const View& mask, float* means, int threads);

void context(const View& mask, Index radius, const View& maps, int threads);

// `area_grad` is what each sample's pixels receive through the mean.
void context_backward(const View& grad, const View& mask, Index radius, const float* area_grad, const View& grad_mask,
                      int threads);

}  // namespace fapr
