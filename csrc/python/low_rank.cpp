// The kernels of low-rank terms, on arrays.
#include "cpu/codec/rice.h"
#include "python/arrays.h"

namespace unweight {
namespace {

using low_rank::FloatType;
using Factor = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Rectangle = nb::ndarray<const uint8_t, nb::ndim<2>, nb::device::cpu>;
using Result = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

void predict(Factor left, Factor right, FloatType product_type, FloatType sum_type, FloatType type,
             size_t first, Input base, Output out) {
  const low_rank::Term term{left.data(),    right.data(), left.shape(0), left.shape(1),
                            right.shape(1), product_type, sum_type};
  const size_t count = base.size() / width_of(type), elements = term.rows * term.columns;
  check_shape(right, "right", {term.rank, term.columns});
  check_shape(out, "out", {base.size()});
  check_argument(count * width_of(type) == base.size(), "base", "ends inside an element");
  check_argument(first < elements && count <= elements - first, "base", "is not in the matrix");
  kernels().low_rank_predict(term, {type, first, count, base.data(), out.data()});
}

void compare(Rectangle source, Rectangle base, FloatType type, float relative_slack,
             float least_slack, float softness, float max_error, bool is_hinged, Result residuals,
             Result weights) {
  const size_t rows = source.shape(0), columns = source.shape(1) / width_of(type);
  check_argument(rows && columns, "source", "is empty");
  check_shape(base, "base", {rows, source.shape(1)});
  check_shape(residuals, "residuals", {rows, columns});
  check_shape(weights, "weights", {rows, columns});
  check_argument(source.stride(1) == 1 && base.stride(1) == 1 && source.stride(0) > 0 &&
                     (rows == 1 || source.stride(0) == base.stride(0)),
                 "base", "does not lie in rows like the source's");
  const low_rank::Block block{type,          rows,       columns, size_t(source.stride(0)),
                              source.data(), base.data()};
  kernels().low_rank_compare(block, {relative_slack, least_slack, softness, max_error, is_hinged},
                             residuals.data(), weights.data());
}

size_t rice_bound(size_t components, size_t length) {
  return rice::encoded_bound(components, length) + sizeof(uint64_t);
}

size_t rice_encode(Factor integers, Output out) {
  const size_t components = integers.shape(0), length = integers.shape(1);
  require(out.size() >= rice_bound(components, length), "has no room to be written");
  return rice::encode(integers.data(), components, length, out.data());
}

size_t rice_decode(Input stored, Result integers) {
  return rice::decode(stored.data(), stored.size(), integers.shape(0), integers.shape(1),
                      integers.data());
}

}  // namespace

void bind_low_rank(nb::module_& m) {
  nb::enum_<FloatType>(m, "FloatType")
      .value("BF16", FloatType::kBf16)
      .value("F16", FloatType::kF16)
      .value("F32", FloatType::kF32);
  m.def("rice_bound", rice_bound);
  m.def("rice_encode", rice_encode, "integers"_a, "out"_a.noconvert(), no_gil);
  m.def("rice_decode", rice_decode, "stored"_a, "integers"_a.noconvert(), no_gil);
  m.def("low_rank_predict", predict, "left"_a, "right"_a, "product_type"_a, "sum_type"_a, "type"_a,
        "first"_a, "base"_a, "out"_a.noconvert(), no_gil);
  m.def("low_rank_compare", compare, "source"_a, "base"_a, "type"_a, "relative_slack"_a,
        "least_slack"_a, "softness"_a, "max_error"_a, "is_hinged"_a, "residuals"_a.noconvert(),
        "weights"_a.noconvert(), no_gil);
}

}  // namespace unweight
