// Number formats, types and targets.

#include <fmt/core.h>

#include "binding.hpp"
#include "wavesmith/ir/memory_model.hpp"

namespace wavesmith::python {
namespace {

void bind_scalar(nb::module_& m) {
  nb::enum_<Scalar> scalars(m, "Scalar", "A number format.");
  for (int code = 0; code <= static_cast<int>(e5m2fnuz); ++code) {
    const auto scalar = static_cast<Scalar>(code);
    scalars.value(std::string(name_of(scalar)).c_str(), scalar);
  }
  scalars.export_values();
  m.def("is_float", &is_float, "scalar"_a);
  m.def("is_fp8", &is_fp8, "scalar"_a);
  m.def("is_integer", &is_integer, "scalar"_a);
  m.def("is_signed_integer", &is_signed_integer, "scalar"_a);
  m.def("bit_width", &bit_width, "scalar"_a);
  m.def("byte_size", &byte_size, "scalar"_a);
}

void bind_type(nb::module_& m) {
  nb::enum_<AddressSpace>(m, "AddressSpace")
      .value("global_", AddressSpace::global)
      .value("shared", AddressSpace::shared)
      .value("cluster", AddressSpace::cluster);
  nb::class_<Type>(m, "Type", "What one thread holds in a value: a scalar, a vector or a pointer.")
      .def(nb::init_implicit<Scalar>(), "element"_a)
      .def_ro("element", &Type::element)
      .def_ro("space", &Type::space)
      .def_ro("length", &Type::length)
      .def_prop_ro("is_number", &Type::is_number)
      .def_prop_ro("is_pointer", [](const Type& type) { return type.is_pointer(); })
      .def_prop_ro("bytes", &Type::bytes)
      .def(
          "__eq__",
          [](const Type& type, nb::handle other) {
            Type converted;
            return nb::try_cast(other, converted) && type == converted;
          },
          "other"_a.none())
      .def("__hash__", [](const Type& type) { return nb::hash(nb::cast(type.element)); })
      .def("__repr__", &Type::to_string);
  m.def("vector_of", &vector_of, "element"_a, "length"_a);
  m.def("pointer_to", &pointer_to, "element"_a, "space"_a = AddressSpace::global);
}

void bind_target(nb::module_& m) {
  nb::enum_<Chip> chip(m, "Chip");
  for (const Target& target : Target::all()) chip.value(std::string(target.name).c_str(), target.chip);
  nb::enum_<Vendor>(m, "Vendor").value("amd", Vendor::amd).value("nvidia", Vendor::nvidia);
  nb::enum_<Feature> features(m, "Feature", "A capability that only some chips have.");
  for (const Feature feature : all_features()) features.value(std::string(name_of(feature)).c_str(), feature);
  nb::class_<ChipRates>(m, "ChipRates", "The speeds of a chip's usual card, from its data sheet.")
      .def_ro("megahertz", &ChipRates::megahertz)
      .def_ro("products_per_cycle", &ChipRates::products_per_cycle)
      .def_ro("shared_bytes_per_cycle", &ChipRates::shared_bytes_per_cycle)
      .def_ro("terabytes_per_second", &ChipRates::terabytes_per_second);
  nb::class_<MatrixInstruction>(m, "MatrixInstruction",
                                "D[m, n] = A[m, k] B[k, n] + C[m, n], done by one wave.")
      .def(nb::init<int, int, int, Scalar, bool>(), "m"_a, "n"_a, "k"_a, "input"_a = bf16, nb::kw_only(),
           "tf32"_a = false)
      .def_ro("m", &MatrixInstruction::m)
      .def_ro("n", &MatrixInstruction::n)
      .def_ro("k", &MatrixInstruction::k)
      .def_ro("input", &MatrixInstruction::input)
      .def_ro("tf32", &MatrixInstruction::tf32)
      .def(
          "__eq__",
          [](const MatrixInstruction& one, nb::handle other) {
            return nb::isinstance<MatrixInstruction>(other) && one == nb::cast<MatrixInstruction>(other);
          },
          "other"_a.none())
      .def("__hash__", [](const MatrixInstruction& one) { return one.k; })
      .def("__repr__", [](const MatrixInstruction& one) {
        return fmt::format("MatrixInstruction({}, {}, {}, {}{})", one.m, one.n, one.k, name_of(one.input),
                           one.tf32 ? ", tf32=True" : "");
      });

  // The library has one Target for each chip and set of limits, for ever, so Python refers to them and
  // compares by identity.
  nb::class_<Target>(m, "Target", "One chip, as data.")
      .def_static("named", &Target::named, "name"_a, nb::rv_policy::reference)
      .def_static(
          "all",
          [] {
            std::vector<const Target*> targets;
            for (const Target& target : Target::all()) targets.push_back(&target);
            return targets;
          },
          nb::rv_policy::reference)
      .def_ro("chip", &Target::chip)
      .def_ro("name", &Target::name)
      .def_ro("wave_size", &Target::wave_size)
      .def_ro("max_threads", &Target::max_threads)
      .def_ro("max_cluster", &Target::max_cluster)
      .def_ro("shared_bytes", &Target::shared_bytes)
      .def_ro("compute_units", &Target::compute_units)
      .def_ro("chiplets", &Target::chiplets)
      .def_ro("sector_bytes", &Target::sector_bytes)
      .def_ro("native_e4m3", &Target::native_e4m3)
      .def_ro("native_e5m2", &Target::native_e5m2)
      .def_ro("async_copy_bytes", &Target::async_copy_bytes)
      .def_ro("matrix_instructions", &Target::matrix_instructions, nb::rv_policy::copy)
      .def_ro("vendor", &Target::vendor)
      .def_ro("features", &Target::features)
      .def_ro("registers_per_unit", &Target::registers_per_unit)
      .def_ro("max_registers_per_thread", &Target::max_registers_per_thread)
      .def_ro("fp8_accumulation_error", &Target::fp8_accumulation_error)
      .def_ro("rates", &Target::rates)
      .def_ro("max_threads_per_unit", &Target::max_threads_per_unit)
      .def_ro("max_blocks_per_unit", &Target::max_blocks_per_unit)
      .def_ro("compute_capability", &Target::compute_capability)
      .def("runs_on", &Target::runs_on, "compute_capability"_a)
      .def(
          "with_limits",
          [](const Target& target, int capability, int shared_bytes, int threads, int blocks) {
            return &target.with_limits({capability, shared_bytes, threads, blocks});
          },
          nb::kw_only(), "compute_capability"_a, "shared_bytes"_a, "max_threads_per_unit"_a,
          "max_blocks_per_unit"_a, nb::rv_policy::reference, "This NVIDIA target with another GPU's limits.")
      .def("has", &Target::has, "feature"_a)
      .def("can_copy_async", &Target::can_copy_async, "bytes"_a)
      .def_prop_ro("is_amd", &Target::is_amd)
      .def("__repr__", [](const Target& target) { return fmt::format("Target.named('{}')", target.name); });
}

}  // namespace

void bind_types(nb::module_& m) {
  bind_scalar(m);
  bind_type(m);
  bind_target(m);
}

}  // namespace wavesmith::python
