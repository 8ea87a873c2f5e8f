// Winograd's convolutions: each position of a transformed tile is a row of one slice of the product.
#include "../layers/winograd.h"
#include "convolution.h"

namespace fapr {
namespace {

using winograd::Cursor;
using winograd::Tiling;

// A tile's scale comes from bounds that real tiles stay far below, so its rows are allowed to be this many times as
// long as other rows, and the weights' columns are that much shorter.
constexpr float headroom = 3;

// One source's pixels under a tile. Neighbours in a doubled source are the same load, and so is their arithmetic.
template <int Side, bool Halved>
struct Window {
  static constexpr int span = Side + 2, distinct = Halved ? span / 2 + 1 : span;
  static constexpr int index(int i) { return Halved ? (i + 1) / 2 : i; }

  const float* corner;
  Index channels, pitch;
  uint32_t rows_inside = 0, columns_inside = 0;

  INLINE Window(const Maps& source, Position at) : channels(source.channels), pitch(source.width * channels) {
    const Index top = (Side >> Halved) * at.y - 1, left = (Side >> Halved) * at.x - 1;
    corner = source.at(at.n, top, left);
    UNROLL for (int i = 0; i < distinct; ++i)
      rows_inside |= within(top + i, source.height) << i, columns_inside |= within(left + i, source.width) << i;
  }

  // Calls work(get), where get(i, j) loads a pixel's channels from c on.
  template <class Work>
  INLINE void at_block(Index c, Work work) const {
    const float* from = corner + c;
    asm("" : "+r"(from));  // or the compiler keeps an address for each pixel on the stack
    if ((rows_inside & columns_inside) == (1 << distinct) - 1 && c + L <= channels) [[likely]]
      return work([&](int i, int j) INLINE_LAMBDA { return load(from + index(i) * pitch + index(j) * channels); });
    Vec padded[distinct][distinct];
    NO_UNROLL for (int i = 0; i < distinct; ++i)
      UNROLL for (int j = 0; j < distinct; ++j)
        padded[i][j] = rows_inside >> i & columns_inside >> j & 1 ? load(from + i * pitch + j * channels, channels - c) : Vec{};
    work([&](int i, int j) INLINE_LAMBDA { return padded[index(i)][index(j)]; });
  }
};

// Takes in each channel's sum of squares over the tile.
template <int Side, bool Halved>
NOINLINE void measure(const Maps& source, Position at, Vec& largest, Vec& all) {
  const Window<Side, Halved> window(source, at);
  for (Index c = 0; c < source.channels; c += L)
    window.at_block(c, [&](auto get) INLINE_LAMBDA {
      Vec sums[Side + 2] = {};
      UNROLL for (int i = 0; i < Side + 2; ++i)
        UNROLL for (int j = 0; j < Side + 2; ++j) sums[j] += get(i, j) * get(i, j);
      UNROLL for (int j = 1; j < Side + 2; ++j) sums[0] += sums[j];
      largest = max(largest, sums[0]), all += sums[0];
    });
}

// Writes a source's blocks from `to` on, `stride` apart. As integers, two blocks make one.
template <int Side, bool Halved, bool Rounds>
NOINLINE void transform(const Maps& source, Position at, Cursor to, Index stride, float scalar) {
  const Window<Side, Halved> window(source, at);
  const Vec factor = splat(scalar);
  auto block = [&](Index c, auto put) INLINE_LAMBDA {
    window.at_block(c, [&](auto get) INLINE_LAMBDA { winograd::both_axes(Tiling<Side>::input, get, put); });
  };
  for (Index c = 0; c < source.channels; c += (1 + Rounds) * L, to.at += stride) {
    Cursor cursor = to;
    if constexpr (Rounds) {
      Bits low[Side + 2][Side + 2];
      block(c, [&](int i, int j, Vec value) INLINE_LAMBDA { low[i][j] = rounded(value, factor); });
      block(c + L, [&](int i, int j, Vec value) INLINE_LAMBDA { cursor.next() = Vec(beside(low[i][j], rounded(value, factor), 16)); });
    } else {
      block(c, [&](int, int, Vec value) INLINE_LAMBDA { cursor.next() = value; });
    }
  }
}

// A tile's one scale comes from its pixels, so that it is rounded as it is transformed.
template <int Side>
void transform_tiles(const Joined& x, Position start, const Operand& operand, Index slice_stride) {
  const bool rounds = operand.precision != Precision::fp32;
  for (Index first = 0; first < operand.rows; first += L) {
    const Index count = std::min<Index>(L, operand.rows - first);
    Vec factors{};
    if (rounds) {
      Vec largest[L] = {}, all[L] = {};
      Position at = start;
      for (Index tile = 0; tile < count; ++tile, at.advance())
        for (const Maps& source : x.sources)
          (source.width == x.width ? measure<Side, false> : measure<Side, true>)(source, at, largest[tile], all[tile]);
      const Vec sizes = Tiling<Side>::gain * Int16::size(max(across_each(largest, larger), across_each(all, plus) / (headroom * headroom)));
      store(operand.scales + first, sizes * (1 / Int16::range)), factors = Int16::range / sizes;
    }
    for (Index tile = 0; tile < count; ++tile, start.advance()) {
      Index block = 0;
      for (const Maps& source : x.sources) {
        const bool halved = source.width != x.width;
        const auto chosen = rounds ? (halved ? transform<Side, true, true> : transform<Side, false, true>)
                                   : (halved ? transform<Side, true, false> : transform<Side, false, false>);
        chosen(source, start, {&operand.at(block >> rounds, first + tile), slice_stride}, operand.stride, factors[tile]);
        block += source.blocks();
      }
    }
  }
}

template <int Side>
NOINLINE void finish(Cursor products, Vec bias, const Output& result, Position at, Index c) {
  const Output y = result;
  const Index corner = y.at(at.n, Side * at.y, Side * at.x) - y.data + c;
  auto write = [&](auto height, auto width, auto lanes) INLINE_LAMBDA {
    winograd::gather(Tiling<Side>::output, products, [&](int row, int column, Vec value) INLINE_LAMBDA {
      if (row < height && column < width) y.put(corner + (row * y.width + column) * y.channels, value + bias, lanes);
    });
  };
  const Index height = y.height - Side * at.y, width = y.width - Side * at.x, lanes = y.channels - c;
  if (height >= Side && width >= Side && lanes >= L) write(constant<Side>, constant<Side>, constant<L>);
  else write(height, width, lanes);
}

// The rows under `tiles`, moved down by `below`.
template <int Side>
void add_pixels(Prefetcher& prefetcher, const Maps& maps, const float* data, int halved, Range tiles, Position grid, Index below) {
  const Index side = Side >> halved;
  for (Position at(tiles.begin, grid.height, grid.width); tiles.size() > 0;) {
    const Index count = std::min(tiles.size(), grid.width - at.x);
    for (Index row = side * at.y + below; row < side * (at.y + 1) + below; ++row) {
      const float* from = data + (maps.at(at.n, row, side * at.x) - maps.data);
      prefetcher.add(from, from + count * side * maps.channels);
    }
    at.advance(count), tiles.begin += count;
  }
}

}  // namespace

template <int Side>
void Convolution::pack_tiles(const float* weight) {
  const Index inputs = weights_.depth, padded = weights_.padded_depth, stride = Sheet::stride_for(padded);
  Vec *stored = scratch_memory(9 * padded + weights_.slices * stride), *values = stored + 9 * padded;
  for (Index block = 0; block < weights_.blocks(); ++block) {
    load_columns(weight + block * L * 9 * inputs, 9 * inputs, weights_.columns - block * L, 9 * inputs, stored);
    for (Index c = 0; c < inputs; ++c)
      winograd::scatter(Tiling<Side>::filter, [&](int i, int j) INLINE_LAMBDA { return stored[9 * c + 3 * i + j]; }, {values + c, stride});
    for (Index slice = 0; slice < weights_.slices; ++slice) weights_.put(block, slice, values + slice * stride, headroom);
  }
}

template <int Side>
void Convolution::by_tiles(const Joined& x, const Output y, Range tiles, Range panels, Vec* scratch) const {
  const Index count = tiles.size(), slices = weights_.slices;
  Operand first(weights_.precision, weights_.depth, count, scratch);
  const Index size = Sheet::stride_for(weights_.word_blocks * first.stride), product_stride = Sheet::stride_for(panel_blocks * count);
  Vec* const products = scratch + slices * size;
  first.scales = floats(products + slices * product_stride);
  const Position start(tiles.begin, ceil_div(y.height, Side), ceil_div(y.width, Side));
  transform_tiles<Side>(x, start, first, size);

  // The pixels that these tiles will write, and those that the next ones will read.
  Prefetcher prefetcher;
  if (count <= 2 * tile_rows) {
    add_pixels<Side>(prefetcher, y, y.data, 0, tiles, start, 0);
    if (y.residual) add_pixels<Side>(prefetcher, y, y.residual, 0, tiles, start, 0);
    for (const Maps& source : x.sources)
      add_pixels<Side>(prefetcher, source, source.data, source.width != x.width, {tiles.end, tiles.end + count}, start, 1);
    prefetcher.spread_over(slices * panels.size());
  }

  for (Index panel = panels.begin; panel < panels.end; ++panel) {
    multiply(first, weights_, panel, {products, count, panel_blocks, count}, {slices, size, product_stride, &prefetcher});
    Position at = start;
    for (Index tile = 0; tile < count; ++tile, at.advance())
      for (Index i = 0, block = panel * panel_blocks; i < weights_.blocks_in(panel); ++i, ++block)
        finish<Side>({products + i * count + tile, product_stride}, bias_[block], y, at, block * L);
  }
}

template void Convolution::pack_tiles<2>(const float*);
template void Convolution::pack_tiles<4>(const float*);
template void Convolution::by_tiles<2>(const Joined&, Output, Range, Range, Vec*) const;
template void Convolution::by_tiles<4>(const Joined&, Output, Range, Range, Vec*) const;

}  // namespace fapr
