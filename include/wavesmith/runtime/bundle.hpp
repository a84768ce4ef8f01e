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

/// Names for formulas. Each may use those before it, and is worked out only if it is needed.
using Definitions = std::vector<std::pair<std::string, Formula>>;

/// Arguments for which `holds` gives 0 are refused. In the message, a formula in braces stands for its value.
struct Requirement {
  Formula holds;
  std::string message;
};

/// Memory that a kernel gets as a pointer or, with extents and strides, as a tensor.
struct BundleView {
  std::string of = "workspace";  ///< Or a parameter of the bundle.
  Formula offset_bytes = "0";
  std::vector<Formula> extents = {};
  std::vector<Formula> strides = {};
};

struct BundleLaunch {
  Kernel kernel;
  std::vector<Formula> blocks;  ///< Along x, and perhaps y and z.
  /// For the kernel's parameters, by name. Each that is missing gets the bundle's parameter, or definition,
  /// of its own name. Text is the name of another; or a formula for an integer, a number for a float, or
  /// "null" for a pointer.
  std::map<std::string, std::variant<std::string, BundleView>> arguments = {};
};

/// One way to do a bundle's work.
struct BundleVariant {
  std::string name;
  std::vector<BundleLaunch> launches;  ///< They run in this order.
  Formula when = "1";
  Definitions definitions = {};
  std::vector<Requirement> requirements = {};
  /// Scratch memory. Its first `zeroed_bytes` are 0 before the first launch, and the last must leave them so.
  Formula workspace_bytes = "0";
  Formula zeroed_bytes = "0";  ///< It cannot depend on the arguments.
};

/// A parameter that the kernels write. A run is refused if it shares a byte with another argument, or if its
/// own elements overlap.
struct BundleOutput {
  std::string name;
  std::vector<std::string> in_place_with = {};  ///< Parameters that may be the very same view as this one.
};

struct BundleSpec {
  std::string name;
  std::vector<BundleVariant> variants;  ///< A run takes the first whose `when` is not 0.
  /// Of a tensor's format only the element and the rank count here; the kernels check the rest. If this is
  /// empty, the bundle has those of its kernels' parameters that get nothing else, in order.
  std::vector<Parameter> parameters = {};
  Definitions definitions = {};
  std::vector<Requirement> requirements = {};
  /// By default, the parameters that the kernels store to. Each of those may be the very same view as a
  /// parameter that is only read.
  std::optional<std::vector<BundleOutput>> outputs = {};
};

/// Compiles the kernels, and writes them and `launch.json` into a folder, which is made if need be. It needs
/// no GPU, but for sm_90a it needs `ptxas` on the PATH. A bundle that was there stays whole until this one
/// is. Gives the bytes written.
std::int64_t save_bundle(const BundleSpec& spec, const std::string& folder,
                         const CompileCache& cache = CompileCache::shared());

struct BundleRunOptions {
  std::optional<Stream> stream = {};  ///< Else the default stream.
  /// At least `Bundle::workspace_bytes` of any content, for this run alone. It may overlap no argument. If it
  /// is null, the bundle keeps its own for each stream and for each captured graph.
  Buffer workspace = {};
};

/// A bundle that is loaded on a device. Copies share it, and any number of threads and streams may run it at
/// once. A tensor may leave out leading axes, which then have one element.
class Bundle {
 public:
  /// Compiles the kernels, and saves nothing. It works on every device.
  Bundle(const Device& device, const BundleSpec& spec);
  /// What `save_bundle` wrote, on a GPU or an emulator. One that is damaged, for another chip, or of a later
  /// format is refused. Its machine code runs unchecked, so open only bundles that you trust.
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
