// A flat table from address to block: open addressing, linear probing, at most half full.
#pragma once

#include <bit>
#include <utility>

#include "pools/block.h"
#include "pools/huge_page_allocator.h"
#include "pools/sizing.h"

namespace spillway {

class AddressTable {
 public:
  /// Makes room for one more block. Only this call can throw.
  void prepare() {
    if (count_ >= most_) [[unlikely]] {
      grow();
    }
  }

  void insert(Block& block) noexcept {
    slots_[probe(block.address)] = {block.address, &block};
    ++count_;
  }

  Block* find(Address address) const noexcept { return slots_[probe(address)].block; }

  /// Removes the block at `address`, if there is one. Later entries move up into the hole, so that
  /// no tombstones lengthen the probes.
  Block* take(Address address) noexcept {
    size_t hole = probe(address);
    Block* block = slots_[hole].block;
    if (block == nullptr) return nullptr;
    for (size_t at = next(hole); slots_[at].block != nullptr; at = next(at)) {
      if (distance(home(slots_[at].address), at) >= distance(hole, at)) {
        slots_[hole] = slots_[at];
        hole = at;
      }
    }
    slots_[hole] = {};
    --count_;
    return block;
  }

  size_t size() const noexcept { return count_; }

 private:
  struct Slot {
    Address address = 0;
    Block* block = nullptr;
  };

  /// Each collision is a mispredicted branch, so a table is kept sparse while that costs little.
  static constexpr size_t most_blocks(size_t slots) { return slots / (slots < 65536 ? 8 : 2); }
  static constexpr size_t initial_slots = sizing::granule / sizing::small_alignment;

  /// Granules are spread by multiplying with 2^64 / phi, but neighbours in one stay neighbours
  /// here. So a program that works through very many blocks in order doesn't miss the cache for
  /// each.
  size_t home(Address address) const noexcept {
    const size_t spread = (address / sizing::granule * 0x9E3779B97F4A7C15ULL) >> shift_;
    return (spread + address / sizing::small_alignment) & last_;
  }

  /// Probes step over a granule's run of slots, which may be full. The step is odd, so that they
  /// reach every slot, and its inverse turns a difference of slots back into a number of steps.
  static constexpr std::uint64_t step = 5063;
  static constexpr std::uint64_t inverse_step = 0x13777AEB1E15BDF7;
  static_assert(step > sizing::granule / sizing::small_alignment && step * inverse_step == 1);

  size_t next(size_t at) const noexcept { return (at + step) & last_; }
  size_t distance(size_t from, size_t to) const noexcept {
    return (to - from) * inverse_step & last_;
  }

  /// The slot that holds `address`, or the empty one where it belongs.
  size_t probe(Address address) const noexcept {
    size_t at = home(address);
    while (slots_[at].address != address && slots_[at].block != nullptr) at = next(at);
    return at;
  }

  [[gnu::noinline]] void grow() {
    const auto old = std::exchange(slots_, HugePageVector<Slot>(2 * slots_.size()));
    --shift_;
    last_ = slots_.size() - 1;
    most_ = most_blocks(slots_.size());
    for (const Slot& slot : old) {
      if (slot.block != nullptr) slots_[probe(slot.address)] = slot;
    }
  }

  HugePageVector<Slot> slots_{initial_slots};
  int shift_ = 64 - std::countr_zero(initial_slots);
  size_t last_ = initial_slots - 1;
  size_t most_ = most_blocks(initial_slots);
  size_t count_ = 0;
};

}  // namespace spillway
