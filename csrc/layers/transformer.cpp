// A vector's lanes are tokens. Weights are then broadcast from where PyTorch keeps them, with nothing to pack, and
// LayerNorm and softmax never sum across lanes.
#include "transformer.h"

#include <cmath>

#include "activations.h"
#include "product.h"
#include "view.h"

namespace fapr {
namespace {

constexpr int panel_vectors = 3, panel_tokens = panel_vectors * L, rows = accumulators / panel_vectors;
constexpr int line_floats = 16;
// The inputs of this many tokens stay in the second-level cache while the weights pass by.
constexpr Index cached_panels = 288 / panel_tokens;

// One sample's activations, laid out (panel, channel, token in the panel).
struct Sheet {
  Vec* data;
  Index tokens, channels;

  Index vectors() const { return ceil_div(tokens, L); }
  Index panels() const { return ceil_div(tokens, panel_tokens); }
  Index size() const { return panels() * channels * panel_vectors; }
  Index tokens_in(Index panel) const { return std::min<Index>(panel_tokens, tokens - panel * panel_tokens); }
  Vec* at(Index panel, Index channel) const { return data + (panel * channels + channel) * panel_vectors; }
  // Channel c of this vector of tokens is element c * panel_vectors.
  Vec* column(Index vector) const { return at(vector / panel_vectors, 0) + vector % panel_vectors; }

  // Calls work(tile) with a cleared tile as wide as the panel.
  template <class Work>
  INLINE void with_tile(Index panel, Work work) const {
    with_constant<panel_vectors>(ceil_div(tokens_in(panel), L), [&]<int Vectors>() INLINE_LAMBDA {
      Tile<rows, Vectors> tile;
      tile.clear();
      work(tile);
    });
  }
};

void load_tokens(const float* from, const Sheet& to, Index vector) {
  for (Index c = 0; c < to.channels; c += L) {
    Vec square[L];
    UNROLL for (int lane = 0; lane < L; ++lane)
      square[lane] = vector * L + lane < to.tokens ? load(from + (vector * L + lane) * to.channels + c) : Vec{};
    transpose(square);
    UNROLL for (int lane = 0; lane < L; ++lane) to.column(vector)[(c + lane) * panel_vectors] = square[lane];
  }
}

void store_tokens(const Sheet& from, float* to, Index vector) {
  for (Index c = 0; c < from.channels; c += L) {
    Vec square[L];
    UNROLL for (int lane = 0; lane < L; ++lane) square[lane] = from.column(vector)[(c + lane) * panel_vectors];
    transpose(square);
    UNROLL for (int lane = 0; lane < L; ++lane)
      if (vector * L + lane < from.tokens) store(to + (vector * L + lane) * from.channels + c, square[lane]);
  }
}

void layer_norm(const Sheet& x, WeightAndBias norm, float eps, const Sheet& y, Index vector) {
  const Index channels = x.channels;
  const Vec* from = x.column(vector);
  Vec mean{}, scale{}, *to = y.column(vector);
  for (Index c = 0; c < channels; ++c) mean += from[c * panel_vectors];
  mean /= float(channels);
  for (Index c = 0; c < channels; ++c) scale += (from[c * panel_vectors] - mean) * (from[c * panel_vectors] - mean);
  UNROLL for (int lane = 0; lane < L; ++lane) scale[lane] = 1 / std::sqrt(scale[lane] / channels + eps);
  for (Index c = 0; c < channels; ++c)
    to[c * panel_vectors] = (from[c * panel_vectors] - mean) * scale * norm.weight[c] + norm.bias[c];
}

// Calls finish(output, sum, element of y) for y's shape in `weight` times x. `stride` is between the weight's rows.
template <class Finish>
void multiply(const float* weight, Index stride, const Sheet& x, const Sheet& y, int threads, Finish finish) {
  share_out(threads, y.channels / rows, [=](int, Range groups) {
    for_each_pass(x.panels(), cached_panels, [&](Range panels) {
      for (Index output = groups.begin * rows; output < groups.end * rows; output += rows)
        for (Index panel = panels.begin; panel < panels.end; ++panel)
          x.with_tile(panel, [&](auto& tile) INLINE_LAMBDA {
            const float *scalars = weight + output * stride, *inputs = floats(x.at(panel, 0));
            // Each panel fetches its part of the rows that come next.
            const float* ahead = scalars + (rows + (panel - panels.begin) * 2 % rows) * stride;
            for (Index line = 0; line < x.channels; line += line_floats) {
              __builtin_prefetch(ahead + line, 0, 2), __builtin_prefetch(ahead + stride + line, 0, 2);
              NO_UNROLL for (Index c = line; c < line + line_floats; ++c)
                tile.add(scalars + c, stride, inputs + c * panel_tokens);
            }
            Vec* to = y.at(panel, output);
            tile.each([&](int row, int vector, Vec sum) INLINE_LAMBDA {
              finish(output + row, sum, to[row * panel_vectors + vector]);
            });
          });
    });
  });
}

// Replaces a panel's scores by their softmax, up to the factors that it returns in `scales`.
void exponentiate(const Sheet& scores, Vec (&scales)[panel_vectors]) {
  const float to_power = 1.44269504f / std::sqrt(float(head_width));
  for (Index vector = 0; vector < scores.vectors(); ++vector) {
    Vec *column = scores.column(vector), highest = *column, sum{};
    for (Index key = 1; key < scores.channels; ++key) highest = max(highest, column[key * panel_vectors]);
    // The limit keeps subnormal numbers, which are slow, out of the next product.
    for (Index key = 0; key < scores.channels; ++key)
      sum += column[key * panel_vectors] = exp2(max(splat(-60), (column[key * panel_vectors] - highest) * to_power));
    scales[vector] = 1 / sum;
  }
}

// One head, for one panel of queries. `qkv` holds the queries' channels, then the keys', then the values'.
void attend(const Sheet& qkv, Index head, Index panel, Vec* scratch, const Sheet& y) {
  const Index query = head * head_width, key = y.channels + query, value = y.channels + key;
  const Sheet scores{scratch, y.tokens_in(panel), y.tokens};
  for (Index token = 0; token < y.tokens; token += rows)
    y.with_tile(panel, [&](auto& tile) INLINE_LAMBDA {
      const float* keys = floats(qkv.at(token / panel_tokens, key)) + token % panel_tokens;
      const float* queries = floats(qkv.at(panel, query));
      NO_UNROLL for (Index c = 0; c < head_width; ++c) tile.add(keys + c * panel_tokens, 1, queries + c * panel_tokens);
      tile.each([&](int row, int vector, Vec sum) INLINE_LAMBDA { scores.at(0, token + row)[vector] = sum; });
    });
  Vec scales[panel_vectors];
  exponentiate(scores, scales);
  for (Index c = 0; c < head_width; c += rows)
    y.with_tile(panel, [&](auto& tile) INLINE_LAMBDA {
      for (Index other = 0; other < y.panels(); ++other) {
        const float *values = floats(qkv.at(other, value + c)), *shares = floats(scores.at(0, other * panel_tokens));
        const Index count = y.tokens_in(other);
        NO_UNROLL for (Index token = 0; token < count; ++token)
          tile.add(values + token, panel_tokens, shares + token * panel_tokens);
      }
      Vec* to = y.at(panel, query + c);
      tile.each([&](int row, int vector, Vec sum) INLINE_LAMBDA { to[row * panel_vectors + vector] = sum * scales[vector]; });
    });
}

}  // namespace

void transformer_block(const float* x, Index samples, Index tokens, Index width, const Branch& attention,
                       const Branch& mlp, float eps, float* y, int threads) {
  Sheet stream{nullptr, tokens, width}, inputs = stream, hidden = stream, qkv{nullptr, tokens, 3 * width};
  const Index scores_size = round_up(tokens, L) * panel_vectors;
  const Buffer buffer(2 * stream.size() + qkv.size() + threads * scores_size);
  stream.data = buffer.data(), inputs.data = stream.data + stream.size();
  hidden.data = qkv.data = inputs.data + inputs.size();
  Vec* scores = qkv.data + qkv.size();

  auto each_vector = [&](auto work) {
    share_out(threads, stream.vectors(), [&](int, Range own) {
      for (Index vector = own.begin; vector < own.end; ++vector) work(vector);
    });
  };
  // A branch's last layer, from its inputs `first` to `first + width` of `count`.
  auto add_to_stream = [&](const Branch& branch, const Sheet& from, Index first, Index count) {
    multiply(branch.out.weight + first, count, from, stream, threads, [=](Index c, Vec sum, Vec& to) INLINE_LAMBDA {
      to += branch.gain[c] * (sum + (first == 0 ? branch.out.bias[c] : 0));
    });
  };

  for (Index sample = 0; sample < samples; ++sample, x += tokens * width, y += tokens * width) {
    each_vector([&](Index vector) {
      load_tokens(x, stream, vector);
      layer_norm(stream, attention.norm, eps, inputs, vector);
    });
    multiply(attention.in.weight, width, inputs, qkv, threads,
             [bias = attention.in.bias](Index c, Vec sum, Vec& to) INLINE_LAMBDA { to = sum + bias[c]; });
    share_out(threads, width / head_width * qkv.panels(), [&](int part, Range own) {
      for (Index item = own.begin; item < own.end; ++item)
        attend(qkv, item / qkv.panels(), item % qkv.panels(), scores + part * scores_size, inputs);
    });
    add_to_stream(attention, inputs, 0, width);

    each_vector([&](Index vector) { layer_norm(stream, mlp.norm, eps, inputs, vector); });
    // A quarter of the hidden layer at a time, which stays in cache.
    for (Index first = 0; first < 4 * width; first += width) {
      multiply(mlp.in.weight + first * width, width, inputs, hidden, threads,
               [bias = mlp.in.bias + first](Index c, Vec sum, Vec& to) INLINE_LAMBDA { to = gelu(sum + bias[c]); });
      add_to_stream(mlp, hidden, first, 4 * width);
    }
    each_vector([&](Index vector) { store_tokens(stream, y, vector); });
  }
}

}  // namespace fapr
