#include "matrix.h"

#include <optional>

namespace fapr {
namespace {

constexpr Index header = Matrix::header;

Index padded(Precision precision, Index depth) {
  return with_format(precision, [=]<class Format>(Format) {
    if constexpr (is_integer<Format>) return round_up(depth, Format::depth_step);
    else return round_up(depth, L);
  });
}

// Mixes and measures `count` vectors that lie `stride` apart and hold `Lanes` steps of the depth each.
template <class Format, int Lanes>
INLINE Vec measure(Vec* values, Index count, Index stride) {
  Vec joined{};
  if constexpr (Format::mixed == 1) {
    Vec odd{};
    for (Index at = 0; at < count; at += 2)
      joined = Format::join(joined, Format::part(values[at * stride])),
      odd = Format::join(odd, Format::part(values[(at + 1) * stride]));
    joined = Format::join(joined, odd);
  } else {
    constexpr Index apart = Format::mixed_apart / Lanes;
    for (Index first = 0; first < count; first += apart * Format::mixed)
      for (Index at = first; at < first + apart; ++at)
        joined = Format::join(joined, mix<Format>(values + at * stride, apart * stride));
  }
  return joined;
}

// Up to L rows, whose blocks lie `along` apart and whose starts lie `pitch` apart. They may be `to` itself.
template <class Format>
NOINLINE void encode_rows(Vec* from, Index along, Index pitch, const Sheet to, float* scales) {
  if constexpr (is_integer<Format>) {
    const Index blocks = round_up(to.blocks, Format::depth_step / L);
    Vec joined[L] = {};
    for (Index row = 0; row < to.rows; ++row) {
      for (Index block = to.blocks; block < blocks; ++block) from[row * pitch + block * along] = Vec{};
      joined[row] = measure<Format, L>(from + row * pitch, blocks, along);
    }
    const Vec sizes = Format::size(across_each(joined, Format::join)), factors = Format::range / sizes;
    store(scales, sizes * (1 / Format::range), to.rows);
    for (Index block = 0; block < blocks / Format::per_word; ++block, from += Format::per_word * along)
      for (Index row = 0; row < to.rows; ++row)
        to.at(block, row) = to_words<Format, Format::row_offset>(from + row * pitch, along, splat(factors[row]));
  } else if (from != to.data) {
    for (Index block = 0; block < to.blocks; ++block)
      for (Index row = 0; row < to.rows; ++row) to.at(block, row) = from[row * pitch + block * along];
  }
}

template <class Format>
void encode_columns(Vec* values, Index depth, float headroom, Vec* to) {
  const Vec sizes = headroom * Format::size(measure<Format, 1>(values, depth, 1)), factors = Format::range / sizes;
  constexpr int32_t offsets = Format::row_offset * 0x01010101u;
  Ints sum{};
  Vec* words = to + header;
  for (Index first = 0; first < depth; first += Format::per_word * L)
    for (Index lane = 0; lane < L; ++lane, words += panel_blocks) {
      *words = to_words<Format, 0>(values + first + lane, L, factors);
      if (offsets) sum = Format::dot(sum, Ints{} + offsets, Ints(*words));
    }
  to[0] = sizes * (1 / (Format::range * Format::mixed)), to[panel_blocks] = Vec(-sum);
}

// The tiles of one panel share the fetching of the next, which would otherwise stall the first of them.
template <class Format, int Rows, int Columns>
INLINE void multiply_tile(const Operand& x, Index first, const Vec* panel, Index blocks, const Sheet& y,
                          const char*& ahead, Index ahead_step) {
  Tile<Rows, Columns, Format> tile;
  using Words = typename Format::Words;
  if constexpr (is_integer<Format>)
    tile.fill([&](int, int column) INLINE_LAMBDA { return Words(panel[panel_blocks + column]); });
  else tile.clear();
  const float *rows = floats(x.data + first), *columns = floats(panel + header);
  for (Index block = 0, step = x.stride * L - L; block < blocks; ++block, rows += step) {
  NO_UNROLL for (const float* end = rows + L; rows != end; rows += 2, columns += 2 * panel_columns) {
      UNROLL for (int i = 0; i < 2; ++i) {
        __builtin_prefetch(ahead, 0, 2), ahead += ahead_step;
        tile.add(rows + i, L, columns + i * panel_columns);
      }
    }
  }
  Vec* const to = y.data + first;
  const float* const scales = x.scales + first;
  const Index stride = y.stride;
  const Vec column_scales[panel_blocks] = {panel[0], panel[Columns - 1]};
  tile.each([&](int row, int column, Words sum) INLINE_LAMBDA {
    if constexpr (is_integer<Format>)
      to[column * stride + row] = __builtin_convertvector(sum, Vec) * (scales[row] * column_scales[column]);
    else to[column * stride + row] = sum;
  });
}

template <class Format, int Columns>
NOINLINE void multiply_panel(Operand x, const Vec* panel, Index size, Sheet y, Slices slices) {
  const int blocks = (size - header) / panel_columns, rows = x.rows, tiles = ceil_div(rows, tile_rows);
  const Index ahead_step = std::min<int>(64, int(panel_blocks * sizeof(Vec) + tiles - 1) / tiles);
  const Index least = rows / tiles, longer = rows % tiles;
  for (Index slice = 0; slice < slices.count; ++slice, panel += size, x.data += slices.x_stride, y.data += slices.y_stride) {
    const char* ahead = reinterpret_cast<const char*>(panel + size);
    if (slices.meanwhile) slices.meanwhile->fetch_some();
    for (Index tile = 0, first = 0; tile < tiles; first += least + (tile++ < longer))
      with_constant<tile_rows>(least + (tile < longer), [&]<int Rows>() INLINE_LAMBDA {
        multiply_tile<Format, Rows, Columns>(x, first, panel, blocks, y, ahead, ahead_step);
      });
  }
}

}  // namespace

Index Operand::size_for(Precision precision, Index depth, Index rows) {
  return stride_for(padded(precision, depth) / L * stride_for(rows) + ceil_div(rows, L));
}

Operand::Operand(Precision precision, Index depth, Index rows, Vec* memory)
    : Sheet{memory, rows, ceil_div(depth, L), stride_for(rows)},
      precision(precision),
      scales(floats(memory + padded(precision, depth) / L * stride)) {}

void Operand::encode(Range some, Vec* from, Index along, Index pitch) const {
  with_format(precision, [&]<class Format>(Format) {
    for (Index row = some.begin; row < some.end; row += L, from += L * pitch)
      encode_rows<Format>(from, along, pitch, only({row, std::min(some.end, row + L)}), scales + row);
  });
}

Matrix::Matrix(Precision precision, Index depth, Index columns, Index slices)
    : precision(precision),
      depth(depth),
      columns(columns),
      slices(slices),
      padded_depth(padded(precision, depth)),
      word_blocks(padded_depth / L / with_format(precision, [](auto format) { return format.per_word; })) {}

void Matrix::put(Index block, Index slice, Vec* values, float headroom) const {
  const Index steps = padded_depth;
  std::fill(values + depth, values + steps, Vec{});
  Vec* to = panel(block / panel_blocks, slice) + block % panel_blocks;
  with_format(precision, [&]<class Format>(Format) {
    if constexpr (is_integer<Format>) encode_columns<Format>(values, steps, headroom, to);
    else for (Index step = 0; step < steps; ++step) to[header + step * panel_blocks] = values[step];
  });
}

void multiply(const Operand& x, const Matrix& weights, Index panel, const Sheet& y, Slices slices) {
  with_format(weights.precision, [&]<class Format>(Format) {
    with_constant<panel_blocks>(weights.blocks_in(panel), [&]<int Columns>() {
      multiply_panel<Format, Columns>(x, weights.panel(panel, 0), weights.panel_size(), y, slices);
    });
  });
}

void load_columns(const float* from, Index stride, Index count, Index depth, Vec* to) {
  for (Index step = 0; step < depth; step += L) {
    Vec square[L];
    UNROLL for (int lane = 0; lane < L; ++lane)
      square[lane] = lane < count ? load(from + lane * stride + step, depth - step) : Vec{};
    transpose(square);
    std::copy_n(square, L, to + step);
  }
}

Weights::Weights(Matrix shape, const float* weight, Index stride) : Weights(shape) {
  Vec* values = scratch_memory(padded_depth);
  for (Index block = 0; block < blocks(); ++block) {
    load_columns(weight + block * L * stride, stride, columns - block * L, depth, values);
    put(block, 0, values);
  }
}

Vec* scratch_memory(Index vectors) {
  thread_local std::optional<Buffer> memory;
  thread_local Index size = -1;
  if (vectors > size) size = -1, memory.emplace(vectors), size = vectors;
  return memory->data();
}

}  // namespace fapr
