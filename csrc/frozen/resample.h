// The layers that change a map's size or layout. PyTorch's take several times as long.
#pragma once

#include <array>

#include "maps.h"

namespace fapr {

// Each window must hold a pixel of x.
void max_pool(const Maps& x, Sweep window, const Maps& y, int threads);

// Bilinear x2, cropped to y's size, plus `skip`, which has y's shape or is null.
void double_and_add(const Maps& x, const float* skip, const Maps& y, int threads);

// Bilinear, with antialiasing along an axis that shrinks, and clamped. Both have one channel.
void resample(const Maps& x, float lowest, float highest, const Maps& y, int threads);

// y = x * scale + shift for each of y's channels. `x` is (samples, y's channels or 1, height, width), and contiguous.
void interleave(const float* x, bool grey, const std::vector<std::array<float, 2>>& affines, const Maps& y,
                int threads);

}  // namespace fapr
