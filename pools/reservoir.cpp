// Keeping up with a source's own pool. What it holds beyond the blocks drawn from it counts as held
// and idle, and goes back by the same rules as idle pages.
#include "pools/allocator.h"

namespace spillway {

void Allocator::follow_reservoir(const Heap& heap) noexcept {
  if (heap.reservoir() == nullptr) return;
  const size_t spare = left_after(heap.reservoir()->held(), reservoir_.drawn);
  change(PoolKind::async, {.size = reservoir_.spare}, {.size = spare});
  reservoir_.spare = spare;
  reservoir_.stuck = reservoir_.drawn == 0 ? 0 : std::min(reservoir_.stuck, spare);
  reservoir_.least_spare = std::min(reservoir_.least_spare, spare);
}

/// A threshold that is a size has gone to the source, which keeps to it by itself.
size_t Allocator::reservoir_surplus(const Heap& heap) const noexcept {
  if (reservoir_.spare - reservoir_.stuck < sizing::granule) return 0;
  const size_t held = occupancy_.busy.now + occupancy_.idle + reservoir_.spare;
  const size_t over_budget =
      options_.release_threshold ? 0 : left_after(held, std::max(reserve_budget(), kept_));
  const size_t wanted = std::max(over_budget, wanted_for_coming_back(heap));
  // A trim that fell short is repeated only once more is spare, or more is wanted.
  const bool is_news = reservoir_.spare >= reservoir_.spare_at_short_trim + sizing::granule ||
                       wanted >= reservoir_.stuck + sizing::granule;
  return is_news ? wanted : 0;
}

size_t Allocator::trim_reservoir(Heap& heap, size_t wanted) {
  Reservoir* reservoir = heap.reservoir();
  if (reservoir == nullptr || wanted == 0) return 0;
  const size_t before = reservoir->held();
  // The source may stop at either side of the mark, and gives back only whole granules.
  const size_t mark = round_down(left_after(before, wanted), sizing::granule);
  ++pages_leaving_;
  reservoir->trim_to(mark);
  const size_t after = reservoir->held();
  if (after < before) ++pages_left_;
  --pages_leaving_;

  const std::lock_guard locked(lock_);
  follow_reservoir(heap);
  reservoir_.spare_at_short_trim = after > mark ? reservoir_.spare : 0;
  if (after > mark) reservoir_.stuck = std::min(reservoir_.spare, after - mark);
  return left_after(before, after);
}

void Allocator::trim_reservoir_if_quiet(Heap& heap, size_t wanted) {
  if (wanted > 0 && heap.reservoir()->is_quiet()) trim_reservoir(heap, wanted);
}

void Allocator::sweep_reservoir(Heap& heap) {
  if (heap.reservoir() == nullptr) return;
  heap.reservoir()->refresh();
  std::unique_lock locked(lock_);
  follow_reservoir(heap);
  // Blocks have come and gone since, so the same spare bytes may lie where a trim can get them.
  reservoir_.spare_at_short_trim = std::min(reservoir_.spare_at_short_trim, reservoir_.least_spare);
  size_t wanted = reservoir_surplus(heap);
  if (occupancy_.sweeps - reservoir_.since >= sizing::sweeps_that_outdate_a_page / 2) {
    const size_t unused = std::min(reservoir_.least_spare, reservoir_.least_spare_before);
    const size_t beyond_kept = left_after(reservoir_.drawn + reservoir_.spare, kept_);
    if (!options_.release_threshold) wanted = std::max(wanted, std::min(unused, beyond_kept));
    reservoir_.least_spare_before = std::exchange(reservoir_.least_spare, reservoir_.spare);
    reservoir_.since = occupancy_.sweeps;
  }
  locked.unlock();
  trim_reservoir_if_quiet(heap, wanted);
}

}  // namespace spillway
