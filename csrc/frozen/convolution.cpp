// How a convolution is shared between threads, and cut to fit the caches.
#include "convolution.h"

namespace fapr {

Convolution::Convolution(Precision precision, Index tile, const float* weight, const float* bias, Index outputs,
                         Index inputs, Sweep down, Sweep along)
    : tile_(tile),
      down_(down),
      along_(along),
      weights_(tile == 1 ? Matrix{precision, inputs * down.size * along.size, outputs}
                         : Matrix{precision, inputs, outputs, (tile + 2) * (tile + 2)}),
      bias_(bias, outputs) {
  if (tile == 4) pack_tiles<4>(weight);
  else if (tile == 2) pack_tiles<2>(weight);
  else pack_patches(weight);
}

void Convolution::operator()(const Joined& x, const Output& y, int threads) const {
  const Index rows = y.samples * ceil_div(y.height, tile_) * ceil_div(y.width, tile_), panels = weights_.panels();
  if (rows == 0) return;
  const bool plain = tile_ == 1 && weights_.precision == Precision::fp32 && along_.stride == 1;
  if (y.channels == 1 && plain && x.sources.size() == 1 && x.sources[0].width == x.width)
    return to_one_channel(x.sources[0], y, threads);
  // Threads that split the panels each prepare every row, and those that split the rows each read every weight.
  // The unit of cost is one row times one panel.
  constexpr Index preparing = 1, reading = 12;
  auto cost = [&](Index panel_parts) {
    const Index own_rows = ceil_div(rows, threads / panel_parts), own_panels = ceil_div(panels, panel_parts);
    return own_rows * (preparing + own_panels) + reading * own_panels;
  };
  Index panel_parts = 1;
  for (Index parts = 2; parts <= std::min<Index>(threads, panels); ++parts)
    if (cost(parts) < cost(panel_parts)) panel_parts = parts;
  const Index row_parts = std::min(threads / panel_parts, rows);

  // Rows are taken a few at a time to stay in cache, but enough of them to pay for reading large weights.
  const Index blocks = weights_.padded_depth / L, row_size = weights_.slices * (blocks + panel_blocks);
  const Index fewest = weights_.size() > vectors_in(512 << 10) ? 64 : tile_rows;
  const Index most = std::clamp<Index>(vectors_in(32 << 10) / row_size / tile_rows * tile_rows, fewest, 96);
  const Index size = weights_.slices * (Operand::size_for(weights_.precision, weights_.depth, most) +
                                        Sheet::stride_for(panel_blocks * most)) +
                     Sheet::stride_for(L * (blocks + 1));
  Vec* const scratch = scratch_memory(threads * size);

  const Index passes = std::min(rows, round_up(ceil_div(rows, most), row_parts));
  for_each_task(threads, panel_parts * passes, [&](int part, Index task) {
    const Range some = share(rows, task % passes, passes), columns = share(panels, task / passes, panel_parts);
    if (tile_ == 4) by_tiles<4>(x, y, some, columns, scratch + part * size);
    else if (tile_ == 2) by_tiles<2>(x, y, some, columns, scratch + part * size);
    else by_patches(x, y, some, columns, scratch + part * size);
  });
}

}  // namespace fapr
