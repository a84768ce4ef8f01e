// Kernels together with the rules for launching them. Saved to a folder, they run with no compiler.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "wavesmith/runtime/compile_cache.hpp"
#include "wavesmith/runtime/device.hpp"

namespace WAVESMITH_API wavesmith {

/// Arithmetic in i64 on a launch's arguments, such as "ceil_div(x.extents[0], 256)". docs/bundles.md has the
/// language.
using Formula = std::string;

/// Named formulas. Each may use the earlier ones, and is evaluated only if it is needed.
using Definitions = std::vector<std::pair<std::string, Formula>>;

/// Arguments for which `holds` gives 0 are refused. In the message, a formula in braces stands for its value.
struct Requirement {
  Formula holds;
  std::string message;
};

/// Memory that a kernel gets as a pointer or, with extents and strides, as a tensor.
struct BundleView {
  std::string of = "workspace";  ///< "workspace", or the name of one of the bundle's parameters.
  Formula offset_bytes = "0";
  std::vector<Formula> extents = {};
  std::vector<Formula> strides = {};
};

struct BundleLaunch {
  Kernel kernel;
  std::vector<Formula> blocks;  ///< The grid size along x, and optionally along y and z.
  /// Values for the kernel's parameters, by name. A parameter that is not listed receives the bundle's
  /// parameter or definition of the same name. A string is the name of another parameter, a formula for an
  /// integer, a number for a float, or "null" for a pointer.
  std::map<std::string, std::variant<std::string, BundleView>> arguments = {};
  bool allow_degraded = false;  ///< As in `CompileOptions`.
};

/// One way to do a bundle's work.
struct BundleVariant {
  std::string name;
  std::vector<BundleLaunch> launches;  ///< They run in this order.
  Formula when = "1";
  Definitions definitions = {};
  std::vector<Requirement> requirements = {};
  /// The size of the workspace. Its first `zeroed_bytes` are 0 before the first launch, and the last launch
  /// must leave them at 0.
  Formula workspace_bytes = "0";
  Formula zeroed_bytes = "0";  ///< It cannot depend on the arguments.
};

/// A parameter that the kernels write. A run is refused if it shares a byte with another argument, or if its
/// own elements overlap.
struct BundleOutput {
  std::string name;
  std::vector<std::string> in_place_with = {};  ///< Parameters that may be exactly the same view as this one.
};

struct BundleSpec {
  std::string name;
  std::vector<BundleVariant> variants;  ///< A run takes the first whose `when` is not 0.
  /// Only the element type and the rank of a tensor's format count here, and the kernels check the rest. If
  /// this is empty, the bundle takes, in order, those of its kernels' parameters that receive no other value.
  std::vector<Parameter> parameters = {};
  Definitions definitions = {};
  std::vector<Requirement> requirements = {};
  /// By default, these are the parameters that the kernels store to. Each of them may then be exactly the
  /// same view as a parameter that is only read.
  std::optional<std::vector<BundleOutput>> outputs = {};
};

/// Compiles the kernels, writes them and `launch.json` into a folder, and returns the number of bytes
/// written. It creates the folder if necessary, and replaces an earlier bundle there atomically. It needs no
/// GPU, but for NVIDIA's targets it needs a `ptxas` of CUDA 12.0 or later on the PATH.
std::int64_t save_bundle(const BundleSpec& spec, const std::string& folder,
                         const CompileCache& cache = CompileCache::shared());

struct BundleRunOptions {
  std::optional<Stream> stream = {};  ///< If it is unset, the default stream is used.
  /// Scratch memory of at least `Bundle::workspace_bytes`, which no concurrent run uses. It needs no
  /// initialisation, and must not overlap any argument. If it is null, the bundle keeps its own for each
  /// stream and for each captured graph.
  Buffer workspace = {};
};

/// A bundle that is loaded on a device. Copies share it, and any number of threads and streams may run it at
/// once. A tensor may leave out leading axes, which then have one element.
class Bundle {
 public:
  /// Compiles the kernels, and saves nothing. It works on every device.
  Bundle(const Device& device, const BundleSpec& spec);
  /// Loads a bundle that `save_bundle` wrote, on a GPU or an emulator. A bundle that is damaged, is for
  /// another chip or has a later format is refused. Its machine code runs unchecked, so open only bundles
  /// that you trust.
  static Bundle open(const Device& device, const std::string& folder);

  [[nodiscard]] const std::string& name() const;
  [[nodiscard]] const std::vector<Parameter>& parameters() const;
  /// The name of the variant that would run.
  [[nodiscard]] const std::string& variant_for(std::span<const Argument> arguments) const;
  [[nodiscard]] std::int64_t workspace_bytes(std::span<const Argument> arguments) const;

  /// Checks the arguments for all of a variant's kernels, and then queues them. It may be captured in a
  /// graph.
  void run(const BundleRunOptions& options, std::span<const Argument> arguments) const;

  template <std::convertible_to<Argument>... Arguments>
  void run(const BundleRunOptions& options, const Arguments&... arguments) const {
    const std::array<Argument, sizeof...(Arguments)> list = {Argument(arguments)...};
    run(options, std::span<const Argument>(list));
  }

 private:
  struct State;
  using Load = std::function<std::shared_ptr<const detail::LoadedProgram>(const Kernel&)>;
  Bundle(const Device& device, const BundleSpec& spec, const Load& load);

  std::shared_ptr<State> state_;
};

/// For each of the bundle's parameters, whether some kernel may read through it.
std::vector<bool> parameters_read_by(const BundleSpec& spec);

}  // namespace wavesmith
