// Binary masks at one bit a pixel. Everything that includes only this header runs on both CPU and GPU.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define SHARED __host__ __device__
#else
#define SHARED
#endif

namespace masks {

// 64 neighbours in a row, the leftmost in the lowest bit. Bits past the right edge are zero.
using Word = uint64_t;
// A word between the nearer halves of the words beside it, so that it can be spread by up to 32 pixels.
using Window = unsigned __int128;
constexpr int kWordBits = 64;
constexpr Word kFull = ~Word{0};

template <class T>
SHARED inline T least(T a, T b) {
  return b < a ? b : a;
}

template <class T>
SHARED inline T most(T a, T b) {
  return a < b ? b : a;
}

SHARED inline int count_bits(Word word) {
#ifdef __CUDA_ARCH__
  return __popcll(word);
#else
  return __builtin_popcountll(word);
#endif
}

SHARED inline int first_bit(Word word) {
#ifdef __CUDA_ARCH__
  return __ffsll(word) - 1;
#else
  return __builtin_ctzll(word);
#endif
}

SHARED inline int last_bit(Word word) {
#ifdef __CUDA_ARCH__
  return 63 - __clzll(word);
#else
  return 63 - __builtin_clzll(word);
#endif
}

// Bits `first` to `last`, which may lie outside the word.
SHARED inline Word span(int first, int last) {
  first = most(first, 0);
  last = least(last, 63);
  return first > last ? 0 : (kFull << first) & (kFull >> (63 - last));
}

SHARED inline Window window_of(Word left, Word centre, Word right) {
  return Window(centre >> 32 | right << 32) << 64 | (left >> 32 | centre << 32);
}
SHARED inline Word centre_of(Window window) { return Word(window >> 32); }
SHARED inline Window spread(Window window) { return window | window << 1 | window >> 1; }

SHARED inline bool is_foreground(float probability) { return probability >= 0.5f; }
SHARED inline bool is_foreground(uint8_t flag) { return flag != 0; }

// Where a word lies: its mask, its row, and its place in the row.
struct Site {
  int64_t n;
  int y, i;
};

struct Shape {
  int64_t count;
  int height, width;

  SHARED int row_words() const { return (width + kWordBits - 1) / kWordBits; }
  SHARED int mask_words() const { return height * row_words(); }
  SHARED int64_t words() const { return count * mask_words(); }
  SHARED int64_t index(Site at) const { return at.n * mask_words() + at.y * row_words() + at.i; }
  SHARED int64_t first_pixel(Site at) const { return (at.n * height + at.y) * width + at.i * kWordBits; }
  SHARED int pixels_in(int i) const { return least(kWordBits, width - i * kWordBits); }
  // The bits of a row's word `i` that are inside the image.
  SHARED Word inside(int i) const { return i < 0 ? 0 : span(0, width - 1 - i * kWordBits); }
};

struct Planes {
  Word* words;
  Shape shape;

  SHARED Word& operator[](Site at) const { return words[shape.index(at)]; }

  SHARED bool pixel(int64_t n, int y, int x) const {
    if (y < 0 || y >= shape.height || x < 0 || x >= shape.width) return false;
    return (*this)[{n, y, x / kWordBits}] >> (x % kWordBits) & 1;
  }
};

// The windows above and below a word, of the foreground or of the background. Pixels outside the image are in
// neither. A row outside repeats the nearest row, which adds nothing to a dilation.
class Column {
 public:
  SHARED Column(Planes planes, Site at, bool background)
      : centre_(&planes[at]),
        stride_(planes.shape.row_words()),
        above_(at.y),
        below_(planes.shape.height - 1 - at.y),
        left_(at.i > 0 ? -1 : 0),
        right_(at.i + 1 < stride_ ? 1 : 0),
        flip_(background ? kFull : 0),
        inside_(window_of(planes.shape.inside(at.i - 1), planes.shape.inside(at.i), planes.shape.inside(at.i + 1))) {}

  SHARED Window inside() const { return inside_; }
  SHARED Window row(int offset) const { return either(offset, offset); }
  // The union of the rows `distance` above and below.
  SHARED Window rows(int distance) const { return either(-least(distance, above_), least(distance, below_)); }

  // Each row joins when as many spreads are left as the disc is wide there, so the cost is linear in the radius.
  SHARED Word within_disc(int radius) const {
    Window reached = rows(0);
    for (int distance = 1, half_width = radius; distance <= radius; ++distance) {
      for (; half_width * half_width + distance * distance > radius * radius; --half_width) reached = spread(reached);
      reached |= rows(distance);
    }
    return centre_of(reached);
  }

  SHARED Word within_square(int radius) const {
    Window reached = 0;
    for (int distance = 0; distance <= radius; ++distance) reached |= rows(distance);
    if (reached == 0) return 0;
    for (int step = 0; step < radius; ++step) reached = spread(reached);
    return centre_of(reached);
  }

 private:
  SHARED Window either(int first, int second) const {
    const Word *a = centre_ + first * stride_, *b = centre_ + second * stride_;
    auto word = [&](int i) { return (a[i] ^ flip_) | (b[i] ^ flip_); };
    return window_of(word(left_), word(0), word(right_)) & inside_;
  }

  const Word* centre_;
  int stride_, above_, below_, left_, right_;
  Word flip_;
  Window inside_;
};

}  // namespace masks
