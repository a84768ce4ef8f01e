// With `batch_invariant`, a row has the same bits whatever else is in the batch.
#include <numeric>

#include "common/devices.hpp"

namespace wavesmith::test {
namespace {

class BatchInvariance : public OnDevice {
 protected:
  [[nodiscard]] Call filled(const char* name, const std::string& settings) const {
    return with_sample_data(device(), sample_call(operator_named(name), target(), Settings::parse(settings)));
  }

  // The call with only the last `count` elements along this axis of each tensor that has it.
  static Call last_of(Call call, const std::string& axis, std::int64_t count) {
    for (int index = 0; const Declaration& declaration : call.signature().declarations) {
      // A decode step has a token for each sequence.
      const auto is_cut = [&](const NamedAxis& one) {
        return one.name == axis || (axis == "batch" && one.name == "tokens");
      };
      const auto place = std::ranges::find_if(declaration.axes, is_cut) - declaration.axes.begin();
      if (call.given_tensor(index) != nullptr && place < std::ssize(declaration.axes)) {
        Tensor part = *call.given_tensor(index);
        part.offset += (part.extents[place] - count) * part.strides[place];
        part.extents[place] = count;
        call.set(index, part);
      }
      ++index;
    }
    return call;
  }

  // How many of the sizes give other bits than the whole batch does. The axis is the output's outermost.
  [[nodiscard]] int sizes_that_differ(const Call& whole, const char* output, const std::string& axis,
                                      const std::vector<std::int64_t>& sizes) const {
    const Buffer result = whole.tensor(output).buffer;
    const auto bytes_of_last = [&](std::int64_t count) {
      const std::int64_t elements = result.size() / whole.axis(axis) * count;
      return result.slice(result.size() - elements, elements).as(u8).download<std::uint8_t>();
    };
    cache_.run(device(), whole);
    const std::vector<std::uint8_t> expected = bytes_of_last(whole.axis(axis));
    int differing = 0;
    for (const std::int64_t size : sizes) {
      device().wrap_stream().fill(result, 0xFF);
      cache_.run(device(), last_of(whole, axis, size));
      const std::vector<std::uint8_t> found = bytes_of_last(size);
      differing += std::ranges::equal(found, std::span(expected).last(found.size())) ? 0 : 1;
    }
    return differing;
  }

  // A GPU takes every M. A simulator takes each that gets another plan, and a long run every M.
  [[nodiscard]] std::vector<std::int64_t> every_m() const {
    if (device().is_simulated() && !is_long_run())
      return {1, 2, 9, 17, 33, 65, 129, 161, 193, 225, 257, 321, 385, 449};
    std::vector<std::int64_t> sizes(512);
    std::iota(sizes.begin(), sizes.end(), 1);
    return sizes;
  }

 private:
  PlanCache cache_;
};
WAVESMITH_TEST_EVERYWHERE(BatchInvariance);

TEST_P(BatchInvariance, HoldsForAGemmWithMFrom1To512) {
  const std::string sizes = device().is_simulated() ? "m=512 n=64 k=1024" : "m=512 n=1024 k=8192";
  const Call call = filled("gemm", sizes + " out_dtype=f32");
  EXPECT_EQ(sizes_that_differ(Call(call).set("batch_invariant", true), "c", "m", every_m()), 0);
  // Without it, a few rows and a long K take split-K.
  const Call deep = filled("gemm", "m=130 n=64 k=4096 out_dtype=f32");
  if (!device().is_simulated()) {
    EXPECT_GT(sizes_that_differ(call, "c", "m", {1, 9, 33, 129}), 0);
  }
  for (const std::int64_t m : {1, 130}) {
    const Settings usual = Plan(device(), last_of(deep, "m", m)).configuration();
    EXPECT_NE(usual.find("splits"), nullptr) << usual.to_string();
    EXPECT_THAT(error_of([&] { Plan(device(), last_of(deep, "m", m).set("batch_invariant", true), usual); }),
                testing::HasSubstr("batch-invariant"));
  }
}

TEST_P(BatchInvariance, HoldsForOtherKindsOfGemm) {
  for (const char* kind :
       {"dtype=f16 transposed=a bias=1 epilogue=gelu", "dtype=f32", "bias=1 epilogue=swiglu",
        "dtype=fp8 b_scales=1 b_scaling=row alpha=0.3", "dtype=fp8 b_scales=1 b_scaling=block"}) {
    if (std::string_view(kind).starts_with("dtype=fp8") && !target().has(Feature::fp8_products)) continue;
    const Call call =
        filled("gemm", std::string("m=264 n=256 k=384 out_dtype=f32 batch_invariant=1 ") + kind);
    EXPECT_EQ(sizes_that_differ(call, "c", "m", {1, 24, 136}), 0) << kind;
  }
}

TEST_P(BatchInvariance, OnePlanForAllSizesHasNoNeighboursToCompile) {
  const PlanCache cache({.plans_at_once = 4});
  const Call call = filled("attention", "batch=1 heads=1 queries=2 head_dim=8 batch_invariant=1");
  EXPECT_EQ(cache.compile_ahead([&] { cache.run(device(), call); }, 10000), 0);
  EXPECT_EQ(cache.counts().plans_made, 1);
}

TEST_P(BatchInvariance, HoldsForAttention) {
  // One sequence would take the kernel that splits the KV length, and many would not.
  const Call step =
      filled("attention", "batch=3 heads=2 kv_heads=1 queries=1 kv_length=800 head_dim=64 batch_invariant=1");
  EXPECT_EQ(sizes_that_differ(step, "o", "batch", {1, 2}), 0);
  const Plan plan(device(), step);
  EXPECT_EQ(kernels_of(plan.recipe()).size(), 1U);
}

TEST_P(BatchInvariance, HoldsForPagedAttention) {
  const std::string batch = device().is_simulated() ? "batch=4" : "batch=512";
  const Call call = filled("paged_attention",
                           batch + " heads=2 kv_heads=1 head_dim=64 pages=64 max_pages=64 batch_invariant=1");
  EXPECT_EQ(sizes_that_differ(call, "o", "batch", {1, 3}), 0);
  EXPECT_NE(Plan(device(), call).configuration().find("splits"), nullptr);
}

}  // namespace
}  // namespace wavesmith::test
