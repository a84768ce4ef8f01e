// Devices, buffers, streams and graphs.
#include <future>

#include "builder/refusal.hpp"

namespace wavesmith::test {
namespace {

using testing::Each;
using testing::ElementsAre;

// to[i] += from[i], for one block of 64.
Kernel accumulation(const Target& target) {
  const Builder b("accumulation", target, {.threads = 64});
  const Value to = b.param("to", pointer_to(i32)) + b.thread_id();
  const Value from = b.param("from", pointer_to(i32)) + b.thread_id();
  b.store(to, b.load(to) + b.load(from));
  return b.finish();
}

TEST(Devices, EveryListedOneOpensOrSaysWhyNot) {
  std::vector<std::string> names;
  for (const DeviceInfo& info : Device::list()) {
    names.push_back(info.name);
    if (info.target != nullptr) {
      EXPECT_EQ(&Device::open(info.name).target(), info.target);
    } else {
      EXPECT_INVALID(Device::open(info.name), info.description);
    }
  }
  EXPECT_THAT(names, testing::IsSupersetOf({"sim:gfx942", "sim:gfx950", "sim:sm_90a"}));
  EXPECT_THAT(Device::open().name(),
              testing::AnyOf("sim:gfx950", testing::StartsWith("cuda:"), testing::StartsWith("hip:")));
}

TEST(Devices, AnUnknownNameListsTheKnownOnes) {
  for (const char* name : {"", "gpu", "cuda:", "cuda:0x", "cuda:99999999999", "hip0", "hip:", "hips:0"}) {
    EXPECT_INVALID(Device::open(name), "is not a device", "sim:gfx942");
  }
  EXPECT_INVALID(Device::open("sim:gfx908"), "gfx942, gfx950");
  EXPECT_INVALID(Device::open("sim:gfx942", {.sim = {.resident = -1}}), "`resident`");
}

TEST(Tensors, DenseStridesCountElements) {
  EXPECT_THAT(Tensor::dense({}, {2, 3, 4}).strides, ElementsAre(12, 4, 1));
  EXPECT_THAT(Tensor::dense({}, {2, 3, 4}).transposed().strides, ElementsAre(12, 1, 4));
  EXPECT_INVALID(Tensor::dense({}, {2, 1LL << 40, 1LL << 40}), "2^63");
  EXPECT_INVALID(Tensor::dense({}, {2}).transposed(), "two or more axes");
}

using Runtime = OnDevice;

TEST_P(Runtime, SlicesAndViewsShareTheBufferAndKeepItAlive) {
  const Buffer part = device().upload(bf16, {1, 2, 3.01, 4}).slice(1, 3);
  EXPECT_THAT(part.values(), ElementsAre(2, 3.015625, 4));
  device().wrap_stream().fill(part.slice(1, 1), 0);
  EXPECT_THAT(part.as(u16).download<std::uint16_t>(), ElementsAre(0x4000, 0, 0x4080));
  EXPECT_INVALID(part.slice(2, 2), "no 2 elements from index 2");
  EXPECT_INVALID(part.slice(-1, 1), "index -1");
  EXPECT_INVALID(part.slice(0, 2).as(f32), "aligned f32");
  EXPECT_INVALID(part.as(i1), "Use u8");
  EXPECT_INVALID(part.download<float>(), "holds bf16, not f32", "`values`");
  std::array<std::byte, 4> bytes{};
  EXPECT_INVALID(part.read(bytes), "4 bytes", "of 6");
  EXPECT_INVALID(part.write(bytes), "4 bytes", "of 6");
}

TEST_P(Runtime, EmptyBuffersWork) {
  for (const Buffer& buffer : {Buffer(), device().allocate(f32, 0), device().upload(std::vector<int>()),
                               device().wrap(nullptr, f32, 0)}) {
    device().wrap_stream().fill(buffer, 1);
    EXPECT_THAT(buffer.values(), testing::IsEmpty());
  }
}

TEST_P(Runtime, RunningOutOfMemoryLeavesTheDeviceUsable) {
  EXPECT_INVALID(device().allocate(f32, 1LL << 44), "out of memory", "70368744177664 bytes");
  EXPECT_INVALID(device().allocate(f64, INT64_MAX), "out of memory");
  EXPECT_INVALID(device().allocate(f32, -1), "-1 elements");
  EXPECT_THAT(device().upload(std::vector{1, 2}).values(), ElementsAre(1, 2));
}

TEST_P(Runtime, WrappedMemoryIsUsedInPlaceAndNotFreed) {
  std::vector<int> host(64, 3);
  const Buffer owner = device().upload(host);
  void* pointer = device().is_simulated() ? host.data() : std::bit_cast<int*>(owner.address());
  const Program program = device().load(accumulation(target()));
  {
    const Buffer wrapped = device().wrap(pointer, i32, 64);
    program.launch({}, wrapped, wrapped);
    device().synchronize();
  }
  EXPECT_THAT(device().is_simulated() ? host : owner.download<int>(), Each(6));
  EXPECT_INVALID(device().wrap(nullptr, i32, 1), "cannot be the address");
  EXPECT_INVALID(device().wrap(static_cast<char*>(pointer) + 1, i32, 1), "cannot be the address");
}

TEST_P(Runtime, AStreamRunsItsWorkInOrder) {
  const Program program = device().load(accumulation(target()));
  const Buffer x = device().allocate(i32, 64);
  const Stream stream = device().create_stream();
  const Stream alias = device().wrap_stream(stream.native_handle());
  const double seconds = stream.time([&] {
    stream.fill(x, 1);
    for (int i = 0; i < 4; ++i) program.launch({.stream = i % 2 == 0 ? stream : alias}, x, x);
  });
  EXPECT_GT(seconds, 0);
  EXPECT_THAT(x.download<int>(), Each(0x10101010));
}

TEST_P(Runtime, AGraphRunsOnlyWhenReplayedAndReadsTheNewData) {
  const Program program = device().load(accumulation(target()));
  const Buffer sum = device().upload(std::vector(64, 0));
  const Buffer step = device().upload(std::vector(64, 1));
  program.launch({}, sum, step);
  device().synchronize();
  const Stream stream = device().create_stream();
  const Graph graph = stream.capture([&] {
    stream.fill(sum, 0);
    for (int i = 0; i < 128; ++i) program.launch({.stream = stream}, sum, step);
  });
  EXPECT_THAT(sum.values(), Each(1));
  step.write(encode(i32, std::vector(64, 2.0)));
  for (const Stream& replay : {stream, device().create_stream(), device().wrap_stream()}) {
    replay.launch(graph);
    EXPECT_THAT(sum.values(), Each(256));
    program.launch({}, sum, step);
    device().synchronize();
  }
}

TEST_P(Runtime, AFailedCaptureLeavesTheStreamUsable) {
  const Buffer x = device().upload(std::vector<std::uint8_t>{1, 1});
  const Stream stream = device().create_stream();
  EXPECT_INVALID(device().wrap_stream().capture([] {}), "create_stream");
  const auto broken = [&] {
    stream.fill(x, 2);
    throw Error("changed my mind");
  };
  EXPECT_INVALID(stream.capture(broken), "changed my mind");
  stream.fill(x.slice(0, 1), 3);
  EXPECT_THAT(x.values(), ElementsAre(3, 1));
}

TEST_P(Runtime, ThreadsShareADeviceAndAProgram) {
  const Program shared = device().load(accumulation(target()));
  const auto work = [&](int amount) {
    const Program own = device().load(shared.kernel());
    const Stream stream = device().create_stream();
    const Buffer sum = device().upload(std::vector(64, 0));
    const Buffer step = device().upload(std::vector(64, amount));
    for (int i = 0; i < 500; ++i) (i % 2 == 0 ? shared : own).launch({.stream = stream}, sum, step);
    return sum.download<int>();
  };
  std::array<std::future<std::vector<int>>, 4> threads;
  for (int i = 0; i < std::ssize(threads); ++i) threads.at(i) = std::async(std::launch::async, work, i + 1);
  for (int i = 0; i < std::ssize(threads); ++i) EXPECT_THAT(threads.at(i).get(), Each(500 * (i + 1)));
}

TEST_P(Runtime, BuffersAndProgramsOutliveTheirDevice) {
  std::optional<Device> brief = Device::open(device().name());
  const Program program = brief->load(accumulation(target()));
  const Buffer x = brief->upload(std::vector(64, 4));
  brief.reset();
  program.launch({}, x, x);
  EXPECT_THAT(x.values(), Each(8));
}

TEST_P(Runtime, AFullPrintLogSaysSoAndIsEmptiedForTheNextLaunch) {
  std::string text;
  const Device printing =
      Device::open(device().name(), {.print = [&](std::string_view more) { text += more; }});
  const Builder b("chatty", target());
  const Value count = b.param("count", i32);
  b.for_range(b.thread_id(), count, 256, [&](const Value& i) { b.printf("%d %d\n", {i * 0 + 7, count}); });
  const Program program = printing.load(b.finish());
  program.launch({}, 500'000);
  printing.synchronize();
  EXPECT_TRUE(text.ends_with("\n7 500000\n[kernel \"chatty\" filled its printf log; the rest is lost]\n"));
  text.clear();
  program.launch({}, 2);
  printing.synchronize();
  printing.synchronize();
  EXPECT_EQ(text, "7 2\n7 2\n");
}

TEST_P(Runtime, NoTextIsLostWhileAnotherThreadSynchronizes) {
  std::atomic<std::size_t> letters = 0;
  const Device printing =
      Device::open(device().name(), {.print = [&](std::string_view more) { letters += more.size(); }});
  const Builder b("chatty", target(), {.threads = 2});
  b.printf("%d", {b.thread_id()});
  const Program program = printing.load(b.finish());
  const Stream stream = printing.create_stream();
  constexpr int launches = 1000;
  std::future<void> launcher = std::async(std::launch::async, [&] {
    for (int i = 0; i < launches; ++i) program.launch({.stream = stream});
  });
  while (launcher.wait_for(std::chrono::seconds(0)) != std::future_status::ready) printing.synchronize();
  launcher.get();
  printing.synchronize();
  EXPECT_EQ(letters, 2 * launches);
}

// With 8 MiB for each, these would need more memory than the device has.
TEST_P(Runtime, AnyNumberOfProgramsMayPrint) {
  std::string text;
  const Device printing =
      Device::open(device().name(), {.print = [&](std::string_view more) { text += more; }});
  const Builder b("speak", target(), {.threads = 1});
  b.printf("%d", {b.param("x", i32)});
  const Kernel kernel = b.finish();
  const int loads = device().name().starts_with("sim:") ? 40000 : 20;
  std::string expected;
  for (int i = 0; i < loads; ++i) {
    const Program program = printing.load(kernel);
    if (i % (loads / 20) != 0) continue;
    program.launch({}, i);
    expected += std::to_string(i);
  }
  printing.synchronize();
  EXPECT_EQ(text, expected);
}

WAVESMITH_TEST_EVERYWHERE(Runtime);

}  // namespace
}  // namespace wavesmith::test
