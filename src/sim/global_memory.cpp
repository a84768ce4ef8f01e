#include "sim/global_memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include "sim/fault.hpp"
#include "support/bits.hpp"
#include "support/fail.hpp"

namespace wavesmith::sim {
namespace {

// More than any 32-bit byte offset can jump. Addresses keep to the 48 bits of an AMD buffer descriptor.
constexpr std::uint64_t gap_bytes = 1ULL << 32;
constexpr std::uint64_t address_limit = 1ULL << 48;

}  // namespace

std::byte* GlobalMemory::touch(Allocation& allocation, std::uint64_t offset, std::uint64_t size) {
  for (std::uint64_t page = offset / page_bytes;
       page < allocation.touched.size() && page * page_bytes < offset + size; ++page) {
    if (allocation.touched[page]) continue;
    const std::scoped_lock lock(poisoning_);
    if (allocation.touched[page]) continue;
    std::memset(allocation.host + page * page_bytes, poison, page_bytes);
    allocation.touched[page] = true;
    --allocation.untouched_pages;
  }
  return allocation.host + offset;
}

GlobalMemory::Cursor::Range GlobalMemory::prepare(std::uint64_t address, std::uint64_t bytes) {
  Allocation& allocation = find(address, bytes);
  if (trial_ != nullptr) {
    trial_->save_pages(allocation, address, bytes);
  } else if (allocation.untouched_pages == 0) {
    return {allocation.address, allocation.bytes, allocation.host};
  }
  const std::uint64_t offset = address - allocation.address;
  touch(allocation, offset, bytes);
  const std::uint64_t first = offset - offset % page_bytes;
  const std::uint64_t end =
      bytes == 0 ? first : std::min(round_up(offset + bytes, page_bytes), allocation.bytes);
  return {allocation.address + first, end - first, allocation.host + first};
}

void GlobalMemory::Trial::save_pages(Allocation& allocation, std::uint64_t address, std::uint64_t bytes) {
  const std::uint64_t first = address - allocation.address;
  for (std::uint64_t offset = first - first % page_bytes; offset < first + bytes; offset += page_bytes) {
    if (!saved_addresses_.insert(allocation.address + offset).second) continue;
    const std::uint64_t size = std::min(page_bytes, allocation.bytes - offset);
    std::byte* page = memory_.touch(allocation, offset, size);
    saved_pages_.emplace_back(page, std::vector(page, page + size));
  }
}

GlobalMemory::Trial::~Trial() {
  memory_.trial_ = nullptr;
  // The caller's memory may be wrapped twice, so the oldest copy goes back last. It may also be read-only.
  for (auto saved = saved_pages_.rbegin(); saved != saved_pages_.rend(); ++saved) {
    const auto& [page, content] = *saved;
    if (std::memcmp(page, content.data(), content.size()) != 0) std::ranges::copy(content, page);
  }
}

// Addresses are used again as late as possible, so that a stale pointer faults.
std::uint64_t GlobalMemory::free_address(std::uint64_t bytes) {
  for (int laps = 0; laps < 2;) {
    const std::uint64_t address = next_address_ + gap_bytes;
    const auto neighbour = allocations_.lower_bound(next_address_);
    if (address + bytes + gap_bytes > address_limit) {
      next_address_ = 0;
      ++laps;
    } else if (neighbour != allocations_.end() && neighbour->first < address + bytes + gap_bytes) {
      next_address_ = round_up(neighbour->first + neighbour->second.bytes, page_bytes);
    } else {
      next_address_ = round_up(address + bytes + page_bytes, page_bytes);
      return address;
    }
  }
  fail("the simulator has no addresses left for {} bytes, with {} buffers alive.", bytes,
       allocations_.size());
}

GlobalMemory::Allocation& GlobalMemory::add(std::uint64_t address, std::uint64_t bytes, std::byte* host) {
  Allocation& allocation = allocations_[address];
  allocation.address = address;
  allocation.bytes = bytes;
  allocation.host = host;
  return allocation;
}

std::uint64_t GlobalMemory::allocate(std::uint64_t bytes, bool is_hardly_touched) {
  const auto capacity = static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  const auto refuse = [&] {
    fail("out of memory: the simulator cannot allocate {} bytes. It holds {}, and this computer has {}.",
         bytes, allocated_bytes_, capacity);
  };
  if (allocated_bytes_ + bytes > capacity && !is_hardly_touched) refuse();
  const std::uint64_t address = free_address(bytes);
  const std::uint64_t pages = std::max<std::uint64_t>(round_up(bytes, page_bytes) / page_bytes, 1);
  void* host = mmap(nullptr, pages * page_bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (host == MAP_FAILED) refuse();
  Allocation& allocation = add(address, bytes, static_cast<std::byte*>(host));
  allocation.touched = std::vector<std::atomic<bool>>(pages);
  allocation.untouched_pages = pages;
  allocated_bytes_ += bytes;
  return address;
}

std::uint64_t GlobalMemory::adopt(std::byte* host, std::uint64_t bytes) {
  const std::uint64_t address = free_address(bytes) + reinterpret_cast<std::uintptr_t>(host) % page_bytes;
  add(address, bytes, host);
  written.add(address, address + bytes);
  return address;
}

std::uint64_t GlobalMemory::zero_bytes() {
  if (zeros_address_ == 0) zeros_address_ = adopt(zeros_.data(), zeros_.size());
  return zeros_address_;
}

void GlobalMemory::release(std::uint64_t address) {
  const Allocation& allocation = allocations_.at(address);
  if (!allocation.touched.empty()) {
    munmap(allocation.host, allocation.touched.size() * page_bytes);
    allocated_bytes_ -= allocation.bytes;
  }
  written.forget(address, address + allocation.bytes);
  allocations_.erase(address);
  epoch_ = next_epoch();
}

std::pair<std::uint64_t, std::uint64_t> GlobalMemory::allocation_at(std::uint64_t address) const {
  const auto after = allocations_.upper_bound(address);
  if (after == allocations_.begin() || !std::prev(after)->second.holds(address, 1)) return {0, 0};
  return {std::prev(after)->first, std::prev(after)->second.bytes};
}

bool GlobalMemory::has_content(std::uint64_t address) const {
  const auto [start, bytes] = allocation_at(address);
  if (bytes == 0) return false;
  const std::vector<std::atomic<bool>>& touched = allocations_.at(start).touched;
  return touched.empty() || touched[(address - start) / page_bytes];
}

std::uint64_t GlobalMemory::next_epoch() {
  static std::atomic<std::uint64_t> last = 0;
  return ++last;
}

GlobalMemory::Allocation& GlobalMemory::find(std::uint64_t address, std::uint64_t bytes) {
  thread_local std::pair<std::uint64_t, Allocation*> recent = {0, nullptr};
  auto& [epoch, allocation] = recent;
  if (epoch != epoch_ || !allocation->holds(address, bytes)) {
    allocation = &search(address, bytes);
    epoch = epoch_;
  }
  return *allocation;
}

GlobalMemory::Allocation& GlobalMemory::search(std::uint64_t address, std::uint64_t bytes) {
  auto nearest = allocations_.upper_bound(address + gap_bytes / 2);
  if (nearest != allocations_.begin()) {
    Allocation& allocation = (--nearest)->second;
    if (allocation.holds(address, bytes)) return allocation;
    if (address < allocation.address + allocation.bytes + gap_bytes / 2) {
      fault("out of bounds: {} bytes at offset {} of a global buffer of {} bytes.", bytes,
            static_cast<std::int64_t>(address - allocation.address), allocation.bytes);
    }
  }
  fault("out of bounds: {} bytes at global address {:#x}, which is in no buffer.", bytes, address);
}

}  // namespace wavesmith::sim
