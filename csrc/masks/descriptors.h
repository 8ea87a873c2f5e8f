// The rollback descriptors. ops/descriptors.py defines them.
#pragma once

#include "components.h"

namespace masks {

constexpr int kDescriptors = 10;

struct MaskSums {
  int area = 0, boundary = 0, components = 0, largest = 0;
  int64_t twice_y = 0, twice_x = 0;  // of pixel centres, doubled to stay whole

  SHARED void add(const Forest& forest, Site at) {
    const Word word = forest.planes[at];
    if (!word) return;
    area += count_bits(word);
    boundary += count_bits(word & Column(forest.planes, at, true).within_disc(1));
    twice_y += int64_t(count_bits(word)) * (2 * at.y + 1);
    forest.each_run(at, [&](int id, Word run) {
      const int length = count_bits(run), size = forest.node(at.n, id).size;
      twice_x += int64_t(length) * (2 * (at.i * kWordBits + first_bit(run)) + length);
      components += size > 0;
      largest = most(largest, size);
    });
  }

  SHARED MaskSums operator+(const MaskSums& other) const {
    return {area + other.area,            boundary + other.boundary, components + other.components,
            most(largest, other.largest), twice_y + other.twice_y,   twice_x + other.twice_x};
  }

  SHARED double per_pixel(double total) const { return total / most(area, 1); }
};

struct PairSums {
  MaskSums before, after;
  int shared = 0;
  double entropy = 0;

  SHARED PairSums operator+(const PairSums& other) const {
    return {before + other.before, after + other.after, shared + other.shared, entropy + other.entropy};
  }

  SHARED void describe(Shape shape, float* out) const {
    const double pixels = double(shape.height) * shape.width, growth = after.area - before.area;
    const int either = before.area + after.area - shared, changed = either - shared;
    const double dy = (after.per_pixel(after.twice_y) - before.per_pixel(before.twice_y)) / 2;
    const double dx = (after.per_pixel(after.twice_x) - before.per_pixel(before.twice_x)) / 2;
    out[0] = before.area / pixels;
    out[1] = before.area ? before.per_pixel(before.twice_y) / (2 * shape.height) : 0.5;
    out[2] = before.per_pixel(before.largest);
    out[3] = entropy / pixels;
    out[4] = growth / most(changed, 1);
    out[5] = growth / pixels;
    out[6] = after.components - before.components;
    out[7] = after.per_pixel(after.boundary) - before.per_pixel(before.boundary);
    out[8] = before.area && after.area ? sqrt(before.per_pixel(dy * dy + dx * dx)) : 0;
    out[9] = double(changed) / most(either, 1);
  }
};

// One forest holds both batches, `after` behind `before`.
inline Shape doubled(Shape shape) { return {2 * shape.count, shape.height, shape.width}; }
SHARED inline Site twin(Shape shape, Site at) { return {at.n + shape.count, at.y, at.i}; }

inline int64_t descriptors_scratch_bytes(Shape shape) {
  return Forest::scratch_bytes(doubled(shape)) + shape.words() * sizeof(float);
}

template <class Device>
void descriptors(const Device& device, Shape shape, const float* before, const float* after, float* out,
                 Word* scratch) {
  const Forest forest(doubled(shape), scratch);
  float* entropies = reinterpret_cast<float*>(scratch + Forest::scratch_bytes(doubled(shape)) / sizeof(Word));
  device.template pack<true>(shape, before, [=] SHARED(Site at, Word word, float entropy) {
    forest.plant(at, word);
    entropies[shape.index(at)] = entropy;
  });
  device.template pack<false>(shape, after,
                              [=] SHARED(Site at, Word word, float) { forest.plant(twin(shape, at), word); });
  grow(device, forest);
  device.template reduce<PairSums>(
      shape,
      [=] SHARED(PairSums& sums, Site at) {
        sums.before.add(forest, at);
        sums.after.add(forest, twin(shape, at));
        sums.shared += count_bits(forest.planes[at] & forest.planes[twin(shape, at)]);
        sums.entropy += entropies[shape.index(at)];
      },
      1, [=] SHARED(const PairSums& sums, int64_t n, int) { sums.describe(shape, out + n * kDescriptors); });
}

}  // namespace masks
