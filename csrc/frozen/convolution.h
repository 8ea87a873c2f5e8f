// A convolution with packed weights, and what surrounds it in a U-Net: upsampling and joining before it, and a
// residual and ReLU after it.
#pragma once

#include <vector>

#include "maps.h"
#include "matrix.h"

namespace fapr {

// Maps joined along the channels. One that is half as large is doubled, by repeating its pixels.
struct Joined {
  std::vector<Maps> sources;
  Index height, width;
};

// Where the results go: y = max(floor, result + residual).
struct Output : Maps {
  const float* residual;  // has y's shape, or is null
  float floor;

  INLINE void put(Index at, Vec value, Index lanes) const {
    store(data + at, max(splat(floor), residual ? value + load(residual + at, lanes) : value), lanes);
  }
};

class Convolution {
 public:
  // `weight` is contiguous (outputs, inputs, height, width). `tile` is the side of Winograd's tiles, 4 or 2, or 1 for
  // a direct product. Tiles are not for int8, and need pairs of whole vectors of channels in each source but the last.
  Convolution(Precision precision, Index tile, const float* weight, const float* bias, Index outputs, Index inputs,
              Sweep down, Sweep along);

  void operator()(const Joined& x, const Output& y, int threads) const;

 private:
  template <int Side>
  void pack_tiles(const float* weight);
  template <int Side>
  void by_tiles(const Joined& x, Output y, Range tiles, Range panels, Vec* scratch) const;
  void pack_patches(const float* weight);
  void by_patches(const Joined& x, Output y, Range pixels, Range panels, Vec* scratch) const;
  // One output channel would leave all but one lane of the matrix product idle.
  void to_one_channel(const Maps& x, const Output& y, int threads) const;

  Index tile_;
  Sweep down_, along_;
  Weights weights_;
  Parameter bias_;
};

}  // namespace fapr
