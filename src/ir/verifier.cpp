#include "ir/verifier.hpp"

#include <algorithm>

#include "support/bits.hpp"
#include "support/fail.hpp"
#include "wavesmith/ir/memory_model.hpp"

namespace wavesmith::ir {
namespace {

struct RuleCheck {
  bool holds;
  std::string_view wanted;
};

RuleCheck check_rule(Rule rule, Type type) {
  const Scalar element = type.element;
  const bool number = type.is_number();
  const bool single = number && type.length == 1;
  switch (rule) {
    case Rule::storable: return {number || type.is_pointer(), "a number or a pointer"};
    case Rule::number: return {number, "a number"};
    case Rule::arithmetic:
      return {number && element != i1 && !is_fp8(element), "an integer or a float of 16 bits or more"};
    case Rule::comparable: return {number && !is_fp8(element), "an integer or a float of 16 bits or more"};
    case Rule::integer: return {number && is_integer(element), "an integer"};
    case Rule::bitwise: return {number && !is_float(element), "an integer or i1"};
    case Rule::wide_float: return {number && (element == f32 || element == f64), "a float"};
    case Rule::single_float: return {number && element == f32, "f32"};
    case Rule::flags: return {number && element == i1, "i1, such as a comparison"};
    case Rule::flag: return {type == i1, "i1, such as a comparison"};
    case Rule::index:
      return {single && is_integer(element) && bit_width(element) >= 32, "a 32- or 64-bit integer"};
    case Rule::word: return {single && bit_width(element) == 32, "a 32-bit number"};
    case Rule::int32: return {type == i32, "i32"};
    case Rule::uint32: return {type == u32, "u32"};
    case Rule::uint64: return {type == u64, "u64"};
    case Rule::pointer: return {type.is_pointer(), "a pointer"};
    case Rule::global_pointer: return {type.is_pointer(AddressSpace::global), "a global pointer"};
    case Rule::shared_pointer: return {type.is_pointer(AddressSpace::shared), "a shared pointer"};
    case Rule::mbarrier: return {type == pointer_to(u64, AddressSpace::shared), "an mbarrier (shared u64*)"};
    case Rule::tensor_map: return {type.kind == Type::Kind::tensor_map, "a tensor map"};
    default: return {true, ""};
  }
}

class Verifier {
 public:
  Verifier(const Function& function, const Operation& operation, std::span<const Type> results)
      : function_(function),
        target_(*function.target),
        operation_(operation),
        name_(info(operation.opcode).name),
        results_(results) {}

  void verify() const {
    check_feature();
    for (const Type result : results_) verify_type(result, operation_.where);
    check_operands();
    check_portable();
    check_amd_instruction();
    check_nvidia_instruction();
  }

 private:
  template <typename... Args>
  void require(bool holds, fmt::format_string<Args...> format, Args&&... args) const {
    if (!holds) throw Error(operation_.where, fmt::vformat(format, fmt::make_format_args(args...)));
  }

  [[nodiscard]] Type operand(std::size_t index) const {
    return function_.types[operation_.operands.at(index)];
  }

  void require_operand(std::size_t index, Type wanted) const {
    require(operand(index) == wanted, "operand {} of `{}` must be {}, not {}.", index + 1, name_,
            wanted.to_string(), operand(index).to_string());
  }

  void require_attribute(int index, std::string_view what, std::int64_t lowest, std::int64_t highest) const {
    const std::int64_t value = operation_.attributes.at(index);
    require(value >= lowest && value <= highest, "{} of `{}` must be {} to {}, not {}.", what, name_, lowest,
            highest, value);
  }

  void require_whole(int threads, std::string_view group) const {
    require(function_.options.threads % threads == 0,
            "`{}` needs whole {}s of {} threads, and the block has {}.\n  Change `threads`.", name_, group,
            threads, function_.options.threads);
  }

  void require_native(Scalar scalar) const {
    if (const auto mismatch = target_.fp8_mismatch(scalar)) fail(operation_.where, "{}", *mismatch);
  }

  void check_feature() const {
    const std::optional<Feature> feature = info(operation_.opcode).feature;
    if (!feature || target_.has(*feature)) return;
    fail(operation_.where,
         "{} has no `{}`; it exists on {}.\n  Use the tile helpers, or branch on `target.has(Feature::{})`.",
         target_.name, name_, Target::names_with(*feature), name_of(*feature));
  }

  void check_operands() const {
    const std::vector<Rule>& rules = info(operation_.opcode).rules;
    for (std::size_t i = 0; i < rules.size() && rules[i] != Rule::more; ++i) {
      const Type type = operand(i);
      if (rules[i] == Rule::same && type != operand(0)) {
        fail(operation_.where, "`{}` has operands of two types, {} and {}.\n  Convert one with `cast`.",
             name_, operand(0).to_string(), type.to_string());
      }
      if (const RuleCheck check = check_rule(rules[i], type); !check.holds) {
        fail(operation_.where, "operand {} of `{}` must be {}, not {}.", i + 1, name_, check.wanted,
             type.to_string());
      }
    }
  }

  void check_portable() const {
    switch (operation_.opcode) {
      case Opcode::block_id:
      case Opcode::grid_size: return require_attribute(0, "the axis", 0, 2);
      case Opcode::select:
        return require(operand(2).length == operand(0).length, "`select` has {} flags for {} elements.",
                       operand(2).length, operand(0).length);
      case Opcode::cast: require_native(operand(0).element); return require_native(results_[0].element);
      case Opcode::permute_bytes:
        return require(bit_width(operand(0).element) == 32,
                       "`permute_bytes` takes 32-bit integers, not {}.\n  Convert with `bitcast` or `cast`.",
                       operand(0).to_string());
      case Opcode::bitcast: return check_bitcast();
      case Opcode::concat: return check_concat();
      case Opcode::slice:
        return require(
            operation_.attribute(0) >= 0 && operation_.attribute(0) <= operand(0).length - results_[0].length,
            "{} has no {} elements from index {}.", operand(0).to_string(), results_[0].length,
            operation_.attribute(0));
      case Opcode::store: return check_stored(1);
      case Opcode::atomic_load:
      case Opcode::atomic_store:
      case Opcode::atomic_update:
      case Opcode::compare_exchange: return check_atomic();
      case Opcode::fence:
        return require(operation_.attribute<Order>(0) != Order::relaxed, "a relaxed fence orders nothing.");
      case Opcode::wave_barrier:
      case Opcode::shuffle:
      case Opcode::shuffle_xor:
      case Opcode::shuffle_shift:
      case Opcode::ballot:
      case Opcode::uniform: return require_whole(target_.wave_size, "wave");
      case Opcode::mma: return check_mma();
      default: return;
    }
  }

  void check_bitcast() const {
    const Type from = operand(0);
    const Type to = results_[0];
    const bool numbers = from.is_number() && to.is_number() && from.element != i1 && to.element != i1;
    require(from.is_pointer() ? to.is_pointer(from.space) : numbers && from.bytes() == to.bytes(),
            "cannot bitcast {} to {}.\n  Numbers keep their size, pointers keep their address space, and i1 "
            "needs `cast`.",
            from.to_string(), to.to_string());
  }

  void check_concat() const {
    for (std::size_t i = 1; i < operation_.operands.size(); ++i) {
      require_operand(i, vector_of(operand(0).element, operand(i).length));
    }
  }

  void check_stored(std::size_t index) const {
    require(operand(index).element == operand(0).element,
            "cannot store {} through {}.\n  Convert the value with `cast`, or the pointer with `bitcast`.",
            operand(index).to_string(), operand(0).to_string());
  }

  void check_atomic() const {
    const Opcode opcode = operation_.opcode;
    const Scalar element = operand(0).element;
    const auto update = operation_.attribute<AtomicOp>(2);
    const bool updates = opcode == Opcode::atomic_update;
    const bool adds_halves = updates && update == AtomicOp::add && (element == f16 || element == bf16);
    require(bit_width(element) >= 32 || adds_halves,
            "atomics work on 32 or 64 bits, not on {}. Only `add` takes f16 and bf16 too.", name_of(element));
    for (std::size_t i = 1; i < operation_.operands.size(); ++i)
      require_operand(i, vector_of(element, updates ? operand(i).length : 1));
    const auto order = operation_.attribute<Order>(0);
    require(opcode != Opcode::atomic_load || order == Order::relaxed || order == Order::acquire,
            "an atomic load is relaxed or acquires.");
    require(opcode != Opcode::atomic_store || order == Order::relaxed || order == Order::release,
            "an atomic store is relaxed or releases.");
    const bool floats_allowed =
        opcode != Opcode::compare_exchange && (update == AtomicOp::add || update == AtomicOp::exchange);
    require(!is_float(element) || floats_allowed,
            "atomics on {} can only load, store, add and exchange.\n  For the rest, bitcast the pointer to "
            "an integer's.",
            name_of(element));
  }

  void check_mma() const {
    const MatrixInstruction wanted{operation_.attribute(0), operation_.attribute(1), operation_.attribute(2),
                                   operand(0).element, operation_.attribute<bool>(3)};
    require_native(wanted.input);
    if (std::ranges::count(target_.matrix_instructions, wanted) == 0) {
      fail(operation_.where, "{} has no matrix instruction {}.\n  It has {}.", target_.name,
           wanted.to_string(),
           joined(target_.matrix_instructions, std::mem_fn(&MatrixInstruction::to_string)));
    }
    require_whole(target_.wave_size, "wave");
    require_operand(0, vector_of(wanted.input, wanted.m * wanted.k / target_.wave_size));
    require_operand(1, vector_of(wanted.input, wanted.n * wanted.k / target_.wave_size));
    require_operand(2, vector_of(accumulator_for(wanted.input), wanted.m * wanted.n / target_.wave_size));
  }

  void check_copy_width(int bytes) const {
    require(std::ranges::count(target_.async_copy_bytes, bytes) > 0,
            "{} cannot copy {} bytes a lane into shared memory; it copies {}.\n  A tile loader picks the "
            "width for you.",
            target_.name, bytes, joined(target_.async_copy_bytes));
  }

  void check_buffer_access(Type type) const {
    const int bytes = type.bytes();
    require(bytes <= 2 || (bytes <= 16 && bytes % 4 == 0),
            "a buffer access moves 1, 2, 4, 8, 12 or 16 bytes, not {}.", bytes);
  }

  void check_amd_instruction() const {
    switch (operation_.opcode) {
      case Opcode::buffer_load: return check_buffer_access(results_[0]);
      case Opcode::buffer_store: check_stored(3); return check_buffer_access(operand(3));
      case Opcode::buffer_load_to_lds:
      case Opcode::global_load_to_lds: return check_copy_width(operation_.attribute(1));
      case Opcode::wait_lds_copies: return require_attribute(0, "the count", 0, 63);
      case Opcode::read_transposed:
        require_whole(target_.wave_size, "wave");
        return require(byte_size(operand(0).element) <= 2,
                       "transposed reads move 8- or 16-bit elements, not {}.", name_of(operand(0).element));
      case Opcode::scaled_mma: return check_scaled_mma();
      case Opcode::schedule_group: return require_attribute(1, "the count", 1, 1024);
      case Opcode::set_priority: return require_attribute(0, "the priority", 0, 3);
      default: return;
    }
  }

  void check_scaled_mma() const {
    const int size = operation_.attribute(0);
    require(size == 16 || size == 32, "the f8f6f4 instruction is 16 or 32 wide, not {}.", size);
    require_whole(target_.wave_size, "wave");
    require_operand(2, vector_of(f32, size * size / target_.wave_size));
    for (const int side : {1, 2}) {
      require_attribute(side, "a format", 0, 4);
      require_attribute(side + 2, "a scale's byte", 0, 3);
    }
  }

  void check_nvidia_instruction() const {
    constexpr int max_mbarrier_count = (1 << 20) - 1;
    switch (operation_.opcode) {
      case Opcode::named_barrier:
        require_attribute(0, "the thread count", 32, function_.options.threads);
        return require(operation_.attribute(0) % 32 == 0,
                       "a named barrier counts whole warps, not {} threads.", operation_.attribute(0));
      case Opcode::set_registers:
        require_whole(128, "warpgroup");
        require_attribute(0, "the count", 24, 256);
        return require(operation_.attribute(0) % 8 == 0, "`set_registers` takes a multiple of 8, not {}.",
                       operation_.attribute(0));
      case Opcode::mbarrier_init: return require_attribute(0, "the arrival count", 1, max_mbarrier_count);
      case Opcode::mbarrier_arrive:
        require(operand(0).element == u64 && operand(0).space != AddressSpace::global,
                "an mbarrier is a u64 in shared memory, not {}.", operand(0).to_string());
        return require_attribute(0, "the byte count", 0, max_mbarrier_count);
      case Opcode::copy_async: return check_copy_width(operation_.attribute(0));
      case Opcode::copy_wait:
      case Opcode::tma_store_wait: return require_attribute(0, "the count", 0, 63);
      case Opcode::tma_load: return check_tma(4);
      case Opcode::tma_store:
        require(!operation_.attribute<bool>(0) || operand(0).element == f32, "`tma_add` adds f32, not {}.",
                name_of(operand(0).element));
        return check_tma(2);
      case Opcode::load_matrices: return check_matrices(results_[0]);
      case Opcode::store_matrices: check_stored(1); return check_matrices(operand(1));
      case Opcode::wgmma: return check_wgmma();
      case Opcode::wgmma_wait: require_attribute(0, "the count", 0, 7); [[fallthrough]];
      case Opcode::wgmma_fence:
      case Opcode::wgmma_commit: return check_wgmma_ordering();
      default: return;
    }
  }

  void check_tma(std::size_t first_coordinate) const {
    require_attribute(2, "the number of im2col offsets", 0, 3);
    require_operand(1, pointer_to(operand(0).element, AddressSpace::shared));
    for (std::size_t i = first_coordinate; i < operation_.operands.size(); ++i) require_operand(i, i32);
  }

  void check_matrices(Type type) const {
    require_whole(target_.wave_size, "wave");
    require(bit_width(type.element) == 16 && (type.length == 2 || type.length == 4 || type.length == 8),
            "`{}` moves 1, 2 or 4 matrices of 16-bit elements, 2 elements of each in a lane; this is {}.",
            name_, type.to_string());
  }

  void check_wgmma_ordering() const {
    require_whole(128, "warpgroup");
    for (std::size_t i = 0; i < operation_.operands.size(); ++i) {
      require(operand(i).is_number() && operand(i).bytes() % 4 == 0 && operand(i).element != i1,
              "`{}` takes whole registers, not {}.", name_, operand(i).to_string());
    }
  }

  void check_wgmma() const {
    const auto input = operation_.attribute<Scalar>(0);
    const Type sums = operand(0);
    require_whole(128, "warpgroup");
    require_native(input);
    require(input == i8 || (is_float(input) && input != f64),
            "wgmma multiplies f16, bf16, fp8, i8 or tf32, not {}.", name_of(input));
    require(sums.element == accumulator_for(input) && sums.length % 4 == 0 && sums.length <= 128,
            "a wgmma accumulator is N/2 {}, for N a multiple of 8 up to 256; this is {}.",
            name_of(accumulator_for(input)), sums.to_string());
    require(input != i8 || sums.length <= 16 || sums.length % 8 == 0,
            "above 32, the N of an i8 wgmma is a multiple of 16, and not {}.", 2 * sums.length);
    const bool a_transposed = operation_.attribute(1) != 0;
    require(byte_size(input) == 2 || (!a_transposed && operation_.attribute(2) == 0),
            "wgmma reads {} only with K contiguous.\n  Store the tile that way round.",
            is_fp8(input) ? "fp8" : name_of(input));
    if (operand(1) == u64) return;
    require_operand(1, vector_of(input, 16 / byte_size(input)));
    require(!a_transposed, "wgmma cannot transpose an A that is in registers.");
  }

  const Function& function_;
  const Target& target_;
  const Operation& operation_;
  std::string_view name_;
  std::span<const Type> results_;
};

}  // namespace

void verify(const Function& function, const Operation& operation, std::span<const Type> results) {
  Verifier(function, operation, results).verify();
}

}  // namespace wavesmith::ir
