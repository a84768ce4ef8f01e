// What the attention kernels compile to. No AMD GPU is at hand to time them, so these hold the shape of their
// loops.
#include <algorithm>

#include "common/devices.hpp"
#include "tile/amd_assembly.hpp"

namespace wavesmith::test {
namespace {

// The first innermost loop with MFMAs, in the order in which a pass runs it from its barrier on.
std::vector<AssemblyLine> main_loop(const Kernel& kernel) {
  const std::vector<AssemblyLine> all = assembly_lines(compile(kernel).assembly);
  const auto is = [](std::string_view prefix) {
    return [=](const AssemblyLine& line) { return line.is(prefix); };
  };
  std::vector<AssemblyLine> loop;
  auto start = all.end();
  for (auto jump = all.begin(); jump != all.end(); ++jump) {
    if (!jump->is("s_cbranch") && !jump->is("s_branch")) continue;
    const auto label =
        std::ranges::find(all.begin(), jump, jump->operands.at(0) + ":", &AssemblyLine::mnemonic);
    if (std::none_of(label, jump, is("v_mfma")) || std::none_of(label, jump, is("s_barrier"))) continue;
    if (start != all.end() && label != start) break;
    start = label;
    loop.assign(label, jump);
  }
  std::ranges::rotate(loop, std::ranges::find_if(loop, is("s_barrier")));
  return loop;
}

std::ptrdiff_t count(const std::vector<AssemblyLine>& lines, std::string_view prefix,
                     std::string_view part = "") {
  return std::ranges::count_if(lines,
                               [&](const AssemblyLine& line) { return line.is(prefix) && line.has(part); });
}

TEST(AttentionAssembly, Gfx950KeepsCopiesInFlightAndReadsValuesTransposed) {
  const auto loop = main_loop(attention_kernel(Target::named("gfx950"), {}, {.causal = Causal::last_key}));
  const std::ptrdiff_t copies = count(loop, "buffer_load_dwordx4", " lds");
  ASSERT_GT(copies, 0);
  EXPECT_EQ(count(loop, "buffer_") + count(loop, "global_"), copies);
  // The one wait for memory leaves the next block's copies in flight.
  EXPECT_EQ(count(loop, "s_waitcnt", "vmcnt"), 1);
  EXPECT_EQ(count(loop, "s_waitcnt", "vmcnt(" + std::to_string(copies) + ")"), 1);
  EXPECT_EQ(count(loop, "ds_write"), 0);
  EXPECT_GT(count(loop, "ds_read_b64_tr_b16"), 0);
  EXPECT_EQ(count(loop, "ds_read"), count(loop, "ds_read_b128") + count(loop, "ds_read_b64_tr_b16"));
}

TEST(AttentionAssembly, Gfx942KeepsTheNextKeysInFlightAcrossTheMfmas) {
  const auto loop = main_loop(attention_kernel(Target::named("gfx942"), {}, {.causal = Causal::last_key}));
  const std::ptrdiff_t loads = count(loop, "buffer_load_dwordx4");
  ASSERT_GT(loads, 0);
  ASSERT_GT(count(loop, "v_mfma"), 0);
  EXPECT_EQ(count(loop, "buffer_") + count(loop, "global_"), loads);
  EXPECT_EQ(count(loop, "ds_read_u16"), 0);
  std::ptrdiff_t in_flight = 0;
  // The loop's text may start after its loads.
  for (const bool is_steady : {false, true}) {
    for (const AssemblyLine& line : loop) {
      if (line.is("buffer_load")) ++in_flight;
      while (line.has("vmcnt") && in_flight > 0 && !line.has("vmcnt(" + std::to_string(in_flight) + ")"))
        --in_flight;
      if (is_steady && line.is("v_mfma")) {
        ASSERT_EQ(in_flight, loads);
      }
    }
  }
}

class AttentionResources : public OnDevice {
 protected:
  // On Hopper, `compile` also refuses a kernel whose wgmma ptxas has serialised.
  static void expect_no_spills(const Kernel& kernel, const std::string& which) {
    const CompiledKernel compiled = compile(kernel);
    if (!compiled.resources) GTEST_SKIP() << "there is no ptxas";
    EXPECT_EQ(compiled.resources->spilled_bytes, 0) << which;
    EXPECT_THAT(compiled.warnings, testing::IsEmpty()) << which;
  }

  static std::vector<ScoreRule> all_rules() { return {sliding_window(1000), soft_cap(30), alibi(32)}; }
};
WAVESMITH_TEST_ON(AttentionResources, "sim:gfx942", "sim:gfx950", "sim:sm_90a");

TEST_P(AttentionResources, ForwardNeverSpills) {
  for (const int size : {64, 128, 184, 256}) {
    const auto expect = [&](AttentionSpec spec, const AttentionOptions& options, const std::string& which) {
      spec.head_size = size;
      expect_no_spills(attention_kernel(target(), spec, options),
                       which + ", head size " + std::to_string(size));
    };
    if (size != 184) expect({}, {.causal = Causal::last_key}, "causal");
    if (!is_long_run()) continue;
    expect({.element = f16}, {}, "f16");
    expect({.queries = 50}, {}, "few queries");
    expect({.packed = true, .near_rows = false}, {.rules = {sliding_window(1000)}}, "packed, with a window");
    expect({.packed = true}, {.causal = Causal::last_key, .rules = all_rules()}, "packed, with every rule");
    expect({.positive_scale = false}, {}, "any scale");
    for (const int alignment : {2, 4, 8})
      expect({.alignment = alignment}, {}, "aligned to " + std::to_string(alignment));
  }
}

TEST_P(AttentionResources, DecodeNeverSpills) {
  for (const int size : is_long_run() ? std::vector{64, 128, 184, 256} : std::vector{128}) {
    const auto expect = [&](PagedDecodeSpec spec, const PagedDecodeOptions& options,
                            const std::string& which) {
      spec.head_size = size;
      for (const Kernel& kernel : PagedDecodePlan(device(), spec, options).kernels())
        expect_no_spills(kernel, which + ", head size " + std::to_string(size));
    };
    expect({}, {}, "16 bits");
    if (!is_long_run()) continue;
    expect({.cache_element = target().native_e4m3}, {}, "fp8");
    expect({.element = f16, .cache_element = f16, .page_size = 48, .group = 64}, {.rules = all_rules()},
           "large groups, with rules");
    expect({.page_size = 1, .query_alignment = 2, .cache_alignment = 8}, {}, "not aligned");
  }
}

TEST_P(AttentionResources, BackwardNeverSpills) {
  const auto expect = [&](const std::string& settings) {
    const Call call = sample_call(operator_named("attention_backward"), target(),
                                  Settings::parse("batch=1 heads=8 queries=1024 causal=1 " + settings));
    for (const Kernel& kernel : kernels_of(operator_bundle(target(), specialize(call))))
      expect_no_spills(kernel, kernel.name() + " for " + settings);
  };
  if (!is_long_run()) return expect("head_dim=128");
  for (const std::string size :
       {"head_dim=64 ", "head_dim=128 ", "head_dim=192 value_dim=128 ", "head_dim=256 "}) {
    for (const char* feature :
         {"", "deterministic=1", "dtype=f16 query_starts=1 key_starts=1 starts=3 window=500",
          "mask=bf16 d_mask=1"})
      expect(size + feature);
    // Together they are too much for the warp-specialised kernel's registers.
    if (!target().has(Feature::wgmma)) expect(size + "soft_cap=30 dropout=0.1");
  }
}

TEST_P(AttentionResources, ServingNeverSpills) {
  const auto expect = [&](const char* op, const std::string& settings) {
    const Call call = sample_call(operator_named(op), target(), Settings::parse(settings));
    for (const Kernel& kernel : kernels_of(operator_bundle(target(), specialize(call))))
      expect_no_spills(kernel, kernel.name() + " for " + settings);
  };
  const std::string cache = "batch=8 heads=32 kv_heads=4 pages=64 max_pages=64 ";
  const std::string mixed = cache + "q_starts=1 tokens=999 ";
  const std::string latent = "kv_heads=1 head_dim=576 value_dim=512 ";
  expect("paged_attention", mixed + latent + "view=v_pages,k_pages");
  if (!is_long_run()) return;

  for (const char* more : {"", " sinks=1", " window=4096"})
    expect("paged_attention", mixed + "head_dim=128" + more);

  for (const char* heads : {"heads=16", "heads=128"}) {
    for (const char* type : {" cache_dtype=bf16", " cache_dtype=fp8"})
      expect("paged_attention", cache + latent + "view=v_pages,k_pages " + heads + type);
  }
  for (const char* rest : {"queries=2 view=v,k", "queries=4096 view=v,k", "queries=4096"})
    expect("attention", "batch=1 heads=16 kv_length=8192 causal=1 " + latent + rest);
  for (const std::string size :
       {"head_dim=64 ", "head_dim=128 ", "head_dim=192 value_dim=128 ", "head_dim=256 "}) {
    for (const char* feature : {"", "mask=u8", "mask=bf16", "mask=f32", "cache_dtype=fp8", "dtype=fp8",
                                "sinks=1 window=4096 soft_cap=50"}) {
      const std::string rest = size + "causal=1 " + feature;
      for (const char* queries : {"queries=1 ", "queries=128 ", "queries=8192 "})
        expect("attention", "batch=1 heads=32 kv_heads=4 kv_length=8192 " + (queries + rest));
      expect("paged_attention", cache + rest);
      expect("paged_attention", mixed + rest);
    }
    for (const char* feature : {"", "causal=1", "mask=u8", "mask=bf16"})
      expect("attention", "batch=1 heads=32 kv_heads=4 queries=8192 dropout=0.1 " + size + feature);
  }
}

}  // namespace
}  // namespace wavesmith::test
