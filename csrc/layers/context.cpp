#include "context.h"

#include <limits>
#include <numeric>

#include "activations.h"
#include "band.h"
#include "strip.h"

namespace fapr {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();

// The largest of `from` within `radius` steps, and at which step it first occurs.
void find_maxima(const Strip& strip, Index reach, const float* from, Index radius, Index step, float* values,
                 float* places) {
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
    for (Index k = -radius; k <= radius; ++k)
      sum += load(places + at - k * step) == splat(k) ? load(grad + at - k * step) : Vec{};
    store(collected + at, sum);
  });
}

}  // namespace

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
  const Index height = mask.height, plane = mask.pixels(),
              scratch_size = Band::scratch_for(mask) + round_up(mask.width, 16);
  Buffer scratch(threads * scratch_size / L);
  std::vector<float> row_sums(mask.samples * height);
  maps.typed([&](auto* all) {
    share_out(threads, mask.samples * height, [&](int part, Range range) {
      float* values = floats(scratch.data()) + part * scratch_size;
      const Band band(mask, radius, values + round_up(mask.width, 16));
      for (Index row = range.begin; row < range.end; ++row) {
        const Index n = row / height, y = row % height;
        auto* to = all + maps.offset(n, 0, y);
        // One map at a time: they can lie a power of two apart, where interleaved stores evict each other.
        Vec sum{};
        band.row(n, y, [=](Index x, auto lanes, Vec value, Vec spread) INLINE_LAMBDA {
          store(values + x, value), store(to + plane + x, spread, lanes);
        });
        for_each_vector(mask.width, [=, &sum](Index x, auto lanes) INLINE_LAMBDA {
          store(to + x, load(values + x), lanes), sum += load(values + x);
        });
        for_each_vector(mask.width, [=](Index x, auto lanes) INLINE_LAMBDA {
          store(to + 2 * plane + x, uncertainty(load(values + x)), lanes);
        });
        row_sums[row] = total(sum);
      }
    });
    share_out(threads, mask.samples * height, [&](int, Range range) {
      for (Index n = range.begin / height; n * height < range.end; ++n) {
        const Vec area = splat(std::reduce(&row_sums[n * height], &row_sums[n * height] + height, 0.0) / plane);
        const Range rows{std::max<Index>(range.begin - n * height, 0), std::min(range.end - n * height, height)};
        auto* to = all + maps.offset(n, 3, rows.begin);
        for_each_vector(rows.size() * mask.width, [=](Index at, auto lanes) INLINE_LAMBDA { store(to + at, area, lanes); });
      }
    });
  });
}

void context_backward(const View& grad, const View& mask, Index radius, const float* area_grad, const View& grad_mask,
                      int threads) {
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
