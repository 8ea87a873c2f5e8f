// Channels-last FP32 tensors.
#pragma once

#include "../layers/team.h"

namespace fapr {

// Dense (samples, height, width, channels).
struct Maps {
  float* data = nullptr;
  Index samples = 0, channels = 0, height = 0, width = 0;

  Index blocks() const { return ceil_div(channels, L); }
  Index pixels() const { return samples * height * width; }
  float* at(Index n, Index y, Index x) const { return data + ((n * height + y) * width + x) * channels; }
  Maps sample(Index n) const { return {at(n, 0, 0), 1, channels, height, width}; }
};

// How a window moves along one axis.
struct Sweep {
  Index size, stride, padding, dilation;

  Index source(Index position, Index tap) const { return position * stride - padding + tap * dilation; }
};

// Walks over the cells of each sample's grid.
struct Position {
  Index n, y, x, height, width;

  Position(Index index, Index height, Index width)
      : n(index / (height * width)), y(index / width % height), x(index % width), height(height), width(width) {}

  // Not past the end of the row.
  void advance(Index cells = 1) {
    if ((x += cells) < width) return;
    x = 0;
    if (++y == height) y = 0, ++n;
  }
};

// Calls work(n, row) for each row of y.
template <class Work>
void for_each_row(const Maps& y, int threads, Work work) {
  share_out(threads, y.samples * y.height, [&](int, Range rows) {
    for (Index row = rows.begin; row < rows.end; ++row) work(row / y.height, row % y.height);
  });
}

inline bool within(Index at, Index size) { return uint64_t(at) < uint64_t(size); }

}  // namespace fapr
