// A libamdhip64 whose GPUs are emulators. HIP's own header declares every function here.
//
// It is as unforgiving as HIP allows: work runs only when something waits for it, handles work only on their
// own GPU, and a wait for the whole GPU spoils any capture. Streams take turns, kernel by kernel. As on ROCm
// 7.0, a captured hipMemsetAsync writes garbage. HIP_STAND_IN_GPUS lists its chips.
#include "hip/stand_in.hpp"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <deque>
#include <iostream>
#include <map>
#include <mutex>
#include <set>
#include <sstream>
#include <utility>

#include <elf.h>

namespace ws = wavesmith;
using Work = std::function<void()>;

// NOLINTBEGIN(readability-identifier-naming): the names are HIP's.
struct hipUserObject {
  std::shared_ptr<void> reference;
};
struct ihipGraph {
  std::vector<Work> steps;
  std::vector<std::shared_ptr<void>> user_objects;
};
struct hipGraphExec : ihipGraph {};
struct ihipStream_t {
  int gpu = 0;
  std::deque<Work> queued;
  std::unique_ptr<ihipGraph> captured;
  unsigned long long capture_id = 0;
  bool capture_spoiled = false;
};
struct ihipEvent_t {
  hipStream_t stream = nullptr;
  std::optional<std::chrono::steady_clock::time_point> time;
};
struct ihipModuleSymbol_t {
  int gpu;
  std::shared_ptr<ws::BinaryProgram> program;
};
struct ihipModule_t {
  std::span<const std::byte> image;
  std::deque<ihipModuleSymbol_t> functions;
};
// NOLINTEND(readability-identifier-naming)

namespace stand_in {
namespace {

struct Gpu {
  std::string architecture;
  std::optional<ws::Device> emulator;
  std::map<std::uint64_t, ws::Buffer> allocations;
  ihipStream_t null_stream;
  std::set<hipStream_t> streams = {&null_stream};
  bool faulted = false;
};

std::deque<Gpu>& gpus() {
  static auto* const all = [] {
    auto* found = new std::deque<Gpu>;
    const char* listed = std::getenv("HIP_STAND_IN_GPUS");
    std::istringstream words(listed != nullptr ? listed : "gfx942:sramecc+:xnack-");
    for (std::string word; words >> word;) {
      Gpu& gpu = found->emplace_back();
      gpu.architecture = word;
      gpu.null_stream.gpu = static_cast<int>(found->size()) - 1;
      if (word.starts_with("gfx90a") || word.starts_with("gfx942") || word.starts_with("gfx950"))
        gpu.emulator = ws::Device::open("emu:" + word.substr(0, 6));
    }
    return found;
  }();
  return *all;
}

constexpr std::size_t memory_bytes = 16ULL << 30;
std::recursive_mutex mutex;
thread_local int current = 0;
thread_local hipError_t last_error = hipSuccess;
thread_local hipStreamCaptureMode capture_mode = hipStreamCaptureModeGlobal;

Gpu& gpu() { return gpus().at(current); }

void require(bool condition, hipError_t error = hipErrorInvalidValue) {
  if (!condition) throw error;
}

hipError_t call(const Work& body) {
  const std::scoped_lock lock(mutex);
  try {
    require(!gpus().empty(), hipErrorNoDevice);
    body();
    return hipSuccess;
  } catch (hipError_t error) {
    return last_error = error;
  } catch (const std::exception& error) {
    std::cerr << "HIP stand-in: " << error.what() << '\n';
    return last_error = hipErrorInvalidValue;
  }
}

ihipStream_t& stream_of(hipStream_t stream) {
  require(stream == nullptr || gpu().streams.contains(stream), hipErrorInvalidResourceHandle);
  return stream != nullptr ? *stream : gpu().null_stream;
}

// Gives whether there was any work.
bool run_next(ihipStream_t& stream) {
  if (stream.queued.empty()) return false;
  try {
    stream.queued.front()();
  } catch (const std::exception& error) {
    std::cerr << "HIP stand-in: " << error.what() << '\n';
    gpu().faulted = true;
  }
  stream.queued.pop_front();
  return true;
}

void drain(ihipStream_t& stream) {
  while (run_next(stream)) {
  }
  require(!gpu().faulted, hipErrorLaunchFailure);
}

void drain_all() {
  for (bool any = true; std::exchange(any, false);) {
    for (hipStream_t stream : gpu().streams) any |= run_next(*stream);
  }
  require(!gpu().faulted, hipErrorLaunchFailure);
}

void spoil_captures() {
  bool any = false;
  for (hipStream_t stream : gpu().streams) any |= stream->capture_spoiled = stream->captured != nullptr;
  require(!any, hipErrorStreamCaptureUnsupported);
}

void spoil_captures_unless_relaxed() {
  if (capture_mode != hipStreamCaptureModeRelaxed) spoil_captures();
}

// The metadata's offsets are not public, but our kernels and clang's align each argument to its size.
std::vector<ws::BinaryArgument> unpack(const ws::BinaryProgram& program, std::span<const std::byte> bytes) {
  std::vector<ws::BinaryArgument> arguments;
  std::int64_t offset = 0;
  for (const ws::BinaryParameter& parameter : program.parameters()) {
    offset = ws::ceil_div(offset, parameter.bytes) * parameter.bytes;
    if (offset + parameter.bytes > std::ssize(bytes)) throw ws::Error("the arguments are cut short");
    const std::span value = bytes.subspan(offset, parameter.bytes);
    offset += parameter.bytes;
    if (parameter.is_pointer) {
      void* pointer = nullptr;
      std::memcpy(static_cast<void*>(&pointer), value.data(), sizeof(pointer));
      arguments.emplace_back(pointer != nullptr ? memory_at(pointer) : ws::Buffer());
    } else {
      arguments.emplace_back(std::vector(value.begin(), value.end()));
    }
  }
  return arguments;
}

}  // namespace

hipError_t enqueue(hipStream_t stream, Work work) {
  return call([&] {
    ihipStream_t& to = stream_of(stream);
    to.captured ? to.captured->steps.push_back(std::move(work)) : to.queued.push_back(std::move(work));
  });
}

ws::Buffer memory_at(const void* pointer) {
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  const auto after = gpu().allocations.upper_bound(address);
  if (after == gpu().allocations.begin()) throw ws::Error("the address is not this GPU's");
  const ws::Buffer& whole = std::prev(after)->second;
  const auto offset = static_cast<std::int64_t>(address - whole.address());
  return whole.slice(offset, whole.size() - offset);
}

}  // namespace stand_in

using namespace stand_in;

const char* hipGetErrorName(hipError_t error) {
  switch (error) {
    case hipErrorInvalidValue: return "hipErrorInvalidValue";
    case hipErrorInvalidResourceHandle: return "hipErrorInvalidResourceHandle";
    case hipErrorLaunchFailure: return "hipErrorLaunchFailure";
    default: return "hipErrorUnknown";
  }
}

hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }

hipError_t hipGetDeviceCount(int* count) {
  *count = 0;
  return call([&] { *count = static_cast<int>(gpus().size()); });
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int ordinal) {
  return call([&] {
    std::memset(properties, 0x55, sizeof(*properties));
    std::strcpy(properties->name, "Stand-in");
    std::strcpy(properties->gcnArchName, gpus().at(ordinal).architecture.substr(0, 255).c_str());
    properties->multiProcessorCount = 20;
  });
}

// A gfx942 answers as ROCm 6 does.
hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int ordinal) {
  return call([&] {
    require(
        attribute == hipDeviceAttributeNumberOfXccs && !gpus().at(ordinal).architecture.starts_with("gfx942"),
        hipErrorInvalidValue);
    *value = 4;
  });
}

hipError_t hipGetDevice(int* ordinal) {
  return call([&] { *ordinal = current; });
}

hipError_t hipSetDevice(int ordinal) {
  return call([&] {
    require(ordinal >= 0 && ordinal < std::ssize(gpus()), hipErrorInvalidDevice);
    current = ordinal;
  });
}

hipError_t hipDeviceSynchronize() {
  return call([] { spoil_captures(), drain_all(); });
}

hipError_t hipMalloc(void** pointer, size_t bytes) {
  return call([&] {
    spoil_captures_unless_relaxed();
    require(bytes <= memory_bytes, hipErrorOutOfMemory);
    const ws::Buffer buffer = gpu().emulator.value().allocate(ws::u8, static_cast<std::int64_t>(bytes));
    gpu().allocations[buffer.address()] = buffer;
    *pointer = std::bit_cast<void*>(buffer.address());
  });
}

hipError_t hipFree(void* pointer) {
  return call([&] {
    spoil_captures_unless_relaxed();
    drain_all();
    require(gpu().allocations.erase(reinterpret_cast<std::uintptr_t>(pointer)) == 1);
  });
}

hipError_t hipMemGetInfo(size_t* free, size_t* total) {
  return call([&] {
    *free = *total = memory_bytes;
    for (const auto& [address, buffer] : gpu().allocations) *free -= buffer.bytes();
  });
}

// ROCm 7 made the source const.
#if HIP_VERSION_MAJOR < 7
hipError_t hipMemcpyHtoD(hipDeviceptr_t to, void* from, size_t bytes) {
#else
hipError_t hipMemcpyHtoD(hipDeviceptr_t to, const void* from, size_t bytes) {
#endif
  return call([&] {
    spoil_captures(), drain(gpu().null_stream);
    memory_at(to).slice(0, bytes).write({static_cast<const std::byte*>(from), bytes});
  });
}

hipError_t hipMemcpyDtoH(void* to, hipDeviceptr_t from, size_t bytes) {
  return call([&] {
    spoil_captures(), drain(gpu().null_stream);
    memory_at(from).slice(0, bytes).read({static_cast<std::byte*>(to), bytes});
  });
}

hipError_t hipMemsetAsync(void* to, int value, size_t bytes, hipStream_t stream) {
  const std::scoped_lock lock(mutex);
  if (stream != nullptr && stream->captured) value = 0xA5;
  return enqueue(stream, [=] { gpu().emulator->wrap_stream().fill(memory_at(to).slice(0, bytes), value); });
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) {
  return call([&] {
    require(flags == hipStreamNonBlocking);
    gpu().streams.insert(*stream = new ihipStream_t{current});
  });
}

hipError_t hipStreamDestroy(hipStream_t stream) {
  return call([&] {
    const std::unique_ptr<ihipStream_t> owned(&stream_of(stream));
    gpu().streams.erase(stream);
    drain(*owned);
  });
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
  return call([&] {
    stream_of(stream).captured ? spoil_captures() : spoil_captures_unless_relaxed();
    drain(stream_of(stream));
  });
}

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) {
  return call([&] { require(flags == hipEventDefault), *event = new ihipEvent_t; });
}

hipError_t hipEventDestroy(hipEvent_t event) {
  return call([&] {
    const std::unique_ptr<ihipEvent_t> owned(event);
    drain(stream_of(event->stream));
  });
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  *event = {stream};
  return enqueue(stream, [event] { event->time = std::chrono::steady_clock::now(); });
}

hipError_t hipEventSynchronize(hipEvent_t event) { return hipStreamSynchronize(event->stream); }

hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t start, hipEvent_t stop) {
  return call([&] {
    require(start->time && stop->time, hipErrorNotReady);
    *milliseconds = std::chrono::duration<float, std::milli>(*stop->time - *start->time).count();
  });
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return hipSuccess;
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode /*mode*/) {
  return call([&] {
    require(stream != nullptr && !stream_of(stream).captured, hipErrorIllegalState);
    static unsigned long long captures = 0;
    stream->captured = std::make_unique<ihipGraph>();
    stream->capture_id = ++captures;
  });
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
  return call([&] {
    std::unique_ptr<ihipGraph> recorded = std::move(stream_of(stream).captured);
    require(recorded != nullptr, hipErrorIllegalState);
    require(!std::exchange(stream->capture_spoiled, false), hipErrorStreamCaptureInvalidated);
    *graph = recorded.release();
  });
}

hipError_t hipStreamGetCaptureInfo_v2(hipStream_t stream, hipStreamCaptureStatus* status,
                                      unsigned long long* id, hipGraph_t* graph,
                                      const hipGraphNode_t** dependencies, size_t* count) {
  return call([&] {
    require(dependencies == nullptr && count == nullptr);
    const ihipStream_t& asked = stream_of(stream);
    *status = asked.captured ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
    if (asked.capture_spoiled) *status = hipStreamCaptureStatusInvalidated;
    if (*status != hipStreamCaptureStatusActive) return;
    if (id != nullptr) *id = asked.capture_id;
    if (graph != nullptr) *graph = asked.captured.get();
  });
}

hipError_t hipUserObjectCreate(hipUserObject_t* object, void* pointer, hipHostFn_t destroy,
                               unsigned references, unsigned flags) {
  return call([&] {
    require(references == 1 && flags == hipUserObjectNoDestructorSync);
    *object = new hipUserObject{{pointer, destroy}};
  });
}

hipError_t hipUserObjectRelease(hipUserObject_t object, unsigned count) {
  return call([&] { require(count == 1), delete object; });
}

hipError_t hipGraphRetainUserObject(hipGraph_t graph, hipUserObject_t object, unsigned count,
                                    unsigned flags) {
  return call([&] {
    require(count == 1 && flags == hipGraphUserObjectMove);
    graph->user_objects.push_back(std::unique_ptr<hipUserObject>(object)->reference);
  });
}

hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* instance, hipGraph_t graph,
                                        unsigned long long flags) {
  return call([&] { require(flags == 0), *instance = new hipGraphExec{*graph}; });
}

hipError_t hipGraphLaunch(hipGraphExec_t instance, hipStream_t stream) {
  return call([&] {
    for (const Work& step : instance->steps) {
      const hipError_t error = enqueue(stream, [step, kept = instance->user_objects] { step(); });
      require(error == hipSuccess, error);
    }
  });
}

hipError_t hipGraphDestroy(hipGraph_t graph) {
  return call([&] { delete graph; });
}

hipError_t hipGraphExecDestroy(hipGraphExec_t instance) {
  return call([&] { delete instance; });
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  return call([&] {
    spoil_captures_unless_relaxed();
    Elf64_Ehdr header;
    std::memcpy(&header, image, sizeof(header));
    *module = new ihipModule_t{
        {static_cast<const std::byte*>(image), header.e_shoff + header.e_shnum * sizeof(Elf64_Shdr)}};
  });
}

hipError_t hipModuleUnload(hipModule_t module) {
  return call([&] { spoil_captures_unless_relaxed(), delete module; });
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  return call([&] {
    const ws::BinaryProgram program = gpu().emulator.value().load_binary(module->image, name);
    module->functions.push_back({current, std::make_shared<ws::BinaryProgram>(program)});
    *function = &module->functions.back();
  });
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                 unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                                 hipStream_t stream, void** parameters, void** extra) {
  std::vector<std::byte> bytes;
  const hipError_t error = call([&] {
    require(function->gpu == current, hipErrorInvalidDevice);
    require(parameters == nullptr && std::min({grid_x, grid_y, grid_z}) > 0);
    require(function->program->parameters().empty() == (extra == nullptr));
    if (extra == nullptr) return;
    require(extra[0] == HIP_LAUNCH_PARAM_BUFFER_POINTER && extra[2] == HIP_LAUNCH_PARAM_BUFFER_SIZE &&
            extra[4] == HIP_LAUNCH_PARAM_END);
    const auto* start = static_cast<const std::byte*>(extra[1]);
    bytes.assign(start, start + *static_cast<const size_t*>(extra[3]));
  });
  if (error != hipSuccess) return error;
  return enqueue(stream, [=, loaded = std::weak_ptr(function->program)] {
    const auto program = loaded.lock();
    if (!program) throw ws::Error("a module was unloaded before its kernel ran");
    program->launch({{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes},
                    unpack(*program, bytes));
  });
}
