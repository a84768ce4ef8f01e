// Tells the checker what each operation did, once it has done it. Addresses have passed the bounds checks by
// then.
#include <utility>

#include "sim/interpreter/wave.hpp"
#include "support/bits.hpp"

namespace wavesmith::sim {

using ir::Opcode;

const Block& InterpretedWave::owner_of(const Registers& pointer, int lane) const {
  return pointer.type.space == AddressSpace::shared ? block_
                                                    : block_.peer(SharedAddress{pointer(lane)}.rank());
}

// A vector of more than 16 bytes, or of an odd size, takes several instructions.
void InterpretedWave::observe_lanes(const Registers& pointer, Lanes lanes, int bytes, SharedAccess access,
                                    bool as_one_wave) {
  const bool is_global = pointer.type.space == AddressSpace::global;
  WaveChecker::LaneAddresses part{.lanes = lanes, .bytes = access_alignment(bytes)};
  for_each_lane(lanes, [&](int lane) {
    const bool changes_nothing = ((unchanged_lanes_ >> lane) & 1) != 0;
    const int who = as_one_wave ? whole_wave : lane;
    part.addresses[lane] = is_global ? pointer(lane) : SharedAddress{pointer(lane)}.offset();
    if (is_global) return checker_->touch_global(pointer(lane), bytes, who, changes_nothing);
    checker_->touch_shared(owner_of(pointer, lane), SharedAddress{pointer(lane)}.offset(), bytes, who,
                           changes_nothing);
  });
  for (int done = 0; done < bytes; done += part.bytes) {
    is_global ? checker_->count_global(part) : checker_->count_shared(access, part);
    for (std::uint64_t& address : part.addresses) address += part.bytes;
  }
}

void InterpretedWave::observe_atomic(const Operation& operation) {
  const Registers pointer = operand(operation, 0);
  const auto order = operation.attribute<Order>(0);
  const bool reads = operation.opcode != Opcode::atomic_store;
  const int size = byte_size(pointer.type.element);
  const int bytes = reads ? result(operation).type.bytes() : size;
  checker_->begin(
      operation.where,
      operation.opcode == Opcode::atomic_load ? AccessKind::atomic_read : AccessKind::atomic_write,
      operation.attribute<Scope>(1));
  // An acquire also orders the access that makes it, and a release must cover its own. So the order is: take
  // what was published, touch the bytes, and publish.
  const auto synchronize = [&](int lane, bool keeps, bool writes) {
    for (int byte = 0; byte < bytes; byte += size) {
      if (pointer.type.space == AddressSpace::global) {
        checker_->synchronize_global(pointer(lane) + byte, order, keeps, writes);
      } else {
        checker_->synchronize_shared(owner_of(pointer, lane), SharedAddress{pointer(lane)}.offset() + byte,
                                     order, keeps, writes);
      }
    }
  };
  for_each_lane(lanes_, [&](int lane) {
    const bool failed = operation.opcode == Opcode::compare_exchange &&
                        result(operation)(lane) != operand(operation, 1)(lane);
    synchronize(lane, reads, operation.opcode != Opcode::atomic_load && !failed);
  });
  // What an atomic store finds there does not matter.
  unchanged_lanes_ = reads ? 0 : lanes_;
  observe_lanes(pointer, lanes_, bytes, SharedAccess::write);
  checker_->end_atomic(order);
}

void InterpretedWave::observe_buffer(const Operation& operation, AccessKind kind, int bytes) {
  checker_->begin(operation.where, kind);
  WaveChecker::LaneAddresses access{.bytes = bytes};
  for_each_lane(lanes_, [&](int lane) {
    const std::uint64_t size = operand(operation, 1)(lane);
    const std::uint64_t offset = operand(operation, 2)(lane);
    if (offset >= size) return;
    access.lanes |= 1ULL << lane;
    access.addresses[lane] = operand(operation, 0)(lane) + offset;
    checker_->touch_global(
        access.addresses[lane], static_cast<int>(std::min<std::uint64_t>(bytes, size - offset)),
        kind == AccessKind::copy_read ? whole_wave : lane, ((unchanged_lanes_ >> lane) & 1) != 0);
  });
  checker_->count_global(access);
}

void InterpretedWave::observe_copy(const Operation& operation) {
  const bool on_hopper = operation.opcode == Opcode::copy_async;
  const int bytes = operation.attribute(on_hopper ? 0 : 1);
  if (operation.opcode == Opcode::buffer_load_to_lds) {
    observe_buffer(operation, AccessKind::copy_read, bytes);
  } else {
    checker_->begin(operation.where, AccessKind::copy_read);
    observe_lanes(operand(operation, on_hopper ? 1 : 0),
                  on_hopper ? lanes_where(operand(operation, 2)) : lanes_, bytes, SharedAccess::read,
                  !on_hopper);
  }
  checker_->begin(operation.where, AccessKind::copy_write);
  if (on_hopper) {
    observe_lanes(operand(operation, 0), lanes_, bytes, SharedAccess::write);
  } else {
    // AMD's wait is the whole wave's, so afterwards any lane may read what any other copied.
    const Registers base = operand(operation, operation.operands.size() - 1);
    for_each_lane(lanes_, [&](int lane) {
      checker_->touch_shared(block_, SharedAddress{base(lane)}.offset() + lane * (bytes == 4 ? 4 : 16), bytes,
                             whole_wave);
    });
  }
  const int lane = std::countr_zero(lanes_);
  watched_.push_back(
      {checker_->in_flight(), AccessKind::copy_write, lanes_, copies_[lane].pending.back().group});
}

void InterpretedWave::observe_tma(const Operation& operation, int lane) {
  const bool is_store = operation.opcode == Opcode::tma_store;
  const TensorCopy copy = tensor_copy(operation, lane);
  const bool multicasts = !is_store && operation.attribute<bool>(0);
  // A multicast has read its source once any of its barriers says so, which one agent's time cannot express.
  const AccessKind source = multicasts ? AccessKind::read : AccessKind::copy_read;
  if (is_store && operation.attribute<bool>(0)) {
    checker_->begin(operation.where, AccessKind::atomic_write, Scope::device);
  } else {
    checker_->begin(operation.where, is_store ? AccessKind::tma_write : source);
  }
  copy.for_each_global_row(is_store, [&](std::uint64_t address, int bytes) {
    checker_->touch_global(address, bytes, whole_wave);
    checker_->count_global_range(address, bytes);
  });
  const auto touch_box = [&](const Block& owner) {
    for (int byte = 0; byte < copy.bytes(); byte += 16) {
      checker_->touch_shared(owner, swizzled(copy.shared.offset() + byte, copy.map.swizzle_bytes), 16,
                             whole_wave);
    }
  };
  if (is_store) {
    checker_->begin(operation.where, AccessKind::tma_read);
    touch_box(block_);
    watched_.push_back(
        {checker_->in_flight(), AccessKind::tma_read, 1ULL << lane, tensor_stores_[lane].commits});
    return;
  }

  for_each_lane(receivers_of(operation, lane), [&](int rank) {
    checker_->begin(operation.where, AccessKind::tma_write);
    touch_box(block_.peer(rank));
    checker_->finishes_on(block_.peer(rank), SharedAddress{operand(operation, 2)(lane)}.offset());
  });
}

void InterpretedWave::observe_wgmma(const Operation& operation) {
  checker_->begin(operation.where, AccessKind::wgmma_read);
  const int from_shared = operand(operation, 1).type == u64 ? 2 : 1;
  for (auto read = wgmma_reads_.end() - from_shared; read != wgmma_reads_.end(); ++read) {
    for (const int offset : read->operand.units()) checker_->touch_shared(block_, offset, 16, whole_wave);
  }
  watched_.push_back({checker_->in_flight(), AccessKind::wgmma_read, lanes_, wgmma_commits_ + 1});
  if (index_ % 4 == 0) checker_->count_matrix_instruction();
}

void InterpretedWave::observe_completions() {
  const auto has_landed = [](const auto& queues, const Watched& work) {
    bool landed = true;
    for_each_lane(work.lanes, [&](int lane) {
      landed = landed && (queues[lane].pending.empty() || queues[lane].pending[0].group > work.group);
    });
    return landed;
  };
  std::erase_if(watched_, [&](const Watched& work) {
    bool over = work.group <= wgmma_finished_;
    if (work.kind == AccessKind::copy_write) over = has_landed(copies_, work);
    if (work.kind == AccessKind::tma_read) over = has_landed(tensor_stores_, work);
    if (over) checker_->complete(work.access);
    return over;
  });
}

void InterpretedWave::observe_mbarrier(const Operation& operation) {
  const Registers pointer = operand(operation, 0);
  const bool initializes = operation.opcode == Opcode::mbarrier_init;
  checker_->begin(operation.where, initializes ? AccessKind::mbarrier_init : AccessKind::mbarrier_use);
  std::optional<std::uint64_t> previous;
  for_each_lane(lanes_, [&](int lane) {
    if (std::exchange(previous, pointer(lane)) == pointer(lane)) return;
    const SharedAddress address{pointer(lane)};
    if (initializes) return checker_->mbarrier_init(address.offset(), lane);
    if (operation.opcode == Opcode::mbarrier_wait) return checker_->mbarrier_wait(address.offset());
    checker_->mbarrier_arrive(block_.peer(address.rank()), address.offset());
  });
  if (operation.opcode == Opcode::mbarrier_arrive) checker_->order_lanes();
}

void InterpretedWave::observe_awaited_copies(const Operation& operation) {
  std::vector<AccessId> copies;
  std::erase_if(watched_, [&](const Watched& work) {
    if (work.kind == AccessKind::copy_write) copies.push_back(work.access);
    return work.kind == AccessKind::copy_write;
  });
  checker_->begin(operation.where, AccessKind::mbarrier_use);
  checker_->copies_finish_on(SharedAddress{operand(operation, 0)(0)}.offset(), std::move(copies));
}

void InterpretedWave::observe(const Operation& operation) {
  const auto begin = [&](AccessKind kind = AccessKind::read) { checker_->begin(operation.where, kind); };
  switch (operation.opcode) {
    case Opcode::load:
      begin();
      return observe_lanes(operand(operation, 0), lanes_where(operand(operation, 1)),
                           result(operation).type.bytes(), SharedAccess::read);
    case Opcode::store:
      begin(AccessKind::write);
      return observe_lanes(operand(operation, 0), lanes_where(operand(operation, 2)),
                           operand(operation, 1).type.bytes(), SharedAccess::write);
    case Opcode::read_transposed:
      begin();
      return observe_lanes(operand(operation, 0), lanes_, 8, SharedAccess::read_transposed, true);
    case Opcode::load_matrices:
      begin();
      return observe_lanes(operand(operation, 0), low_bits(4 * result(operation).type.length), 16,
                           SharedAccess::read, true);
    case Opcode::store_matrices:
      begin(AccessKind::write);
      return observe_lanes(operand(operation, 0), low_bits(4 * operand(operation, 1).type.length), 16,
                           SharedAccess::write, true);
    case Opcode::atomic_load:
    case Opcode::atomic_store:
    case Opcode::atomic_update:
    case Opcode::compare_exchange: return observe_atomic(operation);
    case Opcode::buffer_load:
      return observe_buffer(operation, AccessKind::read, result(operation).type.bytes());
    case Opcode::buffer_store:
      return observe_buffer(operation, AccessKind::write, operand(operation, 3).type.bytes());
    case Opcode::buffer_load_to_lds:
    case Opcode::global_load_to_lds:
    case Opcode::copy_async: return observe_copy(operation);
    case Opcode::tma_load:
    case Opcode::tma_store: return for_each_lane(lanes_, [&](int lane) { observe_tma(operation, lane); });
    case Opcode::wgmma: return observe_wgmma(operation);
    case Opcode::mma:
    case Opcode::scaled_mma: begin(); return checker_->count_matrix_instruction();
    case Opcode::wait_lds_copies:
    case Opcode::copy_wait:
    case Opcode::tma_store_wait:
    case Opcode::wgmma_wait: return observe_completions();
    case Opcode::mbarrier_init:
    case Opcode::mbarrier_arrive:
    case Opcode::mbarrier_wait: return observe_mbarrier(operation);
    case Opcode::mbarrier_await_copies: return observe_awaited_copies(operation);
    case Opcode::fence:
      begin();
      return checker_->fence(operation.attribute<Order>(0), operation.attribute<Scope>(1));
    case Opcode::wave_barrier: return checker_->order_lanes();
    case Opcode::fence_async_proxy: return checker_->fence_async_proxy(lanes_);
    case Opcode::fence_mbarrier_init: return checker_->fence_mbarrier_init();
    case Opcode::yield:
      if (!frames_.empty()) return;
      begin();
      return checker_->end();
    default: return;
  }
}

void InterpretedWave::observe_arrival(const Operation& operation, const Barrier& barrier,
                                      std::uint64_t round) {
  observe_completions();
  checker_->begin(operation.where, AccessKind::read);
  checker_->arrive_at(barrier, round, operation.opcode == Opcode::cluster_start_barrier);
  if (&barrier == &block_.cluster.barrier) checker_->meet_cluster();
}

}  // namespace wavesmith::sim
