#include "codegen/lowering.hpp"

#include <algorithm>

#include <llvm/IR/DIBuilder.h>
#include <llvm/IR/InlineAsm.h>
#include <llvm/IR/Module.h>

#include "codegen/assembly_marks.hpp"
#include "support/bits.hpp"

namespace wavesmith::codegen {

using ir::Opcode;
using ir::Operation;

namespace {

// LLVM escapes the name in the assembly, but ptxas reads no escapes, and nothing beyond ASCII.
std::string name_in_line_table(SourceLocation where, const Target& target) {
  std::string name = *where.file == '\0' ? "<unknown>" : where.file;
  const auto is_unsafe = [&](unsigned char letter) {
    return letter < ' ' || (!target.is_amd() && (letter == '"' || letter == '\\' || letter > '~'));
  };
  std::ranges::replace_if(name, is_unsafe, '?');
  return name;
}

}  // namespace

Lowering::Lowering(const ir::Function& function, llvm::Module& module)
    : function_(function), module_(module), ir_(module.getContext()), values_(function.types.size()) {}

void Lowering::locate_operations(llvm::Function& kernel, Lines lines) {
  const bool are_origins = lines == Lines::origins;
  llvm::DIBuilder debug(module_);
  const auto file_of = [&](SourceLocation where) {
    return debug.createFile(are_origins ? "operations" : name_in_line_table(where, *function_.target), "");
  };
  const SourceLocation start = function_.body.operations.front().where;
  llvm::DIFile* file = file_of(start);
  // ptxas makes its own tables of the directives. Readers of a code object look for a compilation unit.
  const bool needs_unit = !are_origins && function_.target->is_amd();
  debug.createCompileUnit(
      llvm::dwarf::DW_LANG_C, file, "Wavesmith", true, "", 0, "",
      needs_unit ? llvm::DICompileUnit::LineTablesOnly : llvm::DICompileUnit::DebugDirectivesOnly);
  const int first_line = are_origins ? 0 : start.line;
  llvm::DISubprogram* program =
      debug.createFunction(file, function_.name, "", file, first_line, debug.createSubroutineType({}),
                           first_line, llvm::DINode::FlagZero, llvm::DISubprogram::SPFlagDefinition);
  kernel.setSubprogram(program);
  ir::walk(function_.body, [&](const Operation& operation) {
    const std::size_t line = are_origins ? origins_.size() + 1 : operation.where.line;
    llvm::DIScope* scope = program;
    if (llvm::DIFile* own = file_of(operation.where); own != file)
      scope = debug.createLexicalBlockFile(program, own);
    origins_.try_emplace(&operation, llvm::DILocation::get(ir_.getContext(), line, 0, scope));
  });
  debug.finalize();
  module_.addModuleFlag(llvm::Module::Warning, "Debug Info Version", llvm::DEBUG_METADATA_VERSION);
}

void Lowering::run(Lines lines) {
  std::vector<llvm::Type*> parameters;
  for (const ir::ArgumentSlot& slot : function_.slots) parameters.push_back(element_type(slot.type));
  auto* kernel = llvm::Function::Create(llvm::FunctionType::get(ir_.getVoidTy(), parameters, false),
                                        llvm::Function::ExternalLinkage, function_.name, module_);
  kernel->setConvergent();
  kernel->setDoesNotThrow();
  // A kernel may be named `memset` or `exp`, and a loop that fills memory must stay a loop.
  kernel->addFnAttr("no-builtins");
  annotate(*kernel);
  if (lines != Lines::none) locate_operations(*kernel, lines);
  for (llvm::Argument& argument : kernel->args())
    values_[function_.body.arguments[argument.getArgNo()]] = {&argument};
  ir_.SetInsertPoint(llvm::BasicBlock::Create(ir_.getContext(), "", kernel));
  if (function_.shared_bytes() > 0) shared_memory_ = shared_memory();
  lower_region(function_.body.operations);
  ir_.CreateRetVoid();
}

llvm::Type* Lowering::element_type(Type type) {
  constexpr std::array address_spaces = {1, 3, 7};  // Both back ends number global and shared alike.
  if (type.kind == Type::Kind::tensor_map) return ir_.getPtrTy();
  if (type.is_pointer()) return ir_.getPtrTy(address_spaces.at(static_cast<int>(type.space)));
  switch (type.element) {
    case f16: return ir_.getHalfTy();
    case bf16: return ir_.getBFloatTy();
    case f32: return ir_.getFloatTy();
    case f64: return ir_.getDoubleTy();
    default: return ir_.getIntNTy(bit_width(type.element));
  }
}

llvm::Type* Lowering::vector_type(llvm::Type* element, std::size_t length) {
  return length == 1 ? element : llvm::FixedVectorType::get(element, length);
}

llvm::Type* Lowering::whole_type(Type type) { return vector_type(element_type(type), type.length); }

Type Lowering::type_of(const Operation& operation, std::size_t operand) const {
  return function_.types[operation.operands[operand]];
}

Type Lowering::result_type(const Operation& operation, std::size_t result) const {
  return function_.types[operation.results[result]];
}

const Lowering::Elements& Lowering::elements(const Operation& operation, std::size_t operand) const {
  return values_[operation.operands[operand]];
}

llvm::Value* Lowering::whole(const Operation& operation, std::size_t operand) {
  return join(elements(operation, operand));
}

llvm::Value* Lowering::join(llvm::ArrayRef<llvm::Value*> parts) {
  if (parts.size() == 1) return parts[0];
  // Most lists are a vector that was split a moment ago; finding it again saves LLVM much work.
  auto* first = llvm::dyn_cast<llvm::ExtractElementInst>(parts[0]);
  llvm::Type* type = vector_type(parts[0]->getType(), parts.size());
  const auto is_in_place = [&](const auto& entry) {
    auto* part = llvm::dyn_cast<llvm::ExtractElementInst>(entry.value());
    return part != nullptr && part->getVectorOperand() == first->getVectorOperand() &&
           part->getIndexOperand() == ir_.getInt64(entry.index());
  };
  if (first != nullptr && first->getVectorOperandType() == type &&
      llvm::all_of(llvm::enumerate(parts), is_in_place)) {
    return first->getVectorOperand();
  }
  llvm::Value* vector = llvm::PoisonValue::get(type);
  for (std::size_t i = 0; i < parts.size(); ++i) vector = ir_.CreateInsertElement(vector, parts[i], i);
  return vector;
}

Lowering::Elements Lowering::split(llvm::Value* value) {
  auto* type = llvm::dyn_cast<llvm::FixedVectorType>(value->getType());
  if (type == nullptr) return {value};
  Elements parts(type->getNumElements());
  for (std::size_t i = 0; i < parts.size(); ++i) parts[i] = ir_.CreateExtractElement(value, i);
  return parts;
}

Lowering::Elements Lowering::to_words(const Elements& parts) {
  const std::size_t bits = parts[0]->getType()->getScalarSizeInBits();
  if (bits == 32) return parts;
  return split(ir_.CreateBitCast(join(parts), vector_type(ir_.getInt32Ty(), parts.size() * bits / 32)));
}

Lowering::Elements Lowering::from_words(llvm::ArrayRef<llvm::Value*> words, Type type) {
  if (bit_width(type.element) == 32) return words;
  return split(ir_.CreateBitCast(join(words), whole_type(type)));
}

void Lowering::define(const Operation& operation, Elements parts, std::size_t result) {
  values_[operation.results[result]] = std::move(parts);
}

void Lowering::define(const Operation& operation, llvm::Value* value, std::size_t result) {
  define(operation, split(ir_.CreateBitCast(value, whole_type(result_type(operation, result)))), result);
}

Lowering::Elements Lowering::call_assembly(const std::string& text, std::string constraints,
                                           llvm::ArrayRef<llvm::Type*> results,
                                           llvm::ArrayRef<llvm::Value*> inputs, AssemblyFlags flags) {
  llvm::Type* result = ir_.getVoidTy();
  if (!results.empty())
    result = results.size() == 1 ? results[0] : llvm::StructType::get(ir_.getContext(), results);
  std::vector<llvm::Type*> parameters;
  for (const llvm::Value* input : inputs) parameters.push_back(input->getType());
  if (flags.side_effects) constraints += constraints.empty() ? "~{memory}" : ",~{memory}";
  auto* type = llvm::FunctionType::get(result, parameters, false);
  llvm::CallInst* call =
      ir_.CreateCall(llvm::InlineAsm::get(type, text, constraints, flags.side_effects), inputs);
  call->setDoesNotThrow();
  if (flags.convergent) call->setConvergent();
  if (!flags.side_effects) {
    call->setDoesNotAccessMemory();
    call->addFnAttr(llvm::Attribute::WillReturn);
  }
  if (results.size() == 1) return {call};
  Elements values(results.size());
  for (unsigned i = 0; i < values.size(); ++i) values[i] = ir_.CreateExtractValue(call, i);
  return values;
}

void Lowering::lower_constant(const Operation& operation) {
  const Type type = result_type(operation);
  llvm::Value* bits = ir_.getIntN(bit_width(type.element), operation.attribute<std::uint64_t>(0));
  define(operation, Elements(type.length, ir_.CreateBitCast(bits, element_type(type))));
}

void Lowering::lower_load(const Operation& operation) {
  const Type type = result_type(operation);
  const bool is_read_once = operation.attribute<bool>(0);
  if (is_read_once && !function_.target->is_amd()) return lower_for_chip(operation);
  // Narrow elements travel as words, or the back ends take them apart and put them together again.
  const bool as_words = bit_width(type.element) < 32 && type.bytes() % 4 == 0;
  llvm::Type* loaded = whole_type(as_words ? vector_of(u32, type.bytes() / 4) : type);
  define(operation, guarded(whole(operation, 1), [&] {
           auto* load = ir_.CreateAlignedLoad(loaded, whole(operation, 0),
                                              llvm::Align(access_alignment(type.bytes())));
           annotate_access(*load, type_of(operation, 0));
           if (is_read_once) {
             load->setMetadata(
                 llvm::LLVMContext::MD_nontemporal,
                 llvm::MDNode::get(ir_.getContext(), llvm::ConstantAsMetadata::get(ir_.getInt32(1))));
           }
           return load;
         }));
}

void Lowering::lower_store(const Operation& operation) {
  guarded(whole(operation, 2), [&] {
    const llvm::Align alignment(access_alignment(type_of(operation, 1).bytes()));
    annotate_access(*ir_.CreateAlignedStore(whole(operation, 1), whole(operation, 0), alignment),
                    type_of(operation, 0));
    return nullptr;
  });
}

void Lowering::lower_assembly(const Operation& operation) {
  // Registers are typeless, so everything but floats travels as integers of the same size.
  const auto register_type = [&](Type type) -> llvm::Type* {
    if (type.is_pointer()) return ir_.getIntNTy(type.space == AddressSpace::global ? 64 : 32);
    if (type == f32 || type == f64) return element_type(type);
    return type.bytes() <= 8 ? ir_.getIntNTy(8 * type.bytes()) : whole_type(vector_of(u32, type.bytes() / 4));
  };
  std::vector<llvm::Type*> results;
  for (const ir::ValueId result : operation.results)
    results.push_back(register_type(function_.types[result]));
  Elements inputs;
  for (std::size_t i = 0; i < operation.operands.size(); ++i) {
    inputs.push_back(ir_.CreateBitOrPointerCast(whole(operation, i), register_type(type_of(operation, i))));
  }
  const Elements values = call_assembly(marked_assembly(operation, *function_.target),
                                        llvm::join(operation.assembly->constraints, ","), results, inputs,
                                        {operation.attribute<bool>(0), operation.attribute<bool>(1)});
  for (std::size_t i = 0; i < values.size(); ++i) define(operation, values[i], i);
}

void Lowering::lower(const Operation& operation) {
  if (!origins_.empty()) ir_.SetCurrentDebugLocation(origins_.lookup(&operation));
  if (ir::is_elementwise(operation.opcode)) return lower_elementwise(operation);
  switch (operation.opcode) {
    case Opcode::constant: return lower_constant(operation);
    case Opcode::shared_array: {
      const int offset = function_.shared_arrays[operation.attribute(0)].offset;
      return define(operation, ir_.CreatePtrAdd(shared_memory_, ir_.getInt32(offset)));
    }
    case Opcode::bitcast: return define(operation, whole(operation, 0));
    case Opcode::concat: {
      Elements parts;
      for (const ir::ValueId part : operation.operands) llvm::append_range(parts, values_[part]);
      return define(operation, std::move(parts));
    }
    case Opcode::slice:
      return define(operation, llvm::ArrayRef(elements(operation, 0))
                                   .slice(operation.attribute(0), result_type(operation).length));
    case Opcode::offset:
      return define(operation, ir_.CreateGEP(element_type(result_type(operation).element),
                                             whole(operation, 0), whole(operation, 1)));
    case Opcode::address_of:
      return define(operation, ir_.CreatePtrToInt(whole(operation, 0), element_type(result_type(operation))));
    case Opcode::if_else: return lower_if(operation);
    case Opcode::for_range: return lower_for(operation);
    case Opcode::while_loop: return lower_while(operation);
    case Opcode::assembly: return lower_assembly(operation);
    case Opcode::expect: return;
    case Opcode::checked: return define(operation, Elements(elements(operation, 0)));
    case Opcode::load: return lower_load(operation);
    case Opcode::store: return lower_store(operation);
    default: return lower_for_chip(operation);
  }
}

}  // namespace wavesmith::codegen
