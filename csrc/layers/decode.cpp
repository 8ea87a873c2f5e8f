#include "decode.h"

#include "upsample_conv.h"

namespace fapr {
namespace {

// Conv-GroupNorm-GELU. A level has two; the first doubles its input and joins the skip.
struct Layer {
  Weight weight;
  std::vector<float> norm_weight, norm_bias;
  View output;
  Statistics* statistics = nullptr;
};

class Layers {
 public:
  // The outputs have their shapes, and no memory yet.
  Layers(const Decoder& decoder, const View& logits, Index samples) : decoder_(decoder) {
    for (size_t index = 0; index < 2 * decoder.widths.size(); ++index) {
      const Index width = decoder.widths[index / 2];
      const View skip = skip_of(index / 2), size = skip.channels ? skip : logits;
      const Index below = index ? layers.back().output.channels : decoder.features.back().channels;
      const Elements* parameters = &decoder.parameters[3 * index];
      layers.push_back({{parameters[0], below + (index % 2 ? 0 : skip.channels)},
                        parameters[1].as_floats(width),
                        parameters[2].as_floats(width),
                        View::blocked_at(nullptr, samples, width, size.height, size.width)});
    }
    logit_weight = decoder.parameters[3 * layers.size()].as_floats(decoder.widths.back());
    logit_bias = decoder.parameters.back().as_floats(1)[0];
  }

  std::vector<Layer> layers;
  std::vector<float> logit_weight;
  float logit_bias;

  // Returns the bytes used.
  Index place_in(float* saved) {
    float* at = saved;
    for (Layer& layer : layers) layer.output.data = at, at += layer.output.blocked_vectors() * L;
    place_statistics(reinterpret_cast<Statistics*>(at));
    return (at - saved) * sizeof(float);
  }

  void place_statistics(Statistics* at) {
    for (Layer& layer : layers) layer.statistics = at, at += layer.output.samples * decoder_.groups;
  }

  Norm norm(size_t index) const {
    const Layer& layer = layers[index];
    return {layer.output.channels, decoder_.groups, layer.norm_weight.data(), layer.norm_bias.data(), layer.statistics};
  }

  // `samples` picks from the features; the layers' outputs are taken to start at its first sample.
  Input input(size_t index, Range samples) const {
    const View skip = index % 2 ? View{} : skip_of(index / 2).sliced(samples);
    if (index == 0) return {decoder_.features.back().sliced(samples), {}, true, skip};
    return {layers[index - 1].output.sliced({0, samples.size()}), norm(index - 1), index % 2 == 0, skip};
  }

 private:
  View skip_of(size_t level) const {
    const size_t count = decoder_.features.size();
    return level + 1 < count ? decoder_.features[count - 2 - level] : View{};
  }

  const Decoder& decoder_;
};

// Calls work(part, sample, row, affines) for each row of the last layer.
template <class Work>
void for_each_last_row(const Layers& net, Range samples, int threads, Work work) {
  const View& last = net.layers.back().output;
  const Norm norm = net.norm(net.layers.size() - 1);
  std::vector<Affine> affines;
  for (Index n = samples.begin; n < samples.end; ++n)
    for (Index block = 0; block < last.blocks(); ++block) affines.push_back(norm.affine(n, block));
  share_out(threads, samples.size() * last.height, [&](int part, Range range) {
    for (Index item = range.begin; item < range.end; ++item)
      work(part, item / last.height, item % last.height, &affines[item / last.height * last.blocks()]);
  });
}

// The last activation and the 1x1 convolution.
void project(const Layers& net, const View& logits, int threads) {
  const View& last = net.layers.back().output;
  const Index width = last.width, padded = round_up(width, L);
  Buffer scratch(threads * padded);
  for_each_last_row(net, {0, logits.samples}, threads, [&](int part, Index n, Index y, const Affine* affines) {
    Vec* sums = scratch.data() + part * padded;
    std::fill_n(sums, padded, Vec{});
    for (Index block = 0; block < last.blocks(); ++block) {
      const Affine affine = affines[block];
      const Vec weight = load(&net.logit_weight[block * L]), *from = last.block_row(n, y, block);
      for (Index x = 0; x < width; ++x) sums[x] += weight * gelu(affine(from[x]));
    }
    float* to = static_cast<float*>(logits.data) + logits.offset(n, 0, y);
    for (Index x = 0; x < width; x += L) {
      Vec square[L], sum = splat(net.logit_bias);
  UNROLL for (int lane = 0; lane < L; ++lane) square[lane] = sums[x + lane];
      transpose(square);
      UNROLL for (int lane = 0; lane < L; ++lane) sum += square[lane];
      store(to + x, sum, width - x);
    }
  });
}

// `grad` is FP32 and contiguous. It and `grad_last` start at the first of `samples`.
void project_backward(const Layers& net, Range samples, const View& grad, const View& grad_last, float* grad_weight,
                      float* grad_bias, int threads) {
  const View& last = net.layers.back().output;
  const Index width = last.width, slots = round_up(last.blocks() * L + 1, 16);
  std::vector<double> partial(threads * slots);
  for_each_last_row(net, samples, threads, [&](int part, Index n, Index y, const Affine* affines) {
    const float* row = static_cast<float*>(grad.data) + grad.offset(n, 0, y);
    double* sums = &partial[part * slots];
    for (Index block = 0; block < last.blocks(); ++block) {
      const Affine affine = affines[block];
      const Vec weight = load(&net.logit_weight[block * L]), *from = last.block_row(samples.begin + n, y, block);
      Vec *to = grad_last.block_row(n, y, block), sum{};
      for (Index x = 0; x < width; ++x) {
        const Vec pixel = splat(row[x]);
        sum += pixel * gelu(affine(from[x])), to[x] = pixel * weight;
      }
      for (int lane = 0; lane < L; ++lane) sums[block * L + lane] += sum[lane];
    }
    Vec sum{};
    for (Index x = 0; x < width; x += L) sum += load(row + x, width - x);
    sums[slots - 1] += total(sum);
  });
  for (int part = 0; part < threads; ++part) {
    for (Index c = 0; c < last.channels; ++c) grad_weight[c] += partial[part * slots + c];
    *grad_bias += partial[part * slots + slots - 1];
  }
}

void decode_and_save(const Decoder& decoder, const View& logits, float* saved, int threads) {
  Layers net(decoder, logits, logits.samples);
  prefer_huge_pages(saved, net.place_in(saved));
  for (size_t index = 0; index < net.layers.size(); ++index)
    convolve(net.input(index, {0, logits.samples}), net.layers[index].weight, net.layers[index].output, {net.norm(index)}, threads);
  project(net, logits, threads);
}

// Layers write to alternate ends of one arena, or over their own input, and keep their scratch in between.
void decode_in_arena(const Decoder& decoder, Range samples, const View& logits, int threads) {
  Layers net(decoder, logits, samples.size());
  std::vector<Plan> plans;
  auto in_place = [&](size_t index) { return index % 2 && plans[index].allows_in_place(); };
  auto size_of = [&](size_t index) { return round_up(net.layers[index].output.blocked_vectors(), cache_line); };
  auto kept_beside = [&](size_t index) { return index == 0 || in_place(index) ? 0 : size_of(index - 1); };
  Index arena_size = 0;
  for (size_t index = 0; index < net.layers.size(); ++index) {
    plans.push_back(plan_convolution(net.input(index, samples), net.layers[index].output, threads));
    arena_size = std::max(arena_size, kept_beside(index) + plans[index].scratch() + size_of(index));
  }
  Buffer arena(arena_size);
  std::vector<Statistics> statistics(net.layers.size() * samples.size() * decoder.groups);
  net.place_statistics(statistics.data());

  bool at_front = false;
  for (size_t index = 0; index < net.layers.size(); ++index) {
    Layer& layer = net.layers[index];
    at_front ^= !in_place(index);
    layer.output.data = arena.data() + (at_front ? 0 : arena_size - size_of(index));
    Vec* scratch = arena.data() + (at_front ? size_of(index) : kept_beside(index));
    convolve(net.input(index, samples), layer.weight, layer.output, {net.norm(index)}, plans[index], scratch);
  }
  project(net, logits.sliced(samples), threads);
}

}  // namespace

void decode(const Decoder& decoder, const View& logits, float* saved, int threads) {
  if (saved) return decode_and_save(decoder, logits, saved, threads);
  const Index step = samples_per_pass(logits.samples, 4 * decoder.widths.back() * logits.pixels(), threads);
  for_each_pass(logits.samples, step, [&](Range samples) { decode_in_arena(decoder, samples, logits, threads); });
}

void decode_backward(const Decoder& decoder, const View& grad, float* saved, const std::vector<Elements>& grad_parameters,
                     const std::vector<View>& grad_features, int threads) {
  const Index samples = grad.samples, levels = decoder.widths.size();
  Layers net(decoder, grad, samples);
  net.place_in(saved);
  auto grad_of = [&](size_t index) { return static_cast<float*>(grad_parameters[index].data); };
  auto feature_grad = [&](Index index) { return index >= 0 && !grad_features.empty() ? grad_features[index] : View{}; };
  auto at = [](const Buffer& buffer, View shape) { return shape.data = buffer.data(), shape; };

  // Level by level, so that the coarse ones transform their large weights once for many samples.
  Buffer from_above(0);
  for (Index level = levels - 1; level >= 0; --level) {
    const size_t first = 2 * level, second = first + 1;
    const View& shape = net.layers[second].output;
    const Index each = shape.blocks() * shape.pixels(), step = samples_per_pass(samples, each * sizeof(Vec), threads);
    const bool top = level == levels - 1;
    Buffer work(step * each), for_below(level ? net.layers[first - 1].output.blocked_vectors() : 0);
    const View grad_below = level ? at(for_below, net.layers[first - 1].output) : feature_grad(levels - 1);

    for_each_pass(samples, step, [&](Range range) {
      auto through_norm = [&](size_t index, const View& grad_output) {
        group_norm_gelu_backward(grad_output, net.layers[index].output.sliced(range), net.norm(index).from_sample(range.begin),
                                 grad_output, grad_of(3 * index + 1), grad_of(3 * index + 2), threads);
      };
      auto input = [&](size_t index) { return net.input(index, {0, samples}).sliced(range); };
      auto grad_weight = [&](size_t index) { return Weight{grad_parameters[3 * index], net.layers[index].weight.inputs}; };
      const View inner = at(work, shape).sliced({0, range.size()}), outer = top ? inner : at(from_above, shape).sliced(range);

      if (top) project_backward(net, range, grad.sliced(range), outer, grad_of(6 * levels), grad_of(6 * levels + 1), threads);
      through_norm(second, outer);
      add_weight_gradient(input(second), outer, grad_weight(second), threads);
      convolve({outer}, net.layers[second].weight.transposed_from(0), inner, {}, threads);
      through_norm(first, inner);
      upsample_conv_backward(input(first), net.layers[first].weight, inner, grad_below.sliced(range),
                             feature_grad(levels - 2 - level).sliced(range), grad_weight(first), threads);
    });
    from_above = std::move(for_below);
  }
}

}  // namespace fapr
