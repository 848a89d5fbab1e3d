// A pool whose pages are granules, mapped side by side in reserved addresses. A block may span
// many, so the granules in a gap are idle pages like any other, and can go back while no block
// moves.
//
// Blocks tile each run of adjacent granules. A block's page is the granule in which it starts, and
// a granule's first block is the lowest that starts in it, if any does.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "pools/pool.h"

namespace spillway {

/// Where a request can go, once some more granules are mapped.
struct Placement {
  Address start = 0;
  std::vector<Extent> granules;
  size_t bytes = 0;  ///< Of those.
};

class MappedPool final : public Pool {
 public:
  MappedPool(BlockStore& store, size_t alignment) : Pool(store), alignment_(alignment) {}

  Block* take(size_t request, FreeIndex::Search search = FreeIndex::Search::quick) noexcept;

  /// Null if any of that place has been taken or unmapped since it was chosen.
  Block* take_at(Address start, size_t request) noexcept;

  void release(Block& block) noexcept override;

  /// The place that needs the least mapped, with up to `ahead` more after it for later requests.
  /// Empty if the reserved addresses have no room.
  std::optional<Placement> place(size_t request, size_t ahead,
                                 const sizing::Pressure& device) const;

  void add_range(const Extent& range);

  /// The granule starts as free space. Changes nothing if it throws.
  void add(Page& granule);

  /// How much of the idle granules blocks may pin without filling, beyond the usual rounding.
  size_t likely_overhang() const noexcept;

  /// For an idle granule. Its addresses stay out of use until `vacate` says that it is unmapped.
  void evict(Page& granule) noexcept override;
  void vacate(const Page& granule) noexcept;

  /// For a context that has ended, once every granule is evicted.
  void forget_ranges() noexcept;

  const Block* block_up_to(const Page& granule, Address address) const noexcept override {
    return starts_up_to(granule, address);
  }

  /// Whether blocks tile each run, and each granule counts those that are in use.
  bool invariant() const;

 private:
  /// Addresses that no block uses. Some may have idle granules.
  struct Span {
    Address start = 0;
    Address end = 0;
  };

  std::vector<Span> spans_in(const Extent& range) const;
  std::vector<Span> holes_in(Span span) const;

  /// Null if none is mapped there, or it is on its way out.
  Page* granule_at(Address address) const noexcept;
  Block* starts_up_to(const Page& granule, Address address) const noexcept;
  Block& block_at(const Page& granule, Address address) const noexcept;

  Block& occupy(Block& block, size_t request) noexcept override;

  /// Cuts a gap that is in no list. The part below goes into one, and the part above is returned.
  Block& from(Block& gap, Address start) noexcept;
  Block& cut(Block& block, size_t size) noexcept;
  void merge_with_above(Block& block) noexcept;

  size_t alignment_;
  std::vector<Extent> ranges_;
  std::map<Address, Page*> granules_;  ///< An evicted one stays, with no pool, until it is vacated.
};

}  // namespace spillway
