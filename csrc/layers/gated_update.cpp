#include "gated_update.h"

#include <numeric>

#include "activations.h"

namespace fapr {
namespace {

constexpr Index piece = 8192;

Index sample_size(const View& shape) { return shape.channels * shape.pixels(); }
Index pieces_per_sample(const View& shape) { return ceil_div(sample_size(shape), piece); }

// Calls work(item, sample, elements) for each piece of each sample.
template <class Work>
void for_each_piece(const View& shape, int threads, Work work) {
  const Index size = sample_size(shape), pieces = pieces_per_sample(shape);
  share_out(threads, shape.samples * pieces, [&](int, Range range) {
    for (Index item = range.begin; item < range.end; ++item) {
      const Index n = item / pieces, begin = item % pieces * piece;
      work(item, n, Range{n * size + begin, n * size + std::min(size, begin + piece)});
    }
  });
}

template <class T>
struct Maps {
  explicit Maps(const Update& update)
      : mask(static_cast<T*>(update.mask.data)),
        candidate(static_cast<T*>(update.candidate.data)),
        gate(static_cast<T*>(update.pixel_gate.data)) {}
  T *mask, *candidate, *gate;
};

}  // namespace

void gated_update(const Update& inputs, const View& updated, int threads) {
  updated.expect_writes();
  updated.typed([&]<class T>(T* result) {
    for_each_piece(updated, threads, [&](Index, Index n, Range range) {
      const Maps<T> in(inputs);
      const float opening = inputs.sample_gate[n];
      T* const to = result;
      for_each_vector(range.size(), [=](Index step, auto lanes) INLINE_LAMBDA {
        const Index at = range.begin + step;
        store(to + at,
              blend(load(in.mask + at, lanes), load(in.candidate + at, lanes), opening * load(in.gate + at, lanes)),
              lanes);
      });
    });
  });
}

void gated_update_backward(const View& grad, const Update& inputs, const Update& grads, int threads) {
  for (const Elements& map : {grads.mask, grads.candidate, grads.pixel_gate})
    prefer_huge_pages(map.data, grad.samples * sample_size(grad) * map.element_bytes());
  const Index pieces = pieces_per_sample(grad);
  std::vector<double> sums(grad.samples * pieces);
  grad.typed([&]<class T>(T* incoming) {
    for_each_piece(grad, threads, [&](Index item, Index n, Range range) {
      const Maps<T> in(inputs), out(grads);
      const float opening = inputs.sample_gate[n];
      Vec sum{};
      for_each_vector(range.size(), [=, &sum](Index step, auto lanes) INLINE_LAMBDA {
        const Index at = range.begin + step;
        const Vec outer = load(incoming + at, lanes), pixel = load(in.gate + at, lanes);
        const Vec pull = outer * (load(in.candidate + at, lanes) - load(in.mask + at, lanes)),
                  moved = outer * (opening * pixel);
        store(out.mask + at, outer - moved, lanes), store(out.candidate + at, moved, lanes),
            store(out.gate + at, pull * opening, lanes);
        sum += pull * pixel;
      });
      sums[item] = total(sum);
    });
  });
  for (Index n = 0; n < grad.samples; ++n)
    grads.sample_gate[n] = std::accumulate(&sums[n * pieces], &sums[n * pieces] + pieces, 0.0);
}

}  // namespace fapr
