// What the files of the Python module share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "cpu/isa/kernels.h"

namespace nb = nanobind;

namespace unweight {

using namespace nb::literals;

using Input = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Output = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

constexpr nb::call_guard<nb::gil_scoped_release> no_gil;

// Those of the instruction set in use.
const Kernels& kernels();

void bind_codec(nb::module_& m);
void bind_gpu_pack(nb::module_& m);
void bind_low_rank(nb::module_& m);
void bind_matrix(nb::module_& m);
void bind_model(nb::module_& m);
void bind_snapshot(nb::module_& m);

}  // namespace unweight
