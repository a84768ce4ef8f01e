// Finds each lane's bytes, moves them, and tells the checker. Loads take effect at once, and copies into LDS
// as late as the waits allow.
#include "sim/emulator/memory.hpp"

#include <utility>

#include "support/bits.hpp"

namespace wavesmith::sim::emu {
namespace {

using Action = MemoryInstruction::Action;
using Family = MemoryInstruction::Family;
using Part = MemoryInstruction::Part;
using Words = std::array<U32, 4>;

enum class Space : U8 { global, lds, scratch };

struct Location {
  Space space = Space::global;
  U64 address = 0;
  int bytes = 0;  // Those that pass a buffer's range check.
};

struct BufferResource {
  static BufferResource in(const EmulatedWave& wave, const Operand& registers) {
    return {wave.read({registers.first, 2}) & low_bits(48),
            (wave.read({registers.first + 1, 1}) >> 16) & low_bits(14), wave.read({registers.first + 2, 1})};
  }

  U64 base;
  U64 stride;
  U64 records;
};

// Finds where each lane of one part of an instruction goes. What all lanes share is worked out once.
class Locator {
 public:
  Locator(const MemoryInstruction& instruction, const Part& part, const EmulatedWave& wave)
      : instruction_(instruction),
        wave_(wave),
        offset_(part.offset),
        shared_(wave.read(instruction.scalar_address)) {
    if (instruction.family != Family::buffer) return;
    buffer_ = BufferResource::in(wave, instruction.resource);
    const U64 flags = wave.read({instruction.resource.first + 3, 1});
    is_scratch_buffer_ = buffer_.base == scratch_buffer_base && has_bit(flags, 23);
    if (is_scratch_buffer_) return;
    if (has_bit(wave.read({instruction.resource.first, 2}), 63) || has_bit(flags, 23))
      fault("the emulator does not know swizzled buffers.");
    if (((flags >> 15) & 15) == 0) fault("this buffer's data format is 0, which marks it as unbound.");
  }

  Location operator()(int lane) const {
    const Family family = instruction_.family;
    U64 address = wave_.read(instruction_.lane_address, lane) + offset_;
    // Its scalar offset is not swizzled, so that counts the bytes of all the lanes.
    if (is_scratch_buffer_)
      return {Space::scratch, static_cast<U32>(address + static_cast<U32>(shared_) / wave_size),
              instruction_.bytes};
    if (family == Family::buffer)
      return in_buffer(U64{static_cast<U32>(address)} + static_cast<U32>(shared_), lane);
    address += shared_;
    if (instruction_.adds_lane) address += (wave_.scalars[m0] & 0xFFFF) + 4 * lane;
    const U64 aperture = family == Family::flat ? address & ~low_bits(32) : 0;
    if (family == Family::lds || aperture == shared_aperture)
      return {Space::lds, static_cast<U32>(address), instruction_.bytes};
    if (family == Family::scratch || aperture == private_aperture)
      return {Space::scratch, static_cast<U32>(address), instruction_.bytes};
    return {Space::global, address, instruction_.bytes};
  }

 private:
  [[nodiscard]] Location in_buffer(U64 offset, int lane) const {
    const U64 index = wave_.read(instruction_.index, lane);
    Location location{Space::global, buffer_.base + index * buffer_.stride + offset, instruction_.bytes};
    if (instruction_.index.count > 0 && buffer_.stride != 0) {
      if (index >= buffer_.records) location.bytes = 0;
    } else if (offset + instruction_.bytes > buffer_.records) {
      // Each dword is checked on its own, and an atomic as a whole.
      const bool is_whole =
          instruction_.bytes <= 4 || instruction_.action == Action::atomic || offset > buffer_.records;
      location.bytes = is_whole ? 0 : static_cast<int>(buffer_.records - offset) / 4 * 4;
    }
    return location;
  }

  const MemoryInstruction& instruction_;
  const EmulatedWave& wave_;
  int offset_;
  U64 shared_;
  BufferResource buffer_{};
  bool is_scratch_buffer_ = false;
};

std::byte* bytes_at(EmulatedWave& wave, const Location& location, int lane) {
  if (location.space == Space::global)
    return wave.dispatch.launch.memory.access(location.address, location.bytes);
  const bool is_lds = location.space == Space::lds;
  const U64 size = is_lds ? wave.dispatch.launch.shared_bytes : wave.dispatch.private_bytes;
  if (location.address + location.bytes > size) {
    fault("out of bounds: {} bytes at offset {} of {}'s {} bytes of {} memory.", location.bytes,
          location.address, is_lds ? "the block" : "a thread", size, is_lds ? "shared" : "scratch");
  }
  return is_lds ? wave.block.shared.access(static_cast<int>(location.address), location.bytes)
                : &wave.scratch[lane * size + location.address];
}

// `bytes_at`, for the lanes of one instruction.
class Memories {
 public:
  explicit Memories(EmulatedWave& wave)
      : wave_(wave), global_(wave.dispatch.launch.memory), lds_bytes_(wave.dispatch.launch.shared_bytes) {}

  std::byte* at(const Location& location, int lane) {
    if (location.space == Space::global) return global_.access(location.address, location.bytes);
    if (location.space == Space::lds && location.address + location.bytes <= lds_bytes_)
      return wave_.block.shared.access(static_cast<int>(location.address), location.bytes);
    return bytes_at(wave_, location, lane);
  }

 private:
  EmulatedWave& wave_;
  GlobalMemory::Cursor global_;
  U64 lds_bytes_;
};

// Whether the checker is on, and a store is visible to the whole chip once it has finished.
bool releases_by_waiting(const EmulatedWave& wave) {
  return wave.checker && wave.dispatch.launch.target.chip == Chip::gfx90a;
}

// The checker's view of one instruction. Without a checker it only counts the instruction as in flight.
class Observer {
 public:
  Observer(EmulatedWave& wave, AccessKind kind, Scope scope = Scope::device)
      : wave_(wave), checker_(wave.checker ? &wave.observe(kind, scope) : nullptr), kind_(kind) {}

  // An atomic that may be a flag takes what was published there, and a write publishes.
  void synchronize(const Location& location, bool reads, bool writes) {
    if (checker_ == nullptr || location.space == Space::scratch) return;
    checker_->synchronize_instruction(location.space == Space::lds, location.address, reads, writes);
    synchronized_ = true;
  }

  void touch(const Location& location, int lane, bool changes_nothing = false) {
    if (location.space == Space::scratch) return;
    const bool is_lds = location.space == Space::lds;
    (is_lds ? touches_lds_ : touches_global_) = true;
    if (checker_ == nullptr) return;
    WaveChecker::LaneAddresses& lanes = is_lds ? shared_ : global_;
    lanes.lanes |= 1ULL << lane;
    lanes.addresses[lane] = location.address;
    lanes.bytes = std::max(lanes.bytes, location.bytes);
    // A wave's instructions keep their order in all its lanes.
    if (!is_lds) return checker_->touch_global(location.address, location.bytes, whole_wave, changes_nothing);
    checker_->touch_shared(wave_.block, static_cast<int>(location.address), location.bytes, whole_wave,
                           changes_nothing);
  }

  void count(SharedAccess access) {
    if (checker_ == nullptr) return;
    checker_->count_shared(access, shared_);
    checker_->count_global(global_);
    shared_.lanes = global_.lanes = 0;
  }

  // `is_seen` marks an atomic in LDS that other waves may see finish, and so need no wait of ours for.
  void issue(Queue queue, bool is_seen = false) {
    std::function<void()> on_completion;
    if (checker_ != nullptr && touches_lds_) {
      on_completion = [checker = checker_, access = checker_->in_flight()] { checker->complete(access); };
      if (is_seen) std::exchange(on_completion, nullptr)();
    }
    std::function<void()> on_arrival = synchronized_ ? checker_->end_synchronization() : nullptr;
    if (kind_ == AccessKind::write && touches_global_ && releases_by_waiting(wave_)) {
      ++wave_.stores_in_flight;
      on_arrival = [&wave = wave_] { --wave.stores_in_flight; };
    }
    if (queue == Queue::lds || touches_lds_) wave_.issue(Queue::lds, std::move(on_completion));
    if (queue != Queue::lds && (touches_global_ || !touches_lds_)) wave_.issue(queue, std::move(on_arrival));
  }

  [[nodiscard]] AccessKind kind() const { return kind_; }

 private:
  EmulatedWave& wave_;
  WaveChecker* checker_;
  AccessKind kind_;
  WaveChecker::LaneAddresses shared_;
  WaveChecker::LaneAddresses global_;
  bool touches_lds_ = false;
  bool touches_global_ = false;
  bool synchronized_ = false;
};

Words load(const MemoryInstruction& instruction, EmulatedWave& wave, const Location& location, int lane) {
  Words words{};
  if (location.bytes > 0) std::memcpy(words.data(), bytes_at(wave, location, lane), location.bytes);
  if (instruction.sign_extends) words[0] = sign_extend(words[0], 8 * instruction.bytes);
  return words;
}

// With ECC on the registers, as these chips usually run, a d16 load clears the other half.
void deliver(const MemoryInstruction& instruction, EmulatedWave& wave, const Operand& to, int lane,
             Words words) {
  if (instruction.half != MemoryInstruction::Half::neither) {
    const int shift = instruction.half == MemoryInstruction::Half::high ? 16 : 0;
    const U32 kept =
        wave.dispatch.emulator.object().may_have_ecc ? 0 : wave.vector(to)[lane] & ~(0xFFFFU << shift);
    words[0] = kept | (words[0] & 0xFFFF) << shift;
  }
  for (int word = 0; word < to.count; ++word) wave.vector(to, word)[lane] = words[word];
}

// Machine code does not say which argument a pointer came from, so any that has the address will do.
void check_store_bounds(const Launch& launch, const Location& location) {
  const ArgumentBounds* nearest = nullptr;
  const auto distance_to = [&](const ArgumentBounds& bounds) {
    return location.address - bounds.range().start;
  };
  for (const ArgumentBounds& bounds : launch.bounds) {
    if (bounds.covers(location.address, location.bytes)) return;
    if (!launch.memory.in_one_allocation(bounds.range().start, location.address)) continue;
    if (nearest == nullptr || distance_to(bounds) < distance_to(*nearest)) nearest = &bounds;
  }
  if (nearest != nullptr)
    fault("out of bounds: this writes {} bytes at {}.", location.bytes, nearest->describe(location.address));
}

// Whether it changed anything.
bool store(EmulatedWave& wave, const Location& location, int lane, const void* data) {
  std::byte* place = bytes_at(wave, location, lane);
  if (location.space == Space::global) check_store_bounds(wave.dispatch.launch, location);
  if (std::memcmp(place, data, location.bytes) == 0) return false;
  std::memcpy(place, data, location.bytes);
  ++wave.dispatch.launch.changes;
  return true;
}

void access_lane(const MemoryInstruction& instruction, const Part& part, EmulatedWave& wave,
                 const Location& location, int lane, Observer& observer) {
  const bool may_be_flag = is_atomic(observer.kind()) && instruction.bytes <= 8 && !instruction.adds_floats;
  Words loaded{};
  bool changed = false;
  if (location.bytes > 0) {
    if (instruction.action == Action::store) {
      Words words{};
      for (int word = 0; word < part.data.count; ++word) words[word] = wave.vector(part.data, word)[lane];
      if (instruction.half == MemoryInstruction::Half::high) words[0] >>= 16;
      changed = store(wave, location, lane, words.data());
    } else {
      loaded = load(instruction, wave, location, lane);
    }
    if (instruction.action == Action::atomic) {
      check_alignment(location.address, instruction.bytes, "an atomic");
      const U64 next = instruction.update(loaded[0] | U64{loaded[1]} << 32, wave.read(part.data, lane),
                                          wave.read(instruction.second_data, lane));
      changed = store(wave, location, lane, &next);
    }
    const bool reads = instruction.action != Action::store;
    if (may_be_flag) observer.synchronize(location, reads, instruction.action != Action::load);
    if (may_be_flag && reads && !changed) wave.dispatch.launch.polled = true;
    observer.touch(location, lane, !reads && (!changed || is_atomic(observer.kind())));
  }
  if (part.result.count > 0) deliver(instruction, wave, part.result, lane, loaded);
}

// A plain load or store that no checker watches. With `bytes` a constant, each lane is one move. Gives false,
// having done nothing, if a buffer's end cuts a lane's access short.
template <int bytes>
bool move_unwatched(const MemoryInstruction& instruction, EmulatedWave& wave) {
  constexpr int count = (bytes + 3) / 4;
  const U64 active = wave.active();
  Memories memories(wave);
  std::array<std::array<std::byte*, wave_size>, 2> places;  // Null for a lane that is out of range.
  for (std::size_t i = 0; i < instruction.parts.size(); ++i) {
    const Locator locate(instruction, instruction.parts[i], wave);
    for (U64 rest = active; rest != 0; rest &= rest - 1) {
      const int lane = std::countr_zero(rest);
      const Location location = locate(lane);
      if (location.bytes != bytes && location.bytes != 0) return false;
      places[i][lane] = location.bytes > 0 ? memories.at(location, lane) : nullptr;
    }
  }
  const bool loads = instruction.action == Action::load;
  bool changed = false;
  for (std::size_t i = 0; i < instruction.parts.size(); ++i) {
    VectorRegister* registers = &wave.vector(loads ? instruction.parts[i].result : instruction.parts[i].data);
    for_each_lane(active, [&](int lane) {
      std::byte* place = places[i][lane];
      std::array<U32, count> words{};
      if (loads) {
        if (place != nullptr) std::memcpy(words.data(), place, bytes);
#pragma GCC unroll 4
        for (int word = 0; word < count; ++word) registers[word][lane] = words[word];
      } else if (place != nullptr) {
#pragma GCC unroll 4
        for (int word = 0; word < count; ++word) words[word] = registers[word][lane];
        if (std::memcmp(place, words.data(), bytes) == 0) return;
        std::memcpy(place, words.data(), bytes);
        changed = true;
      }
    });
  }
  if (changed) ++wave.dispatch.launch.changes;
  wave.issue(instruction.family == Family::lds ? Queue::lds : Queue::vector_memory);
  return true;
}

bool try_unwatched(const MemoryInstruction& instruction, EmulatedWave& wave) {
  const bool is_plain = instruction.action != Action::atomic && !instruction.scope &&
                        !instruction.sign_extends && instruction.half == MemoryInstruction::Half::neither &&
                        instruction.family != Family::flat;
  if (!is_plain || wave.checker || wave.active() == 0 || !wave.dispatch.launch.bounds.empty()) return false;
  switch (instruction.bytes) {
    case 2: return move_unwatched<2>(instruction, wave);
    case 4: return move_unwatched<4>(instruction, wave);
    case 8: return move_unwatched<8>(instruction, wave);
    case 16: return move_unwatched<16>(instruction, wave);
    default: return false;
  }
}

// Nearly every copy has 16 bytes, and a constant size is one move.
void put_words(std::byte* place, const Words& words, int bytes) {
  if (bytes == sizeof(Words)) return void(std::memcpy(place, words.data(), sizeof(Words)));
  std::memcpy(place, words.data(), bytes);
}

void copy_to_lds(const MemoryInstruction& instruction, EmulatedWave& wave) {
  const U64 active = wave.active();
  const int bytes = std::max(instruction.bytes, 4);
  const U64 base = wave.scalars[m0] + instruction.parts[0].offset;
  const auto destination = [&](int lane) {
    return Location{Space::lds, static_cast<U32>(base + lane * (bytes == 4 ? 4 : 16)), bytes};
  };
  std::vector<std::pair<std::byte*, Words>> copies;
  copies.reserve(wave_size);
  Observer source(wave, AccessKind::read);
  if (active != 0) {
    const Locator locate(instruction, instruction.parts[0], wave);
    Memories memories(wave);
    for_each_lane(active, [&](int lane) {
      const Location location = locate(lane);
      Words& words = copies.emplace_back(memories.at(destination(lane), lane), Words{}).second;
      if (location.bytes == sizeof(Words)) {
        std::memcpy(words.data(), memories.at(location, lane), sizeof(Words));
      } else {
        words = load(instruction, wave, location, lane);
      }
      if (wave.checker && location.bytes > 0) source.touch(location, lane);
    });
  }
  source.count(SharedAccess::read);
  WaveChecker* checker = wave.checker && active != 0 ? &wave.observe(AccessKind::copy_write) : nullptr;
  if (checker != nullptr) {
    for_each_lane(active, [&](int lane) {
      checker->touch_shared(wave.block, static_cast<int>(destination(lane).address), bytes, whole_wave);
    });
  }
  Launch& launch = wave.dispatch.launch;
  Words garbage;
  std::memset(garbage.data(), poison, sizeof(garbage));
  for (const auto& copy : copies) put_words(copy.first, garbage, bytes);
  auto land = [&launch, bytes, checker, access = checker != nullptr ? checker->in_flight() : 0,
               copies = std::move(copies)] {
    for (const auto& [place, words] : copies) put_words(place, words, bytes);
    if (checker != nullptr) checker->complete(access);
    ++launch.changes;
  };
  if (!launch.options.copies_land_early) return wave.issue(Queue::vector_memory, std::move(land));
  land();
  wave.issue(Queue::vector_memory);
}

// An atomic load or store of LDS is an ordinary instruction, so only our own kernels' source can tell.
bool came_from_atomic(EmulatedWave& wave) {
  const ir::Operation* origin =
      wave.checker ? wave.dispatch.emulator.origin_of(wave.current->address) : nullptr;
  return origin != nullptr && origin->opcode >= ir::Opcode::atomic_load &&
         origin->opcode <= ir::Opcode::compare_exchange;
}

// Whether the next access to global memory is a compare-and-swap, a few instructions on.
bool leads_to_compare_and_swap(EmulatedWave& wave) {
  constexpr int most_instructions = 24;
  U64 address = wave.next_address;
  for (int i = 0; i < most_instructions; ++i) {
    const Instruction& next = wave.dispatch.emulator.instruction_at(address, {});
    if (next.unit == Unit::vector_memory) return next.name.starts_with("global_atomic_cmpswap");
    if (next.name == "s_endpgm" || next.name == "s_branch" || next.name == "s_setpc_b64") return false;
    address += next.bytes;
  }
  return false;
}

// Where the chip lacks an atomic, a compare-and-swap loop starts from a plain load, which may be stale.
bool is_first_guess(const MemoryInstruction& instruction, EmulatedWave& wave) {
  if (!wave.checker || instruction.family != Family::global || instruction.action != Action::load)
    return false;
  const ir::Operation* origin = wave.dispatch.emulator.origin_of(wave.current->address);
  if (origin != nullptr) return origin->opcode == ir::Opcode::atomic_update;
  // Other compilers add floats that way on CDNA2.
  return wave.dispatch.launch.target.chip == Chip::gfx90a && leads_to_compare_and_swap(wave);
}

// An atomic store is an ordinary instruction on CDNA2. Without a source, one value that goes to one address
// is taken to be a flag.
bool is_flag_store(const MemoryInstruction& instruction, EmulatedWave& wave) {
  const bool may_be = releases_by_waiting(wave) && instruction.action == Action::store &&
                      instruction.family != Family::lds && (instruction.bytes == 4 || instruction.bytes == 8);
  if (!may_be) return false;
  if (wave.dispatch.emulator.origin_of(wave.current->address) != nullptr) return came_from_atomic(wave);
  std::optional<U64> address;
  bool is_one_address = true;
  for_each_lane(wave.active(), [&](int lane) {
    const GlobalAccess access = global_access(instruction, wave, lane);
    if (access.bytes == 0) return;
    is_one_address = is_one_address && access.address == address.value_or(access.address);
    address = access.address;
  });
  return address && is_one_address;
}

}  // namespace

GlobalAccess global_access(const MemoryInstruction& instruction, const EmulatedWave& wave, int lane) {
  const Location location = Locator(instruction, instruction.parts[0], wave)(lane);
  return {location.address, location.space == Space::global ? location.bytes : 0};
}

void execute_memory(const MemoryInstruction& instruction, EmulatedWave& wave) {
  if (instruction.action == Action::copy_to_lds) return copy_to_lds(instruction, wave);
  if (try_unwatched(instruction, wave)) return;
  const bool is_lds = instruction.family == Family::lds;
  const bool loads = instruction.action == Action::load;
  if (!is_lds && !loads && releases_by_waiting(wave) && wave.stores_in_flight == 0)
    wave.checker->start_write_back()();
  const std::optional<Scope> scope = is_first_guess(instruction, wave) || is_flag_store(instruction, wave)
                                         ? Scope::device
                                         : instruction.scope;
  const bool is_atomic = scope || instruction.action == Action::atomic || (is_lds && came_from_atomic(wave));
  const AccessKind kind = is_atomic ? (loads ? AccessKind::atomic_read : AccessKind::atomic_write)
                                    : (loads ? AccessKind::read : AccessKind::write);
  Observer observer(wave, kind, scope.value_or(Scope::block));
  const U64 active = wave.active();
  // The first part's result may overwrite the address.
  std::array<std::array<Location, wave_size>, 2> locations;
  for (std::size_t i = 0; i < instruction.parts.size() && active != 0; ++i) {
    const Locator locate(instruction, instruction.parts[i], wave);
    for_each_lane(active, [&](int lane) { locations[i][lane] = locate(lane); });
  }
  for (std::size_t i = 0; i < instruction.parts.size(); ++i) {
    for_each_lane(active, [&](int lane) {
      access_lane(instruction, instruction.parts[i], wave, locations[i][lane], lane, observer);
    });
    observer.count(loads ? SharedAccess::read : SharedAccess::write);
  }
  const bool only_updates = instruction.action == Action::atomic && instruction.parts[0].result.count == 0;
  observer.issue(is_lds ? Queue::lds : Queue::vector_memory, is_atomic && !only_updates);
}

void load_scalars(EmulatedWave& wave, const Operand& to, const Operand& base, U64 offset, bool is_coherent) {
  U64 address = wave.read({base.first, 2}) + offset;
  U64 bytes = 4 * to.count;
  if (base.count == 4) {
    const auto buffer = BufferResource::in(wave, base);
    const U64 size = buffer.records * std::max<U64>(buffer.stride, 1);
    address = buffer.base + offset;
    bytes = offset < size ? std::min(bytes, (size - offset) / 4 * 4) : 0;
  }
  address &= ~U64{3};
  std::fill_n(&wave.scalars.at(to.first), to.count, 0);
  Observer observer(wave, is_coherent ? AccessKind::atomic_read : AccessKind::read);
  if (bytes > 0) {
    // Compilers widen a scalar load to the alignment that they know, which may pass a buffer's end.
    GlobalMemory& memory = wave.dispatch.launch.memory;
    if (address % bytes == 0) bytes = std::min(bytes, memory.bytes_from(address));
    std::memcpy(&wave.scalars[to.first], memory.access(address, bytes), bytes);
    const Location location{Space::global, address, static_cast<int>(bytes)};
    if (is_coherent && bytes <= 8) {
      observer.synchronize(location, true, false);
      wave.dispatch.launch.polled = true;
    }
    if (!memory.in_one_allocation(address, wave.dispatch.packet_address)) observer.touch(location, 0, true);
    observer.count(SharedAccess::read);
  }
  observer.issue(Queue::scalar_memory);
}

void store_scalars(const MemoryInstruction& instruction, EmulatedWave& wave) {
  const Part& part = instruction.parts[0];
  Location location = Locator(instruction, part, wave)(0);
  location.address &= ~U64{3};
  const bool updates = instruction.action == Action::atomic;
  Observer observer(wave, instruction.scope ? AccessKind::atomic_write : AccessKind::write);
  if (updates) {
    check_alignment(location.address, location.bytes, "an atomic");
    const U64 old = read_bits(bytes_at(wave, location, 0), location.bytes);
    const U64 next = instruction.update(old, wave.read(part.data), wave.read(instruction.second_data));
    if (!store(wave, location, 0, &next)) wave.dispatch.launch.polled = true;
    if (part.result.count > 0) wave.write(part.result, old);
  } else {
    store(wave, location, 0, &wave.scalars.at(part.data.first));
  }
  if (instruction.scope && location.bytes <= 8) observer.synchronize(location, updates, true);
  observer.touch(location, 0, !updates && instruction.scope);
  observer.count(SharedAccess::write);
  observer.issue(Queue::scalar_memory);
}

void read_transposed(EmulatedWave& wave, const Operand& to, const Operand& address, int offset, int bits) {
  if (wave.active() != all_lanes) fault("a transposed read needs every lane of the wave.");
  Observer observer(wave, AccessKind::read);
  std::array<std::array<std::byte, 16>, wave_size> rows{};
  for (int lane = 0; lane < wave_size; ++lane) {
    const Location location{Space::lds, static_cast<U32>(wave.read(address, lane) + offset), 4 * to.count};
    check_alignment(location.address, bits == 6 ? 4 : 8, "a transposed read");
    std::memcpy(rows[lane].data(), bytes_at(wave, location, lane), location.bytes);
    observer.touch(location, lane);
  }
  const int length = 32 * to.count / bits;
  for (int lane = 0; lane < wave_size; ++lane) {
    Words words{};
    for (int element = 0; element < length; ++element) {
      const int supplier = (lane & 48) + 16 / length * element + lane % 16 / length;
      const int from = bits * (lane % length);
      const U64 code = (read_bits(&rows[supplier][from / 8], 2) >> (from % 8)) & low_bits(bits);
      const int at = bits * element;
      words[at / 32] |= code << (at % 32);
      words[at / 32 + 1] |= code << (at % 32) >> 32;
    }
    for (int word = 0; word < to.count; ++word) wave.vector(to, word)[lane] = words[word];
  }
  observer.count(bits == 6 ? SharedAccess::read : SharedAccess::read_transposed);
  observer.issue(Queue::lds);
}

}  // namespace wavesmith::sim::emu
