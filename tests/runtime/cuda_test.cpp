// Wavesmith as a guest in a program that uses the CUDA driver itself, and on a machine without ptxas.
#include <thread>

#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "builder/refusal.hpp"
#include "codegen/samples.hpp"
#include "common/scratch_folder.hpp"
#include "runtime/relay.hpp"

namespace wavesmith::test {
namespace {

using Handle = void*;

// The arguments must have exactly the driver's types.
template <typename... Arguments>
void call_driver(const char* name, Arguments... arguments) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  void* symbol = dlsym(library, name);
  const int result = symbol != nullptr ? reinterpret_cast<int (*)(Arguments...)>(symbol)(arguments...) : -1;
  if (result != 0) throw std::runtime_error(std::string(name) + " gave " + std::to_string(result));
}

Handle current_context() {
  Handle context = nullptr;
  call_driver("cuCtxGetCurrent", &context);
  return context;
}

std::vector<int> rotated() {
  std::vector<int> values(256);
  for (int t = 0; t < 256; ++t) values[t] = (t + 64) % 256;
  return values;
}

// A context of the caller's own, current for the length of a test, with a stream and 256 zeroed ints in it.
class CallersContext : public OnDevice {
 public:
  void SetUp() override {
    OnDevice::SetUp();
    if (IsSkipped()) return;
    int gpu = 0;
    call_driver("cuDeviceGet", &gpu, std::stoi(device().name().substr(5)));
    call_driver("cuCtxCreate_v2", &context, 0U, gpu);
    call_driver("cuStreamCreate", &stream, 1U);
    call_driver("cuMemAlloc_v2", &memory, bytes);
    call_driver("cuMemsetD8_v2", memory, std::uint8_t{0}, bytes);
    call_driver("cuCtxSynchronize");
  }

  void TearDown() override {
    if (context != nullptr) call_driver("cuCtxDestroy_v2", context);
  }

  [[nodiscard]] std::vector<int> content() const {
    std::vector<int> values(256);
    call_driver("cuStreamSynchronize", stream);
    call_driver("cuMemcpyDtoH_v2", static_cast<void*>(values.data()), memory, bytes);
    return values;
  }

  static constexpr std::size_t bytes = 1024;
  Handle context = nullptr;
  Handle stream = nullptr;
  void* memory = nullptr;
};

TEST_P(CallersContext, ItsMemoryAndStreamAreUsedAndLeftToIt) {
  {
    const Device guest = Device::open("cuda");
    const Program program = guest.load(rotation(target()));
    program.launch({.stream = guest.wrap_stream(stream)}, guest.wrap(memory, i32, 256));
    EXPECT_EQ(current_context(), context);
    EXPECT_EQ(content(), rotated());
    const Buffer of_another_device = device().allocate(i32, 256);
    program.launch({}, of_another_device);
    EXPECT_EQ(of_another_device.download<int>(), rotated());
  }
  EXPECT_EQ(current_context(), context);
  EXPECT_EQ(content(), rotated());
}

TEST_P(CallersContext, StaysCurrentWhileAnEarlierDeviceWorks) {
  {
    const Buffer out = device().allocate(i32, 256);
    const Program program = device().load(rotation(target()));
    program.launch({.stream = device().create_stream()}, out);
    EXPECT_EQ(out.download<int>(), rotated());
    EXPECT_INVALID(device().allocate(u8, 1LL << 50), "out of memory");
  }
  EXPECT_EQ(current_context(), context);
}

TEST_P(CallersContext, ItsGlobalCaptureSurvivesLoadingAllocatingAndLaunching) {
  constexpr int global_mode = 0;
  const Device guest = Device::open("cuda");
  const Builder chatty("chatty", target());
  chatty.printf("loading this allocates and clears a log\n");

  call_driver("cuStreamBeginCapture_v2", stream, global_mode);
  const Program program = guest.load(rotation(target()));
  const Program printer = guest.load(chatty.finish());
  const Buffer fresh = guest.allocate(i32, 256);
  std::ignore = guest.allocate(i32, 256);
  program.launch({.stream = guest.wrap_stream(stream)}, guest.wrap(memory, i32, 256));
  program.launch({.stream = guest.wrap_stream(stream)}, fresh);
  int mode = global_mode;
  call_driver("cuThreadExchangeStreamCaptureMode", &mode);
  EXPECT_EQ(mode, global_mode);
  Handle graph = nullptr;
  call_driver("cuStreamEndCapture", stream, &graph);

  EXPECT_THAT(content(), testing::Each(0));
  Handle instance = nullptr;
  call_driver("cuGraphInstantiateWithFlags", &instance, graph, 0ULL);
  call_driver("cuGraphLaunch", instance, stream);
  EXPECT_EQ(content(), rotated());
  EXPECT_EQ(fresh.download<int>(), rotated());
  call_driver("cuGraphExecDestroy", instance);
  call_driver("cuGraphDestroy", graph);
}

// Several kernels are queued as a graph, which is built at the first run.
BundleSpec two_launches(const Kernel& kernel, const std::string& blocks) {
  const BundleLaunch launch{kernel, {blocks}};
  return {"two", {{"only", {launch, launch}}}};
}

TEST_P(CallersContext, ItsGlobalCaptureSurvivesABundleOnAnotherStream) {
  const Device guest = Device::open("cuda");
  const Stream other = guest.create_stream();
  const Buffer out = guest.allocate(i32, 256);
  call_driver("cuStreamBeginCapture_v2", stream, 0);
  {
    const Bundle bundle(guest, two_launches(rotation(target()), "1"));
    bundle.run({other}, out);
    bundle.run({guest.wrap_stream(stream)}, guest.wrap(memory, i32, 256));
    Handle graph = nullptr;
    call_driver("cuStreamEndCapture", stream, &graph);
    std::size_t nodes = 0;
    call_driver("cuGraphGetNodes", graph, nullptr, &nodes);
    EXPECT_EQ(nodes, 2);
    call_driver("cuGraphDestroy", graph);
  }
  EXPECT_EQ(out.download<int>(), rotated());
  EXPECT_THAT(content(), testing::Each(0));
}

constexpr int long_delay = 300000;  // Tens of milliseconds.

TEST_P(CallersContext, ItsDefaultStreamGetsTheWorkOfAnEarlierDevice) {
  const Bundle bundle(device(), relay(target(), long_delay));
  bundle.run({}, device().wrap(memory, i32, 1), 5, 1);
  int value = 0;
  call_driver("cuMemcpyDtoH_v2", static_cast<void*>(&value), memory, sizeof(value));
  EXPECT_EQ(value, 5);
  EXPECT_EQ(current_context(), context);
}

TEST_P(CallersContext, IsWaitedForFromAnotherThread) {
  const Bundle bundle(device(), relay(target(), long_delay));
  const Buffer out = device().upload(std::vector<int>(2));
  bundle.run({}, out.slice(0, 1), 5, 1);
  std::thread([&] {
    EXPECT_EQ(out.values()[0], 5);
    bundle.run({device().wrap_stream(stream)}, out.slice(1, 1), 6, 1);
    EXPECT_EQ(out.values()[1], 6);
    EXPECT_EQ(current_context(), nullptr);
  }).join();
}

TEST_P(CallersContext, MayBeDestroyedBeforeWhatWasMadeInIt) {
  const Device guest = Device::open("cuda");
  const Bundle bundle(guest, relay(target()));
  const Buffer out = guest.allocate(i32, 1);
  const Stream own = guest.create_stream();
  const Graph graph = own.capture([&] { bundle.run({own}, out, 1, 1); });
  own.launch(graph);
  EXPECT_EQ(out.values()[0], 1);
  int gpu = 0;
  call_driver("cuCtxGetDevice", &gpu);
  for (int round = 2; round < 5; ++round) {
    bundle.run({}, out, -round, 1);
    EXPECT_EQ(out.values()[0], -round);
    call_driver("cuCtxDestroy_v2", std::exchange(context, nullptr));
    bundle.run({}, out, round, 1);
    EXPECT_EQ(out.values()[0], round);
    call_driver("cuCtxCreate_v2", &context, 0U, gpu);
  }
}

TEST_P(CallersContext, ItsQueuedKernelsOutliveTheirBundle) {
  const Buffer out = device().upload(std::vector<int>(1));
  Bundle(device(), relay(target(), long_delay)).run({device().wrap_stream(stream)}, out, 5, 1 << 20);
  EXPECT_EQ(out.values()[0], 5);
}

TEST_P(CallersContext, ItsQueuedKernelsOutliveABuffer) {
  const Bundle bundle(device(), relay(target(), long_delay));
  const Buffer out = device().upload(std::vector<int>(1));
  bundle.run({device().wrap_stream(stream), device().allocate(u8, 64 << 20)}, out, 5, 1);
  call_driver("cuStreamQuery", stream);  // It fails if any work is left.
  EXPECT_EQ(out.values()[0], 5);
}

TEST_P(CallersContext, ItsOwnGraphsEachHaveAWorkspace) {
  const Bundle bundle(device(), relay(target(), long_delay));
  const Buffer out = device().upload(std::vector<int>(3));
  const auto capture = [&](int index) {
    Handle graph = nullptr;
    call_driver("cuStreamBeginCapture_v2", stream, 0);
    bundle.run({device().wrap_stream(stream)}, out.slice(index, 1), index + 1, 1);
    call_driver("cuStreamEndCapture", stream, &graph);
    return graph;
  };
  std::array<Handle, 2> instances{};
  for (int index = 0; index < 2; ++index) {
    Handle graph = capture(2 * index);
    call_driver("cuGraphInstantiateWithFlags", &instances.at(index), graph, 0ULL);
    call_driver("cuGraphDestroy", graph);
    if (index == 0) {
      // The instance takes over the workspace of the graph that it is updated from.
      std::array<Handle, 3> outcome{};
      graph = capture(1);
      call_driver("cuGraphExecUpdate_v2", instances[0], graph, &outcome);
      call_driver("cuGraphDestroy", graph);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(50));  // The driver tells us in its own time.
  }
  const Stream other = device().create_stream();
  call_driver("cuGraphLaunch", instances[0], stream);
  call_driver("cuGraphLaunch", instances[1], other.native_handle());
  EXPECT_THAT(out.values(), testing::ElementsAre(0, 2, 3));
  for (Handle instance : instances) call_driver("cuGraphExecDestroy", instance);
}

TEST_P(CallersContext, AStreamWhoseHandleIsReusedDoesNotShareAWorkspace) {
  const Bundle bundle(device(), relay(target(), long_delay));
  const Buffer out = device().upload(std::vector<int>(4));
  for (int i = 0; i < 4; ++i) {
    Handle brief = nullptr;
    call_driver("cuStreamCreate", &brief, 1U);
    bundle.run({device().wrap_stream(brief)}, out.slice(i, 1), i + 1, 1);
    call_driver("cuStreamDestroy_v2", brief);
  }
  EXPECT_THAT(out.values(), testing::ElementsAre(1, 2, 3, 4));
}

WAVESMITH_TEST_ON(CallersContext, "cuda");

using Gpu = OnDevice;

TEST_P(Gpu, AThreadWithNoContextIsLeftWithNone) {
  const Device fresh = Device::open("cuda");
  const Buffer out = fresh.allocate(i32, 256);
  const Program program = fresh.load(rotation(target()));
  program.launch({}, out);
  EXPECT_EQ(out.download<int>(), rotated());
  EXPECT_EQ(current_context(), nullptr);
  EXPECT_INVALID(Device::open("cuda:999"), "no cuda:999");
}

TEST_P(Gpu, EachThreadsOwnDefaultStreamHasAWorkspace) {
  const Bundle bundle(device(), relay(target(), long_delay));
  const Buffer out = device().upload(std::vector<int>(3));
  const Stream per_thread = device().wrap_stream(std::bit_cast<void*>(std::uintptr_t{2}));
  for (int i = 0; i < 3; ++i)
    std::thread([&] { bundle.run({per_thread}, out.slice(i, 1), i + 1, 1); }).join();
  EXPECT_THAT(out.values(), testing::ElementsAre(1, 2, 3));
}

TEST_P(Gpu, AProgramMayBeDroppedWhileItsLaunchIsQueued) {
  const Buffer out = device().upload(std::vector<int>(256));
  const Stream stream = device().create_stream();
  const Bundle slow(device(), relay(target(), long_delay));
  slow.run({stream}, out.slice(0, 1), 1, 1);
  device().load(rotation(target())).launch({.stream = stream}, out);
  EXPECT_EQ(out.download<int>(), rotated());
}

TEST_P(Gpu, AForkedChildGetsAnError) {
  const Buffer out = device().allocate(i32, 256);
  const pid_t child = fork();
  if (child == 0) {
    EXPECT_INVALID(out.values(), "forked", "spawn");
    _exit(HasFailure() ? 1 : 0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST_P(Gpu, ABundleStaysOnTheMultiprocessorsOfAGreenContext) {
  constexpr int multiprocessor_resource = 1;
  constexpr unsigned share = 16;
  using Resource = std::array<std::uint64_t, 64>;  // Room for a CUdevResource.
  Resource all{};
  Resource part{};
  unsigned parts = 1;
  int gpu = 0;
  Handle description = nullptr;
  Handle green = nullptr;
  Handle stream = nullptr;
  call_driver("cuDeviceGet", &gpu, std::stoi(device().name().substr(5)));
  call_driver("cuDeviceGetDevResource", gpu, &all, multiprocessor_resource);
  call_driver("cuDevSmResourceSplitByCount", &part, &parts, &all, nullptr, 0U, share);
  call_driver("cuDevResourceGenerateDesc", &description, &part, 1U);
  call_driver("cuGreenCtxCreate", &green, description, gpu, 1U);
  call_driver("cuGreenCtxStreamCreate", &stream, green, 1U, 0);

  const Builder b("mark", target(), {.threads = 32});
  const Value unit = inline_assembly(b, {.text = "mov.u32 $0, %smid;", .results = {{i32}}})[0];
  b.store(b.param("marks", pointer_to(i32)) + unit, 1);
  const Bundle bundle(device(), two_launches(b.finish(), "10000"));
  const auto units_used = [&](const Stream& on) {
    const Buffer marks = device().upload(std::vector<int>(256));
    bundle.run({on}, marks);
    on.synchronize();
    return std::ranges::count(marks.download<int>(), 1);
  };
  EXPECT_EQ(units_used(device().create_stream()), device().compute_units());
  EXPECT_EQ(units_used(device().wrap_stream(stream)), share);
  call_driver("cuStreamDestroy_v2", stream);

  Handle context = nullptr;
  call_driver("cuCtxFromGreenCtx", &context, green);
  call_driver("cuCtxPushCurrent_v2", context);
  const Stream made_inside = device().create_stream();
  EXPECT_EQ(units_used(device().wrap_stream()), share);
  EXPECT_EQ(units_used(made_inside), share);
  call_driver("cuCtxPopCurrent_v2", &context);
  call_driver("cuGreenCtxDestroy", green);
  EXPECT_EQ(units_used(device().wrap_stream()), device().compute_units());
}

TEST_P(Gpu, ABundleRunsOnMoreStreamsThanItKeepsGraphsFor) {
  const Bundle bundle(device(), two_launches(rotation(target()), "1"));
  std::vector<Stream> streams;
  for (int i = 0; i < 80; ++i) {
    const Buffer out = device().upload(std::vector<int>(256));
    bundle.run({streams.emplace_back(device().create_stream())}, out);
    ASSERT_EQ(out.download<int>(), rotated()) << i;
  }
}

// A graph has an edge only from each kernel to the next, so it relies on kernels ending in order.
TEST_P(Gpu, AKernelThatSkipsItsWaitStillKeepsItsNeighboursInOrder) {
  WAVESMITH_SKIP_WITHOUT(programmatic_dependent_launch);
  constexpr int additions = 2000;
  const auto launch_of = [&](const char* name,
                             const std::function<void(const Builder&, const Value&)>& body) {
    const Builder b(name, target(), {.threads = 1});
    body(b, b.param("counts", pointer_to(i32)));
    return BundleLaunch{b.finish(), {"1"}};
  };
  const BundleLaunch slow = launch_of("slow", [&](const Builder& b, const Value& counts) {
    hopper::let_next_kernel_start(b);
    b.for_range(0, additions, [&](const Value&) { b.atomic_store(counts, b.atomic_load(counts) + 1); });
  });
  const BundleLaunch idle = launch_of("idle", [](const Builder& b, const Value&) {
    b.when(b.grid_size() > 1, [&] { hopper::wait_for_previous_kernel(b); });
  });
  for (const bool starts_early : {false, true}) {
    const BundleLaunch copy = launch_of("copy", [&](const Builder& b, const Value& counts) {
      if (starts_early) hopper::wait_for_previous_kernel(b);
      b.store(counts + 1, b.atomic_load(counts));
    });
    const Buffer counts = device().upload(std::vector<int>(2));
    Bundle(device(), {"three", {{"only", {slow, idle, copy}}}}).run({}, counts);
    EXPECT_THAT(counts.download<int>(), testing::Each(additions)) << "in a graph, " << starts_early;

    const std::array programs = {device().load(slow.kernel), device().load(idle.kernel),
                                 device().load(copy.kernel)};
    for (const Program& program : programs) program.launch({1}, counts);
    EXPECT_THAT(counts.download<int>(), testing::Each(2 * additions)) << "in a stream, " << starts_early;
  }
}

TEST_P(Gpu, ReportedOccupancyIsTheDrivers) {
  if (std::getenv("WAVESMITH_CUDA_TARGET") != nullptr)
    GTEST_SKIP() << "the driver knows nothing of an older target's limits";
  for (const int threads : {32, 96, 384, 1024}) {
    for (const int shared_bytes : {1024, 6273, 76800, 76801}) {
      const Builder b("k", target(), {.threads = threads});
      b.store(b.shared("bytes", u8, shared_bytes) + b.thread_id(), 1);
      const Kernel kernel = b.finish();
      EXPECT_EQ(device().compile(kernel).resources.value().blocks_per_unit * device().compute_units(),
                device().load(kernel).resident_blocks())
          << threads << " threads and " << shared_bytes << " bytes";
    }
  }
}

TEST_P(Gpu, RunsAnOlderTargetWithinItsLimits) {
  const Device older = Device::open(device().name() + ":sm_80");
  EXPECT_EQ(older.name(), device().name());
  EXPECT_EQ(older.target().name, "sm_80");
  EXPECT_LE(older.target().shared_bytes, Target::named("sm_80").shared_bytes);
  // The second is assembled for an A100, and the driver compiles its PTX for any later generation.
  for (const Target* built_for : {&older.target(), &Target::named("sm_80")}) {
    const Buffer out = older.allocate(i32, 256);
    older.load(rotation(*built_for)).launch({}, out);
    EXPECT_EQ(out.download<int>(), rotated());
  }
  EXPECT_INVALID(Device::open("cuda:gfx942"), "cannot run gfx942");
}

TEST_P(Gpu, OpensTheBundleOfAnOlderTarget) {
  const ScratchFolder folder;
  save_bundle(two_launches(rotation(Target::named("sm_80")), "1"), folder.path());
  const Buffer out = device().allocate(i32, 256);
  Bundle::open(device(), folder.path()).run({}, out);
  EXPECT_EQ(out.download<int>(), rotated());
}

WAVESMITH_TEST_ON(Gpu, "cuda");

class DriversCompiler : public OnDevice {
  EmptySearchPath hidden_;
};

TEST_P(DriversCompiler, ReportsResourcesEveryTimeAndItsCodeRuns) {
  // The second time, the driver could answer from its cache, which keeps no log.
  for (int time = 0; time < 2; ++time) {
    const CompiledKernel compiled = device().compile(rotation(target()));
    EXPECT_EQ(compiled.times.back().stage, "driver");
    EXPECT_GT(compiled.resources.value().registers, 0) << compiled.log;
    EXPECT_EQ(compiled.resources.value().blocks_per_unit, target().max_threads_per_unit / 256)
        << compiled.log;
  }
  const Buffer out = device().allocate(i32, 256);
  const Program program = device().load(rotation(target()));
  program.launch({}, out);
  EXPECT_EQ(out.download<int>(), rotated());
}

TEST_P(DriversCompiler, StillRefusesASerialisedWgmma) {
  WAVESMITH_SKIP_WITHOUT(wgmma);
  for (int time = 0; time < 2; ++time)
    EXPECT_INVALID(device().compile(serialised_wgmma()), "serialized", "allow_degraded");
  EXPECT_THAT(device().compile(serialised_wgmma(), {.allow_degraded = true}).warnings,
              testing::Contains(testing::HasSubstr("serialized")));
}

TEST_P(DriversCompiler, KeepsSetRegisters) {
  WAVESMITH_SKIP_WITHOUT(register_reallocation);
  const CompiledKernel compiled = device().compile(register_trade());
  EXPECT_THAT(compiled.warnings, testing::IsEmpty());
  EXPECT_EQ(compiled.resources.value().registers, 168) << compiled.log;
}

TEST_P(DriversCompiler, BlamesBadInlineAssemblyOnItsLine) {
  const Builder b("k", target());
  const SourceLocation line = here();
  inline_assembly(b, {.text = "frobnicate;"}, line);
  EXPECT_INVALID(device().compile(b.finish()), line.to_string(), "frobnicate");
}

WAVESMITH_TEST_ON(DriversCompiler, "cuda");

}  // namespace
}  // namespace wavesmith::test
