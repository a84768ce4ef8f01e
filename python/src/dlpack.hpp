#pragma once

// The part of DLPack 1.3's ABI that we read. Distributions' headers are too old to have the exchange table.

#include <cstdint>

namespace wavesmith::python::dlpack {

constexpr std::uint32_t major_version = 1;
constexpr std::uint64_t flag_read_only = 1;
constexpr std::uint64_t flag_copied = 2;

// NOLINTNEXTLINE(performance-enum-size)
enum class Memory : std::int32_t {
  cpu = 1,
  cuda = 2,
  cuda_host = 3,
  rocm = 10,
  rocm_host = 11,
  cuda_managed = 13,
};

enum class Code : std::uint8_t {
  signed_integer = 0,
  unsigned_integer = 1,
  ieee_float = 2,
  brain_float = 4,
  boolean = 6,
  e4m3fn = 10,
  e4m3fnuz = 11,
  e5m2 = 12,
  e5m2fnuz = 13,
};

struct Place {
  Memory memory = Memory::cpu;
  std::int32_t ordinal = 0;

  bool operator==(const Place&) const = default;
};

struct View {
  void* data;
  Place place;
  std::int32_t rank;
  Code code;
  std::uint8_t bits;
  std::uint16_t lanes;
  const std::int64_t* extents;
  const std::int64_t* strides;  // In elements. Null means row-major, with no gaps.
  std::uint64_t byte_offset;
};

struct Version {
  std::uint32_t major;
  std::uint32_t minor;
};

// In a capsule named "dltensor_versioned". One named "dltensor" starts with a bare `View`.
struct VersionedView {
  Version version;
  void* context;
  void (*release)(VersionedView*);
  std::uint64_t flags;
  View view;
};

// In a type's `__dlpack_c_exchange_api__`. The functions give 0, or set a Python exception.
struct ExchangeTable {
  Version version;
  const ExchangeTable* earlier;
  void* allocate;
  void* to_owning_view;
  void* from_owning_view;
  int (*view_of)(void* object, View* view);  // May be null.
  int (*current_stream)(Memory memory, std::int32_t ordinal, void** stream);
};

}  // namespace wavesmith::python::dlpack
