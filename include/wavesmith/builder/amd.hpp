#pragma once

#include <cstdint>

#include "wavesmith/builder/builder.hpp"

namespace WAVESMITH_API wavesmith {

/// Single instructions of AMD's chips. The tile helpers derive their arguments; docs/hardware.md has
/// their rules.
namespace amd {

/// A raw buffer descriptor. Both members must be uniform across the wave. A load past `bytes` returns zero,
/// and a store there is dropped.
struct BufferResource {
  Value base;
  Operand bytes;  ///< u32
};

/// An offset that is out of range in any buffer of up to 2 GiB, and so masks a lane. An offset of -1 would
/// wrap back into range.
inline constexpr std::uint32_t out_of_range = 0x80000000;

struct CachePolicy {
  bool sc0 = false;
  bool sc1 = false;
  bool non_temporal = false;
};

Value buffer_load(const BufferResource& buffer, const Operand& byte_offset, int length = 1,
                  CachePolicy cache = {});
void buffer_store(const BufferResource& buffer, const Operand& byte_offset, const Operand& value,
                  CachePolicy cache = {});

// Asynchronous direct-to-LDS copies. `wave_base` must be uniform across the wave. Lane l's data lands l × 4
// bytes after it for 4-byte copies, and l × 16 bytes after it for copies of 12 and 16 bytes. A lane that is
// out of range writes zeros, and an inactive lane writes nothing.
void buffer_load_to_lds(const Operand& wave_base, const BufferResource& buffer, const Operand& byte_offset,
                        int bytes, CachePolicy cache = {});
void global_load_to_lds(const Operand& wave_base, const Operand& global_from, int bytes,
                        CachePolicy cache = {});
/// A read-only global pointer to 16 bytes of zeros. It is the source for a masked lane of
/// `global_load_to_lds`.
Value zero_bytes(const Builder& b, Scalar element, SourceLocation where = here());
/// Waits until at most `in_flight` of the wave's most recent copy instructions are still pending.
void wait_lds_copies(const Builder& b, int in_flight, SourceLocation where = here());

/// gfx950's `ds_read_b64_tr_b16` or `_b8`, chosen by the pointer's type. Each lane reads 8 bytes, which are
/// transposed within a group of 16 lanes.
Value read_transposed(const Operand& shared_pointer);

enum class MxFormat { e4m3, e5m2, e2m3, e3m2, e2m1 };

struct ScaledMmaForm {
  int size = 16;  ///< 16 for 16×16×128, or 32 for 32×32×64.
  MxFormat a = MxFormat::e4m3;
  MxFormat b = MxFormat::e4m3;
  int a_scale_byte = 0;
  int b_scale_byte = 0;
};

/// gfx950's block-scaled f8f6f4 MFMA, which adds A·B to the accumulator `sums`. `a` and `b` are any 256-bit
/// values, and narrow formats fill them from the lowest bit. A scale is a u32, whose selected byte s
/// multiplies a block of 32 elements by 2^(s - 127).
Value scaled_mma(const ScaledMmaForm& form, const Operand& a, const Operand& b, const Operand& sums,
                 const Operand& a_scale = 0x7F7F7F7F, const Operand& b_scale = 0x7F7F7F7F);

/// Kinds of instruction, for the compiler's scheduler. They combine with `|`.
enum class Instructions : std::uint16_t {
  none = 0,
  vector = 0x2,
  scalar = 0x4,
  matrix = 0x8,
  memory_read = 0x20,
  memory_write = 0x40,
  lds_read = 0x100,
  lds_write = 0x200,
  transcendental = 0x400,
};
constexpr Instructions operator|(Instructions a, Instructions b) {
  return static_cast<Instructions>(static_cast<unsigned>(a) | static_cast<unsigned>(b));
}

/// A scheduling barrier. Only instructions of the kinds in `may_cross` can be moved across it.
void schedule_barrier(const Builder& b, Instructions may_cross = Instructions::none,
                      SourceLocation where = here());
/// Asks the scheduler to place the next `count` instructions of these kinds here, after those of earlier
/// groups.
void schedule_group(const Builder& b, Instructions kinds, int count, SourceLocation where = here());
/// `s_setprio`, from 0 to 3.
void set_priority(const Builder& b, int priority, SourceLocation where = here());

}  // namespace amd
}  // namespace wavesmith
