#include "gated_update.h"

#include <numeric>
#include <tuple>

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
auto maps_of(const Update& update) {
  return std::tuple{static_cast<T*>(update.mask.data), static_cast<T*>(update.candidate.data), static_cast<T*>(update.pixel_gate.data)};
}

}  // namespace

void gated_update(const Update& inputs, const View& updated, int threads) {
  updated.expect_writes();
  updated.typed([&]<class T>(T* result) {
    for_each_piece(updated, threads, [&](Index, Index n, Range range) {
      const auto [mask, candidate, gate] = maps_of<T>(inputs);
      const float opening = inputs.sample_gate[n];
      T* const to = result;
      for (Index at = range.begin, left = range.size(); left > 0; at += L, left -= L)
        store(to + at, blend(load(mask + at, left), load(candidate + at, left), opening * load(gate + at, left)), left);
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
      const auto [mask, candidate, gate] = maps_of<T>(inputs);
      const auto [grad_mask, grad_candidate, grad_gate] = maps_of<T>(grads);
      const float opening = inputs.sample_gate[n];
      Vec sum{};
      for (Index at = range.begin, left = range.size(); left > 0; at += L, left -= L) {
        const Vec outer = load(incoming + at, left), pixel = load(gate + at, left);
        const Vec pull = outer * (load(candidate + at, left) - load(mask + at, left)), moved = outer * (opening * pixel);
        store(grad_mask + at, outer - moved, left), store(grad_candidate + at, moved, left), store(grad_gate + at, pull * opening, left);
        sum += pull * pixel;
      }
      sums[item] = total(sum);
    });
  });
  for (Index n = 0; n < grad.samples; ++n) grads.sample_gate[n] = std::accumulate(&sums[n * pieces], &sums[n * pieces] + pieces, 0.0);
}

}  // namespace fapr
