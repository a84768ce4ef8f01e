// The file is {"format": 1, "chips": {chip: {problem: winner}}}. Writers take turns under a lock, and each
// renames a whole new file into place, so readers need none.
#include "kernels/tuning_file.hpp"

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <numeric>
#include <set>
#include <thread>

#include <fmt/format.h>
#include <nlohmann/json.hpp>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "kernels/gemm/operands.hpp"
#include "wavesmith/runtime/compile_cache.hpp"

namespace wavesmith {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using Chips = std::map<std::string, std::map<std::string, std::string>>;

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, CloseFile>;

constexpr int format = 1;
constexpr std::int64_t most_bytes = 16 << 20;

[[noreturn]] void refuse(const std::string& path, const std::string& why) {
  throw Error(fmt::format("the tuning file \"{}\" {}", path, why));
}

[[noreturn]] void refuse_access(const std::string& path, std::string_view what) {
  refuse(path, fmt::format("cannot be {}: {}.\n  WAVESMITH_CACHE_DIR names another folder for it.", what,
                           std::generic_category().message(errno)));
}

[[noreturn]] void refuse_damage(const std::string& path, std::string_view damage) {
  refuse(path, fmt::format("is damaged: {}.\n  Mend it, or delete it and tune again.", damage));
}

Chips parse(const std::string& path) {
  std::ifstream stream(path);
  if (!stream) refuse_access(path, "read");
  try {
    const Json json = Json::parse(stream);
    const Json& version = json.at("format");
    if (!version.is_number_unsigned() || version == 0)
      refuse_damage(path, "its format is not a version number");
    if (version != format) {
      refuse(path, fmt::format(
                       "has format {}, and this Wavesmith knows format {}.\n  Use a later Wavesmith, or set "
                       "WAVESMITH_CACHE_DIR to another folder.",
                       version.dump(), format));
    }
    return json.at("chips").get<Chips>();
  } catch (const Json::exception& error) {
    refuse_damage(path, error.what());
  }
}

// Changes whenever the file does. Nothing, if there is no file.
std::optional<std::string> stamp_of(const std::string& path) {
  struct stat file{};
  if (stat(path.c_str(), &file) != 0) {
    if (errno == ENOENT || errno == ENOTDIR) return std::nullopt;
    refuse_access(path, "read");
  }
  if (!S_ISREG(file.st_mode)) refuse_damage(path, "it is not a regular file");
  if (file.st_size > most_bytes) refuse_damage(path, fmt::format("it is longer than {} bytes", most_bytes));
  return fmt::format("{} {} {} {}.{}", path, file.st_ino, file.st_size, file.st_ctim.tv_sec,
                     file.st_ctim.tv_nsec);
}

// Every plan looks here, so the last file that was parsed is kept.
struct LastRead {
  std::mutex mutex;
  std::string stamp;
  Chips chips;
};

LastRead& last_read() {
  static LastRead last;
  return last;
}

std::optional<std::string> look_up(const std::string& path, const std::string& chip,
                                   const std::string& product) {
  const std::optional<std::string> stamp = stamp_of(path);
  if (!stamp) return std::nullopt;
  LastRead& last = last_read();
  const std::scoped_lock lock(last.mutex);
  if (last.stamp != *stamp) {
    last.chips = parse(path);
    last.stamp = *stamp;
  }
  const auto& entries = last.chips[chip];
  const auto found = entries.find(product);
  return found == entries.end() ? std::nullopt : std::optional(found->second);
}

// The kernel frees the lock when its holder dies. One that is merely stopped must not hang us either.
File lock_for_writing(const std::string& path) {
  constexpr auto patience = std::chrono::seconds(30);
  std::error_code ignored;  // The next step fails too, and says why.
  fs::create_directories(fs::path(path).parent_path(), ignored);
  File lock(std::fopen((path + ".lock").c_str(), "ae"));
  if (!lock) refuse_access(path, "written");
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (flock(fileno(lock.get()), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK && errno != EINTR) refuse_access(path, "locked");
    if (std::chrono::steady_clock::now() > deadline)
      refuse(path, fmt::format("has been locked by another writer for {} seconds.", patience.count()));
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return lock;
}

void replace(const std::string& path, const std::string& text) {
  if (std::ssize(text) > most_bytes) refuse(path, fmt::format("is full, at {} bytes.", most_bytes));
  const std::string draft = path + ".draft";  // The lock makes it ours.
  const File file(std::fopen(draft.c_str(), "we"));
  if (!file || std::fwrite(text.data(), 1, text.size(), file.get()) != text.size() ||
      std::fflush(file.get()) != 0 || fsync(fileno(file.get())) != 0 ||
      std::rename(draft.c_str(), path.c_str()) != 0)
    refuse_access(path, "written");
}

// A simulator's description says that it is one. The count tells the partitions of a card apart.
std::string chip_key(const Device& device) {
  return fmt::format("{} ({}, {} units)", device.info().description, device.target().name,
                     device.compute_units());
}

std::string operand_key(const TensorFormat& tensor, Scaling scaling) {
  constexpr auto scalings = std::to_array(
      {"", ",tensor", ",row", ",row_block", ",block", ",mx_fp8", ",mx_e2m3", ",mx_e3m2", ",mx_e2m1"});
  const int axis = kernels::contiguous_axis_of(tensor);
  return fmt::format("{},{},align{},run{}{}{}", name_of(tensor.element),
                     axis == 2   ? "n"
                     : axis == 1 ? "t"
                                 : "strided",
                     tensor.alignment, std::min(tensor.extent_multiple, 16 / byte_size(tensor.element)),
                     tensor.max_pitch ? "" : ",far", scalings.at(static_cast<int>(scaling)));
}

std::string product_key(const GemmSpec& spec) {
  return fmt::format("gemm {}x{}x{} {}={} a={} b={} c={}{}{}", spec.m, spec.n, spec.k,
                     spec.grouped ? "groups" : "batches", spec.batches, operand_key(spec.a, spec.a_scaling),
                     operand_key(spec.b, spec.b_scaling), operand_key(spec.c, Scaling::none),
                     spec.epilogue.gated ? " gated" : "", spec.fast_fp8_sums ? " fast_fp8_sums" : "");
}

// Functions cannot be compared, so all that read as many inputs share an entry.
std::string epilogue_key(const GemmSpec& spec) {
  return fmt::format("{}{}{}", spec.bias ? " bias" : "", spec.reads_c ? " reads_c" : "",
                     spec.epilogue.function ? fmt::format(" epilogue={}", spec.epilogue.inputs) : "");
}

// A float is left out, as a scale or an epsilon has no bearing on speed.
std::string argument_key(const Argument& argument) {
  if (const auto* number = std::get_if<Literal>(&argument))
    return is_float(number->natural_type()) ? "float" : number->to_string();
  const auto* buffer = std::get_if<Buffer>(&argument);
  const Tensor tensor =
      buffer != nullptr ? Tensor::dense(*buffer, {buffer->size()}) : std::get<Tensor>(argument);
  if (tensor.buffer.is_null()) return "null";
  return fmt::format("{}[{}:{}],align{}", name_of(tensor.buffer.element()), fmt::join(tensor.extents, "x"),
                     fmt::join(tensor.strides, ","), std::gcd<std::uint64_t>(16, tensor.address()));
}

// A winner among other candidates says nothing of these.
std::string bundle_key(const BundleSpec& spec, std::span<const Argument> arguments) {
  std::set<std::string> names;
  for (const BundleVariant& variant : spec.variants) names.insert(variant.name);
  std::string key = "bundle " + spec.name;
  for (const Argument& argument : arguments) key += " " + argument_key(argument);
  return fmt::format("{} among {}", key, fmt::join(names, "; "));
}

void put_entry(const std::string& path, const Device& device, const std::string& problem,
               const std::string& winner) {
  if (path.empty()) throw Error("there is no folder for the tuning file.\n  Set WAVESMITH_CACHE_DIR.");
  const File lock = lock_for_writing(path);
  Chips chips = stamp_of(path) ? parse(path) : Chips();
  chips[chip_key(device)][problem] = winner;
  try {
    replace(path, Json({{"format", format}, {"chips", chips}}).dump(2) + "\n");
  } catch (const Json::exception& error) {
    refuse(path, fmt::format("holds only UTF-8: {}.", error.what()));
  }

  // Within one tick of the clock, a new file may get an old one's stamp.
  const std::scoped_lock forgetting(last_read().mutex);
  last_read().stamp.clear();
}

}  // namespace

TuningFile::TuningFile() {
  if (const std::string folder = cache_folder(); !folder.empty()) path_ = fs::path(folder) / "tuning.json";
}

std::optional<GemmOptions> TuningFile::find(const Device& device, const GemmSpec& spec) const {
  for (const std::string& key : {product_key(spec) + epilogue_key(spec), product_key(spec)}) {
    const std::optional<std::string> text = look_up(path_, chip_key(device), key);
    if (!text) continue;
    try {
      return rank_gemm(device.target(), spec, GemmOptions::parse(*text), device.compute_units())
          .candidates.front()
          .options;
    } catch (const Error&) {
      continue;  // Another version wrote it, or it suits only the product without the epilogue.
    }
  }
  return std::nullopt;
}

void TuningFile::store(const Device& device, const GemmSpec& spec, const GemmOptions& options) const {
  // It refuses what cannot run.
  std::ignore = rank_gemm(device.target(), spec, options, device.compute_units());
  put_entry(path_, device, product_key(spec) + epilogue_key(spec), options.to_string());
}

std::optional<BundleVariant> TuningFile::find(const Device& device, const BundleSpec& spec,
                                              std::span<const Argument> arguments) const {
  const std::optional<std::string> name = look_up(path_, chip_key(device), bundle_key(spec, arguments));
  const auto found = std::ranges::find(spec.variants, name.value_or(""), &BundleVariant::name);
  return name && found != spec.variants.end() ? std::optional(*found) : std::nullopt;
}

void TuningFile::store(const Device& device, const BundleSpec& spec, std::span<const Argument> arguments,
                       const std::string& variant) const {
  if (std::ranges::count(spec.variants, variant, &BundleVariant::name) == 0)
    throw Error(fmt::format("bundle \"{}\" has no variant \"{}\".", spec.name, variant));
  put_entry(path_, device, bundle_key(spec, arguments), variant);
}

std::map<std::int64_t, GemmOptions> kernels::tuned_for_each_m(const TuningFile& file, const Device& device,
                                                              GemmSpec spec) {
  constexpr std::string_view before_m = "gemm ";
  Chips chips = stamp_of(file.path()) ? parse(file.path()) : Chips();
  std::map<std::int64_t, GemmOptions> winners;
  for (const auto& [key, text] : chips[chip_key(device)]) {
    if (!key.starts_with(before_m)) continue;
    std::from_chars(key.data() + before_m.size(), key.data() + key.size(), spec.m);
    if (const std::optional<GemmOptions> winner = file.find(device, spec)) winners[spec.m] = *winner;
  }
  return winners;
}

GemmOptions kernels::or_tuned(const Device& device, const GemmSpec& spec, const GemmOptions& options) {
  if (options != GemmOptions()) return options;
  try {
    return TuningFile().find(device, spec).value_or(options);
  } catch (const Error& error) {
    static std::once_flag warned;
    std::call_once(
        warned, [&] { std::fprintf(stderr, "wavesmith: warning: plans go untuned, as %s\n", error.what()); });
    return options;
  }
}

}  // namespace wavesmith
