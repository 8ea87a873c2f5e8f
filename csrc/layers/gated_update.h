#pragma once

#include "view.h"

namespace fapr {

// Contiguous maps of one dtype, and a float for each sample.
struct Update {
  Elements mask, candidate, pixel_gate;
  float* sample_gate;
};

void gated_update(const Update& inputs, const View& updated, int threads);

void gated_update_backward(const View& grad, const Update& inputs, const Update& grads, int threads);

}  // namespace fapr
