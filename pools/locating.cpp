// Which block an address lies in, and what the program has asked of that block.
#include "pools/allocator.h"

namespace spillway {

std::optional<Location> Allocator::locate(Address address) {
  const std::lock_guard locked(lock_);
  const Page* page = page_around(address);
  if (page == nullptr) return std::nullopt;
  Location location{.page = page->extent,
                    .source = &page->heap->page_source(),
                    .kind = page->kind,
                    .shared = page->heap->is_shared(*page),
                    .evictable = page->listed_as != page->kind};
  if (const Block* block = held_block_around(*page, address)) {
    location.base = block->address;
    location.size = block->requested();
    location.id = block->id;
    location.synchronous = block->synchronous;
  }
  return location;
}

/// Walking up the page is quick among large blocks, and stepping down from the address is quick
/// among small ones, so the two take turns.
const Block* Allocator::held_block_around(const Page& page, Address address) const noexcept {
  const Block* block = page.pool->block_up_to(page, address);
  for (Address step = round_down(address, sizing::small_alignment);
       address - block->address >= block->size; step -= sizing::small_alignment) {
    const Block* found = table_.find(step);
    if (found != nullptr) {
      block = found;
      break;
    }
    block = block->above;
  }
  const bool held = block->state == Block::State::held;
  return held && address - block->address < block->requested() ? block : nullptr;
}

Block* Allocator::held_block_at(const Location& location) const noexcept {
  Block* block = table_.find(location.base);
  return block != nullptr && block->id == location.id ? block : nullptr;
}

bool Allocator::claim_page_handle(const Location& location) {
  const std::lock_guard locked(lock_);
  Block* block = held_block_at(location);
  if (block == nullptr || block != block->page->first) return false;
  if (location.shared) return !std::exchange(block->page->handle_is_out, true);
  block->page->heap->stop_caching(*block->page);
  return true;
}

void Allocator::set_synchronous(const Location& location, bool synchronous) {
  const std::lock_guard locked(lock_);
  Block* block = held_block_at(location);
  if (block == nullptr) return;
  block->synchronous = synchronous;
  if (synchronous && !location.shared) block->page->heap->stop_caching(*block->page);
}

Page* Allocator::page_around(Address address) const noexcept {
  for (const Heap& heap : heaps_) {
    if (Page* page = heap.page_around(address)) return page;
  }
  return nullptr;
}

}  // namespace spillway
