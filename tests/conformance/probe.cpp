#include "conformance/probe.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <sstream>

namespace wavesmith::test {
namespace {

constexpr std::size_t array_alignment = 256;

void append(std::vector<std::uint8_t>& memory, Scalar type, const std::vector<Bits>& elements) {
  for (const Bits bits : elements) {
    for (int byte = 0; byte < byte_size(type); ++byte) memory.push_back(bits >> (8 * byte));
  }
  // The gap is compared too, which shows a write past the end.
  memory.resize((memory.size() / array_alignment + 2) * array_alignment, 0xA5);
}

bool agree(Scalar type, Bits a, Bits b, Bits ulps) {
  if (is_float(type) && (std::isnan(decode(type, a)) || std::isnan(decode(type, b)))) {
    return std::isnan(decode(type, a)) && std::isnan(decode(type, b));
  }
  return std::max(a, b) - std::min(a, b) <= ulps;
}

}  // namespace

Probe::Probe(const Recipe& recipe, const Target& target)
    : b(recipe.name, target, recipe.options),
      random(recipe.name.size()),
      blocks_(recipe.blocks),
      arena_(b.param("arena", pointer_to(u8))) {
  const Value block = (b.block_id(2) * blocks_.y + b.block_id(1)) * blocks_.x + b.block_id(0);
  thread = block * recipe.options.threads + b.thread_id();
  recipe.write(*this);
  std::ranges::sort(expected_.lines);
  kernel_ = b.finish();
}

int Probe::threads() const {
  return static_cast<int>(blocks_.x * blocks_.y * blocks_.z) * b.options().threads;
}

std::vector<Bits> Probe::random_bits(Scalar type, int count) {
  std::vector<Bits> bits(count);
  for (Bits& element : bits) element = random() >> (64 - bit_width(type));
  return bits;
}

std::vector<double> Probe::small_integers(int count) {
  std::vector<double> numbers(count);
  for (double& number : numbers) number = static_cast<double>(random() % 7) - 3;
  return numbers;
}

Value Probe::array(const std::string& label, Scalar type, const std::vector<Bits>& before,
                   const std::vector<Bits>& after) {
  regions_.push_back({label, type, initial_.size(), before.size()});
  append(initial_, type, before);
  append(expected_.memory, type, after);
  return bitcast(arena_ + regions_.back().offset, pointer_to(type));
}

Value Probe::input(Scalar type, const std::vector<Bits>& content) {
  return array("an input", type, content, content);
}

Value Probe::output(const std::string& label, Scalar type, const std::vector<Bits>& after) {
  // All bits set are a NaN in most float formats, and would pass for an expected one.
  std::vector<Bits> before(after.size(), ~Bits{0});
  for (std::size_t i = 0; i < after.size(); ++i) {
    if (is_float(type) && std::isnan(decode(type, after[i]))) before[i] = 1;
  }
  return array(label, type, before, after);
}

TensorParam Probe::tensor(const std::string& label, Scalar type, const std::vector<std::int64_t>& extents,
                          const std::vector<std::int64_t>& strides, const std::vector<Bits>& before,
                          const std::vector<Bits>& after) {
  const auto offset = static_cast<std::int64_t>(initial_.size()) / byte_size(type);
  array(label, type, before, after);
  tensors_.emplace_back(type, Tensor{{}, extents, strides, offset});
  const auto contiguous = static_cast<int>(std::ranges::find(strides, 1) - strides.begin());
  return b.tensor_param(fmt::format("tensor{}", tensors_.size()), {.element = type,
                                                                   .rank = static_cast<int>(extents.size()),
                                                                   .contiguous_axis = contiguous,
                                                                   .alignment = 16});
}

Value Probe::shared_input(Scalar type, const std::vector<Bits>& content) {
  const Value from = input(type, content);
  Value to = b.shared(fmt::format("input{}", regions_.size()), type, std::ssize(content), 1024);
  b.for_range(b.thread_id(), std::ssize(content), b.options().threads,
              [&](const Value& i) { b.store(to + i, b.load(from + i)); });
  if (b.target().has(Feature::tma)) hopper::fence_async_proxy(b);
  b.barrier();
  return to;
}

void Probe::expect_shared(const std::string& label, const Value& pointer, int count, const BitsAt& at) {
  const int block_size = b.options().threads;
  std::vector<Bits> content(static_cast<std::size_t>(threads() / block_size) * count);
  for (int i = 0; i < std::ssize(content); ++i) content[i] = at(i / count, i % count);
  const Value to = output(label, pointer.type().element, content) + thread / block_size * count;
  b.for_range(b.thread_id(), count, block_size,
              [&](const Value& i) { b.store(to + i, b.load(pointer + i)); });
}

std::vector<Bits> Probe::tabulate(int length, const BitsAt& at) const {
  std::vector<Bits> table(static_cast<std::size_t>(threads()) * length);
  for (int i = 0; i < std::ssize(table); ++i) table[i] = at(i / length, i % length);
  return table;
}

Value Probe::load_bits(Type type, const BitsAt& at) {
  if (type.element == i1) return load_bits(vector_of(u8, type.length), at) != 0;
  return b.load(input(type.element, tabulate(type.length, at)) + thread * type.length, type.length);
}

Value Probe::load(Type type, const NumberAt& at) {
  return load_bits(type, [&](int t, int e) { return encode(type.element, at(t, e)); });
}

void Probe::expect_bits(const std::string& label, const Value& value, const BitsAt& at, int ulps) {
  const Type type = value.type();
  if (type.element == i1) return expect_bits(label, cast(value, u8), at);
  b.store(output(label, type.element, tabulate(type.length, at)) + thread * type.length, value);
  regions_.back().per_thread = type.length;
  regions_.back().ulps = ulps;
}

void Probe::expect(const std::string& label, const Value& value, const NumberAt& at, int ulps) {
  expect_bits(label, value, [&](int t, int e) { return encode(value.type().element, at(t, e)); }, ulps);
}

void Probe::expect_line(std::string line) { expected_.lines.push_back(std::move(line)); }

Outcome Probe::run(const std::string& device_name, SimOptions options) const {
  std::stringstream printed;
  const Device device =
      Device::open(device_name, {.sim = options, .print = [&](std::string_view text) { printed << text; }});
  const Buffer memory = device.upload(initial_);
  std::vector<Argument> arguments = {memory};
  for (auto [type, tensor] : tensors_) {
    tensor.buffer = memory.as(type);
    arguments.emplace_back(tensor);
  }
  const Program program = device.load(kernel());
  program.launch({.blocks = blocks_}, std::span<const Argument>(arguments));
  device.synchronize();
  Outcome outcome{memory.download<std::uint8_t>()};
  for (std::string line; std::getline(printed, line);) outcome.lines.push_back(line);
  std::ranges::sort(outcome.lines);
  return outcome;
}

std::string Probe::differences(const Outcome& found, const Outcome& wanted, int bound_factor) const {
  constexpr int most_examples = 4;
  std::string text;
  for (const Region& region : regions_) {
    const std::size_t size = byte_size(region.type);
    const std::size_t with_gap = (region.count * size / array_alignment + 2) * array_alignment / size;
    const auto at = [&](const Outcome& outcome, std::size_t index) {
      Bits bits = 0;
      std::memcpy(&bits, &outcome.memory.at(region.offset + index * size), size);
      return bits;
    };
    int count = 0;
    for (std::size_t i = 0; i < with_gap; ++i) {
      const Bits got = at(found, i);
      const Bits right = at(wanted, i);
      if (agree(region.type, got, right, static_cast<Bits>(region.ulps) * bound_factor)) continue;
      if (++count > most_examples) continue;
      const std::string place =
          region.per_thread > 0
              ? fmt::format("thread {}, element {}", i / region.per_thread, i % region.per_thread)
              : fmt::format("index {}", i);
      text += fmt::format("{}, {}{}: {} ({:#x}), not {} ({:#x})\n", region.label, place,
                          i < region.count ? "" : " (past the end)", decode(region.type, got), got,
                          decode(region.type, right), right);
    }
    if (count > most_examples)
      text += fmt::format("{}: {} of {} differ\n", region.label, count, region.count);
  }
  if (found.lines != wanted.lines) {
    for (const std::string& line : found.lines) text += "printed: " + line + "\n";
    for (const std::string& line : wanted.lines) text += "wanted:  " + line + "\n";
  }
  return text;
}

std::vector<double> multiply_add(const std::vector<double>& a, const std::vector<double>& b,
                                 std::vector<double> c, int n) {
  const std::size_t depth = b.size() / n;
  for (std::size_t i = 0; i < c.size(); ++i) {
    for (std::size_t k = 0; k < depth; ++k) c[i] += a[i / n * depth + k] * b[k * n + i % n];
  }
  return c;
}

}  // namespace wavesmith::test
