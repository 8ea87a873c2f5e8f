// A few rows of one-channel maps, held as flat planes with a margin, so that a neighbour is a fixed offset away.
#pragma once

#include "view.h"

namespace fapr {

// Flat loops run a little past the rows that they need, over the margins and into this many spare floats.
constexpr Index plane_slack = 8 * L;

class Strip {
 public:
  Strip(const View& map, Index margin, Index plane_count, float* scratch)
      : height(map.height),
        width(map.width),
        margin(margin),
        pitch(pitch_for(map, margin)),
        plane_size(plane_size_for(map, margin)),
        scratch_(scratch) {
    std::fill_n(scratch, plane_count * plane_size, 0.0f);
  }

  const Index height, width, margin, pitch, plane_size;
  Index sample = 0;
  Range rows = {};

  // Calls work(part, strip) for strips that cover every sample, each with `plane_count` planes.
  template <class Work>
  static void cover(const View& map, Index margin, Index plane_count, int threads, Work work) {
    const Index tall = rows_for(map, margin), size = plane_count * plane_size_for(map, margin) / L;
    Buffer scratch(threads * size);
    share_out(threads, map.samples * map.height, [&](int part, Range range) {
      Strip strip(map, margin, plane_count, floats(scratch.data() + part * size));
      for (Index row = range.begin; row < range.end; row += strip.rows.size()) {
        const Index y = row % map.height;
        strip.sample = row / map.height, strip.rows = {y, std::min({y + tall, map.height, y + range.end - row})};
        work(part, strip);
      }
    });
  }

  // Points at the strip's first pixel. Rows and columns up to the margin lie around it.
  float* plane(Index index) const {
    return scratch_ + index * plane_size + round_up(margin * (pitch + 1), L) + plane_slack;
  }

  // Calls visit(offset) for vectors that cover the strip and `reach` rows either side.
  template <class Visit>
  INLINE void each(Index reach, Visit visit) const {
    for (Index at = -reach * pitch, end = (rows.size() + reach) * pitch; at < end; at += L) visit(at);
  }

  // The strip and `reach` rows either side, as far as the map goes.
  void load(const View& map, Index channel, Index reach, float* plane) const {
    for (Index y = std::max<Index>(0, rows.begin - reach); y < std::min(height, rows.end + reach); ++y)
      map.load_row(sample, channel, y, plane + (y - rows.begin) * pitch);
  }

  void store(const float* plane, const View& map, Index channel) const {
    for (Index y = rows.begin; y < rows.end; ++y) map.store_row(sample, channel, y, plane + (y - rows.begin) * pitch);
  }

  // Sets what lies outside the map, within `reach` rows of the strip.
  void fill_outside(Index reach, float value, float* plane) const {
    std::fill_n(plane - reach * pitch - margin, margin, value);
    for (Index y = rows.begin - reach; y < rows.end + reach; ++y) {
      float* row = plane + (y - rows.begin) * pitch;
      std::fill(row + (y < 0 || y >= height ? 0 : width), row + pitch, value);
    }
  }

 private:
  static Index pitch_for(const View& map, Index margin) { return round_up(map.width + margin, L); }
  static Index rows_for(const View& map, Index margin) {
    return std::min(map.height, std::max<Index>(4096 / map.width, 4 + 4 * margin));
  }

  static Index plane_size_for(const View& map, Index margin) {
    Index size = (rows_for(map, margin) + 2 * margin) * pitch_for(map, margin) + 2 * (margin + plane_slack) + L;
    return (ceil_div(size, 16) | 1) * 16;  // an odd number of cache lines keeps planes in different sets
  }

  float* scratch_;
};

}  // namespace fapr
