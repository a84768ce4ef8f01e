// A mistake names the user's line, the values and a way out, and leaves the builder usable.
#include "builder/refusal.hpp"

namespace wavesmith::test {
namespace {

class BuilderErrors : public testing::Test {
 public:
  // Finishes the kernel, runs one block, and gives what `out` then holds.
  float run() {
    const Device device = Device::open("sim:gfx950");
    const Kernel kernel = b.finish();
    const Buffer result = device.upload(std::vector{0.0F});
    std::vector<Argument> arguments(kernel.parameters().size(), Literal(0));
    arguments[0] = result;
    const Program program = device.load(kernel);
    program.launch({}, std::span<const Argument>(arguments));
    return result.download<float>()[0];
  }

  const Builder b{"k", Target::named("gfx950"), {.threads = 64}};
  const Value out = b.param("out", pointer_to(f32));
  const Value integer = b.thread_id();
  const Value real = cast(integer, f32);
  const Value half = cast(integer, f16);
};

TEST_F(BuilderErrors, MixedTypesAskForACast) {
  EXPECT_REFUSED(half + real, "f16 and f32", "`cast`");
  EXPECT_REFUSED(integer < cast(integer, u32), "i32 and u32");
  EXPECT_REFUSED(fma(real, half, real), "f32 and f16");
  EXPECT_REFUSED(fma(half, real, half), "f16 and f32");
  EXPECT_REFUSED(select(integer > 0, half, real), "f16 and f32");
  EXPECT_REFUSED(concat({real, real}) + concat({real, real, real}), "f32x2 and f32x3");
  EXPECT_REFUSED(b.store(out, half), "cannot store f16 through f32*", "`cast`");
  Var sum = b.var(real);
  EXPECT_REFUSED(sum = half, "f32 cannot take f16");
  EXPECT_REFUSED(sum += half, "f32 and f16");
}

TEST_F(BuilderErrors, AnIntegerWidensOnlyWhereNothingIsLost) {
  EXPECT_EQ((integer * cast(integer, i64)).type(), i64);
  EXPECT_REFUSED(integer * cast(integer, u64), "i32 and u64", "cast");
  EXPECT_REFUSED(b.var(integer) = cast(integer, i64), "i32 cannot take i64");
}

TEST_F(BuilderErrors, BitTricksAndShiftsCheckTheirArguments) {
  const Value number = cast(integer, f32);
  EXPECT_REFUSED(isnan(integer), "takes a float, not i32");
  EXPECT_REFUSED(pow(number, cast(number, f16)), "`pow`", "f32 and f16");
  EXPECT_REFUSED(permute_bytes(cast(integer, u64), 0, 0), "32-bit integers, not u64");
  EXPECT_REFUSED(unpack4(number, Format4::int4, f16), "takes integers");
  EXPECT_REFUSED(unpack4(integer, Format4::int4, f64), "not f64");
  EXPECT_REFUSED(pack4(number, Format4::e2m1), "an even number");
  EXPECT_REFUSED(shuffle_up(integer, -1), "cannot be -1");
  EXPECT_REFUSED(shuffle_down(integer, 1, 12), "power of two", "not 12");
}

TEST_F(BuilderErrors, LiteralsMustFit) {
  EXPECT_REFUSED(integer * 0.5, "0.5 does not fit i32");
  EXPECT_REFUSED(cast(integer, u8) + 256, "256 does not fit u8");
  EXPECT_REFUSED(half * 1e5, "does not fit f16");
  EXPECT_REFUSED(integer / 0, "constant 0");
  EXPECT_REFUSED(select(true, 1, 2), "`Builder::constant`");
}

TEST_F(BuilderErrors, OperationsNameTheTypesThatTheyTake) {
  EXPECT_REFUSED(real % real, "an integer, not f32");
  EXPECT_REFUSED(cast(real, e4m3) + 1, "16 bits or more, not e4m3");
  EXPECT_REFUSED(integer && integer, "Compare it with 0");
  EXPECT_REFUSED(b.when(integer, [] {}), "i1, such as a comparison");
  EXPECT_REFUSED(exp(cast(real, f64)), "`exp` takes f16, bf16 or f32");
  EXPECT_REFUSED(sqrt(integer), "a float, not i32");
  EXPECT_REFUSED(out + real, "moves by an integer");
  EXPECT_REFUSED(out + concat({integer, integer}), "i64x2");
  EXPECT_REFUSED(b.load(integer), "a pointer, not i32");
  EXPECT_REFUSED(b.load(out, 0), "1 to 512");
  EXPECT_REFUSED(bitcast(half, f32), "keep their size");
  EXPECT_REFUSED(cast(out, u64), "a number, not f32*");
  EXPECT_REFUSED(shuffle(out, 0), "offset");
  EXPECT_REFUSED(slice(concat({real, real}), 1, 2), "no 2 elements from index 1");
  EXPECT_REFUSED(b.for_range(9, 0, -1, [](const Value&) {}), "must be positive");
  EXPECT_REFUSED(b.for_range(0, real, [](const Value&) {}), "32- or 64-bit integer");
}

TEST_F(BuilderErrors, AValueCannotLeaveItsLoop) {
  Value inside;
  SourceLocation made;
  b.for_range(0, 4, [&](const Value& i) { std::tie(inside, made) = std::pair(cast(i, f32), here()); });
  EXPECT_REFUSED(b.store(out, inside), "the value from " + made.to_string(), "outside the loop", "`var`");
  b.when(
      integer > 0, [&] { inside = real * 2; },
      [&] { EXPECT_REFUSED(inside + 1, "outside the loop or branch"); });
}

TEST_F(BuilderErrors, AValueBelongsToOneKernel) {
  const Builder other("other", Target::named("gfx950"));
  EXPECT_REFUSED(other.thread_id() + integer, "belongs to kernel \"k\"", "\"other\"");
  EXPECT_REFUSED(b.store(out, Value()), "empty");
  EXPECT_REFUSED(Value() + 1, "empty");
  b.when(integer > 0, [&] { EXPECT_REFUSED(b.finish(), "inside a loop"); });
  std::ignore = b.finish();
  EXPECT_REFUSED(integer + 1, "is finished");
  EXPECT_REFUSED(b.param("late", i32), "is finished");
}

TEST_F(BuilderErrors, PrintfChecksItsFormat) {
  EXPECT_REFUSED(b.printf("%s", {integer}), "\"%s\"");
  EXPECT_REFUSED(b.printf("%n", {integer}), "\"%n\"");
  EXPECT_REFUSED(b.printf("%999999d", {integer}), "does not know");
  EXPECT_REFUSED(b.printf("100%"), "\"%\"");
  EXPECT_REFUSED(b.printf("%d %d", {integer}), "2 conversions and 1 values");
  EXPECT_REFUSED(b.printf("%d", {real}), "which is f32");
}

TEST_F(BuilderErrors, InlineAssemblyChecksItsOperands) {
  EXPECT_REFUSED(inline_assembly(b, {.text = "v_mov_b32 $0, $2", .results = {{i32}}, .inputs = {{integer}}}),
                 "\"$2\"", "2 operands");
  EXPECT_REFUSED(inline_assembly(b, {.text = "s_nop $"}), "$$");
  EXPECT_REFUSED(inline_assembly(b, {.text = "s_nop ${0:x}", .inputs = {{integer}}}), "names none");
  EXPECT_REFUSED(inline_assembly(b, {.inputs = {{half}}}), "f16 has 2 bytes");
  EXPECT_REFUSED(inline_assembly(b, {.results = {{.type = i32, .tied_to = 0}}, .inputs = {{real}}}),
                 "cannot be tied");
  EXPECT_REFUSED(inline_assembly(b, {.results = {{.type = i32, .tied_to = -1}}}), "cannot be tied");
  EXPECT_REFUSED(inline_assembly(b, {.results = {{i32}}, .meaning = [&] { return std::vector{real}; }}),
                 "gives (i32)", "gives (f32)");
}

TEST_F(BuilderErrors, InlineAssemblyCannotSteerTheAssembler) {
  for (const char* text :
       {".end", "s_nop 0\n .rept 2000000000\ns_nop 0\n.endr", "here: .fill 1 << 40", ".SECTION .data"}) {
    EXPECT_REFUSED(inline_assembly(b, {.text = text}), "directive");
  }
  EXPECT_REFUSED(inline_assembly(b, {.text = "/* */.SECTION .data"}), "cannot have `/*`");
  inline_assembly(
      b, {.text = ".Lagain: v_mov_b32 v0, 0.5 ; see .rept\n.long 0xbf800000\ns_cbranch_execz .Lagain"});
}

TEST_F(BuilderErrors, ABodyThatThrowsLeavesNoTrace) {
  Var x = b.var(1.0F);
  b.for_range(0, 3, [&](const Value&) {
    const auto broken = [&] {
      x = 100;
      b.store(out + 5, x);
      x = half;
    };
    EXPECT_INVALID(b.when(integer >= 0, broken), "cannot take");
    EXPECT_INVALID(b.while_loop([&] { return x < 5; }, broken), "cannot take");
    x *= 2;
  });
  b.store(out, x);
  EXPECT_EQ(run(), 8);
}

TEST_F(BuilderErrors, ATensorThatOverflowsTheParametersLeavesNoTrace) {
  for (int i = 0; i < 505; ++i) b.param("p" + std::to_string(i), i64);
  EXPECT_REFUSED(b.tensor_param("t", {.rank = 5}), "the limit is 4096", "pointer");
  b.store(out, b.param("last", f32) + 3);
  EXPECT_EQ(run(), 3);
}

TEST_F(BuilderErrors, ARunawayLoopIsStopped) {
  Value sum = real;
  EXPECT_REFUSED(
      [&] {
        while (true) sum = sum + real;
      }(),
      "limit of 200000 operations", "`for_range`");
}

TEST_F(BuilderErrors, ARunawayLoopOverLongVectorsIsStoppedSooner) {
  Value sum = b.load(out, 512);
  int passes = 0;
  EXPECT_REFUSED(
      [&] {
        for (; true; ++passes) sum = sum + sum;
      }(),
      "limit", "`for_range`");
  EXPECT_LT(passes, 5000);
}

TEST_F(BuilderErrors, RunawayRecursionIsStopped) {
  const Builder::Body nest = [&] { b.when(integer >= 0, nest); };
  EXPECT_INVALID(nest(), "64 deep");
  b.store(out, 2);
  EXPECT_EQ(run(), 2);
}

TEST_F(BuilderErrors, ALongChainDoesNotOverflowTheStack) {
  Value sum = b.load(out);
  for (int i = 0; i < 100'000; ++i) sum = sum + 1;
  b.store(out, sum);
  EXPECT_EQ(run(), 100'000);
}

TEST_F(BuilderErrors, AHelperBlamesItsCaller) {
  const auto helper = [&](const Builder::Body& body, SourceLocation where = here()) {
    const SourceScope scope(b, where);
    {
      const SourceScope callback(b, std::nullopt);
      body();
    }
    return half + real;
  };
  const Builder::Body body = [&] { EXPECT_REFUSED(real + integer, "f32 and i32"); };
  EXPECT_REFUSED(helper(body, here()), "f16 and f32");
}

TEST(KernelNames, MustBeIdentifiers) {
  for (const std::string& name : {std::string(), std::string("9lives"), std::string("a b"),
                                  std::string("llvm.trap"), std::string("k\n.end"), std::string("k\0k", 3),
                                  std::string("_k"), std::string("größe"), std::string(257, 'k')}) {
    EXPECT_INVALID(Builder(name, Target::named("sm_90a")), "cannot name a kernel", "Use a letter");
  }
}

}  // namespace
}  // namespace wavesmith::test
