// The grammar of the command line. This is the only file that includes CLI11, which is slow to compile.
#include "arguments.hpp"

#include <limits>

#include <CLI/CLI.hpp>

#include "configuration.hpp"
#include "messages.hpp"

namespace wavesmith::cli {
namespace {

using Text = const std::string&;

CLI::Option* add_text(CLI::App& app, Text name, Text type, Text help, const std::function<void(Text)>& take) {
  return app.add_option_function<std::string>(name, take, help)->type_name(type);
}

CLI::Option* add_choice(CLI::App& app, Text name, const std::vector<std::string>& choices, Text help,
                        const std::function<void(Text)>& take) {
  return add_text(app, name, "NAME", help, take)->check(CLI::IsMember(choices));
}

CLI::Option* add_shape(CLI::App& app, Text name, Text help, const std::function<void(Shape)>& take) {
  return add_text(app, name, "MxNxK", help, [name, take](Text text) {
    const std::vector<std::int64_t> sizes = parse_extents(text);
    if (sizes.size() != 3)
      refuse("{} takes MxNxK, three whole numbers from 0 to 2^63 - 1 as in 64x48x32, not \"{}\".", name,
             text);
    take({sizes[0], sizes[1], sizes[2]});
  });
}

void add_device(CLI::App& app, DeviceChoice& device) {
  app.add_option("--device", device.name,
                 "auto (default), cuda[:N], hip[:N], sim:gfx942|gfx950|sm_90a or emu:gfx942|gfx950")
      ->type_name("NAME");
  add_text(app, "--seed", "N", "On a simulator, picks the order of blocks and waves", [&](Text text) {
    device.seed = option_count("--seed", text, std::numeric_limits<std::int64_t>::max());
  });
  add_text(app, "--resident", "N", "On a simulator, the most blocks that run at once",
           [&](Text text) { device.resident = static_cast<int>(option_count("--resident", text)); });
  app.add_flag_callback(
      "--check", [&] { device.check = true; }, "On a simulator, look for races and other faults");
  app.add_flag_callback(
      "--profile", [&] { device.check = device.profile = true; },
      "As --check, and count bank conflicts and global bytes for each source line");
}

// The types that every GEMM command takes, and `more`.
void add_types(CLI::App& app, const std::vector<std::string>& more, Text input_default, Text output_default,
               const std::function<void(Scalar)>& take_input,
               const std::function<void(Scalar)>& take_output) {
  std::vector<std::string> inputs = more;
  std::vector<std::string> outputs = more;
  inputs.insert(inputs.end(), {"f32", "bf16", "f16", "e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"});
  outputs.insert(outputs.end(), {"f32", "bf16", "f16"});
  add_choice(app, "--dtype", inputs, fmt::format("The type of A and B (default {})", input_default),
             [=](Text name) { take_input(scalar_named(name)); });
  add_choice(app, "--out-dtype", outputs, fmt::format("The type of C (default {})", output_default),
             [=](Text name) { take_output(scalar_named(name)); });
}

void add_layout(CLI::App& app, Formats& formats) {
  add_choice(app, "--layout", {"nt", "nn", "tn", "tt"},
             "A first t: A is stored KxM. A second t: B is stored NxK (default nt)",
             [&](Text layout) { formats.layout = layout; });
}

void add_settings(CLI::App& app, GemmOptions& options) {
  for (const Setting& setting : settings()) {
    add_text(app, setting.option, setting.value_name, setting.help,
             [&](Text text) { setting.apply(options, text); });
  }
}

// Each setting takes a list, and the candidates are all their combinations.
void add_setting_lists(CLI::App& app, std::vector<GemmOptions>& candidates) {
  for (const Setting& setting : settings()) {
    const auto take = [&](const std::vector<std::string>& values) {
      candidates = combinations(candidates, setting, values);
    };
    app.add_option_function<std::vector<std::string>>(setting.option, take, setting.help)
        ->type_name(setting.value_name)
        ->delimiter(',');
  }
}

void describe(CLI::App& app, GemmRequest& request) {
  app.add_option("inputs", request.input_paths,
                 "A.npy (MxK) and B.npy (KxN); a third axis in front is a batch")
      ->type_name("FILE");
  add_text(app, "-o,--output", "FILE", "Where to save C, as .npy",
           [&](Text path) { request.output_path = path; });
  add_shape(app, "--shape", "Multiply random inputs instead of files",
            [&](Shape shape) { request.shape = shape; });
  app.add_flag("--verify", request.verify, "Compare with a more precise product on the host");
  add_types(
      app, {"f64"}, "the files' own, or bf16 with --shape", "f32, or f64 for f64",
      [&](Scalar type) { request.dtype = type; }, [&](Scalar type) { request.out_dtype = type; });
  add_device(app, request.device);
  add_settings(app, request.options);
}

void add_compilation(CLI::App& app, CompileRequest& request) {
  app.add_option("--target", request.target, "gfx942, gfx950 or sm_90a")->type_name("CHIP")->required();
  add_text(app, "-o,--output", "FILE", "Where to save the code; for a bundle, a folder",
           [&](Text path) { request.output_path = path; });
  add_choice(app, "--emit", {"ir", "llvm", "asm", "binary", "bundle"}, "What to save (default binary)",
             [&](Text form) { request.emit = form; });
  app.add_flag("--no-cache", request.no_cache, "Neither read nor write the compile cache");
}

void describe(CLI::App& app, CompileRequest& request) {
  add_compilation(app, request);
  add_shape(app, "--shape", "The sizes to choose a tile for", [&](Shape shape) {
    request.shape = shape;
  })->required();
  add_text(app, "--tuned-on", "DEVICE", "Give a bundle what `tune` has stored for this device",
           [&](Text name) { request.tuned_on = name; });
  add_layout(app, request.formats);
  const auto take_input = [&](Scalar type) {
    request.formats.input = type;
    if (app.count("--out-dtype") == 0) request.formats.output = usual_output(type);
  };
  add_types(app, {"f64"}, "bf16", "f32, or f64 for f64", take_input,
            [&](Scalar type) { request.formats.output = type; });
  add_settings(app, request.options);
}

void describe(CLI::App& app, RunRequest& request) {
  app.add_option("file", request.path, "A code object for gfx942 or gfx950")->type_name("FILE")->required();
  app.add_option("--kernel", request.kernel, "Which of its kernels")->type_name("NAME")->required();
  app.add_option("--grid", request.grid, "In blocks")->type_name("X[,Y[,Z]]")->required();
  app.add_option("--block", request.block, "In threads")->type_name("X[,Y[,Z]]")->required();
  add_text(app, "--shared", "BYTES", "Shared memory beyond what the kernel declares",
           [&](Text text) { request.shared_bytes = option_count("--shared", text); });
  app.add_option("--arg", request.arguments,
                 "Once for each parameter: in:FILE.npy, inout:FILE.npy, i32:V, i64:V, f32:V or null")
      ->type_name("ARGUMENT")
      ->allow_extra_args(false);
  add_device(app, request.device);
}

void add_products(CLI::App& app, BenchRequest& request) {
  app.add_option("--shapes", request.shapes_path, "A CSV file with columns m, n, k and, if you like, group")
      ->type_name("FILE")
      ->required();
  app.add_option("--group", request.groups, "Take only the rows of these groups")->type_name("NAME");
  add_layout(app, request.formats);
  add_types(
      app, {}, "bf16", "bf16", [&](Scalar type) { request.formats.input = type; },
      [&](Scalar type) { request.formats.output = type; });
  add_choice(app, "--epilogue", {"none", "swiglu"}, "With swiglu, n counts the gates and the ups together",
             [&](Text name) { request.swiglu = name == "swiglu"; });
  app.add_flag("--fast-fp8-sums", request.fast_fp8_sums, "On Hopper, leave fp8 sums at about 14 bits");
  add_text(
      app, "--candidates", "N",
      fmt::format("How many of the cost model's the tuner times (default {})", request.tuned_candidates),
      [&](Text text) { request.tuned_candidates = static_cast<int>(option_count("--candidates", text)); });
  add_device(app, request.device);
}

void describe(CLI::App& app, BenchRequest& request) {
  add_products(app, request);
  app.add_flag("--tune", request.tunes, "Tune each row first, and store the winners");
  add_setting_lists(app, request.candidates);
  app.footer(
      "The options from --schedule on take lists, as in --stages 3,4. The fastest combination is reported.");
}

void add_attention_type(CLI::App& app, AttentionProblem& problem) {
  add_choice(app, "--dtype", {"bf16", "f16"}, "The type of Q, K, V and O (default bf16)",
             [&](Text name) { problem.element = scalar_named(name); });
}

void add_attention(CLI::App& app, AttentionProblem& problem) {
  app.add_flag_callback(
      "--causal", [&] { problem.options.causal = Causal::last_key; },
      "Mask later keys, with the last query aligned to the last key");
  const auto add_count = [&](Text name, Text help, int* count) {
    add_text(app, name, "N", help, [=](Text text) { *count = static_cast<int>(option_count(name, text)); });
  };
  add_count("--tile-queries", "The queries that a block takes", &problem.options.tile_queries);
  add_count("--tile-keys", "The keys that it takes in a step", &problem.options.tile_keys);
  add_count("--stages", "The steps that shared memory holds", &problem.options.stages);
}

CLI::Option* add_attention_shape(CLI::App& app, Text help, const std::function<void(AttentionShape)>& take) {
  return add_text(app, "--shape", "BxHxLxD", help, [take](Text text) {
    const std::vector<std::int64_t> sizes = parse_extents(text);
    if (sizes.size() != 4)
      refuse("--shape takes the batch, heads, length and head size, as in 4x16x4096x128, not \"{}\".", text);
    take({sizes[0], sizes[1], sizes[2], sizes[3]});
  });
}

void describe(CLI::App& app, AttentionRequest& request) {
  app.add_option("inputs", request.input_paths,
                 "Q.npy, K.npy and V.npy, each [batch, heads, length, head size]")
      ->type_name("FILE");
  add_text(app, "-o,--output", "FILE", "Where to save O, as .npy",
           [&](Text path) { request.output_path = path; });
  add_attention_shape(app, "Take random inputs instead of files", [&](const AttentionShape& shape) {
    request.problem.shape = shape;
    request.has_shape = true;
  });
  app.add_option_function<float>(
         "--scale", [&](float scale) { request.scale = scale; },
         "What multiplies the scores (default 1 / sqrt(head size))")
      ->type_name("NUMBER");
  app.add_flag("--verify", request.verify, "Compare with f64 on the host");
  add_choice(app, "--dtype", {"bf16", "f16", "e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"},
             "The type of Q, K, V and O (default the files' own, or else bf16); fp8 is widened to f16",
             [&](Text name) { request.dtype = scalar_named(name); });
  add_attention(app, request.problem);
  add_device(app, request.device);
}

void describe_attention(CLI::App& app, CompileRequest& request) {
  AttentionProblem& problem = request.attention.emplace();
  add_compilation(app, request);
  add_attention_shape(app, "The sizes to choose a tile for", [&](const AttentionShape& shape) {
    problem.shape = shape;
  })->required();
  add_attention_type(app, problem);
  add_attention(app, problem);
}

void describe(CLI::App& app, AttentionBenchRequest& request) {
  app.add_option(
         "--shapes", request.shapes_path,
         "A CSV file with columns batch, heads, length, head_size and, if you like, key_heads, keys, causal "
         "and group")
      ->type_name("FILE")
      ->required();
  app.add_option("--group", request.groups, "Take only the rows of these groups")->type_name("NAME");
  add_attention_type(app, request.problem);
  add_attention(app, request.problem);
  add_device(app, request.device);
}

wavesmith::Shape drawable_shape(Text text) {
  constexpr int longest_side = 256;
  constexpr int most_elements = 16384;
  const std::vector<std::int64_t> sides = parse_extents(text);
  if (sides.size() != 2 || std::ranges::min(sides) < 1 || std::ranges::max(sides) > longest_side ||
      sides[0] * sides[1] > most_elements) {
    refuse("--shape takes RxC, with sides of 1 to {} and at most {} elements, as in 16x64, not \"{}\".",
           longest_side, most_elements, text);
  }
  return {static_cast<int>(sides[0]), static_cast<int>(sides[1])};
}

void describe(CLI::App& app, LayoutRequest& request) {
  app.add_option("--target", request.target, "gfx942, gfx950 or sm_90a")->type_name("CHIP")->required();
  add_choice(app, "--dtype", {"bf16", "f16", "f32", "e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"},
             "The type of the tile, or of the instruction's inputs (default bf16)",
             [&](Text name) { request.element = scalar_named(name); });
  add_text(app, "--shape", "RxC", "Draw a shared tile; for an operand, its columns count K",
           [&](Text text) { request.shape = drawable_shape(text); });
  add_choice(app, "--swizzle", {"0", "32", "64", "128"}, "In bytes (default: the widest that fits)",
             [&](Text bytes) { request.swizzle_bytes = std::stoi(bytes); });
  app.add_flag("--transposed", request.transposed, "The tile's columns are contiguous, not its rows");
  add_shape(app, "--instruction", "Draw an operand of this matrix instruction; with --shape, how it is read",
            [&](Shape shape) { request.instruction = shape; });
  add_choice(app, "--operand", {"a", "b", "c"}, "Which one (default a); c is the sums",
             [&](Text operand) { request.operand = operand; });
  app.add_option("--show", request.shown, "Draw only these: offset, bank, lane, slot or phase")
      ->type_name("NAME")
      ->delimiter(',');
  add_choice(app, "--format", {"text", "svg"}, "The default is text, or svg if the file's name ends in .svg",
             [&](Text format) { request.format = format; });
  add_text(app, "-o,--output", "FILE", "Where to save the drawing",
           [&](Text path) { request.output_path = path; });
}

}  // namespace

std::optional<Invocation> parse_arguments(int count, const char* const* words) {
  CLI::App app("GPU kernels for AMD Instinct and NVIDIA Hopper, and a simulator of both.", "wavesmith");
  app.set_version_flag("--version", "wavesmith " WAVESMITH_VERSION);
  app.footer("Exit status: 0 done; 1 a check or a verification failed; 2 bad usage or input.");
  app.require_subcommand(0, 1);

  bool json = false;
  const auto add_command = [&](CLI::App& parent, Text name, Text help) {
    CLI::App* command = parent.add_subcommand(name, help);
    command->add_flag("--json", json, "Print the result as JSON");
    return command;
  };
  CLI::App* devices = add_command(app, "devices", "List the devices, and why a driver is unavailable");
  CLI::App* gemm = add_command(app, "gemm", "Multiply two matrices: C = A B");
  CLI::App* attention = add_command(app, "attention", "Attention forward: O = softmax(scale Q K') V");
  CLI::App* compile = add_command(app, "compile", "Compile a kernel, and report what it takes of the chip");
  CLI::App* compile_gemm = add_command(*compile, "gemm", "Compile a matrix product");
  CLI::App* compile_attention = add_command(*compile, "attention", "Compile attention forward");
  CLI::App* run = add_command(app, "run", "Launch a kernel of any AMD code object");
  CLI::App* bench = add_command(app, "bench", "Time a kernel beside the vendor's library");
  CLI::App* bench_gemm = add_command(*bench, "gemm", "Time matrix products beside cuBLASLt or hipBLASLt");
  CLI::App* bench_attention = add_command(*bench, "attention", "Time attention forward");
  CLI::App* tune = add_command(app, "tune", "Measure a kernel's configurations, and store the winners");
  CLI::App* tune_gemm = add_command(*tune, "gemm", "Tune matrix products");
  CLI::App* layout = add_command(app, "layout", "Draw a shared tile or an operand, with its lanes and banks");

  GemmRequest gemm_request;
  CompileRequest compile_request;
  RunRequest run_request;
  BenchRequest bench_request;
  BenchRequest tune_request = {.wants_baseline = false, .tunes = true};
  LayoutRequest layout_request;
  AttentionRequest attention_request;
  CompileRequest compile_attention_request;
  AttentionBenchRequest bench_attention_request;
  describe(*attention, attention_request);
  describe_attention(*compile_attention, compile_attention_request);
  describe(*bench_attention, bench_attention_request);
  describe(*gemm, gemm_request);
  describe(*compile_gemm, compile_request);
  describe(*run, run_request);
  describe(*bench_gemm, bench_request);
  add_products(*tune_gemm, tune_request);
  describe(*layout, layout_request);

  try {
    app.parse(count, words);
  } catch (const CLI::Success& answer) {
    app.exit(answer);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    refuse("{}\n  Add --help to see the usage.", error.what());
  }
  if (devices->parsed()) return Invocation{DevicesRequest(), json};
  if (gemm->parsed()) return Invocation{gemm_request, json};
  if (compile_gemm->parsed()) return Invocation{compile_request, json};
  if (run->parsed()) return Invocation{run_request, json};
  if (bench_gemm->parsed()) return Invocation{bench_request, json};
  if (tune_gemm->parsed()) return Invocation{tune_request, json};
  if (attention->parsed()) return Invocation{attention_request, json};
  if (compile_attention->parsed()) return Invocation{compile_attention_request, json};
  if (bench_attention->parsed()) return Invocation{bench_attention_request, json};
  if (layout->parsed()) return Invocation{layout_request, json};
  refuse(
      "a command is needed: devices, gemm, attention, run, layout, tune gemm, or compile or bench with gemm "
      "or attention.\n  Add --help to see the "
      "usage.");
}

}  // namespace wavesmith::cli
