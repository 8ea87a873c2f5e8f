#include "stage.h"

#include "activations.h"
#include "band.h"
#include "product.h"
#include "strip.h"

namespace fapr {
namespace {

// A register tile is four hidden units, or the four maps, by a span of pixels.
constexpr int units = 4, span = L == 16 ? 4 : 3, taps = 36;
using Pixels = Tile<units, span>;

// A head's parameters as floats, padded with idle units to whole tiles.
struct Head {
  explicit Head(HeadParameters head) : width(round_up(head.width, units)) {
    auto padded = [&](int index, Index each) {
      auto values = head.tensors[index].as_floats(head.width * each);
      values.resize(width * each);
      return values;
    };
    weight = padded(0, taps), bias = padded(1, 1), logit_weight = padded(2, 1),
    logit_bias = head.tensors[3].as_floats(1)[0];
  }

  Index width;
  std::vector<float> weight, bias, logit_weight;
  float logit_bias;

  // Before GELU. `maps` points into the first of four neighbouring planes.
  INLINE Pixels hidden(const Strip& strip, const float* maps, Index unit) const {
    Pixels tile;
    tile.fill([&](int row, int) INLINE_LAMBDA { return splat(bias[unit + row]); });
    const float* filter = &weight[unit * taps];
    const Index pitch = strip.pitch;
    NO_UNROLL for (int map = 0; map < 4; ++map, maps += strip.plane_size, filter += 9)
      UNROLL for (int tap = 0; tap < 9; ++tap) tile.add(filter + tap, taps, maps + (tap / 3 - 1) * pitch + tap % 3 - 1);
    return tile;
  }

  // Reads planes 0 to 3, after giving them the convolution's zero padding.
  NOINLINE void apply(const Strip& strip, float* logits) const {
    for (int map = 0; map < 4; ++map) strip.fill_outside(1, 0, strip.plane(map));
    const float* maps = strip.plane(0);
    for (Index at = 0, end = strip.rows.size() * strip.pitch; at < end; at += span * L) {
      Vec sums[span];
      std::fill_n(sums, span, splat(logit_bias));
      for (Index unit = 0; unit < width; unit += units)
        hidden(strip, maps + at, unit).each([&](int row, int column, Vec value) INLINE_LAMBDA {
          sums[column] += logit_weight[unit + row] * gelu(value);
        });
      for (int column = 0; column < span; ++column) store(logits + at + column * L, sums[column]);
    }
  }
};

// Planes of the backward pass, after the four maps.
constexpr Index grad_plane = 4, own_grad_plane = 5, result_planes = 6, hidden_planes = 10;

// The gradient before GELU, on the strip and a row either side. Also sums the 1x1 weights' gradients.
NOINLINE void hidden_gradients(const Head& head, const Strip& strip, Index unit, double* sums) {
  const float *maps = strip.plane(0), *grad = strip.plane(grad_plane), *own_grad = strip.plane(own_grad_plane);
  float* hidden = strip.plane(hidden_planes + unit);
  const Index plane_size = strip.plane_size;
  Vec products[units] = {};
  for (Index at = -strip.pitch, end = (strip.rows.size() + 1) * strip.pitch; at < end; at += span * L)
    head.hidden(strip, maps + at, unit).each([&](int row, int column, Vec value) INLINE_LAMBDA {
      const Index pixel = at + column * L;
      products[row] += load(own_grad + pixel) * gelu(value);
      store(hidden + row * plane_size + pixel, head.logit_weight[unit + row] * load(grad + pixel) * gelu_slope(value));
    });
  for (int row = 0; row < units; ++row) sums[(unit + row) * (taps + 2) + taps + 1] += total(products[row]);
}

NOINLINE void filter_gradients(const Strip& strip, Index unit, double* sums) {
  const float* hidden = strip.plane(hidden_planes + unit);
  const Index plane_size = strip.plane_size;
  for (int tap = 0; tap < taps; tap += 3) {
    const float* from = strip.plane(tap / 9) + (tap % 9 / 3 - 1) * strip.pitch - 1;
    Tile<units, 3> tile;
    tile.clear();
    strip.each(0, [&](Index at) INLINE_LAMBDA {
      const Vec values[] = {load(from + at), load(from + at + 1), load(from + at + 2)};
      tile.each([&](int row, int column, Vec& sum) INLINE_LAMBDA { sum += load(hidden + row * plane_size + at) * values[column]; });
    });
    tile.each([&](int row, int column, Vec sum) INLINE_LAMBDA { sums[(unit + row) * (taps + 2) + tap + column] += total(sum); });
  }
  Tile<units, 1> biases;
  biases.clear();
  strip.each(0, [&](Index at) INLINE_LAMBDA {
    biases.each([&](int row, int, Vec& sum) INLINE_LAMBDA { sum += load(hidden + row * plane_size + at); });
  });
  biases.each([&](int row, int, Vec sum) INLINE_LAMBDA { sums[(unit + row) * (taps + 2) + taps] += total(sum); });
}

NOINLINE void map_gradients(const Head& head, const Strip& strip) {
  const Index pitch = strip.pitch, plane_size = strip.plane_size;
  const float* hidden = strip.plane(hidden_planes);
  float* results = strip.plane(result_planes);
  for (Index at = 0, end = strip.rows.size() * pitch; at < end; at += span * L) {
    Pixels tile;
    tile.clear();
    for (Index unit = 0; unit < head.width; ++unit) {
      const float *filter = &head.weight[unit * taps], *from = hidden + unit * plane_size + at;
      UNROLL for (int tap = 0; tap < 9; ++tap) tile.add(filter + tap, 9, from - (tap / 3 - 1) * pitch - (tap % 3 - 1));
    }
    tile.each([&](int map, int column, Vec sum) INLINE_LAMBDA { store(results + map * plane_size + at + column * L, sum); });
  }
}

}  // namespace

void stage(const View& mask, const float* area, const View& decoded, const float* sample_gate, HeadParameters context_head,
           HeadParameters gate_head, bool removes, Index radius, const StageMaps& results, int threads) {
  const Head proposer(context_head), gater(gate_head);
  for (const View& map : {results.mask, results.gate, results.candidate_logit, results.gate_logit}) map.expect_writes();

  Buffer band_scratch(threads * Band::scratch_for(mask) / L);
  Strip::cover(mask, 1, 6, threads, [&](int part, const Strip& strip) {
    float *values = strip.plane(0), *bands = strip.plane(1), *doubts = strip.plane(2), *means = strip.plane(3);
    float *logits = strip.plane(4), *prior = strip.plane(5);
    const Band band(mask, radius, floats(band_scratch.data()) + part * Band::scratch_for(mask));
    const Vec mean = splat(area[strip.sample]);
    for (Index y = std::max<Index>(strip.rows.begin - 1, 0); y <= std::min(strip.rows.end, mask.height - 1); ++y)
      band.row(strip.sample, y, [=, row = (y - strip.rows.begin) * strip.pitch](Index x, auto, Vec value, Vec spread) INLINE_LAMBDA {
        store(values + row + x, value), store(bands + row + x, spread);
        store(doubts + row + x, uncertainty(value)), store(means + row + x, mean);
      });
    proposer.apply(strip, logits);
    strip.load(decoded, 0, 0, prior);
    strip.each(0, [=](Index at) { store(logits + at, load(logits + at) + load(prior + at)); });
    strip.store(logits, results.candidate_logit, 0);
  });

  Strip::cover(mask, 1, 5, threads, [&](int, const Strip& strip) {
    float *values = strip.plane(0), *candidates = strip.plane(1), *changes = strip.plane(2), *regions = strip.plane(3), *gates = strip.plane(4);
    strip.load(mask, 0, 1, values), strip.load(results.candidate_logit, 0, 1, candidates);
    strip.each(1, [=](Index at) {
      const Vec value = load(values + at), candidate = sigmoid(load(candidates + at));
      store(candidates + at, candidate), store(changes + at, candidate - value);
      store(regions + at, removes ? value * (1 - candidate) : (1 - value) * candidate);
    });
    gater.apply(strip, gates);
    strip.store(gates, results.gate_logit, 0);
    const float opening = sample_gate[strip.sample];
    strip.each(0, [=](Index at) {
      const Vec gate = opening * sigmoid(load(gates + at));
      store(gates + at, gate), store(values + at, blend(load(values + at), load(candidates + at), gate));
    });
    strip.store(values, results.mask, 0), strip.store(gates, results.gate, 0);
  });
}

void head_backward(const View& grad, const View& maps, HeadParameters parameters, const View& grad_maps, float* grad_parameters, int threads) {
  const Head head(parameters);
  const Index slots = round_up(head.width * (taps + 2), 8);
  std::vector<double> partial(threads * slots);
  Strip::cover(grad, 2, hidden_planes + head.width, threads, [&](int part, const Strip& strip) {
    for (int map = 0; map < 4; ++map) strip.load(maps, map, 2, strip.plane(map)), strip.fill_outside(2, 0, strip.plane(map));
    strip.load(grad, 0, 1, strip.plane(grad_plane)), strip.fill_outside(1, 0, strip.plane(grad_plane));
    // Parameters sum over the strip's own rows only; its neighbours count theirs.
    float* own_grad = strip.plane(own_grad_plane);
    const Index own = strip.rows.size() * strip.pitch;
    std::copy_n(strip.plane(grad_plane), own, own_grad), std::fill_n(own_grad + own, strip.pitch + span * L, 0.0f);
    for (Index unit = 0; unit < head.width; unit += units) {
      hidden_gradients(head, strip, unit, &partial[part * slots]);
      filter_gradients(strip, unit, &partial[part * slots]);
    }
    map_gradients(head, strip);
    for (int map = 0; map < 4; ++map) strip.store(strip.plane(result_planes + map), grad_maps, map);
  });
  for (Index slot = 0; slot < parameters.width * (taps + 2); ++slot) {
    double sum = 0;
    for (int part = 0; part < threads; ++part) sum += partial[part * slots + slot];
    grad_parameters[slot] = sum;
  }
}

}  // namespace fapr
