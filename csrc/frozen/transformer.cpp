// Within a sample, threads split the tokens, so that activations stay in their own caches, and only attention splits
// the heads.
#include "transformer.h"

#include "../layers/activations.h"

namespace fapr {
namespace {

constexpr Index head_width = TransformerBlock::head_width, head_blocks = head_width / L;
// The rows that are multiplied at a time.
constexpr Index most_tokens = 132, most_queries = 24;

void copy(const Sheet& from, const Sheet& to) {
  for (Index block = 0; block < from.blocks; ++block) std::copy_n(&from.at(block, 0), from.rows, &to.at(block, 0));
}

// Calls put(row, block, value) for contiguous rows. L rows are summed at a time, so that they do not wait for each
// other.
template <class Put>
INLINE void layer_norm(const float* x, Index rows, Index blocks, float eps, Put put) {
  for (Index first = 0; first < rows; first += L, x += L * blocks * L) {
    const Index count = std::min<Index>(L, rows - first);
    auto mean_of = [&](auto term) INLINE_LAMBDA {
      Vec sums[L] = {};
      for (Index row = 0; row < count; ++row) {
        Vec even{}, odd{};
        for (Index block = 0; block < blocks; block += 2) even += term(row, block), odd += term(row, block + 1);
        sums[row] = even + odd;
      }
      return across_each(sums, plus) / float(blocks * L);
    };
    auto value = [&](Index row, Index block) INLINE_LAMBDA { return load(x + (row * blocks + block) * L); };
    const Vec means = mean_of(value);
    auto centred = [&](Index row, Index block) INLINE_LAMBDA { return value(row, block) - means[row]; };
    const Vec scales =
        1 /
        sqrt(mean_of([&](Index row, Index block) INLINE_LAMBDA { return centred(row, block) * centred(row, block); }) + eps);
    for (Index row = 0; row < count; ++row)
      for (Index block = 0; block < blocks; ++block) put(first + row, block, centred(row, block) * scales[row]);
  }
}

// y = f(x * weights + bias)
template <class Function>
void linear(const Operand& x, const Matrix& weights, const Vec* bias, const Sheet& y, Function f) {
  for (Index panel = 0; panel < weights.panels(); ++panel) {
    multiply(x, weights, panel, y.part(panel * panel_blocks, panel_blocks));
    for (Index block = panel * panel_blocks; block < (panel + 1) * panel_blocks; ++block) {
      const Vec shift = bias[block];
      for (Vec *value = &y.at(block, 0), *end = value + x.rows; value != end; ++value) *value = f(*value + shift);
    }
  }
}

// y = residual + x * weights + bias, for contiguous rows. `bias` may be null.
void add_linear(const Operand& x, const Matrix& weights, const Vec* bias, const float* residual, float* y,
                Vec* scratch) {
  const Index rows = x.rows, width = weights.columns;
  for (Index panel = 0; panel < weights.panels(); ++panel) {
    multiply(x, weights, panel, {scratch, rows, panel_blocks, rows});
    Vec shifts[panel_blocks] = {};
    if (bias) std::copy_n(bias + panel * panel_blocks, panel_blocks, shifts);
    for (Index row = 0, at = panel * panel_columns; row < rows; ++row, at += width) UNROLL for (Index i = 0; i < panel_blocks; ++i)
        store(y + at + i * L, load(residual + at + i * L) + (scratch[i * rows + row] + shifts[i]));
  }
}

// Replaces each row of scores by its softmax, up to the factors that it leaves in `factors`.
void exponentiate(const Sheet scores, Index keys, Vec* factors) {
  constexpr float to_power = 1.44269504f / 8;
  static_assert(head_width == 8 * 8);
  const Vec real = keep_first(splat(1), keys - (scores.blocks - 1) * L);
  for (Index row = 0; row < scores.rows; ++row) {
    Vec& last = scores.at(scores.blocks - 1, row);
    Vec highest = last = real > 0 ? last : splat(-1e30f);
    for (Index block = 0; block < scores.blocks - 1; ++block) highest = max(highest, scores.at(block, row));
    factors[row] = across(highest, larger);
  }
  for (Index row = 0; row < scores.rows; ++row) {
    const Vec highest = factors[row];
    Vec sum{};
    // The limit keeps subnormal numbers, which are slow, out of the next product.
    for (Index block = 0; block < scores.blocks; ++block)
      sum += scores.at(block, row) = exp2(max(splat(-60), (scores.at(block, row) - highest) * to_power));
    factors[row] = sum;
  }
  for (Index row = 0; row < scores.rows; ++row) factors[row] = 1 / across(factors[row], plus);
}

// One head's attention, over memory that one thread owns.
class Head {
 public:
  Head(Precision precision, Index tokens) : keys_{precision, head_width, tokens}, values_{precision, tokens, head_width} {}

  Index size() const { return keys_.size() + values_.size() + queries_size() + scores_size() + column_size(); }

  // Overwrites `rows` of the queries with their results.
  void attend(const Sheet& queries, const Sheet& keys, const Sheet& values, Range rows, Vec* memory) {
    keys_.data = memory, values_.data = keys_.data + keys_.size();
    Vec *const left = values_.data + values_.size(), *const column = left + queries_size() + scores_size();
    const Index tokens = keys.rows;
    for (Index block = 0; block < keys_.blocks(); ++block) {
      for (Index i = 0; i < head_blocks; ++i) load_columns(floats(&keys.at(i, block * L)), L, tokens - block * L, L, column + i * L);
      keys_.put(block, 0, column);
    }
    for (Index block = 0; block < head_blocks; ++block) {
      std::copy_n(&values.at(block, 0), tokens, column);
      values_.put(block, 0, column);
    }
    in_passes(rows, most_queries, [&](Range some) {
      const Sheet own = queries.only(some);
      const Operand asking(keys_.precision, head_width, own.rows, left), scores(keys_.precision, tokens, own.rows, left + queries_size());
      copy(own, asking), asking.encode();
      for (Index panel = 0; panel < keys_.panels(); ++panel) multiply(asking, keys_, panel, scores.part(panel * panel_blocks, panel_blocks));
      Vec factors[most_queries];
      exponentiate(scores, tokens, factors), scores.encode();
      for (Index panel = 0; panel < values_.panels(); ++panel) multiply(scores, values_, panel, own.part(panel * panel_blocks, panel_blocks));
      for (Index block = 0; block < head_blocks; ++block)
        for (Index row = 0; row < own.rows; ++row) own.at(block, row) *= factors[row];
    });
  }

 private:
  Index queries_size() const { return Operand::size_for(keys_.precision, head_width, most_queries); }
  Index scores_size() const { return Operand::size_for(keys_.precision, values_.depth, most_queries); }
  Index column_size() const { return std::max(head_width, values_.padded_depth); }

  Matrix keys_, values_;
};

}  // namespace

Branch::Branch(Precision precision, const Tensors& tensors, Index width, Index made, Index read)
    : norm_weight(tensors[0], width), norm_bias(tensors[1], width), in_bias(tensors[3], made * width), out_bias(tensors[5], width) {
  const Matrix square{precision, width, width};
  for (Index part = 0; part < made; ++part) in.emplace_back(square, tensors[2] + part * width * width, width);
  for (Index part = 0; part < read; ++part) out.emplace_back(square, tensors[4] + part * width, read * width);
}

TransformerBlock::TransformerBlock(Precision precision, Index width, const Branch::Tensors& attention,
                                   const Branch::Tensors& mlp, float eps)
    : precision_(precision), width_(width), eps_(eps), attention_(precision, attention, width, 3, 1), mlp_(precision, mlp, width, 4, 4) {}

void TransformerBlock::normalise(const float* x, const Branch& branch, const Operand& operand) const {
  const Sheet y = operand;
  const Vec *weight = branch.norm_weight.data(), *bias = branch.norm_bias.data();
  layer_norm(x, y.rows, y.blocks, eps_, [=](Index row, Index block, Vec value) INLINE_LAMBDA {
    y.at(block, row) = value * weight[block] + bias[block];
  });
  operand.encode();
}

void join_normalised(const std::vector<const float*>& sources, Index tokens, Index width, float eps, float* y, int threads) {
  const Index pitch = sources.size() * width;
  share_out(threads, tokens, [&](int, Range rows) {
    for (size_t index = 0; index < sources.size(); ++index)
      layer_norm(sources[index] + rows.begin * width, rows.size(), width / L, eps,
                 [=, to = y + rows.begin * pitch + index * width](Index row, Index block, Vec value) INLINE_LAMBDA {
                   store(to + row * pitch + block * L, value);
                 });
  });
}

void TransformerBlock::project(const float* x, const Sheet& qkv, Vec* scratch) const {
  const Operand inputs(precision_, width_, qkv.rows, scratch);
  normalise(x, attention_, inputs);
  for (Index part = 0, blocks = inputs.blocks; part < 3; ++part)
    linear(inputs, attention_.in[part], attention_.in_bias.data() + part * blocks, qkv.part(part * blocks, blocks),
           [](Vec value) INLINE_LAMBDA { return value; });
}

void TransformerBlock::finish(const float* x, const Sheet& attended, float* y, Vec* scratch) const {
  const Index rows = attended.rows, size = Operand::size_for(precision_, width_, rows);
  const Operand inputs(precision_, width_, rows, scratch), hidden(precision_, width_, rows, scratch + size);
  copy(attended, hidden), hidden.encode();
  add_linear(hidden, attention_.out[0], attention_.out_bias.data(), x, y, scratch + 2 * size);
  normalise(y, mlp_, inputs);
  // A quarter of the hidden layer at a time, which stays in cache and gets scales of its own.
  for (Index part = 0; part < 4; ++part) {
    linear(inputs, mlp_.in[part], mlp_.in_bias.data() + part * inputs.blocks, hidden, [](Vec value) INLINE_LAMBDA { return gelu(value); });
    hidden.encode();
    add_linear(hidden, mlp_.out[part], part == 0 ? mlp_.out_bias.data() : nullptr, y, y, scratch + 2 * size);
  }
}

void TransformerBlock::operator()(const float* x, Index samples, Index tokens, float* y, int threads) const {
  const Head head(precision_ == Precision::fp32 ? Precision::fp32 : Precision::int16, tokens);
  const Index blocks = width_ / L, heads = width_ / head_width, stride = Sheet::stride_for(tokens);
  const Index rows_size = 2 * Operand::size_for(precision_, width_, most_tokens) + panel_blocks * most_tokens;
  const Index own_size = Sheet::stride_for(std::max(head.size(), rows_size)), qkv_size = 3 * blocks * stride;
  // Threads that each take whole samples never wait for one another, or for lines in another's cache.
  const Index apart = samples / threads * threads;
  Vec* const memory = scratch_memory(threads * own_size + (apart ? threads : 1) * qkv_size);

  auto run = [&](Index sample, int team, int first_part) {
    const Sheet qkv{memory + threads * own_size + first_part * qkv_size, tokens, 3 * blocks, stride};
    Vec* const scratch = memory + first_part * own_size;
    const Index start = sample * tokens * width_;
    auto each_pass = [&](auto work) {
      share_out(team, tokens, [&](int part, Range own) {
        in_passes(own, most_tokens, [&](Range rows) { work(rows, start + rows.begin * width_, scratch + part * own_size); });
      });
    };
    each_pass([&](Range rows, Index at, Vec* own) { project(x + at, qkv.only(rows), own); });
    share_out(team, heads * tokens, [&](int part, Range own) {
      for (Index index = own.begin / tokens; index * tokens < own.end; ++index) {
        auto third = [&](Index which) { return qkv.part(which * blocks + index * head_blocks, head_blocks); };
        const Range rows{std::max<Index>(own.begin - index * tokens, 0), std::min(own.end - index * tokens, tokens)};
        Head(head).attend(third(0), third(1), third(2), rows, scratch + part * own_size);
      }
    });
    each_pass([&](Range rows, Index at, Vec* own) { finish(x + at, qkv.part(0, blocks).only(rows), y + at, own); });
  };
  if (apart) for_each_task(threads, apart, [&](int part, Index sample) { run(sample, 1, part); });
  for (Index sample = apart; sample < samples; ++sample) run(sample, threads, 0);
}

}  // namespace fapr
