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

/// A tensor parameter inside a kernel. Extents and strides are i64 elements, outermost axis first.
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

/// Records one kernel. C++ control flow runs now, so a C++ loop unrolls; `when`, `for_range` and `while_loop`
/// run on the device. A mistake throws at once, naming its line. A copy is another handle to the same kernel.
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
  /// An array in the block's shared memory. It starts with no defined content.
  Value shared(std::string_view name, Scalar element, std::int64_t count, int alignment = 16,
               SourceLocation where = here()) const;

  /// A number as `type`, or a value that has that type already. A scalar fills a vector.
  Value constant(Type type, const Operand& value) const;
  Var var(const Operand& initial) const;
  /// See tile/tile.hpp.
  TileVar var(const TileArgument& initial) const;

  // These are i32, but for `global_thread_id`, which is i64 and runs along x.
  Value thread_id(SourceLocation where = here()) const;
  Value lane_id(SourceLocation where = here()) const;
  /// Known to the compiler to be the same throughout a wave.
  Value wave_id(SourceLocation where = here()) const;
  Value block_id(int axis = 0, SourceLocation where = here()) const;
  Value grid_size(int axis = 0, SourceLocation where = here()) const;
  Value global_thread_id(SourceLocation where = here()) const;

  void when(const Operand& condition, const Body& then, const Body& otherwise = nullptr) const;
  /// Counts from `begin` while below `end`, and never wraps. A constant step must be positive. One that turns
  /// out negative on the device counts down while above `end`, and the simulator reports one of 0.
  void for_range(const Operand& begin, const Operand& end, const Operand& step,
                 const std::function<void(Value index)>& body) const;
  void for_range(const Operand& begin, const Operand& end,
                 const std::function<void(Value index)>& body) const;
  /// `condition` runs before each pass. The body may use the values that it made.
  void while_loop(const std::function<Value()>& condition, const Body& body,
                  SourceLocation where = here()) const;

  /// A vector's address must be aligned to the largest power of two in its size, up to 16 bytes.
  Value load(const Operand& pointer, int length = 1) const;
  /// Gives zero, and touches no memory, where `condition` is false.
  Value load_if(const Operand& condition, const Operand& pointer, int length = 1) const;
  void store(const Operand& pointer, const Operand& value) const;
  void store_if(const Operand& condition, const Operand& pointer, const Operand& value) const;

  // On 32 or 64 bits. Updates give the old value. A float add may treat subnormals as zero. `atomic` also
  // adds f16 and bf16, and takes a vector, aligned as for `load`, each of whose elements is atomic by itself.
  Value atomic_load(const Operand& pointer, AtomicOptions options = {}) const;
  void atomic_store(const Operand& pointer, const Operand& value, AtomicOptions options = {}) const;
  Value atomic(AtomicOp op, const Operand& pointer, const Operand& value, AtomicOptions options = {}) const;
  Value compare_exchange(const Operand& pointer, const Operand& expected, const Operand& desired,
                         AtomicOptions options = {}) const;
  void fence(Order order, Scope scope, SourceLocation where = here()) const;

  /// Waits for every wave of the block, and orders their memory accesses. Each wave first waits for its own
  /// asynchronous copies, except those of TMA, which finish on mbarriers. Barriers pair up by count, not by
  /// line.
  void barrier(SourceLocation where = here()) const;
  /// The same, but asynchronous copies stay in flight. On AMD it orders shared memory alone.
  void barrier_keeping_copies(SourceLocation where = here()) const;
  /// Orders memory among the lanes of one wave, all of which must be active. Without it, even they may race.
  void wave_barrier(SourceLocation where = here()) const;

  /// As in C, with %d, %i, %u, %x, %e, %f and %g and no length modifiers. The text appears at the next
  /// `Device::synchronize`. It is plain stores to a log, so it disturbs no wgmma as a call would.
  void printf(std::string_view format, const std::vector<Operand>& values = {},
              SourceLocation where = here()) const;

  /// States a rule about data that only the device sees. Where it is broken, a `sim` device stops with the
  /// message, in which each `{}` stands for one of the integers. So does an `emu` device whose checker is on.
  /// Compiled code leaves it out.
  void expect(const Operand& condition, std::string_view message,
              const std::vector<Operand>& integers = {}) const;

  /// Ends the recording.
  [[nodiscard]] Kernel finish(SourceLocation where = here()) const;

 private:
  friend class detail::Recorder;
  explicit Builder(std::shared_ptr<detail::Recorder> recorder) : recorder_(std::move(recorder)) {}

  std::shared_ptr<detail::Recorder> recorder_;
};

/// For authors of helpers. While one of these lives, operations and errors carry the line of the helper's
/// caller; the outermost one wins. Pass `std::nullopt` around a call back into the caller's code.
class SourceScope {
 public:
  SourceScope(const Builder& builder, std::optional<SourceLocation> caller);
  SourceScope(const SourceScope&) = delete;
  SourceScope& operator=(const SourceScope&) = delete;
  ~SourceScope();

  /// Throws an Error at the line that the scope stands for.
  [[noreturn]] void fail(const std::string& message) const;

 private:
  Builder builder_;
  std::optional<SourceLocation> outer_;
};

}  // namespace wavesmith
