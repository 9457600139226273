// Tells whether thousands of Python objects still hold what they held. It compares addresses and
// never touches the items, which after a token's weights have passed are no longer in any cache.
#include "python/binding.h"

namespace unweight {
namespace {

// An object is fetched this many turns before it is read.
constexpr size_t kObjectsAhead = 16;

// The items of a dictionary, a list or a set, and the class and dictionary of anything else.
template <class Visit>
bool for_each_part(nb::handle object, nb::handle skipped_key, const Visit& visit) {
  if (PyDict_Check(object.ptr())) {
    PyObject *key, *value;
    for (Py_ssize_t left = PyDict_GET_SIZE(object.ptr()), position = 0;
         left-- && PyDict_Next(object.ptr(), &position, &key, &value);) {
      if (key != skipped_key.ptr() && !(visit(key) && visit(value))) return false;
    }
    return true;
  }
  if (PyList_CheckExact(object.ptr()) || PySet_CheckExact(object.ptr())) {
    if (!nb::len(object)) return true;
    for (const nb::handle item : object) {
      if (!visit(item)) return false;
    }
    return true;
  }
  const nb::object attributes = nb::steal(PyObject_GenericGetDict(object.ptr(), nullptr));
  if (!attributes) throw nb::python_error();
  return visit(object.type()) && visit(attributes);
}

// Calls visit(part) for as long as it gives true. The skipped key marks the end of each object.
template <class Visit>
bool for_each_object(const nb::tuple& objects, nb::handle skipped_key, const Visit& visit) {
  const auto at = [&](size_t i) { return PyTuple_GET_ITEM(objects.ptr(), i); };
  for (size_t i = 0, count = objects.size(); i < count; ++i) {
    if (i + kObjectsAhead < count) __builtin_prefetch(at(i + kObjectsAhead));
    if (!for_each_part(at(i), skipped_key, visit) || !visit(skipped_key)) return false;
  }
  return true;
}

nb::list contents_of(const nb::tuple& objects, const nb::str& skipped_key) {
  nb::list contents;
  for_each_object(objects, skipped_key,
                  [&](nb::handle part) { return contents.append(part), true; });
  return contents;
}

bool has_contents(const nb::tuple& objects, const nb::str& skipped_key, const nb::list& contents) {
  Py_ssize_t next = 0;
  const auto is_next = [&, list = contents.ptr()](nb::handle part) {
    return next < PyList_GET_SIZE(list) && PyList_GET_ITEM(list, next++) == part.ptr();
  };
  return for_each_object(objects, skipped_key, is_next) && next == PyList_GET_SIZE(contents.ptr());
}

}  // namespace

void bind_snapshot(nb::module_& m) {
  m.def("contents_of", contents_of, "objects"_a, "skipped_key"_a);
  m.def("has_contents", has_contents, "objects"_a, "skipped_key"_a, "contents"_a);
}

}  // namespace unweight
