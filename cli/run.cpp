// Launches a kernel of anybody's code object.
#include <algorithm>
#include <charconv>
#include <filesystem>

#include <fmt/format.h>

#include "commands.hpp"
#include "io/npy.hpp"
#include "messages.hpp"
#include "shape.hpp"

namespace wavesmith::cli {
namespace {

namespace fs = std::filesystem;

Grid parse_grid(std::string_view option, const std::string& text) {
  std::string crossed = text;
  std::ranges::replace(crossed, ',', 'x');
  std::vector<std::int64_t> sizes = parse_extents(crossed);
  if (sizes.empty() || sizes.size() > 3)
    refuse("{} takes one to three whole numbers, as in 64 or 8,4,1, not \"{}\".", option, text);
  sizes.resize(3, 1);
  return {sizes[0], sizes[1], sizes[2]};
}

template <typename T>
T parse_number(const std::string& word) {
  std::string_view text = std::string_view(word).substr(word.find(':') + 1);
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  T number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end()) {
    refuse("--arg {}: \"{}\" is not a decimal number that {} can hold.", word, text, name_of(scalar_of<T>()));
  }
  return number;
}

std::vector<std::byte> parse_bytes(const std::string& word) {
  const std::string_view digits = std::string_view(word).substr(word.find(':') + 1);
  if (digits.empty() || digits.size() % 2 != 0 ||
      digits.find_first_not_of("0123456789abcdefABCDEF") != std::string_view::npos)
    refuse("--arg {}: bytes are pairs of hexadecimal digits, in the order of memory.", word);
  std::vector<std::byte> bytes(digits.size() / 2);
  for (std::size_t i = 0; i < bytes.size(); ++i)
    bytes[i] = static_cast<std::byte>(std::stoi(std::string(digits.substr(2 * i, 2)), nullptr, 16));
  return bytes;
}

std::vector<std::byte> read_argument_block(const std::string& path) {
  constexpr std::size_t most_bytes = 64 << 10;
  const std::string text = InputFile(path).read(most_bytes + 1);
  if (text.size() > most_bytes) refuse("\"{}\" is larger than an argument block may be, 64 KiB.", path);
  const auto bytes = std::as_bytes(std::span(text));
  return {bytes.begin(), bytes.end()};
}

// A simulator cannot run machine code, and neither can another chip, so here `auto` goes by the file.
// Whatever is wrong with the file, loading it will say.
Device open_device_for(std::string_view code_object, DeviceChoice choice, bool needs_emulator) {
  if (choice.name != "auto") return open_device(choice);
  constexpr std::size_t machine_byte = 48;  // The first of ELF's `e_flags`.
  const char machine = code_object.size() > machine_byte ? code_object[machine_byte] : '\0';
  const Target& target = Target::named(machine == 0x3F ? "gfx90a" : machine == 0x4C ? "gfx942" : "gfx950");
  choice.name = fmt::format("emu:{}", target.name);
  if (!needs_emulator && !choice.check && !choice.seed && !choice.resident) {
    const std::vector<DeviceInfo> devices = Device::list();
    const auto gpu = std::ranges::find_if(devices, [&](const DeviceInfo& info) {
      return info.name.starts_with("hip") && info.target == &target;
    });
    if (gpu != devices.end()) choice.name = gpu->name;
  }
  Device device = open_device(choice);
  note("--device auto took {} ({}).", device.name(), device.info().description);
  return device;
}

// The arguments of a launch, and the files that some of them go back to.
class Arguments {
 public:
  Arguments(const Device& device, const RunRequest& request)
      : is_only_timed_(request.timing.is_only_timed()) {
    if (request.block_path) block_ = read_argument_block(*request.block_path);
    for (const std::string& word : request.arguments)
      values_.push_back(block_ ? place_in_block(device, word) : parse(device, word));
  }

  void launch(const BinaryProgram& program, const BinaryLaunchOptions& options) const {
    program.launch(options, block_ ? std::vector{BinaryArgument(*block_)} : values_);
  }

  // No file is replaced until all have been written aside.
  std::vector<std::string> write_back() {
    std::vector<OutputFile::Draft> drafts;
    std::vector<std::string> paths;
    for (Result& result : results_) {
      const auto data = std::as_writable_bytes(std::span(result.array.data));
      result.buffer.read(data);
      drafts.push_back(result.file.draft({std::as_bytes(std::span(result.array.header)), data}));
      paths.push_back(result.path);
    }
    for (OutputFile::Draft& draft : drafts) draft.commit();
    return paths;
  }

 private:
  struct Result {
    std::string path;
    OutputFile file;
    RawNpyArray array;
    Buffer buffer;
  };

  // `word` is OFFSET=ARGUMENT.
  BinaryArgument place_in_block(const Device& device, std::string_view word) {
    std::size_t offset = 0;
    const auto [end, error] = std::from_chars(word.begin(), word.end(), offset);
    if (error != std::errc() || end == word.end() || *end != '=')
      refuse("with --arg-block, --arg takes OFFSET=ARGUMENT, as in 16=in:x.npy, not \"{}\".", word);
    BinaryArgument argument = parse(device, {end + 1, word.end()});
    const auto* buffer = std::get_if<Buffer>(&argument.value);
    const auto bytes = std::get<std::vector<std::byte>>(
        buffer != nullptr ? BinaryArgument(buffer->address()).value : argument.value);
    if (offset > block_->size() || bytes.size() > block_->size() - offset)
      refuse("--arg {} does not fit in the argument block, which has {} bytes.", word, block_->size());
    std::ranges::copy(bytes, block_->data() + offset);
    return argument;
  }

  BinaryArgument parse(const Device& device, const std::string& word) {
    if (word == "null") return Buffer();
    if (word.starts_with("i32:")) return parse_number<std::int32_t>(word);
    if (word.starts_with("i64:")) return parse_number<std::int64_t>(word);
    if (word.starts_with("f32:")) return parse_number<float>(word);
    if (word.starts_with("bytes:")) return parse_bytes(word);
    if (word.starts_with("zeros:")) {
      const Buffer buffer = device.allocate(u8, parse_number<std::int64_t>(word));
      // The timing model takes a buffer without content for zeros, and filling a large one is slow.
      if (!is_only_timed_ || buffer.bytes() <= 128 << 10) device.wrap_stream().fill(buffer, 0);
      return buffer;
    }
    const bool is_result = word.starts_with("inout:");
    if (!is_result && !word.starts_with("in:"))
      refuse(
          "--arg takes in:FILE.npy, inout:FILE.npy, zeros:BYTES, null, i32:V, i64:V, f32:V or bytes:HEX, not "
          "\"{}\".",
          word);

    const std::string path = word.substr(word.find(':') + 1);
    if (is_result) check_result(path);
    InputFile file(path);
    RawNpyArray array = read_raw_npy(file);
    const Buffer buffer = device.allocate(u8, std::ssize(array.data));
    buffer.write(std::as_bytes(std::span(array.data)));
    if (is_result) results_.push_back({path, OutputFile(path), std::move(array), buffer});
    return buffer;
  }

  void check_result(const std::string& path) const {
    std::error_code ignored;
    if (fs::is_other(path, ignored)) refuse("\"{}\" is inout, so it must be an ordinary file.", path);
    for (const Result& earlier : results_) {
      if (fs::equivalent(earlier.path, path, ignored))
        refuse("\"{}\" is inout twice, so one result would be lost.\n  Give each its own file.", path);
    }
  }

  bool is_only_timed_;
  std::vector<BinaryArgument> values_;  // They keep the buffers alive, even if a block has their addresses.
  std::optional<std::vector<std::byte>> block_;
  std::vector<Result> results_;
};

BinaryProgram load(const Device& device, const std::string& code_object, const RunRequest& request) try {
  return device.load_binary(std::as_bytes(std::span(code_object)), request.kernel);
} catch (const Error& error) {
  refuse("\"{}\": {}", request.path, error.what());
}

}  // namespace

Report run(const RunRequest& request) {
  const BinaryLaunchOptions launch{.blocks = parse_grid("--grid", request.grid),
                                   .threads = parse_grid("--block", request.block),
                                   .shared_bytes = request.shared_bytes};
  if (request.timing.is_only_timed() && request.device.check)
    refuse("--timing does not run the launch, so there is nothing to check.\n  Add --timing-computes.");
  const std::string code_object = read_code_object(request.path);
  const Device device = open_device_for(code_object, request.device, request.timing.is_wanted);
  const TimingReporter timing(request.timing, device.target());
  const BinaryProgram program = load(device, code_object, request);
  Arguments arguments(device, request);

  const auto sizes = [](const Grid& grid) { return std::array{grid.x, grid.y, grid.z}; };
  Report report;
  report.add({{"device", device.name()},
              {"kernel", program.name()},
              {"grid", sizes(launch.blocks)},
              {"block", sizes(launch.threads)},
              {"shared_bytes", launch.shared_bytes},
              {"outputs", Json::array()}},
             fmt::format("{} on {}: {} blocks of {} threads\n", program.name(), device.name(),
                         fmt::join(sizes(launch.blocks), "x"), fmt::join(sizes(launch.threads), "x")));
  const auto start = [&] { arguments.launch(program, launch); };
  const auto start_timed = [&] { timing.add(estimate(device, start, timing.options), report); };
  run_checked(device, request.device, {program.name()},
              request.timing.is_wanted ? std::function<void()>(start_timed) : start, report);
  if (report.failed || request.timing.is_only_timed()) return report;
  for (const std::string& path : arguments.write_back())
    report.append("outputs", {path, "saved " + path + '\n'});
  return report;
}

}  // namespace wavesmith::cli
