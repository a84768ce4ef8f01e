#pragma once

#include <cstdint>
#include <vector>

#include "wavesmith/builder/builder.hpp"

namespace WAVESMITH_API wavesmith {

/// Single instructions of sm_90a. The tile helpers derive their arguments; docs/hardware.md has their rules.
namespace hopper {

// Clusters and warpgroups.

Value cluster_rank(const Builder& b, SourceLocation where = here());
/// The same place in the shared memory of another block of the cluster.
Value map_to_rank(const Operand& shared_pointer, const Operand& rank);
/// Waits for every thread of the cluster, and orders their memory accesses.
void cluster_barrier(const Builder& b, SourceLocation where = here());
/// Barrier `id`, from 1 to 15, for `threads` threads. `arrive` counts toward it without waiting.
void named_barrier(const Builder& b, const Operand& id, int threads);
void named_barrier_arrive(const Builder& b, const Operand& id, int threads);
/// `setmaxnreg`: a warpgroup gives back registers, or waits for more. Once in a warpgroup.
void set_registers(const Builder& b, int count, SourceLocation where = here());

// Dependent launch, which hides a kernel's start behind the end of the one before it in the stream.

/// A kernel that has this anywhere may start early, so each wave must pass it before it touches global
/// memory.
void wait_for_previous_kernel(const Builder& b, SourceLocation where = here());
/// Once a thread of every block has called this, or the block has ended, the next kernel may start early.
void let_next_kernel_start(const Builder& b, SourceLocation where = here());

// mbarriers: u64s in shared memory, whose phase ends when all arrivals and all expected bytes have come.

void mbarrier_init(const Operand& barrier, int arrivals);
/// Makes this thread's `mbarrier_init`s visible to TMA and to the cluster. A barrier must follow.
void fence_mbarrier_init(const Builder& b, SourceLocation where = here());
/// One arrival for each active thread. The barrier may be another block's.
void mbarrier_arrive(const Operand& barrier, int expected_bytes = 0);
/// Waits for the end of the phase with this parity. On a fresh barrier, parity 1 passes at once.
void mbarrier_wait(const Operand& barrier, const Operand& parity);

// `cp.async`. Groups belong to the thread.

/// Copies 4, 8 or 16 bytes, or writes zeros where `valid` is false.
void copy_async(const Operand& shared_to, const Operand& global_from, int bytes, const Operand& valid = true);
void copy_commit(const Builder& b, SourceLocation where = here());
void copy_wait(const Builder& b, int groups_in_flight, SourceLocation where = here());

// TMA.

struct TensorMap {
  Value handle;
  std::vector<int> axes;  ///< The tensor's axes, as they nest in shared memory: the contiguous one first.
};

/// Each launch encodes the map from the tensor that it is given. `box` has a side for each of the tensor's
/// axes.
TensorMap tensor_map(const TensorParam& tensor, const std::vector<int>& box, int swizzle_bytes = 0,
                     SourceLocation where = here());
/// Fetches the map itself, which its first copy would otherwise wait for.
void tma_prefetch_map(const TensorMap& map, SourceLocation where = here());
/// Copies the box whose corner is at `coordinates`; what lies outside the tensor reads as zero. `multicast`
/// is an i32 with a bit for each rank that gets the box, and the bytes on its barrier, at the same addresses.
/// Only a constant may be 0, which means this block alone.
/// `evict_first` keeps data that is read once from pushing the rest out of L2.
void tma_load(const Operand& shared_to, const TensorMap& map, const std::vector<Operand>& coordinates,
              const Operand& barrier, const Operand& multicast = 0, bool evict_first = false);
/// What lies outside the tensor is dropped, but only in whole 16-byte units along the contiguous axis.
void tma_store(const Operand& shared_from, const TensorMap& map, const std::vector<Operand>& coordinates);
void tma_store_commit(const Builder& b, SourceLocation where = here());
/// Waits until this thread's earlier groups have read their shared memory.
void tma_store_wait(const Builder& b, int groups_in_flight, SourceLocation where = here());
/// Between a thread's ordinary writes to shared memory and the barrier after which TMA or wgmma reads them.
void fence_async_proxy(const Builder& b, SourceLocation where = here());

// `ldmatrix` and `stmatrix`: 1, 2 or 4 matrices of 8×8 16-bit elements. Lane 8i + r points at row r of matrix
// i.

Value load_matrices(const Operand& row, int count, bool transposed = false);
void store_matrices(const Operand& row, const Operand& fragments, bool transposed = false);

// wgmma: a warpgroup multiplies 64×K by K×N, where K is 32 bytes.

struct MatrixDescriptor {
  int swizzle_bytes = 128;
  int leading_bytes = 16;   ///< LBO
  int stride_bytes = 1024;  ///< SBO
};
Value matrix_descriptor(const Operand& shared_start, MatrixDescriptor fields);

struct WgmmaForm {
  Scalar input = bf16;
  bool a_transposed = false;  ///< M is contiguous, not K.
  bool b_transposed = false;  ///< N is contiguous, not K.
  bool overwrites = false;    ///< The result is A·B alone, whatever the sums held.
  bool tf32 = false;          ///< Needed for f32, of which wgmma reads only the top 10 mantissa bits.
};

/// Comes before the first wgmma, and after any other write to its registers. Use the values that it returns.
std::vector<Value> wgmma_fence(const Builder& b, const std::vector<Value>& registers,
                               SourceLocation where = here());
/// Starts sums + A·B. `a` is a descriptor or a fragment. Until a `wgmma_wait` has covered the result, it may
/// only go to another wgmma, and no later pass of a loop may compute its A or its first sums anew.
Value wgmma(const Operand& sums, const Operand& a, const Operand& b_descriptor, WgmmaForm form = {});
void wgmma_commit(const Builder& b, SourceLocation where = here());
std::vector<Value> wgmma_wait(const Builder& b, int groups_in_flight, const std::vector<Value>& sums = {},
                              SourceLocation where = here());

}  // namespace hopper
}  // namespace wavesmith
