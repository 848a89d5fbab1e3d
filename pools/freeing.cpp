// Freeing. A block is reused only when the program has let go of it and no queued work can use it.
#include "pools/allocator.h"

namespace spillway {
namespace {

template <class List, class Wanted>
void move_if(List& from, List& to, Wanted wanted) {
  for (auto next = from.begin(); next != from.end();) {
    const auto each = next++;
    if (wanted(*each)) to.splice(to.end(), from, each);
  }
}

}  // namespace

std::optional<Status> Allocator::free(Address address) {
  std::unique_lock locked(lock_);
  Block* block = table_.find(address);
  if (block == nullptr || block->state != Block::State::held) [[unlikely]] {
    // The source must not see this address: were it a page's base, the whole page would go.
    if (page_around(address) != nullptr) return Status::no_such_block;
    return std::nullopt;
  }
  block->state = Block::State::freeing;
  const std::uint64_t id = block->id;
  const std::uint64_t bindings_before = bindings_made_;
  Heap& heap = *block->page->heap;
  locked.unlock();

  Status status = heap.page_source().wait();
  const bool waited = status != Status::cannot_wait;
  if (!waited) status = heap.page_source().rehearse();

  locked.lock();
  block = still_there(address, id);
  if (block == nullptr) return status;  // Its context ended meanwhile.
  block->state = Block::State::held;
  if (status != Status::ok) return status;

  std::list<Page> leaving;
  if (waited) [[likely]] {
    let_go(*block);
    release(*block);
    if (!bindings_.empty()) [[unlikely]] {
      locked.unlock();
      collect(&heap, bindings_before);
      locked.lock();
    }
    // Returning a page waits for the device, which costs nothing straight after our own wait.
    evict_surplus(heap, leaving);
  } else if (heap.has_device_page_to_itself(*block)) {
    evict_with(*block, leaving);  // The source does its own waiting.
  } else {
    bind(*block, bindings_.emplace_back());
  }
  locked.unlock();
  if (!leaving.empty()) give_back(leaving);
  return Status::ok;
}

Status Allocator::free_behind(Address address, std::unique_ptr<Fence> fence) {
  std::list<Binding> binding(1);
  std::list<Page> leaving;
  {
    const std::lock_guard locked(lock_);
    Block* block = table_.find(address);
    if (block == nullptr || block->state != Block::State::held) return Status::no_such_block;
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

void Allocator::release(Block& block) noexcept {
  table_.erase(block);
  block.page->heap->release(block);
}

void Allocator::evict_with(Block& block, std::list<Page>& leaving) noexcept {
  Page& page = *block.page;
  let_go(block);
  release(block);
  evict(page, leaving);
}

void Allocator::bind(Block& block, Binding& binding) noexcept {
  let_go(block);
  block.state = Block::State::bound;
  binding.address = block.address;
  binding.id = block.id;
  binding.heap = block.page->heap;
  binding.number = ++bindings_made_;
}

Block* Allocator::still_there(Address address, std::uint64_t id) const noexcept {
  Block* block = table_.find(address);
  return block != nullptr && block->id == id ? block : nullptr;
}

void Allocator::collect(const Heap* waited_for, std::uint64_t bindings_before) {
  const std::unique_lock settling(settling_, std::try_to_lock);
  if (!settling) return;
  unbind([&](const Binding& binding) {
    if (binding.fence != nullptr) return binding.fence->passed();
    return binding.heap == waited_for && binding.number <= bindings_before;
  });
}

bool Allocator::wait_for_bindings() {
  const std::lock_guard settling(settling_);
  const Heap* waited_for = nullptr;
  return unbind([&](const Binding& binding) {
    if (binding.fence != nullptr) return binding.fence->wait();
    if (binding.heap != waited_for && binding.heap->page_source().wait() == Status::ok) {
      waited_for = binding.heap;
    }
    return binding.heap == waited_for;
  });
}

template <class IsOver>
bool Allocator::unbind(IsOver is_over) {
  std::list<Binding> pending;
  std::list<Binding> over;
  std::unique_lock locked(lock_);
  if (bindings_.empty()) return false;
  pending.swap(bindings_);
  move_if(pending, over, [&](const Binding& binding) {
    return still_there(binding.address, binding.id) == nullptr;  // Its context has ended.
  });
  locked.unlock();

  move_if(pending, over, is_over);

  locked.lock();
  bindings_.splice(bindings_.begin(), pending);
  for (const Binding& binding : over) {
    if (Block* block = still_there(binding.address, binding.id)) release(*block);
  }
  locked.unlock();  // Before the fences are destroyed, which calls the source.
  return !over.empty();
}

}  // namespace spillway
