// A launch is checked against what the kernel declared, before anything runs.
#include <numeric>

#include "builder/refusal.hpp"
#include "codegen/samples.hpp"

namespace wavesmith::test {
namespace {

using testing::Each;
using testing::ElementsAre;

class Launches : public OnDevice {
 protected:
  [[nodiscard]] Program setter() const {
    const Builder b("setter", target(), {.threads = 1});
    const Value out = b.param("out", pointer_to(i16));
    b.store(out, b.param("value", i16));
    return device().load(b.finish());
  }

  // Copies a matrix into a dense one.
  [[nodiscard]] Program gatherer(TensorFormat format) const {
    const Builder b("gatherer", target(), {.threads = 32});
    const TensorParam in = b.tensor_param("in", format);
    const Value out = b.param("out", pointer_to(f32));
    b.for_range(b.global_thread_id(), in.extents[0] * in.extents[1], 32, [&](const Value& i) {
      b.store(out + i,
              b.load(in.data + i / in.extents[1] * in.strides[0] + i % in.extents[1] * in.strides[1]));
    });
    return device().load(b.finish());
  }

  [[nodiscard]] Buffer counting(int count) const {
    std::vector<float> numbers(count);
    std::iota(numbers.begin(), numbers.end(), 0.0F);
    return device().upload(numbers);
  }
};

TEST_P(Launches, ParametersOfEverySizeArriveIntact) {
  const std::vector<std::pair<Scalar, Literal>> parameters = {
      {i8, -128}, {f64, 0.1},       {u8, 255},           {f16, -2.5},  {target().native_e4m3, 1.5},
      {i32, -7},  {bf16, 0x1p100},  {i64, -(1LL << 40)}, {u16, 65535}, {f32, 0.25},
      {i16, -3},  {u64, 1ULL << 63}};
  const Builder b("parameters", target(), {.threads = 1});
  const Buffer seen = device().allocate(f64, std::ssize(parameters));
  const Value out = b.param("out", pointer_to(f64));
  std::vector<Argument> arguments = {seen};
  for (const auto& [type, literal] : parameters) {
    b.store(out + (arguments.size() - 1), cast(b.param(name_of(type), type), f64));
    arguments.emplace_back(literal);
  }
  const Program program = device().load(b.finish());
  program.launch({}, std::span<const Argument>(arguments));
  EXPECT_THAT(seen.values(),
              ElementsAre(-128, 0.1, 255, -2.5, 1.5, -7, 0x1p100, -0x1p40, 65535, 0.25, -3, 0x1p63));
}

TEST_P(Launches, WrongArgumentsAreNamedAndNothingRuns) {
  const Program program = setter();
  const Buffer out = device().upload(std::vector<std::int16_t>{1});
  EXPECT_INVALID(program.launch({}, out), "takes 2 arguments (out, value), not 1");
  EXPECT_INVALID(program.launch({}, 3, 3), "argument 1 of kernel \"setter\", \"out\"",
                 "a Buffer, not a number");
  EXPECT_INVALID(program.launch({}, out, out), "\"value\"", "a number, not a Buffer");
  EXPECT_INVALID(program.launch({}, Tensor::dense(out, {1}), 3), "not a Tensor");
  EXPECT_INVALID(program.launch({}, out, 32768), "is i16, and 32768 does not fit");
  EXPECT_INVALID(program.launch({}, out, 2.0), "2.0 does not fit");
  EXPECT_INVALID(program.launch({}, out.as(f16), 3), "must hold i16, not f16", "`as`");
  EXPECT_THAT(out.values(), ElementsAre(1));
}

TEST_P(Launches, NothingOfAnotherDeviceIsAccepted) {
  const Device other = Device::open(target().is_amd() ? "sim:sm_90a" : "sim:gfx942");
  const Program program = setter();
  const Buffer out = device().allocate(i16, 1);
  EXPECT_INVALID(program.launch({}, other.allocate(i16, 1), 3), "another device");
  EXPECT_INVALID(program.launch({.stream = other.create_stream()}, out, 3), "another device");
  EXPECT_INVALID(other.create_stream().fill(out, 0), "another device");
  EXPECT_INVALID(device().load(rotation(other.target())), other.target().name, "device.target()");
}

TEST_P(Launches, AnEmptyGridRunsNothingAndAHugeOneIsRefused) {
  const Program program = setter();
  const Buffer out = device().upload(std::vector<std::int16_t>{1});
  program.launch({.blocks = 0}, Buffer(), 3);
  program.launch({.blocks = {4, 0, 4}}, out, 3);
  EXPECT_INVALID(program.launch({.blocks = -1}, out, 3), "-1 × 1 × 1");
  EXPECT_INVALID(program.launch({.blocks = (1LL << 32) + 1}, out, 3), "4294967297");
  EXPECT_INVALID(program.launch({.blocks = {1, 65536}}, out, 3), "65535");
  EXPECT_THAT(out.values(), ElementsAre(1));
  program.launch({}, out, 3);
  EXPECT_THAT(out.values(), ElementsAre(3));
}

TEST_P(Launches, ViewsAreNotTakenAsDense) {
  const Program program = gatherer({.contiguous_axis = std::nullopt});
  const Buffer in = counting(12);
  const Buffer out = device().allocate(f32, 4);
  const auto gathered = [&](const Tensor& tensor) {
    program.launch({}, tensor, out);
    return out.values();
  };
  EXPECT_THAT(gathered(Tensor::dense(in, {2, 2}).transposed()), ElementsAre(0, 2, 1, 3));
  EXPECT_THAT(gathered({in, {2, 2}, {5, 1}, 1}), ElementsAre(1, 2, 6, 7));
  EXPECT_THAT(gathered({in, {2, 2}, {0, -11}, 11}), ElementsAre(11, 0, 11, 0));
  EXPECT_THAT(gathered({in.slice(8, 4), {1, 4}, {INT64_MAX, 1}}), ElementsAre(8, 9, 10, 11));
  EXPECT_THAT(gathered({Buffer(), {0, 4}, {4, 1}}), ElementsAre(8, 9, 10, 11));
}

TEST_P(Launches, AViewMustLieInsideItsBuffer) {
  const Program program = gatherer({.contiguous_axis = std::nullopt});
  const Buffer in = counting(12);
  const Buffer out = device().allocate(f32, 16);
  for (const Tensor& tensor : std::vector<Tensor>{{in, {3, 4}, {4, 1}, 1},
                                                  {in, {2, 2}, {-1, 1}},
                                                  {in, {5, 1}, {1LL << 62, 1}},
                                                  {in, {2, 2}, {INT64_MAX, INT64_MAX}, 2},
                                                  {in.slice(0, 3), {2, 2}, {2, 1}},
                                                  {Buffer(), {1, 1}, {1, 1}}}) {
    EXPECT_INVALID(program.launch({}, tensor, out), "\"in\"", "does not fit its buffer");
  }
  EXPECT_INVALID(program.launch({}, Tensor::dense(in, {12}), out), "must have 2 axes");
  EXPECT_INVALID(program.launch({}, Tensor{in, {0, -1}, {1, 1}}, out), "negative extent");
  EXPECT_INVALID(program.launch({}, in, out), "a Tensor, not a Buffer");
}

TEST_P(Launches, AViewMustKeepTheFormatsPromises) {
  const Program program = gatherer({.alignment = 16, .extent_multiple = 2, .max_pitch = 8});
  const Buffer in = counting(32);
  const Buffer out = device().allocate(f32, 4);
  EXPECT_INVALID(program.launch({}, Tensor{in, {2, 2}, {4, 2}}, out), "contiguous along axis 1",
                 "stride is 2");
  EXPECT_INVALID(program.launch({}, Tensor{in, {2, 2}, {4, 1}, 1}, out), "multiple of 16 bytes", "4 past");
  EXPECT_INVALID(program.launch({}, Tensor{in, {2, 2}, {6, 1}}, out), "multiples of 16 bytes", "6 elements");
  EXPECT_INVALID(program.launch({}, Tensor{in, {1, 3}, {4, 1}}, out), "multiple of 2 elements");
  EXPECT_INVALID(program.launch({}, Tensor{in, {2, 2}, {12, 1}}, out), "0 to 8", "not 12");
  program.launch({}, Tensor{in, {2, 2}, {8, 1}, 4}, out);
  EXPECT_THAT(out.values(), ElementsAre(4, 5, 12, 13));
}

TEST_P(Launches, TheWholeSharedMemoryCanBeUsed) {
  const Builder b("all_shared", target());
  const int count = target().shared_bytes / 4;
  const Value last = b.shared("all", i32, count) + (count - 256);
  b.store(last + b.thread_id(), 7);
  b.barrier();
  b.store(b.param("out", pointer_to(i32)) + b.thread_id(), b.load(last + (255 - b.thread_id())));
  const Program program = device().load(b.finish());
  const Buffer out = device().allocate(i32, 256);
  program.launch({}, out);
  EXPECT_THAT(out.values(), Each(7));
  // A GPU that runs an older target may have the memory for two such blocks.
  const bool may_hold_two =
      !device().is_simulated() && target().shared_bytes < 114 * 1024 && target().has(Feature::mma_sync);
  EXPECT_THAT(program.resident_blocks(),
              testing::AnyOf(device().compute_units(), (may_hold_two ? 2 : 1) * device().compute_units()));
}

WAVESMITH_TEST_EVERYWHERE(Launches);

using HopperLaunches = OnDevice;

TEST_P(HopperLaunches, ClustersAndTensorMapsAreChecked) {
  const Builder b("mapped", target(), {.threads = 32, .cluster = 2});
  hopper::tensor_map(b.tensor_param("t", {.alignment = 16}), {4, 4});
  const Program program = device().load(b.finish());
  const Buffer in = device().allocate(f32, 8);
  EXPECT_INVALID(program.launch({.blocks = 3}, Tensor::dense(in, {2, 4})), "clusters of 2", "3 blocks");
  EXPECT_INVALID(program.launch({.blocks = 2}, Tensor{in, {2, 4}, {-4, 1}, 4}), "TMA", "axis 0");
  EXPECT_INVALID(program.launch({.blocks = 2}, Tensor{in, {1LL << 31, 4}, {0, 1}}), "below 2^31");
  program.launch({.blocks = 2}, Tensor::dense(Buffer(), {0, 4}));
  device().synchronize();
  EXPECT_GT(program.resident_blocks(), 0);
  EXPECT_EQ(program.resident_blocks() % 2, 0);
}

WAVESMITH_SUITE_NEEDS(HopperLaunches, tma);
WAVESMITH_TEST_ON(HopperLaunches, "sim:sm_90a", "cuda");

}  // namespace
}  // namespace wavesmith::test
