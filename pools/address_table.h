// A flat table from address to block: open addressing, linear probing, at most half full.
#pragma once

#include <bit>
#include <utility>
#include <vector>

#include "pools/block.h"

namespace spillway {

class AddressTable {
 public:
  /// Makes room for one more block. Only this call can throw.
  void prepare() {
    if (2 * count_ >= slots_.size()) [[unlikely]] {
      grow();
    }
  }

  void insert(Block& block) noexcept {
    slots_[probe(block.address)] = {block.address, &block};
    ++count_;
  }

  Block* find(Address address) const noexcept { return slots_[probe(address)].block; }

  /// Later entries move up into the hole, so that no tombstones lengthen the probes.
  void erase(const Block& block) noexcept {
    size_t hole = probe(block.address);
    for (size_t at = next(hole); slots_[at].block != nullptr; at = next(at)) {
      if (distance(home(slots_[at].address), at) >= distance(hole, at)) {
        slots_[hole] = slots_[at];
        hole = at;
      }
    }
    slots_[hole] = {};
    --count_;
  }

  size_t size() const noexcept { return count_; }

 private:
  struct Slot {
    Address address = 0;
    Block* block = nullptr;
  };

  static constexpr size_t initial_slots = 1024;

  /// Multiplying by 2^64 / phi spreads addresses whose low bits are all zero.
  size_t home(Address address) const noexcept {
    return ((address >> 9) * 0x9E3779B97F4A7C15ULL) >> shift_;
  }
  size_t next(size_t at) const noexcept { return (at + 1) & (slots_.size() - 1); }
  size_t distance(size_t from, size_t to) const noexcept {
    return (to - from) & (slots_.size() - 1);
  }

  /// The slot that holds `address`, or the empty one where it belongs.
  size_t probe(Address address) const noexcept {
    size_t at = home(address);
    while (slots_[at].block != nullptr && slots_[at].address != address) at = next(at);
    return at;
  }

  [[gnu::noinline]] void grow() {
    const auto old = std::exchange(slots_, std::vector<Slot>(2 * slots_.size()));
    --shift_;
    for (const Slot& slot : old) {
      if (slot.block != nullptr) slots_[probe(slot.address)] = slot;
    }
  }

  std::vector<Slot> slots_{initial_slots};
  int shift_ = 64 - std::countr_zero(initial_slots);
  size_t count_ = 0;
};

}  // namespace spillway
