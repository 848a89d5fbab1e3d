#include "pools/policy/pending_frees.h"

namespace spillway {

Block* PendingFrees::enqueue(Queue& queue, const FreeRequest& request) {
  Queue entry(1);  // First, since it may throw.
  Block* block = arena_.take_back(request);
  if (block == nullptr) return nullptr;
  block->state = Block::State::pending;
  entry.front() = {.block = BlockRef(*block), .heap = request.heap, .number = ++last_number_};
  queue.splice(queue.end(), entry);
  return block;
}

Status PendingFrees::free_behind(const FreeRequest& request, std::unique_ptr<Fence>& fence,
                                 std::uint64_t stream) {
  const Block* block = enqueue(unordered_, request);
  if (block == nullptr) return arena_.why_gone(request);
  // The driver can do the waiting for a segment that holds only this block.
  const Pool& pool = *block->segment->pool;
  if (!pool.backend.traits.release_waits || pool.traits.shared ||
      (fence != nullptr && block->segment->cached)) {
    unordered_.back().fence = std::move(fence);
    unordered_.back().stream = stream;
    return Status::ok;
  }
  unordered_.pop_back();
  Heap::Segments leaving;
  reclaimer_.remove(*block->segment, leaving);
  reclaimer_.release(leaving, fence.get());
  return Status::ok;
}

Block* PendingFrees::take_from_stream(const Heap& heap, std::uint64_t stream, size_t least,
                                      size_t most, std::unique_ptr<Fence>& fence) noexcept {
  for (auto each = unordered_.begin(); each != unordered_.end(); ++each) {
    Block* block = each->heap == &heap && each->stream == stream ? each->block->get() : nullptr;
    if (block == nullptr || block->size < least || block->size > most) continue;
    fence = std::move(each->fence);
    unordered_.erase(each);
    return block;
  }
  return nullptr;
}

void PendingFrees::wait_for_collection() {
  ++waiting_for_collection_;
  while (is_collecting_) arena_.nap();
  --waiting_for_collection_;
}

Status PendingFrees::defer(const FreeRequest& request, std::unique_ptr<Fence>& fence, Mark before) {
  Heap& heap = *request.heap;
  Queue& queue = deferred_[&heap];
  const Block* block = enqueue(queue, request);
  if (block == nullptr) return arena_.why_gone(request);
  queue.back().fence = std::move(fence);
  queue.back().before_fence = before;

  // The next request polls the fences. That is too late if they are piling up, if the user wants
  // memory released at once, or if spilled memory is waiting for the room.
  constexpr size_t long_queue = 64;
  const bool urgent = queue.size() >= long_queue || !block->segment->cached ||
                      options_.release_threshold || budget_.spilled() > 0;
  if (urgent && collect_deferred(heap)) reclaimer_.release_surplus(heap);
  return Status::ok;
}

bool PendingFrees::poll(Queue& queue, bool may_wait, auto judge) {
  std::unique_lock polling(poll_mutex_, std::try_to_lock);
  if (!polling && may_wait) arena_.unlocked([&] { polling.lock(); });
  if (!polling || queue.empty()) return false;
  // An entry without a fence wouldn't notice that its context has been destroyed.
  if (&queue == &unordered_) {
    queue.remove_if([](const PendingFree& each)
                        ARENA_LOCKED { return !each.fence && each.block->get() == nullptr; });
  }
  Queue pending;
  Queue over;
  pending.swap(queue);
  is_collecting_ = &queue == &unordered_ && !may_wait;
  arena_.unlocked([&] {
    for (auto next = pending.begin(); next != pending.end();) {
      const Verdict verdict = judge(*next);
      if (verdict == Verdict::this_and_the_rest_pending) break;
      const auto each = next++;
      if (verdict != Verdict::over) continue;
      each->fence.reset();  // This calls the driver.
      over.splice(over.end(), pending, each);
    }
  });
  is_collecting_ = false;
  queue.splice(queue.begin(), pending);

  Heap::Segments leaving;
  for (const PendingFree& each : over) {
    Block* block = each.block->get();
    if (block == nullptr) continue;
    if (block->segment->pool->backend.traits.has_own_cache) {
      reclaimer_.remove(*block->segment, leaving);  // Only the driver's pool can reuse it.
    } else {
      each.heap->release(*block);
    }
  }
  polling.unlock();
  reclaimer_.release(leaving);
  return !over.empty();
}

void PendingFrees::collect(const Heap* waited_for, Mark before_wait) {
  if (empty() || waiting_for_collection_ > 0) return;
  poll(unordered_, false, [&](const PendingFree& each) {
    const bool is_over = each.fence != nullptr
                             ? each.fence->passed()
                             : each.heap == waited_for && each.number <= before_wait;
    return is_over ? Verdict::over : Verdict::pending;
  });
}

bool PendingFrees::collect_deferred(Heap& heap) {
  const auto found = deferred_.find(&heap);
  if (found == deferred_.end() || found->second.empty()) return false;
  Mark before_wait = 0;
  bool all = true;
  const bool any = poll(found->second, false, [&](const PendingFree& each) {
    all = each.fence->passed();
    if (all) before_wait = each.before_fence;
    return all ? Verdict::over : Verdict::this_and_the_rest_pending;
  });
  if (any) collect(&heap, before_wait);
  return any && all;
}

void PendingFrees::collect_if_idle(Heap& heap) {
  const auto needs_a_wait = [&](const PendingFree& each) {
    return each.heap == &heap && each.fence == nullptr;
  };
  if (std::ranges::none_of(unordered_, needs_a_wait)) return;
  const Mark before = mark();
  const std::uint64_t lifetime = heap.lifetime;
  if (arena_.unlocked([&] { return heap.backends.context.is_idle(lifetime); })) {
    collect(&heap, before);
  }
}

bool PendingFrees::finish_deferred(Heap& heap) {
  const auto found = deferred_.find(&heap);
  return found != deferred_.end() && poll(found->second, true, [](const PendingFree& each) {
           return each.fence->wait() ? Verdict::over : Verdict::pending;
         });
}

bool PendingFrees::finish_all() {
  bool any = false;
  for (Heap& heap : arena_.heaps) any |= finish_deferred(heap);
  const Heap* waited_for = nullptr;
  any |= poll(unordered_, true, [&](const PendingFree& each) {
    if (each.fence != nullptr) return each.fence->wait() ? Verdict::over : Verdict::pending;
    if (each.heap != waited_for && each.heap->backends.context.wait() == Status::ok) {
      waited_for = each.heap;
    }
    return each.heap == waited_for ? Verdict::over : Verdict::pending;
  });
  return any;
}

}  // namespace spillway
