// One block of a vision transformer.
#pragma once

#include <array>
#include <vector>

#include "matrix.h"

namespace fapr {

// Attention or the MLP: tokens += out(f(in(norm(tokens)))).
struct Branch {
  // The contiguous weight and bias of the LayerNorm, of `in` and of `out`.
  using Tensors = std::array<const float*, 6>;

  // `in` makes `made` times the width, and `out` reads `read` times the width. Each is held as square matrices.
  Branch(Precision precision, const Tensors& tensors, Index width, Index made, Index read);

  Parameter norm_weight, norm_bias, in_bias, out_bias;
  std::vector<Weights> in, out;
};

class TransformerBlock {
 public:
  static constexpr Index head_width = 64;

  // The MLP is four times as wide. In int8, the two products inside attention are in int16.
  TransformerBlock(Precision precision, Index width, const Branch::Tensors& attention, const Branch::Tensors& mlp,
                   float eps);

  // `x` and `y` are contiguous (samples, tokens, width).
  void operator()(const float* x, Index samples, Index tokens, float* y, int threads) const;

 private:
  void normalise(const float* x, const Branch& branch, const Operand& y) const;
  void project(const float* x, const Sheet& qkv, Vec* scratch) const;
  void finish(const float* x, const Sheet& attended, float* y, Vec* scratch) const;

  Precision precision_;
  Index width_;
  float eps_;
  Branch attention_, mlp_;
};

// Each source, (tokens, width), goes through a LayerNorm without weights, and they are put side by side in y.
void join_normalised(const std::vector<const float*>& sources, Index tokens, Index width, float eps, float* y,
                     int threads);

}  // namespace fapr
