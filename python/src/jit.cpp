// The launch of a `@ws.kernel`: it sorts the arguments, finds the program that was built for their kinds, and
// queues it. _jit_launcher.py builds the programs, and owns all the state.

#include "jit.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include <fmt/core.h>
#include <nanobind/stl/unique_ptr.h>

#include "host_mirror.hpp"
#include "pytorch.hpp"
#include "recording.hpp"
#include "wavesmith/operator/tuning_file.hpp"
#include "wavesmith/runtime/written_parameters.hpp"

namespace wavesmith::python {
namespace {

// The fields of `Table` and `Entry` in _jit_launcher.py, and the bits of its `Role`.
enum class TableField : std::uint8_t { names, positional, defaults, roles, cache, constants, launcher };
enum class EntryField : std::uint8_t { guards, program, written, chosen };
constexpr long role_constant = 1;
constexpr long role_sized_array = 2;
constexpr long role_sized_integer = 4;

template <typename Field>
nb::handle field_of(nb::handle tuple, Field field) {
  return PyTuple_GetItem(tuple.ptr(), static_cast<Py_ssize_t>(field));
}

// All that a kernel may assume of tensors like this one.
TensorFormat format_like(Scalar element, std::uint64_t address, const Sizes& extents, const Sizes& strides) {
  constexpr std::uint64_t widest_access = 16;
  constexpr std::int64_t near_pitch = 1 << 21;  // 256 rows of f32 then span less than 2 GiB.
  const int rank = static_cast<int>(extents.size());
  TensorFormat format{element, rank, std::nullopt, 0, 1, near_pitch};
  // An axis of one element is contiguous whatever its stride, but only the last is worth calling so.
  for (int axis = rank; axis-- > 0 && !format.contiguous_axis;) {
    if (extents[axis] > 1 ? strides[axis] == 1 : axis == rank - 1) format.contiguous_axis = axis;
  }
  std::uint64_t offsets = address | widest_access;
  for (int axis = 0; axis < rank; ++axis) {
    if (axis == format.contiguous_axis) {
      format.extent_multiple =
          1 << std::countr_zero(static_cast<std::uint64_t>(extents[axis]) | widest_access);
    } else if (extents[axis] > 1) {
      offsets |= static_cast<std::uint64_t>(strides[axis]) * byte_size(element);
      if (axis >= rank - 2 && (strides[axis] < 0 || strides[axis] > near_pitch)) format.max_pitch.reset();
    }
  }
  format.alignment = std::max(1 << std::countr_zero(offsets), byte_size(element));
  return format;
}

TensorFormat format_like(const Tensor& tensor) {
  if (tensor.extents.size() != tensor.strides.size()) {
    throw Error(
        fmt::format("a Tensor has {} extents and {} strides.", tensor.extents.size(), tensor.strides.size()));
  }
  return format_like(tensor.buffer.element(), tensor.address(), tensor.extents, tensor.strides);
}

// An array without axes counts as a row of one element.
Array with_an_axis(Array array) {
  if (array.rank() == 0) array.extents = array.strides = {1};
  return array;
}

std::optional<Tensor> own_tensor(nb::handle object) {
  if (nb::isinstance<Tensor>(object)) return nb::cast<const Tensor&>(object);
  if (!nb::isinstance<Buffer>(object)) return std::nullopt;
  const auto& buffer = nb::cast<const Buffer&>(object);
  return Tensor::dense(buffer, {buffer.size()});
}

std::optional<TensorFormat> format_of_object(nb::handle object, std::string_view name) {
  if (const std::optional<Tensor> tensor = own_tensor(object)) return format_like(*tensor);
  if (!is_array(object)) return std::nullopt;
  const Array array = with_an_axis(ArrayCall(object, name, nb::none()).read(object, name));
  return format_like(array.element, std::bit_cast<std::uintptr_t>(array.data), array.extents, array.strides);
}

// What tells one specialisation from another, as bytes.
class SpecializationKey {
 public:
  SpecializationKey() { bytes_.reserve(256); }

  template <typename... Plain>
  void add(Plain... values) {
    (bytes_.append(reinterpret_cast<const char*>(&values), sizeof(values)), ...);
  }

  // Sizes that round up to the same power of two share a tuning.
  void add_size_class(std::int64_t size) {
    add(static_cast<char>(std::bit_width(static_cast<std::uint64_t>(std::max<std::int64_t>(size, 1) - 1))));
  }

  void add_tensor(const Tensor& tensor, bool is_sized) {
    const TensorFormat format = format_like(tensor);
    add('t', format.element, format.rank, static_cast<char>(format.contiguous_axis.value_or(-1)),
        static_cast<char>(format.alignment), static_cast<char>(format.extent_multiple),
        format.max_pitch.has_value());
    if (!is_sized) return;
    for (const std::int64_t extent : tensor.extents) add_size_class(extent);
  }

  // Python finds 1, 1.0 and True equal, and a kernel does not. The table numbers the other objects.
  void add_constant(nb::handle value, nb::handle table, std::string_view name) {
    const nb::handle numbers = field_of(table, TableField::constants);
    PyObject* object = value.ptr();
    if (std::int64_t integer = 0; PyLong_CheckExact(object) && nb::try_cast(value, integer))
      return add('i', integer);
    if (PyFloat_CheckExact(object)) return add('f', PyFloat_AsDouble(object));
    if (PyBool_Check(object) || value.is_none()) return add('o', std::bit_cast<std::uintptr_t>(object));
    if (PyTuple_Check(object)) {
      add('(', PyTuple_Size(object));
      add_by_number(value.type(), numbers, name);
      for (const nb::handle item : value) add_constant(item, table, name);
      return;
    }
    if (PyUnicode_CheckExact(object) || nb::isinstance<Scalar>(value))
      return add_by_number(nb::make_tuple(value.type(), value), numbers, name);
    add_by_number(field_of(table, TableField::launcher).attr("constant_key")(value), numbers, name);
  }

  [[nodiscard]] nb::bytes finished() const { return nb::bytes(bytes_.data(), bytes_.size()); }

 private:
  void add_by_number(nb::handle value, nb::handle numbers, std::string_view name) {
    if (PyObject* known = PyDict_GetItemWithError(numbers.ptr(), value.ptr()))
      return add('#', PyLong_AsSsize_t(known));
    if (PyErr_Occurred() != nullptr) {
      const std::string cause = nb::str(nb::python_error().value()).c_str();
      throw Error(python_line(), fmt::format("the constant \"{}\" must be hashable: {}.\n  Pass a tuple or a "
                                             "frozen dataclass, or pass an array without `ws.Const`.",
                                             name, cause));
    }
    static Py_ssize_t count = 0;  // Not the dict's size: hashing may run Python, and so another thread.
    const Py_ssize_t next = ++count;
    numbers[value] = next;
    add('#', next);
  }

  std::string bytes_;
};

// A launch refuses a number that overflows its parameter, but would let a small one lose its digits.
void refuse_underflow(const Parameter& parameter, const Literal& number) {
  const Scalar type = std::get<Type>(parameter.type).element;
  if (!is_float(type) || type == f64 || number.natural_type() != f32) return;
  const double size = std::abs(std::bit_cast<double>(number.bits_as(f64).value_or(0)));
  if (size == 0 || (type == f32 ? !(size < FLT_MIN) : Literal(size).bits_as(type) != 0U)) return;
  throw Error(python_line(),
              fmt::format("\"{0}\" is {1}, and {2} is too small for that.\n  Declare it as `{0}: ws.f64`.",
                          parameter.name, name_of(type), number.to_string()));
}

class JitLaunch {
 public:
  JitLaunch(nb::handle table, const nb::args& args, const nb::kwargs& keywords)
      : table_(table), names_(field_of(table, TableField::names)), slots_(PyTuple_Size(names_.ptr())) {
    if (!bind(args, keywords)) field_of(table, TableField::launcher).attr("refuse")(args, keywords);
    classify();
    read_arrays();
  }

  void run(nb::handle grid) {
    const nb::bytes key = make_key();
    nb::object entry = find(key);
    if (!entry.is_valid()) entry = build(key, grid);
    const nb::handle loaded = field_of(entry, EntryField::program);
    const Program& program = *nb::inst_ptr<Program>(loaded);
    const Grid blocks = grid_for(grid, entry);
    check_arguments(program.kernel(), field_of(entry, EntryField::written));
    if (is_capturing_our_graph()) keep_all_for_graph(loaded);
    {
      const GilReleased released;
      program.launch({blocks, stream_}, arguments_);
      if (mirror_) {
        device_->synchronize();
        mirror_->copy_back();
      }
    }
    if (call_ && !mirror_) call_->finish();
  }

 private:
  struct Slot {
    nb::handle value;
    long role = 0;
    int argument = -1;  // Its place among the kernel's parameters, unless it is a constant or None.
  };

  [[nodiscard]] std::string_view name_at(std::size_t index) const {
    return nb::cast<std::string_view>(field_of(names_, index));
  }

  [[nodiscard]] std::size_t index_of(nb::handle name) const {
    for (std::size_t index = 0; index < slots_.size(); ++index) {
      if (field_of(names_, index).is(name)) return index;  // Names are nearly always interned.
    }
    std::size_t index = 0;
    while (index < slots_.size() && !field_of(names_, index).equal(name)) ++index;
    return index;
  }

  bool bind(const nb::args& args, const nb::kwargs& keywords) {
    if (args.size() > nb::cast<std::size_t>(field_of(table_, TableField::positional))) return false;
    for (std::size_t index = 0; index < args.size(); ++index) slots_[index].value = field_of(args, index);
    for (const auto& [name, value] : keywords) {
      if (const std::size_t index = index_of(name); index < slots_.size()) {
        if (std::exchange(slots_[index].value, value).is_valid()) return false;
      } else if (PyUnicode_CompareWithASCIIString(name.ptr(), "device") == 0) {
        wanted_device_ = value;
      } else if (PyUnicode_CompareWithASCIIString(name.ptr(), "stream") != 0) {
        return false;
      } else if (!value.is_none() && !nb::try_cast(value, stream_)) {
        throw nb::type_error("`stream` is a Stream. `Device.wrap_stream` makes one of a native handle.");
      }
    }
    const nb::handle defaults = field_of(table_, TableField::defaults);
    for (std::size_t index = 0; index < slots_.size(); ++index) {
      nb::handle& value = slots_[index].value;
      if (!value.is_valid()) value = PyDict_GetItem(defaults.ptr(), field_of(names_, index).ptr());
      if (!value.is_valid()) return false;
    }
    return true;
  }

  void classify() {
    const nb::handle roles = field_of(table_, TableField::roles);
    arguments_.reserve(slots_.size());
    array_objects_.reserve(slots_.size());
    array_slots_.reserve(slots_.size());
    for (std::size_t index = 0; index < slots_.size(); ++index) {
      Slot& slot = slots_[index];
      slot.role = PyLong_AsLong(field_of(roles, index).ptr());
      if ((slot.role & role_constant) != 0 || slot.value.is_none()) continue;
      slot.argument = static_cast<int>(arguments_.size());
      const bool is_number = PyLong_Check(slot.value.ptr()) || PyFloat_Check(slot.value.ptr());
      const bool is_pytorchs = !is_number && is_pytorch_tensor(slot.value);
      if (std::optional<Tensor> tensor = is_number || is_pytorchs ? std::nullopt : own_tensor(slot.value)) {
        arguments_.emplace_back(*std::move(tensor));
      } else if (is_pytorchs || (!is_number && is_array(slot.value))) {
        arguments_.emplace_back(Buffer());
        array_objects_.push_back(slot.value);
        array_slots_.push_back(index);
      } else if (const std::optional<Literal> number = to_literal(slot.value)) {
        arguments_.emplace_back(*number);
      } else {
        throw Error(python_line(),
                    fmt::format("\"{0}\" is a {1}, and a kernel takes arrays, Buffers, Tensors, numbers and "
                                "None.\n  To build it into the kernel, declare it as `{0}: ws.Const`.",
                                name_at(index), type_name_of(slot.value)));
      }
    }
  }

  void read_arrays() {
    if (array_objects_.empty()) {
      device_ = &device_for_host(wanted_device_);
      return;
    }
    is_plain_pytorch_ = !stream_ && are_plain_pytorch(array_objects_);
    if (is_plain_pytorch_) {
      call_.emplace(ArrayCall::PlainPyTorch(), array_objects_.front(), wanted_device_);
    } else {
      call_.emplace(array_objects_.front(), name_at(array_slots_.front()), wanted_device_, stream_);
    }
    device_ = &call_->device();
    stream_ = call_->stream();
    arrays_.reserve(array_slots_.size());
    for (const std::size_t index : array_slots_)
      arrays_.push_back(with_an_axis(call_->read(slots_[index].value, name_at(index))));
    if (call_->is_on_host()) {
      if (is_capturing_our_graph()) {
        throw Error(python_line(),
                    fmt::format("\"{}\" is on the host, and a graph cannot capture its copies to "
                                "and from the device.\n  Pass a Buffer, as from `Device.upload`.",
                                name_at(array_slots_.front())));
      }
      const GilReleased released;
      mirror_.emplace(*device_, arrays_);
    }
    for (std::size_t place = 0; const Array& array : arrays_) {
      arguments_[slots_[array_slots_[place]].argument] =
          mirror_ ? mirror_->tensor(place) : call_->input(array, array.element);
      ++place;
    }
  }

  [[nodiscard]] nb::bytes make_key() const {
    SpecializationKey key;
    // It lives in the device's backend, which the cached program keeps alive.
    key.add(std::bit_cast<std::uintptr_t>(&device_->info()));
    for (std::size_t index = 0; index < slots_.size(); ++index) {
      const Slot& slot = slots_[index];
      if (slot.argument < 0) {
        key.add_constant(slot.value, table_, name_at(index));
      } else if (const auto* tensor = std::get_if<Tensor>(&arguments_[slot.argument])) {
        key.add_tensor(*tensor, (slot.role & role_sized_array) != 0);
      } else {
        const auto& number = std::get<Literal>(arguments_[slot.argument]);
        key.add('n', number.natural_type() == i32 ? i64 : number.natural_type());
        if ((slot.role & role_sized_integer) != 0)
          key.add_size_class(static_cast<std::int64_t>(number.bits_as(i64).value_or(0)));
      }
    }
    return key.finished();
  }

  [[nodiscard]] nb::object find(const nb::bytes& key) const {
    // Owned, because checking a guard may run Python code, and so another thread.
    const nb::object entries =
        nb::borrow(PyDict_GetItem(field_of(table_, TableField::cache).ptr(), key.ptr()));
    for (Py_ssize_t index = 0; entries.is_valid() && index < PyTuple_Size(entries.ptr()); ++index) {
      const nb::handle entry = field_of(entries, index);
      if (guards_hold(field_of(entry, EntryField::guards))) return nb::borrow(entry);
    }
    return {};
  }

  [[nodiscard]] nb::object build(const nb::bytes& key, nb::handle grid) const {
    nb::dict values;
    for (std::size_t index = 0; const Slot& slot : slots_) {
      const Tensor* tensor = slot.argument < 0 ? nullptr : std::get_if<Tensor>(&arguments_[slot.argument]);
      values[field_of(names_, index++)] =
          tensor != nullptr ? nb::cast(*tensor, nb::rv_policy::copy) : nb::borrow(slot.value);
    }
    const bool is_capturing = is_capturing_our_graph() || (call_ && !mirror_ && call_->is_capturing());
    return field_of(table_, TableField::launcher)
        .attr("add_entry")(key, nb::cast(*device_, nb::rv_policy::copy), values, grid,
                           with_arguments(nb::dict()), is_capturing);
  }

  [[nodiscard]] nb::object with_arguments(nb::object values) const {
    for (std::size_t index = 0; index < slots_.size(); ++index)
      PyDict_SetItem(values.ptr(), field_of(names_, index).ptr(), slots_[index].value.ptr());
    return values;
  }

  [[nodiscard]] Grid grid_for(nb::handle grid, nb::handle entry) const {
    if (PyCallable_Check(grid.ptr()) == 0) return to_grid(grid);
    return to_grid(grid(with_arguments(nb::steal(PyDict_Copy(field_of(entry, EntryField::chosen).ptr())))));
  }

  void check_arguments(const Kernel& kernel, nb::handle written) {
    for (std::size_t index = 0; index < arguments_.size(); ++index) {
      if (const auto* number = std::get_if<Literal>(&arguments_[index]))
        refuse_underflow(kernel.parameters()[index], *number);
    }
    nb::list plain;
    for (std::size_t place = 0; place < arrays_.size(); ++place) {
      if (field_of(written, slots_[array_slots_[place]].argument).ptr() != Py_True) continue;
      if (is_plain_pytorch_) {
        plain.append(arrays_[place].object);
      } else {
        call_->note_write(arrays_[place]);
      }
    }
    if (plain.size() > 0) note_plain_writes(plain);
  }

  void keep_all_for_graph(nb::handle program) const {
    keep_for_graph(program);
    for (const Slot& slot : slots_) keep_for_graph(slot.value);
  }

  nb::handle table_;
  nb::handle names_;
  std::vector<Slot> slots_;
  nb::handle wanted_device_ = nb::none();
  const Device* device_ = nullptr;
  std::optional<Stream> stream_;
  std::vector<Argument> arguments_;
  std::vector<nb::handle> array_objects_;
  std::vector<std::size_t> array_slots_;
  bool is_plain_pytorch_ = false;
  std::optional<ArrayCall> call_;
  std::vector<Array> arrays_;
  std::optional<HostMirror> mirror_;
};

// The tuning file knows a choice by the names of a bundle and its variants.
BundleSpec named_choice(std::string problem, const std::vector<std::string>& candidates) {
  BundleSpec spec{std::move(problem), {}};
  for (const std::string& name : candidates) spec.variants.push_back({name, {}});
  return spec;
}

void bind_stored_choices(nb::module_& m) {
  using Names = std::vector<std::string>;
  m.def("_find_choice",
        [](const TuningFile& file, const Device& device, std::string problem, const Names& candidates) {
          const auto found = file.find(device, named_choice(std::move(problem), candidates), {});
          return found ? std::optional(found->name) : std::nullopt;
        });
  m.def(
      "_store_choice",
      [](const TuningFile& file, const Device& device, std::string problem, const Names& candidates,
         const std::string& winner) {
        file.store(device, named_choice(std::move(problem), candidates), {}, winner);
      },
      WithoutGil());
}

}  // namespace

void bind_jit(nb::module_& m) {
  m.def(
      "_launch",
      [](const nb::tuple& table, nb::handle grid, const nb::args& args, const nb::kwargs& keywords) {
        JitLaunch(table, args, keywords).run(grid);
      },
      AwaitedAtExit(),
      nb::sig("def _launch(table: object, grid: object, /, *args: object, **keywords: object) -> None"));
  m.def("_format_of", &format_of_object, "array"_a.none(), "name"_a);
  m.def("_grid_of", [](nb::handle blocks) {
    const Grid grid = to_grid(blocks);
    return Sizes{grid.x, grid.y, grid.z};
  });
  m.def("_guards_hold", [](const nb::tuple& guards) { return guards_hold(guards); });
  m.def("_written_parameters", &parameters_written_by);
  m.def("_if_else", [](const PythonBuilder& b, const Operand& condition) {
    return std::make_unique<Block>(
        b.blocks, [=](Block& block) { b.when(condition, [&] { block.body(); }, [&] { block.body(); }); });
  });
  // A traceback may keep a builder alive, which would then pass for the current one.
  m.def("_discard", [](const PythonBuilder& b) { b.blocks->builder.reset(); });
  bind_stored_choices(m);
}

}  // namespace wavesmith::python
