// What the library reads: users' texts, code objects, the assembler's log, and its own files.
#include <algorithm>
#include <filesystem>
#include <fstream>

#include <fmt/format.h>

#include "codegen/amdgpu/disassembler.hpp"
#include "codegen/backend.hpp"
#include "codegen/fingerprint.hpp"
#include "parsers.hpp"
#include "runtime/cache/disk_store.hpp"
#include "wavesmith/wavesmith.hpp"

namespace wavesmith::test {
namespace {

const Target& gfx950() { return Target::named("gfx950"); }
const Target& sm_90a() { return Target::named("sm_90a"); }

std::string text_of(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

std::string content_of(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

// GEMM options and the tuning file.

GemmSpec small_product() { return GemmSpec::dense(100, 256, 512, bf16, f32); }

std::vector<std::string> option_texts() {
  return {"schedule=stream-k splits=2 fix_up=last-block tile_m=64 tile_n=128 tile_k=64 stages=2 band=4",
          "schedule=persistent blocks=8 reduction=ordered tile_m=128 tile_n=64 cluster_m=2 swapped=0 "
          "ping_pong=1"};
}

void feed_options(std::string_view text) {
  const GemmOptions options = GemmOptions::parse(text);
  insist(GemmOptions::parse(options.to_string()) == options, "options change on their way through text");
  // Options that leave the tile open start a whole search, which is slow and reads no text.
  if (options.tile_m == 0 && options.tile_n == 0) return;
  std::ignore =
      rank_gemm(options.band % 2 == 0 && options.band > 0 ? gfx950() : sm_90a(), small_product(), options);
}

const Device& simulator() {
  static const Device device = Device::open("sim:gfx950");
  return device;
}

std::vector<std::string> tuning_files() {
  const TuningFile file("sample.json");
  file.store(simulator(), small_product(), GemmOptions::parse(option_texts().front()));
  return {content_of(file.path())};
}

void feed_tuning_file(std::string_view content) {
  // A file that is read again within one tick of the clock may pass for the same, unless its name differs.
  static int files = 0;
  const TuningFile file(fmt::format("tuning-{}.json", ++files));
  std::filesystem::rename(scratch_file("fed.json", content), file.path());
  const std::shared_ptr<void> removal(nullptr, [&](void*) { std::filesystem::remove(file.path()); });
  std::ignore = file.find(simulator(), small_product());
}

// Texts in kernels.

std::vector<std::string> formats() {
  return {"%d, %-+8.3i and %#x: %010.2f 100%%\n", "% u%5x%.0d %#.12g{}", "%i%i%u%e"};
}

void feed_format(std::string_view format) {
  const Builder b("printing", gfx950(), {.threads = 1});
  b.printf(format, {-7, b.constant(u8, 200), b.constant(i64, INT64_MIN), 1e30F});
  const Device device = Device::open("sim:gfx950", {.print = [](std::string_view) {}});
  device.load(b.finish()).launch({});
  try {
    device.synchronize();
  } catch (const Error&) {
    insist(false, "a format that was accepted cannot be printed");
  }
}

void feed_expectation(std::string_view message) {
  const Builder b("expecting", gfx950(), {.threads = 1});
  b.expect(b.thread_id() > 0, message, {-1, 2});
  try {
    simulator().load(b.finish()).launch({});
  } catch (const Error& error) {
    return insist(error.kind() == Error::Kind::fault, "a broken expectation is not a fault");
  }
  insist(false, "a broken expectation passes");
}

std::vector<std::string> assembly_texts() {
  return {"v_add_u32 $0, $1, (3 + 4) ; $$ in a comment\n.long 0xBF800000",
          ".Lagain:\ns_nop 2\ns_cbranch_execz .Lagain\nv_mov_b32_dpp $0, $1 quad_perm:[1,0,3,2]",
          "v_mfma_f32_16x16x16_f16 a[0:3], v[0:1], v[2:3], a[0:3]\nbuffer_wbl2 sc1\n"
          "v_mfma_f32_32x32x8_f16 a[0:15], v[0:1], v[2:3], a[0:15]"};
}

void feed_assembly(std::string_view text) {
  const Builder b("assembling", gfx950(), {.threads = 64});
  const auto results = inline_assembly(b, {std::string(text), {{i32}}, {{b.thread_id()}}});
  b.store(b.param("out", pointer_to(i32)), results[0]);
  insist(compile(b.finish()).binary.size() < 1 << 20, "a short text makes a large binary");
}

// Machine code.

constexpr std::string_view landmark = "\xEF\xBE\xAD\xDE";
constexpr int patch_words = 16;

// With `patched`, the kernel has room for other instructions, and registers and LDS for them to use.
Kernel sample_kernel(const Target& target, bool patched = false) {
  const Builder b("sample", target, {.threads = 64});
  const Value out = b.param("out", pointer_to(i32));
  const std::array numbers = {b.param("a", i32), b.param("b", i64), b.param("c", f32)};
  const Value sum = numbers[0] + cast(numbers[1], i32) + cast(numbers[2], i32);
  if (patched) {
    const Value slot = b.shared("slots", i32, 256) + b.thread_id();
    b.store(slot, sum);
    std::string text = "s_waitcnt 0\n.long 0xDEADBEEF";
    for (int word = 1; word < patch_words; ++word) text += "\ns_nop 0";
    const AssemblyResult vectors = {vector_of(f32, 16)};
    const AssemblyResult accumulators = {vector_of(f32, 16), Register::accumulator};
    inline_assembly(b, {text, {vectors, vectors, accumulators}, {{slot}, {out}, {out, Register::scalar}}});
  } else {
    b.store_if(b.global_thread_id() == 0, out, sum);
  }
  return b.finish();
}

void feed_code_object(std::string_view file) {
  const Device device = Device::open("emu:gfx950", {.sim = {.check = true, .max_loop_passes = 100}});
  device.load_binary(std::as_bytes(std::span(file)), "sample")
      .launch({.threads = 64}, {device.upload(std::vector<int>(1024)), 1, std::int64_t{2}, 3.0F});
}

std::vector<std::string> instruction_samples() {
  std::vector<std::string> samples;
  for (const char* text :
       {"s_add_u32 s4, s5, 77\nv_fma_f32 v4, -v5, |v6|, 0.5\nv_cmp_lt_f16 vcc, v1, v2\ns_cbranch_vccz "
        "1\ns_nop 0",
        "v_mov_b32 v4, 0\nds_read2_b32 v[6:7], v4 offset1:3\ns_waitcnt lgkmcnt(0)\nds_write_b64 v4, v[6:7]",
        "v_mfma_f32_16x16x32_f16 a[0:3], v[4:7], v[8:11], 0\nv_pk_mul_f32 v[12:13], v[14:15], v[16:17]",
        "v_mov_b32_dpp v4, v5 row_shr:1\nv_add_u16_sdwa v6, v7, v8 src0_sel:BYTE_1\nv_cvt_pk_fp8_f32 v9, v7, "
        "v8",
        "v_mov_b32 v4, 0\nglobal_load_dwordx2 v[6:7], v4, s[0:1] offset:8\ns_load_dword s8, s[0:1], 4"}) {
    const Builder b("sample", gfx950(), {.threads = 64});
    inline_assembly(b, {fmt::format(".long 0xDEADBEEF\n{}\n.long 0xDEADBEEF", text)});
    const std::string file = text_of(compile(b.finish()).binary);
    const std::size_t start = file.find(landmark) + landmark.size();
    samples.push_back(file.substr(start, file.find(landmark, start) - start));
  }
  return samples;
}

void feed_instructions(std::string_view code) {
  static const std::string original = text_of(compile(sample_kernel(gfx950(), true)).binary);
  std::string file = original;
  code = code.substr(0, std::min<std::size_t>(code.size() / 4, patch_words) * 4);
  feed_code_object(file.replace(file.find(landmark), code.size(), code));
}

// Without running them, which is a hundred times as fast.
void feed_disassembler(std::string_view code) {
  static const codegen::amdgpu::Disassembler older(Target::named("gfx942"));
  static const codegen::amdgpu::Disassembler newer(gfx950());
  const auto bytes = std::as_bytes(std::span(code));
  for (std::size_t at = 0; at + 4 <= bytes.size(); at += 4) {
    for (const auto* disassembler : {&older, &newer}) {
      const auto line = disassembler->first_of(bytes.subspan(at));
      insist(!line || (line->bytes >= 4 && at + line->bytes <= bytes.size()),
             "an instruction overruns the code");
    }
  }
  if (bytes.size() < 4 || !newer.first_of(bytes)) throw Error("it starts no instruction.");
}

// What compiling leaves behind.

std::vector<std::string> logs() {
  return {
      "ptxas info    : 0 bytes gmem\n    8 bytes stack frame, 4 bytes spill stores, 4 bytes spill loads\n"
      "ptxas info    : Used 24 registers, used 1 barriers\nptxas warning : (C7510) are serialized\n",
      "ptxas k.ptx, line 2; warning : setmaxnreg ignored\nptxas info    : Used 168 registers"};
}

void feed_log(std::string_view log) {
  static const Kernel kernel = sample_kernel(sm_90a());
  CompiledKernel compiled{.kernel = kernel, .assembly = "one\n// begin assembly from a.cpp:1\n\tthree"};
  codegen::nvptx::accept(compiled, {true, {}, std::string(log)}, {.allow_degraded = log.size() > 40});
  insist(compiled.resources && compiled.resources->registers > 0 && compiled.resources->spilled_bytes >= 0 &&
             compiled.resources->blocks_per_unit > 0,
         "the resources are impossible");
}

struct CachedSample {
  Kernel kernel = sample_kernel(gfx950());
  std::string key = codegen::fingerprint(kernel, {});
  detail::DiskStore store{"cache/kernels", 1 << 24};

  [[nodiscard]] CompiledKernel compile() const { return CompileCache({.folder = "cache"}).compile(kernel); }
};

std::vector<std::string> cache_entries() {
  const CachedSample sample;
  std::ignore = sample.compile();
  return {sample.store.read(sample.key).value()};
}

// The store gives it a right checksum, or no mutant would reach the reader.
void feed_cache_entry(std::string_view content) {
  static CachedSample sample;
  sample.store.write(sample.key, std::string(content));
  const CompiledKernel compiled = sample.compile();
  if (compiled.times.front().stage != "disk cache") throw Error("it was compiled again.");
  insist(compiled.assembly.size() + compiled.binary.size() + compiled.warnings.size() < content.size(),
         "an entry gives more than it holds");
}

}  // namespace

const std::string& sample_code_object() {
  static const std::string file = text_of(compile(sample_kernel(gfx950())).binary);
  return file;
}

std::vector<Parser> library_parsers() {
  return {{"gemm_options", option_texts, feed_options},
          {"tuning_file", tuning_files, feed_tuning_file, 300},
          {"printf", formats, feed_format, 300},
          {"expect", [] { return std::vector<std::string>{"{} is not {{}}."}; }, feed_expectation, 300},
          {"inline_assembly", assembly_texts, feed_assembly, 60},
          {"code_object", [] { return std::vector{sample_code_object()}; }, feed_code_object, 500},
          {"instructions", instruction_samples, feed_instructions, 500},
          {"disassembler", instruction_samples, feed_disassembler, 10000},
          {"ptxas_log", logs, feed_log, 4000},
          {"cache_entry", cache_entries, feed_cache_entry, 40}};
}

}  // namespace wavesmith::test
