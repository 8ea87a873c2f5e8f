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

// For each of 64 columns, a count from 0 to 15. Word k holds bit k of every count.
struct ColumnCounts {
  Word digits[4] = {};

  SHARED void add(Word row) {
    for (Word& digit : digits) {
      const Word carry = digit & row;
      digit ^= row;
      row = carry;
    }
  }

  SHARED int total(Word columns) const {
    int sum = 0;
    for (int k = 0; k < 4; ++k) sum += count_bits(digits[k] & columns) << k;
    return sum;
  }
};

// The probabilities of a hard mask: a box blur that leaves each pixel on its own side of one half.
struct Softened {
  Planes hard;
  const Plan* plans;

  SHARED float flat(int64_t n, bool foreground) const {
    const float doubt = 1.0f / float(1 << plans[n].doubt);
    return foreground ? 1 - doubt : doubt;
  }

  // Overwrites those of the word's `chosen` pixels that are near an edge.
  SHARED void paint_edges(Site at, Word chosen, float* pixels) const {
    const int radius = plans[at.n].softness;
    if (!plans[at.n].extent.grown(radius).meets(at)) return;
    const Column column(hard, at, false);
    Word edge = chosen & column.within_square(radius);
    if (edge) edge &= Column(hard, at, true).within_square(radius);

    const int above = least(radius, at.y), below = least(radius, hard.shape.height - 1 - at.y);
    const float floors[2] = {flat(at.n, false), 17.0f / 32}, ceilings[2] = {15.0f / 32, flat(at.n, true)};
    const Word word = hard[at], square = span(16 - radius, 16 + radius);
    // Half a word at a time, so that the 16 columns on either side fit in a word too.
    for (int start = 0; start < kWordBits; start += 32) {
      Word rest = uint32_t(edge >> start);
      if (!rest) continue;
      ColumnCounts counts;
      for (int offset = -above; offset <= below; ++offset) counts.add(Word(column.row(offset) >> (start + 16)));
      const Word inside = Word(column.inside() >> (start + 16));
      for (; rest; rest &= rest - 1) {
        const Word columns = square << first_bit(rest) & inside;
        const int bit = start + first_bit(rest), side = word >> bit & 1;
        const float blurred = float(counts.total(columns)) / float((above + below + 1) * count_bits(columns));
        pixels[bit] = least(most(blurred, floors[side]), ceilings[side]);
      }
    }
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
