#pragma once

#include "view.h"

namespace fapr {

// Conv3x3 from four maps to `width`, GELU, Conv1x1 to one logit. The four tensors are in PyTorch's order.
struct HeadParameters {
  const Elements* tensors;
  Index width;
};

struct StageMaps {
  View mask, gate, candidate_logit, gate_logit;
};

void stage(const View& mask, const float* area, const View& decoded, const float* sample_gate,
           HeadParameters context_head, HeadParameters gate_head, bool removes, Index radius, const StageMaps& results,
           int threads);

// `grad_parameters` is (width, 38): a hidden unit's 36 weights, its bias and its 1x1 weight.
void head_backward(const View& grad, const View& maps, HeadParameters head, const View& grad_maps,
                   float* grad_parameters, int threads);

}  // namespace fapr
