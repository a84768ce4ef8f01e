// The file is {"format": 1, "chips": {chip: {problem: winner}}}. Writers take turns under a lock, and each
// renames a whole new file into place, so readers need none. Any other key is the user's, and is kept.
#include "operator/tuning_file.hpp"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <numeric>
#include <set>

#include <fmt/format.h>
#include <nlohmann/json.hpp>
#include <sys/stat.h>

#include "wavesmith/runtime/compile_cache.hpp"
#include "wavesmith/support/output_file.hpp"

namespace wavesmith {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using Chips = std::map<std::string, std::map<std::string, std::string>>;

constexpr int format = 1;
constexpr std::int64_t most_bytes = 16 << 20;
constexpr int most_nesting = 64;

[[noreturn]] void refuse(const std::string& path, const std::string& why) {
  throw Error(fmt::format("the tuning file \"{}\" {}", path, why));
}

[[noreturn]] void refuse_access(const std::string& path, std::string_view what, std::string_view why) {
  refuse(path,
         fmt::format("cannot be {}: {}\n  WAVESMITH_CACHE_DIR names another folder for it.", what, why));
}

[[noreturn]] void refuse_reading(const std::string& path) {
  refuse_access(path, "read", std::generic_category().message(errno) + ".");
}

[[noreturn]] void refuse_damage(const std::string& path, std::string_view damage) {
  refuse(path, fmt::format("is damaged: {}.\n  Fix it, or delete it and tune again.", damage));
}

[[noreturn]] void refuse_entry(const std::string& path, const std::string& problem, std::string_view why) {
  refuse(path, fmt::format("has an entry that cannot be used, \"{}\": {}\n  Fix that entry, or delete it.",
                           problem, why));
}

struct Document {
  Json whole = {{"format", format}};
  Chips chips;
};

Document parse(const std::string& path) {
  std::ifstream stream(path);
  if (!stream) refuse_reading(path);
  try {
    std::vector<std::set<std::string>> keys;  // Of each object that is open.
    Json json = Json::parse(stream, [&](int depth, Json::parse_event_t event, Json& value) {
      // Printing recurses.
      if (depth > most_nesting)
        refuse_damage(path, fmt::format("it is nested more than {} deep", most_nesting));
      if (event == Json::parse_event_t::object_start) keys.emplace_back();
      if (event == Json::parse_event_t::object_end) keys.pop_back();
      // As when two files are pasted together. The first of the two would be passed over, and then lost.
      if (event == Json::parse_event_t::key && !keys.back().insert(value.get<std::string>()).second)
        refuse_damage(path, fmt::format("it has the key {} twice", value.dump()));
      return true;
    });
    const Json& version = json.at("format");
    if (!version.is_number_unsigned() || version == 0)
      refuse_damage(path, "its format is not a version number");
    if (version != format) {
      refuse(path, fmt::format(
                       "has format {}, and this Wavesmith knows format {}.\n  Use a later Wavesmith, or set "
                       "WAVESMITH_CACHE_DIR to another folder.",
                       version.dump(), format));
    }
    Chips chips = json.at("chips").get<Chips>();
    return {std::move(json), std::move(chips)};
  } catch (const Json::exception& error) {
    refuse_damage(path, error.what());
  }
}

// Changes whenever the file does. Nothing, if there is no file.
std::optional<std::string> stamp_of(const std::string& path) {
  struct stat file{};
  if (stat(path.c_str(), &file) != 0) {
    if (errno == ENOENT || errno == ENOTDIR) return std::nullopt;
    refuse_reading(path);
  }
  if (!S_ISREG(file.st_mode)) refuse_damage(path, "it is not a regular file");
  if (file.st_size > most_bytes) refuse_damage(path, fmt::format("it is longer than {} bytes", most_bytes));
  return fmt::format("{} {} {} {}.{}", path, file.st_ino, file.st_size, file.st_ctim.tv_sec,
                     file.st_ctim.tv_nsec);
}

Document read_or_empty(const std::string& path) { return stamp_of(path) ? parse(path) : Document(); }

// Within one tick of the clock, a new file may get an old one's stamp.
std::atomic<std::uint64_t> files_written = 0;

std::optional<std::string> entry_in(const Chips& chips, const std::string& chip, const std::string& problem) {
  const auto entries = chips.find(chip);
  if (entries == chips.end() || !entries->second.contains(problem)) return std::nullopt;
  return entries->second.at(problem);
}

// Every plan looks here, so the last file that was parsed is kept.
std::optional<std::string> look_up(const std::string& path, const std::string& chip,
                                   const std::string& problem) {
  struct LastRead {
    std::mutex mutex;
    std::pair<std::uint64_t, std::string> stamp;
    Chips chips;
  };
  static LastRead last;
  const std::pair stamp(files_written.load(), stamp_of(path).value_or(""));
  if (stamp.second.empty()) return std::nullopt;
  // Waiting could be for ever, in a child that was forked while another thread was here.
  const std::unique_lock lock(last.mutex, std::try_to_lock);
  if (!lock) return entry_in(parse(path).chips, chip, problem);
  if (last.stamp != stamp) {
    last.chips = parse(path).chips;
    last.stamp = stamp;
  }
  return entry_in(last.chips, chip, problem);
}

// A simulator's description says that it is one. The count tells the partitions of a card apart.
std::string chip_key(const Device& device) {
  return fmt::format("{} ({}, {} units)", device.info().description, device.target().name,
                     device.compute_units());
}

std::vector<std::string> keys_of(const Specialization& spec) {
  return spec.op().tuning_keys ? spec.op().tuning_keys(spec) : std::vector{spec.to_string()};
}

Settings completed(const Device& device, const Specialization& spec, const Settings& pinned) {
  return rank_configurations(RankRequest::on(device, spec, pinned, false)).front().configuration;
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
  std::error_code ignored;  // The next step fails too, and says why.
  fs::create_directories(fs::path(path).parent_path(), ignored);
  const auto writing = [&](const auto& step) {
    try {
      return step();
    } catch (const Error& error) {
      refuse_access(path, "written", error.what());
    }
  };
  const OutputFile file = writing([&] { return OutputFile(path); });
  // Beside the file itself, so that all links to it share one lock.
  const WriterLock turn = writing([&] { return WriterLock(file.destination() + ".lock"); });
  Json json = read_or_empty(path).whole;
  json["chips"][chip_key(device)][problem] = winner;
  std::string text;
  try {
    text = json.dump(2) + "\n";
  } catch (const Json::exception& error) {
    refuse(path, fmt::format("holds only UTF-8: {}.", error.what()));
  }
  if (std::ssize(text) > most_bytes) refuse(path, fmt::format("is full, at {} bytes.", most_bytes));
  writing([&] { file.draft({std::as_bytes(std::span(text))}).commit(); });
  ++files_written;
}

}  // namespace

TuningFile::TuningFile() {
  if (const std::string folder = cache_folder(); !folder.empty()) path_ = fs::path(folder) / "tuning.json";
}

std::optional<Settings> TuningFile::find(const Device& device, const Specialization& spec) const {
  const std::vector<std::string> keys = keys_of(spec);
  for (const std::string& key : keys) {
    const std::optional<std::string> text = look_up(path_, chip_key(device), key);
    if (!text) continue;
    std::optional<Settings> winner;
    try {
      winner = Settings::parse(*text);
      return completed(device, spec, *winner);
    } catch (const Error& error) {
      // A kindred problem's winner need not suit this one.
      if (!winner || key == keys.front()) refuse_entry(path_, key, error.what());
    }
  }
  return std::nullopt;
}

void TuningFile::store(const Device& device, const Specialization& spec,
                       const Settings& configuration) const {
  std::ignore = completed(device, spec, configuration);  // It refuses what cannot run.
  put_entry(path_, device, keys_of(spec).at(0), configuration.to_string());
}

std::optional<BundleVariant> TuningFile::find(const Device& device, const BundleSpec& spec,
                                              std::span<const Argument> arguments) const {
  const std::string key = bundle_key(spec, arguments);
  const std::optional<std::string> name = look_up(path_, chip_key(device), key);
  if (!name) return std::nullopt;
  const auto found = std::ranges::find(spec.variants, *name, &BundleVariant::name);
  if (found == spec.variants.end())
    refuse_entry(path_, key, fmt::format("there is no variant \"{}\".", *name));
  return *found;
}

void TuningFile::store(const Device& device, const BundleSpec& spec, std::span<const Argument> arguments,
                       const std::string& variant) const {
  if (std::ranges::count(spec.variants, variant, &BundleVariant::name) == 0)
    throw Error(fmt::format("bundle \"{}\" has no variant \"{}\".", spec.name, variant));
  put_entry(path_, device, bundle_key(spec, arguments), variant);
}

std::vector<std::string> TuningFile::keys(const Device& device) const {
  Chips chips = read_or_empty(path_).chips;
  std::vector<std::string> keys;
  for (const auto& [key, winner] : chips[chip_key(device)]) keys.push_back(key);
  return keys;
}

std::uint64_t detail::tuning_files_written() { return files_written; }

std::optional<Settings> detail::stored_winner(const Device& device, const Specialization& spec) {
  try {
    return TuningFile().find(device, spec);
  } catch (const Error& error) {
    // Each fault is told once, unless another comes between.
    static std::atomic<std::size_t> last_told = 0;
    const std::size_t fault = std::hash<std::string_view>()(error.what());
    if (last_told.exchange(fault) != fault)
      std::fprintf(stderr, "wavesmith: warning: a plan goes untuned, as %s\n",
                   printable(error.what()).c_str());
    return std::nullopt;
  }
}

}  // namespace wavesmith
