// A corruption's random parameters, on every device. fapr_fast/ops/plan.py defines them.
#pragma once

#include "bits.h"

namespace masks {

enum Mode { kMiss, kUnder, kOver, kJitter, kModes };
constexpr int kDiscs = 12;

struct Settings {
  uint64_t seed;
  int mode;  // negative: drawn per sample
  float strength;
  int max_radius, max_softness;
};

struct Disc {
  int32_t y, x, radius, value;
};

// Inclusive; empty by default.
struct Box {
  int32_t top = 1 << 30, bottom = -1, left = 1 << 30, right = -1;

  SHARED Box operator+(const Box& other) const {
    return {least(top, other.top), most(bottom, other.bottom), least(left, other.left), most(right, other.right)};
  }
  SHARED Box grown(int by) const { return {top - by, bottom + by, left - by, right + by}; }
  SHARED bool meets(Site at) const {
    return at.y >= top && at.y <= bottom && at.i * kWordBits + 63 >= left && at.i * kWordBits <= right;
  }
};

// Python reads these fields in this order: see `Plan` in ops/corrupt.py.
struct Plan {
  int32_t keep;      // whether the lesion stays
  int32_t radius;    // dilates by a disc; erodes if negative
  int32_t softness;  // radius of the box blur
  int32_t doubt;     // probabilities stay 2^-doubt away from 0 and 1
  int32_t disc_count;
  Disc discs[kDiscs];  // painted in order
  Box extent;          // holds all foreground of the result, so the rest can be skipped
};

// Counter-based: a draw depends on (seed, sample, counter) alone, so threads need no order and no state.
class Random {
 public:
  SHARED Random(uint64_t seed, int64_t sample) : key_(mix(mix(seed) + uint64_t(sample))) {}
  SHARED uint32_t bits(uint64_t counter) const { return uint32_t(mix(key_ + counter) >> 32); }
  SHARED int below(uint64_t counter, int bound) const { return int(uint64_t(bits(counter)) * bound >> 32); }

 private:
  // SplitMix64 (Steele, Lea and Flood, 2014) at position z.
  SHARED static uint64_t mix(uint64_t z) {
    z = (z + 1) * 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return z ^ z >> 31;
  }
  uint64_t key_;
};

// Counters. A disc uses three from kPerDisc on, and each word of the mask one from kPerWord on.
enum Draw { kMode, kVariant, kSize, kCount, kSoftness, kDoubt, kAnchor, kPerDisc, kPerWord = kPerDisc + 3 * kDiscs };

// What the draws need to know of a mask. The sum is commutative, so any order of words gives the same.
struct Lesion {
  int area = 0;
  Box box;
  uint64_t lottery = 0;  // the highest ticket of a non-empty word, with that word's index in the low half

  SHARED void add(Planes truth, Site at, uint64_t seed) {
    const Word word = truth[at];
    if (!word) return;
    const int x = at.i * kWordBits, index = at.y * truth.shape.row_words() + at.i;
    const uint64_t ticket = Random(seed, at.n).bits(kPerWord + index);
    const Box own = {at.y, at.y, x + first_bit(word), x + last_bit(word)};
    *this = *this + Lesion{count_bits(word), own, ticket << 32 | index};
  }

  SHARED Lesion operator+(const Lesion& other) const {
    return {area + other.area, box + other.box, most(lottery, other.lottery)};
  }
};

class Planner {
 public:
  SHARED Planner(Planes truth, int64_t n, Lesion lesion, Settings settings)
      : truth_(truth), n_(n), lesion_(lesion), settings_(settings), random_(settings.seed, n) {
    const Shape shape = truth.shape;
    lesion_.box.top = least(lesion.box.top, shape.height);
    lesion_.box.left = least(lesion.box.left, shape.width);
    // The radius of a disc of the lesion's area. A scan without a lesion still gets blobs.
    scale_ = lesion.area ? sqrtf(float(lesion.area) / 3.14159265f) : float(least(shape.height, shape.width)) / 8;
    mode_ = settings.mode < 0 ? random_.below(kMode, kModes) : settings.mode;
  }

  // Draws disc `k`, and with disc 0 the rest, so that a GPU can give each disc a thread.
  SHARED void draw(Plan& plan, int k) const {
    const bool empty = lesion_.area == 0, variant = random_.below(kVariant, 2);
    int radius = 0, count = 0, blob = 0;
    Disc disc = {};
    if (mode_ == kMiss && variant && !empty) {
      blob = size(kSize, 40, 100);
      count = place_blob(disc, k, blob);
    } else if (mode_ == kUnder && !empty && variant) {
      count = 1;
      disc = anchor();
      disc.radius = size(kSize, 40, 90);
    } else if (mode_ == kUnder && !empty) {
      radius = -size(kSize, 10, 35);
    } else if (mode_ == kOver && (variant || empty) && place_blob(disc, k, size(kSize, 25, 60))) {
      blob = disc.radius;
      count = 1 + random_.below(kCount, 3);
    } else if (mode_ == kOver) {
      radius = size(kSize, 10, 50);
    } else if (mode_ == kJitter && !empty) {
      count = kDiscs;
      disc = on_boundary(k);
    }
    plan.discs[k] = k < count ? disc : Disc{};
    if (k > 0) return;
    plan.keep = mode_ != kMiss;
    plan.radius = most(-settings_.max_radius, least(radius, settings_.max_radius));
    plan.softness = least(1 + random_.below(kSoftness, settings_.max_softness), settings_.max_softness);
    plan.doubt = 8 + random_.below(kDoubt, 6);
    plan.disc_count = count;
    Box extent = plan.keep ? lesion_.box.grown(mode_ == kJitter ? share(kLargestBump) : most(plan.radius, 0)) : Box{};
    for (int j = 0; blob && j < count && place_blob(disc, j, blob); ++j)
      extent = extent + Box{disc.y, disc.y, disc.x, disc.x}.grown(blob);
    plan.extent = extent;
  }

 private:
  static constexpr int kLargestBump = 20;

  // No float is added, so no compiler can fuse a multiply-add and round differently from the other device.
  SHARED int share(int percent) const {
    return most(1, (int(scale_ * settings_.strength * float(percent)) + 50) / 100);
  }
  SHARED int size(int counter, int low, int high) const { return share(low + random_.below(counter, high - low + 1)); }

  // A random pixel of the lesion.
  SHARED Disc anchor() const {
    const int index = int(uint32_t(lesion_.lottery)), row_words = truth_.shape.row_words();
    const Site at = {n_, index / row_words, index % row_words};
    Word word = truth_[at];
    for (int skip = random_.below(kAnchor, count_bits(word)); skip > 0; --skip) word &= word - 1;
    return {at.y, at.i * kWordBits + first_bit(word), 0, 0};
  }

  // A disc centred in one of the four margins, too far from the lesion to touch it. False if there is no room.
  SHARED bool place_blob(Disc& disc, int k, int radius) const {
    const int height = truth_.shape.height, width = truth_.shape.width, gap = radius + 1;
    const Box& box = lesion_.box;
    const int top = most(box.top - gap, 0), bottom = top + most(height - 1 - box.bottom - gap, 0);
    const int left = bottom + most(box.left - gap, 0), right = left + most(width - 1 - box.right - gap, 0);
    if (right == 0) return false;
    const int across = random_.below(kPerDisc + 3 * k, right);
    const int along = random_.below(kPerDisc + 3 * k + 1, across < bottom ? width : height);
    if (across < bottom) {
      disc = {across < top ? across : height - 1 - (across - top), along, radius, 1};
    } else {
      disc = {along, across < left ? across - bottom : width - 1 - (across - left), radius, 1};
    }
    return true;
  }

  // A small bump or dent, found by bisecting from inside the lesion to a point just outside its box.
  SHARED Disc on_boundary(int k) const {
    const Box& box = lesion_.box;
    Disc in = {(box.top + box.bottom) / 2, (box.left + box.right) / 2, 0, 0};
    if (!truth_.pixel(n_, in.y, in.x)) in = anchor();
    int y = box.top + random_.below(kPerDisc + 3 * k, box.bottom - box.top + 1);
    int x = box.left + random_.below(kPerDisc + 3 * k + 1, box.right - box.left + 1);
    if (k % 2) {
      y = k % 4 == 1 ? box.top - 1 : box.bottom + 1;
    } else {
      x = k % 4 == 0 ? box.left - 1 : box.right + 1;
    }
    while (most(most(y - in.y, in.y - y), most(x - in.x, in.x - x)) > 1) {
      const int middle_y = in.y + (y - in.y) / 2, middle_x = in.x + (x - in.x) / 2;
      const bool inside = truth_.pixel(n_, middle_y, middle_x);
      in.y = inside ? middle_y : in.y, y = inside ? y : middle_y;
      in.x = inside ? middle_x : in.x, x = inside ? x : middle_x;
    }
    // Every side gets both bumps and dents.
    return {in.y, in.x, size(kPerDisc + 3 * k + 2, 6, kLargestBump), (k + k / 4) % 2};
  }

  Planes truth_;
  int64_t n_;
  Lesion lesion_;
  Settings settings_;
  Random random_;
  float scale_;
  int mode_;
};

}  // namespace masks
