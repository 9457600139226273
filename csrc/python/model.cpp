// The native engine: a model, and its KV cache.
#include "cpu/engine/model.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <utility>

#include "python/model_spec.h"

namespace unweight {
namespace {

void construct_model(Model* self, const std::vector<nb::dict>& specs, nb::handle final_norm,
                     size_t width) {
  std::vector<Layer> layers;
  for (const nb::dict& spec : specs) layers.push_back(read_layer(spec));
  new (self) Model(std::move(layers), read_norm(final_norm), width);
}

template <class Array>
StepArray float_array(const Array& array, const char* name) {
  const Values values = float_values(array, name);
  return {values.data, values.is_bf16, shape_of(array)};
}

using MaybeArray = std::optional<InArray>;
using PositionsArgument = std::tuple<MaybeArray, MaybeArray, MaybeArray>;  // Mask, cos and sin.

Positions read_positions(const PositionsArgument& argument) {
  const auto& [mask, cosines, sines] = argument;
  Positions positions;
  if (mask) positions.mask = {typed_data<bool>(*mask, "a mask"), false, shape_of(*mask)};
  if (cosines) positions.cosines = float_array(*cosines, "cosines");
  if (sines) positions.sines = float_array(*sines, "sines");
  return positions;
}

using StateArgument =
    std::optional<std::variant<std::shared_ptr<KvCache>, std::pair<OutArray, OutArray>>>;

LayerStep read_layer_step(size_t positions, const StateArgument& state) {
  if (!state) return {positions, {}};
  if (const auto* cache = std::get_if<0>(&*state)) return {positions, *cache};
  const auto& [conv, recurrent] = std::get<1>(*state);
  return {positions, DeltaNetState{float_array(conv, "a convolution's state"),
                                   float_array(recurrent, "a recurrent state")}};
}

// Whether this thread is in a signal's handler, in the middle of a step whose caches it has locked.
thread_local bool is_step_paused = false;

// Runs Python's signal handlers during a step, so that Ctrl-C need not wait for its end.
class SignalCheck {
 public:
  void operator()() {
    if (Clock::now() < next_) return;
    const nb::gil_scoped_acquire acquired;
    const bool was_paused = std::exchange(is_step_paused, true);
    const bool has_raised = PyErr_CheckSignals() != 0;
    is_step_paused = was_paused;
    if (has_raised) throw nb::python_error();
    next_ = Clock::now() + kInterval;
  }

 private:
  using Clock = std::chrono::steady_clock;
  // A busy Python thread keeps the GIL for 5 ms, so a short step never asks for it.
  static constexpr std::chrono::milliseconds kInterval{100};

  Clock::time_point next_ = Clock::now() + kInterval;
};

void run(const Model& model, const InArray& x, const OutArray& out,
         const std::vector<PositionsArgument>& positions, const std::vector<size_t>& which,
         const std::vector<StateArgument>& states, size_t threads) {
  check_argument(which.size() == states.size(), "which and states", "differ in length");
  Step step{float_array(x, "x"), float_array(out, "out"), {}, {}, checked_threads(threads)};
  for (const auto& argument : positions) step.positions.push_back(read_positions(argument));
  for (size_t i = 0; i < which.size(); ++i)
    step.layers.push_back(read_layer_step(which[i], states[i]));
  step.check_interrupt = SignalCheck();
  const nb::gil_scoped_release released;
  model.run(step, kernels());
}

// Calls `work` with the cache's lock and without the GIL, which the lock's holder may need.
template <class Work>
void with_lock(const KvCache& cache, const Work& work) {
  const nb::gil_scoped_release released;
  std::unique_lock lock(cache.mutex, std::try_to_lock);
  if (!lock && is_step_paused) throw CacheInUse("the interrupted step is using this KV cache");
  if (!lock) lock.lock();
  work();
}

template <class Array>
uint16_t* cache_data(const KvCache& cache, const Array& array, const char* name, size_t tokens) {
  check_shape(array, name, {cache.batch, cache.heads, tokens, cache.head_size});
  const Values values = float_values(array, name);
  check_argument(values.is_bf16, name, "is not BF16");
  return static_cast<uint16_t*>(values.data);
}

void append(KvCache& cache, const InArray& keys, const InArray& values) {
  const size_t tokens = keys.ndim() == 4 ? keys.shape(2) : 0;
  const uint16_t* const key_data = cache_data(cache, keys, "keys", tokens);
  const uint16_t* const value_data = cache_data(cache, values, "values", tokens);
  with_lock(cache, [&] { cache.append(key_data, value_data, tokens); });
}

void read(const KvCache& cache, const OutArray& keys, const OutArray& values) {
  with_lock(cache, [&] {
    const size_t tokens = cache.end() - cache.begin();
    cache.read(cache_data(cache, keys, "keys", tokens),
               cache_data(cache, values, "values", tokens));
  });
}

void crop(KvCache& cache, size_t tokens) {
  with_lock(cache, [&] { cache.crop(tokens); });
}

void reorder(KvCache& cache, const std::vector<size_t>& order) {
  with_lock(cache, [&] { cache.reorder(order); });
}

}  // namespace

void bind_model(nb::module_& m) {
  nb::exception<ShapeError>(m, "ShapeError", PyExc_ValueError);
  nb::class_<KvCache>(m, "KvCache")
      .def(nb::init<size_t, size_t, size_t, size_t, size_t>(), "batch"_a, "heads"_a, "head_size"_a,
           "window"_a, "first_position"_a)
      .def_ro("batch", &KvCache::batch)
      .def_ro("heads", &KvCache::heads)
      .def_ro("head_size", &KvCache::head_size)
      .def_ro("window", &KvCache::window)
      .def_prop_ro("begin", &KvCache::begin)
      .def_prop_ro("end", &KvCache::end)
      .def("append", append, "keys"_a, "values"_a)
      .def("read", read, "keys"_a.noconvert(), "values"_a.noconvert())
      .def("crop", crop, "tokens"_a)
      .def("reorder", reorder, "order"_a);
  nb::class_<Model>(m, "Model")
      .def("__init__", construct_model, "layers"_a, "final_norm"_a.none(), "width"_a)
      .def("run", run, "x"_a, "out"_a.noconvert(), "positions"_a, "which"_a, "states"_a.noconvert(),
           "threads"_a);
}

}  // namespace unweight
