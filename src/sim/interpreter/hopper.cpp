#include "sim/interpreter/wave.hpp"
#include "sim/tensor_addition.hpp"
#include "support/bits.hpp"

namespace wavesmith::sim {

using ir::Opcode;

bool InterpretedWave::set_registers(int count) {
  if (has_set_registers_) fault("a warpgroup may use `set_registers` only once.");
  const int wanted = count - program_.function().entry_registers();
  if (wanted > block_.spare_registers) return false;
  block_.spare_registers -= wanted;
  has_set_registers_ = true;
  return true;
}

void InterpretedWave::require_previous_kernel_ended() const {
  if (previous_kernel_may_run_ && !reads_constants_) {
    fault(
        "this touches global memory while the previous kernel may still be running.\n  Put "
        "`wait_for_previous_kernel` before it, in every wave, or `declare_constant` what no running kernel "
        "writes.");
  }
}

bool InterpretedWave::wait_on_mbarrier(const Operation& operation) {
  awaited_mbarrier_ = nullptr;
  for_each_lane(lanes_, [&](int lane) {
    const std::uint64_t parity = operand(operation, 1)(lane);
    if (parity > 1) fault("a parity is 0 or 1, not {}.", sign_extend(parity, 32));
    Mbarrier& barrier = block_.mbarrier({operand(operation, 0)(lane)});
    if (!barrier.try_wait(static_cast<int>(parity), launch_.memory, block_.shared))
      awaited_mbarrier_ = &barrier;
  });
  return awaited_mbarrier_ == nullptr;
}

void InterpretedWave::copy_async(const Operation& operation, int lane) {
  const int bytes = operation.attribute(0);
  const Registers from = operand(operation, 1);
  std::array<std::byte, 16> data{};
  if (operand(operation, 2)(lane) != 0)
    std::memcpy(data.data(), access(from.type, from(lane), bytes, bytes), bytes);
  start_copy(lane, {operand(operation, 0)(lane)}, data, bytes);
}

void InterpretedWave::await_copies(const Operation& operation) {
  require_whole_wave(operation);
  std::vector<LaneCopy> copies;
  for (Queue<LaneCopy>& lane : copies_) {
    copies.insert(copies.end(), lane.pending.begin(), lane.pending.end());
    lane.pending.clear();
  }
  block_.mbarrier({uniform_value(operand(operation, 0), "the mbarrier")}).await(std::move(copies));
  ++launch_.changes;
}

TensorCopy InterpretedWave::tensor_copy(const Operation& operation, int lane) {
  const bool is_store = operation.opcode == Opcode::tma_store;
  const std::size_t first_coordinate = is_store ? 2 : 4;
  TensorCopy copy{.shared = {operand(operation, 1)(lane)}};
  std::memcpy(static_cast<void*>(&copy.map), &launch_.arguments[operand(operation, 0)(lane)],
              sizeof(TensorMap));
  const std::size_t first_offset = operation.operands.size() - operation.attribute<std::size_t>(2);
  for (std::size_t i = first_coordinate; i < operation.operands.size(); ++i) {
    int& number = i < first_offset ? copy.corner.at(i - first_coordinate) : copy.offsets.at(i - first_offset);
    number = static_cast<int>(operand(operation, i)(lane));
  }
  require_previous_kernel_ended();
  copy.validate(block_.shared, is_store);
  ++launch_.changes;
  return copy;
}

Lanes InterpretedWave::receivers_of(const Operation& load, int lane) {
  if (!load.attribute<bool>(0)) return 1ULL << block_.rank;
  const Lanes ranks = operand(load, 3)(lane);
  if (ranks == 0) fault("this multicast goes to no block, as its mask of ranks is 0.");
  return ranks;
}

void InterpretedWave::tma_load(const Operation& operation, int lane) {
  TensorCopy copy = tensor_copy(operation, lane);
  const SharedAddress barrier_address{operand(operation, 2)(lane)};
  block_.mbarrier(barrier_address);
  for_each_lane(receivers_of(operation, lane), [&](int rank) {
    Block& receiver = block_.peer(rank);
    Mbarrier& barrier = receiver.mbarrier(barrier_address.in_rank(rank));
    copy.shared = copy.shared.in_rank(rank);
    std::memset(receiver.shared.access(copy.shared, copy.bytes()), poison, copy.bytes());
    barrier.start(copy);
    if (launch_.options.copies_land_early) barrier.land_one(launch_.memory, receiver.shared);
  });
}

void InterpretedWave::access_matrices(const Operation& operation) {
  require_whole_wave(operation);
  const bool loads = operation.opcode == Opcode::load_matrices;
  const bool transposed = operation.attribute<bool>(0);
  const Registers rows = operand(operation, 0);
  const Registers fragments = loads ? result(operation) : operand(operation, 1);
  for (int element = 0; element < fragments.type.length; ++element) {
    for (int lane = 0; lane < width_; ++lane) {
      Cell cell{lane / 4, 2 * (lane % 4) + element % 2};
      if (transposed) std::swap(cell.row, cell.column);
      const int byte = 2 * cell.column;
      std::byte* place = access(rows.type, rows(8 * (element / 2) + cell.row), 16, 16) + byte;
      if (loads) {
        fragments(lane, element) = read_bits(place, 2);
      } else {
        write_bits(place, 2, fragments(lane, element));
      }
    }
  }
}

bool InterpretedWave::execute_hopper(const Operation& operation) {
  const int number = operation.attribute(0);
  const auto each_lane = [&](auto visit) { for_each_lane(lanes_, visit); };
  const auto land = [&](const TensorStore& store) {
    if (store.adds) return add_box(store.copy, block_.shared, launch_.memory);
    store.copy.store(block_.shared, launch_.memory);
  };
  switch (operation.opcode) {
    case Opcode::cluster_barrier:
    case Opcode::cluster_start_barrier:
      return wait_at(operation, block_.cluster.barrier, launch_.waves_per_block() * launch_.shape.cluster);
    case Opcode::named_barrier: {
      const std::uint64_t id = uniform_value(operand(operation, 0), "a barrier's id");
      if (id < 1 || id > 15) fault("named barriers are 1 to 15, not {}.", sign_extend(id, 32));
      if (operation.attribute<bool>(1)) return wait_at(operation, block_.barriers.at(id), number / width_);
      require_whole_wave(operation);
      const std::uint64_t round = block_.barriers.at(id).arrive(number / width_);
      if (checker_ != nullptr) observe_arrival(operation, block_.barriers.at(id), round);
      break;
    }
    case Opcode::set_registers: require_whole_wave(operation); return set_registers(number);
    case Opcode::wait_for_previous_kernel: previous_kernel_may_run_ = false; break;
    case Opcode::mbarrier_init:
      each_lane([&](int lane) {
        const Registers address = operand(operation, 0);
        access(address.type, address(lane), 8, 8);
        block_.mbarriers.insert_or_assign(SharedAddress{address(lane)}.offset(), Mbarrier(number));
      });
      break;
    case Opcode::mbarrier_arrive:
      each_lane([&](int lane) {
        const Registers pointer = operand(operation, 0);
        const SharedAddress address{pointer(lane)};
        (pointer.type.space == AddressSpace::shared ? block_ : block_.peer(address.rank()))
            .mbarrier(address)
            .arrive(number);
      });
      ++launch_.changes;
      break;
    case Opcode::mbarrier_wait: return wait_on_mbarrier(operation);
    case Opcode::copy_async: each_lane([&](int lane) { copy_async(operation, lane); }); break;
    case Opcode::mbarrier_await_copies: await_copies(operation); break;
    case Opcode::copy_commit: commit_copies(lanes_); break;
    case Opcode::copy_wait: wait_for_copies(lanes_, number); break;
    case Opcode::tma_load: each_lane([&](int lane) { tma_load(operation, lane); }); break;
    case Opcode::tma_store:
      each_lane([&](int lane) {
        const TensorStore store{tensor_stores_[lane].commits, tensor_copy(operation, lane),
                                operation.attribute<bool>(0)};
        if (launch_.options.copies_land_early) return land(store);
        tensor_stores_[lane].pending.push_back(store);
      });
      break;
    case Opcode::tma_store_commit: each_lane([&](int lane) { ++tensor_stores_[lane].commits; }); break;
    case Opcode::tma_store_wait: each_lane([&](int lane) { tensor_stores_[lane].wait(number, land); }); break;
    case Opcode::load_matrices:
    case Opcode::store_matrices: access_matrices(operation); break;
    case Opcode::wgmma: execute_wgmma(operation); break;
    case Opcode::wgmma_fence:
    case Opcode::wgmma_commit:
    case Opcode::wgmma_wait: order_wgmma(operation); break;
    default: break;  // Fences and hints.
  }
  return true;
}

}  // namespace wavesmith::sim
