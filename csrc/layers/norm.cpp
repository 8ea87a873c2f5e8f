#include "norm.h"

#include <cmath>
#include <numeric>

namespace fapr {
namespace {

// Vectors whose lanes each stay within one channel. `slot` is the first lane's entry in a per-channel table.
struct Column {
  Index sample, slot, offset, stride, length, last_lanes;

  // Calls visit(offset, lanes) for each vector.
  template <class Visit>
  INLINE void each(Visit visit) const {
    const Index step = stride, last = offset + (length - 1) * step;
    for (Index at = offset; at < last; at += step) visit(at, constant<L>);
    visit(last, last_lanes);
  }
};

// Cuts any of the three layouts into columns, so that each pass is written once.
class Columns {
 public:
  Columns(const View& x, int threads) : x_(x), threads_(threads) {
    planar_ = !x.blocked && (x.channel_stride != 1 || x.channels == 1 || x.pixels() == 1);
    // Channels-last lanes repeat their channels after lcm(C, L) elements.
    slots = planar_ ? x.channels : x.blocked ? round_up(x.channels, L) : std::lcm<Index>(x.channels, L);
    piece_ = planar_ ? 512 * L : std::max<Index>(16, 2048 / slots) * slots;
    pieces_ = x.blocked ? x.height * x.blocks()
              : planar_ ? x.channels * ceil_div(x.pixels(), piece_)
                        : ceil_div(x.channels * x.pixels(), piece_);
  }

  Index slots;

  // -1 for a spare lane.
  Index channel(Index slot) const { return x_.blocked && slot >= x_.channels ? -1 : slot % x_.channels; }

  // A table of value(sample, channel) for `lanes` to read.
  template <class Value>
  std::vector<float> table(Value value) const {
    std::vector<float> values(x_.samples * slots);
    for (Index n = 0; n < x_.samples; ++n)
      for (Index slot = 0; slot < slots; ++slot)
        if (Index c = channel(slot); c >= 0) values[n * slots + slot] = value(n, c);
    return values;
  }

  Vec lanes(const std::vector<float>& table, const Column& column) const {
    const float* entry = &table[column.sample * slots + column.slot];
    return planar_ ? splat(*entry) : load(entry);
  }

  template <class Work>
  void each(Work work) const {
    share_out(threads_, x_.samples * pieces_, [&](int part, Range range) {
      for (Index item = range.begin; item < range.end; ++item)
        cut(item / pieces_, item % pieces_, [&](const Column& column) { work(part, column); });
    });
  }

  // Totals the two vectors that work(column) returns, for each sample and channel.
  template <class Work>
  std::vector<Sums> sum(Work work) const {
    const Index size = round_up(x_.samples * slots, 8) + 8;  // no two threads share a cache line
    std::vector<double> partial(2 * threads_ * size);
    each([&](int part, const Column& column) {
      auto [first, second] = work(column);
      double* to = &partial[2 * part * size + column.sample * slots + column.slot];
      if (planar_) to[0] += total(first), to[size] += total(second);
      else
        for (int lane = 0; lane < L; ++lane) to[lane] += first[lane], to[size + lane] += second[lane];
    });
    std::vector<Sums> sums(x_.samples * x_.channels);
    for (Index n = 0; n < x_.samples; ++n)
      for (Index slot = 0; slot < slots; ++slot)
        for (Index part = 0, c = channel(slot); c >= 0 && part < threads_; ++part) {
          const double* from = &partial[2 * part * size + n * slots + slot];
          sums[n * x_.channels + c].first += from[0], sums[n * x_.channels + c].second += from[size];
        }
    return sums;
  }

 private:
  template <class Work>
  void cut(Index n, Index piece, Work work) const {
    const Index sample = n * x_.sample_stride;
    auto column = [&](Index slot, Index begin, Index end, Index stride) {
      Index length = ceil_div(end - begin, stride);
      work(Column{n, slot, sample + begin, stride, length, end - begin - (length - 1) * stride});
    };
    if (x_.blocked) return column(piece % x_.blocks() * L, piece * x_.width * L, (piece + 1) * x_.width * L, L);
    if (planar_) {
      Index per_plane = pieces_ / x_.channels, c = piece / per_plane,
            begin = c * x_.pixels() + piece % per_plane * piece_;
      return column(c, begin, std::min(begin + piece_, (c + 1) * x_.pixels()), L);
    }
    const Index begin = piece * piece_, end = std::min(begin + piece_, x_.channels * x_.pixels());
    for (Index slot = 0; slot < slots && begin + slot < end; slot += L) column(slot, begin + slot, end, slots);
  }

  View x_;
  int threads_;
  bool planar_;
  Index piece_, pieces_;
};

struct AffineTables {
  std::vector<float> mean, scale, shift;

  AffineTables(const Columns& columns, const Norm& norm)
      : mean(columns.table([&](Index n, Index c) { return norm.of(n, c).mean; })),
        scale(columns.table([&](Index n, Index c) { return norm.of(n, c).inverse_deviation * norm.weight[c]; })),
        shift(columns.table([&](Index, Index c) { return norm.bias[c]; })) {}

  Affine at(const Columns& columns, const Column& column) const {
    return {columns.lanes(mean, column), columns.lanes(scale, column), columns.lanes(shift, column)};
  }
};

// Sums about each group's present mean and improves it. Returns whether the variances can be trusted.
template <class T>
bool refine_statistics(const T* x, const View& shape, const Columns& columns, const Norm& norm, double eps) {
  auto pivots = columns.table([&](Index n, Index c) { return norm.of(n, c).mean; });
  auto sums = columns.sum([&](const Column& column) {
    Vec pivot = columns.lanes(pivots, column), sum{}, squares{};
    column.each([&](Index at, auto lanes) INLINE_LAMBDA {
      Vec centred = load(x + at, lanes) - pivot;
      if (lanes < L) centred = keep_first(centred, lanes);
      sum += centred, squares += centred * centred;
    });
    return std::pair{sum, squares};
  });
  const Index members = norm.channels / norm.groups, count = members * shape.pixels();
  bool trusted = true;
  for (Index group = 0; group < shape.samples * norm.groups; ++group) {
    Sums all;
    for (Index c = group * members; c < (group + 1) * members; ++c)
      all.first += sums[c].first, all.second += sums[c].second;
    trusted &= !(all.first * all.first > 0.8 * count * all.second);
    norm.statistics[group] = statistics_of(all, count, norm.statistics[group].mean, eps);
  }
  return trusted;
}

template <class T>
void forward(const T* x, const View& shape, const Norm& norm, double eps, T* y, int threads) {
  Columns columns(shape, threads);
  std::fill_n(norm.statistics, shape.samples * norm.groups, Statistics{});
  // Sums about zero serve unless a mean is over twice its deviation; then a second pass centres them.
  if (!refine_statistics(x, shape, columns, norm, eps)) refine_statistics(x, shape, columns, norm, eps);
  AffineTables tables(columns, norm);
  columns.each([&](int, const Column& column) {
    const Affine affine = tables.at(columns, column);
    column.each([=](Index at, auto lanes) INLINE_LAMBDA { store(y + at, gelu(affine(load(x + at, lanes))), lanes); });
  });
}

template <class T>
void backward(const T* grad, const T* x, const View& shape, const Norm& norm, T* grad_x, float* grad_weight,
              float* grad_bias, int threads) {
  // In FP32 the gradient before GELU waits in grad_x; narrower types would round it, so they compute it twice.
  constexpr bool parks = std::is_same_v<T, float>;
  Columns columns(shape, threads);
  AffineTables tables(columns, norm);
  auto sums = columns.sum([&](const Column& column) {
    const Affine affine = tables.at(columns, column);
    Vec sum{}, moment{};
    column.each([&](Index at, auto lanes) INLINE_LAMBDA {
      Vec value = load(x + at, lanes), inner = load(grad + at, lanes) * gelu_slope(affine(value));
      sum += inner, moment += inner * (value - affine.mean);
      if (parks) store(grad_x + at, inner, lanes);
    });
    return std::pair{sum, moment};
  });

  const Index members = norm.channels / norm.groups, count = members * shape.pixels();
  std::vector<Sums> group_sums(shape.samples * norm.groups);
  for (Index n = 0; n < shape.samples; ++n)
    for (Index c = 0; c < norm.channels; ++c) {
      auto [sum, moment] = sums[n * norm.channels + c];
      double inverse = norm.of(n, c).inverse_deviation, weight = norm.weight[c] * inverse / count;
      grad_bias[c] += sum, grad_weight[c] += moment * inverse;
      Sums& group = group_sums[n * norm.groups + c / members];
      group.first += weight * sum, group.second += weight * moment * inverse * inverse;
    }
  auto offsets = columns.table([&](Index n, Index c) { return group_sums[n * norm.groups + c / members].first; });
  auto slopes = columns.table([&](Index n, Index c) { return group_sums[n * norm.groups + c / members].second; });

  columns.each([&](int, const Column& column) {
    const Affine affine = tables.at(columns, column);
    const Vec offset = columns.lanes(offsets, column), slope = columns.lanes(slopes, column);
    column.each([=](Index at, auto lanes) INLINE_LAMBDA {
      Vec value = load(x + at, lanes);
      Vec inner = parks ? load(grad_x + at, lanes) : load(grad + at, lanes) * gelu_slope(affine(value));
      store(grad_x + at, inner * affine.scale - offset - slope * (value - affine.mean), lanes);
    });
  });
}

// Calls work(x's elements, range) for a few samples at a time, so that the later passes find them in cache.
template <class Work>
void for_cached_samples(const View& x, int threads, Work work) {
  Index step = samples_per_pass(x.samples, 4 * x.channels * x.pixels(), threads);
  for_each_pass(x.samples, step, [&](Range range) { x.sliced(range).typed([&](auto* data) { work(data, range); }); });
}

}  // namespace

Statistics statistics_of(Sums sums, double count, double pivot, double eps) {
  double shift = sums.first / count, variance = std::max(sums.second / count - shift * shift, 0.0);
  return {float(pivot + shift), float(1 / std::sqrt(variance + eps))};
}

void group_norm_gelu(const View& x, const Norm& norm, double eps, const View& y, int threads) {
  y.expect_writes();
  for_cached_samples(x, threads, [&]<class T>(T* data, Range range) {
    forward(data, x.sliced(range), norm.from_sample(range.begin), eps, static_cast<T*>(y.sliced(range).data), threads);
  });
}

void group_norm_gelu_backward(const View& grad, const View& x, const Norm& norm, const View& grad_x, float* grad_weight,
                              float* grad_bias, int threads) {
  if (!grad_x.blocked) grad_x.expect_writes();
  for_cached_samples(x, threads, [&]<class T>(T* data, Range range) {
    backward(static_cast<T*>(grad.sliced(range).data), data, x.sliced(range), norm.from_sample(range.begin),
             static_cast<T*>(grad_x.sliced(range).data), grad_weight, grad_bias, threads);
  });
}

}  // namespace fapr
