// Most of NVIDIA's operations are written as inline PTX: LLVM has no intrinsic for wgmma, and this way each
// one reads as the manual spells it.
#include "codegen/lowering.hpp"

#include <llvm/IR/IntrinsicsNVPTX.h>
#include <llvm/IR/Module.h>

#include "codegen/backend.hpp"
#include "codegen/nvptx/tma_destinations.hpp"
#include "support/bits.hpp"
#include "support/fail.hpp"
#include "wavesmith/ir/memory_model.hpp"

namespace wavesmith::codegen::nvptx {
namespace {

using ir::Opcode;
using ir::Operation;
using namespace llvm::Intrinsic;

// "{$3, $4, $5}"
std::string register_list(std::size_t first, std::size_t count) {
  return "{" + joined(llvm::seq(first, first + count), [](std::size_t i) { return fmt::format("${}", i); }) +
         "}";
}

std::string_view space_of(Type pointer) {
  return std::array{"global", "shared::cta", "shared::cluster"}.at(static_cast<int>(pointer.space));
}

std::string_view sums_type(Scalar input) { return input == i8 ? "s32" : name_of(accumulator_for(input)); }

// Those of a matrix instruction's result and its two factors, as in "f32.bf16.bf16".
std::string product_types(Scalar input) {
  std::string_view factor = name_of(input);
  if (input == i8) factor = "s8";
  if (input == f32) factor = "tf32";
  return fmt::format("{0}.{1}.{1}", sums_type(input), factor);
}

char constraint_for(const llvm::Type* type) {
  if (type->isFloatTy()) return 'f';
  if (type->isDoubleTy()) return 'd';
  switch (type->getIntegerBitWidth()) {
    case 1: return 'b';
    case 16: return 'h';
    case 32: return 'r';
    default: return 'l';
  }
}

class PtxLowering : public Lowering {
 public:
  using Lowering::Lowering;

 private:
  using Types = std::vector<llvm::Type*>;

  void annotate(llvm::Function& kernel) override {
    kernel.setCallingConv(llvm::CallingConv::PTX_Kernel);
    kernel.addFnAttr("nvvm.reqntid", std::to_string(function_.options.threads));
    // Even 1 is needed, or ptxas does not know the register count at entry, and drops setmaxnreg.
    kernel.addFnAttr("nvvm.minctasm", std::to_string(function_.options.min_blocks_per_unit));
    if (function_.options.cluster > 1)
      kernel.addFnAttr("nvvm.cluster_dim", fmt::format("{},1,1", function_.options.cluster));
    for (llvm::Argument& argument : kernel.args()) {
      if (function_.slots[argument.getArgNo()].field != ir::ArgumentSlot::Field::tensor_map) continue;
      // As a grid constant it stays in parameter space. TMA cannot read a copy in local memory.
      llvm::AttrBuilder attributes(ir_.getContext());
      attributes.addByValAttr(llvm::ArrayType::get(ir_.getInt8Ty(), 128))
          .addAlignmentAttr(64)
          .addAttribute("nvvm.grid_constant");
      argument.addAttrs(attributes);
    }
  }

  // Dynamic, since static shared memory ends at 48 KiB.
  llvm::Value* shared_memory() override {
    auto* memory = new llvm::GlobalVariable(module_, llvm::ArrayType::get(ir_.getInt8Ty(), 0), false,
                                            llvm::GlobalValue::ExternalLinkage, nullptr, "__wavesmith_shared",
                                            nullptr, llvm::GlobalValue::NotThreadLocal, 3);
    memory->setAlignment(llvm::Align(1024));
    return memory;
  }

  [[nodiscard]] bool carries_whole(Type /*type*/) const override { return false; }

  // In the text, the results are numbered first, then the inputs. The first `tied` inputs share the results'
  // registers.
  Elements ptx(const std::string& text, Elements inputs = {}, const Types& results = {}, std::size_t tied = 0,
               AssemblyFlags flags = {true, true}) {
    std::vector<std::string> constraints;
    for (const llvm::Type* result : results) constraints.push_back({'=', constraint_for(result)});
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      llvm::Type* type = inputs[i]->getType();
      if (type->isPointerTy())
        inputs[i] = ir_.CreatePtrToInt(inputs[i], module_.getDataLayout().getIntPtrType(type));
      constraints.push_back(i < tied ? std::to_string(i)
                                     : std::string(1, constraint_for(inputs[i]->getType())));
    }
    return call_assembly(text, llvm::join(constraints, ","), results, inputs, flags);
  }

  // An instruction that updates `registers` in place.
  Elements ptx_on(const Elements& registers, const std::string& text, const Elements& more = {}) {
    Types types;
    for (const llvm::Value* value : registers) types.push_back(value->getType());
    Elements inputs = registers;
    llvm::append_range(inputs, more);
    return ptx(text, inputs, types, registers.size());
  }

  llvm::Value* pure_ptx(const std::string& text, Elements inputs, llvm::Type* result) {
    return ptx(text, std::move(inputs), {result}, 0, {false, false})[0];
  }

  Elements operands(const Operation& operation) {
    Elements values;
    for (std::size_t i = 0; i < operation.operands.size(); ++i) values.push_back(whole(operation, i));
    return values;
  }

  llvm::CallInst* call_i32(ID id, llvm::ArrayRef<llvm::Value*> arguments = {}) {
    return ir_.CreateIntrinsic(ir_.getInt32Ty(), id, arguments);
  }

  llvm::Value* approximate(Opcode opcode, llvm::Value* x) override {
    constexpr std::array names = {"ex2", "lg2", "sqrt", "rcp", "rsqrt"};
    const char* name = names.at(static_cast<int>(opcode) - static_cast<int>(Opcode::approx_exp2));
    return pure_ptx(fmt::format("{}.approx.ftz.f32 $0, $1;", name), {x}, x->getType());
  }

  // The top bit of a digit would ask for the byte's sign.
  llvm::Value* permute_bytes(llvm::Value* low, llvm::Value* high, llvm::Value* selector) override {
    return pure_ptx("prmt.b32 $0, $1, $2, $3;", {low, high, ir_.CreateAnd(selector, 0x7777)}, low->getType());
  }

  [[nodiscard]] bool computes_in_pairs(Opcode opcode, Scalar element) const override {
    return (element == f16 || element == bf16) &&
           llvm::is_contained(
               {Opcode::add, Opcode::sub, Opcode::mul, Opcode::min, Opcode::max, Opcode::neg, Opcode::abs},
               opcode);
  }

  Elements to_fp8(Scalar format, llvm::ArrayRef<llvm::Value*> floats) override {
    Elements bytes;
    for (std::size_t i = 0; i < floats.size(); i += 2) {
      llvm::Value* pair = pure_ptx(fmt::format("cvt.rn.satfinite.{}x2.f32 $0, $1, $2;", name_of(format)),
                                   {floats[std::min(i + 1, floats.size() - 1)], floats[i]}, ir_.getInt16Ty());
      llvm::append_range(bytes, split(ir_.CreateBitCast(pair, whole_type(vector_of(format, 2)))));
    }
    bytes.resize(floats.size());
    return bytes;
  }

  Elements from_fp8(Scalar format, llvm::ArrayRef<llvm::Value*> bytes) override {
    llvm::Value* bits = ir_.CreateBitCast(join(bytes), ir_.getIntNTy(8 * bytes.size()));
    Elements floats;
    for (std::size_t i = 0; i < bytes.size(); i += 2) {
      llvm::Value* halves =
          pure_ptx(fmt::format("cvt.rn.f16x2.{}x2 $0, $1;", name_of(format)),
                   {ir_.CreateZExtOrTrunc(ir_.CreateLShr(bits, 8 * i), ir_.getInt16Ty())}, ir_.getInt32Ty());
      for (llvm::Value* half : split(ir_.CreateBitCast(halves, whole_type(vector_of(f16, 2)))))
        floats.push_back(ir_.CreateFPExt(half, ir_.getFloatTy()));
    }
    floats.resize(bytes.size());
    return floats;
  }

  // The target's, and not that of a later GPU which runs its code.
  [[nodiscard]] bool is_before_hopper() const {
    return Target::named(function_.target->name).compute_capability < 90;
  }

  // A loop over a compare-and-swap of one bf16 or two. `how` is the order, the scope and the space.
  // The addend is copied first, since LLVM may give it the result's register.
  static std::string bf16_addition(const std::string& how, bool in_pairs) {
    return fmt::format(
        "{{ .reg .b{0} addend, seen, sum, one; .reg .pred lost; mov.b{0} addend, $2; mov.b{0} one, {1}; "
        "ld.relaxed{2}.b{0} $0, [$1]; retry: "
        "mov.b{0} seen, $0; fma.rn.{3} sum, seen, one, addend; atom.{4}.cas.b{0} $0, [$1], seen, sum; "
        "setp.ne.b{0} lost, $0, seen; @lost bra retry; }}",
        in_pairs ? 32 : 16, in_pairs ? "0x3F803F80" : "0x3F80", how.substr(how.find('.')),
        in_pairs ? "bf16x2" : "bf16", how);
  }

  // Hopper's global memory takes up to 16 bytes of floats in one instruction, and any other a pair of halves.
  // Where the old value goes unused, ptxas makes a `red` of it.
  void lower_atomic_update(const Operation& operation, const std::string& how) {
    const Type type = result_type(operation);
    const int size = byte_size(type.element);
    const auto update = operation.attribute<AtomicOp>(2);
    const bool takes_vectors = update == AtomicOp::add && is_float(type.element) && size <= 4 &&
                               type_of(operation, 0).space == AddressSpace::global && !is_before_hopper();
    const int piece = std::min(access_alignment(type.bytes()), takes_vectors ? 16 : std::max(size, 4));
    const bool in_pairs = size == 2 && piece > 2;
    const std::size_t count = piece / (in_pairs ? 4 : size);

    const bool has_sign = is_signed_integer(type.element);
    const std::array updates = {is_float(type.element) ? "add.f" : "add.u",
                                has_sign ? "min.s" : "min.u",
                                has_sign ? "max.s" : "max.u",
                                "and.b",
                                "or.b",
                                "xor.b",
                                "exch.b"};
    std::string name = fmt::format("{}{}", updates.at(static_cast<int>(update)), 8 * size);
    if (size == 2) name = fmt::format("add.noftz.{}{}", name_of(type.element), in_pairs ? "x2" : "");
    std::string text = fmt::format("atom.{}.{} $0, [$1], $2;", how, name);
    if (type.element == bf16 && is_before_hopper()) text = bf16_addition(how, in_pairs);
    if (count > 1) {
      name.insert(name.rfind('.'), fmt::format(".v{}", count));
      text = fmt::format("atom.{}.{} {}, [${}], {};", how, name, register_list(0, count), count,
                         register_list(count + 1, count));
    }

    llvm::Type* held = size == 2 ? ir_.getIntNTy(in_pairs ? 32 : 16) : element_type(type);
    llvm::Type* piece_type = whole_type(vector_of(type.element, piece / size));
    Elements old;
    for (int byte = 0; byte < type.bytes(); byte += piece) {
      Elements inputs = {ir_.CreateConstGEP1_32(ir_.getInt8Ty(), whole(operation, 0), byte)};
      llvm::Value* change = join(llvm::ArrayRef(elements(operation, 1)).slice(byte / size, piece / size));
      llvm::append_range(inputs, split(ir_.CreateBitCast(change, vector_type(held, count))));
      llvm::append_range(old,
                         split(ir_.CreateBitCast(join(ptx(text, inputs, Types(count, held))), piece_type)));
    }
    define(operation, std::move(old));
  }

  void lower_atomic(const Operation& operation) {
    const std::string_view scope = std::array{"cta", "gpu", "sys"}.at(operation.attribute(1));
    if (operation.opcode == Opcode::fence) {
      ptx(fmt::format("fence.acq_rel.{};", scope));
      return;
    }
    const Scalar element = type_of(operation, 0).element;
    const int bits = bit_width(element);
    const std::string how = fmt::format(
        "{}.{}.{}", std::array{"relaxed", "acquire", "release", "acq_rel"}.at(operation.attribute(0)), scope,
        space_of(type_of(operation, 0)));
    if (operation.opcode == Opcode::atomic_update) return lower_atomic_update(operation, how);
    if (operation.opcode == Opcode::atomic_store) {
      ptx(fmt::format("st.{}.b{} [$0], $1;", how, bits), operands(operation));
      return;
    }
    const std::string text = operation.opcode == Opcode::atomic_load
                                 ? fmt::format("ld.{}.b{} $0, [$1];", how, bits)
                                 : fmt::format("atom.{}.cas.b{} $0, [$1], $2, $3;", how, bits);
    define(operation, ptx(text, operands(operation), {element_type(element)}));
  }

  // PTX takes f64 whole, and any other operand of a matrix instruction in untyped 32-bit registers.
  Elements matrix_operand(const Operation& operation, std::size_t index) {
    if (type_of(operation, index).element == f64) return elements(operation, index);
    Elements words = to_words(elements(operation, index));
    for (llvm::Value*& word : words) word = ir_.CreateBitCast(word, ir_.getInt32Ty());
    return words;
  }

  // Each instruction takes half of the rows and half of K.
  void lower_f64_mma_in_quarters(const Operation& operation) {
    Elements results;
    for (const std::size_t half : {0, 1}) {
      Elements sums = {elements(operation, 2)[2 * half], elements(operation, 2)[2 * half + 1]};
      for (const std::size_t k : {0, 1}) {
        sums = ptx("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {$0, $1}, {$2}, {$3}, {$4, $5};",
                   {elements(operation, 0)[2 * k + half], elements(operation, 1)[k], sums[0], sums[1]},
                   Types(2, ir_.getDoubleTy()), 0, {.side_effects = false});
      }
      llvm::append_range(results, sums);
    }
    define(operation, std::move(results));
  }

  void lower_mma(const Operation& operation) {
    const Scalar input = type_of(operation, 0).element;
    if (input == f64 && is_before_hopper()) return lower_f64_mma_in_quarters(operation);
    Elements inputs = matrix_operand(operation, 0);
    llvm::append_range(inputs, matrix_operand(operation, 1));
    llvm::append_range(inputs, elements(operation, 2));
    const std::string text =
        fmt::format("mma.sync.aligned.m16n8k{0}.row.col.{1}.{2} {3}, {4}, {5}, {6};", operation.attribute(2),
                    product_types(input), sums_type(input), register_list(0, 4), register_list(4, 4),
                    register_list(8, 2), register_list(10, 4));
    define(operation, ptx(text, inputs, Types(4, inputs.back()->getType()), 0, {.side_effects = false}));
  }

  void lower_matrix_access(const Operation& operation) {
    const bool loads = operation.opcode == Opcode::load_matrices;
    const Type type = loads ? result_type(operation) : type_of(operation, 1);
    const std::size_t count = type.length / 2;
    const std::string form = fmt::format("sync.aligned.m8n8.x{}{}.shared.b16", count,
                                         operation.attribute<bool>(0) ? ".trans" : "");
    if (loads) {
      const std::string text = fmt::format("ldmatrix.{} {}, [${}];", form, register_list(0, count), count);
      return define(operation,
                    from_words(ptx(text, {whole(operation, 0)}, Types(count, ir_.getInt32Ty())), type));
    }
    Elements inputs = {whole(operation, 0)};
    llvm::append_range(inputs, to_words(elements(operation, 1)));
    ptx(fmt::format("stmatrix.{} [$0], {};", form, register_list(1, count)), inputs);
  }

  llvm::Value* evict_first_policy() {
    return pure_ptx("createpolicy.fractional.L2::evict_first.b64 $0;", {}, ir_.getInt64Ty());
  }

  // Not `ld.global.nc`, which ptxas is free to move across `griddepcontrol.wait`.
  void lower_load_once(const Operation& operation) {
    const Type type = result_type(operation);
    const int piece = access_alignment(type.bytes());
    const std::size_t count = piece / 4;
    const bool is_masked = whole(operation, 1) != ir_.getTrue();
    const std::size_t first = is_masked ? 2 * count : count;
    Elements words;
    for (int byte = 0; byte < type.bytes(); byte += piece) {
      const std::string text =
          fmt::format("ld.global.L1::no_allocate.L2::cache_hint{}.b32 {}, [${}], ${};",
                      count > 1 ? fmt::format(".v{}", count) : "", register_list(0, count), first, first + 1);
      Elements inputs = {ir_.CreateConstGEP1_32(ir_.getInt8Ty(), whole(operation, 0), byte),
                         evict_first_policy()};
      if (is_masked) {
        inputs.push_back(whole(operation, 1));
        llvm::append_range(
            words, ptx_on(Elements(count, ir_.getInt32(0)), fmt::format("@${} {}", first + 2, text), inputs));
      } else {
        llvm::append_range(words, ptx(text, inputs, Types(count, ir_.getInt32Ty())));
      }
    }
    define(operation, join(words));
  }

  // With a cache hint, ptxas before 13.4 makes an illegal instruction of a cp.async whose shared address ends
  // with the addition of a uniform register. So the address ends with a mask that only looks different in
  // each lane, and then a constant offset.
  llvm::Value* in_plain_register(llvm::Value* shared_pointer) {
    llvm::APInt offset(module_.getDataLayout().getIndexTypeSizeInBits(shared_pointer->getType()), 0);
    llvm::Value* base =
        shared_pointer->stripAndAccumulateConstantOffsets(module_.getDataLayout(), offset, true);
    llvm::Value* ones = ir_.CreateOr(pure_ptx("mov.u32 $0, %lanemask_le;", {}, ir_.getInt32Ty()),
                                     pure_ptx("mov.u32 $0, %lanemask_gt;", {}, ir_.getInt32Ty()));
    llvm::Value* masked =
        pure_ptx("and.b32 $0, $1, $2;", {ir_.CreatePtrToInt(base, ir_.getInt32Ty()), ones}, ir_.getInt32Ty());
    return ir_.CreateAdd(masked, ir_.getInt32(offset.getLoBits(32).getZExtValue()));
  }

  void lower_copy_async(const Operation& operation) {
    const int bytes = operation.attribute<int>(0);
    const bool evicts_first = operation.attribute<bool>(1);
    // A source size of 0 reads nothing and writes zeros.
    Elements inputs = {whole(operation, 0), whole(operation, 1),
                       ir_.CreateSelect(whole(operation, 2), ir_.getInt32(bytes), ir_.getInt32(0))};
    if (evicts_first) {
      inputs[0] = in_plain_register(inputs[0]);
      inputs.push_back(evict_first_policy());
    }
    // Data that streams past is fetched in whole lines, since other blocks want the rest of a short row's.
    ptx(fmt::format("cp.async.{}.shared.global{} [$0], [$1], {}, $2{};", bytes == 16 ? "cg" : "ca",
                    evicts_first ? ".L2::cache_hint.L2::128B" : "", bytes, evicts_first ? ", $3" : ""),
        inputs);
  }

  void lower_tma(const Operation& operation) {
    Elements inputs = operands(operation);
    if (operation.opcode == Opcode::tma_store) {
      const std::size_t rank = inputs.size() - 2;
      const bool adds = operation.attribute<bool>(0);
      ptx(fmt::format("cp{}.async.bulk.tensor.{}d.global.shared::cta{}.bulk_group [$0, {}], [$1];",
                      adds ? ".reduce" : "", rank, adds ? ".add" : "", register_list(2, rank)),
          inputs);
      return;
    }
    llvm::Value* ranks = inputs[3];
    inputs.erase(inputs.begin() + 3);
    const auto offsets = operation.attribute<std::size_t>(2);
    const std::size_t rank = inputs.size() - 3 - offsets;
    for (llvm::Value*& offset : llvm::drop_begin(inputs, 3 + rank))
      offset = ir_.CreateTrunc(offset, ir_.getInt16Ty());
    std::string modifiers;
    std::string further_operands = offsets > 0 ? ", " + register_list(3 + rank, offsets) : "";
    const auto add = [&](std::string_view modifier, llvm::Value* operand) {
      modifiers += modifier;
      further_operands += fmt::format(", ${}", inputs.size());
      inputs.push_back(operand);
    };
    if (operation.attribute<bool>(0)) add(".multicast::cluster", ir_.CreateTrunc(ranks, ir_.getInt16Ty()));
    if (operation.attribute<bool>(1)) add(".L2::cache_hint", evict_first_policy());
    ptx(fmt::format("cp.async.bulk.tensor.{}d.shared::cluster.global{}.mbarrier::complete_tx::bytes{} [$1], "
                    "[$0, {}], [$2]{};",
                    rank, offsets > 0 ? ".im2col" : "", modifiers, register_list(3, rank), further_operands),
        inputs);
  }

  void lower_wgmma(const Operation& operation) {
    const Elements& sums = elements(operation, 0);
    const auto input = operation.attribute<Scalar>(0);
    const bool a_in_registers = type_of(operation, 1) != u64;
    Elements inputs = a_in_registers ? matrix_operand(operation, 1) : elements(operation, 1);
    // Constants that are only overwritten need not be put in registers first.
    const bool is_fresh = operation.attribute<bool>(3) && llvm::all_of(sums, llvm::IsaPred<llvm::Constant>);
    const std::size_t first = (is_fresh ? 1 : 2) * sums.size();
    std::string text =
        fmt::format("wgmma.mma_async.sync.aligned.m64n{0}k{1}.{2} {3}, {4}, ${5}, {6}", 2 * sums.size(),
                    32 / byte_size(input), product_types(input), register_list(0, sums.size()),
                    a_in_registers ? register_list(first, 4) : fmt::format("${}", first),
                    first + inputs.size(), operation.attribute<bool>(3) ? 0 : 1);
    inputs.push_back(whole(operation, 2));
    if (is_float(input)) text += ", 1, 1";  // Neither factor is negated.
    if (byte_size(input) == 2 && !a_in_registers) text += fmt::format(", {}", operation.attribute(1));
    if (byte_size(input) == 2) text += fmt::format(", {}", operation.attribute(2));
    define(operation, is_fresh ? ptx(text + ";", inputs, Types(sums.size(), sums[0]->getType()))
                               : ptx_on(sums, text + ";", inputs));
  }

  // LLVM takes a wgmma's result as ready at once. Passing registers through an empty block pins what wrote
  // them before the fence, or what reads them after the wait.
  void pin_operands(const Operation& operation) {
    for (std::size_t i = 0; i < operation.operands.size(); ++i) {
      define(operation, from_words(ptx_on(to_words(elements(operation, i)), ""), type_of(operation, i)), i);
    }
  }

  void lower_mbarrier_arrive(const Operation& operation) {
    const std::string_view space = space_of(type_of(operation, 0));
    const int bytes = operation.attribute(0);
    // An arrival overtakes the warp's reads of shared memory that are still in flight. If it frees a tile,
    // TMA could then refill that under them. An arrival that announces bytes is the producer's, and frees
    // nothing.
    if (bytes == 0 && reads_tma_destinations_) ptx("fence.proxy.async.shared::cta;");
    ptx(bytes == 0 ? fmt::format("mbarrier.arrive.{}.b64 _, [$0];", space)
                   : fmt::format("mbarrier.arrive.expect_tx.{}.b64 _, [$0], {};", space, bytes),
        operands(operation));
  }

  // The instruction of an operation whose operands go to it as they are.
  [[nodiscard]] std::string plain_instruction(const Operation& operation) const {
    const int number = operation.attribute(0);
    switch (operation.opcode) {
      case Opcode::barrier:
        return number == 0 && uses_copies_ ? "cp.async.wait_all; bar.sync 0;" : "bar.sync 0;";
      case Opcode::wave_barrier: return "bar.warp.sync 0xffffffff;";
      case Opcode::cluster_barrier: return "barrier.cluster.arrive; barrier.cluster.wait;";
      case Opcode::cluster_start_barrier: return "barrier.cluster.arrive.relaxed; barrier.cluster.wait;";
      case Opcode::named_barrier:
        return fmt::format("bar.{} $0, {};", operation.attribute<bool>(1) ? "sync" : "arrive", number);
      case Opcode::set_registers:
        return fmt::format("setmaxnreg.{}.sync.aligned.u32 {};",
                           number < function_.entry_registers() ? "dec" : "inc", number);
      case Opcode::wait_for_previous_kernel: return "griddepcontrol.wait;";
      case Opcode::let_next_kernel_start: return "griddepcontrol.launch_dependents;";
      case Opcode::fence_async_proxy: return "fence.proxy.async.shared::cta;";
      case Opcode::fence_mbarrier_init: return "fence.mbarrier_init.release.cluster;";
      case Opcode::mbarrier_init: return fmt::format("mbarrier.init.shared::cta.b64 [$0], {};", number);
      case Opcode::mbarrier_wait:  // One try may time out.
        return "{ .reg .pred done; retry: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; @!done "
               "bra retry; }";
      case Opcode::mbarrier_await_copies: return "cp.async.mbarrier.arrive.shared::cta.b64 [$0];";
      case Opcode::copy_commit: return "cp.async.commit_group;";
      case Opcode::copy_wait: return fmt::format("cp.async.wait_group {};", number);
      case Opcode::tma_store_commit: return "cp.async.bulk.commit_group;";
      case Opcode::tma_store_wait: return fmt::format("cp.async.bulk.wait_group.read {};", number);
      case Opcode::tma_prefetch: return "prefetch.tensormap [$0];";
      case Opcode::wgmma_commit: return "wgmma.commit_group.sync.aligned;";
      default: throw std::logic_error("the verifier admitted an operation that the chip lacks");
    }
  }

  void lower_for_chip(const Operation& operation) override {
    llvm::Value* all_lanes = ir_.getInt32(~0U);
    const int number = operation.attribute(0);
    switch (operation.opcode) {
      case Opcode::thread_id: return define(operation, call_i32(nvvm_read_ptx_sreg_tid_x));
      case Opcode::block_id:
        return define(operation, call_i32(std::array{nvvm_read_ptx_sreg_ctaid_x, nvvm_read_ptx_sreg_ctaid_y,
                                                     nvvm_read_ptx_sreg_ctaid_z}
                                              .at(number)));
      case Opcode::grid_size:
        return define(operation, call_i32(std::array{nvvm_read_ptx_sreg_nctaid_x, nvvm_read_ptx_sreg_nctaid_y,
                                                     nvvm_read_ptx_sreg_nctaid_z}
                                              .at(number)));
      case Opcode::load: return lower_load_once(operation);
      case Opcode::cluster_rank: return define(operation, call_i32(nvvm_read_ptx_sreg_cluster_ctarank));
      case Opcode::map_to_rank:
        return define(operation, ir_.CreateIntToPtr(pure_ptx("mapa.shared::cluster.u32 $0, $1, $2;",
                                                             operands(operation), ir_.getInt32Ty()),
                                                    element_type(result_type(operation))));
      case Opcode::shuffle:
      case Opcode::uniform: {  // ptxas takes a broadcast from lane 0 as uniform.
        llvm::Value* lane = operation.opcode == Opcode::shuffle ? whole(operation, 1) : ir_.getInt32(0);
        return define(operation, call_i32(nvvm_shfl_sync_idx_i32,
                                          {all_lanes, whole(operation, 0), lane, ir_.getInt32(31)}));
      }
      case Opcode::shuffle_xor:
        return define(operation, call_i32(nvvm_shfl_sync_bfly_i32, {all_lanes, whole(operation, 0),
                                                                    ir_.getInt32(number), ir_.getInt32(31)}));
      case Opcode::shuffle_shift: {
        // The last operand has the lane bits that name a group, above the furthest lane that may be read.
        const int bounds = (32 - operation.attribute(1)) << 8 | (number < 0 ? 0 : 31);
        return define(operation, call_i32(number < 0 ? nvvm_shfl_sync_up_i32 : nvvm_shfl_sync_down_i32,
                                          {all_lanes, whole(operation, 0), ir_.getInt32(std::abs(number)),
                                           ir_.getInt32(bounds)}));
      }
      case Opcode::ballot:
        return define(operation,
                      ir_.CreateZExt(call_i32(nvvm_vote_ballot_sync, {all_lanes, whole(operation, 0)}),
                                     ir_.getInt64Ty()));
      case Opcode::atomic_load:
      case Opcode::atomic_store:
      case Opcode::atomic_update:
      case Opcode::compare_exchange:
      case Opcode::fence: return lower_atomic(operation);
      case Opcode::mma: return lower_mma(operation);
      case Opcode::load_matrices:
      case Opcode::store_matrices: return lower_matrix_access(operation);
      case Opcode::mbarrier_arrive: return lower_mbarrier_arrive(operation);
      case Opcode::tma_load:
      case Opcode::tma_store: return lower_tma(operation);
      case Opcode::wgmma: return lower_wgmma(operation);
      case Opcode::copy_async: return lower_copy_async(operation);
      case Opcode::wgmma_fence:
        pin_operands(operation);
        ptx("wgmma.fence.sync.aligned;");
        return;
      case Opcode::wgmma_wait:
        ptx(fmt::format("wgmma.wait_group.sync.aligned {};", number));
        return pin_operands(operation);
      default: ptx(plain_instruction(operation), operands(operation));
    }
  }

  bool uses_copies_ = function_.uses(Opcode::copy_async);
  bool reads_tma_destinations_ = threads_read_tma_destinations(function_);
};

}  // namespace

void lower(const ir::Function& function, llvm::Module& module, Lines lines) {
  PtxLowering(function, module).run(lines);
}

// Other kernels should still load with CUDA 12.0.
void declare_needed_version(std::string& ptx) {
  constexpr std::string_view oldest = "\n.version 8.0";
  const bool is_hopper = ptx.find("\n.target sm_90") != std::string::npos;
  int minor = 0;
  for (const llvm::StringRef line : llvm::split(ptx, '\n')) {
    const bool has_fp8 = line.contains(".e4m3") || line.contains(".e5m2");
    const bool is_vector_atomic = line.starts_with("\tatom.") && line.contains('{');
    if (is_vector_atomic || (has_fp8 && !is_hopper)) minor = std::max(minor, 1);
    if (has_fp8 && line.starts_with("\tmma.")) minor = 4;
  }
  if (const std::size_t at = ptx.find(oldest); at != std::string::npos)
    ptx.replace(at, oldest.size(), fmt::format("\n.version 8.{}", minor));
}

}  // namespace wavesmith::codegen::nvptx
