#include "codegen/lowering.hpp"

#include <cmath>

#include <fmt/core.h>
#include <llvm/IR/InlineAsm.h>
#include <llvm/IR/IntrinsicsAMDGPU.h>
#include <llvm/IR/MDBuilder.h>
#include <llvm/IR/Module.h>

#include "codegen/amdgpu/lanes.hpp"
#include "codegen/backend.hpp"
#include "support/bits.hpp"
#include "target/description.hpp"
#include "wavesmith/ir/memory_model.hpp"

namespace wavesmith::codegen::amdgpu {
namespace {

using ir::Opcode;
using ir::Operation;
using llvm::AtomicOrdering;
using namespace llvm::Intrinsic;

bool is_e4m3(Scalar format) { return format == e4m3 || format == e4m3fnuz; }

class AmdLowering : public Lowering {
 public:
  AmdLowering(const ir::Function& function, llvm::Module& module)
      : Lowering(function, module),
        copies_to_lds_(function.uses(Opcode::buffer_load_to_lds) ||
                       function.uses(Opcode::global_load_to_lds)) {
    llvm::MDBuilder metadata(module.getContext());
    llvm::MDNode* domain = metadata.createAliasScopeDomain("lds");
    copy_scope_ = llvm::MDNode::get(module.getContext(), metadata.createAliasScope("copies", domain));
    access_scope_ = llvm::MDNode::get(module.getContext(), metadata.createAliasScope("accesses", domain));
  }

 private:
  void annotate(llvm::Function& kernel) override {
    kernel.setCallingConv(llvm::CallingConv::AMDGPU_KERNEL);
    kernel.setVisibility(llvm::GlobalValue::ProtectedVisibility);
    kernel.addFnAttr("amdgpu-flat-work-group-size", fmt::format("{0},{0}", function_.options.threads));
    if (const int blocks = function_.options.min_blocks_per_unit; blocks > 1) {
      // A compute unit has four SIMDs.
      const int waves = blocks * ((function_.options.threads + 63) / 64);
      kernel.addFnAttr("amdgpu-waves-per-eu", std::to_string((waves + 3) / 4));
    }
    kernel.addFnAttr("uniform-work-group-size", "true");
    module_.addModuleFlag(llvm::Module::Error, "amdhsa_code_object_version", 500);
  }

  llvm::Value* shared_memory() override {
    auto* type = llvm::ArrayType::get(ir_.getInt8Ty(), function_.shared_bytes());
    auto* lds = new llvm::GlobalVariable(module_, type, false, llvm::GlobalValue::InternalLinkage,
                                         llvm::PoisonValue::get(type), "wavesmith.lds", nullptr,
                                         llvm::GlobalValue::NotThreadLocal, 3);
    lds->setAlignment(llvm::Align(1024));
    return lds;
  }

  [[nodiscard]] bool carries_whole(Type type) const override {
    return type.element != i1 && type.bytes() <= 64 && is_power_of_two(type.length);
  }

  // The author's waits order LDS accesses against copies. Unless told so, LLVM waits for every copy before
  // each read.
  void annotate_access(llvm::Instruction& access, Type pointer) override {
    if (!copies_to_lds_ || pointer.space != AddressSpace::shared) return;
    access.setMetadata(llvm::LLVMContext::MD_alias_scope, access_scope_);
    access.setMetadata(llvm::LLVMContext::MD_noalias, copy_scope_);
  }

  llvm::CallInst* call(ID id, llvm::ArrayRef<llvm::Value*> arguments = {}, llvm::Type* result = nullptr) {
    return ir_.CreateIntrinsic(result != nullptr ? result : ir_.getVoidTy(), id, arguments);
  }
  llvm::Value* call_i32(ID id, llvm::ArrayRef<llvm::Value*> arguments = {}) {
    return call(id, arguments, ir_.getInt32Ty());
  }
  llvm::Value* immediate(const Operation& operation, int attribute) {
    return ir_.getInt32(operation.attribute(attribute));
  }

  llvm::Value* approximate(Opcode opcode, llvm::Value* x) override {
    constexpr std::array ids = {amdgcn_exp2, amdgcn_log, amdgcn_sqrt, amdgcn_rcp, amdgcn_rsq};
    return call(ids.at(static_cast<int>(opcode) - static_cast<int>(Opcode::approx_exp2)), {x}, x->getType());
  }

  // The instruction's selector has a byte for each of our digits.
  llvm::Value* permute_bytes(llvm::Value* low, llvm::Value* high, llvm::Value* selector) override {
    llvm::Value* first = ir_.CreateAnd(selector, 0xFF);
    llvm::Value* halves = ir_.CreateOr(first, ir_.CreateShl(ir_.CreateAnd(selector, 0xFF00), 8));
    return call_i32(amdgcn_perm,
                    {high, low, ir_.CreateAnd(ir_.CreateOr(halves, ir_.CreateShl(halves, 4)), 0x07070707)});
  }

  // bf16 computes in f32. Packed f32 cannot issue while an MFMA runs, as plain instructions can.
  [[nodiscard]] bool computes_in_pairs(Opcode opcode, Scalar element) const override {
    if (llvm::is_contained({Opcode::min, Opcode::max, Opcode::abs}, opcode)) return element == f16;
    return llvm::is_contained({Opcode::add, Opcode::sub, Opcode::mul, Opcode::fma, Opcode::neg}, opcode) &&
           (element == f16 || ((element == f32 || element == bf16) && !multiplies_matrices_));
  }

  // CDNA2 and CDNA3 round to bf16 with integers. LLVM's expansion spends one more instruction on a NaN's
  // payload.
  llvm::Value* to_halves(Scalar format, llvm::Value* low, llvm::Value* high) override {
    if (format != bf16 || function_.target->chip == Chip::gfx950)
      return Lowering::to_halves(format, low, high);
    const auto rounded = [&](llvm::Value* x) {
      llvm::Value* bits = ir_.CreateBitCast(x, ir_.getInt32Ty());
      llvm::Value* is_odd = ir_.CreateAnd(ir_.CreateLShr(bits, 16), 1);
      return ir_.CreateSelect(ir_.CreateFCmpUNO(x, x), ir_.getInt32(0x7FC00000),
                              ir_.CreateAdd(ir_.CreateAdd(bits, is_odd), ir_.getInt32(0x7FFF)));
    };
    llvm::Value* first = rounded(low);
    return ir_.CreateBitCast(permute_bytes(first, rounded(high), ir_.getInt32(0x7632)),
                             whole_type(vector_of(bf16, 2)));
  }

  // The conversion turns an overflow into NaN. This saturates it, and lets a NaN through.
  llvm::Value* saturated(Scalar format, llvm::Value* x) {
    const double largest = decode(format, encode(format, HUGE_VAL));
    llvm::Value* high = llvm::ConstantFP::get(x->getType(), largest);
    llvm::Value* low = llvm::ConstantFP::get(x->getType(), -largest);
    if (function_.target->chip == Chip::gfx950) return ir_.CreateMinimum(ir_.CreateMaximum(x, low), high);
    llvm::Value* clamped = call(amdgcn_fmed3, {x, low, high}, x->getType());
    return ir_.CreateSelect(ir_.CreateFCmpUNO(x, x), x, clamped);
  }

  // Each instruction fills one half of a word, and keeps the other.
  Elements to_fp8(Scalar format, llvm::ArrayRef<llvm::Value*> floats) override {
    llvm::Value* word = nullptr;
    for (std::size_t i = 0; i < floats.size(); i += 2) {
      llvm::Value* first = saturated(format, floats[i]);
      llvm::Value* second = i + 1 < floats.size() ? saturated(format, floats[i + 1]) : first;
      if (i == 0) word = ir_.CreateBitCast(first, ir_.getInt32Ty());  // Any register that is free afterwards.
      word = call_i32(is_e4m3(format) ? amdgcn_cvt_pk_fp8_f32 : amdgcn_cvt_pk_bf8_f32,
                      {first, second, word, ir_.getInt1(i != 0)});
    }
    Elements bytes = split(ir_.CreateBitCast(word, whole_type(vector_of(format, 4))));
    bytes.resize(floats.size());
    return bytes;
  }

  Elements from_fp8(Scalar format, llvm::ArrayRef<llvm::Value*> bytes) override {
    llvm::Value* word =
        ir_.CreateZExt(ir_.CreateBitCast(join(bytes), ir_.getIntNTy(8 * bytes.size())), ir_.getInt32Ty());
    if (bytes.size() == 1)
      return {call(is_e4m3(format) ? amdgcn_cvt_f32_fp8 : amdgcn_cvt_f32_bf8, {word, ir_.getInt32(0)},
                   ir_.getFloatTy())};
    Elements floats;
    for (std::size_t i = 0; i < bytes.size(); i += 2) {
      llvm::append_range(floats, split(call(is_e4m3(format) ? amdgcn_cvt_pk_f32_fp8 : amdgcn_cvt_pk_f32_bf8,
                                            {word, ir_.getInt1(i != 0)}, whole_type(vector_of(f32, 2)))));
    }
    return floats;
  }

  llvm::SyncScope::ID scope_named(llvm::StringRef name) {
    return ir_.getContext().getOrInsertSyncScopeID(name);
  }

  void lower_atomic(const Operation& operation) {
    constexpr std::array orders = {AtomicOrdering::Monotonic, AtomicOrdering::Acquire,
                                   AtomicOrdering::Release, AtomicOrdering::AcquireRelease};
    const AtomicOrdering order = orders.at(operation.attribute(0));
    const auto scope = scope_named(std::array{"workgroup", "agent", ""}.at(operation.attribute(1)));
    if (operation.opcode == Opcode::fence) {
      ir_.CreateFence(order, scope);
      return;
    }
    const Scalar element = type_of(operation, 0).element;
    const llvm::Align alignment(byte_size(element));
    llvm::Value* pointer = whole(operation, 0);
    if (operation.opcode == Opcode::atomic_load) {
      llvm::LoadInst* load = ir_.CreateAlignedLoad(element_type(element), pointer, alignment);
      load->setAtomic(order, scope);
      define(operation, load);
    } else if (operation.opcode == Opcode::atomic_store) {
      ir_.CreateAlignedStore(whole(operation, 1), pointer, alignment)->setAtomic(order, scope);
    } else if (operation.opcode == Opcode::compare_exchange) {
      auto* exchange =
          ir_.CreateAtomicCmpXchg(pointer, whole(operation, 1), whole(operation, 2), alignment, order,
                                  llvm::AtomicCmpXchgInst::getStrongestFailureOrdering(order), scope);
      define(operation, ir_.CreateExtractValue(exchange, 0));
    } else {
      using Update = llvm::AtomicRMWInst;
      const bool has_sign = is_signed_integer(element);
      const std::array updates = {is_float(element) ? Update::FAdd : Update::Add,
                                  has_sign ? Update::Min : Update::UMin,
                                  has_sign ? Update::Max : Update::UMax,
                                  Update::And,
                                  Update::Or,
                                  Update::Xor,
                                  Update::Xchg};
      // Two halves take one instruction. For one alone, LLVM loops over a compare-and-swap of its word.
      const llvm::ArrayRef<llvm::Value*> changes = elements(operation, 1);
      const int step = byte_size(element) == 2 && changes.size() % 2 == 0 ? 2 : 1;
      Elements old;
      for (std::size_t i = 0; i < changes.size(); i += step) {
        llvm::Value* place = ir_.CreateConstGEP1_32(element_type(element), pointer, i);
        llvm::append_range(old, split(ir_.CreateAtomicRMW(
                                    updates.at(operation.attribute(2)), place, join(changes.slice(i, step)),
                                    llvm::Align(alignment.value() * step), order, scope)));
      }
      define(operation, std::move(old));
    }
  }

  // s_waitcnt. The largest value of a counter means that it is not waited for.
  void wait_for(unsigned memory_operations, unsigned lds_operations) {
    call(amdgcn_s_waitcnt, {ir_.getInt32((memory_operations & 15) | 7 << 4 | lds_operations << 8 |
                                         (memory_operations >> 4) << 14)});
  }

  // Since the last barrier. In a ping-pong, a needless wait lies between one wave's MFMAs and the other's.
  bool may_have_used_lds() {
    for (const llvm::Instruction& earlier : llvm::reverse(*ir_.GetInsertBlock())) {
      const auto* called = llvm::dyn_cast<llvm::CallInst>(&earlier);
      const ID id = called != nullptr ? called->getIntrinsicID() : not_intrinsic;
      if (id == amdgcn_s_barrier) return false;
      const bool only_orders = llvm::isa<llvm::FenceInst>(earlier) || id == amdgcn_sched_barrier ||
                               id == amdgcn_sched_group_barrier || id == amdgcn_s_setprio;
      if (!only_orders && earlier.mayReadOrWriteMemory()) return true;
    }
    return true;
  }

  void lower_barrier(bool keep_copies) {
    // Without fences LLVM moves LDS accesses across s_barrier. Those of workgroup scope also drain every
    // copy, so the other kind of barrier has fences of wave scope, which emit nothing, and its own wait for
    // LDS.
    const auto scope = scope_named(keep_copies ? "wavefront" : "workgroup");
    ir_.CreateFence(AtomicOrdering::Release, scope);
    // A later release waits only for its own wave's stores, so the full barrier finishes those of every wave.
    if (!keep_copies || may_have_used_lds()) wait_for(keep_copies ? 63 : 0, 0);
    call(amdgcn_s_barrier);
    ir_.CreateFence(AtomicOrdering::Acquire, scope);
  }

  void lower_mma(const Operation& operation) {
    const int size = operation.attribute(0);
    const Type fragment = type_of(operation, 0);
    llvm::Value* zero = ir_.getInt32(0);
    if (fragment.bytes() == 32) {  // f8f6f4. Two constant scales of 0 select its unscaled form.
      llvm::Value* format = ir_.getInt32(is_e4m3(fragment.element) ? 0 : 1);
      return call_f8f6f4(operation, {format, format, zero, zero, zero, zero});
    }
    std::string suffix;
    llvm::Type* operand = whole_type(fragment);
    if (is_fp8(fragment.element)) {
      suffix = is_e4m3(fragment.element) ? ".fp8.fp8" : ".bf8.bf8";
      operand = ir_.getInt64Ty();
    } else if (fragment.element == i8 && fragment.length == 4) {
      suffix = "i8";
      operand = ir_.getInt32Ty();
    } else if (fragment.element == i8) {
      suffix = ".i8";
      operand = fragment.length == 8 ? ir_.getInt64Ty() : whole_type(vector_of(i32, 4));
    } else if (operation.attribute<bool>(3)) {
      suffix = ".xf32";
    } else if (fragment.length == 8) {
      suffix = fmt::format(".{}", name_of(fragment.element));
    } else if (fragment.element == bf16) {
      suffix = "bf16.1k";
      operand = whole_type(vector_of(i16, 4));
    } else {
      suffix = name_of(fragment.element);
    }
    const ID id =
        lookupIntrinsicID(fmt::format("llvm.amdgcn.mfma.{3}.{0}x{0}x{1}{2}", size, operation.attribute(2),
                                      suffix, name_of(accumulator_for(fragment.element))));
    llvm::Value* a = ir_.CreateBitCast(whole(operation, 0), operand);
    llvm::Value* b = ir_.CreateBitCast(whole(operation, 1), operand);
    llvm::Value* sums = whole(operation, 2);
    define(operation, call(id, {a, b, sums, zero, zero, zero}, sums->getType()));
  }

  // `controls` are the two formats, then each scale's byte and register.
  void call_f8f6f4(const Operation& operation, const Elements& controls) {
    Elements arguments;
    for (const int side : {0, 1})
      arguments.push_back(ir_.CreateBitCast(whole(operation, side), whole_type(vector_of(u32, 8))));
    arguments.push_back(whole(operation, 2));
    llvm::append_range(arguments, controls);
    const ID id = operation.attribute(0) == 16 ? amdgcn_mfma_scale_f32_16x16x128_f8f6f4
                                               : amdgcn_mfma_scale_f32_32x32x64_f8f6f4;
    define(operation, call(id, arguments, arguments[2]->getType()));
  }

  void lower_scaled_mma(const Operation& operation) {
    // LLVM reads two scales that are, or fold to, the constant 0 as "unscaled", although the byte 0 means
    // 2^-127. So one of them is hidden from it.
    auto* type = llvm::FunctionType::get(ir_.getInt32Ty(), {ir_.getInt32Ty()}, false);
    llvm::CallInst* a_scale =
        ir_.CreateCall(llvm::InlineAsm::get(type, "", "=v,0", false), whole(operation, 3));
    a_scale->setDoesNotAccessMemory();
    a_scale->setDoesNotThrow();
    a_scale->addFnAttr(llvm::Attribute::WillReturn);
    call_f8f6f4(operation, {immediate(operation, 1), immediate(operation, 2), immediate(operation, 3),
                            a_scale, immediate(operation, 4), whole(operation, 4)});
  }

  llvm::Value* buffer_resource(const Operation& operation) {
    constexpr std::uint32_t raw_buffer_flags = 0x00027000;
    llvm::Value* bytes = ir_.CreateZExt(whole(operation, 1), ir_.getInt64Ty());
    return call(amdgcn_make_buffer_rsrc,
                {whole(operation, 0), ir_.getInt16(0), bytes, ir_.getInt32(raw_buffer_flags)},
                ir_.getPtrTy(8));
  }

  llvm::Type* buffer_data_type(Type type) {
    return type.bytes() < 4 ? ir_.getIntNTy(8 * type.bytes()) : whole_type(vector_of(u32, type.bytes() / 4));
  }

  // CDNA2 has only glc, in sc0's place, which reaches past L1.
  llvm::Value* cache_bits(const Operation& operation) {
    constexpr int sc1 = 16;
    const int bits = operation.attribute(0);
    if (detail::description_of(*function_.target).has_scope_bits || (bits & sc1) == 0)
      return ir_.getInt32(bits);
    return ir_.getInt32((bits - sc1) | 1);
  }

  // The scalar offset stays 0, because sources disagree on whether the range check counts it.
  void lower_buffer_access(const Operation& operation) {
    llvm::Value* resource = buffer_resource(operation);
    llvm::Value* offset = whole(operation, 2);
    llvm::Value* zero = ir_.getInt32(0);
    llvm::Value* cache = cache_bits(operation);
    if (operation.opcode == Opcode::buffer_load) {
      define(operation, call(amdgcn_raw_ptr_buffer_load, {resource, offset, zero, cache},
                             buffer_data_type(result_type(operation))));
    } else if (operation.opcode == Opcode::buffer_store) {
      llvm::Value* data = ir_.CreateBitCast(whole(operation, 3), buffer_data_type(type_of(operation, 3)));
      call(amdgcn_raw_ptr_buffer_store, {data, resource, offset, zero, cache});
    } else {
      copy_to_lds(amdgcn_raw_ptr_buffer_load_lds,
                  {resource, whole(operation, 3), immediate(operation, 1), offset, zero, zero, cache});
    }
  }

  void copy_to_lds(ID id, llvm::ArrayRef<llvm::Value*> arguments) {
    call(id, arguments)->setMetadata(llvm::LLVMContext::MD_alias_scope, copy_scope_);
  }

  llvm::Value* zero_bytes() {
    constexpr const char* name = "wavesmith.zeros";
    auto* type = llvm::ArrayType::get(ir_.getInt8Ty(), 16);
    return module_.getOrInsertGlobal(name, type, [&] {
      auto* zeros = new llvm::GlobalVariable(module_, type, true, llvm::GlobalValue::InternalLinkage,
                                             llvm::Constant::getNullValue(type), name, nullptr,
                                             llvm::GlobalValue::NotThreadLocal, 1);
      zeros->setAlignment(llvm::Align(16));
      return zeros;
    });
  }

  void lower_read_transposed(const Operation& operation) {
    const bool bytes = byte_size(result_type(operation).element) == 1;
    llvm::CallInst* read =
        call(bytes ? amdgcn_ds_read_tr8_b64 : amdgcn_ds_read_tr16_b64, {whole(operation, 0)},
             whole_type(bytes ? vector_of(u32, 2) : vector_of(u16, 4)));
    annotate_access(*read, type_of(operation, 0));
    define(operation, read);
  }

  void lower_for_chip(const Operation& operation) override {
    switch (operation.opcode) {
      case Opcode::thread_id: define(operation, call_i32(amdgcn_workitem_id_x)); break;
      case Opcode::block_id: {
        constexpr std::array ids = {amdgcn_workgroup_id_x, amdgcn_workgroup_id_y, amdgcn_workgroup_id_z};
        define(operation, call_i32(ids.at(operation.attribute(0))));
        break;
      }
      case Opcode::grid_size: {  // The first three hidden arguments.
        llvm::Value* hidden = call(amdgcn_implicitarg_ptr, {}, ir_.getPtrTy(4));
        define(operation, ir_.CreateLoad(ir_.getInt32Ty(), ir_.CreateConstGEP1_32(ir_.getInt32Ty(), hidden,
                                                                                  operation.attribute(0))));
        break;
      }
      case Opcode::barrier: lower_barrier(operation.attribute<bool>(0)); break;
      case Opcode::wave_barrier:
        ir_.CreateFence(AtomicOrdering::Release, scope_named("wavefront"));
        call(amdgcn_wave_barrier);
        ir_.CreateFence(AtomicOrdering::Acquire, scope_named("wavefront"));
        break;
      case Opcode::shuffle:
        define(operation, read_lane(ir_, whole(operation, 0), whole(operation, 1)));
        break;
      case Opcode::shuffle_xor:
        define(operation, shuffle_xor(ir_, whole(operation, 0), operation.attribute(0)));
        break;
      case Opcode::shuffle_shift:
        define(operation,
               shift_lanes(ir_, whole(operation, 0), operation.attribute(0), operation.attribute(1)));
        break;
      case Opcode::ballot:
        define(operation, call(amdgcn_ballot, {whole(operation, 0)}, ir_.getInt64Ty()));
        break;
      case Opcode::uniform: define(operation, call_i32(amdgcn_readfirstlane, {whole(operation, 0)})); break;
      case Opcode::mma: lower_mma(operation); break;
      case Opcode::scaled_mma: lower_scaled_mma(operation); break;
      case Opcode::buffer_load:
      case Opcode::buffer_store:
      case Opcode::buffer_load_to_lds: lower_buffer_access(operation); break;
      case Opcode::global_load_to_lds:
        copy_to_lds(amdgcn_global_load_lds,
                    {whole(operation, 0), whole(operation, 1), immediate(operation, 1), ir_.getInt32(0),
                     cache_bits(operation)});
        break;
      case Opcode::zero_bytes: define(operation, zero_bytes()); break;
      case Opcode::wait_lds_copies: {
        // The fences keep LLVM from moving copies or reads across the wait.
        ir_.CreateFence(AtomicOrdering::Release, scope_named("wavefront"));
        wait_for(operation.attribute(0), 15);
        ir_.CreateFence(AtomicOrdering::Acquire, scope_named("wavefront"));
        break;
      }
      case Opcode::read_transposed: lower_read_transposed(operation); break;
      case Opcode::schedule_barrier: call(amdgcn_sched_barrier, {immediate(operation, 0)}); break;
      case Opcode::schedule_group:
        call(amdgcn_sched_group_barrier, {immediate(operation, 0), immediate(operation, 1), ir_.getInt32(0)});
        break;
      case Opcode::set_priority: call(amdgcn_s_setprio, {ir_.getInt16(operation.attribute(0))}); break;
      default: lower_atomic(operation);
    }
  }

  bool copies_to_lds_;
  bool multiplies_matrices_ = function_.uses(Opcode::mma) || function_.uses(Opcode::scaled_mma);
  llvm::MDNode* copy_scope_;
  llvm::MDNode* access_scope_;
};

}  // namespace

void lower(const ir::Function& function, llvm::Module& module, Lines lines) {
  AmdLowering(function, module).run(lines);
}

}  // namespace wavesmith::codegen::amdgpu
