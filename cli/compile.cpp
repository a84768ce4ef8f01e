#include <chrono>

#include "commands.hpp"
#include "io/files.hpp"
#include "messages.hpp"
#include "wavesmith/kernels/tuning.hpp"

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

GemmSpec gemm_spec_of(const CompileRequest& request) {
  return GemmSpec::dense(request.shape.m, request.shape.n, request.shape.k, request.formats.input,
                         request.formats.output, request.formats.layout);
}

std::optional<Device> tuned_device(const Target& target, const CompileRequest& request) {
  if (!request.tuned_on) return std::nullopt;
  if (request.emit != "bundle" || request.options != GemmOptions())
    refuse("--tuned-on goes with --emit bundle, and with no configuration of your own.");
  Device device = Device::open(*request.tuned_on);
  if (device.target().chip != target.chip)
    refuse("--target is {}, and {} is {}.", target.name, device.name(), device.target().name);
  return device;
}

Kernel build(const Target& target, const CompileRequest& request, const std::optional<Device>& tuned_on,
             std::optional<GemmRanking>& choice) {
  if (request.attention)
    return attention_kernel(target, request.attention->spec(), request.attention->options);
  const GemmSpec spec = gemm_spec_of(request);
  const std::optional<GemmOptions> tuned = tuned_on ? TuningFile().find(*tuned_on, spec) : std::nullopt;
  if (tuned_on && !tuned)
    note("warning: {} has not been tuned on {}", request.shape.to_string(), tuned_on->name());
  choice = rank_gemm(target, spec, tuned.value_or(request.options), tuned_on ? tuned_on->compute_units() : 0);
  choice->candidates.resize(1);
  return gemm_kernel(target, spec, choice->candidates.front().options);
}

void add_bundle(const Target& target, const std::optional<Device>& tuned_on, CompileResult& result) {
  const CompileRequest& request = result.request;
  const BundleSpec bundle =
      request.attention ? attention_bundle(target, request.attention->spec(), request.attention->options)
      : tuned_on        ? gemm_bundle(*tuned_on, gemm_spec_of(request))
                        : gemm_bundle(target, gemm_spec_of(request), request.options);
  for (const BundleVariant& variant : bundle.variants) {
    if (!variant.launches.empty()) result.variants.push_back(variant.name);
  }
  if (!request.output_path) return;
  result.emitted_bytes = save_bundle(
      bundle, *request.output_path, request.no_cache ? CompileCache({.folder = ""}) : CompileCache::shared());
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
  const std::optional<Device> tuned_on = tuned_device(target, request);
  const bool wants_bundle = request.emit == "bundle";
  const std::optional<OutputFile> output(wants_bundle ? std::nullopt : request.output_path);
  const bool wants_binary = output && request.emit == "binary";

  const auto start = std::chrono::steady_clock::now();
  std::optional<GemmRanking> choice;
  const Kernel kernel = build(target, request, tuned_on, choice);
  const std::chrono::duration<double, std::milli> building = std::chrono::steady_clock::now() - start;

  // Whoever asks for text may be looking for the reason why ptxas degrades the kernel.
  CompiledKernel compiled = compile_anywhere(
      kernel, {.keep_llvm_ir = request.emit == "llvm", .allow_degraded = !wants_binary}, request.no_cache);
  compiled.times.insert(compiled.times.begin(), {"build", building.count()});
  if (wants_binary && compiled.binary.empty()) {
    refuse(
        "cannot make a binary for {}: there is no ptxas on the PATH that can assemble for it.\n  Install "
        "that of CUDA 12.0 or later, or save PTX with --emit asm.",
        target.name);
  }
  if (!compiled.resources) {
    compiled.warnings.emplace_back(
        "registers, spills and occupancy are unknown: there is no ptxas on the PATH that knows the chip, and "
        "no Hopper GPU whose "
        "driver could stand in");
  }
  for (const std::string& warning : compiled.warnings) note("warning: {}", warning);

  const std::vector<std::byte> bytes = output ? emitted(compiled, request.emit) : std::vector<std::byte>();
  if (output) output->replace({bytes});
  CompileResult result{request, std::move(compiled), bytes.size(), std::move(choice)};
  if (wants_bundle) add_bundle(target, tuned_on, result);
  return result;
}

}  // namespace wavesmith::cli
