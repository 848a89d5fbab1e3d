// Freeing. A block is reused only when the program has let go of it and no queued work can use it.
#include "pools/allocator.h"

namespace spillway {

[[gnu::flatten]] Status Allocator::free(Address address) {
  std::unique_lock locked(lock_);
  Block* block = table_.take(address);
  if (block == nullptr) [[unlikely]] {
    return not_held(address);
  }
  block->state = Block::State::freeing;
  __builtin_prefetch(block->below, 1);  // They can arrive during the wait.
  __builtin_prefetch(block->above, 1);
  const Claim claim{Ticket(*block), *block->page->heap, bindings_made_};
  if (options_.freeing == Freeing::deferred) [[unlikely]] {
    const Extent page = block->page->extent;
    locked.unlock();
    return free_deferred(claim, page);
  }
  locked.unlock();
  return free_after_wait(claim);
}

/// The source must not see an address in our pages: were it a page's base, the whole page would go.
Status Allocator::not_held(Address address) const noexcept {
  return page_around(address) != nullptr ? Status::no_such_block : Status::not_ours;
}

Status Allocator::free_after_wait(const Claim& claim) {
  if (const Status status = claim.heap.page_source().wait(); status != Status::ok) [[unlikely]] {
    return free_unwaited(claim, status);
  }
  std::unique_lock locked(lock_);
  Block* block = claim.ticket.block();
  if (block == nullptr) [[unlikely]] {
    return Status::ok;
  }
  let_go(*block);
  claim.heap.release(*block);
  if (bindings_.empty() && ledger_.spilled().now == 0 && surplus_page(claim.heap, {}) == nullptr)
      [[likely]] {
    return Status::ok;
  }
  locked.unlock();
  collect(&claim.heap, claim.bindings_before);
  return_surplus(claim.heap);
  return Status::ok;
}

/// `status` is why the wait didn't happen.
[[gnu::noinline]] Status Allocator::free_unwaited(const Claim& claim, Status status) {
  if (status == Status::cannot_wait) status = claim.heap.page_source().rehearse();
  std::list<Page> leaving;
  {
    const std::lock_guard locked(lock_);
    Block* block = claim.ticket.block();
    if (block == nullptr) return status;
    // The program still holds it if the source refuses, or if the host is out of memory.
    block->state = Block::State::held;
    table_.insert(*block);
    if (status != Status::ok) return status;
    Binding* binding =
        claim.heap.has_device_page_to_itself(*block) ? nullptr : &bindings_.emplace_back();
    table_.take(block->address);
    if (binding != nullptr) {
      bind(*block, *binding);
    } else {
      evict_with(*block, leaving);  // The source does its own waiting.
    }
  }
  give_back(leaving);
  return status;
}

[[gnu::noinline]] Status Allocator::free_deferred(const Claim& claim, Extent page) {
  std::unique_ptr<Fence> fence = claim.heap.page_source().fence(page);
  if (fence == nullptr) return free_after_wait(claim);
  Bindings binding;
  try {
    binding.push_back({.fence = std::move(fence), .outlasts = claim.bindings_before});
  } catch (const std::bad_alloc&) {
    return free_after_wait(claim);
  }
  std::unique_lock locked(lock_);
  Block* block = claim.ticket.block();
  if (block == nullptr) return Status::ok;
  bind(*block, binding.front());
  Bindings& queue = claim.heap.deferred();
  queue.splice(queue.end(), binding);

  // The next request looks at the fences. It can't be left to that if they are piling up, if the
  // user wants pages to go back at once, or if spilled memory is waiting for the room.
  constexpr size_t long_queue = 64;
  const bool urgent = queue.size() >= long_queue || !block->page->cached ||
                      options_.release_threshold || ledger_.spilled().now > 0;
  locked.unlock();
  if (urgent && collect_deferred(claim.heap)) return_surplus(claim.heap);
  return Status::ok;
}

Status Allocator::free_behind(Address address, std::unique_ptr<Fence> fence) {
  Bindings binding(1);
  std::list<Page> leaving;
  {
    const std::lock_guard locked(lock_);
    Block* block = table_.take(address);
    if (block == nullptr) return Status::no_such_block;
    if (block->page->cached || !block->page->heap->has_device_page_to_itself(*block)) {
      binding.front().fence = std::move(fence);
      bind(*block, binding.front());
      bindings_.splice(bindings_.end(), binding);
      return Status::ok;
    }
    evict_with(*block, leaving);
  }
  if (fence->release_behind(leaving.front().extent)) {
    strike_off(leaving.front());
  } else {
    give_back(leaving);
  }
  return Status::ok;
}

void Allocator::let_go(const Block& block) noexcept {
  accounts_.freed(block);
  if (frees_until_quote_ends_ > 0 && accounts_.pooled_bytes().now < ledger_.capacity() / 2) {
    --frees_until_quote_ends_;
  }
}

void Allocator::evict_with(Block& block, std::list<Page>& leaving) noexcept {
  let_go(block);
  evict(*block.page, leaving);
}

void Allocator::bind(Block& block, Binding& binding) noexcept {
  let_go(block);
  block.state = Block::State::bound;
  binding.ticket = Ticket(block);
  binding.heap = block.page->heap;
  binding.number = ++bindings_made_;
}

}  // namespace spillway
