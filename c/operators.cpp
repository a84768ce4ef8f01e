// Any registered operator by name, in the C interface.
#include <algorithm>

#include "plan_handle.hpp"
#include "wavesmith/operator/output_layout.hpp"
#include "wavesmith/operator/plan.hpp"

namespace wavesmith::c {
namespace {

struct NamedPlan {
  Plan plan;
  Call attributes;  // It has no tensors, so that the plan keeps no memory of its caller's alive.
  std::string configuration;
};

void set_tensor(Call& call, int index, const wavesmith_named_argument& argument) {
  Tensor tensor = tensor_of(argument.tensor, argument.name);
  if (tensor.extents.empty()) return;
  if (argument.tensor.buffer == nullptr && argument.element != 0) {
    call.declare(argument.name, element_from(argument.element), std::move(tensor.extents),
                 std::move(tensor.strides));
    return;
  }
  if (argument.tensor.buffer == nullptr && !tensor.is_empty()) {
    throw Error(
        fmt::format("\"{}\" has no buffer.\n  A run needs one. For anything else, its `element` is enough.",
                    argument.name));
  }
  call.set(index, std::move(tensor));
}

void set_argument(Call& call, int index, const wavesmith_named_argument& argument) {
  switch (argument.kind) {
    case WAVESMITH_INTEGER: call.set(index, AttributeValue(argument.integer)); break;
    case WAVESMITH_REAL: call.set(index, AttributeValue(argument.real)); break;
    case WAVESMITH_CHOICE: call.set(index, std::string(&required(argument.choice, "choice"))); break;
    case WAVESMITH_TENSOR: set_tensor(call, index, argument); break;
    case WAVESMITH_BUFFER:
      if (argument.buffer != nullptr) call.set(index, argument.buffer->buffer);
      break;
    default:
      throw Error(fmt::format("the kind of \"{}\" is {}; those in wavesmith.h are {} to {}.", argument.name,
                              argument.kind, int{WAVESMITH_INTEGER}, int{WAVESMITH_CHOICE}));
  }
}

Call with_arguments(Call call, const wavesmith_named_argument* arguments, std::size_t count) {
  const Signature& signature = call.signature();
  if (count > signature.declarations.size()) {
    throw Error(fmt::format("\"{}\" has {} arguments, and `count` is {}.", call.op().name,
                            signature.declarations.size(), count));
  }
  if (count > 0) required(arguments, "arguments");
  std::vector<bool> is_given(signature.declarations.size());
  for (std::size_t place = 0; place < count; ++place) {
    const wavesmith_named_argument& argument = arguments[place];
    if (argument.name == nullptr) throw Error(fmt::format("the name of `arguments[{}]` is null.", place));
    const int index = signature.index_of(argument.name);
    if (is_given[index]) throw Error(fmt::format("\"{}\" is given twice.", argument.name));
    is_given[index] = true;
    set_argument(call, index, argument);
  }
  return call;
}

Call call_named(const char* name, const wavesmith_named_argument* arguments, std::size_t count) {
  return with_arguments(Call(operator_named(&required(name, "name"))), arguments, count);
}

Call without_tensors(Call call) {
  for (int index = 0; index < std::ssize(call.signature().declarations); ++index) {
    if (call.given_tensor(index) != nullptr) call.set(index, AttributeValue());
  }
  return call;
}

Settings pinned_by(const char* configuration) {
  return configuration != nullptr ? Settings::parse(configuration) : Settings();
}

wavesmith_named_argument describe_output(const Call& call, const char* output) {
  const int index = call.signature().index_of(output);
  const Declaration& declaration = call.signature().declarations[index];
  if (!declaration.is_output())
    throw Error(fmt::format("\"{}\" is not an output of \"{}\".", output, call.op().name));
  const Tensor dense{{}, call.output_extents(index), output_strides(call, index)};
  wavesmith_named_argument result{};
  result.name = declaration.name.c_str();
  result.kind = WAVESMITH_TENSOR;
  result.element = static_cast<wavesmith_scalar>(call.dtype(index));
  result.tensor.rank = static_cast<std::int32_t>(dense.extents.size());
  std::ranges::copy(dense.extents, result.tensor.extents);
  std::ranges::copy(dense.strides, result.tensor.strides);
  return result;
}

}  // namespace
}  // namespace wavesmith::c

using namespace wavesmith;

const char* wavesmith_operator_name(size_t index) {
  const char* name = nullptr;
  c::guarded([&] {
    const std::vector<std::string> names = operator_names();
    if (index < names.size()) name = operator_named(names[index]).name.c_str();
  });
  return name;
}

const char* wavesmith_operator_argument(const char* name, size_t index) {
  const char* argument = nullptr;
  c::guarded([&] {
    const auto& declarations = operator_named(&c::required(name, "name")).signature.declarations;
    if (index < declarations.size()) argument = declarations[index].name.c_str();
  });
  return argument;
}

wavesmith_status wavesmith_operator_output(const char* name, const wavesmith_named_argument* arguments,
                                           size_t count, const char* output,
                                           wavesmith_named_argument* result) {
  return c::guarded([&] {
    c::required(result, "result") =
        c::describe_output(c::call_named(name, arguments, count), &c::required(output, "output"));
  });
}

wavesmith_status wavesmith_operator_save_bundle(const char* target, const char* name,
                                                const wavesmith_named_argument* like, size_t count,
                                                const char* configuration, const char* folder) {
  return c::guarded([&] {
    const std::string path = &c::required(folder, "folder");
    const Target& chip = Target::named(&c::required(target, "target"));
    const Specialization spec = specialize(c::call_named(name, like, count));
    save_bundle(operator_bundle(chip, spec, c::pinned_by(configuration)), path);
  });
}

wavesmith_status wavesmith_operator_plan(const wavesmith_device* device, const char* name,
                                         const wavesmith_named_argument* like, size_t count,
                                         const char* configuration, wavesmith_plan** plan) {
  return c::create(plan, [&] {
    const Device& on = c::required(device, "device").device;
    const Call call = c::call_named(name, like, count);
    const Plan made(on, call, c::pinned_by(configuration));
    return wavesmith_plan{on, "wavesmith_plan_run",
                          c::NamedPlan{made, c::without_tensors(call), made.configuration().to_string()}};
  });
}

void wavesmith_plan_free(wavesmith_plan* plan) { delete plan; }

const char* wavesmith_plan_configuration(const wavesmith_plan* plan) {
  const auto* named = plan != nullptr ? std::any_cast<c::NamedPlan>(&plan->plan) : nullptr;
  return named != nullptr ? named->configuration.c_str() : "";
}

wavesmith_status wavesmith_plan_workspace_bytes(const wavesmith_plan* plan,
                                                const wavesmith_named_argument* arguments, size_t count,
                                                int64_t* bytes) {
  return c::guarded([&] {
    const auto& named = c::plan_in<c::NamedPlan>(plan);
    c::required(bytes, "bytes") =
        named.plan.workspace_bytes(c::with_arguments(named.attributes, arguments, count));
  });
}

wavesmith_status wavesmith_plan_run(const wavesmith_plan* plan, const wavesmith_named_argument* arguments,
                                    size_t count, const wavesmith_buffer* workspace, void* stream) {
  return c::guarded([&] {
    const auto& named = c::plan_in<c::NamedPlan>(plan);
    named.plan.run(c::with_arguments(named.attributes, arguments, count),
                   {plan->device.wrap_stream(stream), c::buffer_of(workspace)});
  });
}
