// The exact test of whether views share memory, and the rule that bundles and plans make of it.
#include <random>
#include <set>

#include "common/devices.hpp"
#include "common/scratch_folder.hpp"

namespace wavesmith::test {
namespace {

using testing::Each;
using testing::HasSubstr;
using Sizes = std::vector<std::int64_t>;

struct OwnedView {
  std::uint64_t address;
  int element_bytes;
  Sizes extents;
  Sizes strides;

  operator StridedMemory() const { return {address, element_bytes, extents, strides}; }

  [[nodiscard]] std::multiset<std::uint64_t> bytes() const {
    std::multiset<std::uint64_t> found;
    for (int byte = 0; byte < element_bytes; ++byte) found.insert(address + byte);
    for (std::size_t axis = 0; axis < extents.size(); ++axis) {
      for (const std::uint64_t byte : std::exchange(found, {})) {
        for (std::int64_t i = 0; i < extents[axis]; ++i)
          found.insert(byte + i * strides[axis] * element_bytes);
      }
    }
    return found;
  }
};

TEST(Overlap, AgreesWithAListOfEveryByte) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  const auto any_view = [&] {
    OwnedView view{10000U + below(100), 1 << below(3)};
    for (int axis = below(4); axis > 0; --axis) {
      view.extents.push_back(below(20) == 0 ? 0 : 1 + below(4));
      view.strides.push_back(below(33) - 12);
    }
    return view;
  };
  std::set<std::pair<bool, bool>> answers;
  for (int attempt = 0; attempt < (is_long_run() ? 500000 : 5000); ++attempt) {
    const OwnedView one = any_view();
    const OwnedView other = any_view();
    const std::multiset<std::uint64_t> bytes = one.bytes();
    const bool shares = std::ranges::any_of(other.bytes(), [&](auto byte) { return bytes.contains(byte); });
    const bool repeats = std::ranges::adjacent_find(bytes) != bytes.end();
    ASSERT_EQ(may_overlap(one, other), shares) << "attempt " << attempt;
    ASSERT_EQ(may_overlap_itself(one), repeats) << "attempt " << attempt;
    answers.emplace(shares, repeats);
  }
  EXPECT_EQ(answers.size(), 4);
}

// Each has far more rows than the search has steps.
TEST(Overlap, DecidesHugeSlicesWithoutSearchingThem) {
  constexpr std::int64_t rows = 1 << 28;
  const auto columns = [](std::uint64_t first, std::int64_t row_step) {
    return OwnedView{4096U + 2 * first, 2, {rows, 100}, {300 * row_step, 1}};
  };
  EXPECT_FALSE(may_overlap(columns(0, 1), columns(100, 1)));
  EXPECT_TRUE(may_overlap(columns(0, 1), columns(99, 1)));
  EXPECT_FALSE(may_overlap(columns(0, 2), columns(100, 3)));
  EXPECT_FALSE(may_overlap(columns(0, 2), columns(300, 4)));
  EXPECT_FALSE(may_overlap(columns(0, 4), columns(300, 6)));
  EXPECT_TRUE(may_overlap(columns(0, 2), columns(300, 3)));
  // Q and O of a [batch, length, 4, heads, size] buffer, seen as [batch, heads, length, size].
  const auto part = [](std::uint64_t index) {
    return OwnedView{4096 + index * 2 * 32 * 128, 2, {1024, 32, 1 << 20, 128}, {1LL << 34, 128, 1 << 14, 1}};
  };
  EXPECT_FALSE(may_overlap(part(0), part(3)));
  EXPECT_FALSE(may_overlap_itself(part(0)));
  const OwnedView absurd{4096, 8, {INT64_MAX, INT64_MAX}, {INT64_MIN, INT64_MAX}};
  EXPECT_TRUE(may_overlap(absurd, part(0)));
  EXPECT_FALSE(is_same_view(absurd, part(0)));
}

TEST(Overlap, KnowsTheSameViewInAnySpelling) {
  const OwnedView matrix{4096, 4, {4, 4}, {4, 1}};
  EXPECT_TRUE(is_same_view(matrix, OwnedView{4096, 4, {1, 4, 4}, {77, 4, 1}}));
  EXPECT_TRUE(is_same_view(matrix, {.address = 4096, .element_bytes = 4, .run_length = 16}));
  EXPECT_FALSE(is_same_view(matrix, OwnedView{4096, 4, {4, 4}, {1, 4}}));
  EXPECT_FALSE(is_same_view(matrix, OwnedView{4096, 2, {4, 4}, {8, 2}}));
  EXPECT_FALSE(is_same_view(matrix, OwnedView{4096, 4, {4, 4}, {0, 1}}));
}

class WrittenArguments : public OnDevice {
 protected:
  // y = x + 1, through a pointer that a loop carries.
  [[nodiscard]] BundleSpec increment() const {
    const Builder b("increment", target(), {.threads = 1});
    const Value x = b.param("x", pointer_to(i32));
    Var to = b.var(b.param("y", pointer_to(i32)));
    b.for_range(0, b.param("n", i32), 1, [&](Value i) {
      b.store(to, b.load(x + i) + 1);
      to = to + 1;
    });
    return {"increment", {{"only", {{b.finish(), {"1"}, {{"n", "x.size"}}}}}}};
  }

  [[nodiscard]] Buffer ones(Scalar element, std::int64_t count) const {
    return device().upload(element, std::vector<double>(count, 1));
  }
};

TEST_P(WrittenArguments, AreFoundInAUsersKernels) {
  const ScratchFolder folder;
  std::vector<Bundle> bundles = {Bundle(device(), increment())};
  if (target().is_amd()) {
    save_bundle(increment(), folder / "saved");
    bundles.push_back(Bundle::open(device(), folder / "saved"));
  }
  for (const Bundle& bundle : bundles) {
    const Buffer memory = ones(i32, 8);
    const Buffer x = memory.slice(0, 4);
    // The first run is remembered, and the others only move it.
    bundle.run({}, x, memory.slice(4, 4));
    EXPECT_THAT(error_of([&] { bundle.run({}, x, memory.slice(3, 4)); }), HasSubstr("\"y\" overlaps \"x\""));
    bundle.run({}, x, x);
    EXPECT_THAT(memory.values(), Each(2));
  }
}

TEST_P(WrittenArguments, MayBeDeclared) {
  BundleSpec spec = increment();
  const Buffer memory = ones(i32, 4);
  spec.outputs = std::vector<BundleOutput>{{"y"}};
  EXPECT_THAT(error_of([&] { Bundle(device(), spec).run({}, memory, memory); }), HasSubstr("overlaps"));
  spec.outputs->clear();
  Bundle(device(), spec).run({}, memory.slice(0, 3), memory.slice(1, 3));
  EXPECT_THAT(memory.values(), testing::ElementsAre(1, 2, 3, 4));
  spec.outputs = std::vector<BundleOutput>{{"y", {"z"}}};
  EXPECT_THAT(error_of([&] { Bundle(device(), spec); }), HasSubstr("`outputs` names \"z\""));
}

TEST_P(WrittenArguments, AreComparedAcrossWrappedPointers) {
  std::vector<int> on_host(8, 1);
  const Buffer on_device = ones(i32, 8);
  int* memory = device().is_simulated() ? on_host.data() : std::bit_cast<int*>(on_device.address());
  const Bundle bundle(device(), increment());
  const auto run = [&](int shift) {
    const Buffer y = device().wrap(memory + shift, i32, 4);
    bundle.run({}, device().wrap(memory, i32, 4), y);
    return y.values();
  };
  EXPECT_THAT(run(4), Each(2));
  EXPECT_THAT(error_of([&] { run(1); }), HasSubstr("overlaps"));
  EXPECT_THAT(run(0), Each(2));
}

TEST_P(WrittenArguments, OfAGemmShareNoByte) {
  const Buffer memory = ones(bf16, 72 * 192);
  const auto block = [&](std::int64_t row, std::int64_t column) {
    return Tensor{memory, {64, 64}, {192, 1}, 192 * row + column};
  };
  const Tensor b = Tensor::dense(ones(bf16, 64 * 64), {64, 64}).transposed();
  const GemmArguments good{.a = block(0, 0), .b = b, .c = block(0, 64), .inputs = {block(0, 128)}};
  const GemmPlan plan(device(), GemmSpec::of(good, Epilogue::residual()));
  const auto refusal = [&](const std::function<void(GemmArguments&)>& change) {
    GemmArguments bad = good;
    change(bad);
    return error_of([&] { plan.run(bad); });
  };
  plan.run(good);
  EXPECT_THAT(refusal([&](auto& bad) { bad.c = block(8, 0); }), HasSubstr("\"c\" overlaps \"a\""));
  EXPECT_THAT(refusal([&](auto& bad) { bad.c = block(8, 128); }), HasSubstr("\"c\" overlaps \"input0\""));
  EXPECT_THAT(refusal([&](auto& bad) { bad.workspace = b.buffer.as(u8); }),
              HasSubstr("the workspace overlaps \"b\""));
  plan.run({.a = good.a, .b = b, .c = good.c, .inputs = {good.c}});
  const std::vector<double> values = memory.values();
  EXPECT_THAT((std::array{values[0], values[64], values[128]}), testing::ElementsAre(1, 129, 1));
}

TEST_P(WrittenArguments, OfAttentionMayBeInterleavedWithItsInputs) {
  const Buffer memory = ones(bf16, 24 * 4 * 64);
  const auto part = [&](std::int64_t index, std::int64_t row = 0) {
    return Tensor{memory, {1, 1, 16, 64}, {0, 0, 256, 1}, 256 * row + 64 * index};
  };
  AttentionArguments arguments{part(0), part(1), part(2), part(3)};
  const AttentionPlan plan(device(), AttentionSpec::of(arguments));
  plan.run(arguments);
  EXPECT_THAT(memory.values(), Each(1));
  arguments.log_sum_exp = memory.as(f32).slice(0, 16);
  EXPECT_THAT(error_of([&] { plan.run(arguments); }), HasSubstr("\"log_sum_exp\" overlaps \"q\""));
  EXPECT_THAT(error_of([&] { plan.run({part(0), part(1), part(2), part(2, 8)}); }),
              HasSubstr("\"o\" overlaps \"v\""));
}

WAVESMITH_TEST_ON(WrittenArguments, "sim:sm_90a", "emu:gfx942", "cuda", "hip");

TEST(Overlap, IsRefusedByAGemmBundleThatWasSavedWithoutOutputs) {
  const Device device = Device::open("emu:gfx942");
  const Bundle bundle = Bundle::open(device, "tests/fixtures/format-1/gemm-gfx942");
  const Buffer memory = device.allocate(bf16, 512 * 64);
  const Tensor a = Tensor::dense(memory, {512, 64}).transposed();
  const Tensor b = Tensor::dense(device.allocate(bf16, 512 * 64), {512, 64});
  const Tensor c{memory.as(f32), {64, 64}, {64, 1}, 256};
  EXPECT_THAT(error_of([&] { bundle.run({}, a, b, c, 1); }), HasSubstr("\"c\" overlaps \"a\""));
}

TEST(Overlap, IsRefusedByAnAttentionBundleThatWasSavedWithoutOutputs) {
  const Device device = Device::open("emu:gfx942");
  const Bundle bundle = Bundle::open(device, "tests/fixtures/format-1/attention-gfx942");
  const Buffer memory = device.upload(bf16, std::vector<double>(48 * 64, 3));
  const auto rows = [&](std::int64_t first) { return Tensor{memory, {16, 64}, {64, 1}, 64 * first}; };
  const auto run = [&](const Tensor& o) { bundle.run({}, rows(0), rows(0), rows(16), o, 0.125, Buffer()); };
  EXPECT_THAT(error_of([&] { run(rows(24)); }), HasSubstr("\"o\" overlaps \"v\""));
  device.wrap_stream().fill(memory.slice(32 * 64, 16 * 64), 0);
  run(rows(32));
  EXPECT_THAT(memory.values(), Each(3));
}

}  // namespace
}  // namespace wavesmith::test
