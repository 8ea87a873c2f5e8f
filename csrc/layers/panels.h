// How a convolution is cut up for threads and caches.
#pragma once

#include "convolution.h"
#include "product.h"
#include "tiles.h"

namespace fapr {

// Output channels are taken a panel of two blocks at a time.
constexpr int panel_blocks = 2, tile_group = accumulators / panel_blocks;

inline Index panel_count(const View& output) { return ceil_div(output.blocks(), panel_blocks); }
inline Index tile_row_count(const View& output) { return output.samples * ceil_div(output.height, 4); }
inline Range channels_of(const View& view, Index block) { return {block * L, std::min(view.channels, block * L + L)}; }

inline Range blocks_of(const View& output, Index panel) {
  return {panel * panel_blocks, std::min(output.blocks(), (panel + 1) * panel_blocks)};
}

// Splitting rows makes each thread transform all the weights; splitting panels, all the input.
// The costs are rough counts of instructions.
inline Plan split(const View& output, int threads, Index most_tiles, bool shared_filters, bool rows_only = false) {
  const Index rows = tile_row_count(output), across = ceil_div(output.width, 4), panels = panel_count(output);
  Plan best{};
  double least = 0;
  for (int panel_parts = 1; panel_parts <= std::min<Index>(rows_only ? 1 : threads, panels); ++panel_parts) {
    int row_parts = std::min<Index>(threads / panel_parts, rows);
    Index tiles = ceil_div(rows, row_parts) * across, batches = ceil_div(tiles, most_tiles);
    double per_block = tiles * winograd::positions * L + (shared_filters ? 0 : batches * 250 * L);
    double cost = 400.0 * tiles + ceil_div(panels, panel_parts) * panel_blocks * per_block;
    if (panel_parts > 1 && cost >= least) continue;
    least = cost;
    best = {threads, row_parts, panel_parts, std::min(tiles, round_up(ceil_div(tiles, batches), tile_group)),
            shared_filters};
  }
  return best;
}

// The most tiles of `blocks` blocks that fit in `bytes`.
inline Index tiles_within(Index bytes, Index blocks, Index least) {
  Index tiles = vectors_in(bytes) / (winograd::positions * blocks) / tile_group * tile_group;
  return std::clamp(tiles, least, TileBatch::most_tiles);
}

}  // namespace fapr
