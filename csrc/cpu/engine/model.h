// A stack of decoder layers that runs in one call, so that a token costs little but its weights.
//
// Activations are FP32, though a matmul may round its input to BF16.
#pragma once

#include <functional>

#include "cpu/engine/layers.h"

namespace unweight {

// A contiguous array that lives for one step.
struct StepArray {
  void* data = nullptr;  // Null for none.
  bool is_bf16 = false;
  std::vector<size_t> shape = {};

  Values values() const { return {data, is_bf16}; }
};

// What a layer is told of the tokens' places. Layers of one type usually share one.
struct Positions {
  // Bytes, or none. For attention, [batch or 1][1][tokens][cached and new tokens], and causal if
  // none. For Gated DeltaNet, [batch][tokens], which is zero at padding.
  StepArray mask;
  StepArray cosines, sines;  // [batch or 1][tokens][rotated size]
};

// Updated in place.
struct DeltaNetState {
  StepArray conv;       // [batch][channels][kConvTaps]
  StepArray recurrent;  // FP32, [batch][value heads][key size][value size]
};

struct LayerStep {
  size_t positions;  // An index into Step::positions.
  // With no state, the layer starts afresh and keeps nothing.
  std::variant<std::monostate, std::shared_ptr<KvCache>, DeltaNetState> state;
};

struct Step {
  StepArray input, output;  // [batch][tokens][width]
  std::vector<Positions> positions;
  std::vector<LayerStep> layers;
  size_t threads;
  // Called on the caller's thread before each mixer and each MLP. It may throw to end the step,
  // which leaves the states of the earlier layers updated.
  std::function<void()> check_interrupt = [] {};
};

struct CacheInUse : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// It never changes once built, so any number of threads may run it at once.
class Model {
 public:
  // Throws ShapeError if the layers' parts do not fit.
  Model(std::vector<Layer> layers, RmsNorm final_norm, size_t width);

  // Before any state changes, throws ShapeError if the step does not fit the model, and CacheInUse
  // if another thread holds one of its caches.
  void run(const Step& step, const Kernels& kernels) const;

 private:
  std::vector<Layer> layers_;
  RmsNorm final_norm_;  // It may be none.
  size_t width_;
};

}  // namespace unweight
