// One context's pools and pages: which pool serves a request, and which pages are idle.
// The allocator that owns the heap holds its lock around every call.
#pragma once

#include <list>
#include <map>
#include <set>

#include "pools/binding.h"
#include "pools/exclusive_pool.h"
#include "pools/mapped_pool.h"
#include "pools/packed_pages.h"
#include "pools/page_source.h"
#include "pools/request.h"
#include "pools/sizing.h"
#include "pools/slice_pool.h"
#include "pools/usage.h"

namespace spillway {

/// The values of SPILLWAY_POOL.
enum class Pooling : std::uint8_t { adaptive, exclusive, off, async, mapped };

/// The page to get for a request that no cached memory can serve.
struct PagePlan {
  PoolKind kind = PoolKind::small;
  size_t size = 0;
  size_t least_size = 0;   ///< What it shrinks to on a device that is short.
  bool initial = false;    ///< It is the page of SPILLWAY_INITIAL_POOL_SIZE.
  bool cached = true;      ///< It is worth keeping once it is idle.
  bool evictable = false;  ///< See `SpillSource::place_evictable`.

  /// A plain allocation from the source, which goes back when it is freed.
  static PagePlan uncached(size_t request, Mode mode = Mode::automatic) {
    constexpr std::array kinds{PoolKind::unpooled, PoolKind::persistent, PoolKind::dedicated};
    return {kinds[static_cast<size_t>(mode)], request, request, false, false};
  }
};

/// How the pages of all a device's heaps are used, in bytes on the device.
struct Occupancy {
  Gauge busy;  ///< A dedicated page raises the peak by its size for just as long as it is there.
  size_t idle = 0;
  size_t initial_idle = 0;   ///< The part of `idle` that is an initial page.
  std::uint64_t sweeps = 0;  ///< The clock by which idle pages age.
};

class Heap {
 public:
  Heap(const Sources& sources, BlockStore& store, Occupancy& occupancy, Pooling pooling);

  PageSource& page_source() const noexcept { return sources_.pages; }
  SpillSource& spill_source() const noexcept { return sources_.spills; }
  GranuleSource& granule_source() const noexcept { return *sources_.granules; }
  Reservoir* reservoir() const noexcept { return sources_.reservoir; }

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
    return block != nullptr ? track(block) : track_all(take_elsewhere(request, pressure()));
  }

  /// The same for a request with terms.
  Block* take(size_t request, const Terms& terms, const sizing::Pressure& device) noexcept;

  /// The last resort before spilling: any gap that fits, whichever pool it is in.
  Block* scavenge(size_t request, const Terms& terms) noexcept;

  /// Serves a small request from a spilled page that has room, or returns null.
  Block* take_spilled(size_t request) noexcept;

  /// For a mapped pool, the plan's size is what may be mapped ahead of need.
  PagePlan plan(size_t request, const Terms& terms, const sizing::Pressure& device) const noexcept;

  MappedPool& mapped_pool(size_t request) noexcept {
    return request <= sizing::largest_small ? small_mapped_ : large_mapped_;
  }

  /// Gives a new granule to a mapped pool, as an idle page. Changes nothing if it throws.
  Page& add_granule(MappedPool& pool, const Extent& extent);
  Block* take_at(Address start, size_t request) noexcept {
    return track_all(mapped_pool(request).take_at(start, request));
  }

  /// Serves a request from a new page. Changes nothing if it throws.
  Block& adopt(const Extent& extent, const PagePlan& plan, size_t request);

  void release(Block& block) noexcept {
    Page& page = *block.page;
    if (page.pool == &small_ || page.pool == &adaptive_) [[likely]] {
      static_cast<SlicePool*>(page.pool)->release(block);  // so that it is inlined
    } else {
      release_elsewhere(block);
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

  /// The bases of the spill pool's pages.
  const std::set<Address>& spilled_pages() const noexcept { return spilled_pages_; }

  PackedPages& packed_pages() noexcept { return packed_; }
  const PackedPages& packed_pages() const noexcept { return packed_; }

  bool has_had_shared_evictable_pages() const noexcept { return has_had_shared_evictable_pages_; }

  /// For a spilled page whose border has moved.
  void set_host_bytes(Page& page, size_t bytes) noexcept;

  Page* lowest_page() noexcept { return by_base_.empty() ? nullptr : by_base_.begin()->second; }

  /// Forgets a page and its blocks. The record moves to `leaving`, for whoever returns the memory.
  void evict(Page& page, std::list<Page>& leaving) noexcept;

  /// For an evicted page that its source has taken back.
  void vacate(const Page& page) noexcept;

  /// For a context that has ended, once every page is evicted.
  void forget_ranges() noexcept;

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
    return page.pool != &exclusive_ && page.pool != &uncached_ && page.pool != &persistent_;
  }

  /// Whether it is all of a page that the source waits for before it takes it back.
  bool has_device_page_to_itself(const Block& block) const noexcept {
    return block.page->kind != PoolKind::spill && block.page->kind != PoolKind::async &&
           !is_shared(*block.page);
  }

  /// Whether the blocks tile their pages and free neighbours are merged. Adds the pages to `seen`.
  bool invariant(Occupancy& seen) const;

 private:
  PoolKind route(size_t request, const sizing::Pressure& device) const noexcept {
    if (pooling_ == Pooling::adaptive) return sizing::route(request, device);
    constexpr std::array kinds{PoolKind::adaptive, PoolKind::exclusive, PoolKind::unpooled,
                               PoolKind::async, PoolKind::mapped};
    return kinds[static_cast<size_t>(pooling_)];
  }

  /// A resident block must be exportable, and async and mapped memory isn't.
  bool must_be_plain(const Terms& terms) const noexcept {
    return terms.resident && (pooling_ == Pooling::async || pooling_ == Pooling::mapped);
  }

  std::list<Page>& idle_list(const Page& page) noexcept {
    if (page.pool == &initial_) return idle_initial_;
    return page.pool == &small_spills_ && page.extent.device_bytes() == 0 ? spare_spills_ : idle_;
  }

  /// Notes that a block, if there is one, has come into use.
  Block* track(Block* block) noexcept {
    if (block != nullptr && block->page->blocks_in_use++ == 0) make_busy(*block->page);
    return block;
  }

  /// The same for a block that may span granules.
  Block* track_all(Block* block) noexcept;

  /// Leaves the page in which the block starts to the caller.
  void release_elsewhere(Block& block) noexcept;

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

  Sources sources_;
  Occupancy& occupancy_;
  Pooling pooling_;

  std::list<Page> busy_;
  std::list<Page> idle_;
  std::list<Page> idle_initial_;
  std::list<Page> spare_spills_;
  Bindings deferred_;
  std::map<Address, Page*> by_base_;
  std::set<Address> spilled_pages_;
  PackedPages packed_;
  bool has_had_shared_evictable_pages_ = false;
  size_t in_small_pages_ = 0;
  size_t largest_adaptive_ = 0;  ///< The largest footprint that an adaptive page was made for.

  SlicePool small_;
  SlicePool adaptive_;
  SlicePool initial_;  ///< Serves every size, from one page.
  SlicePool small_spills_;
  MappedPool small_mapped_;
  MappedPool large_mapped_;
  ExclusivePool exclusive_;
  ExclusivePool persistent_;
  ExclusivePool uncached_;  ///< Serves nothing again: large spills, unpooled requests and the like.
};

}  // namespace spillway
