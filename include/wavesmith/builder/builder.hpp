#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "wavesmith/builder/value.hpp"
#include "wavesmith/ir/kernel.hpp"
#include "wavesmith/ir/memory_model.hpp"

namespace WAVESMITH_API wavesmith {

class TileVar;
struct TileArgument;

/// A tensor parameter as a kernel sees it. Extents and strides are i64 counts of elements, with the outermost
/// axis first.
struct TensorParam {
  Value data;
  std::vector<Value> extents;
  std::vector<Value> strides;
  TensorFormat format;  ///< With `contiguous_axis` and `alignment` made explicit.
};

struct AtomicOptions {
  Order order = Order::relaxed;
  Scope scope = Scope::device;
};

/// Records one kernel. C++ control flow runs during the recording, so a C++ loop is unrolled. `when`,
/// `for_range` and `while_loop` run on the device. A mistake throws at once, and names its source line. A
/// copy of a Builder is another handle to the same kernel.
class Builder {
 public:
  using Body = std::function<void()>;

  Builder(std::string_view name, const Target& target, KernelOptions options = {},
          SourceLocation where = here());

  [[nodiscard]] const Target& target() const;
  [[nodiscard]] const KernelOptions& options() const;

  /// Declares the next parameter: a number, or a global pointer, for which a launch passes a `Buffer`.
  Value param(std::string_view name, Type type, SourceLocation where = here()) const;
  /// Declares the next parameter, for which a launch passes a `Tensor`.
  TensorParam tensor_param(std::string_view name, TensorFormat format, SourceLocation where = here()) const;
  /// Declares an uninitialised array in the block's shared memory (LDS on AMD).
  Value shared(std::string_view name, Scalar element, std::int64_t count, int alignment = 16,
               SourceLocation where = here()) const;

  /// Makes a constant of `type` from a number, or passes on a value that already has that type. A scalar is
  /// broadcast to a vector.
  Value constant(Type type, const Operand& value) const;
  Var var(const Operand& initial) const;
  /// See tile/tile.hpp.
  TileVar var(const TileArgument& initial) const;

  // These are i32, except for `global_thread_id`, which is i64 and counts along x.
  Value thread_id(SourceLocation where = here()) const;
  Value lane_id(SourceLocation where = here()) const;
  /// The index of this thread's wave (warp) in the block. The compiler knows that it is uniform.
  Value wave_id(SourceLocation where = here()) const;
  Value block_id(int axis = 0, SourceLocation where = here()) const;
  Value grid_size(int axis = 0, SourceLocation where = here()) const;
  Value global_thread_id(SourceLocation where = here()) const;

  void when(const Operand& condition, const Body& then, const Body& otherwise = nullptr) const;
  /// Loops from `begin` while the index is below `end`. The index never wraps around. A constant step must be
  /// positive. A step that is negative on the device counts down while the index is above `end`, and the
  /// simulator reports a step of 0.
  void for_range(const Operand& begin, const Operand& end, const Operand& step,
                 const std::function<void(Value index)>& body) const;
  void for_range(const Operand& begin, const Operand& end,
                 const std::function<void(Value index)>& body) const;
  /// `condition` runs before each iteration, and the body may use the values that it creates.
  void while_loop(const std::function<Value()>& condition, const Body& body,
                  SourceLocation where = here()) const;

  /// A vector's address must be aligned to the largest power of two that divides its size, up to 16 bytes.
  Value load(const Operand& pointer, int length = 1) const;
  /// A masked load. Where `condition` is false, it returns zero and accesses no memory.
  Value load_if(const Operand& condition, const Operand& pointer, int length = 1) const;
  void store(const Operand& pointer, const Operand& value) const;
  void store_if(const Operand& condition, const Operand& pointer, const Operand& value) const;

  // Atomics work on 32 or 64 bits. An update returns the old value. A float add may flush subnormals to zero.
  // `atomic` also adds f16 and bf16. It takes a vector too, aligned as for `load`, each of whose elements is
  // atomic by itself.
  Value atomic_load(const Operand& pointer, AtomicOptions options = {}) const;
  void atomic_store(const Operand& pointer, const Operand& value, AtomicOptions options = {}) const;
  Value atomic(AtomicOp op, const Operand& pointer, const Operand& value, AtomicOptions options = {}) const;
  Value compare_exchange(const Operand& pointer, const Operand& expected, const Operand& desired,
                         AtomicOptions options = {}) const;
  void fence(Order order, Scope scope, SourceLocation where = here()) const;

  /// Waits for every wave of the block and orders their memory accesses, like `__syncthreads`. Each wave
  /// first waits for its own asynchronous copies, except for TMA copies, which complete on mbarriers.
  /// Barriers are matched by count, not by source line.
  void barrier(SourceLocation where = here()) const;
  /// Like `barrier`, but asynchronous copies stay in flight. On AMD it orders only shared memory.
  void barrier_keeping_copies(SourceLocation where = here()) const;
  /// Orders memory accesses among the lanes of one wave, like `__syncwarp`. All lanes must be active. Without
  /// it, even the lanes of one wave can race.
  void wave_barrier(SourceLocation where = here()) const;

  /// Like C's printf, with %d, %i, %u, %x, %e, %f and %g, and without length modifiers. The text appears at
  /// the next `Device::synchronize`. It compiles to plain stores into a log, because a call would make ptxas
  /// serialise wgmma.
  void printf(std::string_view format, const std::vector<Operand>& values = {},
              SourceLocation where = here()) const;

  /// An assertion about data on the device. If it fails, a `sim` device stops with the message, in which each
  /// `{}` stands for one of the integers. So does an `emu` device with the checker on. Compiled code omits
  /// it.
  void expect(const Operand& condition, std::string_view message,
              const std::vector<Operand>& integers = {}) const;

  /// Ends the recording.
  [[nodiscard]] Kernel finish(SourceLocation where = here()) const;

 private:
  friend class detail::Recorder;
  explicit Builder(std::shared_ptr<detail::Recorder> recorder) : recorder_(std::move(recorder)) {}

  std::shared_ptr<detail::Recorder> recorder_;
};

/// For authors of helper functions. While a SourceScope exists, operations and errors are attributed to the
/// line of the helper's caller, and the outermost scope wins. Pass `std::nullopt` around a callback into the
/// caller's code.
class SourceScope {
 public:
  SourceScope(const Builder& builder, std::optional<SourceLocation> caller);
  SourceScope(const SourceScope&) = delete;
  SourceScope& operator=(const SourceScope&) = delete;
  ~SourceScope();

  /// Throws an Error that names the caller's line.
  [[noreturn]] void fail(const std::string& message) const;

 private:
  Builder builder_;
  std::optional<SourceLocation> outer_;
};

}  // namespace wavesmith
