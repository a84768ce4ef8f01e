// The chips' own instructions are chosen where they apply. The conformance tests check their results.
#include <functional>

#include "builder/refusal.hpp"

namespace wavesmith::test {
namespace {

using Computation = std::function<Value(const Builder&, const Value& x, const Value& place)>;

std::string assembly_for(std::string_view target, Type type, const Computation& compute) {
  const Builder b("k", Target::named(target));
  const Value place = b.param("x", pointer_to(type.element)) + b.thread_id() * type.length;
  const Value result = compute(b, b.load(place, type.length), place);
  b.store(b.param("y", pointer_to(result.type().element)) + b.thread_id() * result.type().length, result);
  return compile(b.finish()).assembly;
}

int occurrences(const std::string& text, std::string_view part) {
  int count = 0;
  for (std::size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

TEST(InstructionSelection, AWaveReducesWithoutTheLdsUnit) {
  const auto sum = [](const Builder&, Value x, Value) { return wave_reduce(x, std::plus<>()); };
  for (const char* target : {"gfx942", "gfx950"}) {
    const std::string assembly = assembly_for(target, f32, sum);
    EXPECT_EQ(occurrences(assembly, "v_add_f32_dpp"), 6) << assembly;
    EXPECT_EQ(occurrences(assembly, "\tds_"), 0) << assembly;
  }
  const std::string ptx = assembly_for("sm_90a", i32, sum);
  EXPECT_EQ(occurrences(ptx, "redux.sync.add"), 1) << ptx;
  EXPECT_EQ(occurrences(ptx, "shfl"), 0) << ptx;
}

TEST(InstructionSelection, Gfx950CombinesRowsBySwaps) {
  const auto step = [](const Builder&, Value x, Value) { return x + shuffle_xor(x, 16); };
  EXPECT_EQ(occurrences(assembly_for("gfx950", f32, step), "v_permlane16_swap"), 1);
  EXPECT_EQ(occurrences(assembly_for("gfx942", f32, step), "ds_swizzle"), 1);
}

TEST(InstructionSelection, VectorsComputeAndConvertInPairs) {
  const auto square = [](const Builder&, Value x, Value) { return x * x; };
  EXPECT_EQ(occurrences(assembly_for("sm_90a", vector_of(bf16, 8), square), "mul.rn.bf16x2"), 4);
  EXPECT_EQ(occurrences(assembly_for("gfx942", vector_of(f16, 8), square), "v_pk_mul_f16"), 4);
  EXPECT_EQ(occurrences(assembly_for("gfx950", vector_of(f32, 8), square), "v_pk_mul_f32"), 4);
  const auto widen = [](const Builder&, Value x, Value) { return cast(x, f32); };
  EXPECT_EQ(occurrences(assembly_for("sm_90a", vector_of(e4m3, 8), widen), "cvt.rn.f16x2.e4m3x2"), 4);
  EXPECT_EQ(occurrences(assembly_for("gfx950", vector_of(e4m3, 8), widen), "v_cvt_pk_f32_fp8"), 4);
}

TEST(InstructionSelection, OnlyVectorAtomicsRaiseThePtxVersion) {
  const auto add = [](const Builder& b, Value x, Value place) { return b.atomic(AtomicOp::add, place, x); };
  EXPECT_THAT(assembly_for("sm_90a", vector_of(bf16, 8), add),
              testing::AllOf(testing::HasSubstr("add.noftz.v4.bf16x2"), testing::HasSubstr(".version 8.1")));
  EXPECT_THAT(assembly_for("sm_90a", vector_of(bf16, 2), add), testing::HasSubstr(".version 8.0"));
  EXPECT_EQ(occurrences(assembly_for("gfx942", vector_of(bf16, 8), add), "global_atomic_pk_add_bf16"), 4);
}

}  // namespace
}  // namespace wavesmith::test
