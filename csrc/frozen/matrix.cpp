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

template <class Format>
constexpr Index block_size_of = panel_columns + has_narrow_sums<Format> * panel_blocks;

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

// Lane i is the Euclidean length of the longest group in row i.
template <class Format>
INLINE Vec longest_groups(const Vec* from, Index along, Index pitch, Index rows, Index blocks) {
  Vec longest{};
  for (Index first = 0; first < blocks; first += Format::group / L) {
    Vec squares[L];
  UNROLL for (int row = 0; row < L; ++row) {
      const Vec* values = from + std::min<Index>(row, rows - 1) * pitch + first * along;
      squares[row] = values[0] * values[0];
      UNROLL for (int i = 1; i < Format::group / L; ++i) squares[row] += values[i * along] * values[i * along];
    }
    longest = max(longest, across_each(squares, plus));
  }
  return sqrt(longest);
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
    Vec sizes = Format::size(across_each(joined, Format::join));
    if constexpr (Format::group)
      sizes = max(Format::range / Format::row_length * longest_groups<Format>(from, along, pitch, to.rows, blocks), sizes);
    const Vec factors = Format::range / sizes;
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
INLINE Vec column_sizes(Vec* values, Index depth) {
  Vec sizes = Format::size(measure<Format, 1>(values, depth, 1));
  if constexpr (constexpr int half = Format::group / 2; half > 0)
    for (const Vec* group = values; group < values + depth; group += Format::group) {
      Vec squares{};
      for (int i = 0; i < half; ++i)
        squares += group[i] * group[i] + group[i + half] * group[i + half], sizes = max(abs(group[i] + group[i + half]), sizes);
      sizes = max(Format::range / Format::column_length * sqrt(squares), sizes);
    }
  return sizes;
}

template <class Format>
void encode_columns(Vec* values, Index depth, float headroom, Vec* to) {
  const Vec sizes = headroom * column_sizes<Format>(values, depth), factors = Format::range / sizes;
  constexpr int32_t offsets = Format::row_offset * 0x01010101u;
  to[0] = sizes * (1 / (Format::range * Format::mixed)), to[panel_blocks] = Vec{};
  Vec *words = to + header, *start = to + panel_blocks;
  for (Index first = 0; first < depth; first += Format::per_word * L) {
    for (Index lane = 0; lane < L; ++lane, words += panel_blocks) {
      *words = to_words<Format, 0>(values + first + lane, L, factors);
      if (offsets) *start = Vec(Format::dot(Ints(*start), Ints{} + offsets, Ints(to_words<Format, 0>(values + first + lane, L, -factors))));
    }
    if constexpr (has_narrow_sums<Format>) start = words, *start = Vec{}, words += panel_blocks;
  }
}

// The tiles of one panel share the fetching of the next, which would otherwise stall the first of them.
template <class Format, int Rows, int Columns>
INLINE void multiply_tile(const Operand& x, Index first, const Vec* panel, Index blocks, const Sheet& y,
                          const char*& ahead, Index ahead_step) {
  using Words = typename Format::Words;
  constexpr bool narrow = has_narrow_sums<Format>;
  Tile<Rows, Columns, Format> tile, wide;
  const float *rows = floats(x.data + first), *columns = floats(panel + header);
  auto start = [&](int, int column) INLINE_LAMBDA { return Words(load(columns - panel_columns + column * L)); };
  auto add = [&](int step) INLINE_LAMBDA {
    __builtin_prefetch(ahead, 0, 2), ahead += ahead_step;
    tile.add(rows + step, L, columns + step * panel_columns);
  };
  if constexpr (narrow) {
    wide.clear();
    for (Index block = 0; block < blocks; ++block, rows += x.stride * L, columns += block_size_of<Format> * L) {
      asm("" : "+m"(wide));  // there are no registers left for it
      tile.fill(start);
      UNROLL for (int step = 0; step < L; ++step) add(step);
      wide.each([&](int row, int column, Words& sum) INLINE_LAMBDA { sum += Format::widened(tile.sums[row][column]); });
    }
  } else {
    if constexpr (is_integer<Format>) tile.fill(start);
    else tile.clear();
    for (Index block = 0, step = x.stride * L - L; block < blocks; ++block, rows += step)
      NO_UNROLL for (const float* end = rows + L; rows != end; rows += 2, columns += 2 * panel_columns) add(0), add(1);
  }
  Vec* const to = y.data + first;
  const float* const scales = x.scales + first;
  const Index stride = y.stride;
  const Vec column_scales[panel_blocks] = {panel[0], panel[Columns - 1]};
  (narrow ? wide : tile).each([&](int row, int column, Words sum) INLINE_LAMBDA {
    if constexpr (is_integer<Format>)
      to[column * stride + row] = __builtin_convertvector(sum, Vec) * (scales[row] * column_scales[column]);
    else to[column * stride + row] = sum;
  });
}

template <class Format, int Columns>
NOINLINE void multiply_panel(Operand x, const Vec* panel, Index size, Sheet y, Slices slices) {
  const int blocks = (size - header) / block_size_of<Format>, rows = x.rows, tiles = ceil_div(rows, tile_rows);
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
      word_blocks(padded_depth / L / with_format(precision, [](auto format) { return format.per_word; })),
      block_size(with_format(precision, []<class Format>(Format) { return block_size_of<Format>; })) {}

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
