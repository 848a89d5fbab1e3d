// The reserved addresses of a mapped pool: which are mapped, and where to map more.
#pragma once

#include <map>

#include "pools/core/sizing.h"

namespace spillway {

class AddressSpace {
 public:
  void add_range(const Extent& range);

  /// A claimed extent has no segment while the driver is mapping or unmapping it.
  void claim(const Extent& extent) { claimed_.emplace(extent.base, Claim{extent}); }
  void unclaim(const Extent& extent) noexcept;
  void set_segment(Address base, Segment* segment) noexcept {
    claimed_.find(base)->second.segment = segment;
  }

  /// Null if nothing is mapped there.
  Segment* segment_at(Address address) const noexcept;

  /// For both of these, the address must be mapped.
  Block* block_up_to(Address address) const noexcept;
  Block& block_at(Address address) const noexcept;

  /// The place for `size` bytes that needs the least mapped, with up to `ahead` bytes more for
  /// later requests. The plan's `block` is 0 if the ranges have no room.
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

  /// The stretches that no block uses. They may include idle segments.
  std::vector<Span> unused_in(const Extent& range) const;
  std::vector<Span> unmapped_in(Span span) const;

  std::vector<Extent> ranges_;
  std::map<Address, Claim> claimed_;
};

}  // namespace spillway
