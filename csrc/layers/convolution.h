// 3x3 convolutions with padding 1, by Winograd's method.
//
// Large weights are transformed in cache as they are used. That reads a quarter of the memory that packed
// weights would, and leaves nothing to go stale between calls.
#pragma once

#include "filters.h"
#include "window.h"

namespace fapr {

// How a convolution is shared between threads and cut to fit the caches. It depends on shapes alone.
struct Plan {
  int threads, row_parts, panel_parts;
  Index tiles;          // transformed at a time by one thread
  bool shared_filters;  // small weights are transformed once, for all threads
  Index shared_scratch, part_scratch;

  int parts() const { return row_parts * panel_parts; }
  Index scratch() const { return shared_scratch + parts() * part_scratch; }
  // Threads that share rows would overwrite each other's input.
  bool allows_in_place() const { return panel_parts == 1; }
};

// What is learnt from the results, if `norm` has channels.
struct Epilogue {
  Norm norm = {};  // its statistics are filled
  double eps = 1e-5;
};

Plan plan_convolution(const Input& input, const View& output, int threads, bool in_place = false);

// If the plan allows it, a blocked `output` may be the input's `main`.
void convolve(const Input& input, const Weight& weight, const View& output, const Epilogue& epilogue, const Plan& plan,
              Vec* scratch);

// With scratch memory of its own, and a plan that suits `output`.
void convolve(const Input& input, const Weight& weight, const View& output, const Epilogue& epilogue, int threads);

// Adds to the FP32 `grad_weight`.
void add_weight_gradient(const Input& input, const View& grad, const Weight& grad_weight, int threads);

}  // namespace fapr
