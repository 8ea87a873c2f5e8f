#include "splines.h"

namespace fapr {
namespace {

// Calls visit(place in x, place of the first spline in the basis, lanes).
template <class Visit>
void for_each_input(Index rows, Index channels, int threads, Visit visit) {
  share_out(threads, rows, [&](int, Range range) {
    for (Index row = range.begin; row < range.end; ++row)
      for_each_vector(channels, [&](Index c, auto lanes) INLINE_LAMBDA {
        visit(row * channels + c, row * spline_count * channels + c, lanes);
      });
  });
}

}  // namespace

void splines(const float* x, Index rows, Index channels, float* basis, int threads) {
  prefer_huge_pages(basis, rows * spline_count * channels * sizeof(float));
  for_each_input(rows, channels, threads, [=](Index at, Index first, auto lanes) INLINE_LAMBDA {
    const Vec value = load(x + at, lanes);
    UNROLL for (Index j = 0; j < spline_count; ++j) store(basis + first + j * channels, spline(value, j), lanes);
  });
}

void splines_backward(const float* grad, const float* x, Index rows, Index channels, float* grad_x, int threads) {
  for_each_input(rows, channels, threads, [=](Index at, Index first, auto lanes) INLINE_LAMBDA {
    const Vec value = load(x + at, lanes);
    Vec sum{};
    UNROLL for (Index j = 0; j < spline_count; ++j)
      sum += load(grad + first + j * channels, lanes) * spline_slope(value, j);
    store(grad_x + at, sum, lanes);
  });
}

}  // namespace fapr
