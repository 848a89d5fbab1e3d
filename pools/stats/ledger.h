// A ledger keeps the figures of memory that Spillway watches but doesn't allocate: PyTorch's
// tensors, and pinned host memory. It counts the blocks by call site and over time.
#pragma once

#include <deque>
#include <utility>

#include "pools/core/address_table.h"
#include "pools/stats/site_stats.h"
#include "pools/stats/timeline.h"

namespace spillway {

/// Not thread-safe.
class Ledger {
 public:
  /// Describes a block that `remove` has removed. `number` is the block's position among the
  /// ledger's allocations, counted from 1.
  struct Removed {
    SiteId site = no_site;
    size_t bytes = 0;  ///< 0 if there was no such block.
    std::uint64_t number = 0;
  };

  /// Adds a live block. If the ledger still has a block at this address, its free must have gone
  /// unseen, and it is removed first.
  void add(Address address, size_t bytes, SiteId site) {
    table_.prepare();
    sites_.prepare(site);
    remove(address);
    if (spare_ == nullptr) spare_ = &records_.emplace_back();
    Block& block = *std::exchange(spare_, spare_->above);
    block.address = address;
    block.size = bytes;
    block.site = site;
    table_.insert(block);
    ++blocks_;
    sites_.allocated(site, bytes);
    timeline_.allocated(bytes);
    block.id = timeline_.allocations();
  }

  Removed remove(Address address) noexcept {
    Block* block = table_.take(address);
    if (block == nullptr) return {};
    const size_t bytes = std::exchange(block->size, 0);
    --blocks_;
    sites_.freed(block->site, bytes);
    timeline_.freed(bytes);
    block->above = std::exchange(spare_, block);
    return {block->site, bytes, block->id};
  }

  /// Removes a block that was destroyed with its context, and counts it as leaked.
  void abandon(Address address) noexcept {
    if (const Block* block = table_.find(address)) {
      bytes_leaked_ += block->size;
      sites_.leaked(block->site, block->size);
    }
    remove(address);
  }

  /// Records that a segment of the other allocator's cache, which holds the blocks, has changed
  /// size.
  void reserved_changed(size_t before, size_t after) noexcept {
    timeline_.segment_changed({.device = before}, {.device = after});
  }

  /// Calls `visit(address, bytes)` for each live block.
  void for_each(auto visit) const {
    for (const Block& block : records_) {
      if (block.size > 0) visit(block.address, block.size);
    }
  }

  std::uint64_t allocations() const noexcept { return timeline_.allocations(); }
  Gauge bytes_in_use() const noexcept { return timeline_.bytes_in_use(); }

  LedgerUsage describe() {
    LedgerUsage usage{blocks_, timeline_.bytes_in_use(), bytes_leaked_};
    sites_.describe(usage.sites, usage.periods);
    usage.timeline = timeline_.samples(Sample::Clock::now());
    return usage;
  }

 private:
  AddressTable table_;
  std::deque<Block> records_;
  Block* spare_ = nullptr;  ///< Unused records, linked through `Block::above`.
  size_t blocks_ = 0;
  size_t bytes_leaked_ = 0;
  SiteStats sites_;
  Timeline timeline_;
};

}  // namespace spillway
