// One context's pools and pages: which pool serves a request, and which pages are idle.
// The allocator that owns the heap holds its lock around every call.
#pragma once

#include <list>
#include <map>

#include "pools/binding.h"
#include "pools/exclusive_pool.h"
#include "pools/page_source.h"
#include "pools/sizing.h"
#include "pools/slice_pool.h"
#include "pools/usage.h"

namespace spillway {

/// The values of SPILLWAY_POOL.
enum class Pooling : std::uint8_t { adaptive, exclusive, off };

/// The page to get for a request that no cached memory can serve.
struct PagePlan {
  PoolKind kind = PoolKind::small;
  size_t size = 0;
  size_t least_size = 0;  ///< What it shrinks to on a device that is short.
  bool initial = false;   ///< It is the page of SPILLWAY_INITIAL_POOL_SIZE.

  static PagePlan unpooled(size_t request) { return {PoolKind::unpooled, request, request}; }
};

/// How the pages of all a device's heaps are used, in bytes on the device.
struct Occupancy {
  Gauge busy;
  size_t idle = 0;
  size_t initial_idle = 0;   ///< The part of `idle` that is an initial page.
  std::uint64_t sweeps = 0;  ///< The clock by which idle pages age.
};

class Heap {
 public:
  Heap(PageSource& pages, SpillSource& spills, BlockStore& store, Occupancy& occupancy,
       Pooling pooling);

  PageSource& page_source() const noexcept { return page_source_; }
  SpillSource& spill_source() const noexcept { return spill_source_; }

  /// The one call that is made without the lock, as it waits for the device.
  void return_to_source(PoolKind kind, const Extent& extent) const noexcept;

  /// Serves a request from cached device memory, or returns null. `pressure()` describes the
  /// device, which a small request never needs.
  Block* take(size_t request, auto pressure) noexcept {
    Block* block = nullptr;
    if (request <= sizing::largest_small) {
      block = small_.take(request);
    } else if (sizing::route(request, pressure()) == PoolKind::adaptive) {
      block = adaptive_.take(request);
    }
    return track(block != nullptr ? block : take_elsewhere(request, pressure()));
  }

  /// The last resort before spilling: any gap that fits, whichever pool it is in.
  Block* scavenge(size_t request) noexcept;

  /// Serves a small request from a spilled page that has room, or returns null.
  Block* take_spilled(size_t request) noexcept;

  PagePlan plan(size_t request, const sizing::Pressure& device) const noexcept;

  /// Serves a request from a new page. Changes nothing if it throws.
  Block& adopt(const Extent& extent, const PagePlan& plan, size_t request);

  void release(Block& block) noexcept {
    Page& page = *block.page;
    if (page.pool == &small_ || page.pool == &adaptive_) [[likely]] {
      static_cast<SlicePool*>(page.pool)->release(block);  // so that it is inlined
    } else {
      page.pool->release(block);
    }
    if (--page.blocks_in_use == 0) make_idle(page);
  }

  /// For a busy page with one block: it will serve no other, even if it can't go back at once.
  void stop_caching(Page& page) noexcept {
    page.cached = false;
    page.pool = &uncached_;
  }

  /// The idle page that should go first: one not worth caching, or else the longest idle.
  Page* next_to_go() noexcept { return idle_.empty() ? nullptr : &idle_.front(); }

  /// It goes only when all others have gone and that wasn't enough.
  Page* idle_initial_page() noexcept {
    return idle_initial_.empty() ? nullptr : &idle_initial_.front();
  }

  /// Idle pages for small spills. They are all on the host, so returning them makes no room.
  std::list<Page>& spare_spill_pages() noexcept { return spare_spills_; }

  /// The blocks of deferred frees, in the order in which their fences will pass.
  Bindings& deferred() noexcept { return deferred_; }

  Page* any_page() noexcept { return by_base_.empty() ? nullptr : by_base_.begin()->second; }

  /// Forgets a page and its blocks. The record moves to `leaving`, for whoever returns the memory.
  void evict(Page& page, std::list<Page>& leaving) noexcept;

  /// Visits up to `most` pages from an address up. Gives the address to go on from, or `unlimited`.
  Address visit_pages(Address from, size_t most, auto visit) const {
    auto next = by_base_.lower_bound(from);
    for (; next != by_base_.end() && most-- > 0; ++next) visit(*next->second);
    return next == by_base_.end() ? unlimited : next->first;
  }

  Page* page_around(Address address) const noexcept;
  size_t largest_free_block() const noexcept;

  /// Whether a page may hold more than one allocation.
  bool is_shared(const Page& page) const noexcept {
    return page.pool != &exclusive_ && page.pool != &uncached_;
  }

  bool has_device_page_to_itself(const Block& block) const noexcept {
    return block.page->kind != PoolKind::spill && !is_shared(*block.page);
  }

  /// Whether the blocks tile their pages and free neighbours are merged. Adds the pages to `seen`.
  bool invariant(Occupancy& seen) const;

 private:
  PoolKind route(size_t request, const sizing::Pressure& device) const noexcept {
    if (pooling_ == Pooling::adaptive) return sizing::route(request, device);
    return pooling_ == Pooling::exclusive ? PoolKind::exclusive : PoolKind::unpooled;
  }

  std::list<Page>& idle_list(const Page& page) noexcept {
    if (page.pool == &initial_) return idle_initial_;
    return page.pool == &small_spills_ ? spare_spills_ : idle_;
  }

  /// Notes that a block, if there is one, has come into use.
  Block* track(Block* block) noexcept {
    if (block != nullptr && block->page->blocks_in_use++ == 0) make_busy(*block->page);
    return block;
  }

  void make_busy(Page& page) noexcept {
    busy_.splice(busy_.end(), idle_list(page), page.place);
    occupancy_.busy.add(page.extent.device_bytes());
    occupancy_.idle -= page.extent.device_bytes();
    if (page.pool == &initial_) occupancy_.initial_idle -= page.extent.size;
  }

  void make_idle(Page& page) noexcept {
    std::list<Page>& idle = idle_list(page);
    idle.splice(page.cached ? idle.end() : idle.begin(), busy_, page.place);
    page.idle_since = occupancy_.sweeps;
    occupancy_.busy.subtract(page.extent.device_bytes());
    occupancy_.idle += page.extent.device_bytes();
    if (page.pool == &initial_) occupancy_.initial_idle += page.extent.size;
  }

  /// For a request that isn't for slices, or that its own pool's can't serve.
  Block* take_elsewhere(size_t request, const sizing::Pressure& device) noexcept;
  Pool& pool_for(const PagePlan& plan, size_t request) noexcept;

  PageSource& page_source_;
  SpillSource& spill_source_;
  Occupancy& occupancy_;
  Pooling pooling_;

  std::list<Page> busy_;
  std::list<Page> idle_;
  std::list<Page> idle_initial_;
  std::list<Page> spare_spills_;
  Bindings deferred_;
  std::map<Address, Page*> by_base_;
  size_t in_small_pages_ = 0;
  size_t largest_adaptive_ = 0;  ///< The largest footprint that an adaptive page was made for.

  SlicePool small_;
  SlicePool adaptive_;
  SlicePool initial_;  ///< Serves every size, from one page.
  SlicePool small_spills_;
  ExclusivePool exclusive_;
  ExclusivePool uncached_;  ///< Serves nothing again: large spills, unpooled requests and the like.
};

}  // namespace spillway
