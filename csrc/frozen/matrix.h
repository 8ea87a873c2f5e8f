// The one matrix product behind every frozen layer: rows of activations times packed columns of weights.
#pragma once

#include "../layers/team.h"
#include "formats.h"

namespace fapr {

// Columns are taken a panel of two vectors at a time.
constexpr int panel_blocks = 2, panel_columns = panel_blocks * L, tile_rows = accumulators / panel_blocks;

// Rows of numbers, laid out (block of L numbers, row).
struct Sheet {
  Vec* data;
  Index rows, blocks, stride;

  // An odd number of cache lines, so that the blocks of a row fall into different cache sets.
  static Index stride_for(Index vectors) { return (ceil_div(vectors, cache_line) | 1) * cache_line; }

  Vec& at(Index block, Index row) const { return data[block * stride + row]; }
  Sheet part(Index first_block, Index count) const { return {&at(first_block, 0), rows, count, stride}; }
  Sheet only(Range some) const { return {data + some.begin, some.size(), blocks, stride}; }
};

// The left factor of a product: it is filled with floats, and then encoded in place.
struct Operand : Sheet {
  Precision precision;
  float* scales;

  // The vectors that it takes.
  static Index size_for(Precision precision, Index depth, Index rows);
  Operand(Precision precision, Index depth, Index rows, Vec* memory);
  void encode() const { encode({0, rows}, data, stride, 1); }
  // Block b of row i is from[b * along + i * pitch]. There is room for the padded depth, and it is overwritten.
  void encode(Range some, Vec* from, Index along, Index pitch) const;
};

// The right factor: `slices` matrices of one shape, laid out (panel, slice) in the order in which they are read.
struct Matrix {
  Matrix(Precision precision, Index depth, Index columns, Index slices = 1);

  Precision precision;
  Index depth, columns, slices;
  Index padded_depth, word_blocks;  // the depth in numbers, and in vectors of words
  Index block_size;                 // the vectors that a panel holds for each of those
  Vec* data = nullptr;

  // A panel starts with its columns' scales, and the sums that cancel the rows' offset. Narrow sums start afresh in
  // each block, which ends with the next one's.
  static constexpr Index header = 2 * panel_blocks;

  Index blocks() const { return ceil_div(columns, L); }
  Index panels() const { return ceil_div(columns, panel_columns); }
  Index blocks_in(Index panel) const { return std::min<Index>(panel_blocks, blocks() - panel * panel_blocks); }
  Index panel_size() const { return header + word_blocks * block_size; }
  Index size() const { return panels() * slices * panel_size(); }
  Vec* panel(Index panel, Index slice) const { return data + (panel * slices + slice) * panel_size(); }

  // Stores one block of columns. `values` holds a vector for each step of the depth, has room for the padded
  // depth, and is overwritten.
  void put(Index block, Index slice, Vec* values, float headroom = 1) const;
};

// Memory that is needed soon, to be fetched a little at a time while the multipliers are busy.
class Prefetcher {
 public:
  void add(const float* begin, const float* end) {
    if (count_ < most) runs_[count_++] = {begin, end}, floats_ += end - begin;
  }

  void spread_over(Index calls) { lines_ = ceil_div(floats_, calls * line) + 1; }

  INLINE void fetch_some() {
    for (Index left = lines_; left > 0 && next_ < count_; next_ += runs_[next_].begin >= runs_[next_].end) {
      auto [at, end] = runs_[next_];
      for (; left > 0 && at < end; --left, at += line) __builtin_prefetch(at, 0, 2);
      runs_[next_].begin = at;
    }
  }

 private:
  static constexpr Index most = 48, line = 16;
  struct {
    const float *begin, *end;
  } runs_[most];
  Index count_ = 0, next_ = 0, floats_ = 0, lines_ = 0;
};

// How far apart the operands and the results of successive slices lie.
struct Slices {
  Index count = 1, x_stride = 0, y_stride = 0;
  Prefetcher* meanwhile = nullptr;
};

// Writes x times one panel into the first blocks of y.
void multiply(const Operand& x, const Matrix& weights, Index panel, const Sheet& y, Slices slices = {});

// Lane i of to[k] becomes from[i * stride + k], and zero from lane `count` on. `to` has room for whole vectors.
void load_columns(const float* from, Index stride, Index count, Index depth, Vec* to);

// A matrix that owns its memory.
struct Weights : Matrix {
  Buffer memory;

  explicit Weights(Matrix shape) : Matrix(shape), memory(size()) { data = memory.data(); }
  // From a linear layer's weight, whose rows lie `stride` apart.
  Weights(Matrix shape, const float* weight, Index stride);
};

// Floats, padded with zeros to whole vectors.
struct Parameter : Buffer {
  Parameter(const float* values, Index count, Index stride = 1) : Buffer(ceil_div(count, L)) {
    for (Index i = 0; i < count; i += L) data()[i / L] = load(values + i * stride, count - i, stride);
  }
  Vec operator[](Index block) const { return data()[block]; }
};

// The calling thread's working memory, valid until its next call. It is kept, since faulting in fresh pages
// would take as long as a layer does.
Vec* scratch_memory(Index vectors);

}  // namespace fapr
