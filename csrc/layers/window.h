// A convolution's input, produced a few rows at a time: normalised, activated, upsampled, joined and padded.
#pragma once

#include "norm.h"

namespace fapr {

struct Input {
  View main;
  Norm norm = {};        // if it has channels, GroupNorm and GELU are applied to `main`
  bool doubled = false;  // then bilinear x2
  View skip = {};        // joined after `main`, from a block of its own

  Index blocks() const { return main.blocks() + skip.blocks(); }

  // The channels of a block, as the weight counts them.
  Range channels_of(Index block) const {
    bool joined = block >= main.blocks();
    Index begin = joined ? main.channels + (block - main.blocks()) * L : block * L;
    return {begin, std::min(begin + L, main.channels + (joined ? skip.channels : 0))};
  }

  Input sliced(Range range) const {
    return {main.sliced(range), norm.from_sample(range.begin), doubled, skip.sliced(range)};
  }
};

// The six input rows of one row of tiles. Moving down keeps two, so no value is computed twice.
class Window {
 public:
  static Index pitch_for(Index width) { return round_up(width, 4) + 2; }

  static Index scratch_for(const Input& input, Index width, bool in_place) {
    Index cached = input.main.blocks() * (3 + (input.doubled ? 2 * input.main.width : 0));
    return round_up((6 + in_place) * input.blocks() * pitch_for(width) + cached, cache_line);
  }

  Window() = default;

  // Covers `tile_rows`, which count through the whole batch.
  Window(const Input& input, Index height, Index width, Range tile_rows, bool in_place, Vec* scratch)
      : input_(input), height_(height), width_(width), pitch_(pitch_for(width)), tile_rows_(tile_rows) {
    const Index row = input.blocks() * pitch_, per_sample = ceil_div(height, 4);
    for (int i = 0; i < 6; ++i) rows_[i] = scratch + i * row;
    affines_ = reinterpret_cast<Affine*>(scratch + (6 + in_place) * row);
    low_rows_ = reinterpret_cast<Vec*>(affines_ + input.main.blocks());
    // The rows that other threads own are read first, before any thread overwrites its input.
    if (in_place) {
      last_row_ = scratch + 6 * row;
      produce((tile_rows.end - 1) / per_sample, (tile_rows.end - 1) % per_sample * 4 + 4, last_row_);
    }
    produce(tile_rows.begin / per_sample, tile_rows.begin % per_sample * 4 - 1, rows_[0]);
  }

  // Call for each tile row in turn.
  void move_to(Index tile_row) {
    const Index per_sample = ceil_div(height_, 4), n = tile_row / per_sample, top = tile_row % per_sample * 4 - 1;
    int ready = tile_row == tile_rows_.begin ? 1 : top < 0 ? 0 : 2;
    if (ready == 2) std::rotate(rows_, rows_ + 4, rows_ + 6);
    for (int i = ready; i < 5; ++i) produce(n, top + i, rows_[i]);
    if (last_row_ && tile_row + 1 == tile_rows_.end) rows_[5] = last_row_;
    else produce(n, top + 5, rows_[5]);
  }

  // Starts at the left padding.
  const Vec* row(int i, Index block) const { return rows_[i] + block * pitch_; }

 private:
  void produce(Index n, Index y, Vec* row) {
    if (y < 0 || y >= height_) return void(std::fill_n(row, input_.blocks() * pitch_, Vec{}));
    const Index main_blocks = input_.main.blocks();
    if (n != sample_) {
      sample_ = n, low_ys_[0] = low_ys_[1] = -1;
      for (Index block = 0; input_.norm.channels && block < main_blocks; ++block)
        affines_[block] = input_.norm.affine(n, block);
    }
    const Vec *near = nullptr, *far = nullptr;
    if (input_.doubled)
      near = low_row(y / 2), far = low_row(std::clamp<Index>(y / 2 + (y % 2 ? 1 : -1), 0, input_.main.height - 1));
    for (Index block = 0; block < input_.blocks(); ++block) {
      Vec* to = row + block * pitch_ + 1;
      if (block >= main_blocks) input_.skip.load_block_row(n, y, block - main_blocks, {0, width_}, to);
      else if (input_.doubled) upsample(near + block * input_.main.width, far + block * input_.main.width, to);
      else activate(y, block, to);
      to[-1] = Vec{};
      for (Index x = width_; x < pitch_ - 1; ++x) to[x] = Vec{};
    }
  }

  void activate(Index y, Index block, Vec* to) const {
    const View& main = input_.main;
    if (!input_.norm.channels) return main.load_block_row(sample_, y, block, {0, main.width}, to);
    const Affine affine = affines_[block];
    const Vec* from = main.block_row(sample_, y, block);
    for (Index x = 0, width = main.width; x < width; ++x) to[x] = gelu(affine(from[x]));
  }

  const Vec* low_row(Index y) {
    const Index width = input_.main.width, blocks = input_.main.blocks();
    Vec* row = low_rows_ + y % 2 * blocks * width;
    if (std::exchange(low_ys_[y % 2], y) != y)
      for (Index block = 0; block < blocks; ++block) activate(y, block, row + block * width);
    return row;
  }

  // Each output is 3/4 of the nearer input and 1/4 of the farther, on both axes, with edges repeated.
  void upsample(const Vec* near, const Vec* far, Vec* to) const {
    const Index width = input_.main.width;
    auto quarter = [=](Index x) INLINE_LAMBDA { return 0.1875f * near[x] + 0.0625f * far[x]; };
    Vec left = quarter(0);
    to[0] = 4 * left;
    for (Index x = 1; x < width; ++x) {
      Vec right = quarter(x);
      to[2 * x - 1] = 3 * left + right, to[2 * x] = 3 * right + left;
      left = right;
    }
    to[2 * width - 1] = 4 * left;
  }

  Input input_;
  Index height_, width_, pitch_;
  Range tile_rows_;
  Index sample_ = -1, low_ys_[2];
  Vec *rows_[6], *last_row_ = nullptr, *low_rows_;
  Affine* affines_;
};

}  // namespace fapr
