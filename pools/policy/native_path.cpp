#include "pools/policy/native_path.h"

#include "pools/base/no_cancellation.h"

namespace spillway {

Outcome NativePath::run() {
  arena_.stats.prepare(block_.site);
  ++device_.migrator.requests_under_way;
  const ScopeExit done([this]() ARENA_LOCKED { --device_.migrator.requests_under_way; });
  // Whether a request can spill may only show when that is tried.
  const bool may_spill = this->may_spill();
  if (observe_and_allocate()) return std::move(outcome_);
  const NoCancellation no_cancellation;  // These steps make driver calls that the program didn't.
  const bool ended = reclaim_and_allocate() || refuse_first() || demote_and_allocate(!may_spill) ||
                     spill() || (may_spill && demote_and_allocate(true)) || give_up_headroom();
  if (!ended || outcome_.refused_first) {
    arena_.stats.refused(*block_.account, block_.site, block_.bytes, block_.call);
  }
  return std::move(outcome_);
}

bool NativePath::observe_and_allocate() {
  if (!is_placed_by_use() && source_.reusable() < block_.bytes) observe();
  return allocate(headroom());
}

/// Small blocks in evictable segments may take a few granules more than they would have alone. A
/// request that fits but for those has the driver evict them: see `SlowPath::use_headroom`.
bool NativePath::allocate(size_t headroom) {
  if (is_placed_by_use()) return stand_in(&SlowPath::stand_in_from_pools);
  budget_.wait_for_turn(in_granules(), headroom);
  const size_t bytes = cost(headroom);
  const bool may_evict = budget_.may_use_headroom() && heap_ != nullptr &&
                         heap_->has_had_shared_evictable && budget_.may_overcommit(bytes);
  return (may_evict || budget_.admits(bytes, bytes, headroom)) && ask_the_driver(headroom);
}

bool NativePath::ask_the_driver(size_t headroom) {
  const size_t tolerated = std::max(budget_.excess(headroom), sizing::driver_pool_step);
  const auto reservation = budget_.reserve(in_granules());
  outcome_.status = arena_.unlocked([this] { return source_.allocate(); });
  if (outcome_.status != Status::ok) return outcome_.status != Status::out_of_memory;
  if (is_stream_ordered()) {
    block_.address = source_.address();
    budget_.follow_program_pools();
    if (budget_.excess(headroom) > tolerated &&
        arena_.unlocked([this] { return source_.undo(); })) {
      outcome_.status = Status::out_of_memory;
      return false;
    }
  }
  arena_.stats.allocated(block_);
  budget_.add(block_);
  return true;
}

/// The usual way to release a segment waits for the GPU, which a stream-ordered request must not
/// do.
bool NativePath::reclaim_and_allocate() {
  const std::uint64_t releases_before = budget_.releases();
  const bool may_wait = !is_stream_ordered() || !may_spill();
  may_wait ? void(device_.pending.finish_all()) : device_.pending.collect();
  if (may_wait || (budget_.idle() > 0 && is_gpu_idle())) {
    device_.reclaimer.release_idle(unlimited);
    budget_.wait_for_releases();
  } else if (budget_.idle() > 0) {
    device_.reclaimer.release_idle_at_once();
  }
  budget_.trim_program_pools();
  observe();
  outcome_.lacking = saturating_sub(in_granules(), budget_.room(headroom()));
  return budget_.releases() != releases_before && allocate(headroom());
}

bool NativePath::refuse_first() {
  outcome_.refused_first =
      may_spill() && budget_.should_refuse_first(in_granules(), options_.refusal);
  if (outcome_.refused_first) device_.migrator.hold_off(2);  // What it frees is for its retry.
  return outcome_.refused_first;
}

/// Nothing moves unless that makes enough room. A request that can't spill may take the headroom.
bool NativePath::demote_and_allocate(bool cannot_spill) {
  const size_t lacking = saturating_sub(in_granules(), budget_.room(headroom(true)));
  const size_t least = cannot_spill ? saturating_sub(cost(0), budget_.room(0)) : lacking;
  const bool may_move_any = cannot_spill && !options_.is_probe;
  if (device_.migrator.demotable(may_move_any) < least) return false;
  const size_t demoted = device_.migrator.demote(lacking > 0 ? lacking : unlimited, may_move_any);
  if (demoted == 0) return false;
  outcome_.demoted += demoted;
  observe();
  return allocate(headroom());
}

bool NativePath::spill() {
  if (options_.resident) {
    outcome_.why_not_spilled = why_resident;
    return false;
  }
  return may_stand_in() ? stand_in(&SlowPath::stand_in_on_host) : spill_leaving(headroom(true));
}

bool NativePath::spill_leaving(size_t headroom) {
  budget_.wait_for_turn(in_granules(), headroom);
  // A handle that the driver alone would have made must stay exportable, so it goes whole.
  const bool stays_whole = source_.is_exportable() && budget_.would_fit_unpooled(block_.bytes);
  size_t device_bytes = stays_whole ? 0 : round_down(budget_.room(headroom), sizing::granule);
  const auto reservation = budget_.reserve(device_bytes);
  outcome_.status =
      arena_.unlocked([&] { return source_.spill(device_bytes, outcome_.why_not_spilled); });
  if (outcome_.status != Status::ok) return outcome_.status != Status::out_of_memory;
  outcome_.host_bytes = block_.host_bytes = block_.bytes - device_bytes;
  arena_.stats.allocated(block_);
  budget_.add(block_);
  budget_.note_spill(options_.refusal);
  return true;
}

/// A headroom that the user set is for just such calls as can't spill. The others keep out of it.
bool NativePath::give_up_headroom() {
  if (headroom() > 0 && (!device_.options.headroom || !may_spill()) && allocate(0)) return true;
  return !device_.options.headroom && may_spill() && !may_stand_in() && spill_leaving(0);
}

bool NativePath::stand_in(Outcome (SlowPath::*serve)()) {
  Heap& heap = *heap_->stand_ins;
  // These options would lead to plain memory, which ends with its context.
  AllocOptions options = options_;
  options.mode = Mode::automatic;
  options.unpooled &= block_.bytes > sizing::largest_small;
  SlowPath path(device_, {heap, *block_.account, block_.bytes, options});
  const Outcome before = std::exchange(outcome_, (path.*serve)());
  outcome_.lacking = before.lacking;
  outcome_.demoted = before.demoted;
  Block* block = outcome_.status == Status::ok ? heap.blocks.find(outcome_.address) : nullptr;
  if (block != nullptr) arena_.stats.mark_stream_ordered(*block);
  return outcome_.status == Status::ok;
}

/// An error here is one that the program's own call will give it too.
void NativePath::observe() {
  if (heap_ == nullptr) return budget_.follow_program_pools();
  budget_.observe(*heap_);
}

bool NativePath::is_gpu_idle() {
  for (Heap& heap : arena_.heaps) {
    if (heap.idle.empty() && heap.idle_reserved.empty()) continue;
    const std::uint64_t lifetime = heap.lifetime;
    if (!arena_.unlocked([&] { return heap.backends.context.is_idle(lifetime); })) return false;
  }
  return true;
}

bool NativePath::may_spill() const noexcept {
  return !options_.resident &&
         (may_stand_in() ? heap_->backends.spill.may_spill() : source_.may_spill());
}

size_t NativePath::headroom(bool spilling) const noexcept {
  if (device_.options.headroom) return *device_.options.headroom;
  if (!spilling && budget_.may_use_headroom()) return 0;
  return sizing::automatic_headroom(device_.options.device_bytes, true);
}

/// A pool packs small blocks into what it holds, or else grows by one step, which is tolerated
/// once.
size_t NativePath::cost(size_t headroom) const noexcept {
  if (!is_stream_ordered()) return block_.bytes;
  const size_t packed = budget_.excess(headroom) == 0 ? sizing::granule : 0;
  const size_t cached = std::max(source_.reusable(), packed);
  return saturating_sub(block_.bytes, std::min(cached, budget_.spare_in_program_pools()));
}

}  // namespace spillway
