// Reading constants before the wait for the previous kernel.
#include "wavesmith/builder/streaming.hpp"

#include <numeric>

#include "sim/bench.hpp"

namespace wavesmith::test {
namespace {

// The tensor is the same memory as the array, so only the declaration tells them apart.
class ConstantOperand : public testing::Test {
 public:
  ConstantOperand() { declare_constant(weights.data); }

  Bench k{Target::named("sm_90a"), {.threads = 32}};
  const TensorParam weights = k.b.tensor_param("weights", {.element = i32, .alignment = 16});
};

TEST_F(ConstantOperand, MayBeReadEarlyInEveryWay) {
  const Value tile = k.b.shared("tile", i32, 64, 128), copied = k.b.shared("copied", i32, 32);
  const Value landed = k.b.shared("landed", u64, 1);
  const hopper::TensorMap map = hopper::tensor_map(weights, {4, 16});
  k.b.when(k.t == 0, [&] {
    hopper::mbarrier_init(landed, 1);
    hopper::mbarrier_arrive(landed, 256);
    hopper::tma_load(tile, map, {0, 0}, landed);
  });
  hopper::copy_async(copied + k.t, weights.data + k.t, 4);
  const Value loaded = k.b.load(weights.data + k.t) + load_once(weights.data + k.t, 1, k.t > 0);
  prefetch_to_l2(k.memory);
  hopper::wait_for_previous_kernel(k.b);
  k.b.barrier();
  hopper::mbarrier_wait(landed, 0);
  k.b.store(k.memory + 64 + k.t, loaded + k.b.load(copied + k.t) + k.b.load(tile + k.t));
  const std::vector<int> after = k.run(std::vector(96, 5));
  EXPECT_EQ(after[64], 15);
  EXPECT_EQ(after[65], 20);
}

TEST_F(ConstantOperand, DoesNotExcuseAnotherEarlyRead) {
  const std::string line = LINE_OF(load_once(k.memory + k.t));
  hopper::wait_for_previous_kernel(k.b);
  expect_parts(k.fault(), {line, "previous kernel may still be running", "`declare_constant`"});
}

TEST_F(ConstantOperand, CannotBeWritten) {
  const std::string line = LINE_OF(k.b.store(weights.data + 3 + k.t, 1));
  expect_parts(k.fault(), {line, "offset 3 of \"weights\"", "declared it constant"});
}

TEST_F(ConstantOperand, MustBeAParameter) {
  expect_parts(error_of([&] { declare_constant(weights.data + 1); }), {"just as `param` gave it"});
  expect_parts(error_of([&] { load_once(k.b.shared("tile", i32, 1)); }), {"global memory"});
}

Kernel streaming_copy(const Target& target) {
  const Builder b("streaming_copy", target, {.threads = 64});
  const Value from = b.param("from", pointer_to(i32)), to = b.param("to", pointer_to(i32));
  const Value t = b.thread_id();
  declare_constant(from);
  prefetch_to_l2(to + 8 * t);
  prefetch_to_l2(to + 8 * t, 32);
  const Value pairs = bitcast(from + 8 * t, pointer_to(u16));
  const Value words =
      concat({load_once(from + 8 * t, 4), bitcast(load_once(pairs + 8, 8, t < 63), vector_of(i32, 4))});
  if (target.has(Feature::programmatic_dependent_launch)) hopper::wait_for_previous_kernel(b);
  b.store(to + 8 * t, words);
  return b.finish();
}

class StreamingLoad : public OnDevice {};
WAVESMITH_TEST_ON(StreamingLoad, "sim:sm_90a", "sim:gfx950", "emu:gfx942", "emu:gfx950", "cuda", "hip");

TEST_P(StreamingLoad, GivesTheDataOrZeros) {
  std::vector<int> data(512);
  std::iota(data.begin(), data.end(), 1);
  std::vector<int> expected = data;
  std::fill(expected.end() - 4, expected.end(), 0);
  const Buffer from = device().upload(data), to = device().upload(data);
  device().load(streaming_copy(target())).launch({.blocks = 1}, from, to);
  EXPECT_EQ(to.download<int>(), expected);
}

TEST(ConstantParameter, MustNotBeWrittenByAKernelThatMayStillRun) {
  const Device device = Device::open("sim:sm_90a", {.sim = {.check = true}});
  const Builder b("between", device.target(), {.threads = 32});
  hopper::let_next_kernel_start(b);
  hopper::wait_for_previous_kernel(b);
  const Program copy = device.load(streaming_copy(device.target())), between = device.load(b.finish());
  const std::vector<int> data(512, 1);
  const Buffer first = device.upload(data), second = device.upload(data), third = device.upload(data);

  copy.launch({.blocks = 1}, first, second);
  between.launch({.blocks = 1});
  expect_parts(error_of([&] { copy.launch({.blocks = 1}, second, third); }, Error::Kind::fault),
               {"takes \"from\" to be constant", "writes that memory as \"to\""});
  device.synchronize();
  EXPECT_NO_THROW(copy.launch({.blocks = 1}, second, third));
  // This one waits before it lets the next start, so by then the one before it has ended.
  copy.launch({.blocks = 1}, second, first);
  EXPECT_NO_THROW(copy.launch({.blocks = 1}, third, second));
}

TEST(LoadOnce, ShowsInThePrintedIr) {
  expect_parts(streaming_copy(Target::named("sm_90a")).to_string(),
               {"declare_constant from", "= load_once "});
}

TEST(LoadOnce, BypassesTheCachesAndStaysBeforeTheWait) {
  const std::string ptx = compile(streaming_copy(Target::named("sm_90a"))).assembly;
  EXPECT_LT(ptx.rfind("ld.global.L1::no_allocate"), ptx.find("griddepcontrol.wait"));
  EXPECT_THAT(compile(streaming_copy(Target::named("gfx950"))).assembly,
              testing::ContainsRegex("global_load_dwordx4 [^\n]* nt"));
}

}  // namespace
}  // namespace wavesmith::test
