// The commands `attention` and `bench attention`.
#include <algorithm>
#include <cmath>

#include "bench/shapes_file.hpp"
#include "commands.hpp"
#include "io/npy.hpp"
#include "messages.hpp"
#include "precision.hpp"
#include "rounding.hpp"
#include "wavesmith/support/conversion.hpp"

namespace wavesmith::cli {
namespace {

// f16 holds every fp8 exactly.
Scalar kernel_type_for(Scalar dtype) { return is_fp8(dtype) ? f16 : dtype; }

// An input file whose header has been read.
struct HeadsFile {
  HeadsFile(const std::string& path, std::optional<Scalar> dtype)
      : file(path), header(with_known_type(read_npy_header(file), dtype, path)) {
    if (header.extents.size() == 4) return;
    refuse("\"{}\" has shape {}, and attention takes [batch, heads, length, head size].\n  Reshape it.", path,
           tuple_text(header.extents));
  }

  // In C order, whichever the file has. The array is added to `originals`, if that is given.
  [[nodiscard]] Tensor upload(const Device& device, Scalar dtype, std::vector<NpyArray>* originals) {
    NpyArray array = in_c_order(read_npy_data(file, header));
    const Scalar element = kernel_type_for(dtype);
    std::vector<std::byte> bytes = round_elements(array, dtype, file.path());
    if (element != dtype) bytes = convert_elements(dtype, bytes, element, file.path());
    const Buffer buffer = device.allocate(element, element_count(header.extents));
    buffer.write(bytes);
    if (originals != nullptr) originals->push_back(std::move(array));
    return Tensor::dense(buffer, header.extents);
  }

  InputFile file;
  NpyHeader header;
};

void check_usage(const AttentionRequest& request) {
  const std::size_t files = request.input_paths.size();
  if (request.has_shape && files > 0)
    refuse("--shape stands in for the input files, so give one or the other.");
  if (request.has_shape && request.dtype && is_fp8(*request.dtype))
    refuse("attention computes in bf16 or f16, so --dtype {} is only for input files.",
           name_of(*request.dtype));
  if (request.has_shape) return;
  if (files != 3)
    refuse("attention takes three input files, Q.npy, K.npy and V.npy, or --shape BxHxLxD; it got {}.",
           files);
  if (!request.output_path && !request.verify)
    refuse("attention needs -o O.npy, to say where the output goes.");
}

AttentionShape shape_of(const std::vector<HeadsFile>& files) {
  const std::vector<std::int64_t>& q = files[0].header.extents;
  const std::vector<std::int64_t>& k = files[1].header.extents;
  if (k != files[2].header.extents || q[0] != k[0] || q[3] != k[3]) {
    refuse(
        "the shapes do not match: \"{}\" is {}, \"{}\" is {} and \"{}\" is {}.\n  They are [batch, heads, "
        "length, "
        "head size]: V must be as K, and all of one batch and head size.",
        files[0].file.path(), tuple_text(q), files[1].file.path(), tuple_text(k), files[2].file.path(),
        tuple_text(files[2].header.extents));
  }
  return {q[0], q[1], q[2], q[3], k[1], k[2]};
}

// The kernels take 16 bits, so anything wider is rounded only on request.
Scalar own_type_of(const std::vector<HeadsFile>& files) {
  const auto type = [&](int index) { return files[index].header.element; };
  const Scalar common = common_type(common_type(type(0), type(1)), type(2));
  if (byte_size(common) <= 2) return common;
  refuse(
      "attention computes in bf16 or f16, and neither holds all of Q, K and V, which are {}, {} and {}.\n  "
      "To round them, pass --dtype bf16 or --dtype f16.",
      name_of(type(0)), name_of(type(1)), name_of(type(2)));
}

// Loading a file, verifying and saving each hold part of the elements as doubles, with a copy or two.
void check_memory(const AttentionProblem& problem, const Device& device, bool reaches_host) {
  const int element_bytes =
      (device.is_simulated() ? byte_size(problem.element) : 0) + (reaches_host ? 16 : 0);
  require_host_memory(problem.shape.elements() * element_bytes,
                      fmt::format("attention of {}", problem.shape_text()));
}

// NumPy has no bf16, so that is widened.
void save(const OutputFile& file, const Tensor& o) {
  const Scalar saved = o.buffer.element() == f16 ? f16 : f32;
  write_npy(file, saved, o.extents, encode(saved, o.buffer.values()));
}

// Runs the plan once, under the checker if that was asked for. The output starts as NaN, so that an element
// that the kernel misses cannot pass for a result.
std::optional<CheckResult> run_once(const Device& device, const DeviceChoice& choice,
                                    const AttentionPlan& plan, const AttentionArguments& arguments) {
  device.wrap_stream().fill(arguments.o.buffer, 0xFF);
  if (choice.check)
    return run_checked(device, plan.kernel().name(), [&] { plan.run(arguments); }, choice.profile);
  plan.run(arguments);
  device.synchronize();
  return std::nullopt;
}

AttentionProblem problem_of(const AttentionBenchRequest& request, const Device& device,
                            const SizeRow& row) try {
  const auto size = [&](const std::string& name, std::int64_t otherwise = 0) {
    return row.sizes.contains(name) ? row.sizes.at(name) : otherwise;
  };
  AttentionProblem problem = request.problem;
  problem.shape = {size("batch"),
                   size("heads"),
                   size("length"),
                   size("head_size"),
                   size("key_heads", size("heads")),
                   size("keys", size("length"))};
  if (row.sizes.contains("causal"))
    problem.options.causal = size("causal") == 1 ? Causal::last_key : Causal::none;
  attention_kernel(device.target(), problem.spec(), problem.options);
  check_memory(problem, device, false);
  std::ignore =
      device.allocate(problem.element, static_cast<std::int64_t>(std::min(problem.shape.elements(), 0x1p60)));
  return problem;
} catch (const Error& error) {
  refuse("{}:{}: {}", request.shapes_path, row.line, error.what());
}

void measure(const DeviceChoice& choice, const Device& device, AttentionBenchRow& row) {
  const AttentionProblem problem = row.problem;
  const AttentionPlan plan(device, problem.spec(), problem.options);
  row.problem.options = plan.options();
  if (choice.check) {
    const Device checked = open_device(choice);
    row.check = run_once(checked, choice, AttentionPlan(checked, problem.spec(), problem.options),
                         problem.random_arguments(checked, RandomFill(checked, problem.element)));
    if (!row.check->passed()) return;
  }

  constexpr int most_sets = 64;
  const TimingMethod method = TimingMethod::on(device);
  const int count =
      std::min(method.sets_for(problem.shape.elements() * byte_size(problem.element)), most_sets);
  const RandomFill random(device, problem.element);
  std::vector<AttentionArguments> sets;
  sets.reserve(count);
  for (int set = 0; set < count; ++set) sets.push_back(problem.random_arguments(device, random, set));
  run_once(device, {}, plan, sets[0]);
  if (const auto wrong = verify_attention(problem, sets[0]).first_wrong)
    throw Error(fmt::format("our attention is wrong: {}.", wrong->to_string()), Error::Kind::fault);
  const Stream stream = device.create_stream();
  row.seconds = method.time(stream, {[&](int set) { plan.run(sets[set], stream); }}, count)[0];
}

}  // namespace

AttentionResult run(const AttentionRequest& request) {
  check_usage(request);
  std::vector<HeadsFile> files;
  for (const std::string& path : request.input_paths) files.emplace_back(path, request.dtype);
  const std::optional<OutputFile> output(request.output_path);
  AttentionProblem problem = request.problem;
  if (!files.empty()) problem.shape = shape_of(files);
  const Scalar dtype = request.dtype || files.empty() ? request.dtype.value_or(bf16) : own_type_of(files);
  problem.element = kernel_type_for(dtype);
  AttentionSpec spec = problem.spec();
  spec.positive_scale = request.scale.value_or(1) >= 1e-30F;
  const Device device = open_device(request.device);
  check_memory(problem, device, !files.empty() || output);
  const AttentionPlan plan(device, spec, problem.options);
  problem.options = plan.options();

  const std::vector<std::int64_t> extents = problem.shape.query_extents();
  std::vector<NpyArray> originals;
  const auto upload = [&](HeadsFile& file) {
    return file.upload(device, dtype, request.verify && request.dtype ? &originals : nullptr);
  };
  AttentionArguments arguments =
      files.empty() ? problem.random_arguments(device, RandomFill(device, problem.element))
                    : AttentionArguments{
                          upload(files[0]), upload(files[1]), upload(files[2]),
                          Tensor::dense(device.allocate(problem.element, element_count(extents)), extents)};
  arguments.scale = request.scale;
  AttentionResult result{device.name(), problem, run_once(device, request.device, plan, arguments)};
  if (request.verify && !result.failed())
    result.verification = verify_attention(problem, arguments, originals);
  if (result.failed()) {
    note("wavesmith: the {} failed, so nothing was saved.", result.verification ? "verification" : "check");
  } else if (output) {
    save(*output, arguments.o);
    result.output_path = request.output_path;
  }
  return result;
}

AttentionBenchResult run(const AttentionBenchRequest& request) {
  const std::vector<SizeRow> wanted =
      read_sizes(request.shapes_path, request.groups,
                 {{"batch", "heads", "length", "head_size"}, {"key_heads", "keys"}, {"causal"}});
  DeviceChoice choice = request.device;
  if (choice.check) choice.name = open_device(choice).name();
  // The many launches that are timed need no checker.
  const Device device = open_device({choice.name, choice.seed, choice.resident});
  std::vector<AttentionProblem> problems;
  problems.reserve(wanted.size());
  for (const SizeRow& row : wanted) problems.push_back(problem_of(request, device, row));

  AttentionBenchResult result{device.info(), device.is_simulated()};
  for (std::size_t i = 0; i < wanted.size() && !result.failed(); ++i) {
    note("[{}/{}] {} {}", i + 1, wanted.size(), wanted[i].group, problems[i].shape_text());
    measure(choice, device, result.rows.emplace_back(AttentionBenchRow{wanted[i].group, problems[i]}));
  }
  if (result.failed()) return result;
  for (const AttentionBenchRow& row : result.rows) {
    auto group = std::ranges::find(result.groups, row.group, &BenchGroup::name);
    if (group == result.groups.end()) group = result.groups.insert(group, {.name = row.group});
    ++group->rows;
    group->teraflops += std::log(row.teraflops());
  }
  for (BenchGroup& group : result.groups) group.teraflops = std::exp(group.teraflops / group.rows);
  return result;
}

}  // namespace wavesmith::cli
