// Products with a compressed matrix.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "cpu/matmul/feed_forward.h"
#include "python/arrays.h"

namespace unweight {
namespace {

void construct_matrix(Resident* self, InArray payload, size_t rows, size_t columns, Form form) {
  const uint8_t* const bytes = typed_data<const uint8_t>(payload, "payload");
  check_shape(payload, "payload", {payload.size()});
  // Each weight takes more than a byte. This also keeps the sizes that follow from overflowing.
  require(!rows || columns <= payload.size() / rows, "is cut short");
  Resident matrix(bytes, payload.size(), rows, columns, form);
  matrix.check(payload.size());
  matrix.owner = std::make_shared<InArray>(std::move(payload));
  new (self) Resident(std::move(matrix));
}

// An input of shape [..., columns] and an output of shape [..., rows], of one type.
struct Activations {
  Activations(const InArray& x, size_t columns, const OutArray& out, size_t rows)
      : input(float_values(x, "x")), output(float_values(out, "out")) {
    check_argument(input.is_bf16 == output.is_bf16, "out", "is not of x's type");
    check_argument(x.ndim() > 0, "x", "has no dimensions");
    std::vector<size_t> shape = shape_of(x);
    tokens = std::accumulate(shape.begin(), shape.end() - 1, size_t{1}, std::multiplies());
    shape.back() = columns;
    check_shape(x, "x", shape);
    shape.back() = rows;
    check_shape(out, "out", shape);
  }

  Values input, output;
  size_t tokens;
};

uint8_t* bf16_output(const OutArray& out) {
  const Values values = float_values(out, "out");
  check_argument(values.is_bf16, "out", "is not BF16");
  return static_cast<uint8_t*>(values.data);
}

void multiply(const Resident& matrix, const InArray& x, const std::optional<InArray>& bias,
              const OutArray& out, size_t threads, unsigned kernel) {
  const Activations io(x, matrix.columns, out, matrix.rows);
  Product product{{&matrix}, matrix.rows, io.tokens, io.input, io.output};
  if (bias) {
    product.bias = float_values(*bias, "bias");
    check_argument(product.bias.is_bf16 == io.input.is_bf16, "bias", "is not of x's type");
    check_shape(*bias, "bias", {matrix.rows});
  }
  product.matmul = static_cast<Matmul>(kernel);
  check_argument(kernel <= static_cast<unsigned>(Matmul::kPanels), "kernel", "is not 0, 1 or 2");
  threads = checked_threads(threads);
  if (!out.size()) return;
  const nb::gil_scoped_release released;
  if (matrix.columns) return kernels().multiply({product}, threads, kernels());
  std::vector<float> row(matrix.rows);
  if (bias) product.bias.read(row.size(), row.data());
  for (size_t t = 0; t < io.tokens; ++t) (io.output + t * row.size()).write(row.size(), row.data());
}

void decode(const Resident& matrix, size_t first_row, const OutArray& out, size_t threads) {
  const size_t count = out.ndim() ? out.shape(0) : 0;
  check_shape(out, "out", {count, matrix.columns});
  uint8_t* const rows = bf16_output(out);
  const nb::gil_scoped_release released;
  decode_rows(matrix, kernels(), first_row, first_row + count, rows, checked_threads(threads));
}

void gather(const Resident& matrix, const InArray& indices, const OutArray& out) {
  const int64_t* const wanted = typed_data<const int64_t>(indices, "indices");
  std::vector<size_t> shape = shape_of(indices);
  shape.push_back(matrix.columns);
  check_shape(out, "out", shape);
  uint8_t* const rows = bf16_output(out);
  const nb::gil_scoped_release released;
  gather_rows(matrix, kernels(), wanted, indices.size(), rows);
}

void swiglu(const Resident& gate, const Resident& up, const Resident& down, const InArray& x,
            const OutArray& out, size_t threads) {
  check_argument(up.rows == gate.rows && up.columns == gate.columns && down.columns == gate.rows,
                 "gate, up and down", "do not fit one another");
  check_argument(gate.rows && gate.columns && down.rows, "gate, up and down", "cannot be empty");
  const Activations io(x, gate.columns, out, down.rows);
  const nb::gil_scoped_release released;
  run_swiglu({{&gate}, {&up}, {&down}, gate.rows}, io.input, io.tokens, io.output, io.input.is_bf16,
             checked_threads(threads), kernels());
}

// Opens an expert by calling Python.
struct PythonOpen {
  Expert operator()(size_t number) const {
    const nb::gil_scoped_acquire acquired;
    std::pair<std::vector<SharedMatrix>, SharedMatrix> matrices;
    if (!nb::try_cast(callable(number), matrices)) {
      throw nb::type_error("open must return a list of matrices and a matrix");
    }
    return {std::move(matrices.first), std::move(matrices.second)};
  }

  nb::object callable;
};

void construct_experts(RoutedExperts* self, uint32_t count, uint32_t hidden, uint32_t inner,
                       nb::callable open) {
  new (self) RoutedExperts(count, hidden, inner, PythonOpen{std::move(open)});
}

nb::object& open_of(PyObject* self) {
  return nb::inst_ptr<RoutedExperts>(self)->open.target<PythonOpen>()->callable;
}

// `open` may refer to whatever holds the experts, so the garbage collector has to see it.
int traverse_experts(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (nb::inst_ready(self)) Py_VISIT(open_of(self).ptr());
  return 0;
}

int clear_experts(PyObject* self) {
  if (nb::inst_ready(self)) open_of(self) = nb::none();
  return 0;
}

PyType_Slot experts_slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(traverse_experts)},
                               {Py_tp_clear, reinterpret_cast<void*>(clear_experts)},
                               {0, nullptr}};

void run(const RoutedExperts& experts, const InArray& x, const InArray& routes,
         const InArray& weights, const OutArray& out, size_t threads) {
  const Activations io(x, experts.hidden, out, experts.hidden);
  const size_t per_token = routes.ndim() ? routes.shape(routes.ndim() - 1) : 0;
  check_shape(routes, "routes", {io.tokens, per_token});
  check_shape(weights, "weights", {io.tokens, per_token});
  const Routes routed{typed_data<const int64_t>(routes, "routes"),
                      {typed_data<float>(weights, "weights")},
                      per_token};
  const nb::gil_scoped_release released;
  run_experts(experts, routed, io.input, io.tokens, io.output, io.input.is_bf16,
              checked_threads(threads), kernels());
}

}  // namespace

void bind_matrix(nb::module_& m) {
  nb::enum_<Form>(m, "Form").value("PALETTE", Form::kPalette).value("HUFFMAN", Form::kHuffman);
  m.attr("MAX_PANEL_ROWS") = kMaxPanelRows;
  nb::enum_<coded::Decoder>(m, "Decoder")
      .value("SHUFFLES", coded::Decoder::kShuffles)
      .value("PDEP", coded::Decoder::kPdep)
      .value("BYTE_EXPAND", coded::Decoder::kByteExpand);
  m.def("use_decoder",
        [](coded::Decoder most) { coded::decoder = std::min(most, coded::best_decoder()); });
  m.def("are_panels_faster", [](size_t tokens) { return kernels().are_panels_faster(tokens); });
  nb::class_<Resident>(m, "Matrix")
      .def("__init__", construct_matrix, "payload"_a, "rows"_a, "columns"_a, "form"_a)
      .def_ro("rows", &Resident::rows)
      .def_ro("columns", &Resident::columns)
      .def("multiply", multiply, "x"_a, "bias"_a.none(), "out"_a.noconvert(), "threads"_a,
           "kernel"_a)
      .def("decode", decode, "first_row"_a, "out"_a.noconvert(), "threads"_a)
      .def("gather", gather, "indices"_a, "out"_a.noconvert());
  m.def("swiglu", swiglu, "gate"_a, "up"_a, "down"_a, "x"_a, "out"_a.noconvert(), "threads"_a);
  nb::class_<RoutedExperts>(m, "Experts", nb::type_slots(experts_slots))
      .def("__init__", construct_experts, "count"_a, "hidden"_a, "inner"_a, "open"_a)
      .def("run", run, "x"_a, "routes"_a, "weights"_a, "out"_a.noconvert(), "threads"_a);
}

}  // namespace unweight
