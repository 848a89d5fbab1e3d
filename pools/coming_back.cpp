// Spilled pages move to the device when it has room again. That room is only lent: a request that
// needs it sends them back, or a temporary that used to fit would spill at every turn.
#include <vector>

#include "pools/allocator.h"

namespace spillway {
namespace {

/// Copies, as a page may be freed while it moves.
struct Spilled {
  Heap* heap;
  Extent extent;
  size_t came_back;
};

std::vector<Spilled> spilled_pages(std::list<Heap>& heaps) {
  std::vector<Spilled> pages;
  for (Heap& heap : heaps) {
    if (!heap.spill_source().can_move()) continue;
    for (const Address base : heap.spilled_pages()) {
      const Page& page = *heap.page_around(base);
      if (page.blocks_in_use > 0) pages.push_back({&heap, page.extent, page.came_back});
    }
  }
  return pages;
}

}  // namespace

bool Allocator::may_come_back(const Heap& heap) const noexcept {
  return ledger_.spilled().now > 0 && occupancy_.sweeps >= coming_back_.next_sweep &&
         heap.spill_source().can_move() &&
         ledger_.room(headroom(heap), idle_bytes() + bytes_leaving_) >= sizing::granule;
}

size_t Allocator::wanted_for_coming_back(const Heap& heap) const noexcept {
  if (!may_come_back(heap)) return 0;
  const size_t room = ledger_.room(headroom(heap), bytes_leaving_);
  return left_after(ledger_.spilled().now, round_down(room, sizing::granule));
}

/// A thread that is growing has more need of the room, and may be waiting for this one.
void Allocator::bring_back() try {
  const std::unique_lock growing(growth_, std::try_to_lock);
  std::unique_lock locked(lock_);
  if (!growing || ledger_.spilled().now == 0 || occupancy_.sweeps < coming_back_.next_sweep) return;
  std::vector<Spilled> pages = spilled_pages(heaps_);
  locked.unlock();
  std::erase_if(pages, [](const Spilled& page) { return page.extent.host_bytes == 0; });
  if (pages.empty() || observe(*pages[0].heap, &pages[0].extent) != Status::ok) return;

  for (const auto& [heap, page, came_back] : pages) {
    locked.lock();
    const size_t room = round_down(ledger_.room(headroom(*heap, true)), sizing::granule);
    locked.unlock();
    if (room == 0) return;
    if (move(*heap, page, left_after(page.host_bytes, room))) continue;
    const std::lock_guard relocked(lock_);
    hold_off_coming_back(2);  // Or every free would try again.
  }
} catch (const std::bad_alloc&) {
  // The free has succeeded, and a sweep will try again.
}

size_t Allocator::send_back(size_t wanted) {
  std::unique_lock locked(lock_);
  if (coming_back_.now == 0) return 0;
  const std::vector<Spilled> pages = spilled_pages(heaps_);
  hold_off_coming_back(sizing::sweeps_before_coming_back(++coming_back_.times_sent));
  locked.unlock();

  size_t sent = 0;
  for (const auto& [heap, page, came_back] : pages) {
    if (sent >= wanted) break;
    const size_t bytes = round_up(std::min(came_back, wanted - sent), sizing::granule);
    if (bytes > 0 && move(*heap, page, page.host_bytes + bytes)) sent += bytes;
  }
  return sent;
}

void Allocator::hold_off_coming_back(unsigned sweeps) noexcept {
  coming_back_.next_sweep = std::max(coming_back_.next_sweep, occupancy_.sweeps + sweeps);
}

/// No other page can have taken its address meanwhile, as that takes `growth_`.
bool Allocator::move(Heap& heap, const Extent& before, size_t host_bytes) {
  if (!heap.spill_source().move(before, host_bytes)) return false;
  const std::lock_guard locked(lock_);
  Page* page = heap.page_around(before.base);
  if (page == nullptr) return true;
  heap.set_host_bytes(*page, host_bytes);
  change(PoolKind::spill, before, page->extent);
  coming_back_.now += before.host_bytes - host_bytes;
  coming_back_.brought += left_after(before.host_bytes, host_bytes);
  coming_back_.sent += left_after(host_bytes, before.host_bytes);
  return true;
}

}  // namespace spillway
