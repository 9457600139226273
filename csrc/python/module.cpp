// The Python module unweight._native, and its choice of instruction set.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#ifndef _WIN32
#include <dlfcn.h>
#include <sys/mman.h>
#endif

#include "cpu/memory_probe.h"
#include "python/binding.h"

namespace unweight {
namespace {

std::atomic<const Kernels*> active{nullptr};

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const Kernels* kernels : available_kernels()) names.push_back(kernels->name);
  return names;
}

void use_isa(const std::string& name) {
  for (const Kernels* kernels : available_kernels()) {
    if (name != kernels->name) continue;
    active = kernels;
    return;
  }
  throw std::invalid_argument("this processor cannot run " + name);
}

// Runs the kernels on the OpenMP runtime that a loaded library uses, and returns whether it has
// one. Without one, they run on threads of their own. The first runtime that is found is kept.
bool borrow_openmp_of([[maybe_unused]] const std::optional<std::string>& library) {
#ifdef _WIN32
  return false;  // There, torch's runtime lacks the two functions.
#else
  static OpenMp openmp{};
  void* const handle = library ? dlopen(library->c_str(), RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  // A look-up through a library also searches those that it depends on.
  void* const start = handle ? dlsym(handle, "GOMP_parallel_start") : nullptr;
  void* const end = start ? dlsym(handle, "GOMP_parallel_end") : nullptr;
  if (end && !openmp.end) {
    openmp = {reinterpret_cast<decltype(openmp.start)>(start),
              reinterpret_cast<decltype(openmp.end)>(end)};
  }
  borrow_openmp(end ? &openmp : nullptr);
  return end;
#endif
}

// Faulting in fresh memory 4 KB at a time costs as much as decoding into it, and weights in small
// pages are read more slowly, as each page misses the TLB.
void prefer_huge_pages([[maybe_unused]] uintptr_t start, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kHugePageBytes = 2 << 20;
  const uintptr_t first = round_up(start, kHugePageBytes);
  const uintptr_t end = (start + bytes) / kHugePageBytes * kHugePageBytes;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace

const Kernels& kernels() { return *active; }

}  // namespace unweight

NB_MODULE(_native, m) {
  using namespace unweight;
  active = available_kernels().front();
  nb::set_leak_warnings(false);  // A model that lives until the interpreter exits is no fault.

  nb::exception<FormatError>(m, "FormatError", PyExc_ValueError);
  m.def("available_isas", available_isas);
  m.def("active_isa", [] { return kernels().name; });
  m.def("use_isa", use_isa);
  m.def("borrow_openmp", borrow_openmp_of, "library"_a.none());
  m.def("prefer_huge_pages", prefer_huge_pages);
  m.def(
      "read_memory",
      [](Input bytes, size_t threads, size_t ahead_bytes) {
        return read_memory(bytes.data(), bytes.size(), threads, ahead_bytes);
      },
      no_gil);

  bind_codec(m);
  bind_gpu_pack(m);
  bind_low_rank(m);
  bind_matrix(m);
  bind_model(m);
  bind_snapshot(m);
}
