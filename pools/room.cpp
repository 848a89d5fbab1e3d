// How much room a device has: what its source says is free, and what the program is told.
#include <algorithm>

#include "pools/allocator.h"

namespace spillway {

Status Allocator::quote_free_bytes(Heap& heap, size_t& bytes) {
  collect();
  collect_deferred(heap);
  // Only a trim shows how much of a reservoir's spare memory is of use.
  std::unique_lock locked(lock_);
  const size_t unproven =
      std::min(reservoir_.spare, left_after(reservoir_.drawn + reservoir_.spare, kept_));
  const bool has_gaps = reservoir_.drawn > 0;
  locked.unlock();
  if (has_gaps) trim_reservoir_if_quiet(heap, unproven);

  const std::lock_guard growing(growth_);
  if (const Status status = observe(heap); status != Status::ok) return status;
  locked.lock();
  const size_t usable = idle_bytes() - heap.mapped_pool(unlimited).likely_overhang();
  const size_t hidden = may_use_headroom() ? 0 : headroom(heap);
  bytes = round_down(ledger_.room(hidden, usable), sizing::granule);
  frees_until_quote_ends_ = sizing::frees_that_end_a_quote;
  return Status::ok;
}

size_t Allocator::headroom(const Heap& heap, bool about_to_spill) const noexcept {
  if (options_.headroom.has_value()) return *options_.headroom;
  if (!heap.spill_source().may_spill()) return 0;
  return sizing::automatic_headroom(ledger_.total(), about_to_spill || ledger_.spilled().now > 0);
}

void Allocator::follow_packing() noexcept {
  size_t slack = 0;
  for (const Heap& heap : heaps_) slack += heap.packed_pages().slack();
  ledger_.set_slack(slack);
}

bool Allocator::would_fit_unpooled(size_t request) const noexcept {
  const size_t needed = accounts_.footprints() + sizing::footprint(request);
  const size_t others = ledger_.outside() - ledger_.slack() + options_.headroom.value_or(0);
  return needed <= ledger_.limit() &&
         round_up(needed, sizing::granule) <= left_after(ledger_.total(), others);
}

bool Allocator::is_short_only_by_stranding(size_t request) {
  const DeviceUsage figures = usage();
  const size_t unpooled = figures.pools.of(PoolKind::unpooled).bytes_reserved +
                          figures.pools.of(PoolKind::spill).bytes_reserved;
  const std::lock_guard locked(lock_);
  return figures.bytes_reserved.now > unpooled && request <= sizing::largest_request &&
         would_fit_unpooled(request);
}

Status Allocator::look_at_device(Heap& heap) {
  const std::lock_guard growing(growth_);
  return observe(heap);
}

Status Allocator::observe(Heap& heap, const Extent* page) {
  const std::uint64_t pages_left_before = pages_left_;
  size_t free_bytes = 0;
  if (heap.reservoir() != nullptr) heap.reservoir()->refresh();
  // Until something has spilled, a request's fate may hang on the last granule.
  std::unique_lock locked(lock_);
  const bool must_be_exact = may_use_headroom() && ledger_.promised() > 0;
  locked.unlock();
  const bool promises_have_arrived = must_be_exact && heap.spill_source().finish_prefetches();
  const Status status = page != nullptr ? heap.page_source().free_bytes_beside(*page, free_bytes)
                                        : heap.page_source().free_bytes(free_bytes);
  locked.lock();
  follow_reservoir(heap);
  // If a page left meanwhile, there is no telling whether the figure counts it.
  if (status == Status::ok && pages_leaving_ == 0 && pages_left_ == pages_left_before) {
    ledger_.observe(free_bytes, promises_have_arrived);
  }
  return status;
}

}  // namespace spillway
