// Grey-level dilation minus erosion over a square window, a row at a time.
#pragma once

#include "view.h"

namespace fapr {

class Band {
 public:
  static constexpr Index most_radius = 32;

  // In floats.
  static Index scratch_for(const View& mask) { return 2 * (round_up(mask.width, 16) + 2 * most_radius); }

  Band(const View& mask, Index radius, float* scratch)
      : mask_(mask), radius_(radius), highs_(scratch + most_radius), lows_(highs_ + scratch_for(mask) / 2) {}

  // Calls visit(x, lanes, mask, band) along the row. Past its end the mask is 0, and the band undefined.
  template <class Visit>
  INLINE void row(Index n, Index y, Visit visit) const {
    mask_.typed([&](auto* all) INLINE_LAMBDA {
      // The default radius is worth unrolling.
      if (radius_ == 2 && mask_.column_stride == 1) sweep(all, n, y, constant<2>, constant<1>, visit);
      else sweep(all, n, y, radius_, mask_.column_stride, visit);
    });
  }

 private:
  // Repeating the edges is the same as ignoring what lies outside.
  template <class T>
  INLINE void sweep(const T* all, Index n, Index y, auto radius, auto stride, auto visit) const {
    const T* rows[2 * most_radius + 1];
    for (Index k = 0; k <= 2 * radius; ++k)
      rows[k] = all + mask_.offset(n, 0, std::clamp<Index>(y + k - radius, 0, mask_.height - 1));
    const Index width = mask_.width;
    float *highs = highs_, *lows = lows_;
    for_each_vector(width, [&](Index x, auto lanes) INLINE_LAMBDA {
      Vec most = load(rows[0] + x * stride, lanes, stride), least = most;
      for (Index k = 1; k <= 2 * radius; ++k) {
        const Vec value = load(rows[k] + x * stride, lanes, stride);
        most = max(most, value), least = min(least, value);
      }
      store(highs + x, most), store(lows + x, least);
    });
    for (float* line : {highs, lows})
      for (Index k = 1; k <= radius; ++k) line[-k] = line[0], line[width - 1 + k] = line[width - 1];
    for_each_vector(width, [&](Index x, auto lanes) INLINE_LAMBDA {
      Vec most = load(highs + x - radius), least = load(lows + x - radius);
      for (Index k = 1 - radius; k <= radius; ++k)
        most = max(most, load(highs + x + k)), least = min(least, load(lows + x + k));
      visit(x, lanes, load(rows[radius] + x * stride, lanes, stride), most - least);
    });
  }

  const View& mask_;
  Index radius_;
  float *highs_, *lows_;
};

}  // namespace fapr
