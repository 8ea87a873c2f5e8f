#include "convolution.h"

#include "product.h"
#include "tiles.h"

namespace fapr {
namespace {

using winograd::positions;

// Output channels are taken a panel of two blocks at a time, and input channels 64 at a time.
constexpr int panel_blocks = 2, tile_group = accumulators / panel_blocks;
constexpr Index chunk_blocks = 64 / L;

Index panel_count(const View& output) { return ceil_div(output.blocks(), panel_blocks); }
Index tile_row_count(const View& output) { return output.samples * ceil_div(output.height, 4); }
Range channels_of(const View& view, Index block) { return {block * L, std::min(view.channels, block * L + L)}; }

Range blocks_of(const View& output, Index panel) {
  return {panel * panel_blocks, std::min(output.blocks(), (panel + 1) * panel_blocks)};
}

// Splitting rows makes each thread transform all the weights; splitting panels, all the input.
// The costs are rough counts of instructions.
Plan split(const View& output, int threads, Index most_tiles, bool shared_filters, bool rows_only = false) {
  const Index rows = tile_row_count(output), across = ceil_div(output.width, 4), panels = panel_count(output);
  Plan best{};
  double least = 0;
  for (int panel_parts = 1; panel_parts <= std::min<Index>(rows_only ? 1 : threads, panels); ++panel_parts) {
    int row_parts = std::min<Index>(threads / panel_parts, rows);
    Index tiles = ceil_div(rows, row_parts) * across, batches = ceil_div(tiles, most_tiles);
    double per_block = tiles * positions * L + (shared_filters ? 0 : batches * 250 * L);
    double cost = 400.0 * tiles + ceil_div(panels, panel_parts) * panel_blocks * per_block;
    if (panel_parts > 1 && cost >= least) continue;
    least = cost;
    best = {threads, row_parts, panel_parts, std::min(tiles, round_up(ceil_div(tiles, batches), tile_group)), shared_filters};
  }
  return best;
}

// The most tiles of `blocks` blocks that fit in `bytes`.
Index tiles_within(Index bytes, Index blocks, Index least) {
  Index tiles = vectors_in(bytes) / (positions * blocks) / tile_group * tile_group;
  return std::clamp(tiles, least, TileBatch::most_tiles);
}

// Transformed weights of one panel and one chunk, laid out (position, input channel, output block).
struct Filters {
  static Index stride_for(const Input& input) { return position_stride(std::min(input.blocks(), chunk_blocks) * L * panel_blocks); }

  Vec* values;
  Index stride;

  __attribute__((noinline)) void fill(const Input& input, const Weight& weight, const View& output, Range outputs, Range inputs) const {
    FilterBlock taps[panel_blocks];
    Vec* to = values;
    for (Index block = inputs.begin; block < inputs.end; ++block) {
      for (Index i = 0; i < outputs.size(); ++i) weight.load_block(channels_of(output, outputs.begin + i), input.channels_of(block), taps[i]);
      for (int lane = 0; lane < L; ++lane)
        for (Index i = 0; i < outputs.size(); ++i) {
          const Vec* from = taps[i] + lane * 9;
          winograd::scatter(winograd::filter, [&](int y, int x) INLINE_LAMBDA { return from[3 * y + x]; }, {to++, stride});
        }
    }
  }
};

template <int Rows, int Columns>
INLINE void multiply_group(const Vec* tiles, Index block_stride, Index blocks, const Vec* filters, Vec* products, bool first) {
  Tile<Rows, Columns> tile;
  if (first) tile.clear();
  else tile.fill([&](int row, int column) INLINE_LAMBDA { return products[row * Columns + column]; });
  for (Index block = 0; block < blocks; ++block, tiles += block_stride, filters += L * Columns) {
    _Pragma("GCC unroll 4") for (int lane = 0; lane < L; ++lane) tile.add(floats(tiles) + lane, L, floats(filters + lane * Columns));
  }
  tile.each([&](int row, int column, Vec sum) INLINE_LAMBDA { products[row * Columns + column] = sum; });
}

// products(position, slot, output block) += tiles * filters, over one chunk of input blocks.
template <int Columns>
__attribute__((noinline)) void multiply(const TileBatch& batch, Range inputs, Filters filters, Vec* products, Index stride) {
  const Index count = batch.count, capacity = batch.capacity, blocks = inputs.size();
  for (int position = 0; position < positions; ++position) {
    const Vec* tiles = batch.values + position * batch.stride + inputs.begin * capacity;
    const Vec* weights = filters.values + position * filters.stride;
    Vec* to = products + position * stride;
    for (Index slot = 0, rows; slot < count; slot += rows) {
      // A last group of very few tiles could not keep the multipliers busy, so the last two share evenly.
      const Index left = count - slot;
      rows = left >= 2 * tile_group ? tile_group : left > tile_group ? left - left / 2 : left;
      with_constant<tile_group>(rows, [&]<int Rows>() INLINE_LAMBDA {
        multiply_group<Rows, Columns>(tiles + slot, capacity, blocks, weights, to + slot * Columns, inputs.begin == 0);
      });
    }
  }
}

struct RowSums {
  Vec values, squares;
};

// Turns one segment's products for one block into output pixels.
__attribute__((noinline)) void finish(winograd::Cursor products, Index step, const Segment& segment, Index block, const View& output,
            const Epilogue& epilogue, RowSums* sums) {
  const Range columns{4 * segment.tiles.begin, std::min(output.width, 4 * segment.tiles.end)};
  const Index height = std::min<Index>(4, output.height - segment.top), width = columns.size();
  Vec spare[4][4 * TileBatch::most_tiles];
  Vec* rows[4];
  const bool direct = output.blocked && width % 4 == 0;
  for (int y = 0; y < 4; ++y)
    rows[y] = direct && y < height ? output.block_row(segment.sample, segment.top + y, block) + columns.begin : spare[y];
  for (Index x = 0; x < width; x += 4, products.at += step)
    winograd::gather(winograd::output, products, [&](int i, int j, Vec value) INLINE_LAMBDA { rows[i][x + j] = value; });

  if (sums) {
    Vec values[4] = {}, squares[4] = {};
    for (Index x = 0; x < width; ++x)
      UNROLL for (int y = 0; y < 4; ++y) values[y] += rows[y][x], squares[y] += rows[y][x] * rows[y][x];
    if (columns.begin == 0) *sums = RowSums{};
    for (int y = 0; y < height; ++y) sums->values += values[y], sums->squares += squares[y];
  }
  for (int y = 0; y < height; ++y) {
    if (epilogue.scale) {
      const Vec scale = load(epilogue.scale + block * L), shift = load(epilogue.shift + block * L);
      Vec *row = rows[y], residual[4 * TileBatch::most_tiles];
      const bool adds = epilogue.residual.channels;
      if (adds) epilogue.residual.load_block_row(segment.sample, segment.top + y, block, columns, residual);
      for (Index x = 0; x < width; ++x) row[x] = max(Vec{}, row[x] * scale + (adds ? shift + residual[x] : shift));
    }
    if (!direct) output.store_block_row(segment.sample, segment.top + y, block, columns, rows[y]);
  }
}

// Sums about zero are enough here: zero padding keeps a convolution's deviation comparable to its mean.
void fill_statistics(const RowSums* sums, const View& output, const Epilogue& epilogue) {
  const Norm& norm = epilogue.norm;
  const Index per_sample = ceil_div(output.height, 4), members = norm.channels / norm.groups;
  std::vector<double> values(output.blocks() * L), squares(values.size());
  for (Index n = 0; n < output.samples; ++n) {
    std::ranges::fill(values, 0), std::ranges::fill(squares, 0);
    for (Index row = 0; row < per_sample; ++row)
      for (Index c = 0; c < norm.channels; c += L, ++sums)
        for (int lane = 0; lane < L; ++lane) values[c + lane] += sums->values[lane], squares[c + lane] += sums->squares[lane];
    for (Index group = 0; group < norm.groups; ++group) {
      Sums all;
      for (Index c = group * members; c < (group + 1) * members; ++c) all.first += values[c], all.second += squares[c];
      norm.statistics[n * norm.groups + group] = statistics_of(all, members * output.pixels(), 0, epilogue.eps);
    }
  }
}

// sums(position, input lane, output block) = tiles * grads, summed over the batch's slots.
template <int Columns>
__attribute__((noinline)) void correlate(const TileBatch& batch, Index block, const Vec* grads, Index stride, Vec* sums) {
  constexpr int Rows = std::min(L, (L == 16 ? 16 : 8) / Columns);
  const Index count = batch.count;
  for (int position = 0; position < positions; ++position, grads += stride) {
    const Vec* tiles = batch.values + position * batch.stride + block * batch.capacity;
    for (int lane = 0; lane < L; lane += Rows, sums += Rows * Columns) {
      Tile<Rows, Columns> tile;
      tile.clear();
      _Pragma("GCC unroll 4") for (Index slot = 0; slot < count; ++slot) tile.add(floats(tiles + slot) + lane, 1, floats(grads + slot * Columns));
      tile.each([&](int row, int column, Vec sum) INLINE_LAMBDA { sums[row * Columns + column] = sum; });
    }
  }
}

// Transforms the output gradient of one segment and block.
__attribute__((noinline)) void transform_grad(const View& grad, const Segment& segment, Index block, winograd::Cursor to, Index step) {
  const Index left = 4 * segment.tiles.begin, width = 4 * segment.tiles.size();
  Vec spare[4][4 * TileBatch::most_tiles];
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

Plan plan_convolution(const Input& input, const View& output, int threads, bool in_place) {
  const Index chunk = positions * Filters::stride_for(input);
  const Index filters = panel_count(output) * ceil_div(input.blocks(), chunk_blocks) * chunk;
  const bool shared = filters <= vectors_in(1 << 20) && output.samples * output.pixels() > 2048 * threads;
  const Index most_tiles = shared ? tiles_within(96 << 10, input.blocks(), 24) : tiles_within(1 << 20, input.blocks(), 36);
  Plan plan = split(output, threads, most_tiles, shared, in_place);
  plan.shared_scratch = (shared ? filters : 0) + round_up(2 * tile_row_count(output) * output.blocks(), cache_line);
  plan.part_scratch = Window::scratch_for(input, output.width, !input.doubled) + TileBatch::scratch_for(input.blocks(), plan.tiles) +
                      TileBatch::scratch_for(panel_blocks, plan.tiles) + (shared ? 0 : chunk);
  return plan;
}

void convolve(const Input& input, const Weight& weight, const View& output, const Epilogue& epilogue,
              const Plan& plan, Vec* scratch) {
  const Index panels = panel_count(output), chunks = ceil_div(input.blocks(), chunk_blocks), rows = tile_row_count(output);
  const Index filter_stride = Filters::stride_for(input), window_size = Window::scratch_for(input, output.width, !input.doubled);
  const Index shared_size = plan.shared_filters ? panels * chunks * positions * filter_stride : 0;
  RowSums* sums = epilogue.norm.channels ? reinterpret_cast<RowSums*>(scratch + shared_size) : nullptr;
  auto scratch_of = [&](int part) { return scratch + plan.shared_scratch + part * plan.part_scratch; };
  auto rows_of = [&](int part) { return share(rows, part / plan.panel_parts, plan.row_parts); };
  auto inputs_of = [&](Index chunk) { return Range{chunk * chunk_blocks, std::min(input.blocks(), (chunk + 1) * chunk_blocks)}; };
  auto shared = [&](Index index) { return Filters{scratch + index * positions * filter_stride, filter_stride}; };

  std::vector<Window> windows(plan.parts());
  for_each_part(plan.threads, plan.parts(), [&](int part) {
    windows[part] = Window(input, output.height, output.width, rows_of(part), input.main.data == output.data, scratch_of(part));
    for (Index index = part; plan.shared_filters && index < panels * chunks; index += plan.parts())
      shared(index).fill(input, weight, output, blocks_of(output, index / chunks), inputs_of(index % chunks));
  });

  for_each_part(plan.threads, plan.parts(), [&](int part) {
    Window window = windows[part];
    TileBatch batch(input.blocks(), plan.tiles, scratch_of(part) + window_size);
    Vec* products = batch.values + positions * batch.stride;
    const Index stride = position_stride(panel_blocks * plan.tiles);
    const Filters own{products + positions * stride, filter_stride};
    const Range own_panels = share(panels, part % plan.panel_parts, plan.panel_parts);
    batch.sweep(window, rows_of(part), output.height, output.width, [&] {
      for (Index panel = own_panels.begin; panel < own_panels.end; ++panel) {
        const Range outputs = blocks_of(output, panel);
        for (Index chunk = 0; chunk < chunks; ++chunk) {
          if (!plan.shared_filters) own.fill(input, weight, output, outputs, inputs_of(chunk));
          with_constant<panel_blocks>(outputs.size(), [&]<int Columns>() {
            multiply<Columns>(batch, inputs_of(chunk), plan.shared_filters ? shared(panel * chunks + chunk) : own, products, stride);
          });
        }
        for (const Segment& segment : batch)
          for (Index block = outputs.begin; block < outputs.end; ++block)
            finish({products + segment.slot * outputs.size() + block - outputs.begin, stride}, outputs.size(), segment, block, output,
                   epilogue, sums ? sums + segment.tile_row * output.blocks() + block : nullptr);
      }
    });
  });
  if (sums) fill_statistics(sums, output, epilogue);
}

void convolve(const Input& input, const Weight& weight, const View& output, const Epilogue& epilogue, int threads) {
  if (output.samples == 0) return;
  Plan plan = plan_convolution(input, output, threads, input.main.data == output.data);
  convolve(input, weight, output, epilogue, plan, Buffer(plan.scratch()).data());
}

void add_weight_gradient(const Input& input, const View& grad, const Weight& grad_weight, int threads) {
  if (grad.samples == 0) return;
  const Plan plan = split(grad, threads, tiles_within(256 << 10, input.blocks(), 48), false);
  const Index window_size = Window::scratch_for(input, grad.width, false), stride = position_stride(panel_blocks * plan.tiles);
  const Index part_size = window_size + TileBatch::scratch_for(input.blocks(), plan.tiles) + positions * stride;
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
    std::fill(partial(copy, blocks_of(grad, panels.begin).begin, 0), partial(copy, blocks_of(grad, panels.end - 1).end, 0), Vec{});
    batch.sweep(window, rows, grad.height, grad.width, [&] {
      for (Index panel = panels.begin; panel < panels.end; ++panel) {
        const Range outputs = blocks_of(grad, panel);
        const Index columns = outputs.size();
        for (const Segment& segment : batch)
          for (Index i = 0; i < columns; ++i) transform_grad(grad, segment, outputs.begin + i, {grads + segment.slot * columns + i, stride}, columns);
        for (Index block = 0; block < input.blocks(); ++block) {
          Vec sums[positions * L * panel_blocks];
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
