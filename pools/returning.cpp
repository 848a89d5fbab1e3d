// Giving pages back. That waits for the device, which can deadlock work that is waiting for the
// host. So it happens only when the device is short, when the program asks, or when there is no
// work.
#include "pools/allocator.h"

namespace spillway {

size_t Allocator::trim() {
  wait_for_bindings();
  return return_idle_pages(unlimited);
}

size_t Allocator::return_idle_pages(size_t wanted) {
  std::list<Page> leaving;
  size_t bytes = 0;
  {
    const std::lock_guard locked(lock_);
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
  return bytes;
}

/// While the device stays full one spare is kept, or each small temporary would map a new page.
Page* Allocator::surplus_spill_page(Heap& heap) const noexcept {
  std::list<Page>& spares = heap.spare_spill_pages();
  const size_t kept = ledger_.room(headroom(heap), occupancy_.idle) < sizing::granule ? 1 : 0;
  return spares.size() > kept ? &spares.front() : nullptr;
}

void Allocator::return_surplus(Heap& heap) {
  std::list<Page> leaving;
  {
    const std::lock_guard locked(lock_);
    while (Page* page = surplus_page(heap, {})) evict(*page, leaving);
  }
  give_back(leaving);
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
  });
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

}  // namespace spillway
