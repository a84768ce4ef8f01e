// A finished kernel, and what the compiler and the checker say of it.

#include <sstream>

#include <fmt/core.h>

#include "binding.hpp"

namespace wavesmith::python {
namespace {

void bind_finished_kernel(nb::module_& m) {
  const TensorFormat usual;
  nb::class_<TensorFormat>(m, "TensorFormat", "What a kernel may assume of a tensor. Every launch checks it.")
      .def(nb::init<Scalar, int, std::optional<int>, int, int, std::optional<std::int64_t>>(), "element"_a,
           "rank"_a = usual.rank, nb::kw_only(), "contiguous_axis"_a.none() = usual.contiguous_axis,
           "alignment"_a = usual.alignment, "extent_multiple"_a = usual.extent_multiple,
           "max_pitch"_a = nb::none())
      .def_ro("element", &TensorFormat::element)
      .def_ro("rank", &TensorFormat::rank)
      .def_ro("contiguous_axis", &TensorFormat::contiguous_axis)
      .def_ro("alignment", &TensorFormat::alignment)
      .def_ro("extent_multiple", &TensorFormat::extent_multiple)
      .def_ro("max_pitch", &TensorFormat::max_pitch);
  nb::class_<Parameter>(m, "Parameter")
      .def(nb::init<std::string, Type>(), "name"_a, "type"_a)
      .def(nb::init<std::string, TensorFormat>(), "name"_a, "type"_a)
      .def_ro("name", &Parameter::name)
      .def_prop_ro(
          "type",
          [](const Parameter& parameter) {
            return std::visit([](auto type) { return nb::cast(std::move(type)); }, parameter.type);
          },
          nb::sig("def type(self, /) -> Type | TensorFormat"));
  nb::class_<Kernel>(m, "Kernel", "A verified kernel for one target, as `Builder.finish` gives it.")
      .def_prop_ro("name", &Kernel::name)
      .def_prop_ro("target", &Kernel::target, nb::rv_policy::reference)
      .def_prop_ro("threads", [](const Kernel& kernel) { return kernel.options().threads; })
      .def_prop_ro("cluster", [](const Kernel& kernel) { return kernel.options().cluster; })
      .def_prop_ro("parameters", &Kernel::parameters, nb::rv_policy::copy)
      .def_prop_ro("shared_bytes", &Kernel::shared_bytes)
      .def("to_string", &Kernel::to_string, "with_source_lines"_a = true, "The IR, for people to read.")
      .def("__str__", [](const Kernel& kernel) { return kernel.to_string(); });
}

void bind_compiler(nb::module_& m) {
  nb::class_<Resources>(m, "Resources", "What a kernel takes of the chip.")
      .def_ro("registers", &Resources::registers)
      .def_ro("scalar_registers", &Resources::scalar_registers)
      .def_ro("spilled_bytes", &Resources::spilled_bytes)
      .def_ro("shared_bytes", &Resources::shared_bytes)
      .def_ro("blocks_per_unit", &Resources::blocks_per_unit)
      .def_ro("waves_per_unit", &Resources::waves_per_unit);
  nb::class_<StageTime>(m, "StageTime")
      .def_ro("stage", &StageTime::stage)
      .def_ro("milliseconds", &StageTime::milliseconds);
  nb::class_<CompiledKernel>(m, "CompiledKernel")
      .def_ro("kernel", &CompiledKernel::kernel)
      .def_ro("llvm_ir", &CompiledKernel::llvm_ir)
      .def_ro("assembly", &CompiledKernel::assembly)
      .def_prop_ro("binary",
                   [](const CompiledKernel& compiled) {
                     return nb::bytes(compiled.binary.data(), compiled.binary.size());
                   })
      .def_ro("resources", &CompiledKernel::resources)
      .def_ro("log", &CompiledKernel::log)
      .def_ro("warnings", &CompiledKernel::warnings)
      .def_ro("times", &CompiledKernel::times);
  m.def(
      "compile",
      [](const Kernel& kernel, bool keep_llvm_ir, bool allow_degraded, bool line_table) {
        return compile(
            kernel,
            {.keep_llvm_ir = keep_llvm_ir, .allow_degraded = allow_degraded, .line_table = line_table});
      },
      "kernel"_a, nb::kw_only(), "keep_llvm_ir"_a = false, "allow_degraded"_a = false, "line_table"_a = false,
      WithoutGil(), "Needs no GPU. The same kernel gives the same bytes.");
}

void bind_report(nb::module_& m) {
  nb::class_<SourceLocation>(m, "SourceLocation")
      .def_ro("file", &SourceLocation::file)
      .def_ro("line", &SourceLocation::line)
      .def("__repr__", &SourceLocation::to_string);

  nb::class_<Finding> finding(m, "Finding", "A fault that the checker found.");
  nb::enum_<Finding::Kind>(finding, "Kind")
      .value("race", Finding::Kind::race)
      .value("proxy_fence", Finding::Kind::proxy_fence)
      .value("mbarrier", Finding::Kind::mbarrier)
      .value("early_exit", Finding::Kind::early_exit)
      .value("unwritten", Finding::Kind::unwritten)
      .value("stopped", Finding::Kind::stopped)
      .value("wait_count", Finding::Kind::wait_count)
      .value("wait_states", Finding::Kind::wait_states);
  nb::class_<Finding::Event>(finding, "Event")
      .def_ro("where", &Finding::Event::where)
      .def_ro("what", &Finding::Event::what)
      .def_ro("instruction", &Finding::Event::instruction);
  finding.def_ro("kind", &Finding::kind)
      .def_ro("kernel", &Finding::kernel)
      .def_ro("summary", &Finding::summary)
      .def_ro("buffer", &Finding::buffer)
      .def_ro("events", &Finding::events)
      .def_ro("missing", &Finding::missing)
      .def("__repr__", &Finding::to_string);

  nb::class_<LineProfile>(m, "LineProfile", "What one source line of one kernel did, summed over its waves.")
      .def_ro("kernel", &LineProfile::kernel)
      .def_ro("where", &LineProfile::where)
      .def_ro("shared_instructions", &LineProfile::shared_instructions)
      .def_ro("shared_phases", &LineProfile::shared_phases)
      .def_ro("bank_conflicts", &LineProfile::bank_conflicts)
      .def_ro("phases_assumed", &LineProfile::phases_assumed)
      .def_ro("global_bytes_used", &LineProfile::global_bytes_used)
      .def_ro("global_bytes_moved", &LineProfile::global_bytes_moved)
      .def_ro("matrix_instructions", &LineProfile::matrix_instructions)
      .def_ro("conversion", &LineProfile::conversion);
  nb::class_<CheckReport>(m, "CheckReport")
      .def_ro("findings", &CheckReport::findings)
      .def_ro("profile", &CheckReport::profile)
      .def_prop_ro("is_clean", &CheckReport::is_clean)
      .def("__repr__", [](const CheckReport& report) {
        std::ostringstream text;
        text << report;
        return text.str();
      });
}

}  // namespace

void bind_kernel(nb::module_& m) {
  bind_finished_kernel(m);
  bind_compiler(m);
  bind_report(m);
}

}  // namespace wavesmith::python
