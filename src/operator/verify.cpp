#include "wavesmith/operator/verify.hpp"

#include <cmath>
#include <cstring>

#include "operator/scratch_copies.hpp"
#include "support/fail.hpp"
#include "wavesmith/runtime/overlap.hpp"
#include "wavesmith/support/interrupt.hpp"

namespace wavesmith {
namespace {

bool agrees(double found, const Expected& expected, Scalar element) {
  if (!std::isfinite(found) && expected.may_be_non_finite) return true;
  if (std::isnan(expected.value)) return std::isnan(found);
  if (std::isinf(expected.value)) return found == expected.value;
  if (!is_float(element)) return std::abs(found - expected.value) <= expected.error;
  // Rounding keeps order, so this allows for the type's precision, its subnormals and its overflow alike.
  const auto rounded = [&](long double value) {
    return decode(element, encode(element, static_cast<double>(value)));
  };
  return rounded(expected.value - expected.error) <= found &&
         found <= rounded(expected.value + expected.error);
}

std::int64_t count_of(const Tensor& tensor) {
  std::int64_t count = tensor.is_empty() ? 0 : 1;
  for (const std::int64_t extent : tensor.extents) count *= extent;
  return count;
}

// From the tensor's lowest element to its highest.
Buffer reached_memory(const Tensor& tensor) {
  const detail::Reach reach(tensor, "the tensor");
  return tensor.buffer.slice(reach.first, reach.count);
}

bool lies_among_others(const Call& call, int index) {
  const Buffer own = reached_memory(*call.given_tensor(index));
  for (int other = 0; other < std::ssize(call.signature().declarations); ++other) {
    const Tensor* tensor = other != index ? call.given_tensor(other) : nullptr;
    if (tensor != nullptr && !tensor->is_empty() &&
        may_overlap(StridedMemory::of(own), StridedMemory::of(reached_memory(*tensor))))
      return true;
  }
  return false;
}

// The reference compares only a sample of a large output. No kernel makes a NaN with every bit set.
void require_all_written(const std::string& name, const HostTensor& output) {
  const std::size_t size = byte_size(output.element);
  if (!is_float(output.element) || size == 1) return;
  const std::vector<std::byte>& bytes = *output.bytes;
  const auto is_set = [](std::byte one) { return one == std::byte{0xFF}; };
  for (std::size_t start = 0; start < bytes.size(); start += size) {
    if (std::ranges::all_of(std::span(bytes).subspan(start, size), is_set))
      throw Error(fmt::format("element {} of \"{}\" was never written.", start / size, name),
                  Error::Kind::fault);
  }
}

}  // namespace

HostTensor HostTensor::download(const Tensor& tensor) {
  HostTensor host{.element = tensor.buffer.element(), .extents = tensor.extents, .strides = tensor.strides};
  if (tensor.is_empty()) return host;
  const detail::Reach reach(tensor, "the tensor");
  const Buffer part = tensor.buffer.slice(reach.first, reach.count);
  std::vector<std::byte> bytes(part.bytes());
  part.read(bytes);
  host.bytes = std::make_shared<const std::vector<std::byte>>(std::move(bytes));
  host.offset = tensor.offset - reach.first;
  return host;
}

double HostTensor::at(std::span<const std::int64_t> index) const {
  bool is_inside = index.size() == extents.size() && strides.size() == extents.size();
  std::int64_t place = offset;
  for (std::size_t axis = 0; is_inside && axis < index.size(); ++axis) {
    is_inside = index[axis] >= 0 && index[axis] < extents[axis];
    if (is_inside) place += index[axis] * strides[axis];
  }
  const int size = byte_size(element);
  if (!is_inside || !bytes || place < 0 || place >= std::ssize(*bytes) / size)
    fail("an array with extents ({}) has no element ({}).", joined(extents), joined(index));
  std::uint64_t bits = 0;
  std::memcpy(&bits, bytes->data() + place * size, size);
  return decode(element, bits);
}

std::vector<double> HostTensor::row(std::initializer_list<std::int64_t> index) const {
  std::vector<std::int64_t> whole = index;
  std::int64_t& column = whole.emplace_back(0);
  std::vector<double> values(extents.empty() ? 0 : extents.back());
  for (; column < std::ssize(values); ++column) values[column] = at(whole);
  return values;
}

HostTensor HostTensor::transposed() const {
  const Tensor swapped = Tensor{{}, extents, strides}.transposed();
  return {bytes, element, swapped.extents, swapped.strides, offset};
}

std::string Mismatch::to_string() const {
  return fmt::format("element ({}) of \"{}\" is {}, and should be {} within {:.3g}", joined(index), output,
                     found, exact, bound);
}

const HostTensor& Comparison::input(std::string_view name) const {
  if (const auto found = before_.find(name); found != before_.end()) return found->second;
  fail(
      "the reference reads \"{}\", which is neither an input of this call nor an output that keeps its "
      "content.",
      name);
}

void Comparison::expect(std::string_view output, std::span<const std::int64_t> index,
                        const Expected& expected) {
  const auto tensor = after_.find(output);
  if (tensor == after_.end())
    fail("the reference expects \"{}\", which is not an output of this call.", output);
  if (++result_.compared % 4096 == 0) heed_interrupt();
  compared_outputs_.insert(&tensor->second);
  const double found = tensor->second.at(index);
  if (std::isfinite(expected.value)) {
    const auto error = static_cast<double>(std::abs(found - expected.value));
    result_.largest_error = std::max(result_.largest_error, std::isnan(error) ? HUGE_VAL : error);
  }
  if (agrees(found, expected, tensor->second.element) || result_.wrong++ > 0) return;
  result_.first_wrong = {std::string(output),
                         {index.begin(), index.end()},
                         found,
                         static_cast<double>(expected.value),
                         static_cast<double>(expected.error)};
}

std::vector<std::vector<std::int64_t>> Comparison::choose(const std::vector<std::int64_t>& extents,
                                                          double cost_of_each) const {
  std::vector<std::int64_t> counts = extents;
  const auto cost = [&] {
    double total = cost_of_each;
    for (const std::int64_t count : counts) total *= static_cast<double>(count);
    return total;
  };
  while (!counts.empty() && cost() > budget_ && std::ranges::max(counts) > 2) {
    std::int64_t& largest = *std::ranges::max_element(counts);
    largest -= ceil_div(largest, 7);  // Not a half, or the choice would fall in step with the tiles.
  }
  if (cost() == 0 && std::ranges::count(counts, 0) > 0) std::ranges::fill(counts, 0);
  std::vector<std::vector<std::int64_t>> chosen;
  for (std::size_t axis = 0; axis < extents.size(); ++axis) {
    std::vector<std::int64_t>& indices = chosen.emplace_back(counts[axis]);
    for (std::int64_t i = 1; i < counts[axis]; ++i)
      indices[i] = static_cast<std::int64_t>(__int128{i} * (extents[axis] - 1) / (counts[axis] - 1));
  }
  return chosen;
}

Verification verify(const Device& device, const Call& call, const std::function<void()>& run,
                    const VerifyOptions& options) {
  const Operator& op = call.op();
  if (!op.reference.compute) fail("the operator \"{}\" has no reference.", op.name);
  call.check();
  Comparison comparison(device, options.budget);
  const std::vector<Declaration>& declarations = op.signature.declarations;
  for (int index = 0; index < std::ssize(declarations); ++index) {
    const Declaration& declaration = declarations[index];
    if (call.given_tensor(index) != nullptr && (!declaration.is_output() || call.keeps_content_of(index)))
      comparison.before_[declaration.name] = HostTensor::download(call.tensor(declaration.name));
  }
  // An earlier run's results must not pass for this one's.
  std::vector<std::string> spoilt;
  std::vector<std::string> constant;
  for (int index = 0; index < std::ssize(declarations); ++index) {
    const Tensor* tensor = call.given_tensor(index);
    if (tensor == nullptr || tensor->is_empty() || lies_among_others(call, index)) continue;
    if (!declarations[index].is_output()) {
      constant.push_back(declarations[index].name);
    } else if (!call.keeps_content_of(index) && reached_memory(*tensor).size() == count_of(*tensor)) {
      device.wrap_stream().fill(reached_memory(*tensor), 0xFF);
      spoilt.push_back(declarations[index].name);
    }
  }
  device.synchronize();
  run();
  device.synchronize();
  for (const std::string& name : constant) {
    if (*HostTensor::download(call.tensor(name)).bytes != *comparison.input(name).bytes)
      throw Error(fmt::format("the run has changed \"{}\", which is an input.", name), Error::Kind::fault);
  }
  std::int64_t elements = 0;
  for (const Declaration& declaration : declarations) {
    if (!declaration.is_output() || !call.has(declaration.name)) continue;
    const Tensor output = call.tensor(declaration.name);
    comparison.after_[declaration.name] = HostTensor::download(output);
    elements += count_of(output);
  }
  if (elements == 0) return {};
  op.reference.compute(call, comparison);
  Verification result = comparison.result_;
  result.elements = elements;
  if (result.compared == 0)
    fail("the reference of \"{}\" compared none of the {} elements.", op.name, elements);
  for (const auto& [name, output] : comparison.after_) {
    if (output.bytes && !comparison.before_.contains(name) && !comparison.compared_outputs_.contains(&output))
      fail("the reference of \"{}\" compared nothing of \"{}\".", op.name, name);
  }
  for (const std::string& name : spoilt) {
    if (result.wrong == 0 && result.compared < elements) require_all_written(name, comparison.after_[name]);
  }
  if (options.originals.empty()) return result;

  for (const auto& [name, original] : options.originals) {
    if (original.extents != comparison.input(name).extents)
      fail("the original of \"{}\" must have the extents ({}).", name,
           joined(comparison.input(name).extents));
    comparison.before_[name] = original;
  }
  comparison.result_ = {};
  op.reference.compute(call, comparison);
  result.largest_error = comparison.result_.largest_error;
  return result;
}

}  // namespace wavesmith
