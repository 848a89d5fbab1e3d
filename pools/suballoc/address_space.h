// Tracks the virtual address ranges that a `MappedPool` has reserved: which parts have segments
// mapped into them, and where to map more.
#pragma once

#include <map>

#include "pools/core/sizing.h"

namespace spillway {

class AddressSpace {
 public:
  /// Adds a range of addresses that the backend has reserved.
  void add_range(const Extent& range);

  /// Marks the addresses of `extent` as taken, so that `place` doesn't plan another mapping there.
  /// The driver maps and unmaps without the arena's lock, and during those calls the extent is
  /// claimed but has no segment.
  void claim(const Extent& extent) { claimed_.emplace(extent.base, Claim{extent}); }

  /// Ends a claim. Does nothing if the claim at that address belongs to another lifetime of the
  /// context, as the driver may reuse addresses after a context is destroyed.
  void unclaim(const Extent& extent) noexcept;

  /// Records the segment, or null, of the claimed extent that starts at `base`.
  void set_segment(Address base, Segment* segment) noexcept {
    claimed_.find(base)->second.segment = segment;
  }

  /// Returns the segment that contains `address`, or null if nothing is mapped there.
  Segment* segment_at(Address address) const noexcept;

  /// Returns a block that starts at or below `address`, from which `Block::above` leads to the
  /// block that contains the address. The address must be mapped.
  Block* block_up_to(Address address) const noexcept;

  /// Returns the block, free or not, that contains `address`. The address must be mapped.
  Block& block_at(Address address) const noexcept;

  /// Chooses the place for a block of `size` bytes that needs the least new memory, and returns the
  /// extents to map there, each of at most `segment_size` bytes. If anything has to be mapped, the
  /// plan also covers as many further blocks of that size as fit in `ahead` bytes. The plan's
  /// `block` is the chosen address, or 0 if no reserved range has room.
  GrowthPlan place(size_t size, size_t ahead, size_t segment_size) const;

 private:
  struct Claim {
    Extent extent;
    Segment* segment = nullptr;
  };

  struct Span {
    Address start = 0;
    Address end = 0;
  };

  /// Returns the spans of `range` in which no block is in use. A span may consist of unmapped
  /// addresses, idle segments, and the free blocks at the edges of the neighbouring busy segments.
  std::vector<Span> unused_in(const Extent& range) const;

  /// Returns the holes in `span`: the parts that are neither mapped nor claimed.
  std::vector<Span> unmapped_in(Span span) const;

  std::vector<Extent> ranges_;
  std::map<Address, Claim> claimed_;  ///< By base address.
};

}  // namespace spillway
