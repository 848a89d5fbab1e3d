#include "pools/residency/mover.h"

#include "pools/base/no_cancellation.h"

namespace spillway {

Mover::Turn::Turn(Mover& mover, bool may_wait) : mover_(mover) {
  const std::thread::id nobody;
  const std::thread::id self = std::this_thread::get_id();
  while (may_wait && mover.owner_ != nobody && mover.owner_ != self) mover.arena_.nap();
  is_ours_ = mover.owner_ == nobody;
  if (is_ours_) mover.owner_ = self;
}

void Mover::start(const std::vector<Move>& plan, ShouldContinue should_continue) {
  take_plan(plan);
  advance(should_continue);
}

void Mover::advance(ShouldContinue should_continue) {
  if (!should_continue()) return planned_.clear();
  land(false);
  while (!planned_.empty() && !is_demoting_) {
    start_batch(should_continue, false);
    land(false);
  }
}

void Mover::move_and_wait(const std::vector<Move>& plan) {
  take_plan(plan);
  for (land(true); !planned_.empty(); land(true)) start_batch(always, true);
}

void Mover::renew(const std::vector<MovableSegment>& segments) {
  const NoCancellation no_cancellation;
  std::vector<Move> runs;
  for (const MovableSegment& segment : segments) {
    for (size_t at = 0; at < segment.granules->count(); ++at) {
      if (segment.granules->place(at) == GranuleMap::Place::device)
        add_to_plan(runs, segment, at, false);
    }
  }
  std::set<SpillBackend*> used;
  for (const Move& each : runs) {
    const Segment* segment = segment_of(each);
    if (segment == nullptr) continue;
    SpillBackend& backend = **used.insert(&segment->heap->backends.spill).first;
    arena_.unlocked([&, extent = segment->extent] { backend.renew(extent, each.run); });
  }
  arena_.unlocked([&] { std::ranges::for_each(used, &SpillBackend::finish_prefetches); });
}

void Mover::take_plan(const std::vector<Move>& plan) {
  planned_.assign(plan.begin(), plan.end());
  is_swapping_ = is_swap(plan);
  failed_.clear();
  unfilled_room_ = 0;
}

/// A batch ends before a move to the device that follows a move to the host, since it may need the
/// room that the earlier one is still making.
void Mover::start_batch(ShouldContinue should_continue, bool is_urgent) {
  const NoCancellation no_cancellation;
  std::vector<SpillBackend*> used;  // Each context's backend moves in a stream of its own.
  used.reserve(arena_.heaps.size());
  fences_.reserve(fences_.size() + used.capacity());
  const ScopeExit set_fences([&]() ARENA_LOCKED {
    arena_.unlocked([&] {
      for (SpillBackend* backend : used) {
        if (auto fence = backend->fence_moves()) fences_.push_back(std::move(fence));
      }
    });
  });

  while (!planned_.empty() && (planned_.front().to_host || !is_demoting_)) {
    if (!should_continue()) return planned_.clear();
    Move move = planned_.front();
    planned_.pop_front();
    if (move.to_host) {
      const size_t needless = std::min(unfilled_room_, move.run.bytes);
      unfilled_room_ -= needless;
      move.run = {move.run.offset + needless, move.run.bytes - needless};
    }
    if (SpillBackend* backend = start_one(move, is_urgent)) {
      if (std::ranges::find(used, backend) == used.end()) used.push_back(backend);
    } else if (!move.to_host) {
      unfilled_room_ += move.run.bytes;
    }
  }
}

SpillBackend* Mover::start_one(const Move& move, bool is_urgent) {
  using enum GranuleMap::Place;
  const size_t bytes = move.run.bytes;
  Segment* segment = segment_of(move);
  if (segment == nullptr || !segment->granules->is_all_in(move.to_host ? device : host, move.run) ||
      (!move.to_host && !may_promote(bytes))) {
    return nullptr;
  }
  segments_.prepare_to_move(*segment);
  if (on_the_way_.size() == on_the_way_.capacity()) on_the_way_.reserve(2 * on_the_way_.size() + 8);

  SpillBackend& backend = segment->heap->backends.spill;
  const Transfer transfer{
      segment->extent, move.run,
      move.to_host,    segment->granules->bytes_on_first_visit(move.run, move.to_host),
      is_urgent,       is_swapping_};
  const auto reservation = budget_.reserve(move.to_host ? 0 : bytes);
  if (move.to_host) budget_.begin_demotion(bytes);
  if (!arena_.unlocked([&] { return backend.start_move(transfer); })) {
    failed_.insert(move.base);
    return nullptr;
  }
  if (segment = segment_of(move); segment == nullptr) return &backend;  // It was freed meanwhile.

  record(*segment, [&](GranuleMap& map) { map.begin_move(move.run, move.to_host); });
  on_the_way_.push_back(move);
  is_demoting_ |= move.to_host;
  count(move);
  if (log_ != nullptr) log_->add_move(move);
  return &backend;
}

void Mover::count(const Move& move) noexcept {
  const size_t bytes = move.run.bytes;
  (move.to_host ? bytes_demoted_ : bytes_promoted_) += bytes;
  if (!move.to_host) {
    borrowed_ += saturating_sub(bytes, vacated_);
    vacated_ = saturating_sub(vacated_, bytes);
  } else if (is_swapping_) {
    vacated_ += bytes;
  } else {
    borrowed_ = saturating_sub(borrowed_, bytes);
    vacated_ = 0;
  }
}

size_t Mover::room_to_fill() const noexcept {
  const size_t with_headroom = budget_.room(budget_.fixed_headroom());
  if (may_fill_headroom) return with_headroom;
  return std::max(budget_.room(budget_.headroom(Headroom::spilling)),
                  std::min(vacated_, with_headroom));
}

bool Mover::may_promote(size_t bytes) const noexcept {
  return requests_under_way == 0 && !budget_.has_reservations() && bytes <= room_to_fill();
}

/// A wait fails only if the context has had a fault. Nothing will run there again, so the moves
/// count as arrived all the same.
void Mover::land(bool may_wait) {
  const bool has_arrived = fences_.empty() || arena_.unlocked([&] {
    const NoCancellation no_cancellation;
    std::erase_if(fences_, [&](const std::unique_ptr<Fence>& fence) {
      if (may_wait) fence->wait();
      return may_wait || fence->passed();
    });
    return fences_.empty();
  });
  if (!has_arrived) return;
  for (const Move& move : on_the_way_) {
    Segment* segment = segment_of(move);
    if (segment == nullptr) continue;
    record(*segment, [&](GranuleMap& map) { map.end_move(move.run, move.to_host); });
  }
  on_the_way_.clear();
  is_demoting_ = false;
  budget_.end_demotions();
}

Segment* Mover::segment_of(const Move& move) const noexcept {
  Segment* segment = arena_.segments.find(move.base);
  const bool is_the_same =
      segment != nullptr && segment->granules != nullptr && segment->extent.serial == move.serial;
  return is_the_same ? segment : nullptr;
}

void Mover::record(Segment& segment, auto change) noexcept {
  const Split before = segment.split();
  segment.heap->change_split(segment,
                             [&]() ARENA_LOCKED { segments_.change_map(segment, change); });
  budget_.segment_moved(segment, before);
}

}  // namespace spillway
