#include "builder/refusal.hpp"

namespace wavesmith::test {
namespace {

TEST(Printer, ShowsNestedRegionsAndWhatTheyCarry) {
  const Builder b("total", Target::named("sm_90a"), {.threads = 64, .cluster = 2});
  const TensorParam x = b.tensor_param("x", {.element = f16, .rank = 1});
  const Value out = b.param("out", pointer_to(f32));
  const Value slots = b.shared("slots", f32, 64);
  Var sum = b.var(0.5F);
  const Var untouched = b.var(3.0F);
  b.for_range(0, x.extents[0], [&](const Value& i) { sum += cast(b.load(x.data + i), f32) * untouched; });
  b.when(
      b.thread_id() > -1, [&] { b.store(slots, sum); },
      [&] { b.atomic(AtomicOp::add, out, sum, {Order::release, Scope::system}); });
  EXPECT_EQ(b.finish().to_string(false),
            R"(kernel total(%x: f16*, %x.extent0: i64, %out: f32*) for sm_90a, 64 threads, clusters of 2 {
  shared @slots: f32[64] at byte 0
  %0: f32 = for_range 0, %x.extent0, 1, 0.5 (%1: i64, %2: f32) {
    %3: f16* = offset %x, %1
    %4: f16 = load %3, true
    %5: f32 = cast %4
    %6: f32 = mul %5, 3
    %7: f32 = add %2, %6
    yield %7
  }
  %8: i32 = thread_id
  %9: i1 = less -1, %8
  %10: shared f32* = shared_array @slots
  if_else %9 {
    store %10, %0, true
  } else {
    %11: f32 = atomic_update %out, %0 order=release scope=system op=add
  }
}
)");
}

TEST(Printer, BlamesEachOperationOnItsLine) {
  const Builder b("k", Target::named("gfx942"));
  const Value out = b.param("out", pointer_to(f32));
  const auto [value, line] = std::pair(exp(b.load(out)), here());
  b.store(out, value);
  const std::string text = b.finish().to_string();
  EXPECT_THAT(text, testing::ContainsRegex("approx_exp2 %[0-9]+  // " + line.to_string() + "\n"));
  EXPECT_THAT(text, testing::Not(testing::HasSubstr("math.cpp")));
}

TEST(Printer, KeepsInlineAssemblyOnOneLine) {
  const Builder b("k", Target::named("gfx942"));
  inline_assembly(b, {.text = "s_nop 0 ; \"a\"\ns_nop 1"});
  EXPECT_THAT(b.finish().to_string(), testing::HasSubstr(R"(assembly "s_nop 0 ; \"a\"\ns_nop 1")"));
}

TEST(Printer, NamesTypes) {
  EXPECT_EQ(vector_of(bf16, 8).to_string(), "bf16x8");
  EXPECT_EQ(pointer_to(u64, AddressSpace::cluster).to_string(), "cluster u64*");
}

}  // namespace
}  // namespace wavesmith::test
