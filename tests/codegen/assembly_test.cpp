// Faults that running the code would not show, found by reading the final assembly.
#include <sstream>

#include <fmt/core.h>

#include "builder/refusal.hpp"
#include "codegen/samples.hpp"

namespace wavesmith::test {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

std::vector<std::string> instructions(const std::string& assembly) {
  std::vector<std::string> list;
  std::istringstream lines(assembly.substr(0, assembly.find(".amdhsa_kernel")));
  for (std::string line; std::getline(lines >> std::ws, line);) {
    if (line[0] >= 'a' && line[0] <= 'z') list.push_back(line);
  }
  return list;
}

// The first instruction that holds each text, in the order in which they come.
std::vector<std::string> order_of(const std::string& assembly, std::vector<std::string> texts) {
  std::vector<std::string> found;
  for (const std::string& line : instructions(assembly)) {
    const auto text = std::ranges::find_if(
        texts, [&](const std::string& part) { return line.find(part) != std::string::npos; });
    if (text == texts.end()) continue;
    found.push_back(*text);
    texts.erase(text);
  }
  return found;
}

std::string between(const std::string& text, std::string_view from, std::string_view to) {
  const std::size_t start = text.find(from);
  const std::size_t end = text.find(to, start + 1);
  EXPECT_TRUE(start != std::string::npos && end != std::string::npos)
      << from << " and then " << to << " in:\n"
      << text;
  return start == std::string::npos ? "" : text.substr(start, end - start);
}

TEST(Barriers, NoSharedAccessCrossesOne) {
  for (const Target& target : Target::all()) {
    for (const bool keep_copies : {false, true}) {
      const std::string assembly = compile(rotation(target, keep_copies)).assembly;
      const std::vector<std::string> wanted =
          target.is_amd() ? std::vector<std::string>{"ds_write", "s_barrier", "ds_read"}
                          : std::vector<std::string>{"st.shared", "bar.sync", "ld.shared"};
      EXPECT_EQ(order_of(assembly, wanted), wanted) << assembly;
      if (!target.is_amd()) continue;
      EXPECT_THAT(between(assembly, "ds_write", "s_barrier"), HasSubstr("lgkmcnt(0)"));
    }
  }
}

// A ring of three slots, of which two are always being filled.
std::string copy_loop(const Target& target, bool from_buffer, bool transposed, bool keep_copies) {
  const Builder b("ring", target);
  const Value in = b.param("in", pointer_to(u16));
  const Value out = b.param("out", pointer_to(u16));
  const Value ring = b.shared("ring", u16, 3 * 1024);
  const Value t = b.thread_id();
  const Value own = ring + b.wave_id() * 128;
  Var sum = b.var(b.constant(vector_of(u16, 4), 0));
  b.for_range(0, b.param("steps", i32), [&](const Value& step) {
    const Value to = own + (step + 2) % 3 * 1024;
    const Value first = step * 512 + t * 2;
    from_buffer ? amd::buffer_load_to_lds(to, {in, 1 << 20}, cast(first * 2, u32), 4)
                : amd::global_load_to_lds(to, in + first, 4);
    amd::wait_lds_copies(b, 2);
    keep_copies ? b.barrier_keeping_copies() : b.barrier();
    const Value from = ring + step % 3 * 1024 + t * 4;
    sum += transposed ? amd::read_transposed(from) : b.load(from, 4);
  });
  b.store(out + t * 4, sum);
  const std::string assembly = compile(b.finish()).assembly;
  return between(assembly.substr(assembly.rfind("\n.LBB", assembly.find("s_barrier"))), ".LBB", "s_cbranch");
}

TEST(Barriers, OneKindLeavesAmdCopiesInFlight) {
  for (const char* name : {"gfx942", "gfx950"}) {
    const Target& target = Target::named(name);
    for (const bool from_buffer : {false, true}) {
      for (const bool transposed : {false, target.chip == Chip::gfx950}) {
        const std::string loop = copy_loop(target, from_buffer, transposed, true);
        const std::vector<std::string> wanted = {"lds", "vmcnt(2)", "s_barrier", "ds_read"};
        EXPECT_EQ(order_of(loop, wanted), wanted) << loop;
        EXPECT_THAT(loop, Not(ContainsRegex("vmcnt\\([01]\\)")));
      }
      EXPECT_THAT(between(copy_loop(target, from_buffer, false, false), "lds", "s_barrier"),
                  HasSubstr("vmcnt(0)"));
    }
  }
}

TEST(Barriers, OneKindLeavesHopperCopiesInFlight) {
  for (const bool keep_copies : {false, true}) {
    const Builder b("k", Target::named("sm_90a"));
    hopper::copy_async(b.shared("slots", u32, 256) + b.thread_id(), b.param("in", pointer_to(u32)), 4);
    keep_copies ? b.barrier_keeping_copies() : b.barrier();
    EXPECT_EQ(compile(b.finish()).assembly.find("cp.async.wait_all") == std::string::npos, keep_copies);
  }
}

// The fewest wait states on any path from the first MFMA to the one that holds `second`.
int wait_states_before(const std::string& assembly, std::string_view first, std::string_view second) {
  std::vector<std::string> lines;
  std::istringstream stream(assembly);
  for (std::string line; std::getline(stream >> std::ws, line);) lines.push_back(line);
  const auto starting = [&](std::string_view text) {
    return std::ranges::find_if(lines, [&](const std::string& line) { return line.starts_with(text); }) -
           lines.begin();
  };
  constexpr int far = 64;
  const std::function<int(std::size_t, int)> walk = [&](std::size_t at, int passed) {
    if (at >= lines.size() || passed >= far || lines[at].starts_with("s_endpgm")) return far;
    const std::string& line = lines[at];
    if (line.starts_with(second)) return passed;
    if (line[0] == '.' || line[0] == ';') return walk(at + 1, passed);
    passed += line.starts_with("s_nop") ? std::stoi(line.substr(6)) + 1 : 1;
    const bool branches = line.find("branch") != std::string::npos;
    const int taken = branches ? walk(starting(line.substr(line.find(".L")) + ":"), passed) : far;
    return line.starts_with("s_branch") ? taken : std::min(taken, walk(at + 1, passed));
  };
  const int fewest = walk(starting(first) + 1, 0);
  EXPECT_LT(fewest, far) << assembly;
  return fewest;
}

enum class Between : std::uint8_t { nothing, branch, back_edge };

// K = 48 as 32 + 16, on one accumulator.
std::string two_shapes(Between shape) {
  const Builder b("two_shapes", Target::named("gfx950"), {.threads = 512});
  const Value in = b.param("in", pointer_to(f16)) + b.thread_id() * 16;
  const Value out = b.param("out", pointer_to(f32)) + b.thread_id() * 4;
  const Value count = b.param("count", i32);
  const Value wide = b.load(in, 8);
  const Value narrow = b.load(in + 8, 4);
  Var sums = b.var(b.load(out, 4));
  b.barrier();
  const auto long_step = [&] { sums = mma({16, 16, 32, f16}, wide, wide, sums); };
  const auto short_step = [&] { sums = mma({16, 16, 16, f16}, narrow, narrow, sums); };
  if (shape == Between::back_edge) {
    b.for_range(0, count, [&](const Value&) {
      short_step();
      long_step();
    });
  } else {
    shape == Between::branch ? b.for_range(0, count, [&](const Value&) { long_step(); }) : long_step();
    short_step();
  }
  b.store(out, sums);
  return compile(b.finish()).assembly;
}

TEST(WaitStates, SeparateTwoMfmaShapesOnOneAccumulator) {
  for (const Between shape : {Between::nothing, Between::branch, Between::back_edge}) {
    const std::string assembly = two_shapes(shape);
    EXPECT_GE(wait_states_before(assembly, "v_mfma_f32_16x16x32", "v_mfma_f32_16x16x16"), 6) << assembly;
  }
  EXPECT_EQ(wait_states_before(two_shapes(Between::nothing), "v_mfma_f32_16x16x32", "v_mfma_f32_16x16x16"),
            6);
}

TEST(WaitStates, AreNotAddedWithinOneShape) {
  EXPECT_LT(wait_states_before(two_shapes(Between::branch), "v_mfma_f32_16x16x32", "v_mfma_f32_16x16x32"), 6);
}

// LLVM 22 would count the path through the branch's body.
TEST(WaitStates, AreCountedOnTheShortestPath) {
  const auto shortest = [](const char* first, const char* second) {
    const Builder k("k", Target::named("gfx942"));
    inline_assembly(k,
                    {.text = fmt::format("{}\ns_cbranch_scc0 .Lskip\ns_nop 15\n.Lskip:\n{}", first, second)});
    return wait_states_before(compile(k.finish()).assembly, first, second);
  };
  const char* mfma = "v_mfma_f32_32x32x8_f16 v[0:15], v[32:33], v[32:33], v[16:31]";
  EXPECT_EQ(shortest(mfma, "v_mov_b32 v40, v3"), 11);
  EXPECT_EQ(shortest(mfma, "v_mov_b32 v17, 1"), 7);
  EXPECT_EQ(shortest(mfma, "v_mov_b32 v40, v17"), 1);
  EXPECT_EQ(shortest("v_mov_b32 v33, 1", mfma), 2);
  EXPECT_EQ(shortest("v_readfirstlane_b32 s9, v1", "global_load_dword v2, v0, s[8:9]"), 5);
  EXPECT_EQ(shortest("v_cmp_eq_u32 vcc, 1, v1", "v_cndmask_b32 v2, v3, v4, vcc"), 2);
  EXPECT_EQ(shortest("v_div_scale_f32 v1, vcc, v2, v3, v2", "v_div_fmas_f32 v4, v5, v6, v7"), 4);
  EXPECT_EQ(shortest("global_store_dwordx4 v[8:9], v[4:7], off", "v_mov_b32 v5, 1"), 2);
}

TEST(Negation, ReachesPtxasInAFormThatWraps) {
  for (const Scalar type : {i8, i16, i32, i64}) {
    const Builder b("k", Target::named("sm_90a"));
    const Value x = b.param("x", pointer_to(type)) + b.thread_id() * 2;
    b.store(x, concat({-b.load(x), abs(b.load(x + 1))}));
    EXPECT_THAT(compile(b.finish()).assembly, Not(ContainsRegex("abs\\.s|neg\\.s16")));
  }
}

TEST(Contraction, HappensOnlyOnRequest) {
  for (const Target& target : Target::all()) {
    for (const Scalar type : {f16, bf16, f32, f64}) {
      const auto assembly = [&](bool fused) {
        const Builder b("k", target);
        const Value x = b.param("x", pointer_to(type)) + b.thread_id() * 4;
        const Value v = b.load(x, 4);
        b.store(x, fused ? fma(v[0], v[1], v[2]) : v[0] * v[1] + v[2]);
        return compile(b.finish()).assembly;
      };
      // Before Hopper, bf16 multiplies as a·b - 0, and adds as a·1 + b, so each operation still rounds.
      if (type == bf16 && !target.is_amd() && target.compute_capability < 90) {
        const std::string apart = assembly(false);
        EXPECT_NE(apart.find("fma.rn"), apart.rfind("fma.rn"));
        continue;
      }
      // ptxas may fuse any float multiply and add that name no rounding.
      const auto fuses =
          ContainsRegex("v_(pk_)?(fma|mad|mac)[a-z_]*_b?f[0-9]|v_fma_mix|fma\\.rn|(mul|add)\\.b?f[0-9]");
      EXPECT_THAT(assembly(false), Not(fuses)) << name_of(type);
      EXPECT_THAT(assembly(true), fuses) << name_of(type);
    }
  }
}

TEST(ScaledMma, AConstantScaleOfZeroIsNotTakenForNoScale) {
  const Builder b("k", Target::named("gfx950"), {.threads = 64});
  const Value x = b.param("x", pointer_to(f32)) + b.thread_id() * 8;
  b.store(x, amd::scaled_mma({}, b.load(x, 8), b.load(x, 8), b.load(x, 4), 0, 0));
  EXPECT_THAT(compile(b.finish()).assembly, HasSubstr("v_mfma_scale_f32_16x16x128"));
}

}  // namespace
}  // namespace wavesmith::test
