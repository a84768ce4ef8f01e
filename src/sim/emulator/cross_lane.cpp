// Everything that moves data between lanes or registers without touching memory.
#include "sim/emulator/vector_table.hpp"

namespace wavesmith::sim::emu {
namespace {

using LaneMap = std::function<int(int lane)>;

// A row is 16 lanes.
LaneMap dpp_pattern(Decoder& decoder) {
  const auto in_row = [](int lane, int column) {
    return column >= 0 && column < 16 ? (lane & 48) + column : -1;
  };
  if (const std::vector<int> order = decoder.list("quad_perm"); order.size() == 4)
    return [=](int lane) { return (lane & ~3) + order[lane % 4]; };
  if (const auto n = decoder.number("row_shl")) return [=](int lane) { return in_row(lane, lane % 16 + *n); };
  if (const auto n = decoder.number("row_shr")) return [=](int lane) { return in_row(lane, lane % 16 - *n); };
  if (const auto n = decoder.number("row_ror"))
    return [=](int lane) { return in_row(lane, (lane - *n) & 15); };
  if (const auto n = decoder.number("row_newbcast")) return [=](int lane) { return in_row(lane, *n); };
  if (decoder.flag("wave_shl:1")) return [](int lane) { return lane < 63 ? lane + 1 : -1; };
  if (decoder.flag("wave_shr:1")) return [](int lane) { return lane - 1; };
  if (decoder.flag("wave_rol:1")) return [](int lane) { return (lane + 1) & 63; };
  if (decoder.flag("wave_ror:1")) return [](int lane) { return (lane - 1) & 63; };
  if (decoder.flag("row_mirror")) return [](int lane) { return lane ^ 15; };
  if (decoder.flag("row_half_mirror")) return [](int lane) { return lane ^ 7; };
  if (decoder.flag("row_bcast:15")) return [](int lane) { return (lane & 48) - 1; };
  if (decoder.flag("row_bcast:31")) return [](int lane) { return lane >= 32 ? 31 : -1; };
  Decoder::refuse("this DPP pattern");
}

// It moves data within each half of the wave.
int swizzle_source(U16 pattern, int lane) {
  const int low = pattern & 31;
  const int middle = (pattern >> 5) & 31;
  if (pattern >= 0xC000) {
    const int rotated = lane + (has_bit(pattern, 10) ? -middle : middle);
    return (lane & (32 | low)) | (rotated & 31 & ~low);
  }
  if (pattern >= 0x8000) return (lane & ~3) + ((pattern >> (2 * (lane % 4))) & 3);
  return ((lane & (32 | low)) | middle) ^ (pattern >> 10);
}

// These go through the LDS unit, and are waited for like its loads. An inactive lane supplies 0.
Execute decode_permute(Decoder& decoder) {
  decoder.instruction.unit = Unit::lds;
  const bool swizzles = decoder.name == "ds_swizzle_b32";
  const bool sends = decoder.name == "ds_permute_b32";
  const Operand to = decoder.vector_destination(1);
  const Operand address = swizzles ? Operand{} : decoder.vector_source(1);
  const Operand data = decoder.vector_source(1);
  const U16 offset = decoder.immediate("offset:");
  if (swizzles && offset >= 0xE000) Decoder::refuse("the FFT swizzles");
  return [=](EmulatedWave& wave) {
    const U64 active = wave.active();
    LaneValues values{};
    for_each_lane(active, [&](int lane) {
      const int other = swizzles ? swizzle_source(offset, lane)
                                 : static_cast<int>((wave.read(address, lane) + offset) / 4 % wave_size);
      if (sends) values[other] = wave.read(data, lane);
      if (!sends && has_bit(active, other)) values[lane] = wave.read(data, other);
    });
    wave.write(to, active, values);
    wave.issue(Queue::lds);
  };
}

// These ignore EXEC, except to find its first lane.
Execute decode_lane_access(Decoder& decoder) {
  Timing& timing = decoder.instruction.timing;
  const bool is_interlocked = decoder.object.target->chip == Chip::gfx90a;
  timing.after_exec_write = is_interlocked ? 0 : 4;
  const bool writes = decoder.name == "v_writelane_b32";
  const bool takes_first = decoder.name == "v_readfirstlane_b32";
  timing.after_vector_write = writes || is_interlocked ? 0 : 1;
  const Operand to = writes ? decoder.vector_destination(1) : decoder.destination(1);
  const Operand from = decoder.source(1);
  const Operand select = timing.early_scalar = takes_first ? Operand{} : decoder.source(1);
  return [=](EmulatedWave& wave) {
    const int lane =
        static_cast<int>((takes_first ? std::countr_zero(wave.active()) : wave.read(select)) % wave_size);
    if (!writes) return wave.write(to, wave.read(from, lane));
    wave.vector(to)[lane] = wave.read(from);
  };
}

// The first register's lanes that have the bit `distance` change places with the second's that do not.
Execute decode_swap(Decoder& decoder, int distance) {
  const Operand first = decoder.implicit_source(decoder.vector_destination(1));
  const Operand second = decoder.implicit_source(decoder.vector_destination(1));
  if (distance != 0) {
    decoder.instruction.timing.after_vector_write = 2;
    decoder.instruction.timing.after_exec_write = 4;
    decoder.flag("bound_ctrl:1");
    decoder.flag("fi:1");
  }
  return [=](EmulatedWave& wave) {
    const U64 active = wave.active();
    for_each_lane(active, [&](int lane) {
      if (!has_bit(active, lane ^ distance))
        fault("the emulator does not know what a swap with an inactive lane gives.");
      if ((lane & distance) == distance)
        std::swap(wave.vector(first)[lane], wave.vector(second)[lane ^ distance]);
    });
  };
}

// Unlike other packed instructions, it takes its low half from one source and its high half from the other.
Execute decode_packed_move(Decoder& decoder) {
  const Operand to = decoder.vector_destination(2);
  const std::array from = {decoder.source(2), decoder.source(2)};
  std::vector<int> selects = decoder.list("op_sel");
  selects.resize(2);
  decoder.list("op_sel_hi");
  return [=](EmulatedWave& wave) {
    LaneValues values{};
    for (int lane = 0; lane < wave_size; ++lane) {
      for (const int half : {0, 1})
        values[lane] |= U64{static_cast<U32>(wave.read(from[half], lane) >> (32 * selects[half]))}
                        << (32 * half);
    }
    wave.write(to, wave.active(), values);
  };
}

}  // namespace

Dpp::Dpp(Decoder& decoder) : reads_zero(decoder.flag("bound_ctrl:1")) {
  const LaneMap pattern = dpp_pattern(decoder);
  const int rows = decoder.number("row_mask").value_or(15);
  const int banks = decoder.number("bank_mask").value_or(15);
  for (int lane = 0; lane < wave_size; ++lane) {
    sources[lane] = pattern(lane);
    if (has_bit(rows, lane / 16) && has_bit(banks, lane / 4 % 4)) enabled |= 1ULL << lane;
  }
  decoder.instruction.timing.after_vector_write = 2;
  decoder.instruction.timing.after_exec_write = 5;
}

U64 Dpp::apply(LaneValues& values, U64 active) const {
  const LaneValues before = values;
  U64 writing = active & enabled;
  for_each_lane(writing, [&](int lane) {
    const bool has_source = sources[lane] >= 0 && has_bit(active, sources[lane]);
    values[lane] = has_source ? before[sources[lane]] : 0;
    if (!has_source && !reads_zero) writing &= ~(1ULL << lane);
  });
  return writing;
}

Execute decode_cross_lane(Decoder& decoder) {
  const std::string& name = decoder.name;
  if (name == "ds_swizzle_b32" || name == "ds_permute_b32" || name == "ds_bpermute_b32")
    return decode_permute(decoder);
  decoder.instruction.unit = Unit::vector;
  if (name == "v_readlane_b32" || name == "v_readfirstlane_b32" || name == "v_writelane_b32")
    return decode_lane_access(decoder);
  if (name == "v_swap_b32") return decode_swap(decoder, 0);
  if (name == "v_permlane16_swap_b32") return decode_swap(decoder, 16);
  if (name == "v_permlane32_swap_b32") return decode_swap(decoder, 32);
  return name == "v_pk_mov_b32" ? decode_packed_move(decoder) : nullptr;
}

}  // namespace wavesmith::sim::emu
