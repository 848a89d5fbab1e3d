#include "pools/policy/pending_frees.h"

namespace spillway {

Block* PendingFrees::enqueue(Queue& queue, const FreeRequest& request) {
  Queue entry(1);  // Allocate the entry first, so that nothing has changed if that throws.
  Block* block = arena_.take_back(request);
  if (block == nullptr) return nullptr;
  block->state = Block::State::pending;
  entry.front() = {.block = BlockRef(*block), .heap = request.heap, .number = ++last_number_};
  queue.splice(queue.end(), entry);
  return block;
}

Status PendingFrees::free_behind(const FreeRequest& request, std::unique_ptr<Fence>& fence,
                                 StreamKey stream) {
  Queue& queue = stream != StreamKey() ? in_streams_[stream] : unordered_;
  const Block* block = enqueue(queue, request);
  if (block == nullptr) return arena_.why_gone(request);
  // The block normally waits in the queue. But a `cuMemAlloc` segment that holds only this block
  // can go back to the driver now, and the driver then does the waiting. That is done if there is
  // no fence, or if the segment isn't worth caching.
  const Pool& pool = *block->segment->pool;
  if (!pool.backend.traits.release_waits || pool.traits.shared ||
      (fence != nullptr && block->segment->cached)) {
    queue.back().fence = std::move(fence);
    return Status::ok;
  }
  queue.pop_back();
  Heap::Segments leaving;
  reclaimer_.remove(*block->segment, leaving);
  reclaimer_.release(leaving, fence.get());
  return Status::ok;
}

PendingFrees::Reuse PendingFrees::take_from_stream(const Heap& heap, StreamKey stream, size_t bytes,
                                                   bool must_suit_well) noexcept {
  Reuse found;
  const auto entry = in_streams_.find(stream);
  if (entry == in_streams_.end()) return found;
  Queue& queue = entry->second;
  for (auto each = queue.begin(); each != queue.end(); ++each) {
    Block* block = each->heap == &heap ? each->block->get() : nullptr;
    if (block == nullptr || block->size > sizing::largest_reused_in_stream(bytes)) continue;
    if (must_suit_well &&
        (block->size < bytes || !block->segment->cached ||
         block->size > sizing::largest_exclusive_segment(bytes, arena_.pressure))) {
      continue;
    }
    if (block->size >= bytes) {
      found = {block, std::move(each->fence)};
      queue.erase(each);
      break;
    }
    found.outgrown = std::max(found.outgrown, block->size);
  }
  return found;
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

bool PendingFrees::poll(Queue& queue, auto judge, Heap::Segments& leaving) {
  if (queue.empty()) return false;
  // Drop the entries without a fence whose context has been destroyed, as nothing else would end
  // them.
  if (&queue == &unordered_) {
    queue.remove_if([](const PendingFree& each)
                        ARENA_LOCKED { return !each.fence && each.block->get() == nullptr; });
  }
  // Take the entries out of the queue, so that they can be judged without the arena's lock.
  Queue pending;
  Queue finished;
  pending.swap(queue);
  arena_.unlocked([&] {
    for (auto next = pending.begin(); next != pending.end();) {
      const Verdict verdict = judge(*next);
      if (verdict == Verdict::this_and_the_rest_pending) break;
      const auto each = next++;
      if (verdict != Verdict::finished) continue;
      each->fence.reset();  // Destroy the fence here, as that calls the driver.
      finished.splice(finished.end(), pending, each);
    }
  });
  queue.splice(queue.begin(), pending);

  for (const PendingFree& each : finished) {
    Block* block = each.block->get();
    if (block == nullptr) continue;
    if (block->segment->pool->backend.traits.has_own_cache) {
      // Such a segment can be reused only through the backend's own cache, so release it there.
      reclaimer_.remove(*block->segment, leaving);
    } else {
      each.heap->release(*block);
    }
  }
  return !finished.empty();
}

bool PendingFrees::with_polling(bool may_wait, auto visit) {
  std::unique_lock polling(poll_mutex_, std::try_to_lock);
  if (!polling && may_wait) arena_.unlocked([&] { polling.lock(); });
  if (!polling) return false;
  bool any = false;
  Heap::Segments leaving;
  visit([&](Queue& queue, auto judge) ARENA_LOCKED { any |= poll(queue, judge, leaving); });
  polling.unlock();
  reclaimer_.release(leaving);
  return any;
}

/// Only the thread that holds `poll_mutex_` erases a stream's queue, so the iterator stays valid
/// while `poll` releases the arena's lock.
void PendingFrees::poll_each_stream(auto poll, auto judge) {
  for (auto each = in_streams_.begin(); each != in_streams_.end();) {
    poll(each->second, judge);
    each = each->second.empty() ? in_streams_.erase(each) : std::next(each);
  }
}

void PendingFrees::collect(const Heap* waited_for, Mark before_wait) {
  if (empty() || waiting_for_collection_ > 0) return;
  with_polling(false, [&](auto poll) ARENA_LOCKED {
    is_collecting_ = true;
    poll(unordered_, [&](const PendingFree& each) {
      const bool is_finished = each.fence != nullptr
                                   ? each.fence->passed()
                                   : each.heap == waited_for && each.number <= before_wait;
      return is_finished ? Verdict::finished : Verdict::pending;
    });
    poll_each_stream(poll, [](const PendingFree& each) {
      return each.fence->passed() ? Verdict::finished : Verdict::this_and_the_rest_pending;
    });
    is_collecting_ = false;
  });
}

bool PendingFrees::collect_deferred(Heap& heap) {
  const auto found = deferred_.find(&heap);
  if (found == deferred_.end() || found->second.empty()) return false;
  Mark before_wait = 0;
  bool all = true;
  const bool any = with_polling(false, [&](auto poll) ARENA_LOCKED {
    poll(found->second, [&](const PendingFree& each) {
      all = each.fence->passed();
      if (all) before_wait = each.before_fence;
      return all ? Verdict::finished : Verdict::this_and_the_rest_pending;
    });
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

PendingFrees::Verdict PendingFrees::wait_for_fence(const PendingFree& free) noexcept {
  return free.fence->wait() ? Verdict::finished : Verdict::pending;
}

bool PendingFrees::finish_deferred(Heap& heap) {
  const auto found = deferred_.find(&heap);
  return found != deferred_.end() &&
         with_polling(true, [&](auto poll) ARENA_LOCKED { poll(found->second, wait_for_fence); });
}

bool PendingFrees::finish_all() {
  bool any = false;
  for (Heap& heap : arena_.heaps) any |= finish_deferred(heap);
  const Heap* waited_for = nullptr;
  any |= with_polling(true, [&](auto poll) ARENA_LOCKED {
    poll_each_stream(poll, wait_for_fence);
    poll(unordered_, [&](const PendingFree& each) {
      if (each.fence != nullptr) return wait_for_fence(each);
      if (each.heap != waited_for && each.heap->backends.context.wait() == Status::ok) {
        waited_for = each.heap;
      }
      return each.heap == waited_for ? Verdict::finished : Verdict::pending;
    });
  });
  return any;
}

}  // namespace spillway
