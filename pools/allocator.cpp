#include "pools/allocator.h"

#include <algorithm>

namespace spillway {

Allocator::Allocator(const AllocatorOptions& options)
    : ledger_(options.device_bytes, options.limit), options_(options) {}

Heap& Allocator::add_heap(PageSource& pages, SpillSource& spills) {
  const std::lock_guard locked(lock_);
  return heaps_.emplace_back(pages, spills, store_, options_.pooling);
}

void Allocator::drop(Heap& heap) {
  std::list<Page> leaving;
  {
    const std::lock_guard locked(lock_);
    while (Page* page = heap.any_page()) {
      for (const Block* block = page->first; block != nullptr; block = block->above) {
        if (block->state == Block::State::free) continue;
        table_.erase(*block);
        if (block->state == Block::State::held) accounts_.leaked(block->requested);
        if (block->state != Block::State::bound) accounts_.freed(*block);
      }
      evict(*page, leaving);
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

Address Allocator::allocate_cached(Heap& heap, StreamUsage& stream, size_t bytes) {
  const std::lock_guard locked(lock_);
  prepare();
  return hand_out(heap.take(bytes, pressure()), stream, bytes);
}

Address Allocator::hand_out(Block* block, StreamUsage& stream, size_t bytes) noexcept {
  if (block == nullptr) return 0;
  block->id = ++last_id_;
  block->requested = bytes;
  block->synchronous = false;
  block->stream = &stream;
  table_.insert(*block);
  accounts_.allocated(*block);
  return block->address;
}

size_t Allocator::trim() {
  wait_for_bindings();
  return return_idle_pages(unlimited);
}

size_t Allocator::return_idle_pages(size_t wanted) {
  std::list<Page> leaving;
  size_t bytes = 0;
  {
    const std::lock_guard locked(lock_);
    for (Heap& heap : heaps_) {
      while (Page* page = heap.next_to_go()) {
        if (page->cached && bytes >= wanted) break;
        bytes += page->extent.device_bytes();
        evict(*page, leaving);
      }
    }
  }
  give_back(leaving);
  return bytes;
}

void Allocator::evict_surplus(Heap& heap, std::list<Page>& leaving) noexcept {
  size_t surplus =
      left_after(ledger_.reserved().now, sizing::reserve_budget(accounts_.pooled_bytes().peak));
  while (Page* page = heap.next_to_go()) {
    if (page->cached && surplus == 0) break;
    surplus = left_after(surplus, page->extent.device_bytes());
    evict(*page, leaving);
  }
  // While the device stays full one spare is kept, or each small temporary would map a new page.
  std::list<Page>& spares = heap.spare_spill_pages();
  if (spares.empty()) return;
  const size_t kept = ledger_.room(headroom(heap), idle_bytes()) < sizing::granule ? 1 : 0;
  while (spares.size() > kept) evict(spares.front(), leaving);
}

void Allocator::evict(Page& page, std::list<Page>& leaving) noexcept {
  ++pages_leaving_;
  page.heap->evict(page, leaving);
}

void Allocator::give_back(const std::list<Page>& leaving) {
  for (const Page& page : leaving) {
    page.heap->return_to_source(page.kind, page.extent);
    strike_off(page);
  }
}

void Allocator::strike_off(const Page& page) {
  const std::lock_guard locked(lock_);
  ledger_.remove(page);
  accounts_.page_removed(page);
  ++pages_left_;
  --pages_leaving_;
}

void Allocator::count(const NativeBlock& block) {
  const std::lock_guard locked(lock_);
  accounts_.allocated(block);
  ledger_.add(block);
}

void Allocator::discount(const NativeBlock& block, bool leaked) {
  const std::lock_guard locked(lock_);
  if (leaked) accounts_.leaked(block.bytes);
  accounts_.freed(block);
  ledger_.remove(block);
}

size_t Allocator::idle_bytes() const noexcept {
  size_t bytes = 0;
  for (const Heap& heap : heaps_) bytes += heap.idle_bytes();
  return bytes;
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
  for (const Binding& binding : bindings_) {
    if (still_there(binding.address, binding.id) != nullptr) ++blocks;
  }
  return std::ranges::all_of(heaps_, &Heap::invariant) && blocks == table_.size() &&
         reserved == ledger_.reserved().now && reserved <= ledger_.limit();
}

}  // namespace spillway
