#include "panels.h"

namespace fapr {
namespace {

using winograd::positions;

// sums(position, input lane, output block) = tiles * grads, summed over the batch's slots.
template <int Columns>
NOINLINE void correlate(const TileBatch& batch, Index block, const Vec* grads, Index stride, Vec* sums) {
  constexpr int Rows = std::min(L, (L == 16 ? 16 : 8) / Columns);
  const Index count = batch.count;
  for (int position = 0; position < positions; ++position, grads += stride) {
    const Vec* tiles = batch.values + position * batch.stride + block * batch.capacity;
    for (int lane = 0; lane < L; lane += Rows, sums += Rows * Columns) {
      Tile<Rows, Columns> tile;
      tile.clear();
  UNROLL_BY_4 for (Index slot = 0; slot < count; ++slot) tile.add(floats(tiles + slot) + lane, 1, floats(grads + slot * Columns));
      tile.each([&](int row, int column, Vec sum) INLINE_LAMBDA { sums[row * Columns + column] = sum; });
    }
  }
}

// Transforms the output gradient of one segment and block.
NOINLINE void transform_grad(const View& grad, const Segment& segment, Index block, winograd::Cursor to, Index step) {
  const Index left = 4 * segment.tiles.begin, width = 4 * segment.tiles.size();
  Vec spare[4][4 * TileBatch::most_in_segment];
  const Vec* rows[4];
  for (int y = 0; y < 4; ++y) {
    const Index present = segment.top + y < grad.height ? std::min(width, grad.width - left) : 0;
    if (grad.blocked && present == width) {
      rows[y] = grad.block_row(segment.sample, segment.top + y, block) + left;
      continue;
    }
    if (present) grad.load_block_row(segment.sample, segment.top + y, block, {left, left + present}, spare[y]);
    std::fill(spare[y] + present, spare[y] + width, Vec{});
    rows[y] = spare[y];
  }
  for (Index x = 0; x < width; x += 4, to.at += step)
    winograd::scatter(winograd::output_transposed, [&](int i, int j) INLINE_LAMBDA { return rows[i][x + j]; }, to);
}

}  // namespace

void add_weight_gradient(const Input& input, const View& grad, const Weight& grad_weight, int threads) {
  if (grad.samples == 0) return;
  const Plan plan = split(grad, threads, tiles_within(256 << 10, input.blocks(), 48), false);
  const Index window_size = Window::scratch_for(input, grad.width, false), stride = position_stride(panel_blocks * plan.tiles);
  const Index part_size = window_size + TileBatch::scratch_for(input.blocks(), plan.tiles) + positions * (stride + L * panel_blocks);
  // Each share of the rows sums into its own copy of the gradient, so the result is repeatable.
  const Index copy_blocks = grad.blocks() * input.blocks(), copies_size = plan.row_parts * copy_blocks * L * 9;
  Buffer scratch(copies_size + plan.parts() * part_size);
  auto partial = [&](Index copy, Index out, Index in) { return scratch.data() + (copy * copy_blocks + out * input.blocks() + in) * L * 9; };

  for_each_part(threads, plan.parts(), [&](int part) {
    const Index copy = part / plan.panel_parts;
    const Range rows = share(tile_row_count(grad), copy, plan.row_parts);
    const Range panels = share(panel_count(grad), part % plan.panel_parts, plan.panel_parts);
    Vec* own = scratch.data() + copies_size + part * part_size;
    Window window(input, grad.height, grad.width, rows, false, own);
    TileBatch batch(input.blocks(), plan.tiles, own + window_size);
    Vec* grads = batch.values + positions * batch.stride;
    Vec* sums = grads + positions * stride;  // too many for a small stack
    std::fill(partial(copy, blocks_of(grad, panels.begin).begin, 0), partial(copy, blocks_of(grad, panels.end - 1).end, 0), Vec{});
    batch.sweep(window, rows, grad.height, grad.width, [&] {
      for (Index panel = panels.begin; panel < panels.end; ++panel) {
        const Range outputs = blocks_of(grad, panel);
        const Index columns = outputs.size();
        for (const Segment& segment : batch)
          for (Index i = 0; i < columns; ++i) transform_grad(grad, segment, outputs.begin + i, {grads + segment.slot * columns + i, stride}, columns);
        for (Index block = 0; block < input.blocks(); ++block) {
          with_constant<panel_blocks>(columns, [&]<int Columns>() { correlate<Columns>(batch, block, grads, stride, sums); });
          for (Index i = 0; i < columns; ++i)
            for (int lane = 0; lane < L; ++lane) {
              Vec* taps = partial(copy, outputs.begin + i, block) + lane * 9;
              winograd::gather(winograd::filter_transposed, {sums + lane * columns + i, L * columns},
                               [&](int y, int x, Vec value) INLINE_LAMBDA { taps[3 * y + x] += value; });
            }
        }
      }
    });
  });

  share_out(threads, copy_blocks, [&](int, Range range) {
    for (Index index = range.begin; index < range.end; ++index) {
      const Index out = index / input.blocks(), in = index % input.blocks();
      FilterBlock sum = {};
      for (Index copy = 0; copy < plan.row_parts; ++copy) {
        const Vec* taps = partial(copy, out, in);
        for (int i = 0; i < L * 9; ++i) sum[i] += taps[i];
      }
      grad_weight.add_block(channels_of(grad, out), input.channels_of(in), sum);
    }
  });
}

}  // namespace fapr
