// The CPU device: threads over bands of rows, compiled for the baseline and for AVX2.
#include <algorithm>
#include <array>

#include "../pool.h"
#include "bindings.h"
#include "entropy.h"

namespace masks {
namespace {

constexpr int kBandWords = 256;
constexpr int kHalf = kWordBits / 2;

// Selecting from a table vectorises on every instruction set; shifting by the lane does not.
constexpr auto kBit = [] {
  std::array<uint32_t, kHalf> bits{};
  for (int b = 0; b < kHalf; ++b) bits[b] = 1u << b;
  return bits;
}();

// `flatten` inlines the whole task, so each wrapper holds its own build of the same source.
template <class Task>
[[gnu::flatten]] void run_baseline(const Task& task, int64_t index) {
  task(index);
}

template <class Task>
#ifdef __x86_64__
[[gnu::target("avx2,fma,bmi,bmi2,popcnt")]]
#endif
[[gnu::flatten]] void run_avx2(const Task& task, int64_t index) {
  task(index);
}

template <class Pixel>
Word pack_word(const Pixel* pixels) {
  uint32_t low = 0, high = 0;
#pragma omp simd reduction(| : low, high)
  for (int b = 0; b < kHalf; ++b) {
    low |= kBit[b] & -uint32_t(is_foreground(pixels[b]));
    high |= kBit[b] & -uint32_t(is_foreground(pixels[kHalf + b]));
  }
  return Word{high} << kHalf | low;
}

template <class Pixel>
float sum_entropy(const Pixel* pixels) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int b = 0; b < kWordBits; ++b) sum += entropy(pixels[b]);
  return sum;
}

template <class Pixel>
void unpack_word(Word word, Pixel background, Pixel foreground, Pixel* pixels) {
  const uint32_t low = word, high = word >> kHalf;
#pragma omp simd
  for (int b = 0; b < kHalf; ++b) {
    pixels[b] = low & kBit[b] ? foreground : background;
    pixels[kHalf + b] = high & kBit[b] ? foreground : background;
  }
}

struct Cpu {
  int threads;
  uintptr_t avx2;

  template <class Task>
  void parallel(int64_t tasks, Shape shape, const Task& task) const {
    const auto run = avx2 ? run_avx2<Task> : run_baseline<Task>;
    if (threads == 1 || tasks == 1 || shape.words() < 2 * kBandWords) {
      for (int64_t index = 0; index < tasks; ++index) run(task, index);
      return;
    }
    // A fixed share keeps a band in one core's cache from step to step, and threads off each other's pages.
    pool::for_each(tasks, [&](int64_t index) { run(task, index); });
  }

  template <class Visit>
  void each_word(Shape shape, Visit visit) const {
    const int rows = most(kBandWords / shape.row_words(), 1), bands = (shape.height + rows - 1) / rows;
    parallel(shape.count * bands, shape, [=](int64_t index) {
      const Visit own = visit;  // a local copy cannot alias the output, so its fields stay in registers
      const int64_t n = index / bands;
      const int top = int(index % bands) * rows, end = least(top + rows, shape.height), row_words = shape.row_words();
      for (int y = top; y < end; ++y)
        for (int i = 0; i < row_words; ++i) own(Site{n, y, i});
    });
  }

  template <bool kEntropy, class Pixel, class Take>
  void pack(Shape shape, const Pixel* pixels, Take take) const {
    each_word(shape, [=](Site at) {
      const Pixel* source = pixels + shape.first_pixel(at);
      Pixel padded[kWordBits];
      if (const int count = shape.pixels_in(at.i); count < kWordBits) {
        std::fill(std::copy_n(source, count, padded), padded + kWordBits, Pixel{});
        source = padded;
      }
      take(at, pack_word(source), kEntropy ? sum_entropy(source) : 0);
    });
  }

  template <class Sum, class Add, class Use>
  void reduce(Shape shape, Add add, int parts, Use use) const {
    parallel(shape.count, shape, [=](int64_t n) {
      Sum sum;
      for (int y = 0; y < shape.height; ++y)
        for (int i = 0; i < shape.row_words(); ++i) add(sum, Site{n, y, i});
      for (int part = 0; part < parts; ++part) use(sum, n, part);
    });
  }

  template <class Painter, class Pixel>
  void unpack(Planes planes, Painter painter, Pixel* out) const {
    each_word(planes.shape, [=](Site at) {
      const int count = planes.shape.pixels_in(at.i);
      Pixel *pixels = out + planes.shape.first_pixel(at), padded[kWordBits];
      unpack_word(planes[at], painter.flat(at.n, false), painter.flat(at.n, true), count < kWordBits ? padded : pixels);
      if (count < kWordBits) std::copy_n(padded, count, pixels);
      painter.paint_edges(at, planes.shape.inside(at.i), pixels);
    });
  }
};

}  // namespace
}  // namespace masks

PYBIND11_MODULE(_masks_cpu, module) {
  pool::join(module);
  masks::bind<masks::Cpu>(module);
}
