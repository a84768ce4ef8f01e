#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <unordered_set>
#include <vector>

#include "sim/checker/written_ranges.hpp"

namespace wavesmith::sim {

// A device's memory. Allocations lie gigabytes apart in an address space of their own, so that an access that
// overruns one does not land in another. Their pages are mapped and poisoned only when first touched.
// Several threads may access it at once, while none allocates or releases.
class GlobalMemory {
  struct Allocation;

 public:
  // Whatever is written to the memory while one of these lives is undone when it ends. No allocation may be
  // released meanwhile.
  class Trial {
   public:
    explicit Trial(GlobalMemory& memory) : memory_(memory) { memory.trial_ = this; }
    Trial(const Trial&) = delete;
    Trial& operator=(const Trial&) = delete;
    ~Trial();

   private:
    friend GlobalMemory;
    void save_pages(Allocation& allocation, std::uint64_t address, std::uint64_t bytes);

    GlobalMemory& memory_;
    std::unordered_set<std::uint64_t> saved_addresses_;
    std::vector<std::pair<std::byte*, std::vector<std::byte>>> saved_pages_;
  };

  // For a loop of accesses, most of which are to the same allocation.
  class Cursor {
   public:
    explicit Cursor(GlobalMemory& memory) : memory_(memory) {}

    // As `GlobalMemory::access`.
    std::byte* access(std::uint64_t address, std::uint64_t bytes) {
      const std::uint64_t offset = address - ready_.address;
      if (offset < ready_.bytes && bytes <= ready_.bytes - offset) return ready_.host + offset;
      ready_ = memory_.prepare(address, bytes);
      return ready_.host + (address - ready_.address);
    }

   private:
    friend GlobalMemory;
    // Memory that needs no more checks, poison or saving.
    struct Range {
      std::uint64_t address = 0;
      std::uint64_t bytes = 0;
      std::byte* host = nullptr;
    };

    GlobalMemory& memory_;
    Range ready_;
  };

  GlobalMemory() = default;
  GlobalMemory(const GlobalMemory&) = delete;
  GlobalMemory& operator=(const GlobalMemory&) = delete;

  // Memory that will hardly be touched may be more than the computer has.
  std::uint64_t allocate(std::uint64_t bytes, bool is_hardly_touched = false);
  // Gives the caller's own memory an address, with the same alignment.
  std::uint64_t adopt(std::byte* host, std::uint64_t bytes);
  void release(std::uint64_t address);
  // The address of 16 bytes of zeros, which a code object would carry with it.
  std::uint64_t zero_bytes();

  // Faults unless one allocation holds the whole range.
  std::byte* access(std::uint64_t address, std::uint64_t bytes) {
    return Cursor(*this).access(address, bytes);
  }

  // To the end of its allocation. Faults if it is in none.
  std::uint64_t bytes_from(std::uint64_t address) {
    const Allocation& allocation = find(address, 1);
    return allocation.address + allocation.bytes - address;
  }

  // Whether an allocation holds these bytes, and others too.
  [[nodiscard]] bool is_part_of_allocation(std::uint64_t address, std::uint64_t bytes) const {
    const auto after = allocations_.upper_bound(address);
    if (after == allocations_.begin()) return false;
    const Allocation& allocation = std::prev(after)->second;
    return allocation.holds(address, bytes) && bytes < allocation.bytes;
  }

  [[nodiscard]] bool in_one_allocation(std::uint64_t first, std::uint64_t second) const {
    return allocations_.upper_bound(first) == allocations_.upper_bound(second);
  }

  // The start and the size of the allocation that holds this byte. Zeros if there is none.
  [[nodiscard]] std::pair<std::uint64_t, std::uint64_t> allocation_at(std::uint64_t address) const;
  // Whether its page has been touched, or is the caller's.
  [[nodiscard]] bool has_content(std::uint64_t address) const;

  [[nodiscard]] bool is_on_trial() const { return trial_ != nullptr; }

  WrittenRanges written;  // Complete only while the checker is on.

 private:
  static constexpr std::uint64_t page_bytes = 4096;

  struct Allocation {
    std::uint64_t address;
    std::uint64_t bytes;
    std::byte* host;
    std::vector<std::atomic<bool>> touched;  // By page. Empty for the caller's memory.
    std::atomic<std::uint64_t> untouched_pages;

    [[nodiscard]] bool holds(std::uint64_t start, std::uint64_t size) const {
      return start - address <= bytes && size <= bytes - (start - address);
    }
  };

  std::uint64_t free_address(std::uint64_t bytes);
  Allocation& find(std::uint64_t address, std::uint64_t bytes);
  Allocation& add(std::uint64_t address, std::uint64_t bytes, std::byte* host);
  Allocation& search(std::uint64_t address, std::uint64_t bytes);
  std::byte* touch(Allocation& allocation, std::uint64_t offset, std::uint64_t size);
  // Gives a range that holds these bytes.
  Cursor::Range prepare(std::uint64_t address, std::uint64_t bytes);
  static std::uint64_t next_epoch();

  std::map<std::uint64_t, Allocation> allocations_;
  std::uint64_t epoch_ = next_epoch();  // No other memory has it, and a release changes it.
  std::mutex poisoning_;
  Trial* trial_ = nullptr;
  alignas(16) std::array<std::byte, 16> zeros_{};
  std::uint64_t zeros_address_ = 0;
  std::uint64_t next_address_ = 0;
  std::uint64_t allocated_bytes_ = 0;
};

}  // namespace wavesmith::sim
