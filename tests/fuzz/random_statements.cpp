#include <cmath>
#include <cstring>
#include <utility>

#include "fuzz/generator.hpp"
#include "support/bits.hpp"
#include "support/fail.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/builder/wave.hpp"

namespace wavesmith::test {
namespace {

constexpr int scratch_bytes = 16;

bool is_storable(Scalar element) { return element != i1; }
bool is_arithmetic(Scalar element) { return element != i1 && !is_fp8(element); }
bool is_wide_integer(Scalar element) { return is_integer(element) && bit_width(element) >= 32; }

// Elements from one aligned vector to the next.
int stride_of(Type type) { return static_cast<int>(std::bit_ceil(static_cast<unsigned>(type.length))); }

}  // namespace

Generator::Generator(const Target& target, std::uint64_t seed, RandomKernel& made)
    : random_(seed),
      made_(made),
      target_(target),
      threads_(one_of({64, 64, 128, 128, 128, 192, 100})),
      b_(fmt::format("random_{}", seed), target, {.threads = threads_}) {}

void Generator::generate() {
  const SourceScope scope(b_, SourceLocation{"step", 0});
  made_.blocks = one_of({1, 1, 2});
  last_step_ = 4 + below(20);
  in_ = b_.param("in", pointer_to(u8));
  const Value all_outputs = b_.param("out", pointer_to(u8));
  out_ = all_outputs + cast(b_.block_id(1), i64) * b_.param("out_bytes", i64);
  if (target_.has(Feature::tma)) {
    tensor_ = b_.tensor_param("table", {.element = u8, .alignment = 16});
    table_of(u32);
  }
  thread_in_grid_ = b_.block_id() * threads_ + b_.thread_id();
  // The compiler knows that the first is the same throughout a wave, and may not know it of the second.
  const Value wave =
      threads_ % target_.wave_size == 0 && chance(50) ? b_.wave_id() : b_.thread_id() / target_.wave_size;
  items_ = {{thread_in_grid_, Varies::by_lane, 0, true},
            {wave, Varies::by_wave, 0, true},
            {b_.block_id(), Varies::by_block, 0, true}};
  declare_numbers();
  if (chance(25)) {
    const Value all = reserve_output(u8, made_.blocks * threads_ * scratch_bytes, 0);
    scratch_.push_back(all + thread_in_grid_ * scratch_bytes);
  }
  if (chance(25)) {
    scratch_.push_back(b_.shared("scratch", u8, threads_ * scratch_bytes) + b_.thread_id() * scratch_bytes);
    b_.store(scratch_.back(), input(vector_of(u8, scratch_bytes)));
  }
  region(Varies::by_block);
  made_.kernel = b_.finish();
}

void Generator::declare_numbers() {
  for (int count = below(5); count > 0; --count) {
    const Scalar element = any_scalar(is_arithmetic);
    const std::uint64_t bits = telling_bits(element);
    if (is_float(element)) {
      made_.numbers.emplace_back(decode(element, bits));
    } else {
      made_.numbers.push_back(is_signed_integer(element) ? Literal(sign_extend(bits, bit_width(element)))
                                                         : bits);
    }
    items_.push_back({b_.param(fmt::format("p{}", count), element), Varies::by_block, 0, true});
  }
}

// Whatever the region leaves unused is stored, or the compiler would drop it.
void Generator::region(Varies flow, const std::function<void()>& begin) {
  const SourceScope own_lines(b_, std::nullopt);
  const Varies outer_flow = std::exchange(flow_, std::max(flow_, flow));
  const std::size_t outer_items = items_.size();
  const std::size_t outer_variables = variables_.size();
  if (begin) begin();
  const bool is_nested = depth_++ > 0;
  for (int left = is_nested ? 1 + below(4) : last_step_; left > 0 && (is_nested || step_ < last_step_);
       --left)
    statement();
  const SourceScope ending(b_, SourceLocation{"step", step_});
  if (is_nested && !variables_.empty()) {
    Var& carried = variables_[below(static_cast<int>(variables_.size()))];
    const Value next = operand(carried.value().type());
    carried = is_integer(next.type().element) && chance(70) ? carried * 3 + next : next;
  }
  --depth_;
  for (std::size_t i = outer_items; i < items_.size(); ++i) {
    if (!items_[i].used || chance(10)) observe(items_[i].value, items_[i].step);
  }
  items_.resize(outer_items);
  for (; variables_.size() > outer_variables; variables_.pop_back()) observe(variables_.back(), step_);
  flow_ = outer_flow;
}

void Generator::statement() {
  const SourceScope scope(b_, SourceLocation{"step", ++step_});
  drawn_ = Varies::by_block;
  // Uniform operands keep the work on the scalar unit, whose instructions are its own.
  allowed_ = chance(20) ? Varies::by_block : Varies::by_lane;
  if (chance(6)) return define(logic_chain());
  if (flow_ != Varies::by_lane && threads_ % target_.wave_size == 0 && chance(12)) {
    allowed_ = Varies::by_lane;
    if (flow_ != Varies::by_block || chance(70)) return matrix_product();
    // An mbarrier is set up only once, so not in a loop.
    return tensor_ && depth_ == 1 && chance(40) ? tensor_copy() : lane_copies();
  }
  const int kind = below(100);
  if (kind < 45) {
    const Type type = any_type(is_arithmetic);
    return define(is_float(type.element) ? float_arithmetic(type) : integer_arithmetic(type));
  }
  if (kind < 57) {
    const Value from = operand(any_type());
    return define(cast(from, any_scalar([&](Scalar to) { return to != from.type().element; })));
  }
  if (kind < 60) return define(comparison(any_type().length));
  if (kind < 65) {
    const Type type = any_type();
    const Value flag = chance(50) ? comparison(type.length) : condition();
    const Value x = operand(type);
    return define(select(flag, x, operand_or_constant(type)));
  }
  if (kind < 71) return define(rearrangement());
  allowed_ = Varies::by_lane;
  if (kind < 76) return variable();
  if (kind < 84 && depth_ < 4 && step_ < last_step_) return kind < 80 ? branch() : loop();
  if (kind < 90 && !scratch_.empty()) return private_memory();
  if (kind < 94 && flow_ != Varies::by_lane && threads_ % target_.wave_size == 0) return across_lanes();
  if (kind < 96 && flow_ == Varies::by_block) return exchange_through_shared_memory();
  chance(50) ? private_atomic() : contended_atomic();
}

void Generator::define(const Value& value) { items_.push_back({value, drawn_, step_}); }

Value Generator::reserve_output(Scalar element, int count, int step) {
  const int offset = static_cast<int>(made_.output_before.size());
  made_.output_before.resize(offset + round_up(count * byte_size(element), 16), std::byte{0x3C});
  made_.outputs.push_back({step, element, offset, count});
  return bitcast(out_ + offset, pointer_to(element));
}

void Generator::observe(const Value& value, int step) {
  if (value.type().element == i1) return observe(cast(value, u8), step);
  const int stride = stride_of(value.type());
  const Value place = reserve_output(value.type().element, made_.blocks * threads_ * stride, step);
  b_.store(place + thread_in_grid_ * stride, value);
}

// Limits the operands from which the next condition or bound is made.
Generator::Varies Generator::choose_flow() {
  if (variables_.empty() || chance(30)) variable();
  return allowed_ = one_of({Varies::by_block, Varies::by_wave, Varies::by_lane, Varies::by_lane});
}

void Generator::variable() {
  if (variables_.empty() || chance(30)) return variables_.push_back(b_.var(operand_or_constant(any_type())));
  Var& chosen = variables_[below(static_cast<int>(variables_.size()))];
  drawn_ = Varies::by_lane;
  chance(60) ? define(chosen) : void(chosen = operand_or_constant(chosen.value().type()));
}

void Generator::branch() {
  const Varies flow = choose_flow();
  const Value flag = condition();
  const Builder::Body side = [&] { region(flow); };
  b_.when(flag, side, chance(50) ? side : nullptr);
}

void Generator::loop() {
  const Varies flow = choose_flow();
  const Scalar counter = one_of({i32, i32, u32, i64, u64});
  const Value count = cast(index_below(4), counter);
  const auto body = [&](const Value& index) {
    region(flow, [&] { items_.push_back({index, flow, step_, true}); });
  };
  if (chance(60)) {
    const int first = below(3);
    const int step = one_of({1, 1, 2, 3});
    return b_.for_range(b_.constant(counter, first), count + below(4), step, body);
  }
  Var passes = b_.var(b_.constant(counter, 0));
  const auto goes_on = [&] {
    if (flow != Varies::by_lane) return passes <= count;
    // Lanes leave at different passes, by what the body has done.
    const Value carried = variables_.back();
    return passes < 4 && (passes < count || cast(carried.type().length == 1 ? carried : carried[0], i1));
  };
  b_.while_loop(goes_on, [&] { body(passes), passes += 1; });
}

// Accesses of different types, which overlap in ways that the compiler cannot see.
void Generator::private_memory() {
  const Value bytes = scratch_[below(static_cast<int>(scratch_.size()))];
  const auto place_for = [&](Type type) {
    const int stride = stride_of(type);
    return bitcast(bytes, pointer_to(type.element, bytes.type().space)) +
           index_below(scratch_bytes / (stride * byte_size(type.element))) * stride;
  };
  const auto small_type = [&] {
    const Type type = any_type(is_storable);
    return type.bytes() <= scratch_bytes ? type : type.element;
  };
  const Value stored = without_nan_bits(operand_or_constant(small_type()));
  const Value place = place_for(stored.type());
  chance(30) ? b_.store_if(condition(), place, stored) : b_.store(place, stored);
  const Type type = small_type();
  drawn_ = Varies::by_lane;
  define(b_.load(place_for(type), type.length));
}

void Generator::exchange_through_shared_memory() {
  const Type type = any_type(is_storable);
  const int stride = stride_of(type);
  const Value slots = b_.shared(fmt::format("slots{}", step_), type.element, threads_ * stride);
  // LLVM widens a load to a power of two, so the padding must have been written.
  const Value value = operand(type);
  b_.store(slots + b_.thread_id() * stride, value);
  for (int i = type.length; i < stride; ++i) b_.store(slots + b_.thread_id() * stride + i, value[0]);
  b_.barrier();
  define(b_.load(slots + index_below(256) % threads_ * stride, type.length));
  if (depth_ > 1) b_.barrier();  // A loop may come round to the store again.
}

void Generator::across_lanes() {
  const int kind = below(10);
  if (kind < 3) {
    const Value x = operand(any_type());
    return define(shuffle(x, index_below(128) - 32));
  }
  if (kind < 6) {
    const Value x = operand(any_type());
    if (chance(30)) {
      const int distance = one_of({1, 1, 2, 7, 16});
      const int width = one_of({0, 0, 4, 16, 32});
      return define(chance(50) ? shuffle_up(x, distance, width) : shuffle_down(x, distance, width));
    }
    return define(shuffle_xor(x, one_of({1, 2, 3, 4, 7, 8, 13, 15, 16, 31, target_.wave_size / 2})));
  }
  Value result;
  if (kind < 8) {
    result = ballot(condition());
  } else if (kind == 8) {
    allowed_ = Varies::by_wave;
    const Value x = operand(any_type());
    result = uniform(without_nan_bits(x));
  } else {
    const Value x = operand(any_scalar(is_arithmetic));
    const bool sums = chance(50);
    result = wave_reduce(x, [&](Value a, Value b) { return sums ? a + b : max(a, b); });
  }
  drawn_ = Varies::by_wave;
  define(result);
}

// Only where no other thread comes is the old value defined.
void Generator::private_atomic() {
  if (chance(30)) {
    const Scalar element = one_of({f16, bf16, f32});
    const Type type = vector_of(element, one_of({2, 4, 8}));
    const Value cells =
        reserve_output(element, made_.blocks * threads_ * type.length, step_) + thread_in_grid_ * type.length;
    // Small whole numbers, as a chip may flush subnormals.
    b_.store(cells, cast(operand(vector_of(i8, type.length)), element));
    const Value old = b_.atomic(AtomicOp::add, cells, cast(operand(vector_of(i8, type.length)), element));
    drawn_ = Varies::by_lane;
    return define(old);
  }
  const Scalar element = any_scalar(is_wide_integer);
  const Value cell = reserve_output(element, made_.blocks * threads_, step_) + thread_in_grid_;
  const AtomicOptions options = {one_of({Order::relaxed, Order::relaxed, Order::acq_rel}),
                                 one_of({Scope::block, Scope::device, Scope::system})};
  const Value first = operand(element);
  b_.atomic_store(cell, first);
  const Value second = operand_or_constant(element);
  const auto update = static_cast<AtomicOp>(below(7));
  const Value old = chance(25) ? b_.compare_exchange(cell, operand(element), second, options)
                               : b_.atomic(update, cell, second, options);
  drawn_ = Varies::by_lane;
  define(chance(50) ? old : old - b_.atomic_load(cell));
}

// Many threads update a few cells, in an order that cannot matter.
void Generator::contended_atomic() {
  constexpr int cells = 4;
  const Scalar element = any_scalar([](Scalar type) { return bit_width(type) >= 32; });
  const auto update = is_float(element) ? AtomicOp::add : static_cast<AtomicOp>(below(6));
  const Value value = is_float(element) ? cast(operand(i8), element) : operand_or_constant(element);
  const Value index = index_below(cells);
  if (flow_ != Varies::by_block || chance(50)) {
    b_.atomic(update, reserve_output(element, cells, step_) + index, value);
    if (is_float(element))
      std::ranges::fill(std::span(made_.output_before).last(cells * byte_size(element)), std::byte{0});
    return;
  }
  const Value shared = b_.shared(fmt::format("cells{}", step_), element, cells);
  b_.store_if(b_.thread_id() < cells, shared + b_.thread_id(), cast(b_.thread_id() * 50, element));
  b_.barrier();
  b_.atomic(update, shared + index, value, {.scope = Scope::block});
  b_.barrier();
  define(b_.load(shared + index_below(cells)));
  if (depth_ > 1) b_.barrier();
}

RandomKernel::RandomKernel(const Target& target, std::uint64_t seed) {
  Generator(target, seed, *this).generate();
}

std::vector<std::byte> RandomKernel::run(const Device& device) const {
  // ptxas may serialise a wgmma under a branch, which is slow but must be right.
  const Program program = device.load(*kernel, {.allow_degraded = true});
  const int copies =
      device.is_simulated() ? 1 : static_cast<int>(ceil_div(program.resident_blocks(), blocks));
  std::vector<std::byte> output;
  output.reserve(copies * output_before.size());
  for (int copy = 0; copy < copies; ++copy)
    output.insert(output.end(), output_before.begin(), output_before.end());
  const auto upload = [&](const std::vector<std::byte>& bytes) {
    Buffer buffer = device.allocate(u8, std::ssize(bytes));
    buffer.write(bytes);
    return buffer;
  };
  const Buffer in = upload(input);
  const Buffer out = upload(output);
  std::vector<Argument> arguments = {in, out, std::ssize(output_before)};
  if (device.target().has(Feature::tma)) arguments.emplace_back(Tensor::dense(in, {16, 128}));
  arguments.insert(arguments.end(), numbers.begin(), numbers.end());
  program.launch({.blocks = {blocks, copies}}, std::span<const Argument>(arguments));
  out.read(output);
  return output;
}

std::string RandomKernel::differences(const std::vector<std::byte>& found,
                                      const std::vector<std::byte>& wanted) const {
  const std::size_t size = wanted.size();
  for (std::size_t start = 0; start < found.size(); start += size) {
    // Copies may differ from the simulator in their NaNs, but seldom from each other.
    if (std::memcmp(&found[start], start == 0 ? wanted.data() : found.data(), size) == 0) continue;
    const std::string text = differences_in_copy(&found[start], wanted);
    if (!text.empty()) return fmt::format("copy {} of {}:\n{}", start / size, found.size() / size, text);
  }
  return {};
}

std::string RandomKernel::differences_in_copy(const std::byte* found,
                                              const std::vector<std::byte>& wanted) const {
  std::string text;
  for (const auto& [step, element, offset, count] : outputs) {
    for (int i = 0, size = byte_size(element); i < count; ++i) {
      const std::uint64_t ours = read_bits(found + offset + i * size, size);
      const std::uint64_t theirs = read_bits(&wanted.at(offset + i * size), size);
      if (ours == theirs || (std::isnan(decode(element, ours)) && std::isnan(decode(element, theirs))))
        continue;
      text += fmt::format("step {}, {} {} from byte {} of out: {} ({:#x}), not {} ({:#x})\n", step,
                          name_of(element), i, offset, decode(element, ours), ours, decode(element, theirs),
                          theirs);
      break;
    }
  }
  return text;
}

}  // namespace wavesmith::test
