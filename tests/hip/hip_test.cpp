// The hip device against HIP's own header, and as a guest in a program that uses HIP itself. The stand-in has
// an unsupported chip, a gfx942 and a gfx950.
#include <set>

#include <hip/hip_runtime_api.h>
#include <sys/wait.h>
#include <unistd.h>

#include "builder/refusal.hpp"
#include "runtime/hip/driver.hpp"
#include "runtime/relay.hpp"
#include "wavesmith/kernels/gemm.hpp"
#include "wavesmith/runtime/vendor_blas.hpp"

namespace wavesmith {

// So that this program can make a Driver, and read its names.
void* hip::find_symbol(const char* /*name*/) { return nullptr; }

namespace test {
namespace {

using testing::Each;

[[maybe_unused]] const int status =
    setenv("HIP_STAND_IN_GPUS", "gfx908:sramecc+:xnack- gfx942:sramecc+:xnack- gfx950:sramecc+:xnack+", 1);

static_assert(sizeof(hip::Properties) == sizeof(hipDeviceProp_t));
static_assert(offsetof(hip::Properties, name) == offsetof(hipDeviceProp_t, name));
static_assert(offsetof(hip::Properties, compute_units) == offsetof(hipDeviceProp_t, multiProcessorCount));
static_assert(offsetof(hip::Properties, architecture) == offsetof(hipDeviceProp_t, gcnArchName));
static_assert(hip::error_no_device == hipErrorNoDevice && gpu::error_out_of_memory == hipErrorOutOfMemory);
static_assert(hip::attribute_chiplets == hipDeviceAttributeNumberOfXccs);
static_assert(gpu::stream_non_blocking == hipStreamNonBlocking);
static_assert(gpu::capture_mode_relaxed == hipStreamCaptureModeRelaxed);
static_assert(gpu::capture_status_none == hipStreamCaptureStatusNone &&
              gpu::capture_status_active == hipStreamCaptureStatusActive);
static_assert(gpu::user_object_no_destructor_sync == hipUserObjectNoDestructorSync &&
              gpu::graph_takes_user_object == hipGraphUserObjectMove);
static_assert(gpu::is_fault(hipErrorIllegalAddress) && gpu::is_fault(hipErrorLaunchTimeOut) &&
              gpu::is_fault(hipErrorAssert) && gpu::is_fault(hipErrorLaunchFailure));

// Whether a call passes the two alike. Our handles and addresses stand for any pointer, and ints for enums.
template <typename Ours, typename Theirs>
constexpr bool is_alike() {
  if constexpr (std::is_same_v<Ours, Theirs>) {
    return true;
  } else if constexpr (std::is_same_v<Ours, hip::Handle> || std::is_same_v<Ours, const void*>) {
    return std::is_pointer_v<Theirs>;
  } else if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
    return is_alike<std::remove_const_t<std::remove_pointer_t<Ours>>,
                    std::remove_const_t<std::remove_pointer_t<Theirs>>>();
  } else {
    return sizeof(Ours) == sizeof(Theirs) &&
           std::is_floating_point_v<Ours> == std::is_floating_point_v<Theirs>;
  }
}

TEST(HipHeader, DeclaresEveryFunctionAsWeDo) {
  const hip::Driver driver;
  std::set<std::string> checked;
  const auto check = [&]<typename... Ours, typename... Theirs>(const hip::Function<Ours...>& ours,
                                                               const char* name, hipError_t (*)(Theirs...)) {
    static_assert((is_alike<Ours, Theirs>() && ...));
    EXPECT_STREQ(ours.name(), name);
    checked.insert(name);
  };
#define CHECK(member, function) check(driver.member, #function, function)
  CHECK(take_last_error, hipGetLastError);
  CHECK(device_count, hipGetDeviceCount);
  CHECK(properties, hipGetDevicePropertiesR0600);
  CHECK(attribute, hipDeviceGetAttribute);
  CHECK(current_device, hipGetDevice);
  CHECK(set_device, hipSetDevice);
  CHECK(synchronize_context, hipDeviceSynchronize);
  check(driver.allocate, "hipMalloc", static_cast<hipError_t (*)(void**, size_t)>(hipMalloc));
  CHECK(free, hipFree);
  CHECK(memory_info, hipMemGetInfo);
  CHECK(copy_to_device, hipMemcpyHtoD);
  CHECK(copy_to_host, hipMemcpyDtoH);
  CHECK(fill, hipMemsetAsync);
  CHECK(create_stream, hipStreamCreateWithFlags);
  CHECK(destroy_stream, hipStreamDestroy);
  CHECK(synchronize_stream, hipStreamSynchronize);
  CHECK(create_event, hipEventCreateWithFlags);
  CHECK(destroy_event, hipEventDestroy);
  CHECK(record_event, hipEventRecord);
  CHECK(synchronize_event, hipEventSynchronize);
  CHECK(elapsed_milliseconds, hipEventElapsedTime);
  CHECK(exchange_capture_mode, hipThreadExchangeStreamCaptureMode);
  CHECK(begin_capture, hipStreamBeginCapture);
  CHECK(end_capture, hipStreamEndCapture);
  CHECK(instantiate_graph, hipGraphInstantiateWithFlags);
  CHECK(launch_graph, hipGraphLaunch);
  CHECK(destroy_graph, hipGraphDestroy);
  CHECK(destroy_graph_instance, hipGraphExecDestroy);
  CHECK(capture_info, hipStreamGetCaptureInfo_v2);
  CHECK(create_user_object, hipUserObjectCreate);
  CHECK(release_user_object, hipUserObjectRelease);
  CHECK(retain_user_object, hipGraphRetainUserObject);
  CHECK(load_module, hipModuleLoadData);
  CHECK(unload_module, hipModuleUnload);
  CHECK(find_function, hipModuleGetFunction);
  CHECK(launch, hipModuleLaunchKernel);
  EXPECT_EQ(checked.size(), sizeof(driver) / sizeof(driver.launch));
}

// Adds 1 to each of 64 numbers.
Kernel increment(const Target& target) {
  const Builder b("increment", target, {.threads = 64});
  const Value x = b.param("x", pointer_to(i32)) + b.thread_id();
  b.store(x, b.load(x) + 1);
  return b.finish();
}

int current_gpu() {
  int ordinal = -1;
  EXPECT_EQ(hipGetDevice(&ordinal), hipSuccess);
  return ordinal;
}

class Hip : public testing::Test {
 public:
  Hip() { EXPECT_EQ(hipSetDevice(0), hipSuccess); }
  ~Hip() override { EXPECT_EQ(hipGetLastError(), hipSuccess); }

  const Device device = Device::open("hip:2");
};

TEST_F(Hip, ListsItsChipsWithTheirFlags) {
  EXPECT_EQ(device.info().description, "Stand-in, gfx950:sramecc+:xnack+");
  EXPECT_EQ(device.target().name, "gfx950");
  EXPECT_EQ(device.compute_units(), 20);
  EXPECT_EQ(device.chiplets(), 4);
  EXPECT_EQ(Device::open("hip:1").chiplets(), 1);  // Inferred.
  EXPECT_FALSE(device.is_simulated());
  EXPECT_INVALID(Device::open("hip:0"), "gfx908:sramecc+:xnack-", "the supported chips are gfx942, gfx950");
  EXPECT_INVALID(Device::open("hip:2:gfx942"), "only their own chip's code");
  EXPECT_INVALID(Device::open("hip:3"), "no hip:3", "3 GPUs");
  EXPECT_INVALID(Device::open("hip", {.sim = {.check = true}}), "emu:gfx942");
}

TEST_F(Hip, WithNoOrdinalItTakesTheCurrentGpuOrTheFirstSupported) {
  EXPECT_EQ(Device::open("hip").name(), "hip:1");
  ASSERT_EQ(hipSetDevice(2), hipSuccess);
  EXPECT_EQ(Device::open("hip").name(), "hip:2");
}

TEST_F(Hip, TwoGpusWorkSideBySideAndLeaveTheCurrentOneAlone) {
  const Device other = Device::open("hip:1");
  for (const Device& each : {device, other}) {
    const Program program = each.load(increment(each.target()));
    const Buffer x = each.upload(std::vector(64, 5));
    const Stream stream = each.create_stream();
    stream.launch(stream.capture([&] { program.launch({.stream = stream}, x); }));
    EXPECT_THAT(x.download<int>(), Each(6));
    EXPECT_EQ(program.resident_blocks(), 20 * 32);
    EXPECT_INVALID(each.allocate(u8, 1LL << 50), "out of memory");
  }
  EXPECT_INVALID(device.load(increment(device.target())).launch({}, other.allocate(i32, 64)),
                 "another device");
  EXPECT_EQ(current_gpu(), 0);
}

TEST_F(Hip, AProgramMayBeDroppedWhileItsLaunchIsQueued) {
  const Buffer x = device.upload(std::vector(64, 5));
  device.load(increment(device.target())).launch({}, x);
  device.load(Builder("no_arguments", device.target()).finish()).launch({});
  EXPECT_THAT(x.download<int>(), Each(6));
}

TEST_F(Hip, TheCallersCaptureSurvivesLoadingAllocatingAndUnloading) {
  ASSERT_EQ(hipSetDevice(2), hipSuccess);
  hipStream_t stream = nullptr;
  void* memory = nullptr;
  ASSERT_EQ(hipStreamCreateWithFlags(&stream, hipStreamNonBlocking), hipSuccess);
  ASSERT_EQ(hipMalloc(&memory, 256), hipSuccess);
  const Builder chatty("chatty", device.target());
  chatty.printf("loading this allocates and clears a log\n");

  ASSERT_EQ(hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal), hipSuccess);
  const Program program = device.load(increment(device.target()));
  std::ignore = device.load(chatty.finish());
  const Buffer x = device.wrap(memory, i32, 64);
  device.wrap_stream(stream).fill(x, 1);
  program.launch({.stream = device.wrap_stream(stream)}, x);
  hipGraph_t graph = nullptr;
  ASSERT_EQ(hipStreamEndCapture(stream, &graph), hipSuccess);

  hipGraphExec_t instance = nullptr;
  ASSERT_EQ(hipGraphInstantiateWithFlags(&instance, graph, 0), hipSuccess);
  ASSERT_EQ(hipGraphLaunch(instance, stream), hipSuccess);
  EXPECT_THAT(x.download<int>(), Each(0x01010102));
  EXPECT_THAT((std::array{hipGraphExecDestroy(instance), hipGraphDestroy(graph), hipStreamDestroy(stream),
                          hipFree(memory)}),
              Each(hipSuccess));
}

TEST_F(Hip, ACapturedFillSetsExactlyItsBytesOnEachChip) {
  for (const Device& each : {device, Device::open("hip:1")}) {
    const Stream stream = each.create_stream();
    for (const auto& [first, count] : {std::pair(0, 16), {3, 5}, {5, 11}, {15, 4200}, {16, 33}}) {
      std::vector<std::uint8_t> expected(4300, 1);
      const Buffer memory = each.upload(expected);
      const Buffer part = memory.slice(first, count);
      stream.launch(stream.capture([&] { stream.fill(part, 0xC3); }));
      std::fill_n(expected.begin() + first, count, 0xC3);
      EXPECT_EQ(memory.download<std::uint8_t>(), expected) << count << " bytes from " << first;
    }
  }
}

TEST_F(Hip, ACapturedBundleOfFormat1ClearsTheCallersWorkspace) {
  const Device gfx942 = Device::open("hip:1");
  const Bundle bundle = Bundle::open(gfx942, WAVESMITH_FIXTURES "/format-1/gemm-gfx942");
  const Tensor ones = Tensor::dense(gfx942.upload(bf16, std::vector<double>(512 * 64, 1)), {512, 64});
  const Tensor c = Tensor::dense(gfx942.upload(std::vector<float>(64 * 64)), {64, 64});
  const std::array<Argument, 4> arguments = {ones.transposed(), ones, c, 1};
  const Buffer workspace = gfx942.allocate(u8, bundle.workspace_bytes(arguments));
  const Stream stream = gfx942.create_stream();
  stream.launch(stream.capture([&] { bundle.run({stream, workspace}, std::span(arguments)); }));
  EXPECT_THAT(c.buffer.values(), Each(512));
}

std::size_t free_bytes() {
  std::size_t free = 0;
  std::size_t total = 0;
  EXPECT_EQ(hipMemGetInfo(&free, &total), hipSuccess);
  return free;
}

TEST_F(Hip, TheCallersOwnGraphsEachKeepAWorkspaceUntilTheyAreDestroyed) {
  ASSERT_EQ(hipSetDevice(2), hipSuccess);
  const Bundle bundle(device, relay(device.target()));
  const std::array streams = {device.create_stream(), device.create_stream()};
  const auto handle = [&](int index) { return static_cast<hipStream_t>(streams.at(index).native_handle()); };
  const Buffer out = device.allocate(i32, 2);
  std::set<std::size_t> free_after_each_round;
  for (int round = 0; round < 5; ++round) {
    std::array<hipGraphExec_t, 2> instances{};
    for (int i = 0; i < 2; ++i) {
      hipGraph_t graph = nullptr;
      ASSERT_EQ(hipStreamBeginCapture(handle(0), hipStreamCaptureModeGlobal), hipSuccess);
      bundle.run({streams[0]}, out.slice(i, 1), round + i, 1);
      ASSERT_EQ(hipStreamEndCapture(handle(0), &graph), hipSuccess);
      ASSERT_EQ(hipGraphInstantiateWithFlags(&instances.at(i), graph, 0), hipSuccess);
      ASSERT_EQ(hipGraphDestroy(graph), hipSuccess);
    }
    for (int i = 0; i < 2; ++i) ASSERT_EQ(hipGraphLaunch(instances.at(i), handle(i)), hipSuccess);
    EXPECT_THAT(out.values(), testing::ElementsAre(round, round + 1));
    for (hipGraphExec_t instance : instances) ASSERT_EQ(hipGraphExecDestroy(instance), hipSuccess);
    free_after_each_round.insert(free_bytes());
  }
  EXPECT_EQ(free_after_each_round.size(), 1);
}

TEST_F(Hip, ABundleKeepsWorkspacesForOnlySoManyStreams) {
  ASSERT_EQ(hipSetDevice(2), hipSuccess);
  const Bundle bundle(device, relay(device.target()));
  const Buffer out = device.allocate(i32, 300);
  const std::size_t before = free_bytes();
  std::vector<Stream> streams;
  std::vector<int> expected;
  for (int i = 0; i < out.size(); ++i) {
    bundle.run({streams.emplace_back(device.create_stream())}, out.slice(i, 1), i, 4);
    expected.push_back(i);
  }
  EXPECT_EQ(out.download<int>(), expected);
  EXPECT_EQ(before - free_bytes(), 128 * 16);
}

TEST_F(Hip, KernelsThatPrintShareOneLog) {
  ASSERT_EQ(hipSetDevice(2), hipSuccess);
  std::string text;
  const Device printing = Device::open("hip:2", {.print = [&](std::string_view more) { text += more; }});
  const std::size_t before = free_bytes();
  for (int i = 0; i < 4; ++i) {
    const Builder b("speak", device.target(), {.threads = 1});
    b.printf(std::to_string(i) + ":%d ", {b.param("x", i32)});
    printing.load(b.finish()).launch({}, 10 * i);
    EXPECT_LT(before - free_bytes(), 17 << 20);
  }
  printing.synchronize();
  EXPECT_EQ(text, "0:0 1:10 2:20 3:30 ");
  EXPECT_EQ(free_bytes(), before);
}

TEST_F(Hip, AForkedChildGetsErrorsAndLeavesTheParentAlone) {
  const Program program = device.load(increment(device.target()));
  Buffer x = device.upload(std::vector(64, 5));
  const pid_t child = fork();
  if (child == 0) {
    EXPECT_INVALID(program.launch({}, x), "forked", "spawn");
    EXPECT_INVALID(x.values(), "forked");
    EXPECT_INVALID(Device::open("hip:2"), "forked");
    x = {};
    _exit(HasFailure() ? 1 : 0);
  }
  int child_status = -1;
  waitpid(child, &child_status, 0);
  EXPECT_EQ(child_status, 0);
  program.launch({}, x);
  EXPECT_THAT(x.download<int>(), Each(6));
}

TEST_F(Hip, HipBlasLtGetsEachLayoutAndType) {
  constexpr std::int64_t m = 3;
  constexpr std::int64_t n = 5;
  constexpr std::int64_t k = 7;
  const VendorBlas library(device, device.create_stream());
  EXPECT_EQ(library.name(), "hipBLASLt 1.12.3");
  const auto matrix = [&](Scalar element, std::int64_t rows, std::int64_t columns, char stored) {
    std::vector<double> values(rows * columns);
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<double>(i * 5 % 9) - 4;
    const Buffer buffer = device.upload(element, values);
    return stored == 't' ? Tensor::dense(buffer, {columns, rows}).transposed()
                         : Tensor::dense(buffer, {rows, columns});
  };
  for (const std::string_view layout : {"nn", "nt", "tn", "tt"}) {
    for (const Scalar element : {bf16, f16, e4m3, e4m3fnuz}) {
      const GemmArguments product{matrix(element, m, k, layout[0]), matrix(element, k, n, layout[1]),
                                  matrix(f32, m, n, 'n')};
      const auto at = [](const Tensor& x, std::int64_t row, std::int64_t column) {
        return x.buffer.values().at(row * x.strides[0] + column * x.strides[1]);
      };
      std::vector<double> wanted(m * n);
      for (std::int64_t i = 0; i < m * n * k; ++i)
        wanted[i / k] += at(product.a, i / k / n, i % k) * at(product.b, i % k, i / k % n);
      const std::vector<VendorBlas::Gemm> candidates =
          library.gemm_candidates(product.a, product.b, product.c);
      ASSERT_EQ(candidates.size(), 2);
      candidates.back()(product.a.buffer, product.b.buffer, product.c.buffer);
      EXPECT_EQ(product.c.buffer.values(), wanted) << layout << ", " << name_of(element);
    }
  }
  const GemmArguments unsupported{matrix(e5m2, m, k, 'n'), matrix(e5m2, k, n, 'n'), matrix(f32, m, n, 'n')};
  EXPECT_TRUE(library.gemm_candidates(unsupported.a, unsupported.b, unsupported.c).empty());
  EXPECT_THROW(std::ignore = library.gemm_candidates(unsupported.a, unsupported.a, unsupported.c), Error);
}

}  // namespace
}  // namespace test
}  // namespace wavesmith
