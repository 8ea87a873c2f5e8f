// The input tiles that one thread has transformed and not yet multiplied.
#pragma once

#include "window.h"
#include "winograd.h"

namespace fapr {

// Neighbouring tiles of one tile row, and their place in the batch of tiles.
struct Segment {
  Index tile_row, sample, top;
  Range tiles;
  Index slot;
};

// An odd number of cache lines, so that the 36 values of a tile fall into different cache sets.
inline Index position_stride(Index vectors) { return (ceil_div(vectors, cache_line) | 1) * cache_line; }

class TileBatch {
 public:
  static constexpr Index most_tiles = 96;
  // A segment's pixels pass through the stack, which may be as small as 128 KB.
  static constexpr Index most_in_segment = 32;

  static Index scratch_for(Index blocks, Index capacity) {
    return winograd::positions * position_stride(blocks * capacity);
  }

  // `values` is laid out (position, block, slot).
  TileBatch(Index blocks, Index capacity, Vec* values)
      : blocks(blocks), capacity(capacity), stride(position_stride(blocks * capacity)), values(values) {}

  const Index blocks, capacity, stride;
  Vec* const values;
  Index count = 0;

  const Segment* begin() const { return segments_; }
  const Segment* end() const { return segments_ + segment_count_; }

  // Transforms every tile of `tile_rows`, calling consume() whenever the batch is full, and at the end.
  template <class Consume>
  void sweep(Window& window, Range tile_rows, Index height, Index width, Consume consume) {
    const Index per_sample = ceil_div(height, 4), across = ceil_div(width, 4);
    for (Index row = tile_rows.begin; row < tile_rows.end; ++row) {
      window.move_to(row);
      for (Index tile = 0; tile < across;) {
        Range tiles{tile, std::min({across, tile + capacity - count, tile + most_in_segment})};
        transform(window, tiles);
        segments_[segment_count_++] = {row, row / per_sample, row % per_sample * 4, tiles, count};
        count += tiles.size(), tile = tiles.end;
        if (count == capacity || (tile == across && row + 1 == tile_rows.end)) consume(), count = segment_count_ = 0;
      }
    }
  }

 private:
  NOINLINE void transform(const Window& window, Range tiles) const {
    for (Index block = 0; block < blocks; ++block) {
      const Vec* rows[6];
      for (int i = 0; i < 6; ++i) rows[i] = window.row(i, block);
      Vec* to = values + block * capacity + count;
      for (Index x = 4 * tiles.begin; x < 4 * tiles.end; x += 4)
        winograd::scatter(winograd::input, [&](int i, int j) INLINE_LAMBDA { return rows[i][x + j]; }, {to++, stride});
    }
  }

  Segment segments_[most_tiles];
  Index segment_count_ = 0;
};

}  // namespace fapr
