#pragma once

#include <cmath>
#include <limits>
#include <map>

#include "sim/emulator/wave.hpp"
#include "support/bits.hpp"

// A vector instruction is a function of one lane, whose C++ types say how wide its operands are and how their
// bits are read. vector.cpp adds everything that encodings add: modifiers, selects, packing and DPP.
namespace wavesmith::sim::emu {

// What a function may take first, if it needs more than its sources.
struct Lane {
  int index = 0;
  bool flag = false;  // Its bit of a mask that the instruction reads or writes.
  bool clamps = false;
  U8 truth_table = 0;
  Mode mode;
  Chip chip = Chip::gfx942;
  std::array<U64, 3> sources{};
};

// An f16. It computes in double, which has more than twice its precision, so rounding twice is harmless.
struct Half {
  Half(double number) : value(number) {}
  operator double() const { return value; }
  static double decode(U64 bits);
  static U16 encode(double number, Mode mode);

  double value;
};

// Two 16-bit floats in a register.
template <Scalar format>
struct Pair {
  U32 bits;
  [[nodiscard]] float operator[](int half) const {
    const U32 code = (bits >> (16 * half)) & 0xFFFF;
    return format == bf16 ? as_float(code << 16) : static_cast<float>(Half::decode(code));
  }
};

// A result before it is cut to T: it wraps, or with `clamp` saturates.
template <typename T>
struct Exact {
  I64 value;
};

struct Format {
  Scalar scalar = u32;  // For constants.
  int bits = 32;
  bool is_float = false;  // One float, to which the mode's rules for denormals apply.
  bool saturates = false;
};

template <typename T>
struct Codec {
  static constexpr Format format = {scalar_of<T>(), 8 * sizeof(T), std::is_floating_point_v<T>};
  static T read(U64 bits) {
    if constexpr (std::is_same_v<T, float>)
      return as_float(bits);
    else if constexpr (std::is_same_v<T, double>)
      return std::bit_cast<double>(bits);
    else
      return static_cast<T>(bits);
  }
  static U64 write(T value, const Lane& /*lane*/) {
    if constexpr (std::is_floating_point_v<T>) {
      // The NaN that x86 makes has its sign set, and AMD's has not.
      const U64 host_nan = bits_of(-std::numeric_limits<T>::quiet_NaN());
      return bits_of(bits_of(value) == host_nan ? -value : value);
    } else {
      return static_cast<U64>(value);
    }
  }
};
template <>
struct Codec<Half> {
  static constexpr Format format = {f16, 16, true};
  static Half read(U64 bits) { return Half::decode(bits); }
  static U64 write(Half value, const Lane& lane) { return Half::encode(value, lane.mode); }
};
template <Scalar scalar>
struct Codec<Pair<scalar>> {
  static constexpr Format format = {scalar, 32};
  static Pair<scalar> read(U64 bits) { return {static_cast<U32>(bits)}; }
};
template <typename T>
struct Codec<Exact<T>> {
  static constexpr Format format = {scalar_of<T>(), 8 * sizeof(T), false, true};
  static U64 write(Exact<T> result, const Lane& lane) {
    using Limits = std::numeric_limits<T>;
    return lane.clamps ? std::clamp<I64>(result.value, Limits::min(), Limits::max()) : result.value;
  }
};

// How an operation's operands differ from "a destination, then the sources", and what its timing is.
enum Trait : U16 {
  writes_flag = 1,  // A mask follows the destination.
  reads_flag = 2,   // A mask follows the sources.
  reads_vcc = 4,    // The same, but unnamed.
  accumulates = 8,  // The destination is also the last source.
  keeps_rest = 16,  // A narrow result leaves the rest of its register alone. Otherwise that becomes zero.
  transcendental = 32,
  dot = 64,
  has_truth_table = 128,
};

// One pass of an instruction over a wave.
struct WaveValues {
  Lane first;  // What all lanes share.
  U64 lanes = 0;
  U64 flags = 0;  // Those that it reads, and then those that it writes.
  std::array<LaneValues, 3> sources;
  LaneValues results;  // Only those of `lanes` are set.
};

struct VectorOperation {
  void (*compute)(WaveValues&);
  std::vector<Format> sources;
  Format result;  // i1 makes a mask.
  unsigned traits;
};

class VectorTable {
 public:
  // The mnemonic is "v_", the name and the type.
  template <typename Function>
  void add(std::string_view name, std::string_view type, Function /*function*/, unsigned traits = 0) {
    deduce(&Function::operator(), name, type, traits);
  }
  [[nodiscard]] const VectorOperation* find(const std::string& mnemonic) const;

 private:
  template <typename Function, typename Result, typename... Sources>
  static U64 compute_lane(Lane& lane) {
    return [&]<std::size_t... index>(std::index_sequence<index...>) {
      if constexpr (std::is_invocable_v<Function, Lane&, Sources...>) {
        return Codec<Result>::write(Function{}(lane, Codec<Sources>::read(lane.sources[index])...), lane);
      } else {
        return Codec<Result>::write(Function{}(Codec<Sources>::read(lane.sources[index])...), lane);
      }
    }(std::index_sequence_for<Sources...>());
  }

  template <typename Function, typename Result, typename... Sources>
  static void compute(WaveValues& values) {
    Lane lane = values.first;
    U64 flags = 0;
    for (U64 rest = values.lanes; rest != 0; rest &= rest - 1) {
      const int index = lane.index = std::countr_zero(rest);
      for (std::size_t i = 0; i < sizeof...(Sources); ++i) lane.sources[i] = values.sources[i][index];
      if constexpr (std::is_invocable_v<Function, Lane&, Sources...>)
        lane.flag = has_bit(values.flags, index);
      const U64 result = values.results[index] = compute_lane<Function, Result, Sources...>(lane);
      flags |= (Codec<Result>::format.scalar == i1 ? result : U64{lane.flag}) << index;
    }
    values.flags = flags;
  }

  template <typename Function, typename Result, typename... Sources>
  void deduce(Result (Function::*)(Sources...) const, std::string_view name, std::string_view type,
              unsigned traits) {
    insert(name, type, compute<Function, Result, Sources...>, {Codec<Sources>::format...},
           Codec<Result>::format, traits);
  }
  template <typename Function, typename Result, typename... Sources>
  void deduce(Result (Function::*)(Lane&, Sources...) const, std::string_view name, std::string_view type,
              unsigned traits) {
    insert(name, type, compute<Function, Result, Sources...>, {Codec<Sources>::format...},
           Codec<Result>::format, traits);
  }
  void insert(std::string_view name, std::string_view type, void (*function)(WaveValues&),
              std::initializer_list<Format> sources, Format result, unsigned traits);

  std::map<std::string, VectorOperation> operations_;
};

void add_integer_operations(VectorTable& table);
void add_float_operations(VectorTable& table);
void add_conversions(VectorTable& table);

// Where each lane of a DPP instruction takes its first source from.
struct Dpp {
  explicit Dpp(Decoder& decoder);
  // Moves the values, and gives the lanes that still write.
  U64 apply(LaneValues& values, U64 active) const;

  std::array<int, wave_size> sources{};  // -1 where there is none.
  U64 enabled = 0;
  bool reads_zero;  // For a lane with no source, which otherwise writes nothing.
};

}  // namespace wavesmith::sim::emu
