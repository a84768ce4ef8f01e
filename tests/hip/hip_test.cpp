// The hip device against HIP's own header, and as a guest in a program that uses HIP itself. The stand-in has
// an unsupported chip, a gfx942 and a gfx950.
#include <set>

#include <hip/hip_runtime_api.h>

#include "bench/blaslt.hpp"
#include "builder/refusal.hpp"
#include "runtime/hip/driver.hpp"

namespace wavesmith {

// So that this program can make a Driver, and read its names.
void* hip::find_symbol(const char* /*name*/) { return nullptr; }

namespace test {
namespace {

using testing::Each;

[[maybe_unused]] const int status =
    setenv("HIP_STAND_IN_GPUS", "gfx90a:sramecc+:xnack- gfx942:sramecc+:xnack- gfx950:sramecc+:xnack+", 1);

static_assert(sizeof(hip::Properties) == sizeof(hipDeviceProp_t));
static_assert(offsetof(hip::Properties, name) == offsetof(hipDeviceProp_t, name));
static_assert(offsetof(hip::Properties, compute_units) == offsetof(hipDeviceProp_t, multiProcessorCount));
static_assert(offsetof(hip::Properties, architecture) == offsetof(hipDeviceProp_t, gcnArchName));
static_assert(hip::error_no_device == hipErrorNoDevice && gpu::error_out_of_memory == hipErrorOutOfMemory);
static_assert(gpu::stream_non_blocking == hipStreamNonBlocking);
static_assert(gpu::capture_mode_relaxed == hipStreamCaptureModeRelaxed);
static_assert(gpu::is_fault(hipErrorIllegalAddress) && gpu::is_fault(hipErrorLaunchTimeOut) &&
              gpu::is_fault(hipErrorAssert) && gpu::is_fault(hipErrorLaunchFailure));

// Whether a call passes the two alike. Our handles and addresses stand for any pointer, and ints for enums.
template <typename Ours, typename Theirs>
constexpr bool is_alike() {
  if constexpr (std::is_same_v<Ours, hip::Handle> || std::is_same_v<Ours, const void*>) {
    return std::is_pointer_v<Theirs>;
  } else if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
    return is_alike<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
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
  EXPECT_FALSE(device.is_simulated());
  EXPECT_INVALID(Device::open("hip:0"), "gfx90a:sramecc+:xnack-", "only gfx942 and gfx950");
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

TEST_F(Hip, HipBlasLtGetsEachLayoutAndType) {
  constexpr std::int64_t m = 3;
  constexpr std::int64_t n = 5;
  constexpr std::int64_t k = 7;
  const cli::BlasLt library(device, device.create_stream());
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
      const std::vector<cli::Multiply> candidates = library.candidates(product, layout);
      ASSERT_EQ(candidates.size(), 2);
      candidates.back()(product);
      EXPECT_EQ(product.c.buffer.values(), wanted) << layout << ", " << name_of(element);
    }
  }
  const GemmArguments unsupported{matrix(e5m2, m, k, 'n'), matrix(e5m2, k, n, 'n'), matrix(f32, m, n, 'n')};
  EXPECT_TRUE(library.candidates(unsupported, "nn").empty());
}

}  // namespace
}  // namespace test
}  // namespace wavesmith
