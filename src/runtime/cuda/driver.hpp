#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "runtime/gpu/driver_function.hpp"

// The part of the CUDA driver's API that we use, declared here so that building needs no toolkit. The names
// of symbols and the values of constants are those of cuda.h 12.0 and later.
namespace wavesmith::cuda {

using gpu::Address;
using gpu::Handle;
using gpu::Result;

inline constexpr Result error_context_is_destroyed = 709;
inline constexpr int pointer_allocation_id = 7;  // CU_POINTER_ATTRIBUTE_BUFFER_ID
inline constexpr int attribute_multiprocessor_count = 16;
inline constexpr int attribute_memory_kilohertz = 36;
inline constexpr int attribute_memory_bus_bits = 37;
inline constexpr int attribute_threads_per_multiprocessor = 39;
inline constexpr int attribute_capability_major = 75;
inline constexpr int attribute_capability_minor = 76;
inline constexpr int attribute_most_shared_bytes = 97;  // Of a block that asks for them.
inline constexpr int attribute_blocks_per_multiprocessor = 106;
inline constexpr int function_max_dynamic_shared_bytes = 8;
inline constexpr int jit_info_log = 3;
inline constexpr int jit_info_log_bytes = 4;
inline constexpr int jit_error_log = 5;
inline constexpr int jit_error_log_bytes = 6;
inline constexpr int jit_log_verbose = 12;

inline constexpr int launch_may_start_early = 6;  // CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION

struct LaunchAttribute {
  int id;
  alignas(8) std::array<int, 16> value;
};

// The fields that a launch and a graph's node have alike.
struct LaunchShape {
  std::array<unsigned, 3> blocks;
  std::array<unsigned, 3> threads;
  unsigned shared_bytes;
};

struct LaunchConfig {
  LaunchShape shape;
  Handle stream = nullptr;
  const LaunchAttribute* attributes = nullptr;
  unsigned attribute_count = 0;
};

// CUDA_KERNEL_NODE_PARAMS_v2
struct KernelNode {
  Handle function;
  LaunchShape shape;
  void** arguments;
  std::array<void*, 3> unused = {};
};

// CUgraphEdgeData. By default a node waits for the whole of the other.
struct GraphEdge {
  std::uint8_t from_port = 0;
  std::uint8_t to_port = 0;
  std::uint8_t type = 0;
  std::array<std::uint8_t, 5> reserved = {};
};
inline constexpr GraphEdge edge_that_starts_early = {.from_port = 1, .type = 1};  // Both are "programmatic".

// Finds a symbol of libcuda, or throws an Error that says why the driver cannot be used.
void* find_symbol(const char* name);
[[noreturn]] void fail_with(Result result, std::string_view call);

template <typename... Parameters>
using Function = gpu::DriverFunction<find_symbol, fail_with, Parameters...>;

struct Driver {
  Function<unsigned> init = "cuInit";
  Function<int*> version = "cuDriverGetVersion";
  Function<int*> device_count = "cuDeviceGetCount";
  Function<int*, int> device_at = "cuDeviceGet";
  Function<char*, int, int> device_name = "cuDeviceGetName";
  Function<int*, int, int> device_attribute = "cuDeviceGetAttribute";

  Function<Handle*> current_context = "cuCtxGetCurrent";
  Function<Handle, unsigned long long*> context_id = "cuCtxGetId";
  Function<int*> current_device = "cuCtxGetDevice";
  Function<Handle*, int> retain_primary_context = "cuDevicePrimaryCtxRetain";
  Function<int> release_primary_context = "cuDevicePrimaryCtxRelease_v2";
  Function<Handle> push_context = "cuCtxPushCurrent_v2";
  Function<Handle*> pop_context = "cuCtxPopCurrent_v2";
  Function<> synchronize_context = "cuCtxSynchronize";

  Function<Address*, std::size_t> allocate = "cuMemAlloc_v2";
  Function<Address> free = "cuMemFree_v2";
  Function<void*, int, Address> pointer_attribute = "cuPointerGetAttribute";
  Function<std::size_t*, std::size_t*> memory_info = "cuMemGetInfo_v2";
  Function<Address, const void*, std::size_t> copy_to_device = "cuMemcpyHtoD_v2";
  Function<void*, Address, std::size_t> copy_to_host = "cuMemcpyDtoH_v2";
  Function<Address, unsigned char, std::size_t, Handle> fill = "cuMemsetD8Async";

  Function<Handle*, unsigned> create_stream = "cuStreamCreate";
  Function<Handle> destroy_stream = "cuStreamDestroy_v2";
  Function<Handle, unsigned long long*> stream_id = "cuStreamGetId";
  Function<Handle, Handle*> context_of_stream = "cuStreamGetCtx";
  Function<Handle> synchronize_stream = "cuStreamSynchronize";
  Function<Handle*, unsigned> create_event = "cuEventCreate";
  Function<Handle> destroy_event = "cuEventDestroy_v2";
  Function<Handle, Handle> record_event = "cuEventRecord";
  Function<Handle> synchronize_event = "cuEventSynchronize";
  Function<float*, Handle, Handle> elapsed_milliseconds = "cuEventElapsedTime";

  Function<int*> exchange_capture_mode = "cuThreadExchangeStreamCaptureMode";
  Function<Handle, int> begin_capture = "cuStreamBeginCapture_v2";
  Function<Handle, Handle*> end_capture = "cuStreamEndCapture";
  Function<Handle*, Handle, unsigned long long> instantiate_graph = "cuGraphInstantiateWithFlags";
  Function<Handle, Handle> launch_graph = "cuGraphLaunch";
  Function<Handle> destroy_graph = "cuGraphDestroy";
  Function<Handle> destroy_graph_instance = "cuGraphExecDestroy";
  // The stream; its status, the capture's id and its graph; the nodes that the next will depend on.
  Function<Handle, int*, unsigned long long*, Handle*, const Handle**, std::size_t*> capture_info =
      "cuStreamGetCaptureInfo_v2";
  Function<Handle*, void*, void (*)(void*), unsigned, unsigned> create_user_object = "cuUserObjectCreate";
  Function<Handle, unsigned> release_user_object = "cuUserObjectRelease";
  Function<Handle, Handle, unsigned, unsigned> retain_user_object = "cuGraphRetainUserObject";

  // The library, the code; the keys, the values and the count of the compiler's options, then of the
  // loader's.
  Function<Handle*, const void*, int*, void**, unsigned, int*, void**, unsigned> load_library =
      "cuLibraryLoadData";
  Function<Handle> unload_library = "cuLibraryUnload";
  Function<Handle*, Handle, const char*> find_kernel = "cuLibraryGetKernel";
  Function<Handle*, Handle> function_of_kernel = "cuKernelGetFunction";
  Function<int, int, Handle, int> set_kernel_attribute = "cuKernelSetAttribute";
  Function<int*, Handle, int, std::size_t> blocks_per_multiprocessor =
      "cuOccupancyMaxActiveBlocksPerMultiprocessor";
  Function<int*, Handle, const LaunchConfig*> resident_clusters = "cuOccupancyMaxActiveClusters";
  Function<const LaunchConfig*, Handle, void**, void**> launch = "cuLaunchKernelEx";
  // The map, the data type, the rank, the base; extents, strides, box and element steps; then interleaving,
  // swizzle, L2 promotion and the fill for what is out of range.
  Function<void*, int, unsigned, Address, const std::uint64_t*, const std::uint64_t*, const std::uint32_t*,
           const std::uint32_t*, int, int, int, int>
      encode_tensor_map = "cuTensorMapEncodeTiled";
  // In place of the box: the lower and the upper corner, the channels and the pixels.
  Function<void*, int, unsigned, Address, const std::uint64_t*, const std::uint64_t*, const int*, const int*,
           std::uint32_t, std::uint32_t, const std::uint32_t*, int, int, int, int>
      encode_im2col_map = "cuTensorMapEncodeIm2col";
  Function<void*, Address> rebase_tensor_map = "cuTensorMapReplaceAddress";
};

// Opens and initialises the driver on first use.
const Driver& driver();

// For graphs that are built node by node.
struct GraphDriver {
  Function<Handle*, unsigned> create = "cuGraphCreate";
  Function<Handle*, Handle, const Handle*, std::size_t, const KernelNode*> add_kernel =
      "cuGraphAddKernelNode_v2";
  Function<Handle, const Handle*, const Handle*, const GraphEdge*, std::size_t> add_edges =
      "cuGraphAddDependencies_v2";
  Function<Handle, Handle*, GraphEdge*, std::size_t*> edges_into = "cuGraphNodeGetDependencies_v2";
  Function<Handle, Handle, const KernelNode*> update_kernel = "cuGraphExecKernelNodeSetParams_v2";
};

// Null before CUDA 12.3, whose graphs cannot start a kernel early.
const GraphDriver* graph_driver();

struct GreenDriver {
  Function<Handle, Handle*> green_context_of_stream = "cuStreamGetGreenCtx";
};

// Null before CUDA 12.4, which has no green contexts.
const GreenDriver* green_driver();

}  // namespace wavesmith::cuda
