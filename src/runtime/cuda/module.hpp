#pragma once

#include "runtime/cuda/backend.hpp"

namespace wavesmith::cuda {

// Options that have the driver's compiler keep a log. It compiles PTX for each context, at the first use
// there.
struct CompilerLog {
  static constexpr std::size_t bytes = 1 << 16;

  CompilerLog();
  CompilerLog(const CompilerLog&) = delete;
  CompilerLog& operator=(const CompilerLog&) = delete;

  [[nodiscard]] std::string text() const;

  std::vector<char> notes = std::vector<char>(bytes + 1);
  std::vector<char> errors = std::vector<char>(bytes + 1);
  std::array<int, 5> keys = {jit_info_log, jit_info_log_bytes, jit_error_log, jit_error_log_bytes,
                             jit_log_verbose};
  std::array<void*, 5> values;
};

// It is loaded as a library, so that it can be launched in any context of its GPU.
class Module : public detail::Module {
 public:
  // The driver takes a pointer to each argument.
  using Pointers = std::array<void*, ir::max_argument_bytes>;

  // `code` is a cubin, or PTX with a log.
  Module(Backend& device, const detail::Executable& executable, const void* code,
         std::shared_ptr<CompilerLog> log);

  void launch(detail::GridSize grid, std::span<std::byte> arguments, void* stream) const override;
  // The same launch, for a graph of the primary context. It refers to `pointers`, which this fills.
  [[nodiscard]] KernelNode node(detail::GridSize grid, std::span<std::byte> arguments,
                                Pointers& pointers) const;
  [[nodiscard]] bool starts_early() const { return starts_early_; }

 private:
  [[nodiscard]] LaunchShape shape(detail::GridSize grid) const;
  void** point_into(std::span<std::byte> arguments, Pointers& pointers) const;

  const Contexts* contexts_;
  std::shared_ptr<CompilerLog> log_;
  std::shared_ptr<void> library_;
  Handle kernel_ = nullptr;
  Handle function_ = nullptr;  // The kernel, as the primary context has it.
  unsigned threads_;
  unsigned shared_bytes_;
  std::vector<int> argument_offsets_;
  bool starts_early_;
};

}  // namespace wavesmith::cuda
