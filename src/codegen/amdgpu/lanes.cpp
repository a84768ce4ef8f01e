// `ds_bpermute` moves anything, but goes through the LDS unit and must be waited for. DPP moves data within a
// row of 16 lanes as part of an ordinary instruction.
#include "codegen/amdgpu/lanes.hpp"

#include <llvm/IR/InstIterator.h>
#include <llvm/IR/IntrinsicsAMDGPU.h>
#include <llvm/IR/PatternMatch.h>

#include "codegen/butterfly.hpp"

namespace wavesmith::codegen::amdgpu {
namespace {

namespace intrinsics = llvm::Intrinsic;

// DPP's controls. A shift or a rotation adds its distance.
constexpr int row_shl = 0x100;
constexpr int row_shr = 0x110;
constexpr int row_ror = 0x120;
constexpr int wave_shl1 = 0x130;
constexpr int wave_shr1 = 0x138;
constexpr int row_mirror = 0x140;
constexpr int row_half_mirror = 0x141;
constexpr int row_bcast15 = 0x142;
constexpr int row_bcast31 = 0x143;

// A lane with no source gets `otherwise`, if that is given. Without it LLVM can fold the move into its user.
llvm::Value* dpp(llvm::IRBuilder<>& ir, llvm::Value* value, int control, llvm::Value* otherwise = nullptr) {
  llvm::Value* word = ir.CreateBitCast(value, ir.getInt32Ty());
  llvm::Value* all = ir.getInt32(0xF);
  llvm::Value* moved = ir.CreateIntrinsic(word->getType(), intrinsics::amdgcn_update_dpp,
                                          {otherwise != nullptr ? otherwise : ir.getInt32(0), word,
                                           ir.getInt32(control), all, all, ir.getInt1(otherwise == nullptr)});
  return ir.CreateBitCast(moved, value->getType());
}

llvm::Value* own_lane(llvm::IRBuilder<>& ir) {
  return ir.CreateAnd(ir.CreateIntrinsic(ir.getInt32Ty(), intrinsics::amdgcn_workitem_id_x, {}), 63);
}

// `free_bits` are those of a lane's number on which the word does not depend.
llvm::Value* xor_within_row(llvm::IRBuilder<>& ir, llvm::Value* word, int mask, int free_bits) {
  const int quads = mask / 4;
  if (quads == 1 && (free_bits & 8) != 0) {
    word = dpp(ir, word, row_ror + 4);
  } else if (quads == 2) {
    word = dpp(ir, word, row_ror + 8);
  } else if (quads != 0) {
    word = dpp(ir, word, quads == 1 ? row_half_mirror : row_mirror);
    mask ^= 3;
  }
  constexpr int identity = 0b11'10'01'00;
  const int within_quad = mask & 3 & ~free_bits;
  return within_quad == 0 ? word : dpp(ir, word, identity ^ within_quad * 0b01'01'01'01);
}

llvm::Value* combine_as(llvm::IRBuilder<>& ir, const ButterflyStep& step, llvm::Value* a, llvm::Value* b) {
  llvm::Instruction* copy = step.combined->clone();
  copy->dropPoisonGeneratingAnnotations();
  copy->setOperand(0, ir.CreateBitCast(a, copy->getType()));
  copy->setOperand(1, ir.CreateBitCast(b, copy->getType()));
  return ir.Insert(copy);
}

// The last two steps of a whole wave's reduction. Lane 63 combines the four rows in the same order.
void finish_in_last_lane(llvm::Instruction& instruction) {
  const std::optional<ButterflyStep> last = ButterflyStep::of(&instruction);
  const std::optional<ButterflyStep> rows = last && last->mask == 32 ? last->previous() : std::nullopt;
  if (!rows || rows->mask != 16 || reduced_lane_bits(rows->input) != 15) return;
  llvm::IRBuilder<> ir(&instruction);
  llvm::Value* total = rows->input;
  for (const int control : {row_bcast15, row_bcast31})
    total = combine_as(ir, *last, total, dpp(ir, total, control));
  total = ir.CreateIntrinsic(ir.getInt32Ty(), intrinsics::amdgcn_readlane,
                             {ir.CreateBitCast(total, ir.getInt32Ty()), ir.getInt32(63)});
  replace_instruction(&instruction, ir.CreateBitCast(total, instruction.getType()));
}

intrinsics::ID swap_across(int mask) {
  return mask == 16 ? intrinsics::amdgcn_permlane16_swap : intrinsics::amdgcn_permlane32_swap;
}

// Swapping a value with itself leaves each lane with its own and its partner's, in one order or the other.
void combine_by_swap(llvm::Instruction& instruction) {
  const std::optional<ButterflyStep> step = ButterflyStep::of(&instruction);
  if (!step || step->mask < 16) return;
  llvm::IRBuilder<> ir(&instruction);
  llvm::Value* word = ir.CreateBitCast(step->input, ir.getInt32Ty());
  llvm::Value* both = ir.CreateIntrinsic(swap_across(step->mask), {word, word, ir.getFalse(), ir.getFalse()});
  llvm::Value* first = ir.CreateExtractValue(both, 0);
  replace_instruction(&instruction, combine_as(ir, *step, first, ir.CreateExtractValue(both, 1)));
}

// The lanes on one side of bit 16 or 32 send their second word, and those on the other their first. Each
// replaces the word that it sent.
void exchange_by_swap(llvm::Instruction& instruction) {
  using namespace llvm::PatternMatch;
  const std::optional<XorShuffle> shuffle = XorShuffle::of(&instruction);
  if (!shuffle || shuffle->call != &instruction || (shuffle->mask != 16 && shuffle->mask != 32)) return;
  llvm::Value *is_low = nullptr, *first = nullptr, *second = nullptr;
  const auto lane_bit = m_And(m_Intrinsic<intrinsics::amdgcn_workitem_id_x>(), m_SpecificInt(shuffle->mask));
  if (!match(shuffle->word, m_Select(m_Value(is_low), m_Value(second), m_Value(first))) ||
      !match(is_low, m_SpecificICmp(llvm::CmpInst::ICMP_EQ, lane_bit, m_Zero()))) {
    return;
  }
  std::array<llvm::Instruction*, 2> results{};
  for (llvm::User* user : instruction.users()) {
    if (match(user, m_Select(m_Specific(is_low), m_Specific(first), m_Specific(&instruction))))
      results[0] = llvm::cast<llvm::Instruction>(user);
    if (match(user, m_Select(m_Specific(is_low), m_Specific(&instruction), m_Specific(second))))
      results[1] = llvm::cast<llvm::Instruction>(user);
  }
  if (results[0] == nullptr || results[1] == nullptr) return;
  llvm::IRBuilder<> ir(&instruction);
  llvm::Value* both =
      ir.CreateIntrinsic(swap_across(shuffle->mask), {first, second, ir.getFalse(), ir.getFalse()});
  const std::array swapped = {ir.CreateExtractValue(both, 0), ir.CreateExtractValue(both, 1)};
  for (const int side : {0, 1}) replace_instruction(results.at(side), swapped.at(side));
}

void move_without_address(llvm::Instruction& instruction) {
  const std::optional<XorShuffle> shuffle = XorShuffle::of(&instruction);
  if (!shuffle || shuffle->call != &instruction || shuffle->mask >= 32) return;
  llvm::IRBuilder<> ir(&instruction);
  if (shuffle->mask < 16)
    return replace_instruction(
        &instruction, xor_within_row(ir, shuffle->word, shuffle->mask, reduced_lane_bits(shuffle->word)));
  llvm::Value* pattern = ir.getInt32(shuffle->mask << 10 | 31);  // The masks to xor, to or and to and with.
  replace_instruction(&instruction,
                      ir.CreateIntrinsic(intrinsics::amdgcn_ds_swizzle, {shuffle->word, pattern}));
}

}  // namespace

llvm::Value* read_lane(llvm::IRBuilder<>& ir, llvm::Value* word, llvm::Value* lane) {
  return ir.CreateIntrinsic(ir.getInt32Ty(), intrinsics::amdgcn_ds_bpermute,
                            {ir.CreateShl(ir.CreateAnd(lane, 63), 2), word});
}

llvm::Value* shuffle_xor(llvm::IRBuilder<>& ir, llvm::Value* word, int mask) {
  auto* call = llvm::cast<llvm::Instruction>(read_lane(ir, word, ir.CreateXor(own_lane(ir), mask)));
  call->setMetadata(xor_mask_metadata,
                    llvm::MDNode::get(ir.getContext(), llvm::ConstantAsMetadata::get(ir.getInt32(mask))));
  return call;
}

llvm::Value* shift_lanes(llvm::IRBuilder<>& ir, llvm::Value* word, int offset, int width) {
  const int in_row = offset > 0 ? row_shl + offset : row_shr - offset;
  const int by_one = offset > 0 ? wave_shl1 : wave_shr1;
  const bool has_dpp = width <= 16 || std::abs(offset) == 1;
  const int control = width <= 16 ? in_row : by_one;
  if (has_dpp && (width == 16 || width == 64)) return dpp(ir, word, control, word);
  llvm::Value* lane = own_lane(ir);
  llvm::Value* distance = llvm::ConstantInt::getSigned(ir.getInt32Ty(), offset);
  llvm::Value* moved = has_dpp ? dpp(ir, word, control) : read_lane(ir, word, ir.CreateAdd(lane, distance));
  llvm::Value* in_group = ir.CreateAdd(ir.CreateAnd(lane, width - 1), distance);
  return ir.CreateSelect(ir.CreateICmpULT(in_group, ir.getInt32(width)), moved, word);
}

void select_lane_instructions(llvm::Function& function, bool has_permlane_swaps) {
  // Backwards, since a rewrite hides its step from those after it.
  const auto rewrite = [&](void (*one)(llvm::Instruction&)) {
    llvm::SmallVector<llvm::WeakVH> candidates;
    for (llvm::Instruction& instruction : llvm::instructions(function)) {
      if (XorShuffle::of(&instruction) || ButterflyStep::of(&instruction))
        candidates.emplace_back(&instruction);
    }
    for (llvm::Value* candidate : llvm::reverse(candidates)) {
      if (candidate != nullptr) one(*llvm::cast<llvm::Instruction>(candidate));
    }
  };
  rewrite(finish_in_last_lane);
  if (has_permlane_swaps) {
    rewrite(combine_by_swap);
    rewrite(exchange_by_swap);
  }
  rewrite(move_without_address);
}

}  // namespace wavesmith::codegen::amdgpu
