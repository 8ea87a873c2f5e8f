// Moves 3x3 weights between PyTorch's layout and vectors of output channels.
#pragma once

#include "view.h"

namespace fapr {

// L input channels of nine taps each. A lane is an output channel.
using FilterBlock = Vec[L * 9];

// A contiguous (outputs, inputs, 3, 3) weight.
struct Weight : Elements {
  Index inputs = 0;
  // For the gradient of the input channels from `first_input` on: the channel roles swap and the taps reverse.
  bool transposed = false;
  Index first_input = 0;

  Weight transposed_from(Index first) const { return {*this, inputs, true, first}; }

  // Up to L channels each way; the rest of the block is zero.
  void load_block(Range out, Range in, FilterBlock& block) const {
    if (!transposed) return load_stored(out, in, block);
    FilterBlock stored;
    load_stored(in, {first_input + out.begin, first_input + out.end}, stored);
    for (int tap = 0; tap < 9; ++tap) {
      Vec square[L];
    UNROLL for (int lane = 0; lane < L; ++lane) square[lane] = stored[lane * 9 + 8 - tap];
      transpose(square);
      UNROLL for (int lane = 0; lane < L; ++lane) block[lane * 9 + tap] = square[lane];
    }
  }

  // For an FP32 gradient.
  void add_block(Range out, Range in, const FilterBlock& block) const {
    for (Index at = 0, count = in.size() * 9; at < count; at += L) {
      Vec square[L];
      UNROLL for (int lane = 0; lane < L; ++lane) square[lane] = block[at + lane];
      transpose(square);
      for (Index lane = 0; lane < out.size(); ++lane) {
        float* to = static_cast<float*>(data) + ((out.begin + lane) * inputs + in.begin) * 9 + at;
        store(to, load(to, count - at) + square[lane], count - at);
      }
    }
  }

 private:
  void load_stored(Range out, Range in, FilterBlock& block) const {
    typed([&](auto* all) {
      // The block that is read next lies along the rows or, transposed, down them.
      const Index stride = inputs * 9, next = transposed ? L * stride : L * 9;
      auto* from = all + out.begin * stride + in.begin * 9;
      auto copy = [&](auto value) INLINE_LAMBDA {
        for (int at = 0; at < L * 9; at += L) {
          Vec square[L];
          UNROLL for (int lane = 0; lane < L; ++lane) {
            square[lane] = value(lane, at);
            __builtin_prefetch(from + lane * stride + at + next, 0, 2);
          }
          transpose(square);
          UNROLL for (int lane = 0; lane < L; ++lane) block[at + lane] = square[lane];
        }
      };
      if (out.size() == L && in.size() == L) copy([&](int lane, int at) INLINE_LAMBDA { return load(from + lane * stride + at); });
      else copy([&](int lane, int at) { return lane < out.size() ? load(from + lane * stride + at, in.size() * 9 - at) : Vec{}; });
    });
  }
};

}  // namespace fapr
