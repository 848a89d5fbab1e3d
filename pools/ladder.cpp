#include "pools/ladder.h"

#include <algorithm>
#include <chrono>
#include <thread>

namespace spillway {

Outcome Allocator::Ladder::descend() {
  const bool settled = look_again() || reserve_initial_size() || grow() || lacks_permission() ||
                       wait_for_frees() || (terms_.resident ? stay_on_the_device() : go_anywhere());
  if (!settled || outcome_.refused_first) {
    const std::lock_guard locked(owner_.lock_);
    owner_.accounts_.prepare(terms_.site);
    owner_.accounts_.refused(stream_, terms_.site, bytes_);
  }
  return std::move(outcome_);
}

bool Allocator::Ladder::go_anywhere() {
  return grow_after_trimming() || scavenge() || use_headroom() || refuse_first() ||
         take_back_lent_room(Headroom::as_if_nothing_spilled) || spill(Headroom::kept) ||
         give_up_headroom();
}

bool Allocator::Ladder::stay_on_the_device() {
  plan_ = PagePlan::uncached(bytes_, terms_.mode);
  outcome_.why_not_spilled =
      "the buffers of a communication library, or of one that SPILLWAY_RULES makes resident, have "
      "to stay on the device";
  return grow_after_trimming() || take_back_lent_room(Headroom::as_if_nothing_spilled) ||
         add_shrunken_page(Headroom::given_up) || scavenge() ||
         take_back_lent_room(Headroom::given_up);
}

/// Another thread may have added a page or freed a block while this one waited for its turn.
bool Allocator::Ladder::look_again() {
  pages_left_seen_ = owner_.pages_left_;
  bool has_spare = false;
  const bool served = serve([&] {
    const sizing::Pressure device = owner_.pressure();
    has_spare = owner_.reservoir_.spare >= bytes_ &&
                heap_.plan(bytes_, terms_, device).kind == PoolKind::async;
    return heap_.take(bytes_, terms_, device);
  });
  // Every async request comes this way, and asking what is free costs more than most of them.
  return served || (!has_spare && failed(owner_.observe(heap_)));
}

/// It shrinks to the room that there is, and a request that is larger goes its usual way.
bool Allocator::Ladder::reserve_initial_size() {
  const size_t wanted = round_up(owner_.options_.initial_size, sizing::granule);
  if (terms_.unpooled || terms_.mode != Mode::automatic || bytes_ > wanted) return false;
  size_t size = 0;
  {
    const std::lock_guard locked(owner_.lock_);
    if (owner_.initial_heap_ != nullptr) return false;
    owner_.initial_heap_ = &heap_;
    const size_t room = owner_.ledger_.room(bytes_of(Headroom::kept), owner_.reservoir_.spare);
    size = std::min(wanted, round_down(room, sizing::granule));
  }
  outcome_.initial_shortfall = wanted;
  if (bytes_ > size) return false;
  const bool reserved =
      owner_.options_.pooling == Pooling::adaptive
          ? add_page({.kind = PoolKind::adaptive, .initial = true}, size, Headroom::kept)
          : prime(size) == Status::ok;
  if (reserved) outcome_.initial_shortfall -= size;
  return reserved && (owner_.options_.pooling == Pooling::adaptive || look_again());
}

bool Allocator::Ladder::grow() {
  {
    const std::lock_guard locked(owner_.lock_);
    plan_ = heap_.plan(bytes_, terms_, owner_.pressure());
  }
  return make_way() || add_planned(Headroom::kept);
}

/// Idle pages that the new one would make surplus go first, so that they add nothing to the peak.
bool Allocator::Ladder::make_way() {
  Growth growth{plan_.size, bytes_};
  {
    const std::lock_guard locked(owner_.lock_);
    if (plan_.kind == PoolKind::mapped) {
      const auto placement = heap_.mapped_pool(bytes_).place(bytes_, 0, owner_.pressure());
      growth.page = placement ? placement->bytes : bytes_;
    }
    const auto has_surplus = [&](Heap& heap) {
      return owner_.surplus_page(heap, growth) != nullptr;
    };
    if (std::ranges::none_of(owner_.heaps_, has_surplus)) return false;
  }
  while_others_grow([&] {
    owner_.for_each_heap([&](Heap& heap) {
      while (owner_.return_one_if_quiet(heap, growth)) {
      }
    });
    return true;
  });
  return look_again();
}

bool Allocator::Ladder::lacks_permission() {
  return terms_.needs_permission &&
         failed(while_others_grow([&] { return heap_.page_source().rehearse(); }));
}

bool Allocator::Ladder::wait_for_frees() {
  return while_others_grow([&] { return owner_.wait_for_bindings(); }) && look_again();
}

/// First only as much goes back as the request lacks, since the rest is still a useful cache.
bool Allocator::Ladder::grow_after_trimming() {
  if (plan_.kind == PoolKind::async && draw(Headroom::kept)) return true;
  if (trim(lacking()) && look_again()) return true;
  if (add_shrunken_page(Headroom::kept)) return true;
  return trim(unlimited) && (look_again() || add_shrunken_page(Headroom::kept));
}

/// Says whether any page has gone since the last look at the device.
bool Allocator::Ladder::trim(size_t wanted) {
  return while_others_grow([&] {
    owner_.return_idle_pages(wanted);
    // Pages that other threads are returning are as good as free, and no reason to spill.
    while (owner_.pages_leaving_ > 0) std::this_thread::sleep_for(std::chrono::microseconds(50));
    return owner_.pages_left_ != pages_left_seen_;
  });
}

/// The last step that can end on the device without a sacrifice.
bool Allocator::Ladder::scavenge() {
  outcome_.lacking = lacking();
  return serve([&] { return heap_.scavenge(bytes_, terms_); });
}

bool Allocator::Ladder::refuse_first() {
  if (!heap_.spill_source().may_spill()) return false;
  const std::lock_guard locked(owner_.lock_);
  // A request that only our own headroom holds back is one that the driver would have served.
  const size_t spilled = owner_.ledger_.spilled().now;
  const size_t room = owner_.ledger_.room(owner_.options_.headroom.value_or(0));
  if (spilled > 0 && spilled + round_up(bytes_, sizing::granule) <= room) return false;
  outcome_.refused_first =
      terms_.refusal == Refusal::again ||
      (terms_.refusal == Refusal::if_due &&
       sizing::refusal_is_due(spilled, owner_.spilled_after_refusal_, owner_.pressure()));
  if (outcome_.refused_first) owner_.hold_off_coming_back(2);  // What it frees is for its retry.
  return outcome_.refused_first;
}

/// Only if that is enough. The smaller headroom is the one under which a block that made room for
/// spilled memory had first been placed.
bool Allocator::Ladder::take_back_lent_room(Headroom headroom) {
  const size_t needed = lacking(headroom);
  std::unique_lock locked(owner_.lock_);
  if (owner_.coming_back_.now == 0 || owner_.coming_back_.now < needed) return false;
  const size_t room = owner_.ledger_.room(owner_.headroom(heap_, true));
  locked.unlock();
  owner_.send_back(left_after(round_up(bytes_, sizing::granule), room));
  return failed(owner_.observe(heap_)) || add_shrunken_page(headroom);
}

bool Allocator::Ladder::spill(Headroom headroom) {
  if (serve([&] { return heap_.take_spilled(bytes_); })) return true;
  const size_t size = round_up(bytes_, sizing::granule);
  size_t room = 0;
  {
    const std::lock_guard locked(owner_.lock_);
    room = owner_.ledger_.room(headroom == Headroom::kept ? owner_.headroom(heap_, true) : 0);
  }
  Extent extent;
  if (!heap_.spill_source().place(size, sizing::device_share(bytes_, room), extent,
                                  outcome_.why_not_spilled)) {
    return false;
  }
  outcome_.host_bytes = extent.host_bytes;
  return adopt(extent, {.kind = PoolKind::spill, .cached = false});
}

/// An automatic headroom is a precaution, and not worth a refusal. One that the user set stays.
bool Allocator::Ladder::give_up_headroom() {
  if (owner_.options_.headroom.has_value()) return false;
  return add_shrunken_page(Headroom::given_up) ||
         (heap_.spill_source().may_spill() && spill(Headroom::given_up));
}

size_t Allocator::Ladder::lacking(Headroom headroom) {
  const std::lock_guard locked(owner_.lock_);
  return left_after(round_up(bytes_, sizing::granule), owner_.ledger_.room(bytes_of(headroom)));
}

size_t Allocator::Ladder::bytes_of(Headroom headroom) const noexcept {
  if (headroom == Headroom::given_up) return 0;
  if (headroom == Headroom::kept || owner_.options_.headroom) return owner_.headroom(heap_);
  return sizing::automatic_headroom(owner_.ledger_.total(), false);
}

Outcome Allocator::allocate_fresh(Heap& heap, StreamUsage& stream, size_t bytes,
                                  const Terms& terms) {
  collect();
  collect_deferred(heap);
  return Ladder(*this, heap, stream, bytes, terms).descend();
}

}  // namespace spillway
