// Reads a bundle's folder. Nothing in it is believed until it has been checked.
#include <cerrno>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ir/verifier.hpp"
#include "runtime/backend.hpp"
#include "runtime/bundle/manifest.hpp"
#include "runtime/bundle/missing_outputs.hpp"
#include "support/fail.hpp"
#include "wavesmith/runtime/bundle.hpp"

namespace wavesmith {

namespace manifest = detail::manifest;
using manifest::Json;

namespace {

namespace fs = std::filesystem;

template <typename... Args>
[[noreturn]] void damaged(fmt::format_string<Args...> format, Args&&... args) {
  fail("is damaged: {}\n  Copy it again, or make it again.",
       fmt::vformat(format, fmt::make_format_args(args...)));
}

// It stays the same file, whatever a writer renames over it or deletes.
class OpenFile {
 public:
  // Without O_NONBLOCK, opening a pipe would hang.
  explicit OpenFile(fs::path path)
      : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)) {
    if (descriptor_ < 0) refuse(errno);
  }
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile() { close(descriptor_); }

  [[nodiscard]] std::vector<std::byte> read(std::uintmax_t limit) const {
    struct stat file{};
    if (fstat(descriptor_, &file) != 0) refuse(errno);
    if (!S_ISREG(file.st_mode)) refuse(S_ISDIR(file.st_mode) ? EISDIR : ENOTSUP);
    if (std::cmp_greater(file.st_size, limit))
      damaged("{} has {} bytes, and the limit is {}.", path_.filename().string(), file.st_size, limit);
    std::vector<std::byte> bytes(file.st_size);
    const ssize_t count = pread(descriptor_, bytes.data(), bytes.size(), 0);
    if (count != std::ssize(bytes)) refuse(count < 0 ? errno : EIO);
    return bytes;
  }

  [[nodiscard]] bool is_replaced() const {
    struct stat opened{}, named{};
    return fstat(descriptor_, &opened) == 0 && stat(path_.c_str(), &named) == 0 &&
           opened.st_ino != named.st_ino;
  }

 private:
  [[noreturn]] void refuse(int error) const {
    fail("has no readable {}: {}.", path_.filename().string(), std::generic_category().message(error));
  }

  fs::path path_;
  int descriptor_;
};

// Parsing does not recurse, but copying and printing do.
void check_nesting(const Json& json, int depth = 0) {
  constexpr int max_depth = 32;
  if (depth > max_depth) damaged("{} is nested more than {} deep.", manifest::file_name, max_depth);
  if (!json.is_structured()) return;
  for (const Json& inner : json) check_nesting(inner, depth + 1);
}

// The library's own conversions would cut 1.5 or 2^32 + 1 down to 1.
template <typename T = int>
T integer_in(const Json& json) {
  const bool fits = json.is_number_unsigned()
                        ? std::in_range<T>(json.get<std::uint64_t>())
                        : json.is_number_integer() && std::in_range<T>(json.get<std::int64_t>());
  if (!fits) fail("{} is not a whole number in range.", json.dump());
  return json.get<T>();
}

std::string text_in(const Json& json, const char* key) { return json.at(key).get<std::string>(); }

template <typename Read>
auto list_in(const Json& json, const char* key, const Read& read) {
  std::vector<decltype(read(json))> items;
  for (const Json& item : json.at(key).get_ref<const Json::array_t&>()) items.push_back(read(item));
  return items;
}

std::vector<Formula> formulas_in(const Json& json, const char* key) {
  return list_in(json, key, [](const Json& item) { return item.get<std::string>(); });
}

Parameter read_parameter(const Json& json) {
  const std::string name = text_in(json, "name");
  const std::string kind = text_in(json, "kind");
  const Scalar element = scalar_named(text_in(json, "element"));
  ir::verify_name("parameter", name, {});
  if (kind == "number") return {name, Type(element)};
  if (kind == "pointer") return {name, pointer_to(element)};
  if (kind != "tensor") fail("\"{}\" is not a kind of parameter.", kind);
  TensorFormat format{element, integer_in(json.at("rank")), std::nullopt, byte_size(element)};
  if (json.contains("contiguous_axis"))
    format.contiguous_axis = integer_in<std::uint8_t>(json["contiguous_axis"]);
  if (json.contains("alignment"))
    format.alignment = std::max(integer_in(json["alignment"]), format.alignment);
  if (json.contains("extent_multiple")) format.extent_multiple = integer_in(json["extent_multiple"]);
  if (json.contains("max_pitch")) format.max_pitch = integer_in<std::int64_t>(json["max_pitch"]);
  ir::verify_format(format, {});
  return {name, format};
}

ir::WalkedAxis read_walked_axis(const Json& json) {
  return {integer_in(json.at("lower")), integer_in(json.at("upper")), integer_in(json.at("stride"))};
}

ir::ArgumentSlot read_slot(const Json& json, const ir::Function& function) {
  using Field = ir::ArgumentSlot::Field;
  const auto parameter = std::ranges::find(function.parameters, text_in(json, "parameter"), &Parameter::name);
  const auto* field = std::ranges::find(manifest::fields, text_in(json, "field"));
  if (parameter == function.parameters.end() || field == manifest::fields.end() ||
      (field == manifest::fields.begin()) != std::holds_alternative<Type>(parameter->type))
    fail("no parameter has the slot {}.", json.dump());
  ir::ArgumentSlot slot{.field = static_cast<Field>(field - manifest::fields.begin()),
                        .parameter = static_cast<int>(parameter - function.parameters.begin()),
                        .type = i64,
                        .offset = integer_in<std::uint16_t>(json.at("offset"))};
  const auto* format = std::get_if<TensorFormat>(&parameter->type);
  const auto axis_in = [&](const Json& axis) {
    if (integer_in<std::uint8_t>(axis) >= format->rank)
      fail("\"{}\" has no axis {}.", parameter->name, axis.dump());
    return axis.get<int>();
  };
  if (slot.field == Field::value) slot.type = std::get<Type>(parameter->type);
  if (slot.field == Field::data) slot.type = pointer_to(format->element);
  if (slot.field == Field::extent || slot.field == Field::stride) slot.axis = axis_in(json.at("axis"));
  if (slot.field == Field::tensor_map) {
    slot.type = format->element;
    slot.type.kind = Type::Kind::tensor_map;
    slot.box = {list_in(json, "axes", axis_in), list_in(json, "box", integer_in<int>),
                integer_in(json.at("swizzle_bytes"))};
    if (json.contains("im2col")) slot.box.walk = list_in(json, "im2col", read_walked_axis);
    const int sides = slot.box.is_im2col() ? 2 : format->rank;
    if (std::ssize(slot.box.axes) != format->rank || std::ssize(slot.box.extents) != sides)
      fail("a tensor map of \"{}\" does not have {} axes.", parameter->name, format->rank);
  }
  if (slot.offset < function.argument_bytes() || slot.offset % slot.alignment() != 0)
    fail("the slot {} is out of place.", json.dump());
  ir::verify_slot(function, slot, {});
  return slot;
}

// The kernel has no body: a launch needs only what it declares.
detail::Executable read_kernel(const Json& json, const Target& target) {
  auto function = std::make_shared<ir::Function>(
      ir::Function{.name = text_in(json, "name"),
                   .target = &target,
                   .options = {integer_in(json.at("threads")), integer_in(json.at("cluster"))},
                   .parameters = list_in(json, "parameters", read_parameter)});
  ir::verify_name("kernel", function->name, {});
  ir::verify_options(*function, {});
  if (std::ssize(function->parameters) > ir::max_argument_bytes) fail("a kernel has too many parameters.");
  for (const Json& slot : json.at("slots")) function->slots.push_back(read_slot(slot, *function));
  const int shared_bytes = integer_in(json.at("shared_bytes"));
  if (shared_bytes < 0 || shared_bytes > target.shared_bytes)
    fail("no block of {} has {} bytes of shared memory.", target.name, shared_bytes);
  function->shared_arrays.push_back({"all", u8, 0, shared_bytes});
  return {Kernel(std::move(function)),
          {},
          integer_in<std::uint8_t>(json.at("blocks_per_unit")),
          json.at("starts_early").get<bool>()};
}

Definitions read_definitions(const Json& json) {
  return list_in(json, "definitions",
                 [](const Json& one) { return std::pair(text_in(one, "name"), text_in(one, "value")); });
}

std::vector<Requirement> read_requirements(const Json& json) {
  return list_in(json, "requirements",
                 [](const Json& one) { return Requirement{text_in(one, "holds"), text_in(one, "message")}; });
}

BundleLaunch read_launch(const Json& json, const std::vector<detail::Executable>& kernels) {
  const auto index = integer_in<std::size_t>(json.at("kernel"));
  if (index >= kernels.size()) fail("there is no kernel {}.", index);
  BundleLaunch launch{kernels[index].kernel, formulas_in(json, "blocks")};
  for (const auto& [name, given] : json.at("arguments").get_ref<const Json::object_t&>()) {
    if (given.is_string()) {
      launch.arguments[name] = given.get<std::string>();
    } else {
      launch.arguments[name] = BundleView{text_in(given, "of"), text_in(given, "offset_bytes"),
                                          formulas_in(given, "extents"), formulas_in(given, "strides")};
    }
  }
  return launch;
}

BundleSpec read_spec(const Json& json, const std::vector<detail::Executable>& kernels) {
  const auto read_variant = [&](const Json& variant) {
    return BundleVariant{
        text_in(variant, "name"),
        list_in(variant, "launches", [&](const Json& one) { return read_launch(one, kernels); }),
        text_in(variant, "when"),
        read_definitions(variant),
        read_requirements(variant),
        text_in(variant, "workspace_bytes"),
        text_in(variant, "zeroed_bytes")};
  };
  const auto read_output = [](const Json& output) {
    return BundleOutput{text_in(output, "name"), output.at("in_place_with").get<std::vector<std::string>>()};
  };
  BundleSpec spec{text_in(json, "name"), list_in(json, "variants", read_variant),
                  list_in(json, "parameters", read_parameter), read_definitions(json),
                  read_requirements(json)};
  spec.outputs =
      json.contains("outputs") ? list_in(json, "outputs", read_output) : detail::infer_missing_outputs(spec);
  return spec;
}

// The format comes first, since a later one may have another checksum.
void check_header(const Json& json) {
  const Json& format = json.at("format");
  if (!format.is_number_unsigned() || format == 0)
    damaged("its format, {}, is not a version number.", format.dump());
  if (format > manifest::latest_format) {
    fail("has format {}, and this Wavesmith knows formats up to {}.\n  Use a later Wavesmith.", format.dump(),
         manifest::latest_format);
  }
  if (json.at("checksum") != manifest::checksum_of(json))
    damaged("{} does not match its checksum.", manifest::file_name);
}

// The bundle's target, with the device's limits. An NVIDIA GPU also runs older targets' PTX.
const Target& target_on(const Device& device, const Json& json) {
  const Target& own = device.target();
  const std::string name = text_in(json, "target");
  const auto target = std::ranges::find(Target::all(), name, &Target::name);
  if (name != own.name && (target == Target::all().end() || !target->runs_on(own.compute_capability)))
    fail("is for {}, and {} is {}.\n  Make one for {}.", name, device.name(), own.name, own.name);
  for (const Json& kernel : json.at("kernels")) {
    const Json& needed = kernel.at("shared_bytes");
    if (kernel.contains("ptx") && needed.is_number() && needed > own.shared_bytes) {
      fail("needs {} bytes of shared memory, and {} has {}.\n  Make one on that GPU, or with smaller tiles.",
           needed.dump(), device.name(), own.shared_bytes);
    }
  }
  return name == own.name ? own : target->with_limits(own.limits());
}

std::vector<std::byte> read_binary(const fs::path& folder, const Json& json) {
  const std::string name = text_in(json, "file");
  if (name.find_first_of(std::string_view("/\0", 2)) != std::string::npos)
    damaged("\"{}\" is not a file of its folder.", name);
  std::vector<std::byte> bytes = OpenFile(folder / name).read(manifest::max_binary_bytes);
  if (json.at("checksum") != manifest::checksum(bytes)) damaged("{} does not match its checksum.", name);
  return bytes;
}

struct Contents {
  std::vector<detail::Executable> kernels;
  BundleSpec spec;
};

Contents read_rules(const Json& json, const Target& target) try {
  const auto kernels = list_in(json, "kernels", [&](const Json& one) { return read_kernel(one, target); });
  return {kernels, read_spec(json, kernels)};
} catch (const Error& error) {
  damaged("{}", error.what());
}

Contents read_folder(const fs::path& folder, const Device& device) try {
  const Json json = manifest::read(folder);
  check_header(json);
  Contents contents = read_rules(json, target_on(device, json));
  for (std::size_t i = 0; i < contents.kernels.size(); ++i) {
    const Json& kernel = json["kernels"][i];
    contents.kernels[i].binary = read_binary(folder, kernel);
    if (!kernel.contains("ptx")) continue;
    const std::vector<std::byte> ptx = read_binary(folder, kernel["ptx"]);
    contents.kernels[i].ptx.assign(reinterpret_cast<const char*>(ptx.data()), ptx.size());
  }
  return contents;
} catch (const Json::exception& error) {
  damaged("{}: {}.", manifest::file_name, error.what());
}

// A writer deletes the old binaries once its launch.json is in place, and then we start again. A reader takes
// no lock, as its folder may be read-only.
Contents read_settled_folder(const fs::path& folder, const Device& device) {
  constexpr int most_attempts = 1000;
  for (int attempt = 1;; ++attempt) {
    const OpenFile rules(folder / manifest::file_name);
    try {
      return read_folder(folder, device);
    } catch (const Error&) {
      if (attempt == most_attempts || !rules.is_replaced()) throw;
    }
  }
}

// A cubin loads only on its own generation of GPUs. On a later one, the driver compiles the PTX.
std::unique_ptr<detail::Module> load_saved(const Device& device, const detail::Executable& executable) {
  detail::Backend& backend = *detail::RuntimeAccess::backend(device);
  try {
    return backend.load_executable(executable);
  } catch (const Error& refusal) {
    if (executable.ptx.empty() || device.is_simulated() || refusal.kind() == Error::Kind::fault) throw;
    std::string log;
    if (auto module = backend.load_ptx(executable, executable.ptx, log)) return module;
    fail("{}\n  Its PTX was tried too: {}", refusal.what(), log);
  }
}

}  // namespace

Json manifest::read(const fs::path& folder) {
  const std::vector<std::byte> bytes = OpenFile(folder / file_name).read(max_bytes);
  const auto* text = reinterpret_cast<const char*>(bytes.data());
  Json json;
  try {
    json = Json::parse(text, text + bytes.size());
  } catch (const Json::exception& error) {
    damaged("{} is not JSON: {}.", file_name, error.what());
  }
  check_nesting(json);
  if (!json.contains("kind") || json["kind"] != kind)
    fail("has a {} that is not a Wavesmith bundle's.", file_name);
  return json;
}

Bundle Bundle::open(const Device& device, const std::string& folder) {
  std::string_view stage;
  try {
    const Contents contents = read_settled_folder(folder, device);
    const std::shared_ptr<detail::Backend>& backend = detail::RuntimeAccess::backend(device);
    stage = "cannot be loaded: ";
    return {
        device, contents.spec, [&](const Kernel& kernel) {
          const auto found =
              std::ranges::find(contents.kernels, &ir::Function::of(kernel),
                                [](const detail::Executable& one) { return &ir::Function::of(one.kernel); });
          return std::make_shared<const detail::LoadedProgram>(backend, kernel, load_saved(device, *found));
        }};
  } catch (const Error& error) {
    throw Error(fmt::format("the bundle \"{}\" {}{}", folder, stage, error.what()), error.kind());
  }
}

}  // namespace wavesmith
