#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <unordered_map>

#include "codegen/amdgpu/disassembler.hpp"
#include "sim/checker/checker.hpp"
#include "sim/emulator/instruction.hpp"

namespace wavesmith::sim::emu {

struct Dispatch;

struct LaunchShape {
  std::array<int, 3> blocks;
  std::array<int, 3> threads;
  int shared_bytes;  // Beyond those that the kernel declares.
};

// A kernel of a code object, ready to be run from its machine code. It serves one launch at a time.
class Emulator {
 public:
  // `source` is what the object was compiled from, if it is ours. Reports then use its lines and names.
  // A saved bundle has only a `signature`, a kernel with no body.
  Emulator(std::shared_ptr<const codegen::amdgpu::CodeObject> object, std::optional<Kernel> source,
           std::optional<Kernel> signature);

  // The object's code and data as they must lie in global memory, if they start at `address`.
  std::vector<std::byte> place_at(U64 address);
  // A `driver` takes the scheduler's place, and starts the waves that it wants.
  void launch(GlobalMemory& memory, const SimOptions& options, const LaunchShape& shape,
              std::span<const std::byte> arguments, CheckReport& report,
              const std::function<void(Dispatch&)>& driver = nullptr);

  [[nodiscard]] const codegen::amdgpu::CodeObject& object() const { return *object_; }
  [[nodiscard]] U64 image_address() const { return image_address_; }
  // Decodes it when it is first reached, so that data between functions and other kernels' code do no harm.
  const Instruction& instruction_at(U64 address, Indexing indexing = {}) {
    if (indexing == Indexing{} && address % 4 == 0 && address / 4 < by_word_.size()) {
      if (const Instruction* known = by_word_[address / 4]) return *known;
    }
    return find_or_decode(address, indexing);
  }
  // The operation of our own kernel that became this instruction, or null.
  const ir::Operation* origin_of(U64 address);
  // "gemm.cpp:41: ", or nothing.
  std::string line_prefix(U64 address);

 private:
  const Instruction& find_or_decode(U64 address, Indexing indexing);
  // Whether any code of the object has an atomic, or an access that sees other blocks' writes.
  bool has_global_atomics();
  [[nodiscard]] Place name_address(std::span<const std::byte> arguments, GlobalMemory& memory, U64 address,
                                   int bytes) const;

  std::shared_ptr<const codegen::amdgpu::CodeObject> object_;
  std::optional<Kernel> source_;
  std::optional<Kernel> signature_;
  U64 image_address_ = 0;
  codegen::amdgpu::Disassembler disassembler_;
  std::mutex mutex_;  // Among a launch's threads, for what is found out on demand.
  std::map<Indexing, std::unordered_map<U64, Instruction>> instructions_;
  std::vector<std::atomic<const Instruction*>>
      by_word_;  // Those without indexing, for a look-up with no lock.
  std::optional<bool> has_global_atomics_;
  int decoded_ = 0;
  std::atomic<bool> has_origins_ = false;
  std::map<U64, const ir::Operation*> origins_;
};

// What the waves of one launch share.
struct Dispatch {
  // The launch's own allocation holds the dispatch packet, then a queue, then the arguments.
  static constexpr int queue_offset = 64;
  static constexpr int arguments_offset = 256;

  Emulator& emulator;
  Launch& launch;
  std::array<int, 3> threads;
  U64 packet_address;
  int private_bytes;  // Of a lane.
  Checker* checker;
  std::vector<Site> sites{};  // By instruction.

  Site site_of(const Instruction& instruction);
};

}  // namespace wavesmith::sim::emu
