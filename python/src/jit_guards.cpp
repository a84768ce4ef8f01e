#include <bit>

#include "jit.hpp"

namespace wavesmith::python {
namespace {

// As `Kind` in _jit_guards.py.
enum class GuardKind : std::uint8_t { entry, no_entry, attribute, item, length, function };

// A number or a string that is computed again is a new object.
bool is_same_constant(PyObject* now, PyObject* before) {
  if (now == before) return true;
  if (now == nullptr || Py_TYPE(now) != Py_TYPE(before)) return false;
  if (PyFloat_CheckExact(now)) {
    return std::bit_cast<std::uint64_t>(PyFloat_AsDouble(now)) ==
           std::bit_cast<std::uint64_t>(PyFloat_AsDouble(before));
  }
  return (PyLong_CheckExact(now) || PyUnicode_CheckExact(now)) &&
         PyObject_RichCompareBool(now, before, Py_EQ) == 1;
}

bool guard_holds(PyObject* guard) {
  PyObject* owner = PyTuple_GetItem(guard, 1);
  PyObject* key = PyTuple_GetItem(guard, 2);
  PyObject* value = PyTuple_GetItem(guard, 3);
  switch (static_cast<GuardKind>(PyLong_AsLong(PyTuple_GetItem(guard, 0)))) {
    case GuardKind::entry: return is_same_constant(PyDict_GetItem(owner, key), value);
    case GuardKind::no_entry: return PyDict_GetItem(owner, key) == nullptr;
    case GuardKind::attribute: return is_same_constant(nb::steal(PyObject_GetAttr(owner, key)).ptr(), value);
    case GuardKind::item: return is_same_constant(nb::steal(PyObject_GetItem(owner, key)).ptr(), value);
    case GuardKind::length: return PyObject_Size(owner) == PyLong_AsSsize_t(value);
    case GuardKind::function: return nb::cast<bool>(nb::handle(owner)(nb::handle(key), nb::handle(value)));
  }
  return false;
}

}  // namespace

bool guards_hold(nb::handle guards) {
  for (Py_ssize_t index = 0, count = PyTuple_Size(guards.ptr()); index < count; ++index) {
    if (guard_holds(PyTuple_GetItem(guards.ptr(), index))) continue;
    PyErr_Clear();  // An attribute or an item may be gone.
    return false;
  }
  return true;
}

}  // namespace wavesmith::python
