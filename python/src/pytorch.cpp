#include "pytorch.hpp"

#include <algorithm>
#include <map>

namespace wavesmith::python {
namespace {

nb::object interned(const char* text) { return nb::steal(PyUnicode_InternFromString(text)); }

bool is_true(nb::handle object) { return PyObject_IsTrue(object.ptr()) != 0; }

// What `pytorch_internals` in _frameworks.py has found.
struct Internals {
  explicit Internals(const nb::object& found)
      : torch(found.attr("torch")),
        tensor_type(torch.attr("Tensor")),
        parameter_type(torch.attr("nn").attr("Parameter")),
        is_grad_enabled(torch.attr("is_grad_enabled")),
        is_function_mode_on(found.attr("is_function_mode_on")),
        has_only_default_device(found.attr("has_only_default_device")),
        without_function_modes(found.attr("without_function_modes")),
        current_gpu(found.attr("current_gpu")),
        empty_on_gpu(found.attr("empty_on_gpu")),
        empty_on_host(found.attr("empty_on_host")),
        forward_ad(found.attr("forward_ad")),
        profiler(found.attr("profiler")),
        increment_versions(found.attr("increment_versions")),
        observers(nb::cast<std::vector<nb::object>>(found.attr("observers"))),
        table(exchange_table_of(tensor_type)) {}

  nb::object torch, tensor_type, parameter_type, is_grad_enabled;
  nb::object is_function_mode_on, has_only_default_device, without_function_modes;
  nb::object current_gpu, empty_on_gpu, empty_on_host, forward_ad, profiler, increment_versions;
  std::vector<nb::object> observers;
  const dlpack::ExchangeTable* table;
  nb::object requires_grad = interned("requires_grad");
  nb::object is_neg = interned("is_neg");
  nb::object current_level = interned("_current_level");
  nb::object is_profiler_enabled = interned("_is_profiler_enabled");
  std::map<Scalar, nb::object> dtypes;
};

// Null until the program has imported PyTorch. The GIL guards it, and it is never destroyed.
Internals* internals() {
  static Internals* found = nullptr;
  if (found == nullptr && PyDict_GetItemString(PyImport_GetModuleDict(), "torch") != nullptr) {
    const nb::object given = nb::module_::import_("wavesmith._frameworks").attr("pytorch_internals")();
    if (!given.is_none()) found = new Internals(given);
  }
  return found;
}

bool has_own_memory(const Internals& torch, nb::handle tensor) {
  dlpack::View view{};
  if (torch.table->view_of(tensor.ptr(), &view) != 0) {
    PyErr_Clear();  // The slow way says what is wrong.
    return false;
  }
  // A slice of a tensor without storage has its offset for an address.
  constexpr std::uintptr_t above_any_offset = 1ULL << 44;
  return std::bit_cast<std::uintptr_t>(view.data) >= above_any_offset;
}

bool are_all_plain(const Internals& torch, std::span<const nb::handle> tensors) {
  const bool is_grad_enabled = is_true(torch.is_grad_enabled());
  return std::ranges::all_of(tensors, [&](nb::handle tensor) {
    if (!tensor.is_valid() || tensor.is_none()) return true;
    return (tensor.type().is(torch.tensor_type) || tensor.type().is(torch.parameter_type)) &&
           !(is_grad_enabled && is_true(tensor.attr(torch.requires_grad))) &&
           !is_true(tensor.attr(torch.is_neg)()) && has_own_memory(torch, tensor);
  });
}

nb::object tuple_of(const Sizes& sizes) {
  nb::object tuple = nb::steal(PyTuple_New(std::ssize(sizes)));
  for (Py_ssize_t axis = 0; axis < std::ssize(sizes); ++axis)
    PyTuple_SetItem(tuple.ptr(), axis, PyLong_FromLongLong(sizes[axis]));
  return tuple;
}

}  // namespace

bool is_pytorch_tensor(nb::handle object) {
  const Internals* torch = internals();
  return torch != nullptr && object.is_valid() && nb::isinstance(object, torch->tensor_type);
}

dlpack::View view_of_plain(nb::handle tensor) {
  dlpack::View view{};
  if (internals()->table->view_of(tensor.ptr(), &view) != 0) throw nb::python_error();
  return view;
}

bool is_on_host(nb::handle tensor) {
  const dlpack::Memory memory = view_of_plain(tensor).place.memory;
  return memory != dlpack::Memory::cuda && memory != dlpack::Memory::rocm;
}

bool are_plain_pytorch(std::span<const nb::handle> tensors) {
  const Internals* torch = internals();
  if (torch == nullptr || torch->table == nullptr) return false;
  if (std::ranges::any_of(torch->observers, [](const nb::object& is_on) { return is_true(is_on()); }) ||
      is_true(torch->profiler.attr(torch->is_profiler_enabled)) ||
      nb::cast<int>(torch->forward_ad.attr(torch->current_level)) >= 0)
    return false;
  if (!is_true(torch->is_function_mode_on())) return are_all_plain(*torch, tensors);
  // `torch.set_default_device` is such a mode. It would be called for each attribute that is read.
  if (!is_true(torch->has_only_default_device())) return false;
  const nb::object guard = torch->without_function_modes();
  guard.attr("__enter__")();
  bool are_plain = false;
  try {
    are_plain = are_all_plain(*torch, tensors);
  } catch (...) {
    guard.attr("__exit__")(nb::none(), nb::none(), nb::none());
    throw;
  }
  guard.attr("__exit__")(nb::none(), nb::none(), nb::none());
  return are_plain;
}

void note_plain_writes(nb::handle tensors) { internals()->increment_versions(tensors); }

nb::object quick_empty_tensor(dlpack::Place place, const Sizes& extents, const Sizes& strides,
                              Scalar element) {
  Internals& torch = *internals();
  const bool is_on_host = place.memory == dlpack::Memory::cpu;
  if (!is_on_host && nb::cast<int>(torch.current_gpu()) != place.ordinal) return {};
  nb::object& dtype = torch.dtypes[element];
  if (!dtype.is_valid()) dtype = torch.torch.attr(spelling_of(element));
  Sizes steps = strides;
  if (steps.empty()) {
    steps.resize(extents.size(), 1);
    for (std::size_t axis = extents.size(); axis-- > 1;)
      steps[axis - 1] = steps[axis] * std::max<std::int64_t>(extents[axis], 1);
  }
  return (is_on_host ? torch.empty_on_host : torch.empty_on_gpu)(tuple_of(extents), tuple_of(steps), dtype);
}

}  // namespace wavesmith::python
