// A hash table from a block's start address to its `Block` record, which every free looks up. It
// uses open addressing with a fixed probe step, and is at most half full.
#pragma once

#include <span>

#include "pools/base/huge_pages.h"
#include "pools/core/sizing.h"

namespace spillway {

/// Not thread-safe, except for `probably_holds`.
class AddressTable {
 public:
  AddressTable() { resize(sizing::granule / sizing::small_alignment); }

  /// Makes room for one more block, and must come before each `insert`. No other method throws.
  void prepare() {
    if (count_ >= max_count_) [[unlikely]] {
      resize(2 * (index_mask_ + 1));
    }
  }

  void insert(Block& block) noexcept {
    write(probe(block.address), {block.address, &block});
    ++count_;
  }

  Block* find(Address address) const noexcept { return slots_[probe(address)].block; }

  /// Returns whether a block starts at `address`. Needs no lock, but may miss a block while another
  /// thread is changing the table.
  bool probably_holds(Address address) const noexcept {
    // Load the mask first. `resize` stores the two in the opposite order, so the table that is read
    // here is never smaller than the mask says.
    const size_t index_mask = __atomic_load_n(&index_mask_, __ATOMIC_ACQUIRE);
    const Slot* slots = __atomic_load_n(&slots_, __ATOMIC_ACQUIRE);
    for (size_t at = hash(address), tries = 0; tries < index_mask; at += step, ++tries) {
      const Address found = __atomic_load_n(&slots[at & index_mask].address, __ATOMIC_RELAXED);
      if (found == 0) return false;
      if (found == address) return true;
    }
    return false;
  }

  /// Removes and returns the block at `address`, or returns null. Later entries of the probe
  /// sequence move back into the hole (backward-shift deletion), so that no tombstones lengthen the
  /// probes.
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

  /// Fibonacci hashing (multiplying by 2^64 / phi) scatters the 2 MiB granules over the table, but
  /// neighbouring blocks within a granule get neighbouring slots. So a program that frees very many
  /// blocks in address order doesn't take a CPU cache miss for each.
  static size_t hash(Address address) noexcept {
    const size_t spread = (address / sizing::granule * 0x9E3779B97F4A7C15ULL) >> 36;
    return spread + address / sizing::small_alignment;
  }

  /// A granule's blocks may fill a whole run of slots, so the probe step is longer than such a run.
  /// The step is odd, so that probing reaches every slot. `inverse_step` is its inverse modulo
  /// 2^64, with which `distance` turns a difference of indices into a number of probe steps.
  static constexpr std::uint64_t step = 5063;
  static constexpr std::uint64_t inverse_step = 0x13777AEB1E15BDF7;
  static_assert(step > sizing::granule / sizing::small_alignment && step * inverse_step == 1);

  size_t next(size_t at) const noexcept { return (at + step) & index_mask_; }
  size_t distance(size_t from, size_t to) const noexcept {
    return (to - from) * inverse_step & index_mask_;
  }

  /// Returns the index of the slot that holds `address`, or of the empty slot where it belongs.
  size_t probe(Address address) const noexcept {
    size_t at = hash(address) & index_mask_;
    while (slots_[at].address != address && slots_[at].block != nullptr) at = next(at);
    return at;
  }

  void write(size_t at, Slot slot) noexcept {
    __atomic_store_n(&slots_[at].address, slot.address, __ATOMIC_RELAXED);
    slots_[at].block = slot.block;
  }

  [[gnu::noinline]] void resize(size_t slots) {
    const std::span old(slots_, tables_.empty() ? 0 : index_mask_ + 1);
    __atomic_store_n(&slots_, tables_.emplace_back(slots).data(), __ATOMIC_RELEASE);
    __atomic_store_n(&index_mask_, slots - 1, __ATOMIC_RELEASE);
    // Each collision is a mispredicted branch, so the table is kept sparse while that costs little.
    max_count_ = slots / (slots < 65536 ? 8 : 2);
    for (const Slot& slot : old) {
      if (slot.block != nullptr) write(probe(slot.address), slot);
    }
    if (old.size_bytes() >= huge_page) madvise(old.data(), old.size_bytes(), MADV_DONTNEED);
  }

  Slot* slots_ = nullptr;
  size_t index_mask_ = 0;  ///< The number of slots, a power of two, minus 1.
  size_t max_count_ = 0;   ///< The table doubles when it holds this many blocks.
  size_t count_ = 0;

  /// The current table and all earlier ones. Those stay mapped, because `probably_holds` may still
  /// be reading one, but `resize` gives the physical memory of large ones back.
  std::vector<HugePageVector<Slot>> tables_;
};

}  // namespace spillway
