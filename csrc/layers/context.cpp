#include "context.h"

#include <limits>

#include "activations.h"

namespace fapr {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();

// The largest of `from` within `radius` steps, and at which step it first occurs.
void find_maxima(const Strip& strip, Index reach, const float* from, Index radius, Index step, float* values, float* places) {
  strip.each(reach, [=](Index at) {
    Vec best = load(from + at - radius * step), place = splat(-radius);
    for (Index k = 1 - radius; k <= radius; ++k) {
      const Vec value = load(from + at + k * step);
      place = value > best ? splat(k) : place, best = max(value, best);
    }
    store(values + at, best), store(places + at, place);
  });
}

// Its transpose: each pixel collects the gradients of the windows that chose it.
void collect(const Strip& strip, const float* grad, const float* places, Index radius, Index step, float* collected) {
  strip.each(0, [=](Index at) {
    Vec sum{};
    for (Index k = -radius; k <= radius; ++k) sum += load(places + at - k * step) == splat(k) ? load(grad + at - k * step) : Vec{};
    store(collected + at, sum);
  });
}

}  // namespace

void load_mask_and_band(const Strip& strip, const View& map, Index radius, Index reach, float* mask, float* band, Index spare) {
  float *highs = strip.plane(spare), *lows = strip.plane(spare + 1);
  const Index pitch = strip.pitch;
  strip.load(map, 0, radius + reach, mask);
  // `max` and `min` pass over a NaN in their first argument, so NaN stands for a pixel to ignore.
  constexpr float ignored = std::numeric_limits<float>::quiet_NaN();
  strip.fill_outside(radius + reach, ignored, mask);
  auto sweep = [&](auto radius) {
    auto extremes = [=](const float* high, const float* low, Index step) INLINE_LAMBDA {
      Vec most = load(high), least = load(low);
      for (Index k = 1; k <= radius; ++k) {
        most = max(load(high - k * step), max(load(high + k * step), most));
        least = min(load(low - k * step), min(load(low + k * step), least));
      }
      return std::pair{most, least};
    };
    strip.each(reach, [=](Index at) INLINE_LAMBDA {
      auto [most, least] = extremes(mask + at, mask + at, pitch);
      store(highs + at, most), store(lows + at, least);
    });
    for (float* plane : {highs, lows}) std::fill_n(plane - reach * pitch - radius, Index(radius), ignored);
    strip.each(reach, [=](Index at) INLINE_LAMBDA {
      auto [most, least] = extremes(highs + at, lows + at, 1);
      store(band + at, most - least);
    });
  };
  // The default radius is worth unrolling.
  if (radius == 2) sweep(std::integral_constant<Index, 2>{});
  else sweep(radius);
}

void moments(const View& mask, float* means, int threads) {
  std::vector<float> sums(mask.samples * mask.height * 3);
  share_out(threads, mask.samples * mask.height, [&](int, Range range) {
    mask.typed([&](auto* all) {
      const Index width = mask.width, stride = mask.column_stride;
      for (Index row = range.begin; row < range.end; ++row) {
        auto* from = all + mask.offset(row / mask.height, 0, row % mask.height);
        // The zeros after the row's end have no uncertainty, so they add nothing.
        Vec values{}, squares{}, doubts{};
        for (Index x = 0; x < width; x += L) {
          const Vec value = load(from + x * stride, width - x, stride);
          values += value, squares += value * value, doubts += uncertainty(value);
        }
        sums[3 * row] = total(values), sums[3 * row + 1] = total(squares), sums[3 * row + 2] = total(doubts);
      }
    });
  });
  for (Index n = 0; n < mask.samples; ++n)
    for (int kind = 0; kind < 3; ++kind) {
      double sum = 0;
      for (Index y = 0; y < mask.height; ++y) sum += sums[3 * (n * mask.height + y) + kind];
      means[3 * n + kind] = sum / mask.pixels();
    }
}

void context(const View& mask, Index radius, const View& maps, int threads) {
  maps.expect_writes();
  std::vector<float> means(3 * mask.samples);
  moments(mask, means.data(), threads);
  Strip::cover(mask, radius, 2 + band_planes, threads, [&](int, const Strip& strip) {
    float *values = strip.plane(0), *band = strip.plane(1);
    load_mask_and_band(strip, mask, radius, 0, values, band, 2);
    const Vec area = splat(means[3 * strip.sample]);
    maps.typed([&](auto* all) {
      const Index width = strip.width, plane = maps.channel_stride;
      for (Index y = strip.rows.begin, at = 0; y < strip.rows.end; ++y, at += strip.pitch) {
        auto* to = all + maps.offset(strip.sample, 0, y);
        for (Index x = 0; x < width; x += L) {
          const Vec value = load(values + at + x);
          store(to + x, value, width - x), store(to + plane + x, load(band + at + x), width - x);
          store(to + 2 * plane + x, uncertainty(value), width - x), store(to + 3 * plane + x, area, width - x);
        }
      }
    });
  });
}

void context_backward(const View& grad, const View& mask, Index radius, const float* area_grad, const View& grad_mask, int threads) {
  grad_mask.expect_writes();
  Strip::cover(mask, 2 * radius, 8, threads, [&](int, const Strip& strip) {
    float *values = strip.plane(0), *sum = strip.plane(1), *incoming = strip.plane(2), *row_maxima = strip.plane(3);
    float *columns = strip.plane(4), *rows = strip.plane(5), *row_grads = strip.plane(6), *routed = strip.plane(7);
    strip.load(mask, 0, 2 * radius, values), strip.load(grad, 0, 0, sum), strip.load(grad, 2, 0, incoming);
    const float spread = area_grad[strip.sample];
    strip.each(0, [=](Index at) {
      store(sum + at, load(sum + at) + spread - 2 * sign(load(values + at) - 0.5f) * load(incoming + at));
    });

    // The band is max(mask) + max(-mask). Searching along rows, then down, finds the first in reading order.
    strip.load(grad, 1, radius, incoming), strip.fill_outside(radius, 0, incoming);
    for (float direction : {1.0f, -1.0f}) {
      strip.each(2 * radius, [=](Index at) { store(values + at, direction * load(values + at)); });
      strip.fill_outside(2 * radius, -infinity, values);
      find_maxima(strip, 2 * radius, values, radius, 1, row_maxima, columns);
      find_maxima(strip, radius, row_maxima, radius, strip.pitch, routed, rows);
      collect(strip, incoming, rows, radius, strip.pitch, row_grads);
      collect(strip, row_grads, columns, radius, 1, routed);
      strip.each(0, [=](Index at) { store(sum + at, load(sum + at) + direction * load(routed + at)); });
    }
    strip.store(sum, grad_mask, 0);
  });
}

}  // namespace fapr
