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
  bytes = round_down(ledger_.room(headroom(heap), usable), sizing::granule);
  frees_until_quote_ends_ = sizing::frees_that_end_a_quote;
  return Status::ok;
}

size_t Allocator::headroom(const Heap& heap, bool about_to_spill) const noexcept {
  if (options_.headroom.has_value()) return *options_.headroom;
  if (!heap.spill_source().may_spill()) return 0;
  return sizing::automatic_headroom(ledger_.total(), about_to_spill || ledger_.spilled().now > 0);
}

Status Allocator::look_at_device(Heap& heap) {
  const std::lock_guard growing(growth_);
  return observe(heap);
}

Status Allocator::observe(Heap& heap, const Extent* page) {
  const std::uint64_t pages_left_before = pages_left_;
  size_t free_bytes = 0;
  if (heap.reservoir() != nullptr) heap.reservoir()->refresh();
  const Status status = page != nullptr ? heap.page_source().free_bytes_beside(*page, free_bytes)
                                        : heap.page_source().free_bytes(free_bytes);
  const std::lock_guard locked(lock_);
  follow_reservoir(heap);
  // If a page left meanwhile, there is no telling whether the figure counts it.
  if (status == Status::ok && pages_leaving_ == 0 && pages_left_ == pages_left_before) {
    ledger_.observe(free_bytes);
  }
  return status;
}

}  // namespace spillway
