// The elementwise operations. No fast-math flag is ever set, so nothing is fused or reassociated.
#include "codegen/lowering.hpp"

namespace wavesmith::codegen {

using ir::Opcode;
namespace intrinsic = llvm::Intrinsic;

llvm::Value* Lowering::lower_integer(Opcode opcode, bool has_sign, llvm::ArrayRef<llvm::Value*> inputs) {
  llvm::Value* a = inputs.front();
  llvm::Value* b = inputs.back();
  const auto shift_count = [&] { return ir_.CreateAnd(b, a->getType()->getIntegerBitWidth() - 1); };
  switch (opcode) {
    case Opcode::add: return ir_.CreateAdd(a, b);
    case Opcode::sub: return ir_.CreateSub(a, b);
    case Opcode::mul: return ir_.CreateMul(a, b);
    case Opcode::div: return has_sign ? ir_.CreateSDiv(a, b) : ir_.CreateUDiv(a, b);
    case Opcode::rem: return has_sign ? ir_.CreateSRem(a, b) : ir_.CreateURem(a, b);
    case Opcode::min: return ir_.CreateBinaryIntrinsic(has_sign ? intrinsic::smin : intrinsic::umin, a, b);
    case Opcode::max: return ir_.CreateBinaryIntrinsic(has_sign ? intrinsic::smax : intrinsic::umax, a, b);
    case Opcode::bit_and: return ir_.CreateAnd(a, b);
    case Opcode::bit_or: return ir_.CreateOr(a, b);
    case Opcode::bit_xor: return ir_.CreateXor(a, b);
    case Opcode::shl: return ir_.CreateShl(a, shift_count());
    case Opcode::shr: return has_sign ? ir_.CreateAShr(a, shift_count()) : ir_.CreateLShr(a, shift_count());
    case Opcode::neg: return ir_.CreateNeg(a);
    case Opcode::abs: return has_sign ? ir_.CreateBinaryIntrinsic(intrinsic::abs, a, ir_.getFalse()) : a;
    case Opcode::popcount: return ir_.CreateUnaryIntrinsic(intrinsic::ctpop, a);
    case Opcode::equal: return ir_.CreateICmpEQ(a, b);
    case Opcode::not_equal: return ir_.CreateICmpNE(a, b);
    case Opcode::less: return has_sign ? ir_.CreateICmpSLT(a, b) : ir_.CreateICmpULT(a, b);
    default: return has_sign ? ir_.CreateICmpSLE(a, b) : ir_.CreateICmpULE(a, b);
  }
}

llvm::Value* Lowering::lower_float(Opcode opcode, llvm::ArrayRef<llvm::Value*> inputs) {
  llvm::Value* a = inputs.front();
  llvm::Value* b = inputs.back();
  const auto call = [&](intrinsic::ID id) { return ir_.CreateIntrinsic(id, {a->getType()}, inputs); };
  switch (opcode) {
    case Opcode::add: return ir_.CreateFAdd(a, b);
    case Opcode::sub: return ir_.CreateFSub(a, b);
    case Opcode::mul: return ir_.CreateFMul(a, b);
    case Opcode::div: return ir_.CreateFDiv(a, b);
    case Opcode::min: return call(intrinsic::minimumnum);
    case Opcode::max: return call(intrinsic::maximumnum);
    case Opcode::neg: return ir_.CreateFNeg(a);
    case Opcode::abs: return call(intrinsic::fabs);
    case Opcode::sqrt: return call(intrinsic::sqrt);
    case Opcode::floor: return call(intrinsic::floor);
    case Opcode::round_even: return call(intrinsic::roundeven);
    case Opcode::fma: return call(intrinsic::fma);
    case Opcode::equal: return ir_.CreateFCmpOEQ(a, b);
    case Opcode::not_equal: return ir_.CreateFCmpUNE(a, b);
    case Opcode::less: return ir_.CreateFCmpOLT(a, b);
    case Opcode::less_equal: return ir_.CreateFCmpOLE(a, b);
    default: return approximate(opcode, a);
  }
}

llvm::Value* Lowering::convert(llvm::Value* value, Scalar from, Scalar to) {
  llvm::Type* type = element_type(to);
  if (is_fp8(from)) return from_fp8(from, value);
  if (to == i1) {
    llvm::Value* zero = llvm::Constant::getNullValue(value->getType());
    return is_float(from) ? ir_.CreateFCmpUNE(value, zero) : ir_.CreateICmpNE(value, zero);
  }
  if (is_float(from) && is_float(to)) return ir_.CreateFPCast(value, type);
  if (is_float(from)) {
    return ir_.CreateIntrinsic(is_signed_integer(to) ? intrinsic::fptosi_sat : intrinsic::fptoui_sat,
                               {type, value->getType()}, {value});
  }
  if (is_float(to))
    return is_signed_integer(from) ? ir_.CreateSIToFP(value, type) : ir_.CreateUIToFP(value, type);
  return ir_.CreateIntCast(value, type, is_signed_integer(from));
}

void Lowering::lower_cast(const ir::Operation& operation) {
  const Scalar from = type_of(operation, 0).element;
  const Scalar to = result_type(operation).element;
  const Elements& inputs = elements(operation, 0);
  // The chips narrow two floats in one instruction.
  const bool in_pairs = is_fp8(to) || (from == f32 && (to == f16 || to == bf16) && inputs.size() % 2 == 0);
  Elements outputs;
  for (std::size_t i = 0; i < inputs.size(); i += in_pairs ? 2 : 1) {
    if (!in_pairs) {
      outputs.push_back(convert(inputs[i], from, to));
      continue;
    }
    llvm::Value* second = inputs[std::min(i + 1, inputs.size() - 1)];
    llvm::Type* pair = whole_type(vector_of(to, 2));
    llvm::append_range(outputs, split(is_fp8(to) ? ir_.CreateBitCast(to_fp8_pair(to, inputs[i], second), pair)
                                                 : ir_.CreateFPTrunc(join({inputs[i], second}), pair)));
  }
  outputs.resize(inputs.size());
  define(operation, std::move(outputs));
}

void Lowering::lower_elementwise(const ir::Operation& operation) {
  const Opcode opcode = operation.opcode;
  if (opcode == Opcode::cast) return lower_cast(operation);
  const Scalar element = type_of(operation, 0).element;
  Elements outputs(result_type(operation).length);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    llvm::SmallVector<llvm::Value*, 3> inputs;
    for (const ir::ValueId operand : operation.operands) inputs.push_back(values_[operand][i]);
    if (opcode == Opcode::select) {
      outputs[i] = ir_.CreateSelect(inputs[2], inputs[0], inputs[1]);
    } else {
      outputs[i] = is_float(element) ? lower_float(opcode, inputs)
                                     : lower_integer(opcode, is_signed_integer(element), inputs);
    }
  }
  define(operation, std::move(outputs));
}

}  // namespace wavesmith::codegen
