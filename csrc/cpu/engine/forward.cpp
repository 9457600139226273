#include "cpu/engine/forward.h"

#include <cmath>

namespace unweight {
namespace {

constexpr size_t kTaskTokens = 16;
// An MLP takes a long prompt this much at a time, which bounds its scratch memory.
constexpr size_t kMlpTokens = 512;

// Scratch memory that all the layers use in turn, so that its pages are faulted in once.
class Buffer {
 public:
  float* reserve(size_t count) {
    if (count > capacity_) {
      memory_ = Scratch<float>(count);
      capacity_ = count;
    }
    return memory_.data();
  }

 private:
  Scratch<float> memory_{0};
  size_t capacity_ = 0;
};

// A rotary embedding, in FP32.
struct Rotation {
  explicit Rotation(const Positions& positions) {
    const auto& shape = positions.cosines.shape;
    if (!positions.cosines.data || !positions.sines.data || shape.size() != 3 ||
        shape != positions.sines.shape) {
      return;  // No layer uses it.
    }
    tokens = shape[0] * shape[1];
    size = shape[2];
    cosines.resize(tokens * size);
    sines.resize(tokens * size);
    positions.cosines.values().read(cosines.size(), cosines.data());
    positions.sines.values().read(sines.size(), sines.data());
  }

  void apply(size_t token, float* __restrict head) const {
    const float* __restrict const c = cosines.data() + token % tokens * size;
    const float* __restrict const s = sines.data() + token % tokens * size;
    for (size_t i = 0, half = size / 2; i < half; ++i) {
      const float first = head[i], second = head[i + half];
      head[i] = first * c[i] - second * s[i];
      head[i + half] = second * c[i + half] + first * s[i + half];
    }
  }

  size_t tokens = 0, size = 0;
  std::vector<float> cosines, sines;
};

Matmul matmul_for(const Linear& linear, size_t tokens) {
  for (const auto& [min_tokens, max_tokens, matmul] : linear.kernels) {
    if (min_tokens <= tokens && tokens <= max_tokens) return matmul;
  }
  return Matmul::kByTokens;
}

bool is_plain(const Linear& linear) {
  return linear.matrix && !linear.bias && linear.adapters.empty();
}

// Writes the experts with the largest logits, and their softmax weights.
void choose_experts(const MixtureOfExperts& moe, float* logits, int64_t* chosen, float* weights) {
  const size_t count = moe.experts->count;
  // A NaN would leave the experts with no order. Infinity makes the weights NaN just the same.
  std::replace_if(logits, logits + count, [](float x) { return std::isnan(x); }, INFINITY);
  std::vector<int64_t> ranked(count);
  std::iota(ranked.begin(), ranked.end(), 0);
  std::partial_sort(ranked.begin(), ranked.begin() + moe.per_token, ranked.end(),
                    [&](int64_t a, int64_t b) { return logits[a] > logits[b]; });
  float total = 0;
  for (size_t rank = 0; rank < (moe.normalizes ? moe.per_token : count); ++rank) {
    const float numerator = std::exp(logits[ranked[rank]] - logits[ranked[0]]);
    if (rank < moe.per_token) weights[rank] = numerator;
    total += numerator;
  }
  std::copy_n(ranked.begin(), moe.per_token, chosen);
  for (size_t rank = 0; rank < moe.per_token; ++rank) weights[rank] /= total;
}

// Each block reads `normed_` and writes `change_`, which is then added to `hidden_`.
class Forward {
 public:
  Forward(const Step& step, const Kernels& kernels)
      : step_(step),
        kernels_(kernels),
        batch_(step.input.shape[0]),
        length_(step.input.shape[1]),
        tokens_(batch_ * length_),
        width_(step.input.shape[2]),
        memory_(3 * tokens_ * width_),
        hidden_{memory_.data(), width_},
        normed_{hidden_[tokens_], width_},
        change_{normed_[tokens_], width_},
        rotations_(step.positions.begin(), step.positions.end()) {}

  void run(const std::vector<Layer>& layers, const RmsNorm& final_norm) {
    for_each_token(tokens_, [&](size_t token) {
      (step_.input.values() + token * width_).read(width_, hidden_[token]);
      normalize(layers[0].before_mixer, token);
    });
    for (size_t i = 0; i < layers.size(); ++i) {
      const Layer& layer = layers[i];
      step_.check_interrupt();
      std::visit([&](const auto& mixer) { mix(mixer, step_.layers[i]); }, layer.mixer);
      for_each_token(tokens_, [&](size_t token) {
        add_change(layer.after_mixer, layer.residual_scale, token);
        normalize(layer.before_mlp, token);
      });
      step_.check_interrupt();
      std::visit([&](const auto& mlp) { feed_forward(mlp, change_); }, layer.mlp);
      for_each_token(tokens_, [&](size_t token) {
        add_change(layer.after_mlp, layer.residual_scale, token);
        if (i + 1 < layers.size()) return normalize(layers[i + 1].before_mixer, token);
        normalize(final_norm, token);
        (step_.output.values() + token * width_).write(width_, normed_[token]);
      });
    }
  }

 private:
  static constexpr size_t kMaxProjections = 4;
  using Projected = std::array<TokenRows, kMaxProjections>;

  template <class Work>
  void for_each_token(size_t tokens, const Work& work, size_t task_tokens = kTaskTokens) const {
    const auto run_task = [&](size_t task, size_t) {
      for (size_t t = task * task_tokens; t < std::min(tokens, (task + 1) * task_tokens); ++t)
        work(t);
    };
    if (tokens <= task_tokens) return run_task(0, 0);
    parallel_for(ceil_div(tokens, task_tokens), step_.threads, run_task);
  }

  void normalize(const RmsNorm& norm, size_t token) const {
    if (norm) return kernels_.rms_norm(norm.args(), hidden_[token], normed_[token]);
    std::copy_n(hidden_[token], width_, normed_[token]);
  }

  void add_change(const RmsNorm& norm, float scale, size_t token) const {
    float *const hidden = hidden_[token], *const change = change_[token];
    if (norm) kernels_.rms_norm(norm.args(), change, change);
    for (size_t i = 0, width = width_; i < width; ++i) hidden[i] += scale * change[i];
  }

  // Runs `count` Linears on one input. The threads meet once for all the compressed ones.
  void apply(const Linear* linears, size_t count, float* input, size_t tokens,
             const TokenRows* outputs) {
    std::vector<Product> compressed;
    std::vector<DenseProduct> dense;
    size_t ranks = 0;
    for (size_t i = 0; i < count; ++i) {
      const Linear& linear = linears[i];
      for (const Lora& lora : linear.adapters) ranks += lora.a.rows;
      if (!linear.matrix) {
        dense.push_back({linear.weight.values, linear.bias.values, linear.rows(), linear.columns(),
                         tokens, input, outputs[i].data});
        continue;
      }
      Product& product = compressed.emplace_back(
          Product{{linear.matrix.get()}, linear.rows(), tokens, {input}, {outputs[i].data}});
      product.bias = linear.bias.values;
      product.matmul = matmul_for(linear, tokens);
      product.may_round = true;
    }

    // Adapters of one Linear add to the same output, so they take turns.
    std::vector<std::vector<DenseProduct>> turns;
    float* low_rank = low_rank_.reserve(tokens * ranks);
    for (size_t i = 0; i < count; ++i) {
      turns.resize(std::max(turns.size(), linears[i].adapters.size()));
      auto turn = turns.begin();
      for (const auto& [a, b, scale] : linears[i].adapters) {
        dense.push_back({a.values, {}, a.rows, a.columns, tokens, input, low_rank});
        turn++->push_back(
            {b.values, {}, b.rows, b.columns, tokens, low_rank, outputs[i].data, scale, true});
        low_rank += tokens * a.rows;
      }
    }
    if (!compressed.empty()) kernels_.multiply(compressed, step_.threads, kernels_);
    if (!dense.empty()) kernels_.multiply_dense(dense, step_.threads);
    for (const auto& turn : turns) kernels_.multiply_dense(turn, step_.threads);
  }

  void apply(const Linear& linear, float* input, size_t tokens, float* output) {
    const TokenRows rows{output, linear.rows()};
    apply(&linear, 1, input, tokens, &rows);
  }

  // The results last until the next call.
  Projected project(const std::vector<Linear>& linears, float* input, size_t tokens) {
    Projected outputs{};
    for (size_t i = 0; i < linears.size(); ++i)
      outputs[i] = {projected_[i].reserve(tokens * linears[i].rows()), linears[i].rows()};
    apply(linears.data(), linears.size(), input, tokens, outputs.data());
    return outputs;
  }

  void mix(const Attention& attention, const LayerStep& layer) {
    const size_t size = attention.head_size, stride = attention.query_head_stride();
    std::optional<KvCache> temporary;
    const auto* const held = std::get_if<std::shared_ptr<KvCache>>(&layer.state);
    KvCache& cache = held ? **held : temporary.emplace(batch_, attention.kv_heads, size, 0, 0);

    Projected qkv = project(attention.qkv, normed_.data, tokens_);
    if (attention.qkv.size() == 1) {
      qkv[1] = {qkv[0].data + attention.heads * stride, qkv[0].stride};
      qkv[2] = {qkv[1].data + attention.kv_heads * size, qkv[0].stride};
    }
    append_to_cache(attention, qkv, rotations_[layer.positions], cache);

    const StepArray& mask = step_.positions[layer.positions].mask;
    const size_t mask_stride = mask.data && mask.shape[0] > 1 ? length_ * mask.shape[3] : 0;
    const TokenRows mixed{inner_.reserve(tokens_ * attention.heads * size), attention.heads * size};
    kernels_.attend({qkv[0],
                     stride,
                     &cache,
                     {static_cast<const uint8_t*>(mask.data), mask_stride},
                     length_,
                     attention.heads,
                     attention.scale,
                     mixed.data},
                    step_.threads);
    cache.slide();
    if (attention.is_gated) {
      for_each_token(tokens_, [&](size_t token) {
        for (size_t h = 0; h < attention.heads; ++h)
          kernels_.sigmoid_gate(mixed[token] + h * size, qkv[0][token] + h * stride + size, size);
      });
    }
    apply(attention.output, mixed.data, tokens_, change_.data);
  }

  // Normalizes and rotates the queries and keys in place, and appends the keys and values.
  void append_to_cache(const Attention& attention, const Projected& qkv, const Rotation& rotation,
                       KvCache& cache) const {
    const size_t size = attention.head_size, kv_width = attention.kv_heads * size;
    const size_t first_position = cache.end();
    cache.extend(length_);
    const auto append = [&](size_t token) {
      const auto prepare = [&](float* heads, size_t count, size_t stride, const RmsNorm& norm) {
        const bool is_per_head = norm.weight.size() == size;
        if (norm && !is_per_head) kernels_.rms_norm(norm.args(), heads, heads);
        for (float* head = heads; head < heads + count * stride; head += stride) {
          if (is_per_head) kernels_.rms_norm(norm.args(), head, head);
          if (attention.is_rotary) rotation.apply(token, head);
        }
      };
      prepare(qkv[0][token], attention.heads, attention.query_head_stride(), attention.query_norm);
      prepare(qkv[1][token], attention.kv_heads, size, attention.key_norm);

      const Scratch<uint16_t> rounded(2 * kv_width);
      uint16_t *const keys = rounded.data(), *const values = keys + kv_width;
      Values{keys, true}.write(kv_width, qkv[1][token]);
      Values{values, true}.write(kv_width, qkv[2][token]);
      for (size_t h = 0; h < attention.kv_heads; ++h) {
        cache.write(token / length_, h, first_position + token % length_, keys + h * size,
                    values + h * size);
      }
    };
    // A sequence's neighbouring tokens share lines of the cache. Different sequences share none,
    // and each misses in dozens, so those are worth sharing out.
    for_each_token(tokens_, append, std::min(kTaskTokens, 2 * length_));
  }

  void mix(const DeltaNet& net, const LayerStep& layer) {
    const DeltaNetShape& shape = net.shape;
    if (const auto* mask =
            static_cast<const uint8_t*>(step_.positions[layer.positions].mask.data)) {
      for (size_t token = 0; token < tokens_; ++token) {
        if (!mask[token]) std::fill_n(normed_[token], width_, 0.0f);
      }
    }
    const auto* const state = std::get_if<DeltaNetState>(&layer.state);
    std::vector<float> no_conv(state ? 0 : batch_ * shape.channels() * kConvTaps);
    std::vector<float> no_recurrent(state ? 0 : batch_ * shape.value_width() * shape.key_size);

    const auto [qkv, z, b, a] = project(net.inputs, normed_.data, tokens_);
    float* const mixed = inner_.reserve(tokens_ * shape.value_width());
    kernels_.run_delta_net(
        {shape, batch_, length_, qkv.data, z.data, b.data, a.data, net.conv_weight.values,
         net.a_log.values, net.dt_bias.values, net.norm.args(),
         state ? state->conv.values() : Values{no_conv.data()},
         state ? static_cast<float*>(state->recurrent.data) : no_recurrent.data(), mixed},
        step_.threads);
    apply(net.output, mixed, tokens_, change_.data);
  }

  void feed_forward(const Mlp& mlp, TokenRows output) {
    const size_t step = ceil_div(tokens_, ceil_div(tokens_, kMlpTokens));
    float* const gated = inner_.reserve(step * mlp.down.columns());
    for (size_t first = 0; first < tokens_; first += step) {
      const size_t tokens = std::min(step, tokens_ - first);
      gate_and_up(mlp, normed_[first], tokens, gated);
      apply(mlp.down, gated, tokens, output[first]);
    }
  }

  // gated = activation(gate(input)) * up(input)
  void gate_and_up(const Mlp& mlp, float* input, size_t tokens, float* gated) {
    const size_t inner = mlp.down.columns(), up_row = mlp.gate_up.size() == 1 ? inner : 0;
    const Linear &gate = mlp.gate_up.front(), &up = mlp.gate_up.back();
    if (is_plain(gate) && is_plain(up)) {
      Product product{{gate.matrix.get()}, inner, tokens, {input}, {gated}};
      product.up = {up.matrix.get(), up_row};
      product.activation = mlp.activation;
      product.matmul = matmul_for(gate, tokens);
      product.may_round = true;
      return kernels_.multiply({product}, step_.threads, kernels_);
    }
    const Projected outputs = project(mlp.gate_up, input, tokens);
    for_each_token(tokens, [&](size_t token) {
      std::copy_n(outputs[0][token], inner, gated + token * inner);
      kernels_.gated_activation(gated + token * inner,
                                outputs[mlp.gate_up.size() - 1][token] + up_row, inner,
                                mlp.activation);
    });
  }

  void feed_forward(const MixtureOfExperts& moe, TokenRows output) {
    const size_t per_token = moe.per_token;
    const TokenRows logits{inner_.reserve(tokens_ * moe.experts->count), moe.experts->count};
    apply(moe.router, normed_.data, tokens_, logits.data);
    std::vector<int64_t> chosen(tokens_ * per_token);
    std::vector<float> weights(chosen.size());
    for_each_token(tokens_, [&](size_t token) {
      choose_experts(moe, logits[token], &chosen[token * per_token], &weights[token * per_token]);
    });
    run_experts(*moe.experts, {chosen.data(), {weights.data()}, per_token}, {normed_.data}, tokens_,
                {output.data}, true, step_.threads, kernels_);
    if (moe.shared) add_shared_expert(*moe.shared, output);
  }

  void add_shared_expert(const SharedExpert& expert, TokenRows output) {
    const TokenRows shared{shared_.reserve(tokens_ * (width_ + 1)), width_};
    float* const gates = shared[tokens_];
    feed_forward(expert.mlp, shared);
    apply(expert.gate, normed_.data, tokens_, gates);
    for_each_token(tokens_, [&](size_t token) {
      const float weight = 1 / (1 + std::exp(-gates[token]));
      float *const sum = output[token], *const addend = shared[token];
      for (size_t i = 0, width = width_; i < width; ++i) sum[i] += weight * addend[i];
    });
  }

  const Step& step_;
  const Kernels& kernels_;
  const size_t batch_, length_, tokens_, width_;  // `tokens_` counts those of all the sequences.
  const Scratch<float> memory_;
  const TokenRows hidden_, normed_, change_;
  const std::vector<Rotation> rotations_;
  std::array<Buffer, kMaxProjections> projected_;
  Buffer inner_, low_rank_, shared_;
};

}  // namespace

void forward(const std::vector<Layer>& layers, const RmsNorm& final_norm, const Step& step,
             const Kernels& kernels) {
  const HotWorkers hot;
  Forward(step, kernels).run(layers, final_norm);
}

}  // namespace unweight
