// Requests that fit on the device only by using the automatic headroom. Until something has spilled
// they all get it, as they would without Spillway. Small ones get evictable memory, so that a
// module can still load should the program go on to spill.
#include "pools/ladder.h"

namespace spillway {

bool Allocator::Ladder::use_headroom() {
  std::unique_lock locked(owner_.lock_);
  if (!owner_.may_use_headroom()) return false;
  const size_t headroom = owner_.headroom(heap_);
  const bool is_small = headroom > 0 && bytes_ < std::max(headroom, sizing::granule) &&
                        terms_.mode == Mode::automatic && !terms_.may_be_exported;
  const bool wants_more_evictable = owner_.ledger_.promised() < headroom &&
                                    round_up(bytes_, sizing::granule) <= owner_.ledger_.room(0);
  locked.unlock();

  if (is_small && serve([&] { return heap_.take_spilled(bytes_); })) return true;
  if (is_small && wants_more_evictable && add_evictable_page()) return true;
  return add_shrunken_page(Headroom::given_up) || make_up_for_evictable_pages(is_small);
}

bool Allocator::Ladder::add_evictable_page() {
  Extent extent;
  return heap_.spill_source().place_evictable(round_up(bytes_, sizing::granule), extent) &&
         adopt(extent, {.kind = PoolKind::spill, .cached = false, .evictable = true});
}

/// Once small blocks have gone to evictable pages, the driver packs the others differently than it
/// would have alone, and may need a few granules more. That must cost an unpooled caller no
/// request. So it is served a little beyond the device's size, and the driver evicts what doesn't
/// fit.
bool Allocator::Ladder::make_up_for_evictable_pages(bool is_small) {
  std::unique_lock locked(owner_.lock_);
  const Ledger& ledger = owner_.ledger_;
  const size_t wanted = ledger.reserved().now + round_up(bytes_, sizing::granule);
  if (plan_.kind != PoolKind::unpooled || !heap_.has_had_shared_evictable_pages() ||
      wanted > std::min(ledger.limit(),
                        ledger.capacity() + sizing::most_overcommitted(ledger.total())) ||
      !owner_.would_fit_unpooled(bytes_)) {
    return false;
  }
  locked.unlock();
  return (!is_small && acquire_page(plan_, bytes_)) || add_evictable_page();
}

}  // namespace spillway
