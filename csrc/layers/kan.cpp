// Only four of the eight splines are non-zero at any input, so each token picks its four rows of weights:
// five products an edge with SiLU's, where a dense matrix product takes nine.
#include "kan.h"

#include "activations.h"
#include "product.h"

namespace fapr {
namespace {

constexpr int splines = 8, active = 4;
// The weights from one chunk of inputs to one panel of outputs stay in the first-level cache.
constexpr int chunk = 16, panel = 32, panel_vectors = panel / L, token_group = 8 / panel_vectors;
constexpr Index most_tokens = 264;

// One token's basis functions, over one chunk. Slot j holds the active spline whose number is j modulo 4.
struct alignas(64) Basis {
  float silu[chunk], spline[active][chunk];
  int32_t offset[active][chunk];  // in floats, of the spline's row of weights

  // Lowers `lowest` to the first active spline.
  INLINE void fill(const float* inputs, Index count, Vec& lowest) {
    UNROLL for (int at = 0; at < chunk; at += L) {
      const Vec x = load(inputs + at, count - at);
      store(silu + at, x * sigmoid(x));
      // In knot steps, spline j peaks at j - 3.5. The order of max's arguments sends NaN to row 0.
      const Vec position = min(max(x * 2.5f + 2.5f, Vec{}), splat(splines - active));
      const Ints first = __builtin_convertvector(position, Ints);
      lowest = min(lowest, position);
      UNROLL for (int j = 0; j < active; ++j) {
        const Ints number = first + ((j - first) & (active - 1));
        const Vec peak = __builtin_convertvector(number, Vec) - 3.5f;
        const Vec outer = max(Vec{}, 2 - abs(x * 2.5f - peak)), inner = max(Vec{}, outer - 1);
        store(spline[j] + at, (outer * outer * outer - 4 * inner * inner * inner) * (1.0f / 6));
        write(offset[j] + at, number * panel);
      }
    }
  }
};

// to[column][output] = from[output * stride + column], with zeros beyond `outputs` and `columns`.
template <int Columns>
INLINE void load_transposed(const float* from, Index stride, Index outputs, Index columns, Vec (*to)[panel_vectors]) {
  auto copy = [&](auto value) INLINE_LAMBDA {
    for (int vector = 0; vector < panel_vectors; ++vector)
      for (int at = 0; at < Columns; at += L) {
        Vec square[L];
        UNROLL for (int lane = 0; lane < L; ++lane) square[lane] = value(vector * L + lane, at);
        transpose(square);
        UNROLL for (int lane = 0; lane < L; ++lane) to[at + lane][vector] = square[lane];
      }
  };
  if (outputs >= panel && columns >= Columns) copy([&](int row, int at) INLINE_LAMBDA { return load(from + row * stride + at); });
  else copy([&](int row, int at) { return row < outputs ? load(from + row * stride + at, columns - at) : Vec{}; });
}

// Packed as they are needed, which leaves nothing to go stale between calls.
struct alignas(64) PanelWeights {
  Vec base[chunk][panel_vectors], spline[chunk * splines][panel_vectors];

  NOINLINE void fill(const KanWeights& weights, Index channels, Index output, Index input) {
    const Index at = output * channels + input, outputs = channels - output, inputs = channels - input;
    Vec scaler[chunk][panel_vectors];
    load_transposed<chunk>(weights.base + at, channels, outputs, inputs, base);
    load_transposed<chunk>(weights.scaler + at, channels, outputs, inputs, scaler);
    load_transposed<chunk * splines>(weights.spline + at * splines, channels * splines, outputs, inputs * splines, spline);
    for (int row = 0; row < chunk * splines; ++row)
      UNROLL for (int vector = 0; vector < panel_vectors; ++vector) spline[row][vector] *= scaler[row / splines][vector];
  }
};

// Loads bound this loop, so a row that all tokens need is loaded once. That is SiLU's and, for inputs that
// ReLU has made non-negative, those of splines 4 and 5: the first `Shared` slots.
template <int Tokens, int Shared>
INLINE void accumulate(const Basis* basis, const PanelWeights& weights, Vec* sums, bool first) {
  Tile<Tokens, panel_vectors> tile;
  tile.clear();
  auto add_shared = [&](const Vec* row, auto value_of) INLINE_LAMBDA {
    Vec values[Tokens];
    UNROLL for (int token = 0; token < Tokens; ++token) values[token] = splat(value_of(basis[token]));
    UNROLL for (int vector = 0; vector < panel_vectors; ++vector) {
      Vec weight = row[vector];
#ifdef __AVX2__
      asm("" : "+v"(weight));  // or the compiler loads it again for each token
#endif
      UNROLL for (int token = 0; token < Tokens; ++token) tile.sums[token][vector] += values[token] * weight;
    }
  };
  NO_UNROLL for (int input = 0; input < chunk; ++input) {
    add_shared(weights.base[input], [&](const Basis& own) INLINE_LAMBDA { return own.silu[input]; });
    UNROLL for (int j = 0; j < Shared; ++j)
      add_shared(weights.spline[input * splines + active + j], [&](const Basis& own) INLINE_LAMBDA { return own.spline[j][input]; });
    UNROLL for (int j = Shared; j < active; ++j)
      UNROLL for (int token = 0; token < Tokens; ++token) {
        const float* row = floats(weights.spline[input * splines]) + basis[token].offset[j][input];
        const Vec value = splat(basis[token].spline[j][input]);
        UNROLL for (int vector = 0; vector < panel_vectors; ++vector) tile.sums[token][vector] += value * load(row + vector * L);
      }
  }
  tile.each([&](int token, int vector, Vec sum) INLINE_LAMBDA {
    Vec& to = sums[token * panel_vectors + vector];
    to = first ? sum : to + sum;
  });
}

// `sums` is laid out (panel, token, output).
void kan_layer(const float* x, Index channels, Index all_tokens, Range tokens, const KanWeights& weights, Basis* basis, Vec* sums) {
  PanelWeights packed;
  for (Index input = 0; input < channels; input += chunk) {
    Vec lowest = splat(splines);
    for (Index token = 0; token < tokens.size(); ++token) basis[token].fill(x + (tokens.begin + token) * channels + input, channels - input, lowest);
    const bool rectified = total(lowest < 2 ? splat(1) : Vec{}) == 0;
    for (Index output = 0; output < channels; output += panel) {
      packed.fill(weights, channels, output, input);
      Vec* to = sums + (output / panel * all_tokens + tokens.begin) * panel_vectors;
      for (Index token = 0; token < tokens.size(); token += token_group)
        with_constant<token_group>(tokens.size() - token, [&]<int Tokens>() INLINE_LAMBDA {
          if (rectified) accumulate<Tokens, 2>(basis + token, packed, to + token * panel_vectors, input == 0);
          else accumulate<Tokens, 0>(basis + token, packed, to + token * panel_vectors, input == 0);
        });
    }
  }
}

// `rows` counts the rows of all samples.
void depthwise_relu(const Vec* sums, const KanWeights& weights, const View& y, Range rows) {
  const Index channels = y.channels, height = y.height, width = y.width;
  for (Index c = 0; c < channels; c += L) {
    const Vec scale = load(weights.scale + c, channels - c), shift = load(weights.shift + c, channels - c);
    Vec filter[9];
    for (int tap = 0; tap < 9; ++tap) filter[tap] = scale * load(weights.filter + 9 * c + tap, channels - c, 9);
    const Vec* plane = sums + c / panel * y.samples * y.pixels() * panel_vectors + c % panel / L;
    for (Index row = rows.begin; row < rows.end; ++row) {
      const bool above = row % height > 0, below = row % height < height - 1;
      float* to = static_cast<float*>(y.data) + row * width * channels + c;
      // Each column is read once, and adds to the results on its left, on itself and on its right.
      Vec left = shift, middle = shift;
      for (Index x = 0; x < width; ++x) {
        const Vec* at = plane + (row * width + x) * panel_vectors;
        const Vec column[3] = {above ? at[-width * panel_vectors] : Vec{}, *at, below ? at[width * panel_vectors] : Vec{}};
        Vec right = shift;
        UNROLL for (int i = 0; i < 3; ++i)
          left += filter[3 * i + 2] * column[i], middle += filter[3 * i + 1] * column[i], right += filter[3 * i] * column[i];
        if (x > 0) store(to + (x - 1) * channels, max(Vec{}, left), channels - c);
        left = middle, middle = right;
      }
      store(to + (width - 1) * channels, max(Vec{}, left), channels - c);
    }
  }
}

}  // namespace

void kan_round(const View& x, const KanWeights& weights, const View& y, int threads) {
  const Index tokens = x.samples * x.pixels(), basis_size = vectors_in(most_tokens * sizeof(Basis));
  Buffer scratch(threads * basis_size + ceil_div(x.channels, panel) * tokens * panel_vectors);
  Vec* sums = scratch.data() + threads * basis_size;
  share_out(threads, tokens, [&](int part, Range own) {
    Basis* basis = reinterpret_cast<Basis*>(scratch.data() + part * basis_size);
    for (Index pass = 0, passes = ceil_div(own.size(), most_tokens); pass < passes; ++pass) {
      const Range some = share(own.size(), pass, passes);
      kan_layer(static_cast<const float*>(x.data), x.channels, tokens, {own.begin + some.begin, own.begin + some.end}, weights, basis, sums);
    }
  });
  share_out(threads, y.samples * y.height, [&](int, Range rows) { depthwise_relu(sums, weights, y, rows); });
}

}  // namespace fapr
