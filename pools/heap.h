// One context's pools and pages: which pool serves a request, and which pages are idle.
// The allocator that owns the heap holds its lock around every call.
#pragma once

#include <list>
#include <map>

#include "pools/exclusive_pool.h"
#include "pools/page_source.h"
#include "pools/sizing.h"
#include "pools/slice_pool.h"

namespace spillway {

/// The values of SPILLWAY_POOL.
enum class Pooling : std::uint8_t { adaptive, exclusive, off };

/// The page to get for a request that no cached memory can serve.
struct PagePlan {
  PoolKind kind = PoolKind::small;
  size_t size = 0;
  size_t least_size = 0;  ///< What it shrinks to on a device that is short.

  static PagePlan unpooled(size_t request) { return {PoolKind::unpooled, request, request}; }
};

class Heap {
 public:
  Heap(PageSource& pages, SpillSource& spills, BlockStore& store, Pooling pooling);

  PageSource& page_source() const noexcept { return page_source_; }
  SpillSource& spill_source() const noexcept { return spill_source_; }

  /// The one call that is made without the lock, as it waits for the device.
  void return_to_source(PoolKind kind, const Extent& extent) const noexcept;

  /// Serves a request from cached device memory, or returns null.
  Block* take(size_t request, const sizing::Pressure& device) noexcept {
    switch (route(request, device)) {
      case PoolKind::small:
        return track(small_.take(request));
      case PoolKind::adaptive:
        return track(adaptive_.take(request));
      case PoolKind::exclusive:
        return track(exclusive_.take(request, device));
      default:
        return nullptr;
    }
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
    page.pool->release(block);
    if (--page.blocks_in_use > 0) return;
    std::list<Page>& idle = idle_list(page);
    idle.splice(page.cached ? idle.end() : idle.begin(), busy_, page.place);
    idle_bytes_ += page.extent.device_bytes();
  }

  /// The idle page that should go first: one not worth caching, or else the longest idle.
  Page* next_to_go() noexcept { return idle_.empty() ? nullptr : &idle_.front(); }

  /// Idle pages for small spills. They are all on the host, so returning them makes no room.
  std::list<Page>& spare_spill_pages() noexcept { return spare_spills_; }

  Page* any_page() noexcept { return by_base_.empty() ? nullptr : by_base_.begin()->second; }

  /// Forgets a page and its blocks. The record moves to `leaving`, for whoever returns the memory.
  void evict(Page& page, std::list<Page>& leaving) noexcept;

  Page* page_around(Address address) const noexcept;
  size_t idle_bytes() const noexcept { return idle_bytes_; }
  size_t largest_free_block() const noexcept;

  /// Whether a page may hold more than one allocation.
  bool is_shared(const Page& page) const noexcept {
    return page.pool != &exclusive_ && page.pool != &uncached_;
  }

  bool has_device_page_to_itself(const Block& block) const noexcept {
    return block.page->kind != PoolKind::spill && !is_shared(*block.page);
  }

  /// Whether the blocks tile their pages, free neighbours are merged and the idle figures agree.
  bool invariant() const;

 private:
  PoolKind route(size_t request, const sizing::Pressure& device) const noexcept {
    if (pooling_ == Pooling::adaptive) return sizing::route(request, device);
    return pooling_ == Pooling::exclusive ? PoolKind::exclusive : PoolKind::unpooled;
  }

  std::list<Page>& idle_list(const Page& page) noexcept {
    return page.pool == &small_spills_ ? spare_spills_ : idle_;
  }

  /// Notes that a block, if there is one, has come into use.
  Block* track(Block* block) noexcept {
    if (block != nullptr && block->page->blocks_in_use++ == 0) {
      busy_.splice(busy_.end(), idle_list(*block->page), block->page->place);
      idle_bytes_ -= block->page->extent.device_bytes();
    }
    return block;
  }

  Pool& pool_for(PoolKind kind, size_t request) noexcept;
  void retire_adaptive_pages() noexcept;

  PageSource& page_source_;
  SpillSource& spill_source_;
  Pooling pooling_;

  std::list<Page> busy_;
  std::list<Page> idle_;
  std::list<Page> spare_spills_;
  size_t idle_bytes_ = 0;
  std::map<Address, Page*> by_base_;
  size_t adaptive_page_size_ = 0;

  SlicePool small_;
  SlicePool adaptive_;
  SlicePool outgrown_;  ///< Adaptive pages of an earlier size.
  SlicePool small_spills_;
  ExclusivePool exclusive_;
  ExclusivePool uncached_;  ///< Large spills, and unpooled requests.
};

}  // namespace spillway
