// What each command is asked, and what it answers. A command prints no results itself; report.hpp does.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "attention/problem.hpp"
#include "checking.hpp"
#include "layout/drawing.hpp"
#include "shape.hpp"
#include "verify.hpp"
#include "wavesmith/kernels/tuning.hpp"

namespace wavesmith::cli {

struct DeviceChoice {
  std::string name = "auto";
  std::optional<std::int64_t> seed;
  std::optional<int> resident;
  bool check = false;
  bool profile = false;
};

// Says which device `auto` took.
Device open_device(const DeviceChoice& choice);

struct Formats {
  Scalar input = bf16;
  Scalar output = f32;
  std::string layout = "nt";
};

inline Scalar usual_output(Scalar input) { return input == f64 ? f64 : f32; }

struct DevicesRequest {};

struct DevicesResult {
  std::vector<DeviceInfo> devices;
  std::string automatic;
};

struct GemmRequest {
  DeviceChoice device;
  std::vector<std::string> input_paths;
  std::optional<Shape> shape;
  std::optional<std::string> output_path;
  std::optional<Scalar> dtype;  // Otherwise the files give it.
  std::optional<Scalar> out_dtype;
  GemmOptions options;
  bool verify = false;
};

struct GemmResult {
  std::string device;
  Shape shape;
  Formats formats;
  GemmOptions options;
  std::optional<CheckResult> check;
  std::optional<Verification> verification;
  std::optional<std::string> output_path;

  [[nodiscard]] bool failed() const {
    return (check && !check->passed()) || (verification && verification->wrong > 0);
  }
};

struct CompileRequest {
  std::string target;
  Shape shape;
  std::string emit = "binary";
  std::optional<std::string> output_path;
  Formats formats;
  GemmOptions options;
  bool no_cache = false;
  std::optional<std::string> tuned_on;        // The device whose tuning results a bundle takes.
  std::optional<AttentionProblem> attention;  // If it is set, the GEMM's members go unused.
};

struct CompileResult {
  CompileRequest request;
  CompiledKernel compiled;
  std::size_t emitted_bytes = 0;
  std::optional<GemmRanking> choice = {};  // For a GEMM: the one candidate that was compiled.
  std::vector<std::string> variants = {};  // Of a bundle.
};

struct RunRequest {
  DeviceChoice device;
  std::string path;
  std::string kernel;
  std::string grid;
  std::string block;
  std::int64_t shared_bytes = 0;
  std::vector<std::string> arguments;
};

struct RunResult {
  std::string device;
  std::string kernel;
  BinaryLaunchOptions launch;
  std::optional<CheckResult> check;
  std::vector<std::string> output_paths;

  [[nodiscard]] bool failed() const { return check && !check->passed(); }
};

// For `tune` too, which is a benchmark that tunes, with no baseline.
struct BenchRequest {
  DeviceChoice device;
  std::string shapes_path;
  std::vector<std::string> groups;  // Empty for all.
  Formats formats = {.output = bf16};
  std::vector<GemmOptions> candidates = {GemmOptions()};
  bool swiglu = false;
  bool fast_fp8_sums = false;
  bool wants_baseline = true;
  bool tunes = false;
  int tuned_candidates = TuneOptions().candidates;
};

struct BenchRow {
  std::string group;
  Shape shape;
  GemmCandidate ours;  // By the options given, else the stored winner, else the model.
  bool is_tuned = false;
  GemmCandidate model;
  std::optional<double> baseline_seconds;
  std::vector<GemmCandidate> candidates;  // The search, if there was more than one.

  // Above 1, we are the faster.
  [[nodiscard]] std::optional<double> ratio() const {
    return baseline_seconds ? std::optional(*baseline_seconds / ours.seconds) : std::nullopt;
  }
  [[nodiscard]] std::optional<double> model_ratio() const {
    return baseline_seconds ? std::optional(*baseline_seconds / model.seconds) : std::nullopt;
  }
};

// Geometric means.
struct BenchGroup {
  std::string name;
  int rows = 0;
  double teraflops = 0;
  std::optional<double> ratio;  // Only if every row has a baseline.
  std::optional<double> model_ratio;
};

// One launch of one candidate, under the checker.
struct BenchCheck {
  Shape shape;
  GemmOptions options;
  CheckResult result;
};

struct BenchResult {
  DeviceInfo device;
  bool simulated = false;
  std::optional<std::string> baseline;
  Formats formats;
  bool swiglu = false;
  bool fast_fp8_sums = false;
  std::optional<std::string> stored_in;
  std::vector<BenchRow> rows;
  std::vector<BenchGroup> groups;
  std::vector<BenchCheck> checks;  // They stop at the first that fails, and then nothing is timed.

  [[nodiscard]] bool failed() const { return !checks.empty() && !checks.back().result.passed(); }
};

struct AttentionRequest {
  DeviceChoice device;
  std::vector<std::string> input_paths;
  AttentionProblem problem;
  bool has_shape = false;  // Otherwise the files give it.
  std::optional<Scalar> dtype;
  std::optional<float> scale;
  std::optional<std::string> output_path;
  bool verify = false;
};

struct AttentionResult {
  std::string device;
  AttentionProblem problem;
  std::optional<CheckResult> check;
  std::optional<AttentionVerification> verification;
  std::optional<std::string> output_path;

  [[nodiscard]] bool failed() const {
    return (check && !check->passed()) || (verification && verification->wrong > 0);
  }
};

struct AttentionBenchRequest {
  DeviceChoice device;
  std::string shapes_path;
  std::vector<std::string> groups;  // Empty for all.
  AttentionProblem problem;         // Each row gives the shape.
};

struct AttentionBenchRow {
  std::string group;
  AttentionProblem problem;
  std::optional<CheckResult> check;
  double seconds = 0;

  [[nodiscard]] double teraflops() const { return problem.flops() / seconds / 1e12; }
};

struct AttentionBenchResult {
  DeviceInfo device;
  bool simulated = false;
  std::vector<AttentionBenchRow> rows;  // They stop at the first that fails its check, which is not timed.
  std::vector<BenchGroup> groups;

  [[nodiscard]] bool failed() const {
    return !rows.empty() && rows.back().check && !rows.back().check->passed();
  }
};

struct LayoutRequest {
  std::string target;
  Scalar element = bf16;
  std::optional<wavesmith::Shape> shape;  // Of a shared tile.
  std::optional<int> swizzle_bytes;
  bool transposed = false;
  std::optional<Shape> instruction;
  std::optional<std::string> operand;
  std::vector<std::string> shown;  // Empty for every panel.
  std::optional<std::string> format;
  std::optional<std::string> output_path;
};

struct LayoutResult {
  Drawing drawing;
  std::string picture;
  std::optional<std::string> output_path;
};

using Request = std::variant<DevicesRequest, GemmRequest, CompileRequest, RunRequest, BenchRequest,
                             LayoutRequest, AttentionRequest, AttentionBenchRequest>;
using Result = std::variant<DevicesResult, GemmResult, CompileResult, RunResult, BenchResult, LayoutResult,
                            AttentionResult, AttentionBenchResult>;

DevicesResult run(const DevicesRequest& request);
GemmResult run(const GemmRequest& request);
CompileResult run(const CompileRequest& request);
RunResult run(const RunRequest& request);
BenchResult run(const BenchRequest& request);
AttentionResult run(const AttentionRequest& request);
AttentionBenchResult run(const AttentionBenchRequest& request);
LayoutResult run(const LayoutRequest& request);

}  // namespace wavesmith::cli
