#include "wavesmith/operator/verify.hpp"

#include <cmath>
#include <cstring>

#include "operator/scratch_copies.hpp"
#include "support/fail.hpp"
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
  run();
  device.synchronize();
  std::int64_t elements = 0;
  for (const Declaration& declaration : declarations) {
    if (!declaration.is_output() || !call.has(declaration.name)) continue;
    const Tensor output = call.tensor(declaration.name);
    comparison.after_[declaration.name] = HostTensor::download(output);
    std::int64_t count = output.is_empty() ? 0 : 1;
    for (const std::int64_t extent : output.extents) count *= extent;
    elements += count;
  }
  if (elements == 0) return {};
  op.reference.compute(call, comparison);
  Verification result = comparison.result_;
  result.elements = elements;
  if (result.compared == 0)
    fail("the reference of \"{}\" compared none of the {} elements.", op.name, elements);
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
