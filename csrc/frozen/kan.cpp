#include "kan.h"

#include "../layers/activations.h"
#include "../layers/splines.h"

namespace fapr {
namespace {

constexpr Index most_tokens = 48;

}  // namespace

// The depth runs over (block of inputs, function, lane).
KanRound::KanRound(Precision precision, Index channels, Index functions, const float* edges, const float* filters,
                   const float* bias)
    : functions_(functions), edges_({precision, round_up(channels, L) * functions, channels}), bias_(bias, channels) {
  for (Index tap = 0; tap < 9; ++tap) taps_.emplace_back(filters + tap, channels, 9);
  const Index stored_depth = channels * functions;
  Vec *stored = scratch_memory(2 * edges_.padded_depth), *values = stored + edges_.padded_depth;
  for (Index block = 0; block < edges_.blocks(); ++block) {
    load_columns(edges + block * L * stored_depth, stored_depth, channels - block * L, stored_depth, stored);
    for (Index c = 0; c < round_up(channels, L); ++c)
      for (Index f = 0; f < functions; ++f)
        values[(c / L * functions + f) * L + c % L] = c < channels ? stored[c * functions + f] : Vec{};
    edges_.put(block, 0, values);
  }
}

void KanRound::mix(const Maps& x, Range tokens, const Sheet& sums, Vec* scratch) const {
  const Operand basis(edges_.precision, edges_.depth, tokens.size(), scratch);
  const Index functions = functions_, channels = x.channels, count = tokens.size();
  for (Index block = 0; block < x.blocks(); ++block) {
    const Sheet own = basis.part(block * functions, functions);
    const Index lanes = channels - block * L;
    const float* from = x.data + tokens.begin * channels + block * L;
    for (Index token = 0; token < count; ++token) {
      const Vec value = load(from + token * channels, lanes);
      own.at(0, token) = value * sigmoid(value);
  UNROLL for (Index j = 0; j < spline_count; ++j)
        if (const Index f = j + functions - spline_count; f > 0) own.at(f, token) = spline(value, j);
    }
    // The lanes past the last channel would count towards the rows' scales.
    for (Index f = 1; lanes < L && f < functions; ++f)
      for (Index token = 0; token < count; ++token) own.at(f, token) = keep_first(own.at(f, token), lanes);
  }
  basis.encode();
  for (Index panel = 0; panel < edges_.panels(); ++panel)
    multiply(basis, edges_, panel, sums.part(panel * panel_blocks, panel_blocks).only(tokens));
}

void KanRound::depthwise_relu(const Sheet& sums, const Maps& y, Range rows) const {
  const Index channels = y.channels, height = y.height, width = y.width;
  for (Index c = 0; c < channels; c += L) {
    const Vec bias = bias_[c / L];
    Vec filter[9];
    for (int tap = 0; tap < 9; ++tap) filter[tap] = taps_[tap][c / L];
    for (Index row = rows.begin; row < rows.end; ++row) {
      const bool above = row > 0, below = row < height - 1;
      float* to = y.at(0, row, 0) + c;
      // Each column is read once, and adds to the results on its left, on itself and on its right.
      Vec left = bias, middle = bias;
      for (Index x = 0; x < width; ++x) {
        const Vec* at = &sums.at(c / L, row * width + x);
        const Vec column[3] = {above ? at[-width] : Vec{}, *at, below ? at[width] : Vec{}};
        Vec right = bias;
        UNROLL for (int i = 0; i < 3; ++i)
          left += filter[3 * i + 2] * column[i], middle += filter[3 * i + 1] * column[i], right += filter[3 * i] * column[i];
        if (x > 0) store(to + (x - 1) * channels, max(Vec{}, left), channels - c);
        left = middle, middle = right;
      }
      store(to + (width - 1) * channels, max(Vec{}, left), channels - c);
    }
  }
}

void KanRound::operator()(const Maps& x, const Maps& y, int threads) const {
  const Index tokens = x.height * x.width, stride = Sheet::stride_for(tokens);
  const Index own_size = Operand::size_for(edges_.precision, edges_.depth, most_tokens);
  Vec* const scratch = scratch_memory(threads * own_size + x.blocks() * stride);
  const Sheet sums{scratch + threads * own_size, tokens, x.blocks(), stride};
  for (Index n = 0; n < x.samples; ++n) {
    share_out(threads, tokens, [&](int part, Range own) {
      in_passes(own, most_tokens, [&](Range some) { mix(x.sample(n), some, sums, scratch + part * own_size); });
    });
    share_out(threads, y.height, [&](int, Range rows) { depthwise_relu(sums, y.sample(n), rows); });
  }
}

}  // namespace fapr
