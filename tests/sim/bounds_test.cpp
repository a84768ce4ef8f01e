// An access is held to its own argument, and not only to the allocation around it.
#include "common/devices.hpp"

namespace wavesmith::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

class ArgumentBoundsTest : public testing::TestWithParam<std::string> {
 protected:
  std::string fault_of(const Builder& b, std::initializer_list<Argument> arguments) {
    return error_of([&] { run(b, arguments); }, Error::Kind::fault);
  }
  void run(const Builder& b, std::initializer_list<Argument> arguments) {
    device_.load(b.finish()).launch({.blocks = 1}, std::span(arguments));
  }
  [[nodiscard]] Builder builder(int threads) const { return {"k", device_.target(), {.threads = threads}}; }

  Device device_ = Device::open(GetParam(), {.sim = {.check = true}});
  Buffer memory_ = device_.upload(std::vector<int>(256, 0));
};

TEST_P(ArgumentBoundsTest, AStorePastASliceIsReportedEvenInAnotherArgument) {
  const Builder b = builder(8);
  const Value x = b.param("x", pointer_to(i32));
  std::ignore = b.param("y", pointer_to(i32));
  b.store(x + b.thread_id(), 1);
  EXPECT_THAT(
      fault_of(b, {memory_.slice(0, 4), memory_.slice(4, 4)}),
      AllOf(HasSubstr("bounds_test.cpp"), HasSubstr("writes 4 bytes at element 4 of \"x\", which has 4")));
  EXPECT_FALSE(device_.report().findings.empty());
}

TEST_P(ArgumentBoundsTest, APointerIsFollowedThroughLoopsAndChoices) {
  const Builder b = builder(1);
  const Value x = b.param("x", pointer_to(i32)), y = b.param("y", pointer_to(i32));
  Var pointer = b.var(select(b.block_id() == 0, x, y));
  b.for_range(0, 3, [&](const Value&) { pointer = pointer + -1; });
  b.store(y, b.load(pointer));
  EXPECT_THAT(fault_of(b, {memory_.slice(8, 4), device_.allocate(i32, 1)}),
              HasSubstr("reads 4 bytes at element -3 of \"x\""));
}

TEST_P(ArgumentBoundsTest, AStoreBetweenATensorsRowsIsReported) {
  const auto storing = [&](int column) {
    const Builder b = builder(4);
    const TensorParam x = b.tensor_param("x", {i32, 2});
    b.store(x.data + cast(b.thread_id(), i64) * x.strides[0] + column, 1);
    return b;
  };
  const Tensor columns{memory_, {4, 8}, {16, 1}, 4}, upside_down{memory_, {4, 8}, {-16, 1}, 64};
  for (const Tensor& view : {columns, upside_down}) {
    EXPECT_NO_THROW(run(storing(7), {view}));
    EXPECT_THAT(fault_of(storing(8), {view}), HasSubstr("offset 8 of \"x\", whose view has extents (4, 8)"));
  }
}

TEST_P(ArgumentBoundsTest, APointerFromMemoryMayReachAllItsAllocation) {
  const Builder b = builder(1);
  const Value table = b.param("table", pointer_to(u64));
  const Value distance = cast(b.load(table) - cast(address_of(table), u64), i64);
  b.store(bitcast(table, pointer_to(i32)) + distance / 4, 5);
  const Buffer entry = memory_.as(u64).slice(0, 1);
  const std::uint64_t address = memory_.slice(100, 1).address();
  entry.write(std::as_bytes(std::span(&address, 1)));
  run(b, {entry});
  EXPECT_EQ(memory_.download<int>()[100], 5);
}

WAVESMITH_TEST_ON(ArgumentBoundsTest, "sim:sm_90a", "sim:gfx942", "emu:gfx950");

TEST(ArgumentBounds, StopTheSimulatorWithoutTheChecker) {
  const Device device = Device::open("sim:gfx950");
  const Builder b("k", device.target(), {.threads = 8});
  b.store(b.param("x", pointer_to(i32)) + b.thread_id(), 1);
  const Buffer memory = device.upload(std::vector<int>(8, 0));
  EXPECT_THAT(error_of([&] { device.load(b.finish()).launch({.blocks = 1}, memory.slice(0, 4)); },
                       Error::Kind::fault),
              HasSubstr("out of bounds"));
  EXPECT_THAT(memory.slice(4, 4).download<int>(), testing::Each(0));
}

}  // namespace
}  // namespace wavesmith::test
