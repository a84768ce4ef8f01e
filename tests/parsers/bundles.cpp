// A bundle's launch.json, and the formulas in it.
#include "parsers.hpp"
#include "runtime/bundle/manifest.hpp"
#include "wavesmith/wavesmith.hpp"

namespace wavesmith::test {
namespace {

namespace manifest = detail::manifest;

const Device& emulator() {
  static const Device device = Device::open("emu:gfx950");
  return device;
}

const Kernel& empty_kernel() {
  static const Kernel kernel = [] {
    const Builder b("k", emulator().target(), {.threads = 64});
    b.tensor_param("x", {.element = f32, .alignment = 16, .extent_multiple = 4, .max_pitch = 1024});
    b.param("p", pointer_to(i32));
    b.param("n", i32);
    b.param("a", f32);
    return b.finish();
  }();
  return kernel;
}

// The launches are checked and recorded but never run, as their grids may be of any size.
void use(const Bundle& bundle) {
  static const Buffer workspace = emulator().allocate(u8, 4096);
  static const std::vector<Argument> arguments = {Tensor::dense(emulator().allocate(f32, 24), {3, 8}),
                                                  emulator().allocate(i32, 5), -7, 1.5};
  insist(bundle.workspace_bytes(arguments) >= 0, "a workspace's size is negative");
  const Stream stream = emulator().create_stream();
  std::ignore = stream.capture([&] { bundle.run({stream, workspace}, arguments); });
}

std::vector<std::string> sample_formulas() {
  return {"ceil_div(x.extents[0], 2) * (x.strides[-2] % 5 + 1) - -n / 4",
          "n < 0 && !x.may_overlap_itself || p.size >= 9 ? max(1, a.bits, 3) : round_up(half, compute_units)",
          "min(x.address % 16 == 0, p.address != 0) + 9223372036854775806 / (n * n)"};
}

void feed_formula(std::string_view text) {
  const Formula formula(text);
  const BundleSpec spec{
      .name = "b",
      .variants = {{.name = "v", .launches = {{empty_kernel(), {"1"}}}, .when = "value == value"}},
      .definitions = {{"half", "n / 2"}, {"value", formula}},
      .requirements = {{"1", "it is {" + formula + "}."}}};
  static const Device device = Device::open("sim:gfx950");
  static const std::vector<Argument> arguments = {Tensor::dense(device.allocate(f32, 24), {3, 8}),
                                                  device.allocate(i32, 5), -7, 1.5};
  insist(Bundle(device, spec).variant_for(arguments) == "v", "a value differs from itself");
}

std::vector<std::string> sample_manifests() {
  const BundleLaunch on_views = {empty_kernel(),
                                 {"1", "rows"},
                                 {{"x", BundleView{"x", "16", {"1", "4"}, {"8", "1"}}},
                                  {"p", BundleView{}},
                                  {"n", "n + 1"},
                                  {"a", "0.5"}}};
  save_bundle({.name = "b",
               .variants = {{.name = "v",
                             .launches = {{empty_kernel(), {"k.resident_blocks"}}, on_views},
                             .when = "n < 0",
                             .workspace_bytes = "64 * rows",
                             .zeroed_bytes = "16"}},
               .definitions = {{"rows", "x.extents[0]"}},
               .requirements = {{"rows > 0", "x has {rows} rows."}}},
              "bundle", CompileCache({.folder = ""}));
  return {manifest::read("bundle").dump()};
}

void feed_manifest(std::string_view text) {
  std::string sealed(text);
  // With a right checksum, or no mutant would get further. A very deep one would overflow our own stack.
  manifest::Json json = manifest::Json::parse(text, nullptr, false);
  if (json.is_object() && text.size() < 10'000) {
    json["checksum"] = manifest::checksum_of(json);
    sealed = json.dump();
  }
  scratch_file("bundle/launch.json", sealed);
  use(Bundle::open(emulator(), "bundle"));
}

}  // namespace

std::vector<Parser> bundle_parsers() {
  return {{"formula", sample_formulas, feed_formula, 2000}, {"bundle", sample_manifests, feed_manifest, 600}};
}

}  // namespace wavesmith::test
