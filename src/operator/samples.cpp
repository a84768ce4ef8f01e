#include "wavesmith/operator/samples.hpp"

#include <cmath>
#include <ranges>

#include "operator/interface.hpp"
#include "operator/viewed_input.hpp"
#include "runtime/bundle/formula.hpp"
#include "support/fail.hpp"
#include "wavesmith/operator/output_layout.hpp"
#include "wavesmith/support/interrupt.hpp"

namespace wavesmith {

std::optional<int> detail::viewed_input(const Call& call, int index) {
  const std::vector<Declaration>& declarations = call.signature().declarations;
  const Tensor& part = *call.given_tensor(index);
  for (int other = index - 1; other >= 0 && !declarations[index].is_output() && part.extents.size() > 1;
       --other) {
    const Tensor* whole = call.given_tensor(other);
    if (whole != nullptr && !declarations[other].is_output() && call.dtype(other) == call.dtype(index) &&
        whole->strides == part.strides && part.extents.back() < whole->extents.back() &&
        std::equal(part.extents.begin(), part.extents.end() - 1, whole->extents.begin()))
      return other;
  }
  return std::nullopt;
}

namespace {

class SampleReader {
 public:
  SampleReader(const Operator& op, const Target& target, const Settings& settings)
      : signature_(op.signature),
        target_(target),
        settings_(op.reference.defaults.with(settings)),
        axes_(signature_.free_axes()),
        call_(op) {}

  Call read() {
    require_known_names();
    // Sizes may depend on which tensors there are, and a type on another's, so all are declared first.
    for (const Declaration& declaration : signature_.declarations) {
      const std::string* text = settings_.find(declaration.name);
      if (declaration.is_tensor()) {
        declare(declaration, text);
      } else if (text != nullptr) {
        call_.set(Settings::parse(declaration.name + "=" + *text));
      }
    }
    for (const std::string& axis : axes_) formulas_.define(axis, std::to_string(size_of(axis)), scope_);
    for (const auto& [name, formula] : signature_.definitions)
      formulas_.define(name, detail::with_constants(formula, call_), scope_);
    const std::vector<std::string> transposed = transposed_tensors();
    const std::vector<std::string> broadcast = broadcast_axes();
    for (const Declaration& declaration : signature_.declarations) {
      if (declaration.is_tensor() && call_.has(declaration.name))
        shape(declaration, std::ranges::count(transposed, declaration.name) > 0, broadcast);
    }
    declare_channels_last();
    declare_view();
    call_.check();
    return call_;
  }

 private:
  void require_known_names() const {
    std::vector<std::string_view> names(axes_.begin(), axes_.end());
    for (const DTypeVariable& variable : signature_.dtypes) names.emplace_back(variable.name);
    for (const Declaration& declaration : signature_.declarations) {
      if (declaration.presence != Declaration::Presence::required &&
          declaration.kind != Declaration::Kind::code)
        names.emplace_back(declaration.name);
    }
    names.emplace_back("transposed");
    names.emplace_back("channels_last");
    names.emplace_back("broadcast");
    names.emplace_back("view");
    settings_.require_names(names);
  }

  [[nodiscard]] Scalar type_named(const std::string& name) const {
    return name == "fp8" ? target_.native_e4m3 : scalar_named(name);
  }

  void declare(const Declaration& tensor, const std::string* text) {
    if (tensor.presence != Declaration::Presence::required && (text == nullptr || *text == "0")) return;
    if (text == nullptr || *text == "1") text = settings_.find(tensor.dtype);
    call_.declare(tensor.name, text != nullptr ? type_named(*text) : call_.dtype(tensor.name));
  }

  // An axis of absent tensors alone needs no size.
  [[nodiscard]] std::int64_t size_of(const std::string& axis) const {
    std::string name = axis;
    for (std::size_t step = 0; step < axes_.size(); ++step) {
      const std::string* text = settings_.find(name);
      if (text == nullptr || std::ranges::count(axes_, *text) == 0) break;
      name = *text;
    }
    if (settings_.find(name) != nullptr) {
      const auto size = settings_.get<std::int64_t>(name);
      if (size < 0) fail("the axis \"{}\" cannot be {}.", name, size);
      return size;
    }
    for (const Declaration& declaration : signature_.declarations) {
      const auto is_this = [&](const NamedAxis& one) { return one.name == axis && one.formula.empty(); };
      if (std::ranges::any_of(declaration.axes, is_this) && call_.has(declaration.name))
        fail("the size of the axis \"{0}\" is missing.\n  Give it as {0}=SIZE.", name);
    }
    return 0;
  }

  [[nodiscard]] std::vector<std::string> list_named(std::string_view setting) const {
    std::vector<std::string> names;
    if (const std::string* list = settings_.find(setting)) {
      for (const auto part : *list | std::views::split(',')) names.emplace_back(part.begin(), part.end());
    }
    return names;
  }

  [[nodiscard]] std::vector<std::string> transposed_tensors() const {
    std::vector<std::string> names = list_named("transposed");
    for (const std::string& name : names) {
      const Declaration& tensor = signature_.declarations[signature_.index_of(name)];
      if (tensor.axes.size() < 2 || tensor.strides != Declaration::Strides::any)
        fail("\"{}\" cannot be transposed.", name);
    }
    return names;
  }

  void declare_channels_last() {
    for (const std::string& name : list_named("channels_last")) {
      if (name == "none") continue;
      const Declaration& tensor = signature_.declarations[signature_.index_of(name)];
      if (!is_image(tensor)) fail("\"{}\" cannot be channels-last.", name);
      const std::vector<std::int64_t> extents = call_.tensor(name).extents;
      call_.declare(name, call_.dtype(name), extents, channels_last_strides(extents));
    }
  }

  void declare_view() {
    const std::vector<std::string> names = list_named("view");
    if (names.empty()) return;
    if (names.size() != 2) fail("\"view\" takes two inputs, as in view=v,k.");
    Tensor part = call_.tensor(names[0]);
    part.strides = call_.tensor(names[1]).strides;
    call_.declare(names[0], call_.dtype(names[0]), part.extents, part.strides);
    if (detail::viewed_input(call_, signature_.index_of(names[0])) != signature_.index_of(names[1]))
      fail("\"{}\" cannot be a view of the first columns of \"{}\".", names[0], names[1]);
  }

  [[nodiscard]] std::vector<std::string> broadcast_axes() const {
    std::vector<std::string> names = list_named("broadcast");
    for (const std::string& name : names) {
      const auto is_this = [&](const NamedAxis& axis) { return axis.name == name && axis.may_be_one; };
      const auto has_it = [&](const Declaration& tensor) {
        return std::ranges::any_of(tensor.axes, is_this) && call_.has(tensor.name);
      };
      if (std::ranges::none_of(signature_.declarations, has_it))
        fail("no tensor of this call can be broadcast along \"{}\".", name);
    }
    return names;
  }

  void shape(const Declaration& tensor, bool is_transposed, const std::vector<std::string>& broadcast) {
    std::vector<std::int64_t> extents;
    for (const NamedAxis& axis : tensor.axes) {
      const detail::Formulas::Id size = formulas_.parse(detail::size_of(axis, call_), scope_);
      const bool is_broadcast = axis.may_be_one && std::ranges::count(broadcast, axis.name) > 0;
      extents.push_back(is_broadcast ? 1 : detail::Formulas::Evaluation(formulas_, {})(size));
    }
    if (is_transposed) std::swap(extents.rbegin()[0], extents.rbegin()[1]);
    Tensor layout = Tensor::dense({}, extents);
    if (is_transposed) layout = layout.transposed();
    call_.declare(tensor.name, call_.dtype(tensor.name), layout.extents, layout.strides);
  }

  const Signature& signature_;
  const Target& target_;
  Settings settings_;
  std::vector<std::string> axes_;
  Call call_;
  detail::Formulas formulas_{{}};
  detail::Formulas::Scope scope_;
};

// Of a tensor whose strides are not negative.
std::int64_t span_of(const Tensor& layout, std::string_view name) {
  if (layout.is_empty()) return 0;
  std::int64_t span = 1;
  for (std::size_t axis = 0; axis < layout.extents.size(); ++axis) {
    std::int64_t step = 0;
    if (layout.strides[axis] < 0 ||
        __builtin_mul_overflow(layout.extents[axis] - 1, layout.strides[axis], &step) ||
        __builtin_add_overflow(span, step, &span))
      fail("\"{}\" cannot be given memory with strides ({}).", name, joined(layout.strides));
  }
  return span;
}

// Making a large input number by number would take longer than any benchmark. The period is a prime, so no
// two rows of a usual matrix are alike.
void fill_with_normal_numbers(const Buffer& buffer, std::mt19937_64& random) {
  constexpr std::int64_t period = 262139;
  constexpr std::int64_t periods_in_a_write = 64;
  std::vector<double> values(std::min(buffer.size(), period));
  std::ranges::generate(
      values, [&, normal = std::normal_distribution<double>()]() mutable { return normal(random); });
  // Some chips' matrix instructions flush f16's subnormals, which the references do not.
  if (buffer.element() == f16)
    std::ranges::replace_if(values, [](double value) { return std::abs(value) < 0x1p-14; }, 0);
  const std::vector<std::byte> once = encode(buffer.element(), values);
  std::vector<std::byte> bytes;
  for (std::int64_t i = 0; i < periods_in_a_write && std::ssize(bytes) < buffer.bytes(); ++i)
    bytes.insert(bytes.end(), once.begin(), once.end());
  for (std::int64_t first = 0; first < buffer.size(); first += period * periods_in_a_write) {
    heed_interrupt();
    const Buffer part = buffer.slice(first, std::min(buffer.size() - first, period * periods_in_a_write));
    part.write(std::span(bytes).first(part.bytes()));
  }
}

void write_row_major(const Tensor& to, const std::vector<double>& values, std::string_view name) {
  std::int64_t count = 1;
  for (const std::int64_t extent : to.extents) count *= extent;
  if (std::ssize(values) != count)
    fail("the reference made {} elements for \"{}\", which has {}.", values.size(), name, count);
  std::vector<double> placed(to.buffer.size());
  for (std::int64_t i = 0; i < count; ++i) {
    std::int64_t place = 0;
    std::int64_t rest = i;
    for (std::size_t axis = to.extents.size(); axis-- > 0; rest /= to.extents[axis])
      place += rest % to.extents[axis] * to.strides[axis];
    placed[place] = values[i];
  }
  to.buffer.write(encode(to.buffer.element(), placed));
}

}  // namespace

Call sample_call(const Operator& op, const Target& target, const Settings& settings) {
  return SampleReader(op, target, settings).read();
}

std::vector<Settings> samples_for(const Operator& op, const Target& target) {
  std::vector<Settings> samples;
  for (const Sample& sample : op.reference.samples) {
    if (std::ranges::all_of(sample.needs, [&](Feature feature) { return target.has(feature); }))
      samples.push_back(sample.settings);
  }
  return samples;
}

std::vector<std::string> shape_axes(const Operator& op) {
  return op.reference.shape.empty() ? op.signature.free_axes() : op.reference.shape;
}

Call with_sample_data(const Device& device, Call call, int seed) {
  call.declare_outputs().check();
  const Reference& reference = call.op().reference;
  std::mt19937_64 random(seed);
  const auto generate = [&](std::string_view input) {
    if (reference.generate_for) return reference.generate_for(device.target(), call, input, random);
    return reference.generate ? reference.generate(call, input, random) : std::nullopt;
  };
  for (int index = 0; index < std::ssize(call.signature().declarations); ++index) {
    const Declaration& declaration = call.signature().declarations[index];
    if (call.given_tensor(index) == nullptr || !call.given_tensor(index)->buffer.is_null()) continue;
    Tensor tensor = *call.given_tensor(index);
    if (const std::optional<int> whole = detail::viewed_input(call, index)) {
      tensor.buffer = call.given_tensor(*whole)->buffer;
      tensor.offset = call.given_tensor(*whole)->offset;
      call.set(index, std::move(tensor));
      continue;
    }
    tensor.offset = 0;
    tensor.buffer = device.allocate(call.dtype(index), span_of(tensor, declaration.name));
    const bool is_read = !declaration.is_output() || call.keeps_content_of(index);
    if (const auto values = is_read ? generate(declaration.name) : std::nullopt) {
      write_row_major(tensor, *values, declaration.name);
    } else if (is_read && is_float(call.dtype(index))) {
      fill_with_normal_numbers(tensor.buffer, random);
    } else {
      // Only FNUZ has another NaN than all ones.
      const bool is_fnuz = call.dtype(index) == e4m3fnuz || call.dtype(index) == e5m2fnuz;
      device.wrap_stream().fill(tensor.buffer, is_read ? 0 : is_fnuz ? 0x80 : 0xFF);
    }
    call.set(index, std::move(tensor));
  }
  device.synchronize();
  return call;
}

double flops_of(const Call& call) { return call.op().reference.flops ? call.op().reference.flops(call) : 0; }

double bytes_of(const Call& call) {
  if (call.op().reference.bytes) return call.op().reference.bytes(call);
  double total = 0;
  for (int index = 0; index < std::ssize(call.signature().declarations); ++index) {
    const Tensor* tensor = call.given_tensor(index);
    if (tensor == nullptr) continue;
    double bytes = byte_size(call.dtype(index));
    for (const std::int64_t extent : tensor->extents) bytes *= static_cast<double>(extent);
    total += bytes;
  }
  return total;
}

}  // namespace wavesmith
