// The pool behind SPILLWAY_POOL=mapped. It maps its segments side by side into reserved virtual
// addresses, and a block may span many segments. A segment that lies wholly inside a gap (a free
// block) is idle, so its memory can go back to the driver without moving any live block.
//
// Blocks cover each run of adjacent segments completely. `Block::segment` is the segment in which
// the block starts. `Segment::first` is the lowest block that starts in the segment, or null if no
// block does.
#pragma once

#include "pools/suballoc/address_space.h"
#include "pools/suballoc/pool.h"

namespace spillway {

class MappedPool final : public Pool {
 public:
  MappedPool(BlockStore& store, Backend& backend, size_t alignment, size_t device_bytes)
      : Pool(store, backend, {.listed_as = PoolKind::mapped, .shared = true}),
        alignment_(alignment),
        device_bytes_(device_bytes) {}

  /// Serves `request` from a free block, or returns null.
  Block* take(size_t request, FreeIndex::Search search = FreeIndex::Search::quick) noexcept;

  /// Chooses the address for `request` that needs the least new memory, and plans to map up to
  /// `size - request` bytes beyond it for later requests. If the reserved ranges have no room, the
  /// plan asks for another range instead.
  GrowthPlan plan(size_t request, size_t size, const sizing::Pressure& device) const override;

  /// Returns how much must be mapped for `request` alone. Free space beside the new segments can
  /// make that less than the request.
  size_t least_growth(size_t request, size_t size, const sizing::Pressure& device) const override;

  /// Links the segment to any segments that adjoin it, and merges its space with their free blocks.
  void add(Segment& segment) noexcept override;

  /// Returns null if another thread has allocated or unmapped part of the space at `start` since
  /// `plan` chose it.
  Block* take_at(Segment& segment, Address start, size_t request) noexcept override;
  void release(Block& block) noexcept override;

  /// The segment must be idle.
  void remove(Segment& segment) noexcept override;
  size_t likely_overhang(const std::list<Segment>& idle) const noexcept override;

  const Block* block_up_to(const Segment& /*segment*/, Address address) const noexcept override {
    return space_.block_up_to(address);
  }
  void add_addresses(const Extent& range) override { space_.add_range(range); }
  void forget_addresses() noexcept override { space_ = {}; }
  void claim(const Extent& extent) override { space_.claim(extent); }
  void unclaim(const Extent& extent) noexcept override { space_.unclaim(extent); }

 private:
  /// Takes `size` bytes at `start` out of a free block, and leaves the rest of it free.
  Block& carve(Block& gap, Address start, size_t size) noexcept;

  /// Like `Pool::split`, but also finds the segment in which the upper part starts.
  Block& cut(Block& block, size_t size) noexcept;

  /// Like `Pool::absorb_above`, but also keeps `Segment::first` correct.
  void merge_with_above(Block& block) noexcept;

  size_t alignment_;
  size_t device_bytes_;
  AddressSpace space_;
};

}  // namespace spillway
