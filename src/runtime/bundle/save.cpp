// Writes a bundle's folder. A binary is named by its content and launch.json goes last, so that a reader
// finds the old bundle or the new one, whatever becomes of the writer. Writers take turns, or one would
// delete binaries that the other has just named.
#include "runtime/backend.hpp"
#include "runtime/bundle/manifest.hpp"
#include "runtime/bundle/recipe.hpp"
#include "support/fail.hpp"
#include "target/description.hpp"
#include "wavesmith/support/output_file.hpp"

namespace wavesmith {
namespace {

namespace fs = std::filesystem;
namespace manifest = detail::manifest;
// It keeps the order of the keys, which is for people.
using Ordered = nlohmann::ordered_json;
using Files = std::map<std::string, std::vector<std::byte>>;

template <typename Items, typename Describe>
Ordered array_of(const Items& items, const Describe& describe) {
  Ordered array = Ordered::array();
  for (const auto& item : items) array.push_back(describe(item));
  return array;
}

Ordered describe_parameter(const Parameter& parameter, bool with_promises) {
  if (const auto* type = std::get_if<Type>(&parameter.type)) {
    return {{"name", parameter.name},
            {"kind", type->is_pointer() ? "pointer" : "number"},
            {"element", name_of(type->element)}};
  }
  const auto& format = std::get<TensorFormat>(parameter.type);
  Ordered json = {{"name", parameter.name},
                  {"kind", "tensor"},
                  {"element", name_of(format.element)},
                  {"rank", format.rank}};
  if (!with_promises) return json;
  if (format.contiguous_axis) json["contiguous_axis"] = *format.contiguous_axis;
  json["alignment"] = format.alignment;
  json["extent_multiple"] = format.extent_multiple;
  if (format.max_pitch) json["max_pitch"] = *format.max_pitch;
  return json;
}

Ordered describe_slot(const ir::ArgumentSlot& slot, const Kernel& kernel) {
  using Field = ir::ArgumentSlot::Field;
  Ordered json = {{"offset", slot.offset},
                  {"parameter", kernel.parameters()[slot.parameter].name},
                  {"field", manifest::fields.at(static_cast<int>(slot.field))}};
  if (slot.field == Field::extent || slot.field == Field::stride) json["axis"] = slot.axis;
  if (slot.field == Field::tensor_map)
    json.update(
        {{"axes", slot.box.axes}, {"box", slot.box.extents}, {"swizzle_bytes", slot.box.swizzle_bytes}});
  if (slot.box.is_im2col()) {
    json["im2col"] = array_of(slot.box.walk, [](const ir::WalkedAxis& axis) {
      return Ordered{{"lower", axis.lower}, {"upper", axis.upper}, {"stride", axis.stride}};
    });
  }
  return json;
}

// Compiles it, and adds its binary to `files`.
Ordered describe_kernel(const Kernel& kernel, const CompileOptions& options, const CompileCache& cache,
                        Files& files) {
  if (!ir::Function::of(kernel).print_formats.empty())
    fail("kernel \"{}\" calls printf, which a saved bundle cannot.\n  Take the calls out.", kernel.name());
  const CompiledKernel compiled = cache.compile(kernel, options);
  const auto executable = detail::Executable::of(compiled);
  if (executable.binary.empty()) {
    fail(
        "a bundle for {} holds machine code, and there is no ptxas on the PATH that can assemble for it.\n  "
        "Install that of CUDA 12.0 or later (with pip, the extra wavesmith[ptxas]).",
        kernel.target().name);
  }
  const std::string checksum = manifest::checksum(executable.binary);
  // A kernel's name may be longer than a file's.
  const std::string file =
      fmt::format("{:.64}-{}.{}", kernel.name(), checksum, kernel.target().is_amd() ? "hsaco" : "cubin");
  files[file] = executable.binary;
  Ordered json = {
      {"name", kernel.name()},
      {"file", file},
      {"checksum", checksum},
      {"threads", kernel.options().threads},
      {"cluster", kernel.options().cluster},
      {"shared_bytes", kernel.shared_bytes()},
      {"blocks_per_unit", executable.blocks_per_unit},
      {"starts_early", executable.starts_early},
      {"parameters",
       array_of(kernel.parameters(), [](const Parameter& one) { return describe_parameter(one, true); })},
      {"slots", array_of(ir::Function::of(kernel).slots,
                         [&](const auto& slot) { return describe_slot(slot, kernel); })}};
  if (detail::description_of(kernel.target()).runs_on_later_gpus) {
    const std::span ptx = std::as_bytes(std::span(compiled.assembly));
    const std::string ptx_file = fmt::format("{:.64}-{}.ptx", kernel.name(), manifest::checksum(ptx));
    files[ptx_file] = {ptx.begin(), ptx.end()};
    json["ptx"] = {{"file", ptx_file}, {"checksum", manifest::checksum(ptx)}};
  }
  return json;
}

void add_rules(Ordered& json, const Definitions& definitions, const std::vector<Requirement>& requirements) {
  json["definitions"] = array_of(
      definitions, [](const auto& one) { return Ordered{{"name", one.first}, {"value", one.second}}; });
  json["requirements"] = array_of(requirements, [](const Requirement& one) {
    return Ordered{{"holds", one.holds}, {"message", one.message}};
  });
}

Ordered describe_launch(const BundleLaunch& launch, std::size_t kernel) {
  Ordered arguments = Ordered::object();
  for (const auto& [name, argument] : launch.arguments) {
    if (const auto* view = std::get_if<BundleView>(&argument)) {
      arguments[name] = {{"of", view->of},
                         {"offset_bytes", view->offset_bytes},
                         {"extents", view->extents},
                         {"strides", view->strides}};
    } else {
      arguments[name] = std::get<std::string>(argument);
    }
  }
  return {{"kernel", kernel}, {"blocks", launch.blocks}, {"arguments", arguments}};
}

int format_for(const std::vector<Kernel>& kernels) {
  for (const Kernel& kernel : kernels) {
    for (const ir::ArgumentSlot& slot : ir::Function::of(kernel).slots) {
      if (slot.box.is_im2col()) return manifest::im2col_format;
    }
  }
  return manifest::first_format;
}

std::string describe_bundle(const BundleSpec& spec, const CompileCache& cache, Files& files) {
  // This refuses all that a device would. Only the resident blocks are not known yet.
  const detail::Recipe recipe(spec, 1, [](const Kernel&) { return 1; });
  if (recipe.kernels.empty()) fail("bundle \"{}\" has no kernel.", spec.name);
  Ordered kernels = Ordered::array();
  std::map<const ir::Function*, std::size_t> places;
  for (const Kernel& kernel : recipe.kernels) {
    const Ordered described = describe_kernel(kernel, detail::compile_options_in(spec, kernel), cache, files);
    const std::size_t place = std::find(kernels.begin(), kernels.end(), described) - kernels.begin();
    if (place == kernels.size()) kernels.push_back(described);
    places[&ir::Function::of(kernel)] = place;
  }
  Ordered json = {{"kind", manifest::kind},
                  {"format", format_for(recipe.kernels)},
                  {"checksum", ""},
                  {"name", spec.name},
                  {"target", recipe.kernels.front().target().name},
                  {"parameters", array_of(recipe.formulas.parameters(), [](const Parameter& one) {
                     return describe_parameter(one, false);
                   })}};
  json["outputs"] = array_of(recipe.overlap_rule.outputs(), [](const BundleOutput& output) {
    return Ordered{{"name", output.name}, {"in_place_with", output.in_place_with}};
  });
  add_rules(json, spec.definitions, spec.requirements);
  json["variants"] = array_of(spec.variants, [&](const BundleVariant& variant) {
    Ordered described = {{"name", variant.name}, {"when", variant.when}};
    add_rules(described, variant.definitions, variant.requirements);
    described["workspace_bytes"] = variant.workspace_bytes;
    described["zeroed_bytes"] = variant.zeroed_bytes;
    described["launches"] = array_of(variant.launches, [&](const BundleLaunch& launch) {
      return describe_launch(launch, places.at(&ir::Function::of(launch.kernel)));
    });
    return described;
  });
  json["kernels"] = kernels;
  try {
    json["checksum"] = manifest::checksum_of(manifest::Json::parse(json.dump()));
  } catch (const Ordered::exception& error) {
    fail("the names and messages of bundle \"{}\" must be UTF-8: {}.", spec.name, error.what());
  }
  return json.dump(2) + "\n";
}

// The binaries of the bundle that is there now. Other programs have a launch.json too, which is not ours to
// replace.
std::vector<std::string> present_binaries(const fs::path& folder) {
  std::error_code ignored;
  if (!fs::exists(folder / manifest::file_name, ignored)) return {};
  manifest::Json json;
  try {
    json = manifest::read(folder);
  } catch (const Error& error) {
    const std::string_view reason = error.what();
    fail("the folder \"{}\" {}\n  It is left as it is. Delete that file, or choose another folder.",
         folder.string(), reason.substr(0, reason.find('\n')));
  }
  std::vector<std::string> names;
  const auto add = [&](const manifest::Json& entry) {
    if (!entry.contains("file") || !entry["file"].is_string()) return;
    const fs::path name = entry["file"].get<std::string>();
    const fs::path kind = name.extension();
    if (!name.has_parent_path() && (kind == ".hsaco" || kind == ".cubin" || kind == ".ptx"))
      names.push_back(name);
  };
  for (const manifest::Json& kernel : json["kernels"]) {
    add(kernel);
    if (kernel.contains("ptx")) add(kernel["ptx"]);
  }
  return names;
}

// As `cp -rs` leaves it. The other folder would get rules for binaries that it lacks.
void refuse_link_to_other_bundle(const fs::path& folder, const std::vector<std::string>& binaries) {
  const fs::path other = fs::path(OutputFile(folder / manifest::file_name).destination()).parent_path();
  std::error_code ignored;
  if (binaries.empty() || fs::equivalent(folder, other, ignored) ||
      !fs::exists(other / binaries.front(), ignored))
    return;
  fail(
      "\"{}\" is a link into the bundle \"{}\", which saving would break.\n  Delete the link, or save to "
      "that folder.",
      (folder / manifest::file_name).string(), other.string());
}

void put_file(const fs::path& path, std::span<const std::byte> bytes) {
  OutputFile(path).draft({bytes}).commit();
}

}  // namespace

std::int64_t save_bundle(const BundleSpec& spec, const std::string& folder, const CompileCache& cache) {
  if (folder.empty()) fail("the name of the bundle's folder is empty.");
  std::ignore = present_binaries(folder);  // Another program's folder is refused before the work.
  Files files;
  const std::string text = describe_bundle(spec, cache, files);
  if (text.size() > manifest::max_bytes)
    fail("{} would have {} bytes, and the limit is {}.", manifest::file_name, text.size(),
         manifest::max_bytes);

  std::error_code error;
  fs::create_directories(folder, error);
  if (error) fail("cannot make the folder \"{}\": {}.", folder, error.message());
  const WriterLock turn(fs::path(folder) / ".wavesmith.lock");
  const std::vector<std::string> outdated = present_binaries(folder);
  refuse_link_to_other_bundle(folder, outdated);
  std::int64_t bytes = std::ssize(text);
  for (const auto& [name, binary] : files) {
    put_file(fs::path(folder) / name, binary);
    bytes += std::ssize(binary);
  }
  put_file(fs::path(folder) / manifest::file_name, std::as_bytes(std::span(text)));
  for (const std::string& name : outdated) {
    if (!files.contains(name)) fs::remove(fs::path(folder) / name, error);
  }
  return bytes;
}

}  // namespace wavesmith
