#include "pools/allocator.h"

#include <algorithm>

namespace spillway {

Allocator::Allocator(const AllocatorOptions& options)
    : ledger_(options.device_bytes, options.limit), options_(options), accounts_(options.journal) {}

Heap& Allocator::add_heap(const Sources& sources) {
  const std::lock_guard locked(lock_);
  return heaps_.emplace_back(sources, store_, occupancy_, options_.pooling);
}

void Allocator::drop(Heap& heap) {
  std::list<Page> leaving;
  {
    const std::lock_guard locked(lock_);
    while (Page* page = heap.lowest_page()) {
      while (page->blocks_in_use > 0) {
        Block* block = page->first->state == Block::State::free ? page->first->above : page->first;
        if (block->state == Block::State::held) {
          table_.take(block->address);
          accounts_.leaked(block->site, block->requested());
        }
        if (block->state != Block::State::bound) accounts_.freed(*block);
        heap.release(*block);
      }
      evict(*page, leaving);
    }
    heap.forget_ranges();
    follow_reservoir(heap);
    if (initial_heap_ == &heap) {
      initial_heap_ = nullptr;
      kept_ = 0;
    }
  }
  give_back(leaving);
}

StreamUsage& Allocator::open_stream(std::uint64_t id, int thread_id, const std::string& name) {
  const std::lock_guard locked(lock_);
  return accounts_.open_stream(id, thread_id, name);
}

void Allocator::close_stream(std::uint64_t id, const std::string& name) {
  const std::lock_guard locked(lock_);
  accounts_.close_stream(id, name);
}

[[gnu::flatten]] Address Allocator::allocate_cached(Heap& heap, StreamUsage& stream, size_t bytes,
                                                    SiteId site) {
  if (options_.freeing == Freeing::deferred) [[unlikely]] {
    collect_deferred(heap);
  }
  const std::lock_guard locked(lock_);
  prepare(site);
  return hand_out(heap.take(bytes, [this] { return pressure(); }), stream, site, bytes);
}

Address Allocator::allocate_cached(Heap& heap, StreamUsage& stream, size_t bytes,
                                   const Terms& terms) {
  if (terms.unpooled) return 0;
  if (options_.freeing == Freeing::deferred) collect_deferred(heap);
  const std::lock_guard locked(lock_);
  prepare(terms.site);
  return hand_out(heap.take(bytes, terms, pressure()), stream, terms.site, bytes);
}

Address Allocator::hand_out(Block* block, StreamUsage& stream, SiteId site, size_t bytes) noexcept {
  if (block == nullptr) return 0;
  block->id = ++last_id_;
  block->padding = static_cast<std::uint32_t>(block->size - bytes);
  block->synchronous = false;
  block->stream = &stream;
  block->site = site;
  table_.insert(*block);
  accounts_.allocated(*block);
  return block->address;
}

void Allocator::enter(const Page& page) noexcept {
  if (page.kind == PoolKind::async) {
    reservoir_.drawn += page.extent.size;
    follow_reservoir(*page.heap);
  }
  ledger_.change(page.kind, {}, page.extent);
  follow_packing();
  accounts_.page_added(page);
}

void Allocator::change(PoolKind kind, const Extent& before, const Extent& after) noexcept {
  ledger_.change(kind, before, after);
  accounts_.page_changed(kind, before, after);
  lower_refusal_mark();
}

void Allocator::lower_refusal_mark() noexcept {
  const size_t spilled = ledger_.spilled().now;
  if (spilled == 0) spilled_after_refusal_.reset();
  if (spilled_after_refusal_ > spilled) spilled_after_refusal_ = spilled;
}

void Allocator::count(const NativeBlock& block) {
  const std::lock_guard locked(lock_);
  accounts_.prepare(block.site);
  accounts_.allocated(block);
  ledger_.add(block);
}

void Allocator::discount(const NativeBlock& block, bool leaked) {
  const std::lock_guard locked(lock_);
  if (leaked) accounts_.leaked(block.site, block.bytes);
  accounts_.freed(block);
  ledger_.remove(block);
}

DeviceUsage Allocator::usage() {
  DeviceUsage usage;
  const std::lock_guard locked(lock_);
  accounts_.describe(usage);
  usage.bytes_total = ledger_.total();
  usage.bytes_free = ledger_.free();
  usage.bytes_native = ledger_.native();
  usage.bytes_outside = ledger_.outside() - usage.bytes_native;
  usage.bytes_reserved = ledger_.reserved();
  usage.bytes_spilled = ledger_.spilled();
  usage.bytes_idle = idle_bytes();
  usage.bytes_brought_back = coming_back_.brought;
  usage.bytes_sent_back = coming_back_.sent;
  const PoolUsage& spills = usage.pools.of(PoolKind::spill);
  size_t in_blocks = accounts_.pooled_bytes().now - spills.blocks.bytes_in_use;
  for (const PoolUsage& pool : usage.pools) {
    if (&pool != &spills) in_blocks += pool.blocks.bytes_padding;
  }
  usage.bytes_stranded =
      left_after(occupancy_.busy.now, spills.bytes_reserved + in_blocks) + reservoir_.stuck;
  for (const Heap& heap : heaps_) {
    usage.bytes_headroom = headroom(heap);
    usage.largest_free_block = std::max(usage.largest_free_block, heap.largest_free_block());
  }
  return usage;
}

bool Allocator::invariant() {
  const DeviceUsage figures = usage();
  size_t blocks = 0;
  size_t reserved = 0;
  for (const PoolUsage& pool : figures.pools) {
    blocks += pool.blocks.number_allocs;
    reserved += pool.bytes_reserved;
  }
  const std::lock_guard locked(lock_);
  Occupancy seen;
  return std::ranges::all_of(heaps_, [&](const Heap& heap) { return heap.invariant(seen); }) &&
         seen.busy.now == occupancy_.busy.now && seen.idle == occupancy_.idle &&
         seen.initial_idle == occupancy_.initial_idle && blocks == table_.size() &&
         reserved == ledger_.reserved().now && reserved <= ledger_.limit();
}

}  // namespace spillway
