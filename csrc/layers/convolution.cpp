#include "convolution.h"

#include "panels.h"

namespace fapr {
namespace {

using winograd::positions;

// Input channels are taken a chunk of 64 at a time.
constexpr Index chunk_blocks = 64 / L;

// Transformed weights of one panel and one chunk, laid out (position, input channel, output block).
struct Filters {
  static Index stride_for(const Input& input) {
    return position_stride(std::min(input.blocks(), chunk_blocks) * L * panel_blocks);
  }

  Vec* values;
  Index stride;

  NOINLINE void fill(const Input& input, const Weight& weight, const View& output, Range outputs, Range inputs) const {
    FilterBlock taps[panel_blocks];
    Vec* to = values;
    for (Index block = inputs.begin; block < inputs.end; ++block) {
      for (Index i = 0; i < outputs.size(); ++i)
        weight.load_block(channels_of(output, outputs.begin + i), input.channels_of(block), taps[i]);
      for (int lane = 0; lane < L; ++lane)
        for (Index i = 0; i < outputs.size(); ++i) {
          const Vec* from = taps[i] + lane * 9;
          winograd::scatter(winograd::filter, [&](int y, int x) INLINE_LAMBDA { return from[3 * y + x]; }, {to++, stride});
        }
    }
  }
};

template <int Rows, int Columns>
INLINE void multiply_group(const Vec* tiles, Index block_stride, Index blocks, const Vec* filters, Vec* products,
                           bool first) {
  Tile<Rows, Columns> tile;
  if (first) tile.clear();
  else tile.fill([&](int row, int column) INLINE_LAMBDA { return products[row * Columns + column]; });
  for (Index block = 0; block < blocks; ++block, tiles += block_stride, filters += L * Columns) {
  UNROLL_BY_4 for (int lane = 0; lane < L; ++lane) tile.add(floats(tiles) + lane, L, floats(filters + lane * Columns));
  }
  tile.each([&](int row, int column, Vec sum) INLINE_LAMBDA { products[row * Columns + column] = sum; });
}

// products(position, slot, output block) += tiles * filters, over one chunk of input blocks.
template <int Columns>
NOINLINE void multiply(const TileBatch& batch, Range inputs, Filters filters, Vec* products, Index stride) {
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
NOINLINE void finish(winograd::Cursor products, Index step, const Segment& segment, Index block, const View& output,
                     RowSums* sums) {
  const Range columns{4 * segment.tiles.begin, std::min(output.width, 4 * segment.tiles.end)};
  const Index height = std::min<Index>(4, output.height - segment.top), width = columns.size();
  Vec spare[4][4 * TileBatch::most_in_segment];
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
  for (int y = 0; !direct && y < height; ++y)
    output.store_block_row(segment.sample, segment.top + y, block, columns, rows[y]);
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
                   sums ? sums + segment.tile_row * output.blocks() + block : nullptr);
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

}  // namespace fapr
