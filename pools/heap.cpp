#include "pools/heap.h"

#include <algorithm>

namespace spillway {
namespace {

bool is_sound(const Page& page) {
  Address end = page.extent.base;
  size_t in_use = 0;
  const Block* below = nullptr;
  for (const Block* block = page.first; block != nullptr; below = block, block = block->above) {
    if (block->address != end || block->below != below || block->page != &page) return false;
    if (block->state != Block::State::free) {
      ++in_use;
    } else if (below != nullptr && below->state == Block::State::free) {
      return false;
    }
    end += block->size;
  }
  return end == page.extent.base + page.extent.size && in_use == page.blocks_in_use;
}

}  // namespace

Heap::Heap(PageSource& pages, SpillSource& spills, BlockStore& store, Occupancy& occupancy,
           Pooling pooling)
    : page_source_(pages),
      spill_source_(spills),
      occupancy_(occupancy),
      pooling_(pooling),
      small_(store, sizing::small_alignment),
      adaptive_(store, sizing::large_alignment),
      initial_(store, sizing::small_alignment),
      small_spills_(store, sizing::small_alignment),
      exclusive_(store),
      uncached_(store) {}

void Heap::return_to_source(PoolKind kind, const Extent& extent) const noexcept {
  if (kind == PoolKind::spill) {
    spill_source_.remove(extent);
  } else if (page_source_.still_owns(extent)) {
    page_source_.release(extent);
  }
}

Block* Heap::take_elsewhere(size_t request, const sizing::Pressure& device) noexcept {
  const PoolKind kind = route(request, device);
  if (kind == PoolKind::exclusive) {
    if (Block* block = exclusive_.take(request, device)) return block;
    // A gap is stranded already. But an idle page that was quoted as free mustn't get new ones.
    if (Block* block = device.quoted ? nullptr : adaptive_.take(request)) return block;
  }
  if (kind == PoolKind::small) return initial_.take(request);
  return initial_.take_aligned(request, sizing::large_alignment);
}

Block* Heap::scavenge(size_t request) noexcept {
  for (SlicePool* pool : {&small_, &adaptive_}) {
    if (pool == &small_ && request > sizing::largest_small) continue;  // too loosely aligned
    if (Block* block = pool->take(request, FreeIndex::Search::thorough)) return track(block);
  }
  return nullptr;
}

Block* Heap::take_spilled(size_t request) noexcept {
  return request <= sizing::largest_small ? track(small_spills_.take(request)) : nullptr;
}

PagePlan Heap::plan(size_t request, const sizing::Pressure& device) const noexcept {
  const size_t exact = sizing::footprint(request);
  switch (const PoolKind kind = route(request, device)) {
    case PoolKind::small:
      return {kind, sizing::small_page_size(in_small_pages_, device), exact};
    case PoolKind::adaptive:
      return {kind, sizing::adaptive_page_size(request, largest_adaptive_, device), exact};
    case PoolKind::exclusive:
      return {kind, exact, exact};
    default:
      return PagePlan::unpooled(request);
  }
}

Block& Heap::adopt(const Extent& extent, const PagePlan& plan, size_t request) {
  std::list<Page> arriving(1);
  Page& page = arriving.front();
  by_base_.emplace(extent.base, &page);

  if (plan.kind == PoolKind::small) in_small_pages_ += extent.size;
  if (plan.kind == PoolKind::adaptive && !plan.initial) {
    largest_adaptive_ = std::max(largest_adaptive_, sizing::footprint(request));
  }
  page.extent = extent;
  page.kind = plan.kind;
  page.cached = plan.kind != PoolKind::spill && plan.kind != PoolKind::unpooled;
  page.heap = this;
  page.blocks_in_use = 1;
  page.place = arriving.begin();
  busy_.splice(busy_.end(), arriving);
  occupancy_.busy.add(extent.device_bytes());
  return pool_for(plan, request).adopt(page, request);
}

void Heap::evict(Page& page, std::list<Page>& leaving) noexcept {
  if (page.blocks_in_use > 0) make_idle(page);
  occupancy_.idle -= page.extent.device_bytes();
  if (page.pool == &initial_) occupancy_.initial_idle -= page.extent.size;
  if (page.kind == PoolKind::small) in_small_pages_ -= page.extent.size;
  page.pool->evict(page);
  by_base_.erase(page.extent.base);
  leaving.splice(leaving.end(), idle_list(page), page.place);
  if (by_base_.empty()) largest_adaptive_ = 0;
}

Page* Heap::page_around(Address address) const noexcept {
  const auto above = by_base_.upper_bound(address);
  if (above == by_base_.begin()) return nullptr;
  Page* page = std::prev(above)->second;
  return address - page->extent.base < page->extent.size ? page : nullptr;
}

size_t Heap::largest_free_block() const noexcept {
  return std::max({small_.largest_free_block(), adaptive_.largest_free_block(),
                   initial_.largest_free_block(), exclusive_.largest_free_block()});
}

bool Heap::invariant(Occupancy& seen) const {
  size_t pages = 0;
  for (const std::list<Page>* list : {&busy_, &idle_, &idle_initial_, &spare_spills_}) {
    for (const Page& page : *list) {
      if (!is_sound(page) || (page.blocks_in_use > 0) != (list == &busy_)) return false;
      (list == &busy_ ? seen.busy.now : seen.idle) += page.extent.device_bytes();
      if (list == &idle_initial_) seen.initial_idle += page.extent.size;
      ++pages;
    }
  }
  return pages == by_base_.size();
}

Pool& Heap::pool_for(const PagePlan& plan, size_t request) noexcept {
  if (plan.initial) return initial_;
  if (plan.kind == PoolKind::small) return small_;
  if (plan.kind == PoolKind::adaptive) return adaptive_;
  if (plan.kind == PoolKind::exclusive) return exclusive_;
  if (plan.kind == PoolKind::spill && request <= sizing::largest_small) return small_spills_;
  return uncached_;
}

}  // namespace spillway
