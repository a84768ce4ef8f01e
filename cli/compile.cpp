#include <chrono>

#include "commands.hpp"
#include "io/files.hpp"
#include "messages.hpp"
#include "wavesmith/runtime/compile_cache.hpp"

namespace wavesmith::cli {
namespace {

CompiledKernel compile_anywhere(const Kernel& kernel, const CompileOptions& options, bool no_cache) {
  CompiledKernel compiled =
      no_cache ? compile(kernel, options) : CompileCache::shared().compile(kernel, options);
  if (!compiled.binary.empty()) return compiled;
  // There is no ptxas, but a CUDA driver has a compiler of its own.
  const Device device = Device::open("auto");
  return device.target().chip == kernel.target().chip ? device.compile(kernel, options) : compiled;
}

Kernel build(const Target& target, const CompileRequest& request, std::optional<GemmRanking>& choice) {
  if (request.attention)
    return attention_kernel(target, request.attention->spec(), request.attention->options);
  const GemmSpec spec =
      GemmSpec::dense(request.shape.m, request.shape.n, request.shape.k, request.formats.input,
                      request.formats.output, request.formats.layout);
  choice = rank_gemm(target, spec, request.options);
  choice->candidates.resize(1);
  return gemm_kernel(target, spec, choice->candidates.front().options);
}

std::vector<std::byte> emitted(const CompiledKernel& compiled, std::string_view form) {
  if (form == "binary") return compiled.binary;
  std::string text = compiled.assembly;
  if (form == "ir") text = compiled.kernel.to_string();
  if (form == "llvm") text = compiled.llvm_ir;
  const auto bytes = std::as_bytes(std::span(text));
  return {bytes.begin(), bytes.end()};
}

}  // namespace

CompileResult run(const CompileRequest& request) {
  const Target& target = Target::named(request.target);
  const std::optional<OutputFile> output(request.output_path);
  const bool wants_binary = output && request.emit == "binary";

  const auto start = std::chrono::steady_clock::now();
  std::optional<GemmRanking> choice;
  const Kernel kernel = build(target, request, choice);
  const std::chrono::duration<double, std::milli> building = std::chrono::steady_clock::now() - start;

  // Whoever asks for text may be looking for the reason why ptxas degrades the kernel.
  CompiledKernel compiled = compile_anywhere(
      kernel, {.keep_llvm_ir = request.emit == "llvm", .allow_degraded = !wants_binary}, request.no_cache);
  compiled.times.insert(compiled.times.begin(), {"build", building.count()});
  if (wants_binary && compiled.binary.empty()) {
    refuse(
        "cannot make a binary for {}: there is no ptxas on the PATH.\n  Install it from the CUDA toolkit, or "
        "save PTX with --emit asm.",
        target.name);
  }
  if (!compiled.resources) {
    compiled.warnings.emplace_back(
        "registers, spills and occupancy are unknown: there is no ptxas on the PATH, and no Hopper GPU whose "
        "driver could stand in");
  }
  for (const std::string& warning : compiled.warnings) note("warning: {}", warning);

  const std::vector<std::byte> bytes = output ? emitted(compiled, request.emit) : std::vector<std::byte>();
  if (output) output->replace({bytes});
  return {request, std::move(compiled), bytes.size(), std::move(choice)};
}

}  // namespace wavesmith::cli
