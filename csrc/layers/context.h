#pragma once

#include "strip.h"

namespace fapr {

constexpr Index band_planes = 2;

// Loads the mask and computes its band, for the strip and `reach` rows either side; what lies outside
// the map is left undefined. `spare` is the first of `band_planes` planes. The margin is radius + reach or more.
void load_mask_and_band(const Strip& strip, const View& map, Index radius, Index reach, float* mask, float* band, Index spare);

// (samples, 3): the means of the mask, its square and its uncertainty.
void moments(const View& mask, float* means, int threads);

void context(const View& mask, Index radius, const View& maps, int threads);

// `area_grad` is what each sample's pixels receive through the mean.
void context_backward(const View& grad, const View& mask, Index radius, const float* area_grad, const View& grad_mask, int threads);

}  // namespace fapr
