#pragma once

#include <cstdint>
#include <vector>

#include "wavesmith/builder/builder.hpp"

namespace WAVESMITH_API wavesmith {

/// Single instructions of NVIDIA's chips. The tile helpers derive their arguments; docs/hardware.md has their
/// rules.
namespace hopper {

// Thread block clusters and warp specialization.

Value cluster_rank(const Builder& b, SourceLocation where = here());
/// Maps a pointer to the same offset in the shared memory of another block of the cluster (`mapa`).
Value map_to_rank(const Operand& shared_pointer, const Operand& rank);
/// Waits for every thread of the cluster, and orders their memory accesses.
void cluster_barrier(const Builder& b, SourceLocation where = here());
/// Named barrier `id`, from 1 to 15, for `threads` threads. `named_barrier_arrive` counts toward it without
/// waiting.
void named_barrier(const Builder& b, const Operand& id, int threads);
void named_barrier_arrive(const Builder& b, const Operand& id, int threads);
/// `setmaxnreg`: the warpgroup releases registers, or waits to acquire more. Each warpgroup may call it once.
void set_registers(const Builder& b, int count, SourceLocation where = here());

// Programmatic dependent launch (PDL), which overlaps a kernel's start with the end of the previous kernel in
// its stream.

/// A kernel that contains this call may start early, so each wave must make the call before it accesses
/// global memory.
void wait_for_previous_kernel(const Builder& b, SourceLocation where = here());
/// The next kernel may start early once every block has either called this from some thread or exited.
void let_next_kernel_start(const Builder& b, SourceLocation where = here());

// An mbarrier is a u64 in shared memory. Its phase ends when all arrivals and all expected bytes have come.

void mbarrier_init(const Operand& barrier, int arrivals);
/// Makes this thread's `mbarrier_init`s visible to TMA and to the cluster. A barrier must follow.
void fence_mbarrier_init(const Builder& b, SourceLocation where = here());
/// Counts one arrival for each active thread. The barrier may belong to another block of the cluster.
void mbarrier_arrive(const Operand& barrier, int expected_bytes = 0);
/// Waits for the end of the phase with this parity. On a fresh barrier, parity 1 passes at once.
void mbarrier_wait(const Operand& barrier, const Operand& parity);

// `cp.async`. Each thread has its own commit groups.

/// Copies 4, 8 or 16 bytes, or writes zeros where `valid` is false. `evict_first` keeps data that is read
/// only once from evicting other data from L2.
void copy_async(const Operand& shared_to, const Operand& global_from, int bytes, const Operand& valid = true,
                bool evict_first = false);
void copy_commit(const Builder& b, SourceLocation where = here());
void copy_wait(const Builder& b, int groups_in_flight, SourceLocation where = here());
/// Holds back the end of the barrier's phase until this warp's copies have landed. The whole warp calls it,
/// before an arrival that the phase needs. A thread that has waited for the phase needs `fence_async_proxy`
/// before wgmma reads the copies.
void mbarrier_await_copies(const Operand& barrier);

// TMA.

struct TensorMap {
  Value handle;
  /// The tensor's axes in the order in which they nest in shared memory, with the contiguous one first.
  std::vector<int> axes;
};

/// Declares a TMA descriptor, which each launch encodes from its tensor argument. `box` has a size for each
/// of the tensor's axes.
TensorMap tensor_map(const TensorParam& tensor, const std::vector<int>& box, int swizzle_bytes = 0,
                     SourceLocation where = here());
/// Prefetches the descriptor, so that the first copy does not have to wait for it.
void tma_prefetch_map(const TensorMap& map, SourceLocation where = here());
/// Loads the box that starts at `coordinates`. Elements outside the tensor read as zero. `multicast` is an
/// i32 mask of the cluster's ranks that receive the box. Each of them gets the data, and the byte count on
/// its mbarrier, at the same shared addresses. A mask of 0 means this block alone, and must be a constant.
/// `evict_first` keeps data that is read only once from evicting other data from L2.
void tma_load(const Operand& shared_to, const TensorMap& map, const std::vector<Operand>& coordinates,
              const Operand& barrier, const Operand& multicast = 0, bool evict_first = false);
/// Elements outside the tensor are not written, except that the contiguous axis is written in whole 16-byte
/// units.
void tma_store(const Operand& shared_from, const TensorMap& map, const std::vector<Operand>& coordinates);
void tma_store_commit(const Builder& b, SourceLocation where = here());
/// Waits until this thread's earlier groups of TMA stores have finished reading shared memory.
void tma_store_wait(const Builder& b, int groups_in_flight, SourceLocation where = here());
/// The async proxy fence. A thread needs it after ordinary writes to shared memory, and before the barrier
/// after which TMA or wgmma reads them.
void fence_async_proxy(const Builder& b, SourceLocation where = here());

// `ldmatrix` and `stmatrix`: 1, 2 or 4 matrices of 8×8 16-bit elements. Lane 8i + r points at row r of matrix
// i.

Value load_matrices(const Operand& row, int count, bool transposed = false);
void store_matrices(const Operand& row, const Operand& fragments, bool transposed = false);

// In a wgmma, a warpgroup multiplies a 64×K matrix by a K×N matrix, where K spans 32 bytes.

struct MatrixDescriptor {
  int swizzle_bytes = 128;
  int leading_bytes = 16;   ///< The leading byte offset (LBO).
  int stride_bytes = 1024;  ///< The stride byte offset (SBO).
};
Value matrix_descriptor(const Operand& shared_start, MatrixDescriptor fields);

struct WgmmaForm {
  Scalar input = bf16;
  bool a_transposed = false;  ///< M is contiguous, not K.
  bool b_transposed = false;  ///< N is contiguous, not K.
  bool overwrites = false;    ///< The result is A·B alone, whatever the accumulator held.
  bool tf32 = false;          ///< Needed for f32, of which wgmma reads only the top 10 mantissa bits.
};

/// Must come before the first wgmma, and after any other write to its registers. Use the values that it
/// returns.
std::vector<Value> wgmma_fence(const Builder& b, const std::vector<Value>& registers,
                               SourceLocation where = here());
/// Starts adding A·B to the accumulator `sums`. `a` is a descriptor or a register fragment. Until a
/// `wgmma_wait` has covered the result, only another wgmma may use it, and no later loop iteration may
/// recompute its A or its initial accumulator.
Value wgmma(const Operand& sums, const Operand& a, const Operand& b_descriptor, WgmmaForm form = {});
void wgmma_commit(const Builder& b, SourceLocation where = here());
std::vector<Value> wgmma_wait(const Builder& b, int groups_in_flight, const std::vector<Value>& sums = {},
                              SourceLocation where = here());

}  // namespace hopper
}  // namespace wavesmith
