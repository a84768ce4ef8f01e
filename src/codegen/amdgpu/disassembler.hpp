#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "wavesmith/target/target.hpp"

namespace wavesmith::codegen::amdgpu {

// LLVM's disassembler for one chip. It serves one thread at a time.
class Disassembler {
 public:
  struct Line {
    std::string text;  // As the assembler takes it.
    int bytes = 0;
  };

  explicit Disassembler(const Target& target);
  ~Disassembler();

  // The instruction with which `code` starts, if it starts with one.
  [[nodiscard]] std::optional<Line> first_of(std::span<const std::byte> code) const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace wavesmith::codegen::amdgpu
