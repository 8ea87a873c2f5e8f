#include "resample.h"

#include <cmath>

#include "matrix.h"

namespace fapr {
namespace {

INLINE Range inside(Sweep sweep, Index position, Index size) {
  return {std::max<Index>(sweep.source(position, 0), 0), std::min(sweep.source(position, sweep.size), size)};
}

// Each output along one axis is a triangular window of the inputs, as wide as the coarser spacing.
class Taps {
 public:
  Taps(Index inputs, Index outputs) : ranges_(outputs) {
    const float scale = float(inputs) / outputs, reach = std::max(scale, 1.0f);
    pitch_ = 2 * std::ceil(reach) + 2, weights_.resize(outputs * pitch_);
    for (Index output = 0; output < outputs; ++output) {
      const float centre = scale * (output + 0.5f);
      const Index begin = std::clamp<Index>(centre - reach + 0.5f, 0, inputs - 1);
      const Index count = std::clamp<Index>(std::min<Index>(centre + reach + 0.5f, inputs) - begin, 1, pitch_);
      float *weights = &weights_[output * pitch_], sum = 0;
      for (Index i = 0; i < count; ++i)
        sum += weights[i] = std::max(0.0f, 1 - std::abs(begin + i - centre + 0.5f) / reach);
      for (Index i = 0; i < count; ++i) weights[i] /= sum;
      ranges_[output] = {begin, begin + count};
    }
  }

  template <class Get>
  INLINE Vec apply(Index output, Get get) const {
    const auto [begin, end] = ranges_[output];
    const float* weights = &weights_[output * pitch_];
    Vec sum = weights[0] * get(begin);
    for (Index i = 1; i < end - begin; ++i) sum += weights[i] * get(begin + i);
    return sum;
  }

 private:
  Index pitch_;
  std::vector<Range> ranges_;
  std::vector<float> weights_;
};

}  // namespace

void max_pool(const Maps& source, Sweep window, const Maps& result, int threads) {
  for_each_row(result, threads, [&](Index n, Index row) {
    const Maps x = source, y = result;
    const Range rows = inside(window, row, x.height);
    for (Index column = 0; column < y.width; ++column) {
      const Range columns = inside(window, column, x.width);
      // Four vectors at a time, which share the cost of the short loops.
      for (Index c = 0; c < x.channels; c += 4 * L)
        with_constant<4>(ceil_div(x.channels - c, L), [&]<int Count>() INLINE_LAMBDA {
          const Index lanes = x.channels - c - (Count - 1) * L;
          Vec highest[Count];
          std::fill_n(highest, Count, splat(-INFINITY));
          for (Index i = rows.begin; i < rows.end; ++i)
            for (Index j = columns.begin; j < columns.end; ++j)
  UNROLL for (int k = 0; k < Count; ++k) {
                const Vec value = load(x.at(n, i, j) + c + k * L, k + 1 < Count ? L : lanes);
                highest[k] = value != value ? value : max(value, highest[k]);
              }
          UNROLL for (int k = 0; k < Count; ++k) store(y.at(n, row, column) + c + k * L, highest[k], k + 1 < Count ? L : lanes);
        });
    }
  });
}

// Each output is 3/4 of the nearer input and 1/4 of the farther, on both axes, with edges repeated.
void double_and_add(const Maps& source, const float* skip, const Maps& result, int threads) {
  auto farther = [](Index at, Index size) { return std::clamp<Index>(at / 2 + (at % 2 ? 1 : -1), 0, size - 1); };
  for_each_row(result, threads, [&](Index n, Index row) {
    const Maps x = source, y = result;
    const float *near = x.at(n, row / 2, 0), *far = x.at(n, farther(row, x.height), 0);
    for (Index column = 0, to = y.at(n, row, 0) - y.data; column < y.width; ++column, to += y.channels) {
      const Index own = column / 2 * x.channels, other = farther(column, x.width) * x.channels;
      for_each_vector(x.channels, [&](Index c, auto lanes) INLINE_LAMBDA {
        auto blend = [&](Index at) INLINE_LAMBDA { return 0.75f * load(near + at + c, lanes) + 0.25f * load(far + at + c, lanes); };
        const Vec value = 0.75f * blend(own) + 0.25f * blend(other);
        store(y.data + to + c, skip ? value + load(skip + to + c, lanes) : value, lanes);
      });
    }
  });
}

// L rows are made at a time. They are transposed in between, so that both axes work on whole vectors.
void resample(const Maps& x, float lowest, float highest, const Maps& y, int threads) {
  const Taps down(x.height, y.height), along(x.width, y.width);
  const Index bands = ceil_div(y.height, L), size = round_up(x.width, L);
  Vec* const scratch = scratch_memory(threads * size);
  share_out(threads, y.samples * bands, [&](int part, Range own) {
    Vec *const columns = scratch + part * size, square[L];
    for (Index band = own.begin; band < own.end; ++band) {
      const Index n = band / bands, top = band % bands * L, rows = std::min<Index>(L, y.height - top), width = x.width;
      const float* from = x.at(n, 0, 0);
      for_each_vector(width, [&](Index left, auto lanes) INLINE_LAMBDA {
        for (Index i = 0; i < L; ++i)
          square[i] = down.apply(top + std::min(i, rows - 1), [&](Index row) INLINE_LAMBDA { return load(from + row * width + left, lanes); });
        transpose(square);
        std::copy_n(square, L, columns + left);
      });
      for_each_vector(y.width, [&](Index left, auto lanes) INLINE_LAMBDA {
        for (Index i = 0; i < lanes; ++i) square[i] = along.apply(left + i, [&](Index column) INLINE_LAMBDA { return columns[column]; });
        transpose(square);
        for (Index i = 0; i < rows; ++i) store(y.at(n, top + i, left), min(splat(highest), max(splat(lowest), square[i])), lanes);
      });
    }
  });
}

void interleave(const float* x, bool grey, const std::vector<std::array<float, 2>>& affines, const Maps& y, int threads) {
  for_each_row(y, threads, [&](Index n, Index row) {
    const Index channels = y.channels, width = y.width;
    float* const to = y.at(n, row, 0);
    for (Index c = 0; c < channels; ++c) {
      const float* from = x + ((grey ? n : n * channels + c) * y.height + row) * width;
      const auto [scale, shift] = affines[c];
      for (Index column = 0; column < width; ++column) to[column * channels + c] = from[column] * scale + shift;
    }
  });
}

}  // namespace fapr
