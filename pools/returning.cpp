// Giving pages back. That waits for the device, which can deadlock work that is waiting for the
// host. So it happens only when the device is short, when the program asks, or when there is no
// work.
#include "pools/allocator.h"

namespace spillway {

size_t Allocator::trim() {
  wait_for_bindings();
  return return_idle_pages(unlimited);
}

size_t Allocator::make_room() {
  const size_t bytes = trim();
  {
    const std::lock_guard locked(lock_);
    if (coming_back_.now == 0) return bytes;
  }
  const std::lock_guard growing(growth_);
  return bytes + send_back(unlimited);
}

size_t Allocator::return_idle_pages(size_t wanted) {
  std::list<Page> leaving;
  size_t bytes = 0;
  {
    const std::lock_guard locked(lock_);
    if (wanted > 0) kept_ = 0;
    for (const auto next : {&Heap::next_to_go, &Heap::idle_initial_page}) {
      for (Heap& heap : heaps_) {
        while (Page* page = (heap.*next)()) {
          if (page->cached && bytes >= wanted) break;
          bytes += page->extent.device_bytes();
          evict(*page, leaving);
        }
      }
    }
  }
  give_back(leaving);
  for_each_heap([&](Heap& heap) { bytes += trim_reservoir(heap, left_after(wanted, bytes)); });
  return bytes;
}

/// While the device stays full one spare is kept, or each small temporary would map a new page.
Page* Allocator::surplus_page_while_spilled(Heap& heap) const noexcept {
  std::list<Page>& spares = heap.spare_spill_pages();
  const size_t kept = ledger_.room(headroom(heap), idle_bytes()) < sizing::granule ? 1 : 0;
  if (spares.size() > kept) return &spares.front();
  if (wanted_for_coming_back(heap) == 0) return nullptr;
  Page* page = heap.next_to_go();
  return page != nullptr ? page : heap.idle_initial_page();
}

void Allocator::return_surplus(Heap& heap) {
  std::list<Page> leaving;
  std::unique_lock locked(lock_);
  while (Page* page = surplus_page(heap, {})) evict(*page, leaving);
  locked.unlock();
  give_back(leaving);

  locked.lock();
  const size_t surplus = reservoir_surplus(heap);
  const bool may_bring_back = may_come_back(heap);
  locked.unlock();
  trim_reservoir(heap, surplus);
  if (may_bring_back) bring_back();
}

/// One at a time, as work may be queued while a page is going back.
bool Allocator::return_one_if_quiet(Heap& heap, Growth growth) {
  std::unique_lock locked(lock_);
  Page* page = surplus_page(heap, growth);
  if (page == nullptr) return false;
  const Extent extent = page->extent;
  locked.unlock();
  if (!heap.page_source().is_quiet(extent)) return false;

  std::list<Page> leaving;
  locked.lock();
  page = surplus_page(heap, growth);
  if (page != nullptr && page->extent.lifetime == extent.lifetime) evict(*page, leaving);
  locked.unlock();
  give_back(leaving);
  return !leaving.empty();
}

void Allocator::sweep(bool (*go_on)()) {
  {
    const std::lock_guard locked(lock_);
    ++occupancy_.sweeps;
    accounts_.tick();
  }
  if (go_on()) collect();
  for_each_heap([&](Heap& heap) {
    if (go_on()) collect_deferred(heap);
    if (go_on()) collect_if_quiet(heap);
    while (go_on() && return_one_if_quiet(heap, {})) {
    }
    if (go_on()) sweep_reservoir(heap);
  });
  if (go_on()) bring_back();
}

void Allocator::return_cache_if_unused(bool (*go_on)()) {
  std::unique_lock locked(lock_);
  unsigned& looks = cache_use_.looks_without_a_request;
  looks = std::exchange(cache_use_.id_at_last_look, last_id_) == last_id_ ? looks + 1 : 0;
  if (looks < 2 || options_.release_threshold) return;
  locked.unlock();
  for_each_heap([&](Heap& heap) {
    if (go_on()) collect_deferred(heap);
  });

  locked.lock();
  if (idle_bytes() > occupancy_.busy.now) cache_use_.id_when_abandoned = cache_use_.id_at_last_look;
  if (cache_use_.id_when_abandoned != last_id_) return;
  const size_t spare = std::min(reservoir_.spare - reservoir_.stuck,
                                left_after(reservoir_.drawn + reservoir_.spare, kept_));
  locked.unlock();
  for_each_heap([&](Heap& heap) {
    while (go_on() && return_one_if_quiet(heap, {})) {
    }
    if (go_on() && heap.reservoir() != nullptr) trim_reservoir_if_quiet(heap, spare);
  });
}

void Allocator::evict(Page& page, std::list<Page>& leaving) noexcept {
  ++pages_leaving_;
  bytes_leaving_ += page.extent.device_bytes();
  coming_back_.now -= page.came_back;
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
  page.heap->vacate(page);
  ledger_.change(page.kind, page.extent, {});
  follow_packing();
  accounts_.page_removed(page);
  lower_refusal_mark();
  if (page.kind == PoolKind::async) {
    reservoir_.drawn -= page.extent.size;
    follow_reservoir(*page.heap);
  }
  bytes_leaving_ -= page.extent.device_bytes();
  ++pages_left_;
  --pages_leaving_;
}

}  // namespace spillway
