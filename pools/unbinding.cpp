// Finding out which bound blocks no work can use any more.
#include <algorithm>

#include "pools/allocator.h"

namespace spillway {
namespace {

template <class Wanted>
void move_if(Bindings& from, Bindings& to, Wanted wanted) {
  for (auto next = from.begin(); next != from.end();) {
    const auto each = next++;
    if (wanted(*each)) to.splice(to.end(), from, each);
  }
}

}  // namespace

/// `pick` moves the bindings that are over from its first list to its second, without the lock.
template <class Pick>
bool Allocator::unbind(Bindings& bound, Pick pick) {
  Bindings pending;
  Bindings over;
  std::unique_lock locked(lock_);
  if (bound.empty()) return false;
  pending.swap(bound);
  // Those without a fence wouldn't notice that their context has ended.
  if (&bound == &bindings_) {
    move_if(pending, over, [](const Binding& each) { return each.ticket.block() == nullptr; });
  }
  locked.unlock();

  pick(pending, over);

  locked.lock();
  bound.splice(bound.begin(), pending);
  std::list<Page> leaving;
  for (const Binding& binding : over) {
    Block* block = binding.ticket.block();
    if (block == nullptr) continue;
    if (block->page->kind == PoolKind::async) {
      evict(*block->page, leaving);  // Only its source can reuse it, and that takes no wait.
    } else {
      binding.heap->release(*block);
    }
  }
  locked.unlock();  // Before the fences are destroyed, which calls the source.
  give_back(leaving);
  return !over.empty();
}

void Allocator::collect(const Heap* waited_for, std::uint64_t bindings_before) {
  const std::unique_lock settling(settling_, std::try_to_lock);
  if (!settling) return;
  unbind(bindings_, [&](Bindings& pending, Bindings& over) {
    move_if(pending, over, [&](const Binding& binding) {
      if (binding.fence != nullptr) return binding.fence->passed();
      return binding.heap == waited_for && binding.number <= bindings_before;
    });
  });
}

bool Allocator::collect_deferred(Heap& heap) {
  std::unique_lock settling(settling_, std::try_to_lock);
  std::uint64_t outlasted = 0;
  bool all = false;
  const auto pick = [&](Bindings& pending, Bindings& over) {
    while (!pending.empty() && pending.front().fence->passed()) {
      outlasted = pending.front().outlasts;
      over.splice(over.end(), pending, pending.begin());
    }
    all = pending.empty();
  };
  if (!settling || !unbind(heap.deferred(), pick)) return false;
  settling.unlock();
  collect(&heap, outlasted);
  return all;
}

void Allocator::collect_if_quiet(Heap& heap) {
  std::unique_lock locked(lock_);
  const auto waiting = std::ranges::find_if(bindings_, [&](const Binding& each) {
    return each.heap == &heap && each.fence == nullptr && each.ticket.block() != nullptr;
  });
  if (waiting == bindings_.end()) return;
  const Extent page = waiting->ticket.block()->page->extent;
  const std::uint64_t bindings_before = bindings_made_;
  locked.unlock();
  if (heap.page_source().is_quiet(page)) collect(&heap, bindings_before);
}

bool Allocator::finish_deferred_frees(Heap& heap) {
  const std::lock_guard settling(settling_);
  return unbind(heap.deferred(), [](Bindings& pending, Bindings& over) {
    move_if(pending, over, [](const Binding& binding) { return binding.fence->wait(); });
  });
}

bool Allocator::wait_for_bindings() {
  bool any = false;
  for_each_heap([&](Heap& heap) { any |= finish_deferred_frees(heap); });
  const std::lock_guard settling(settling_);
  const Heap* waited_for = nullptr;
  any |= unbind(bindings_, [&](Bindings& pending, Bindings& over) {
    move_if(pending, over, [&](const Binding& binding) {
      if (binding.fence != nullptr) return binding.fence->wait();
      if (binding.heap != waited_for && binding.heap->page_source().wait() == Status::ok) {
        waited_for = binding.heap;
      }
      return binding.heap == waited_for;
    });
  });
  return any;
}

}  // namespace spillway
