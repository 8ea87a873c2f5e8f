// Tensors as Python describes them, and the blocked layout that the convolutions work in.
#pragma once

#include <vector>

#include "team.h"

namespace fapr {

enum class Dtype { float32, bfloat16, float16 };

// Elements of a type that is known only at run time.
struct Elements {
  void* data = nullptr;
  Dtype dtype = Dtype::float32;

  template <class Work>
  INLINE void typed(Work work) const {
    if (dtype == Dtype::float32) work(static_cast<float*>(data));
    else if (dtype == Dtype::bfloat16) work(static_cast<BFloat16*>(data));
    else work(static_cast<Half*>(data));
  }

  Index element_bytes() const { return dtype == Dtype::float32 ? 4 : 2; }

  // The first `count` as floats, padded with zeros to whole vectors.
  std::vector<float> as_floats(Index count) const {
    std::vector<float> values(round_up(count, L));
    typed([&](auto* from) {
      for (Index i = 0; i < count; i += L) store(&values[i], load(from + i, count - i));
    });
    return values;
  }
};

// An (N, C, H, W) tensor: strided, or blocked as FP32 (N, H, C / L, W, L) with zeros in the spare lanes.
struct View : Elements {
  Index samples = 0, channels = 0, height = 0, width = 0;
  Index sample_stride = 0, channel_stride = 0, row_stride = 0, column_stride = 0;
  bool blocked = false;

  static View blocked_at(Vec* data, Index samples, Index channels, Index height, Index width) {
    Index row = round_up(channels, L) * width;
    return {{data}, samples, channels, height, width, height * row, width, row, L, true};
  }

  Index blocks() const { return ceil_div(channels, L); }
  Index pixels() const { return height * width; }
  Index blocked_vectors() const { return samples * blocks() * pixels(); }
  Index offset(Index n, Index c, Index y) const { return n * sample_stride + c * channel_stride + y * row_stride; }

  View sliced(Range range) const {
    View part = *this;
    part.data = static_cast<char*>(data) + range.begin * sample_stride * element_bytes();
    part.samples = range.size();
    return part;
  }

  Vec* block_row(Index n, Index y, Index block) const {
    return reinterpret_cast<Vec*>(static_cast<float*>(data) + offset(n, block * L, y));
  }

  // One row of one channel of a strided tensor. Whole vectors are written, zeros after the row.
  void load_row(Index n, Index c, Index y, float* to) const {
    typed([&](auto* all) {
      auto* from = all + offset(n, c, y);
      const Index stride = column_stride;
      for_each_vector(width,
                      [=](Index x, auto lanes) INLINE_LAMBDA { store(to + x, load(from + x * stride, lanes, stride)); });
    });
  }

  // Results are dense, so their rows are contiguous.
  void store_row(Index n, Index c, Index y, const float* from) const {
    typed([&](auto* all) {
      auto* to = all + offset(n, c, y);
      for_each_vector(width, [=](Index x, auto lanes) INLINE_LAMBDA { store(to + x, load(from + x), lanes); });
    });
  }

  // One row of L channels, a vector a pixel.
  void load_block_row(Index n, Index y, Index block, Range columns, Vec* to) const {
    const Index count = columns.size();
    if (blocked) return void(std::copy_n(block_row(n, y, block) + columns.begin, count, to));
    typed([&](auto* all) {
      const Index lanes = channels - block * L, across = channel_stride, along = column_stride;
      auto* from = all + offset(n, block * L, y) + columns.begin * along;
      Index x = 0;
      for (; along == 1 && x + L <= count; x += L) {
        Vec square[L];
    UNROLL for (int lane = 0; lane < L; ++lane) square[lane] = lane < lanes ? load(from + lane * across + x) : Vec{};
        transpose(square);
        UNROLL for (int lane = 0; lane < L; ++lane) to[x + lane] = square[lane];
      }
      for (; x < count; ++x) to[x] = load(from + x * along, lanes, across);
    });
  }

  void store_block_row(Index n, Index y, Index block, Range columns, const Vec* from) const {
    const Index count = columns.size();
    if (blocked) return void(std::copy_n(from, count, block_row(n, y, block) + columns.begin));
    typed([&](auto* all) {
      const Index lanes = channels - block * L, across = channel_stride, along = column_stride;
      auto* to = all + offset(n, block * L, y) + columns.begin * along;
      if (across == 1) {
        for (Index x = 0; x < count; ++x) store(to + x * along, from[x], lanes);
        return;
      }
      for (Index x = 0; x < count; x += L) {
        Vec square[L];
        UNROLL for (int lane = 0; lane < L; ++lane) square[lane] = x + lane < count ? from[x + lane] : Vec{};
        transpose(square);
        UNROLL for (int lane = 0; lane < L; ++lane)
          if (lane < lanes) store(to + lane * across + x, square[lane], count - x);
      }
    });
  }

  // For a dense result that is about to be written.
  void expect_writes() const { prefer_huge_pages(data, samples * channels * pixels() * element_bytes()); }
};

// How many samples to work on at a time: few enough to stay in the last-level cache.
inline Index samples_per_pass(Index samples, Index bytes_each, int threads) {
  return std::clamp<Index>(Index(threads) * (2 << 20) / bytes_each, 1, std::max<Index>(samples, 1));
}

template <class Work>
void for_each_pass(Index count, Index step, Work work) {
  for (Index begin = 0; begin < count; begin += step) work(Range{begin, std::min(count, begin + step)});
}

}  // namespace fapr
