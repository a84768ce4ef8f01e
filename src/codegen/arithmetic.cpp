// The elementwise operations. No fast-math flag is ever set, so nothing is fused or reassociated.
#include <bit>
#include <cmath>

#include "codegen/lowering.hpp"

namespace wavesmith::codegen {

using ir::Opcode;
namespace intrinsic = llvm::Intrinsic;

namespace {

// A bf16 that is half of a word becomes an f32 by a shift or a mask. From `cvt`, ptxas makes two instructions
// for the upper half. It gives null for any other.
llvm::Value* widened_from_word(llvm::IRBuilderBase& ir, llvm::Value* half) {
  auto* part = llvm::dyn_cast<llvm::ExtractElementInst>(half);
  auto* halves = part != nullptr ? llvm::dyn_cast<llvm::BitCastInst>(part->getVectorOperand()) : nullptr;
  if (halves == nullptr || !halves->getSrcTy()->isIntOrIntVectorTy(32)) return nullptr;
  const auto* place = llvm::dyn_cast<llvm::ConstantInt>(part->getIndexOperand());
  if (place == nullptr) return nullptr;
  llvm::Value* word = halves->getOperand(0);
  if (word->getType()->isVectorTy()) word = ir.CreateExtractElement(word, place->getZExtValue() / 2);
  return ir.CreateBitCast(
      place->getZExtValue() % 2 == 0 ? ir.CreateShl(word, 16) : ir.CreateAnd(word, 0xFFFF0000),
      ir.getFloatTy());
}

}  // namespace

llvm::Value* Lowering::lower_integer(Opcode opcode, bool has_sign, llvm::ArrayRef<llvm::Value*> inputs) {
  llvm::Value* a = inputs.front();
  llvm::Value* b = inputs.back();
  const unsigned width = a->getType()->getIntegerBitWidth();
  const auto shift_count = [&] { return ir_.CreateAnd(b, width - 1); };
  switch (opcode) {
    case Opcode::add: return ir_.CreateAdd(a, b);
    case Opcode::sub: return ir_.CreateSub(a, b);
    case Opcode::mul: return ir_.CreateMul(a, b);
    case Opcode::mul_hi: {
      llvm::Value* wide_a = ir_.CreateIntCast(a, ir_.getIntNTy(2 * width), has_sign);
      llvm::Value* wide_b = ir_.CreateIntCast(b, wide_a->getType(), has_sign);
      return ir_.CreateTrunc(ir_.CreateLShr(ir_.CreateMul(wide_a, wide_b), width), a->getType());
    }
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
    case Opcode::clz: return ir_.CreateBinaryIntrinsic(intrinsic::ctlz, a, ir_.getFalse());
    case Opcode::permute_bytes: return permute_bytes(a, inputs[1], inputs[2]);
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
    case Opcode::ceil: return call(intrinsic::ceil);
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
  if (to == i1) {
    llvm::Value* zero = llvm::Constant::getNullValue(value->getType());
    return is_float(from) ? ir_.CreateFCmpUNE(value, zero) : ir_.CreateICmpNE(value, zero);
  }
  if (from == bf16 && to == f32 && !function_.target->is_amd()) {
    if (llvm::Value* widened = widened_from_word(ir_, value)) return widened;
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

llvm::Value* Lowering::to_halves(Scalar format, llvm::Value* low, llvm::Value* high) {
  return ir_.CreateFPTrunc(join({low, high}), whole_type(vector_of(format, 2)));
}

// For a chip with no such instruction. It rounds to nearest even and saturates, as the instructions do.
llvm::Value* Lowering::encode_fp8(Scalar format, llvm::Value* number) {
  const int mantissa_bits = format == e4m3 ? 3 : 2;
  const int bias = format == e4m3 ? 7 : 15;
  const int dropped = 23 - mantissa_bits;
  const auto constant = [&](double value) { return ir_.getInt32(encode(f32, value)); };
  llvm::Value* bits = ir_.CreateBitCast(number, ir_.getInt32Ty());
  llvm::Value* magnitude = ir_.CreateAnd(bits, 0x7FFFFFFF);
  llvm::Value* clamped = ir_.CreateBinaryIntrinsic(intrinsic::umin, magnitude,
                                                   constant(decode(format, encode(format, HUGE_VAL))));
  llvm::Value* is_odd = ir_.CreateAnd(ir_.CreateLShr(clamped, dropped), 1);
  const int rounding_and_bias = (1 << (dropped - 1)) - 1 - ((127 - bias) << 23);
  llvm::Value* normal =
      ir_.CreateLShr(ir_.CreateAdd(ir_.CreateAdd(clamped, is_odd),
                                   ir_.getInt32(static_cast<std::uint32_t>(rounding_and_bias))),
                     dropped);
  // The last place of this float is that of a subnormal fp8, so adding it rounds.
  llvm::Value* rounder = constant(std::ldexp(1, 1 - bias + dropped));
  llvm::Value* sum = ir_.CreateFAdd(ir_.CreateBitCast(clamped, number->getType()),
                                    ir_.CreateBitCast(rounder, number->getType()));
  llvm::Value* subnormal = ir_.CreateSub(ir_.CreateBitCast(sum, ir_.getInt32Ty()), rounder);
  llvm::Value* code =
      ir_.CreateSelect(ir_.CreateICmpULT(clamped, constant(std::ldexp(1, 1 - bias))), subnormal, normal);
  code = ir_.CreateOr(code, ir_.CreateAnd(ir_.CreateLShr(bits, 24), 0x80));
  code = ir_.CreateSelect(ir_.CreateICmpUGT(magnitude, constant(HUGE_VAL)), ir_.getInt32(0x7F), code);
  return ir_.CreateTrunc(code, ir_.getInt8Ty());
}

// e5m2 is the upper byte of an f16. The bits of an e4m3, one place lower, make an f16 that is 256 times too
// small.
llvm::Value* Lowering::decode_fp8(Scalar format, llvm::Value* byte) {
  llvm::Value* bits = ir_.CreateShl(ir_.CreateZExt(byte, ir_.getInt32Ty()), 8);
  const auto as_half = [&](llvm::Value* word) {
    return ir_.CreateFPExt(ir_.CreateBitCast(ir_.CreateTrunc(word, ir_.getInt16Ty()), ir_.getHalfTy()),
                           ir_.getFloatTy());
  };
  if (format == e5m2) return as_half(bits);
  llvm::Value* magnitude = ir_.CreateLShr(ir_.CreateAnd(bits, 0x7F00), 1);
  // Only NaN's code carries into the top bit of the exponent.
  llvm::Value* nan = ir_.CreateAnd(ir_.CreateAdd(magnitude, ir_.getInt32(0x80)), 0x4000);
  return ir_.CreateFMul(as_half(ir_.CreateOr({ir_.CreateAnd(bits, 0x8000), magnitude, nan})),
                        llvm::ConstantFP::get(ir_.getFloatTy(), 256));
}

void Lowering::lower_cast(const ir::Operation& operation) {
  const Scalar from = type_of(operation, 0).element;
  const Scalar to = result_type(operation).element;
  const llvm::ArrayRef<llvm::Value*> inputs = elements(operation, 0);
  // The chips narrow two floats in one instruction.
  const bool in_pairs = from == f32 && (to == f16 || to == bf16) && inputs.size() % 2 == 0;
  Elements outputs;
  while (outputs.size() < inputs.size()) {
    const llvm::ArrayRef<llvm::Value*> rest = inputs.drop_front(outputs.size());
    if ((is_fp8(from) || is_fp8(to)) && !function_.target->has(Feature::fp8_conversions)) {
      outputs.push_back(is_fp8(to) ? encode_fp8(to, rest[0]) : decode_fp8(from, rest[0]));
    } else if (is_fp8(from) || is_fp8(to)) {
      const llvm::ArrayRef<llvm::Value*> word =
          rest.take_front(std::min<std::size_t>(std::bit_floor(rest.size()), 4));
      llvm::append_range(outputs, is_fp8(to) ? to_fp8(to, word) : from_fp8(from, word));
    } else if (in_pairs) {
      llvm::append_range(outputs, split(to_halves(to, rest[0], rest[1])));
    } else {
      outputs.push_back(convert(rest[0], from, to));
    }
  }
  define(operation, std::move(outputs));
}

void Lowering::lower_elementwise(const ir::Operation& operation) {
  const Opcode opcode = operation.opcode;
  if (opcode == Opcode::cast) return lower_cast(operation);
  const Scalar element = type_of(operation, 0).element;
  const std::size_t length = result_type(operation).length;
  const std::size_t step = length % 2 == 0 && computes_in_pairs(opcode, element) ? 2 : 1;
  Elements outputs;
  for (std::size_t i = 0; i < length; i += step) {
    llvm::SmallVector<llvm::Value*, 3> inputs;
    for (const ir::ValueId operand : operation.operands)
      inputs.push_back(join(llvm::ArrayRef(values_[operand]).slice(i, step)));
    if (opcode == Opcode::select) {
      outputs.push_back(ir_.CreateSelect(inputs[2], inputs[0], inputs[1]));
    } else if (is_float(element)) {
      llvm::append_range(outputs, split(lower_float(opcode, inputs)));
    } else {
      outputs.push_back(lower_integer(opcode, is_signed_integer(element), inputs));
    }
  }
  define(operation, std::move(outputs));
}

}  // namespace wavesmith::codegen
