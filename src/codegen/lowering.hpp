#pragma once

#include <vector>

#include <llvm/ADT/StringExtras.h>
#include <llvm/IR/IRBuilder.h>

#include "codegen/backend.hpp"
#include "ir/function.hpp"

namespace wavesmith::codegen {

// Translates a kernel into LLVM's IR. A subclass for each vendor adds what differs.
//
// A vector is kept as a list of its elements, and is joined only where an instruction takes it whole. LLVM's
// NVPTX back end holds pairs of floats in 64-bit registers, and unpacking those makes ptxas serialise wgmma.
class Lowering {
 public:
  Lowering(const ir::Function& function, llvm::Module& module);
  Lowering(const Lowering&) = delete;
  Lowering& operator=(const Lowering&) = delete;
  virtual ~Lowering() = default;

  void run(Lines lines);

 protected:
  using Elements = std::vector<llvm::Value*>;

  virtual void annotate(llvm::Function& kernel) = 0;
  virtual llvm::Value* shared_memory() = 0;
  virtual void lower_for_chip(const ir::Operation& operation) = 0;
  virtual llvm::Value* approximate(ir::Opcode opcode, llvm::Value* x) = 0;
  virtual llvm::Value* permute_bytes(llvm::Value* low, llvm::Value* high, llvm::Value* selector) = 0;
  // Two f32 to a vector of two f16 or bf16.
  virtual llvm::Value* to_halves(Scalar format, llvm::Value* low, llvm::Value* high);
  // One, two or four f32 to as many fp8, saturating; and back.
  virtual Elements to_fp8(Scalar format, llvm::ArrayRef<llvm::Value*> floats) = 0;
  virtual Elements from_fp8(Scalar format, llvm::ArrayRef<llvm::Value*> bytes) = 0;
  // Whether one instruction should do this operation on two floats.
  [[nodiscard]] virtual bool computes_in_pairs(ir::Opcode opcode, Scalar element) const = 0;
  // Whether a vector that crosses a branch stays in one piece.
  [[nodiscard]] virtual bool carries_whole(Type type) const = 0;
  virtual void annotate_access(llvm::Instruction& /*access*/, Type /*pointer*/) {}

  llvm::Type* element_type(Type type);
  llvm::Type* whole_type(Type type);
  static llvm::Type* vector_type(llvm::Type* element, std::size_t length);
  [[nodiscard]] Type type_of(const ir::Operation& operation, std::size_t operand) const;
  [[nodiscard]] Type result_type(const ir::Operation& operation, std::size_t result = 0) const;

  [[nodiscard]] const Elements& elements(const ir::Operation& operation, std::size_t operand) const;
  llvm::Value* whole(const ir::Operation& operation, std::size_t operand);
  llvm::Value* join(llvm::ArrayRef<llvm::Value*> parts);
  Elements split(llvm::Value* value);
  // A value as 32-bit registers: its own elements if they are that wide already.
  Elements to_words(const Elements& parts);
  Elements from_words(llvm::ArrayRef<llvm::Value*> words, Type type);
  void define(const ir::Operation& operation, Elements parts, std::size_t result = 0);
  // Takes any value of the result's size.
  void define(const ir::Operation& operation, llvm::Value* value, std::size_t result = 0);

  struct AssemblyFlags {
    bool side_effects = true;
    bool convergent = true;
  };
  Elements call_assembly(const std::string& text, std::string constraints,
                         llvm::ArrayRef<llvm::Type*> results, llvm::ArrayRef<llvm::Value*> inputs,
                         AssemblyFlags flags);

  const ir::Function& function_;
  llvm::Module& module_;
  llvm::IRBuilder<> ir_;

 private:
  // control_flow.cpp
  struct Edge {
    Elements registers;
    llvm::BasicBlock* from;
  };
  llvm::BasicBlock* new_block();
  void lower_operations(std::span<const ir::Operation> operations);
  Edge lower_region(std::span<const ir::Operation> operations);
  Edge leave_with(std::span<const ir::ValueId> values);
  std::vector<llvm::PHINode*> merge(std::span<const ir::ValueId> values, const std::vector<Edge>& edges);
  void close_loop(llvm::Instruction* back_edge, const std::vector<llvm::PHINode*>& phis, const Edge& edge);
  void lower_if(const ir::Operation& operation);
  void lower_for(const ir::Operation& operation);
  void lower_while(const ir::Operation& operation);
  llvm::Value* guarded(llvm::Value* condition, llvm::function_ref<llvm::Value*()> body);

  // arithmetic.cpp
  void lower_elementwise(const ir::Operation& operation);
  llvm::Value* lower_integer(ir::Opcode opcode, bool has_sign, llvm::ArrayRef<llvm::Value*> inputs);
  llvm::Value* lower_float(ir::Opcode opcode, llvm::ArrayRef<llvm::Value*> inputs);
  void lower_cast(const ir::Operation& operation);
  llvm::Value* convert(llvm::Value* value, Scalar from, Scalar to);
  llvm::Value* encode_fp8(Scalar format, llvm::Value* number);
  llvm::Value* decode_fp8(Scalar format, llvm::Value* byte);

  // lowering.cpp
  void locate_operations(llvm::Function& kernel, Lines lines);
  void lower(const ir::Operation& operation);
  void lower_constant(const ir::Operation& operation);
  void lower_load(const ir::Operation& operation);
  void lower_store(const ir::Operation& operation);
  void lower_assembly(const ir::Operation& operation);

  std::vector<Elements> values_;
  llvm::Value* shared_memory_ = nullptr;
  llvm::DenseMap<const ir::Operation*, llvm::DebugLoc> origins_;
};

}  // namespace wavesmith::codegen
