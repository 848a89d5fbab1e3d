// Counts blocks that some other allocator hands out, by call site and over time.
#pragma once

#include <deque>
#include <utility>

#include "pools/core/address_table.h"
#include "pools/stats/site_stats.h"
#include "pools/stats/timeline.h"

namespace spillway {

/// One thread at a time may use it.
class Ledger {
 public:
  /// A block that has been removed. `number` counts the ledger's allocations, from 1.
  struct Removed {
    SiteId site = no_site;
    size_t bytes = 0;  ///< 0 if there was no such block.
    std::uint64_t number = 0;
  };

  /// It replaces a block at the same address, whose end must have gone unseen.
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

  /// For a block that has gone with its context, and was never freed.
  void abandon(Address address) noexcept {
    if (const Block* block = table_.find(address)) {
      bytes_leaked_ += block->size;
      sites_.leaked(block->site, block->size);
    }
    remove(address);
  }

  /// For the cache that the blocks are cut from.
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
  Block* spare_ = nullptr;  ///< A list through `above`.
  size_t blocks_ = 0;
  size_t bytes_leaked_ = 0;
  SiteStats sites_;
  Timeline timeline_;
};

}  // namespace spillway
