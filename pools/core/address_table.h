// A hash table from address to live block: open addressing, linear probing, at most half full.
#pragma once

#include <span>

#include "pools/base/huge_pages.h"
#include "pools/core/sizing.h"

namespace spillway {

/// One thread at a time may use it, except for `probably_holds`.
class AddressTable {
 public:
  AddressTable() { resize(sizing::granule / sizing::small_alignment); }

  /// Makes room for one more block. Only this call can throw.
  void prepare() {
    if (count_ >= most_) [[unlikely]] {
      resize(2 * (last_ + 1));
    }
  }

  void insert(Block& block) noexcept {
    write(probe(block.address), {block.address, &block});
    ++count_;
  }

  Block* find(Address address) const noexcept { return slots_[probe(address)].block; }

  /// Safe while another thread changes the table, though it may then miss a block that is there.
  bool probably_holds(Address address) const noexcept {
    // In this order, so that the slots are at least as many as `last` says.
    const size_t last = __atomic_load_n(&last_, __ATOMIC_ACQUIRE);
    const Slot* slots = __atomic_load_n(&slots_, __ATOMIC_ACQUIRE);
    for (size_t at = hash(address), tries = 0; tries < last; at += step, ++tries) {
      const Address found = __atomic_load_n(&slots[at & last].address, __ATOMIC_RELAXED);
      if (found == 0) return false;
      if (found == address) return true;
    }
    return false;
  }

  /// Removes the block at `address`, if there is one. Later entries move up into the hole, so that
  /// no tombstones lengthen the probes.
  Block* take(Address address) noexcept {
    size_t hole = probe(address);
    Block* block = slots_[hole].block;
    if (block == nullptr) return nullptr;
    for (size_t at = next(hole); slots_[at].block != nullptr; at = next(at)) {
      if (distance(hash(slots_[at].address), at) >= distance(hole, at)) {
        write(hole, slots_[at]);
        hole = at;
      }
    }
    write(hole, {});
    --count_;
    return block;
  }

 private:
  struct Slot {
    Address address = 0;
    Block* block = nullptr;
  };

  /// Granules are spread by multiplying with 2^64 / phi, but neighbours in one stay neighbours
  /// here. So a program that frees very many blocks in order doesn't miss the cache for each.
  static size_t hash(Address address) noexcept {
    const size_t spread = (address / sizing::granule * 0x9E3779B97F4A7C15ULL) >> 36;
    return spread + address / sizing::small_alignment;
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
    size_t at = hash(address) & last_;
    while (slots_[at].address != address && slots_[at].block != nullptr) at = next(at);
    return at;
  }

  void write(size_t at, Slot slot) noexcept {
    __atomic_store_n(&slots_[at].address, slot.address, __ATOMIC_RELAXED);
    slots_[at].block = slot.block;
  }

  [[gnu::noinline]] void resize(size_t slots) {
    const std::span old(slots_, tables_.empty() ? 0 : last_ + 1);
    __atomic_store_n(&slots_, tables_.emplace_back(slots).data(), __ATOMIC_RELEASE);
    __atomic_store_n(&last_, slots - 1, __ATOMIC_RELEASE);
    // Each collision is a mispredicted branch, so the table is kept sparse while that costs little.
    most_ = slots / (slots < 65536 ? 8 : 2);
    for (const Slot& slot : old) {
      if (slot.block != nullptr) write(probe(slot.address), slot);
    }
    if (old.size_bytes() >= huge_page) madvise(old.data(), old.size_bytes(), MADV_DONTNEED);
  }

  Slot* slots_ = nullptr;
  size_t last_ = 0;
  size_t most_ = 0;
  size_t count_ = 0;

  /// Old tables stay mapped, as `probably_holds` may still be reading one.
  std::vector<HugePageVector<Slot>> tables_;
};

}  // namespace spillway
