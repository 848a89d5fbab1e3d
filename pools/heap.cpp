#include "pools/heap.h"

#include <algorithm>

namespace spillway {
namespace {

bool is_sound(const Page& page) {
  if (page.kind == PoolKind::mapped) return true;  // Its pool checks it.
  if (page.first == nullptr) return false;
  size_t in_use = 0;
  for (const Block* block = page.first; block != nullptr; block = block->above) {
    if (block->page != &page) return false;
    if (block->above != nullptr ? !Pool::adjoins(*block) : block->end() != page.extent.end()) {
      return false;
    }
    if (block->state != Block::State::free) ++in_use;
  }
  return page.first->address == page.extent.base && page.first->below == nullptr &&
         in_use == page.blocks_in_use;
}

/// The granules that a block reaches into, after the page in which it starts.
void for_each_further_page(const Block& block, auto visit) {
  for (Page* page = block.page->next; page != nullptr && page->extent.base < block.end();
       page = page->next) {
    visit(*page);
  }
}

}  // namespace

Heap::Heap(const Sources& sources, BlockStore& store, Occupancy& occupancy, Pooling pooling)
    : sources_(sources),
      occupancy_(occupancy),
      pooling_(pooling),
      small_(store, sizing::small_alignment),
      adaptive_(store, sizing::large_alignment),
      initial_(store, sizing::small_alignment),
      small_spills_(store, sizing::small_alignment),
      small_mapped_(store, sizing::small_alignment),
      large_mapped_(store, sizing::large_alignment),
      exclusive_(store),
      persistent_(store),
      uncached_(store) {}

void Heap::return_to_source(PoolKind kind, const Extent& extent) const noexcept {
  if (kind == PoolKind::spill) return sources_.spills.remove(extent);
  if (!sources_.pages.still_owns(extent)) return;
  if (kind == PoolKind::mapped) return sources_.granules->unmap(extent);
  if (kind == PoolKind::async) return sources_.reservoir->put_back(extent);
  sources_.pages.release(extent);
}

Block* Heap::take(size_t request, const Terms& terms, const sizing::Pressure& device) noexcept {
  if (terms.unpooled || terms.mode == Mode::dedicated) return nullptr;
  if (terms.mode == Mode::persistent) return track(persistent_.take_exact(request));
  return must_be_plain(terms) ? nullptr : take(request, [&] { return device; });
}

Block* Heap::track_all(Block* block) noexcept {
  if (track(block) == nullptr) return nullptr;
  for_each_further_page(*block, [this](Page& page) {
    if (page.blocks_in_use++ == 0) make_busy(page);
  });
  return block;
}

[[gnu::noinline]] void Heap::release_elsewhere(Block& block) noexcept {
  for_each_further_page(block, [this](Page& page) {
    if (--page.blocks_in_use == 0) make_idle(page);
  });
  block.page->pool->release(block);
}

Block* Heap::take_elsewhere(size_t request, const sizing::Pressure& device) noexcept {
  const PoolKind kind = route(request, device);
  if (kind == PoolKind::mapped) return mapped_pool(request).take(request);
  if (kind == PoolKind::exclusive) {
    if (Block* block = exclusive_.take(request, device)) return block;
    // A gap is stranded already. But an idle page that was quoted as free mustn't get new ones.
    if (Block* block = device.quoted ? nullptr : adaptive_.take(request)) return block;
  }
  if (kind == PoolKind::small) return initial_.take(request);
  return initial_.take_aligned(request, sizing::large_alignment);
}

Block* Heap::scavenge(size_t request, const Terms& terms) noexcept {
  if (pooling_ == Pooling::mapped) {
    if (terms.resident || terms.mode != Mode::automatic) return nullptr;
    Block* block = mapped_pool(request).take(request, FreeIndex::Search::thorough);
    return track_all(block != nullptr ? block : large_mapped_.take(request));
  }
  for (SlicePool* pool : {&small_, &adaptive_}) {
    if (pool == &small_ && request > sizing::largest_small) continue;  // too loosely aligned
    if (Block* block = pool->take(request, FreeIndex::Search::thorough)) return track(block);
  }
  return nullptr;
}

Block* Heap::take_spilled(size_t request) noexcept {
  return request <= sizing::largest_small ? track(small_spills_.take(request)) : nullptr;
}

PagePlan Heap::plan(size_t request, const Terms& terms,
                    const sizing::Pressure& device) const noexcept {
  const size_t exact = sizing::footprint(request);
  if (terms.mode == Mode::persistent && !terms.unpooled && pooling_ != Pooling::off) {
    return {PoolKind::persistent, exact, exact};
  }
  if (terms.unpooled || terms.mode != Mode::automatic || must_be_plain(terms)) {
    return PagePlan::uncached(request, terms.mode);
  }
  switch (const PoolKind kind = route(request, device)) {
    case PoolKind::small:
      return {kind, sizing::small_page_size(in_small_pages_, device), exact};
    case PoolKind::adaptive:
      return {kind, sizing::adaptive_page_size(request, largest_adaptive_, device), exact};
    case PoolKind::exclusive:
      return {kind, exact, exact};
    case PoolKind::async:
      return {.kind = kind, .size = round_up(request, sizing::small_alignment), .cached = false};
    case PoolKind::mapped:
      return {.kind = kind, .size = sizing::mapped_ahead(request, device)};
    default:
      return PagePlan::uncached(request);
  }
}

Block& Heap::adopt(const Extent& extent, const PagePlan& plan, size_t request) {
  std::list<Page> arriving(1);
  Page& page = arriving.front();
  std::set<Address> spilled;
  if (plan.kind == PoolKind::spill) spilled.insert(extent.base);
  const bool is_packed = extent.size < sizing::granule && plan.kind != PoolKind::async;
  PackedPages::Entry packed = is_packed ? PackedPages::entry_for(extent) : PackedPages::Entry();
  by_base_.emplace(extent.base, &page);

  if (is_packed) packed_.add(std::move(packed));
  has_had_shared_evictable_pages_ |= plan.evictable && request <= sizing::largest_small;
  spilled_pages_.merge(spilled);
  if (plan.kind == PoolKind::dedicated) occupancy_.busy.peak += extent.size;
  if (plan.kind == PoolKind::small) in_small_pages_ += extent.size;
  if (plan.kind == PoolKind::adaptive && !plan.initial) {
    largest_adaptive_ = std::max(largest_adaptive_, sizing::footprint(request));
  }
  page.extent = extent;
  page.kind = plan.kind;
  page.listed_as = plan.evictable ? PoolKind::unpooled : plan.kind;
  page.cached = plan.cached;
  page.heap = this;
  page.blocks_in_use = 1;
  page.place = arriving.begin();
  busy_.splice(busy_.end(), arriving);
  occupancy_.busy.add(extent.device_bytes());
  return pool_for(plan, request).adopt(page, request);
}

Page& Heap::add_granule(MappedPool& pool, const Extent& extent) {
  std::list<Page> arriving(1);
  Page& page = arriving.front() = {.extent = extent, .kind = PoolKind::mapped, .heap = this};
  std::map<Address, Page*> entry{{extent.base, &page}};
  pool.add(page);

  by_base_.merge(entry);
  page.idle_since = occupancy_.sweeps;
  page.place = arriving.begin();
  idle_.splice(idle_.end(), arriving);
  occupancy_.idle += extent.size;
  return page;
}

void Heap::set_host_bytes(Page& page, size_t bytes) noexcept {
  const bool idle = page.blocks_in_use == 0;  // Its last block was freed while it moved.
  if (idle) make_busy(page);
  occupancy_.busy.replace(page.extent.device_bytes(), page.extent.size - bytes);
  page.came_back += page.extent.host_bytes - bytes;
  page.extent.host_bytes = bytes;
  if (idle) make_idle(page);
}

void Heap::evict(Page& page, std::list<Page>& leaving) noexcept {
  if (page.blocks_in_use > 0) make_idle(page);
  occupancy_.idle -= page.extent.device_bytes();
  if (page.pool == &initial_) occupancy_.initial_idle -= page.extent.size;
  if (page.kind == PoolKind::small) in_small_pages_ -= page.extent.size;
  if (page.kind == PoolKind::spill) spilled_pages_.erase(page.extent.base);
  packed_.remove(page.extent);
  if (page.kind == PoolKind::dedicated) {
    occupancy_.busy.peak =
        std::max(occupancy_.busy.now, left_after(occupancy_.busy.peak, page.extent.size));
  }
  leaving.splice(leaving.end(), idle_list(page), page.place);
  page.pool->evict(page);
  by_base_.erase(page.extent.base);
  if (by_base_.empty()) largest_adaptive_ = 0;
}

void Heap::vacate(const Page& page) noexcept {
  if (page.kind != PoolKind::mapped) return;
  small_mapped_.vacate(page);
  large_mapped_.vacate(page);
}

void Heap::forget_ranges() noexcept {
  small_mapped_.forget_ranges();
  large_mapped_.forget_ranges();
}

Page* Heap::page_around(Address address) const noexcept {
  const auto above = by_base_.upper_bound(address);
  if (above == by_base_.begin()) return nullptr;
  Page* page = std::prev(above)->second;
  return address - page->extent.base < page->extent.size ? page : nullptr;
}

size_t Heap::largest_free_block() const noexcept {
  return std::max({small_.largest_free_block(), adaptive_.largest_free_block(),
                   initial_.largest_free_block(), exclusive_.largest_free_block(),
                   persistent_.largest_free_block(), small_mapped_.largest_free_block(),
                   large_mapped_.largest_free_block()});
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
  return pages == by_base_.size() && small_mapped_.invariant() && large_mapped_.invariant();
}

Pool& Heap::pool_for(const PagePlan& plan, size_t request) noexcept {
  if (plan.initial) return initial_;
  if (plan.kind == PoolKind::small) return small_;
  if (plan.kind == PoolKind::adaptive) return adaptive_;
  if (plan.kind == PoolKind::exclusive) return exclusive_;
  if (plan.kind == PoolKind::persistent && plan.cached) return persistent_;
  if (plan.kind == PoolKind::spill && request <= sizing::largest_small) return small_spills_;
  return uncached_;
}

}  // namespace spillway
