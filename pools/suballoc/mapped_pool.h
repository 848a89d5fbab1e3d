// A pool whose segments are mapped side by side in reserved addresses. A block may span many, so
// the segments in a gap are idle like any other, and can be released although no block moves.
//
// Blocks tile each run of adjacent segments. A block's segment is the one in which it starts, and a
// segment's first block is the lowest that starts in it, if any does.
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

  Block* take(size_t request, FreeIndex::Search search = FreeIndex::Search::quick) noexcept;

  /// Picks the place that needs the least mapped, and maps what `size` allows beyond the request.
  GrowthPlan plan(size_t request, size_t size, const sizing::Pressure& device) const override;
  size_t least_growth(size_t request, size_t size, const sizing::Pressure& device) const override;
  void add(Segment& segment) noexcept override;

  /// Returns null if another thread has taken or released part of the place since it was picked.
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
  Block& cut(Block& block, size_t size) noexcept;
  void merge_with_above(Block& block) noexcept;

  size_t alignment_;
  size_t device_bytes_;
  AddressSpace space_;
};

}  // namespace spillway
