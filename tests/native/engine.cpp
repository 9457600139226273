// Tests the engine on every instruction set: its kernels against plain loops, a model with every
// kind of block against the portable kernels, and many threads on one model. It needs no Python, so
// it also runs under an emulator and under sanitizers.
#include <cmath>
#include <cstdio>
#include <random>
#include <thread>

#include "cpu/engine/model.h"

namespace {
using namespace unweight;
using Floats = std::vector<float>;
using Bf16s = std::vector<uint16_t>;

std::mt19937 generator(0);
std::atomic<int> checks = 0, failures = 0;

void expect(bool holds, const Kernels& kernels, const char* what) {
  ++checks;
  if (!holds) ++failures, std::printf("FAILED on %s: %s\n", kernels.name, what);
}

Bf16s to_bf16(const Floats& values) {
  Bf16s rounded(values.size());
  Values{rounded.data(), true}.write(values.size(), values.data());
  return rounded;
}

// Values that BF16 holds exactly.
Floats normal(size_t count, float deviation = 1) {
  Floats values(count);
  for (float& value : values) value = std::normal_distribution<float>(0, deviation)(generator);
  Values{to_bf16(values).data(), true}.read(count, values.data());
  return values;
}

double dot(const float* a, const float* b, size_t count) {
  return std::inner_product(a, a + count, b, 0.0);
}

bool is_near(const Floats& actual, const Floats& expected, double tolerance) {
  double error = 0;
  for (size_t i = 0; i < expected.size(); ++i) error += std::pow(actual[i] - expected[i], 2);
  return std::sqrt(error / dot(expected.data(), expected.data(), expected.size())) < tolerance;
}

bool rounds_to_bf16(const Kernels& kernels) { return &kernels == avx512_bf16_kernels(); }

double silu(double x) { return x / (1 + std::exp(-x)); }

// `tokens` new ones follow `past` that are cached from position `first` on.
void check_attention(const Kernels& kernels, size_t size, size_t group, size_t first, size_t past,
                     size_t tokens, bool is_masked) {
  constexpr size_t kBatch = 2, kKvHeads = 2;
  const size_t heads = group * kKvHeads, length = past + tokens;
  const float scale = 2 / std::sqrt(size);
  const Floats keys = normal(kBatch * kKvHeads * length * size), values = normal(keys.size());
  KvCache cache(kBatch, kKvHeads, size, 0, first);
  cache.append(to_bf16(keys).data(), to_bf16(values).data(), length);
  std::vector<uint8_t> mask(kBatch * tokens * length);
  for (size_t i = 0; i < mask.size(); ++i) {
    const size_t key = i % length, own = past + i / length % tokens;
    mask[i] = key == own || (key < own && (!is_masked || (own - key < 290 && generator() % 4)));
  }

  Floats queries = normal(kBatch * tokens * heads * size), expected(queries.size());
  for (size_t row = 0; row < kBatch * tokens * heads; ++row) {
    const size_t token = row / heads;
    const size_t start = (token / tokens * kKvHeads + row % heads / group) * length * size;
    double total = 0;
    for (size_t key = 0; key < length; ++key) {
      if (!mask[token * length + key]) continue;
      const size_t at = start + key * size;
      const double numerator = std::exp(scale * dot(&queries[row * size], &keys[at], size));
      total += numerator;
      for (size_t i = 0; i < size; ++i) expected[row * size + i] += numerator * values[at + i];
    }
    for (size_t i = 0; i < size; ++i) expected[row * size + i] /= total;
  }

  const auto attend = [&](size_t threads) {
    Floats output(queries.size());
    const AttentionMask given{is_masked ? mask.data() : nullptr, tokens * length};
    const TokenRows rows{queries.data(), heads * size};
    kernels.attend({rows, size, &cache, given, tokens, heads, scale, output.data()}, threads);
    return output;
  };
  const Floats output = attend(1);
  expect(is_near(output, expected, rounds_to_bf16(kernels) ? 8e-3 : 1e-5), kernels, "attention");
  expect(output == attend(3), kernels, "attention on three threads");
}

void check_dense(const Kernels& kernels, size_t rows, size_t columns, size_t tokens) {
  Floats weights = normal(rows * columns), bias = normal(rows), x = normal(tokens * columns);
  Bf16s narrow = to_bf16(weights);
  const Floats before = normal(tokens * rows);
  Floats expected = before;
  for (size_t i = 0; i < expected.size(); ++i) {
    const double product = dot(&weights[i % rows * columns], &x[i / rows * columns], columns);
    expected[i] += 0.5 * (product + bias[i % rows]);
  }
  for (const Values form : {Values{weights.data()}, Values{narrow.data(), true}}) {
    Floats y = before;
    kernels.multiply_dense(
        {{form, {bias.data()}, rows, columns, tokens, x.data(), y.data(), 0.5f, true}}, 2);
    expect(is_near(y, expected, 1e-5), kernels, "dense product");
  }
}

void check_delta_net(const Kernels& kernels, DeltaNetShape shape, size_t tokens) {
  const auto [key_heads, heads, key_size, size] = shape;
  const size_t channels = shape.channels();
  Floats qkv = normal(tokens * channels), z = normal(tokens * heads * size);
  Floats b = normal(tokens * heads), a = normal(b.size()), a_log = normal(heads);
  Floats dt_bias = normal(heads), taps = normal(channels * kConvTaps), norm = normal(size);
  Floats conv = normal(taps.size()), state = normal(heads * key_size * size);

  Floats expected(z.size()), last_conv = conv, last_state = state, x(channels), out(size);
  for (size_t t = 0; t < tokens; ++t) {
    for (size_t c = 0; c < channels; ++c) {
      float* const recent = &last_conv[c * kConvTaps];
      *std::copy(recent + 1, recent + kConvTaps, recent) = qkv[t * channels + c];
      x[c] = silu(dot(recent, &taps[c * kConvTaps], kConvTaps));
    }
    for (float* head = x.data(); head < &x[2 * shape.key_width()]; head += key_size) {
      const double length = std::sqrt(dot(head, head, key_size) + 1e-6);
      for (size_t i = 0; i < key_size; ++i) head[i] /= length;
    }
    for (size_t h = 0, at = t * heads; h < heads; ++h, ++at) {
      const float *q = &x[h / (heads / key_heads) * key_size], *k = q + shape.key_width();
      const double rate = std::exp(a_log[h]) * std::log1p(std::exp(a[at] + dt_bias[h]));
      for (size_t j = 0; j < size; ++j) {
        float* const column = &last_state[h * key_size * size + j];
        double delta = x[2 * shape.key_width() + h * size + j], sum = 0;
        for (size_t i = 0; i < key_size; ++i) delta -= k[i] * (column[i * size] *= std::exp(-rate));
        delta /= 1 + std::exp(-b[at]);
        for (size_t i = 0; i < key_size; ++i) sum += q[i] * (column[i * size] += k[i] * delta);
        out[j] = sum / std::sqrt(key_size);
      }
      const double rms = std::sqrt(dot(out.data(), out.data(), size) / size + 1e-3);
      for (size_t j = 0; j < size; ++j)
        expected[at * size + j] = out[j] / rms * norm[j] * silu(z[at * size + j]);
    }
  }

  Floats output(z.size());
  const RmsNormArgs norm_args{{norm.data()}, size, 1e-3f, 0};
  kernels.run_delta_net({shape, 1, tokens, qkv.data(), z.data(), b.data(), a.data(),
                         Values{taps.data()}, Values{a_log.data()}, Values{dt_bias.data()},
                         norm_args, Values{conv.data()}, state.data(), output.data()},
                        2);
  expect(is_near(output, expected, 1e-4), kernels, "Gated DeltaNet");
  expect(conv == last_conv && is_near(state, last_state, 1e-4), kernels, "its states");
}

constexpr size_t kWidth = 72, kHeadSize = 24, kInner = 40, kWindow = 20;
constexpr DeltaNetShape kNet{2, 4, 12, 20};

Parameter parameter(size_t rows, size_t columns = 1) {
  const auto values = std::make_shared<Bf16s>(to_bf16(normal(rows * columns, pow(columns, -0.5))));
  return {{values->data(), true}, rows, columns, values};
}

SharedMatrix compressed(size_t rows, size_t columns) {
  const Parameter weight = parameter(rows, columns);
  const auto* const bytes = static_cast<const uint8_t*>(weight.values.data);
  const Kernels& kernels = *portable_kernels();
  palette::Header header = palette::make_header(rows, columns);
  header.table = palette::choose_table(kernels.count_high_bytes(bytes, rows * columns));
  header.verbatim_runs = header.runs();
  const auto payload = std::make_shared<std::vector<uint8_t>>(header.stored_bytes());
  payload->resize(kernels.palette_encode(bytes, header, payload->data()));
  auto matrix =
      std::make_shared<Resident>(payload->data(), payload->size(), rows, columns, Form::kPalette);
  matrix->owner = payload;
  return matrix;
}

Linear linear(size_t rows, size_t columns = kWidth) {
  return {compressed(rows, columns), {}, {}, {}, {}};
}

Linear dense(size_t rows) { return {nullptr, parameter(rows, kWidth), {}, {}, {}}; }

RmsNorm norm(size_t size = kWidth) { return {parameter(size), 1e-5f, 1}; }

// Its experts have not been opened yet. All of them are chosen, so that no near tie can matter.
Model make_model() {
  generator.seed(1);
  Linear adapted = linear(2 * kHeadSize);
  adapted.bias = parameter(2 * kHeadSize);
  adapted.adapters = {{parameter(3, kWidth), parameter(2 * kHeadSize, 3), 0.5f}};
  const Linear output = linear(kWidth, 4 * kHeadSize);
  const Attention fused{{linear(8 * kHeadSize)}, output, 4,    2,    kHeadSize, 0.05f,
                        norm(4 * kHeadSize),     {},     true, false};
  Attention gated = fused;
  gated.qkv = {linear(8 * kHeadSize), adapted, dense(2 * kHeadSize)};
  gated.query_norm = gated.key_norm = norm(kHeadSize);
  gated.is_gated = true;
  const DeltaNet net{{linear(kNet.channels()), linear(kNet.value_width()), dense(4), dense(4)},
                     linear(kWidth, kNet.value_width()),
                     kNet,
                     parameter(kNet.channels(), kConvTaps),
                     parameter(4),
                     parameter(4),
                     norm(kNet.value_size)};
  const Mlp silu{{linear(kInner), dense(kInner)}, linear(kWidth, kInner), Activation::kSilu};
  const Mlp gelu{{linear(2 * kInner)}, linear(kWidth, kInner), Activation::kGeluTanh};
  std::vector<Expert> stored(3);
  for (Expert& expert : stored)
    expert = {{compressed(2 * kInner, kWidth)}, compressed(kWidth, kInner)};
  const auto experts = std::make_shared<RoutedExperts>(
      stored.size(), kWidth, kInner, [stored](size_t number) { return stored[number]; });
  const MixtureOfExperts moe{dense(3), experts, 3, true, SharedExpert{silu, dense(1)}};
  return {{{norm(), norm(), norm(), norm(), fused, gelu, 1},
           {norm(), {}, norm(), {}, net, moe, 0.25f},
           {{}, norm(), {}, norm(), gated, silu, 0.5f}},
          norm(),
          kWidth};
}

// One sequence's states.
struct Conversation {
  Floats step(const Model& model, const Kernels& kernels, Floats x, size_t threads) {
    const size_t tokens = x.size() / kWidth;
    Floats y(x.size()), cosines(tokens * 16, 0.8f), sines(tokens * 16, 0.6f);
    const auto array = [](Floats& values, std::vector<size_t> shape) {
      return StepArray{values.data(), false, std::move(shape)};
    };
    const DeltaNetState state{array(conv, {1, kNet.channels(), kConvTaps}),
                              array(recurrent, {1, 4, kNet.key_size, kNet.value_size})};
    model.run({array(x, {1, tokens, kWidth}),
               array(y, {1, tokens, kWidth}),
               {{{}, array(cosines, {1, tokens, 16}), array(sines, {1, tokens, 16})}},
               {{0, full}, {0, state}, {0, sliding}},
               threads},
              kernels);
    return y;
  }

  // A prompt, and then its last tokens one at a time.
  Floats run(const Model& model, const Kernels& kernels, const Floats& x, size_t threads) {
    auto next = x.end() - 6 * kWidth;
    Floats outputs = step(model, kernels, {x.begin(), next}, threads);
    for (; next != x.end(); next += kWidth) {
      const Floats y = step(model, kernels, {next, next + kWidth}, threads);
      outputs.insert(outputs.end(), y.begin(), y.end());
    }
    return outputs;
  }

  std::shared_ptr<KvCache> full = std::make_shared<KvCache>(1, 2, kHeadSize, 0, 0);
  std::shared_ptr<KvCache> sliding = std::make_shared<KvCache>(1, 2, kHeadSize, kWindow, 0);
  Floats conv = Floats(kNet.channels() * kConvTaps);
  Floats recurrent = Floats(kNet.value_width() * kNet.key_size);
};

template <class Work>
void on_threads(size_t count, const Work& work) {
  std::vector<std::thread> threads;
  for (size_t i = 0; i < count; ++i) threads.emplace_back(work, i);
  for (std::thread& thread : threads) thread.join();
}

void check_model(const Kernels& kernels) {
  const Floats x = normal(67 * kWidth);
  const Floats expected = Conversation().run(make_model(), kernels, x, 1);
  expect(is_near(expected, Conversation().run(make_model(), *portable_kernels(), x, 1),
                 rounds_to_bf16(kernels) ? 2e-2 : 2e-3),
         kernels, "a model, against the portable kernels");
  for (int round = 0; round < 3; ++round) {
    const Model model = make_model();
    on_threads(8, [&](size_t i) {
      expect(Conversation().run(model, kernels, x, 1 + i % 3) == expected, kernels,
             "eight first calls at once");
    });
  }
}

// Threads step, crop, reorder and read the same caches. A step is either whole or refused.
void check_shared_caches(const Kernels& kernels) {
  const Model model = make_model();
  const Floats x = normal(5 * kWidth);
  const Conversation shared;
  std::atomic<size_t> held = 0;
  on_threads(6, [&](size_t i) {
    Conversation own = shared;
    for (int round = 0; round < 40; ++round) {
      if (i % 2) {
        KvCache& cache = *shared.full;
        const std::lock_guard lock(cache.mutex);
        held -= cache.end();
        cache.crop(1);
        cache.reorder({0});
        held += cache.end();
        Bf16s keys(2 * cache.end() * kHeadSize), values(keys.size());
        cache.read(keys.data(), values.data());
        continue;
      }
      for (bool is_done = false; !is_done; std::this_thread::yield()) {
        try {
          own.step(model, kernels, x, 2);
          held += 5, is_done = true;
        } catch (const CacheInUse&) {
        }
      }
    }
  });
  expect(shared.full->end() == held && shared.sliding->end() == 3 * 40 * 5, kernels,
         "steps on shared caches");

  Conversation foreign;
  foreign.sliding = std::make_shared<KvCache>(1, 1, kHeadSize, 0, 0);
  try {
    foreign.step(model, kernels, x, 2);
    expect(false, kernels, "another model's cache is refused");
  } catch (const ShapeError&) {
    expect(foreign.full->end() == 0, kernels, "a refused step changes nothing");
  }
}

}  // namespace

int main() {
  for (const Kernels* kernels : available_kernels()) {
    for (const bool is_masked : {false, true}) {
      check_attention(*kernels, 64, 3, 0, 700, 1, is_masked);
      check_attention(*kernels, 22, 1, 251, 9, 4, is_masked);
      check_attention(*kernels, 24, 4, 70, 270, 31, is_masked);
      check_attention(*kernels, 208, 1, 0, 0, 53, is_masked);
    }
    for (const size_t tokens : {1, 5, 50}) {
      check_dense(*kernels, 1, 3, tokens);
      check_dense(*kernels, 203, 171, tokens);
      check_delta_net(*kernels, kNet, tokens);
      check_delta_net(*kernels, {1, 2, 32, 128}, tokens);
    }
    check_model(*kernels);
    check_shared_caches(*kernels);
    std::printf("%s: checked\n", kernels->name);
  }
  std::printf("%d checks, %d failed\n", checks.load(), failures.load());
  return failures > 0;
}
