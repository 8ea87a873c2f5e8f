// Direct convolutions: a row of the product is the patch of inputs under one output pixel.
#include "convolution.h"

namespace fapr {
namespace {

// Copies `length` floats for each of `count` pixels, or zeros. It writes whole vectors, and so past the end.
INLINE void copy_runs(const float* from, Index step, Index length, float* to, Index pitch, Index count) {
  for_each_vector(length, [=](Index at, auto lanes) INLINE_LAMBDA {
    for (Index i = 0; i < count; ++i) store(to + i * pitch + at, from ? load(from + i * step + at, lanes) : Vec{});
  });
}

// The patches of up to `most` pixels from `at` on, in the order (row, column, channel). Returns how many it made.
INLINE Index gather(const Joined& x, Sweep down, Sweep along, Position at, Index most, float* to, Index pitch) {
  const Maps& first = x.sources[0];
  const Index left = along.source(at.x, 0), room = x.width - left - along.size;
  // Away from the sides, each row of a patch is one run of memory.
  const bool runs = x.sources.size() == 1 && first.width == x.width && along.dilation == 1 && left >= 0 && room >= 0;
  const Index count = runs ? std::min({most, at.width - at.x, room / along.stride + 1}) : 1;
  for (Index i = 0; i < down.size; ++i) {
    const Index row = down.source(at.y, i), length = along.size * first.channels;
    if (runs) {
      copy_runs(within(row, x.height) ? first.at(at.n, row, left) : nullptr, along.stride * first.channels, length, to,
                pitch, count);
      to += length;
      continue;
    }
    for (Index j = 0; j < along.size; ++j) {
      const Index column = along.source(at.x, j);
      const bool inside = within(row, x.height) && within(column, x.width);
      for (const Maps& source : x.sources) {
        const int halved = source.width != x.width;
        copy_runs(inside ? source.at(at.n, row >> halved, column >> halved) : nullptr, 0, source.channels, to, 0, 1);
        to += source.channels;
      }
    }
  }
  copy_runs(nullptr, 0, L, to, pitch, count);
  return count;
}

}  // namespace

void Convolution::pack_patches(const float* weight) {
  const Index depth = weights_.depth, taps = down_.size * along_.size, inputs = depth / taps;
  Vec *stored = scratch_memory(2 * weights_.padded_depth), *values = stored + weights_.padded_depth;
  for (Index block = 0; block < weights_.blocks(); ++block) {
    load_columns(weight + block * L * depth, depth, weights_.columns - block * L, depth, stored);
    for (Index c = 0; c < inputs; ++c)
      for (Index tap = 0; tap < taps; ++tap) values[tap * inputs + c] = stored[c * taps + tap];
    weights_.put(block, 0, values);
  }
}

void Convolution::by_patches(const Joined& x, const Output y, Range pixels, Range panels, Vec* scratch) const {
  const Index count = pixels.size(), pitch = weights_.padded_depth / L + 1;
  const Operand operand(weights_.precision, weights_.depth, count, scratch);
  const Sheet products{scratch + Operand::size_for(weights_.precision, weights_.depth, count), count, panel_blocks,
                       count};
  Vec* const patches = products.data + panel_blocks * count;
  Position at(pixels.begin, y.height, y.width);
  // As many patches at a time as stay in the first-level cache.
  in_passes({0, count}, std::clamp<Index>(vectors_in(24 << 10) / pitch, 1, L), [&](Range some) {
    for (Index done = 0, made; done < some.size(); done += made, at.advance(made))
      made = gather(x, down_, along_, at, some.size() - done, floats(patches + done * pitch), pitch * L);
    operand.encode(some, patches, 1, pitch);
  });

  for (Index panel = panels.begin; panel < panels.end; ++panel) {
    multiply(operand, weights_, panel, products);
    const Index first = panel * panel_columns;
    for_each_vector(std::min<Index>(panel_columns, y.channels - first), [&](Index c, auto lanes) INLINE_LAMBDA {
      const Vec bias = bias_[(first + c) / L];
      for (Index row = 0; row < count; ++row)
        y.put((pixels.begin + row) * y.channels + first + c, products.at(c / L, row) + bias, lanes);
    });
  }
}

void Convolution::to_one_channel(const Maps& source, const Output& result, int threads) const {
  float* weight = floats(scratch_memory(weights_.padded_depth / L));
  for (Index step = 0; step < weights_.depth; ++step)
    weight[step] = weights_.data[Matrix::header + step * panel_blocks][0];
  const Sweep down = down_, along = along_;
  const float bias = bias_[0][0];
  for_each_row(result, threads, [&](Index n, Index row) {
    const Maps x = source;
    const Output y = result;
  auto make = [&](Index first, auto inside, auto channels) INLINE_LAMBDA {
      Vec sums[L];
  UNROLL for (int k = 0; k < L; ++k) sums[k] = Vec{};
      for (Index i = 0; i < down.size; ++i)
        for (Index j = 0; j < along.size && within(down.source(row, i), x.height); ++j) {
          const Index left = along.source(first, j);
          const float *from = x.at(n, down.source(row, i), left), *taps = weight + (i * along.size + j) * channels;
          for (Index c = 0; c < channels; c += L) {
            const Vec tap = load(taps + c, channels - c);
            UNROLL for (int k = 0; k < L; ++k)
              if (inside || within(left + k, x.width)) sums[k] += tap * load(from + k * channels + c, channels - c);
          }
        }
      y.put(y.at(n, row, first) - y.data, across_each(sums, plus) + bias, y.width - first);
    };
    for (Index first = 0; first < y.width; first += L) {
      const bool inside = along.source(first, 0) >= 0 && along.source(first + L - 1, along.size - 1) < x.width;
      // Most networks end in 16 or 32 channels, and a constant count keeps the loop free of masks and offsets.
      if (inside && x.channels == 16) make(first, constant<1>, constant<16>);
      else if (inside && x.channels == 32) make(first, constant<1>, constant<32>);
      else make(first, inside, x.channels);
    }
  });
}

}  // namespace fapr
