#include "operator_call.hpp"

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "wavesmith/operator/output_layout.hpp"
#include "wavesmith/runtime/argument_errors.hpp"

namespace wavesmith::python {
namespace {

using Kind = Declaration::Kind;

AttributeValue to_attribute(const Declaration& declaration, nb::handle given) {
  if (declaration.kind == Kind::code) return to_code(declaration, given);
  if (PyBool_Check(given.ptr())) return given.ptr() == Py_True;
  if (PyFloat_Check(given.ptr())) return PyFloat_AsDouble(given.ptr());
  if (nb::isinstance<nb::str>(given)) return nb::cast<std::string>(given);
  if (const std::optional<Literal> number = to_literal(given)) {
    if (!PyLong_Check(given.ptr())) return to_attribute(declaration, given.attr("item")());
    if (const std::optional<std::uint64_t> bits = number->bits_as(i64))
      return static_cast<std::int64_t>(*bits);
    return PyLong_AsDouble(given.ptr());
  }
  throw nb::type_error(fmt::format("\"{}\" is an attribute, so it cannot be a {}.\n  {}", declaration.name,
                                   type_name_of(given), declaration.description)
                           .c_str());
}

// It decides the place, the stream and the kind of the results. An operator without inputs has `out` for
// that.
int first_array_of(const Request& request) {
  const std::vector<Declaration>& declarations = request.op.signature.declarations;
  for (const Kind kind : {Kind::input, Kind::output}) {
    for (int index = 0; index < std::ssize(declarations); ++index) {
      if (declarations[index].kind == kind && request.given[index].is_valid()) return index;
    }
  }
  Call(request.op).check();
  throw Error(fmt::format("\"{}\" has no input, so it needs `out`.", request.op.name));
}

ArrayCall arrays_of(const Request& request) {
  const int first = first_array_of(request);
  if (request.is_plain_pytorch) return {ArrayCall::PlainPyTorch(), request.given[first], request.device};
  return {request.given[first], request.op.signature.declarations[first].name, request.device};
}

bool can_hold(const Signature& signature, const Declaration& tensor, Scalar element) {
  return std::ranges::count(signature.find_dtype(tensor.dtype)->choices, element) > 0;
}

// How many axes stand for the first of the declaration's.
int leading_rank(const Declaration& declaration, std::size_t rank) {
  return static_cast<int>(rank) - static_cast<int>(declaration.axes.size()) + 1;
}

bool can_merge_leading_axes(const Declaration& declaration, const Array& array) {
  Tensor view{{}, array.extents, array.strides};
  for (; leading_rank(declaration, view.extents.size()) > 1; merge_axes(view, 0)) {
    if (!can_merge(view, 0)) return false;
  }
  return true;
}

// As in `output_strides`, but by the caller's own arrays, whose copies may have other strides.
bool follows_channels_last(const std::vector<Declaration>& declarations,
                           std::span<const std::optional<Array>> arrays, const Declaration& output) {
  for (std::size_t index = 0; is_image(output) && index < arrays.size(); ++index) {
    const std::optional<Array>& input = arrays[index];
    if (input && !declarations[index].is_output() && is_image(declarations[index]) &&
        is_channels_last(input->extents, input->strides))
      return true;
  }
  return false;
}

}  // namespace

int first_of(const Signature& signature, Kind kind) {
  return static_cast<int>(std::ranges::find(signature.declarations, kind, &Declaration::kind) -
                          signature.declarations.begin());
}

bool is_operand(const Signature& signature, const Declaration& tensor) {
  const DTypeVariable* variable = signature.find_dtype(tensor.dtype);
  if (variable == nullptr) return false;
  if (variable == &signature.dtypes.front()) return true;
  const auto is_required = [&](const std::string& name) {
    return signature.declarations[signature.index_of(name)].presence == Declaration::Presence::required;
  };
  return variable->follows == signature.dtypes.front().name && is_required(tensor.name) &&
         std::ranges::none_of(tensor.keeping_arguments, is_required);
}

bool takes_scalar(const Declaration& tensor) {
  return !tensor.is_output() && tensor.presence != Declaration::Presence::required && tensor.least_rank == 1;
}

void erase_axis(Tensor& tensor, std::size_t axis) {
  tensor.extents.erase(tensor.extents.begin() + static_cast<std::ptrdiff_t>(axis));
  tensor.strides.erase(tensor.strides.begin() + static_cast<std::ptrdiff_t>(axis));
}

bool can_merge(const Tensor& tensor, std::size_t outer) {
  return tensor.extents[outer] == 1 || tensor.extents[outer + 1] == 1 ||
         tensor.strides[outer] == tensor.strides[outer + 1] * tensor.extents[outer + 1] || tensor.is_empty();
}

void merge_axes(Tensor& tensor, std::size_t outer) {
  if (tensor.extents[outer + 1] == 1) tensor.strides[outer + 1] = tensor.strides[outer];
  tensor.extents[outer + 1] *= tensor.extents[outer];
  erase_axis(tensor, outer);
}

Scalar common_result_type(Scalar first, Scalar second) {
  const auto holding = [](Scalar type) { return !is_float(type) ? f64 : is_fp8(type) ? bf16 : type; };
  if (holding(first) == holding(second)) return holding(first);
  return holding(first) == f64 || holding(second) == f64 ? f64 : f32;
}

Scalar asked_result_type(Scalar dtype, Scalar result) {
  return bit_width(dtype) > bit_width(result) ? dtype : result;
}

std::optional<Precision> precision_of(const Request& request,
                                      std::span<const std::optional<Scalar>> elements) {
  const Signature& signature = request.op.signature;
  int first = -1;
  Scalar common = f32;
  bool are_alike = true;
  int unlike = -1;  // An input of integers where the first has floats, or the reverse.
  for (int index = 0; index < std::ssize(elements); ++index) {
    if (!elements[index] || !is_operand(signature, signature.declarations[index])) continue;
    common = common_result_type(first < 0 ? *elements[index] : common, *elements[index]);
    if (first < 0) first = index;
    are_alike = are_alike && elements[index] == elements[first];
    if (is_float(*elements[index]) != is_float(*elements[first])) unlike = index;
  }
  if (first < 0) {
    if (request.dtype)
      throw Error(fmt::format("\"{}\" has no input for `dtype` to convert.", request.op.name));
    return std::nullopt;
  }
  const std::vector<Scalar>& choices = signature.dtypes.front().choices;
  const auto is_choice = [&](Scalar type) { return std::ranges::count(choices, type) > 0; };
  if (request.dtype) {
    require_dtype("dtype", *request.dtype, choices);
    // A boolean mask beside floats would be taken for zeros and ones.
    if (unlike >= 0) require_dtype(signature.declarations[unlike].name, *elements[unlike], *elements[first]);
    const Scalar dtype = *request.dtype;
    // Attention reads fp8, and writes bf16.
    const Declaration& output = signature.declarations.at(first_of(signature, Kind::output));
    const bool is_written = !is_operand(signature, output) || can_hold(signature, output, dtype);
    const Scalar written = is_written ? dtype : signature.find_dtype(output.dtype)->choices.front();
    return Precision{dtype, written, is_float(dtype) ? asked_result_type(dtype, common) : dtype};
  }
  const Scalar own = *elements[first];
  if (is_choice(own)) return std::nullopt;
  // bf16 holds every value of each fp8.
  if (is_fp8(own) && are_alike && is_choice(bf16)) return Precision{bf16, bf16, bf16};
  try {
    require_dtype(signature.declarations[first].name, own, choices);
  } catch (const Error& error) {
    throw Error(
        fmt::format("{}\n  To have the inputs rounded, pass `dtype=\"{}\"`.", error.what(),
                    name_of(std::ranges::max(choices, {}, [](Scalar one) { return bit_width(one); }))));
  }
  return std::nullopt;
}

Call call_with_attributes(const Request& request) {
  Call call(request.op);
  for (int index = 0; const Declaration& declaration : request.op.signature.declarations) {
    if (request.given[index].is_valid() && !declaration.is_tensor())
      call.set(index, to_attribute(declaration, request.given[index]));
    ++index;
  }
  return call;
}

nb::object to_object(const AttributeValue& value) {
  if (const auto* flag = std::get_if<bool>(&value)) return nb::bool_(*flag);
  if (const auto* integer = std::get_if<std::int64_t>(&value)) return nb::int_(*integer);
  if (const auto* real = std::get_if<double>(&value)) return nb::float_(*real);
  if (const auto* choice = std::get_if<std::string>(&value)) return nb::cast(*choice);
  return nb::none();
}

OperatorCall::OperatorCall(const Request& request)
    : request_(request),
      declarations_(request.op.signature.declarations),
      arrays_(arrays_of(request)),
      call_(call_with_attributes(request)),
      given_(declarations_.size()) {
  bool has_output = false;
  for (std::size_t index = 0; index < given_.size(); ++index) {
    const Declaration& declaration = declarations_[index];
    const nb::handle object = request.given[index];
    if (!object.is_valid() || !declaration.is_tensor()) continue;
    given_[index] = declaration.is_output() ? arrays_.read_output(object, declaration.name)
                                            : arrays_.read(object, declaration.name);
    has_output = has_output || declaration.is_output();
  }
  if (has_output) refuse_overlaps();
}

// A plan applies the same rule, but sees only the copies of host arrays, and one batch of many at a time.
void OperatorCall::refuse_overlaps() const {
  for (std::size_t index = 0; index < given_.size(); ++index) {
    if (!given_[index] || !declarations_[index].is_output()) continue;
    const StridedMemory written = given_[index]->memory();
    const auto quoted = [&](std::size_t argument) { return '"' + declarations_[argument].name + '"'; };
    check_output(quoted(index), written);
    for (std::size_t other = 0; other < given_.size(); ++other) {
      if (other == index || !given_[other]) continue;
      const bool is_allowed =
          std::ranges::count(declarations_[index].in_place_inputs, declarations_[other].name) > 0;
      check_output(quoted(index), written, quoted(other), given_[other]->memory(),
                   is_allowed ? InPlace::allowed : InPlace::refused);
    }
  }
}

Tensor OperatorCall::operand(const Array& array, Scalar element, Strides needed) {
  if (!request_.dtype || is_float(array.element) || (element != f32 && element != f64) ||
      !arrays_.is_on_host())
    return arrays_.input(array, element, needed);
  const nb::object rounding = nb::module_::import_("wavesmith._host_values").attr("rounded_integers");
  const Array rounded = arrays_.read_fresh(rounding(array.object, byte_size(element)), array.name);
  const GilReleased released;
  return upload_converted(arrays_.device(), rounded, element, needed);
}

Strides OperatorCall::strides_for(int index, const Array& array) const {
  const Declaration& declaration = declarations_[index];
  const bool needs_copy = declaration.merges_leading_axes && !can_merge_leading_axes(declaration, array);
  return needs_copy ? Strides::dense : declaration.strides;
}

Tensor OperatorCall::with_leading_axes_merged(int index, Tensor tensor) {
  const Declaration& declaration = declarations_[index];
  if (!declaration.merges_leading_axes) return tensor;
  const int rank = std::max(leading_rank(declaration, tensor.extents.size()), 0);
  const std::span leading(tensor.extents.data(), rank);
  if (!leading_axes_) leading_axes_.emplace(leading.begin(), leading.end());
  // Merging would hide the difference between (2, 3) and (3, 2) from the signature.
  if ((rank > 1 || leading_axes_->size() > 1) && !std::ranges::equal(leading, *leading_axes_)) {
    throw Error(fmt::format("axis \"{0}\" of \"{1}\" must be ({2}), and it is ({3}).\n  \"{1}\" is {4}.",
                            declaration.axes.front().name, declaration.name, fmt::join(*leading_axes_, ", "),
                            fmt::join(leading, ", "), declaration.axes_text()));
  }
  for (int left = rank; left > 1; --left) {
    if (!can_merge(tensor, 0)) {
      throw Error(
          fmt::format("the leading axes of \"{}\" must have one stride between them, and it has extents "
                      "({}) and strides ({}).\n  Give a contiguous array.",
                      declaration.name, fmt::join(given_[index]->extents, ", "),
                      fmt::join(given_[index]->strides, ", ")));
    }
    merge_axes(tensor, 0);
  }
  return tensor;
}

void OperatorCall::set_input(int index, const std::optional<Precision>& precision) {
  Array& array = *given_[index];
  if (takes_scalar(declarations_[index]) && array.rank() == 0) array.extents = array.strides = {1};
  const Strides needed = strides_for(index, array);
  if (needed != declarations_[index].strides && !arrays_.is_on_host())
    array = arrays_.contiguous_on_gpu(array);
  const bool is_converted = precision && is_operand(request_.op.signature, declarations_[index]);
  call_.set(index, with_leading_axes_merged(
                       index, operand(array, is_converted ? precision->operands : array.element, needed)));
}

Array OperatorCall::new_output(int index, const Sizes& extents, const Precision& precision,
                               const Sizes& strides) {
  const Scalar element = arrays_.is_on_host() ? precision.result : precision.written;
  return call_.keeps_content_of(index) ? arrays_.create_zeros(extents, element)
                                       : arrays_.create(extents, element, strides);
}

nb::object OperatorCall::run(const Sizes& strides) {
  const Signature& signature = request_.op.signature;
  const int count = static_cast<int>(given_.size());
  std::vector<std::optional<Scalar>> elements(count);
  for (int index = 0; index < count; ++index) {
    if (given_[index] && !declarations_[index].is_output()) elements[index] = given_[index]->element;
  }
  const std::optional<Precision> precision = precision_of(request_, elements);
  for (int index = 0; index < count; ++index) {
    if (elements[index]) set_input(index, precision);
  }

  // The given outputs come first, since they may decide an axis or a type of the others.
  const int first_output = first_of(signature, Kind::output);
  std::vector<std::pair<int, Scalar>> results;
  for (const bool is_given : {true, false}) {
    for (int index = first_output; index < count; ++index) {
      const Declaration& output = declarations_[index];
      const bool is_result =
          request_.is_returned[index] || output.presence == Declaration::Presence::required;
      if (!output.is_output() || (request_.given[index].is_valid() != is_given) || !(is_given || is_result))
        continue;
      const std::optional<Scalar> asked = index == first_output ? request_.out_dtype : std::nullopt;
      const Scalar own = is_given ? given_[index]->element : asked.value_or(call_.dtype(index));
      if (asked) require_dtype(output.name, own, *asked);
      Precision types{own, own, own};
      if (precision && is_operand(signature, output)) {
        // An output with a dtype variable of its own need not have the operands' type.
        const bool is_free =
            output.dtype != signature.dtypes.front().name && can_hold(signature, output, own);
        if (!is_free || !(is_given || asked)) types.written = precision->written;
        if (!is_given && !asked) types.result = precision->result;
        // The copy to the host converts, but must neither narrow the result nor round what is kept.
        if (is_given && (common_result_type(own, types.written) != own || call_.keeps_content_of(index)))
          types.written = own;
      }
      if (!is_given) {
        Sizes extents = call_.output_extents(index);
        if (output.merges_leading_axes && leading_axes_ && leading_axes_->size() > 1) {
          extents.erase(extents.begin());
          extents.insert(extents.begin(), leading_axes_->begin(), leading_axes_->end());
        }
        Sizes layout = index == first_output ? strides : Sizes();
        if (layout.empty() && follows_channels_last(declarations_, given_, output))
          layout = channels_last_strides(extents);
        given_[index] = new_output(index, extents, types, layout);
      }
      const Array& array = *given_[index];
      call_.set(index, with_leading_axes_merged(
                           index, arrays_.output(array, types.written, strides_for(index, array),
                                                 call_.keeps_content_of(index))));
      if (is_result) results.emplace_back(index, types.result);
    }
  }
  launch(call_);
  finish();

  if (results.size() == 1) return finished(*given_[results[0].first], results[0].second);
  std::ranges::sort(results);
  nb::list list;
  for (const auto& [index, element] : results) list.append(finished(*given_[index], element));
  return nb::tuple(list);
}

void run_cached(ArrayCall& arrays, const Call& call, const Settings& pinned) {
  const auto allocate_workspace = [&](std::int64_t bytes) {
    const GilHeld held;
    return arrays.borrow_workspace(bytes);
  };
  const GilReleased released;
  PlanCache::shared().run(arrays.device(), call, {arrays.stream(), allocate_workspace, pinned});
}

void OperatorCall::launch(const Call& call) {
  if (request_.action) {
    const GilReleased released;
    return request_.action(arrays_.device(), call);
  }
  bool has_work = false;
  for (int index = 0; index < std::ssize(declarations_) && !has_work; ++index)
    has_work = declarations_[index].is_output() && call.has(index) && !call.given_tensor(index)->is_empty();
  if (!has_work) return call.check();  // There is no need to compile.
  ++launches_;
  run_cached(arrays_, call, request_.configuration);
}

void OperatorCall::finish() {
  if (!request_.action) arrays_.finish();
}

nb::object OperatorCall::finished(const Array& output, Scalar element) {
  if (output.element == element || request_.action) return output.object;
  return arrays_.converted_on_gpu(output, element).object;
}

}  // namespace wavesmith::python
