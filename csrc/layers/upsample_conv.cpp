#include "upsample_conv.h"

namespace fapr {
namespace {

// How much of low-resolution pixel `low` is in pixel 2 * low - 1 + tap of the doubled axis, which has `size` pixels.
float tap_weight(Index low, int tap, Index size) {
  const Index high = 2 * low - 1 + tap;
  if (high < 0 || high >= size) return 0;
  if (tap == 0 || tap == 3) return 0.25f;
  return high == 0 || high == round_up(size, 2) - 1 ? 1 : 0.75f;
}

// The transpose of bilinear x2.
void halve(const View& high, const View& low, int threads) {
  const Index scratch_size = round_up(3 * low.width + 2, cache_line);
  Buffer scratch(threads * scratch_size);
  share_out(threads, low.samples * low.height, [&](int part, Range range) {
    Vec *line = scratch.data() + part * scratch_size + 1, *result = line + 2 * low.width + 1;
    const Index wide = high.width, narrow = low.width;
    for (Index item = range.begin; item < range.end; ++item)
      for (Index block = 0, n = item / low.height, y = item % low.height; block < low.blocks(); ++block) {
        const Vec* rows[4];
        float weights[4];
        for (int tap = 0; tap < 4; ++tap) {
          rows[tap] = high.block_row(n, std::clamp<Index>(2 * y - 1 + tap, 0, high.height - 1), block);
          weights[tap] = tap_weight(y, tap, high.height);
        }
        line[2 * narrow - 1] = Vec{};
        for (Index x = 0; x < wide; ++x)
          line[x] =
              weights[0] * rows[0][x] + weights[1] * rows[1][x] + weights[2] * rows[2][x] + weights[3] * rows[3][x];
        line[-1] = line[0], line[2 * narrow] = line[2 * narrow - 1];
        for (Index x = 0; x < narrow; ++x)
          result[x] = 0.25f * (line[2 * x - 1] + line[2 * x + 2]) + 0.75f * (line[2 * x] + line[2 * x + 1]);
        low.store_block_row(n, y, block, {0, narrow}, result);
      }
  });
}

}  // namespace

void upsample_conv_backward(const Input& input, const Weight& weight, const View& grad, const View& grad_main,
                            const View& grad_skip, const Weight& grad_weight, int threads) {
  add_weight_gradient(input, grad, grad_weight, threads);
  if (grad_skip.channels) convolve({grad}, weight.transposed_from(input.main.channels), grad_skip, {}, threads);
  if (!grad_main.channels) return;
  const Index vectors = grad_main.blocks() * grad.pixels(),
              step = samples_per_pass(grad.samples, vectors * sizeof(Vec), threads);
  Buffer doubled(step * vectors);
  for_each_pass(grad.samples, step, [&](Range range) {
    View high = View::blocked_at(doubled.data(), range.size(), grad_main.channels, grad.height, grad.width);
    convolve({grad.sliced(range)}, weight.transposed_from(0), high, {}, threads);
    halve(high, grad_main.sliced(range), threads);
  });
}

}  // namespace fapr
