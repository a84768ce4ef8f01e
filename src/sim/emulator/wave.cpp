// A wave's registers, their first values, and the loop that executes instructions.
#include "sim/emulator/wave.hpp"

#include "support/bits.hpp"

namespace wavesmith::sim::emu {
namespace {

constexpr U32 poisoned_word = 0x01010101U * poison;

}  // namespace

EmulatedWave::EmulatedWave(Dispatch& own_dispatch, Block& own_block, int own_index)
    : dispatch(own_dispatch),
      block(own_block),
      index(own_index),
      vectors(vector_register_count(dispatch.emulator.object().descriptor)),
      scratch(std::size_t{wave_size} * dispatch.private_bytes, std::byte{poison}) {
  const codegen::amdgpu::CodeObject& object = dispatch.emulator.object();
  // The first 256 bytes load the same arguments, for firmware that cannot preload them.
  next_address = object.entry() + ((object.descriptor.preload & 127) != 0 ? 256 : 0);
  set_up_scalars();
  set_up_lanes();
  const U32 resources = object.descriptor.resources1;
  set_mode(((resources >> 12) & 0xFF) | ((resources >> 21) & 1) << 8 | ((resources >> 23) & 1) << 9 |
           ((resources >> 26) & 1) << 23);
  if (dispatch.checker == nullptr) return;
  checker = std::make_unique<WaveChecker>(*dispatch.checker, block, index);
  hazards_ = std::make_unique<Hazards>(dispatch, block, index);
}

void EmulatedWave::set_up_scalars() {
  const codegen::amdgpu::KernelDescriptor& descriptor = dispatch.emulator.object().descriptor;
  std::fill_n(scalars.begin(), scc, poisoned_word);
  const U64 arguments = dispatch.packet_address + Dispatch::arguments_offset;
  // By bit of the properties: a scratch descriptor, the packet, the queue, the arguments, the dispatch's
  // number, the scratch base, and the scratch size.
  const std::array<std::pair<int, U64>, 7> user_registers = {
      {{4, scratch_buffer_base | 1ULL << 63},
       {2, dispatch.packet_address},
       {2, dispatch.packet_address + Dispatch::queue_offset},
       {2, arguments},
       {2, 0},
       {2, 0},
       {1, dispatch.private_bytes}}};
  int next = 0;
  for (int bit = 0; bit < std::ssize(user_registers); ++bit) {
    const auto [words, value] = user_registers[bit];
    if (!has_bit(descriptor.properties, bit)) continue;
    write({next, words}, value);
    // It is swizzled, has no bound, and adds the lane's number.
    if (bit == 0) write({next + 2, 2}, U64{0x00EA4FAC} << 32 | UINT32_MAX);
    next += words;
  }
  const int preloaded = descriptor.preload & 127;
  const int user_count = static_cast<int>(descriptor.resources2 >> 1) & 31;
  if (next + preloaded > user_count) {
    fault("the kernel's descriptor asks for {} user SGPRs, and has room for {}.", next + preloaded,
          user_count);
  }
  for (int word = 0; word < preloaded; ++word)
    scalars[next + word] =
        read_bits(dispatch.launch.memory.access(arguments + 4 * ((descriptor.preload >> 7) + word), 4), 4);
  next = user_count;
  for (int axis = 0; axis < 3; ++axis) {
    if (has_bit(descriptor.resources2, 7 + axis)) scalars[next++] = block.id[axis];
  }
  if (has_bit(descriptor.resources2, 10))
    scalars[next++] = (index == 0 ? 1U << 31 : 0) | index << 6 | dispatch.launch.waves_per_block();
  // The wave's offset in the scratch buffer. Here each wave has a buffer of its own.
  if (has_bit(descriptor.resources2, 0) && dispatch.launch.target.chip == Chip::gfx90a) scalars[next] = 0;
}

void EmulatedWave::set_up_lanes() {
  std::memset(vectors.data(), poison, vectors.size() * sizeof(VectorRegister));
  const int lanes = std::min(wave_size, dispatch.launch.shape.threads - index * wave_size);
  write({exec, 2}, low_bits(lanes));
  const auto [width, height, depth] = dispatch.threads;
  const int axes = 1 + static_cast<int>((dispatch.emulator.object().descriptor.resources2 >> 11) & 3);
  for (int lane = 0; lane < lanes; ++lane) {
    const int thread = index * wave_size + lane;
    if (thread < width) {
      vectors[0][lane] = thread;
      continue;
    }
    vectors[0][lane] = (thread % width | thread / width % height << 10 | thread / width / height << 20) &
                       low_bits(10 * axes);
  }
}

void EmulatedWave::set_mode(U32 bits) {
  if ((bits & 15) != 0)
    fault("the emulator rounds only to nearest even, and this kernel asks for another mode.");
  mode.bits = bits;
}

void EmulatedWave::refuse_vector_register() { fault("a vector register stands where a scalar one must."); }

Indexing EmulatedWave::indexing() const {
  if (!mode.indexes_registers()) return {};
  return {.index = static_cast<U8>(scalars[m0]), .operands = static_cast<U8>((scalars[m0] >> 12) & 15)};
}

void EmulatedWave::jump(U64 address) {
  const bool goes_back = address < next_address;
  next_address = address;
  if (!goes_back) return;
  ++dispatch.launch.loop_passes;
  notice_spinning();
}

void EmulatedWave::pass_wait_state() {
  if (hazards_) hazards_->skip();
}

// A pass that changes no register and no memory would be repeated until another wave does something.
void EmulatedWave::notice_spinning() {
  constexpr int passes_between_looks = 64;
  const U64 changes = dispatch.launch.changes;
  if (snapshot_ && snapshot_->address == next_address) {
    if (snapshot_->changes == changes && snapshot_->scalars == scalars && snapshot_->vectors == vectors)
      spinning_since_ = changes;
    snapshot_.reset();
  }
  if (++loop_passes_ % passes_between_looks == 0) snapshot_ = {next_address, changes, scalars, vectors};
}

// Waves that have ended no longer count at a barrier.
void EmulatedWave::arrive_at_barrier() {
  barrier_round_ = block.barriers[0].arrive(block.running_waves);
  if (checker) observe(AccessKind::read).arrive_at(block.barriers[0], *barrier_round_);
  ++dispatch.launch.changes;
}

void EmulatedWave::end() {
  for (const Queue queue : {Queue::vector_memory, Queue::lds}) wait(queue, 0);
  if (checker) observe(AccessKind::read).arrive_at(block.barriers[0], block.barriers[0].round());
  block.barriers[0].leave();
  ended_ = true;
}

void EmulatedWave::issue(Queue queue, std::function<void()> on_completion) {
  in_flight_[static_cast<int>(queue)].push_back(std::move(on_completion));
  if (hazards_) hazards_->issue(*current, queue);
  // A counter that is full stalls the wave, which itself finishes the oldest operation.
  if (queue != Queue::scalar_memory) wait(queue, queue == Queue::lds ? 15 : 63);
}

void EmulatedWave::wait(Queue queue, std::size_t left_in_flight) {
  for (auto& operations = in_flight_[static_cast<int>(queue)]; operations.size() > left_in_flight;
       operations.pop_front()) {
    if (operations.front()) operations.front()();
    if (hazards_) hazards_->complete(queue);
  }
}

WaveChecker& EmulatedWave::observe(AccessKind kind, Scope scope) {
  checker->begin_instruction(dispatch.site_of(*current), kind, scope);
  return *checker;
}

bool EmulatedWave::is_blocked() {
  if (barrier_round_) {
    if (!block.barriers[0].has_ended(*barrier_round_)) return true;
    barrier_round_.reset();
    if (checker) checker->pass_barrier(true);
  }
  return spinning_since_ == dispatch.launch.changes;
}

const Instruction& EmulatedWave::fetch() {
  current = &dispatch.emulator.instruction_at(next_address, indexing());
  next_address += current->bytes;
  return *current;
}

Error EmulatedWave::located(const Fault& error, U64 address) const {
  return Error(
      fmt::format("{}{}{}\n  In wave {} of {} of kernel \"{}\".", dispatch.emulator.line_prefix(address),
                  error.what(), current != nullptr ? "\n      " + current->to_string() : "", index,
                  block.name(), dispatch.launch.kernel_name),
      Error::Kind::fault);
}

Wave::Status EmulatedWave::run(int steps) {
  for (int step = 0; step < steps; ++step) {
    if (is_blocked()) return step == 0 ? Status::blocked : Status::ran;
    const U64 address = next_address;
    current = nullptr;
    try {
      fetch();
      if (mode.skips_vector_instructions() && !current->is_scalar()) {
        if (hazards_) hazards_->skip();
        continue;
      }
      if (hazards_) hazards_->check(*current);
      current->execute(*this);
      ++executed;
    } catch (const Fault& error) {
      throw located(error, address);
    }
    if (ended_) return Status::ended;
  }
  return Status::ran;
}

std::string EmulatedWave::describe() const {
  if (current == nullptr) return "not started";
  const std::string where =
      fmt::format("{}at {:#x}", dispatch.emulator.line_prefix(current->address), current->address);
  if (!barrier_round_) return where + (loop_passes_ > 0 ? ", going round a loop" : ", running");
  return fmt::format("{}, waiting at a barrier that {} of {} waves have reached", where,
                     block.barriers[0].arrived(), block.barriers[0].expected());
}

}  // namespace wavesmith::sim::emu
