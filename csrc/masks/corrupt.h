// A corruption, carried out to its plan.
#pragma once

#include "plan.h"

namespace masks {

SHARED inline Word morph(Planes truth, Site at, const Plan& plan) {
  const Word word = truth[at];
  const int radius = plan.radius;
  if (radius < 0) return word ? word & ~Column(truth, at, true).within_disc(-radius) : 0;
  return radius == 0 || word == kFull ? word : Column(truth, at, false).within_disc(radius);
}

SHARED inline Word reshape(Planes truth, Site at, const Plan& plan) {
  if (!plan.extent.meets(at)) return 0;
  Word word = plan.keep ? morph(truth, at, plan) : 0;
  for (int k = 0; k < plan.disc_count; ++k) {
    const Disc disc = plan.discs[k];
    const int dy = at.y - disc.y, x = disc.x - at.i * kWordBits;
    if (dy < -disc.radius || dy > disc.radius || x + disc.radius < 0 || x - disc.radius > 63) continue;
    const int half_width = int(sqrt(double(disc.radius - dy) * double(disc.radius + dy)));
    const Word chord = span(x - half_width, x + half_width);
    word = disc.value ? word | chord : word & ~chord;
  }
  return word & truth.shape.inside(at.i);
}

// The probabilities of a hard mask: a box blur that leaves each pixel on its own side of one half.
struct Softened {
  Planes hard;
  const Plan* plans;

  SHARED float flat(int64_t n, bool foreground) const {
    const float doubt = 1.0f / float(1 << plans[n].doubt);
    return foreground ? 1 - doubt : doubt;
  }

  // The pixels that may not be `flat`.
  SHARED Word edge(Site at) const {
    const int radius = plans[at.n].softness;
    if (!plans[at.n].extent.grown(radius).meets(at)) return 0;
    const Word near_foreground = Column(hard, at, false).within_square(radius);
    return near_foreground ? near_foreground & Column(hard, at, true).within_square(radius) : 0;
  }

  SHARED float value(Site at, int bit) const {
    const int radius = plans[at.n].softness, x = at.i * kWordBits + bit, stride = hard.shape.row_words();
    const int top = most(at.y - radius, 0), rows = least(at.y + radius, hard.shape.height - 1) - top + 1;
    const int left = most(x - radius, 0), columns = least(x + radius, hard.shape.width - 1) - left + 1;
    const int offset = left % kWordBits;
    const Word ones = (Word{1} << columns) - 1, here = ones << offset, next = ones >> 1 >> (63 - offset);
    const Word* row = &hard[{at.n, top, left / kWordBits}];
    int covered = 0;
    // The two parts of a window that straddles words lie at opposite ends, so one count serves both.
    for (int r = 0; r < rows; ++r, row += stride) covered += count_bits((row[0] & here) | (row[next != 0] & next));
    const bool foreground = hard[at] >> bit & 1;
    const float blurred = float(covered) / float(rows * columns), limit = flat(at.n, foreground);
    return foreground ? least(most(blurred, 17.0f / 32), limit) : most(least(blurred, 15.0f / 32), limit);
  }
};

inline int64_t corrupt_scratch_bytes(Shape shape) {
  return 2 * shape.words() * sizeof(Word) + shape.count * sizeof(Plan);
}

template <class Device, class Pixel>
void draw_plans(const Device& device, const Pixel* pixels, Settings settings, Plan* plans, Planes truth) {
  device.template pack<false>(truth.shape, pixels, [=] SHARED(Site at, Word word, float) { truth[at] = word; });
  device.template reduce<Lesion>(
      truth.shape, [=] SHARED(Lesion& lesion, Site at) { lesion.add(truth, at, settings.seed); }, kDiscs,
      [=] SHARED(const Lesion& lesion, int64_t n, int k) { Planner(truth, n, lesion, settings).draw(plans[n], k); });
}

template <class Device, class Pixel>
void corrupt(const Device& device, Shape shape, const Pixel* pixels, Settings settings, float* out, Word* scratch) {
  const Planes truth = {scratch, shape}, hard = {scratch + shape.words(), shape};
  Plan* plans = reinterpret_cast<Plan*>(scratch + 2 * shape.words());
  draw_plans(device, pixels, settings, plans, truth);
  device.each_word(shape, [=] SHARED(Site at) { hard[at] = reshape(truth, at, plans[at.n]); });
  device.unpack(hard, Softened{hard, plans}, out);
}

}  // namespace masks
