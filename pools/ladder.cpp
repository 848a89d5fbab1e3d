// The steps that a request takes when no cached memory can serve it.
#include <algorithm>
#include <chrono>
#include <thread>

#include "pools/allocator.h"

namespace spillway {

/// One request's way down the steps. Each step says whether it has settled the outcome.
class Allocator::Ladder {
 public:
  Ladder(Allocator& allocator, Heap& heap, StreamUsage& stream, size_t bytes, const Terms& terms)
      : owner_(allocator),
        heap_(heap),
        stream_(stream),
        bytes_(bytes),
        terms_(terms),
        growing_(owner_.growth_) {}

  Outcome descend() {
    const bool settled = look_again() || reserve_initial_page() || grow() || lacks_leave() ||
                         wait_for_frees() ||
                         (terms_.resident ? stay_on_the_device() : go_anywhere());
    if (!settled || outcome_.refused_first) {
      const std::lock_guard locked(owner_.lock_);
      owner_.accounts_.prepare(terms_.site);
      owner_.accounts_.refused(stream_, terms_.site, bytes_);
    }
    return std::move(outcome_);
  }

 private:
  enum class Headroom { kept, given_up };

  bool go_anywhere() {
    return grow_after_trimming() || scavenge() || refuse_first() || spill(Headroom::kept) ||
           give_up_headroom();
  }

  bool stay_on_the_device() {
    plan_ = PagePlan::unpooled(bytes_);
    outcome_.why_not_spilled = "a communication library's buffers have to stay on the device";
    return grow_after_trimming() || add_shrunken_page(Headroom::given_up) || scavenge();
  }

  size_t lacking() {
    const std::lock_guard locked(owner_.lock_);
    return left_after(round_up(bytes_, sizing::granule),
                      owner_.ledger_.room(owner_.headroom(heap_)));
  }

  /// The last step that can end on the device without a sacrifice.
  bool scavenge() {
    outcome_.lacking = lacking();
    return serve([&] { return heap_.scavenge(bytes_); });
  }

  /// Another thread may have added a page or freed a block while this one waited for its turn.
  bool look_again() {
    pages_left_seen_ = owner_.pages_left_;
    return (!terms_.unpooled &&
            serve([&] { return heap_.take(bytes_, [&] { return owner_.pressure(); }); })) ||
           failed(owner_.observe(heap_));
  }

  /// It shrinks to the room that there is, and a request that is larger goes its usual way.
  bool reserve_initial_page() {
    const size_t wanted = round_up(owner_.options_.initial_size, sizing::granule);
    size_t size = 0;
    {
      const std::lock_guard locked(owner_.lock_);
      if (terms_.unpooled || bytes_ > wanted || owner_.initial_heap_ != nullptr) return false;
      owner_.initial_heap_ = &heap_;
      size = std::min(wanted,
                      round_down(owner_.ledger_.room(owner_.headroom(heap_)), sizing::granule));
    }
    plan_ = {.kind = PoolKind::adaptive, .size = size, .initial = true};
    const bool settled = bytes_ <= size && add_page(size, Headroom::kept);
    if (!settled) size = 0;
    outcome_.initial_shortfall = wanted - size;
    return settled;
  }

  /// Idle pages that the new one would make surplus go first, so that they add nothing to the peak.
  bool make_way() {
    const Growth growth{plan_.size, bytes_};
    {
      const std::lock_guard locked(owner_.lock_);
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

  bool grow() {
    {
      const std::lock_guard locked(owner_.lock_);
      plan_ = terms_.unpooled ? PagePlan::unpooled(bytes_) : heap_.plan(bytes_, owner_.pressure());
    }
    return make_way() || add_page(plan_.size, Headroom::kept);
  }

  bool lacks_leave() {
    return terms_.needs_leave &&
           failed(while_others_grow([&] { return heap_.page_source().rehearse(); }));
  }

  bool wait_for_frees() {
    return while_others_grow([&] { return owner_.wait_for_bindings(); }) && look_again();
  }

  /// First only as much goes back as the request lacks, since the rest is still a useful cache.
  bool grow_after_trimming() {
    if (trim(lacking()) && look_again()) return true;
    if (add_shrunken_page(Headroom::kept)) return true;
    return trim(unlimited) && (look_again() || add_shrunken_page(Headroom::kept));
  }

  bool refuse_first() {
    if (!heap_.spill_source().may_spill()) return false;
    const std::lock_guard locked(owner_.lock_);
    outcome_.refused_first =
        terms_.refusal == Refusal::again ||
        (terms_.refusal == Refusal::if_due &&
         sizing::refusal_is_due(owner_.ledger_.spilled().now, owner_.spilled_after_refusal_,
                                owner_.pressure()));
    return outcome_.refused_first;
  }

  bool spill(Headroom headroom) {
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
    return adopt(extent, {PoolKind::spill, size, size});
  }

  /// An automatic headroom is a precaution, and not worth a refusal. One that the user set stays.
  bool give_up_headroom() {
    if (owner_.options_.headroom.has_value()) return false;
    return add_shrunken_page(Headroom::given_up) ||
           (heap_.spill_source().may_spill() && spill(Headroom::given_up));
  }

  /// Says whether any page has gone since the last look at the device.
  bool trim(size_t wanted) {
    return while_others_grow([&] {
      owner_.return_idle_pages(wanted);
      // Pages that other threads are returning are as good as free, and no reason to spill.
      while (owner_.pages_leaving_ > 0) std::this_thread::sleep_for(std::chrono::microseconds(50));
      return owner_.pages_left_ != pages_left_seen_;
    });
  }

  /// For a step that waits for the device.
  template <class Step>
  std::invoke_result_t<Step> while_others_grow(Step step) {
    growing_.unlock();
    const auto result = step();
    growing_.lock();
    return result;
  }

  /// The driver takes a whole granule for a small request too, so a small page shrinks last.
  bool add_shrunken_page(Headroom headroom) {
    const size_t granules = std::min(plan_.size, round_up(bytes_, sizing::granule));
    return add_page(granules, headroom) ||
           (plan_.least_size < granules && add_page(plan_.least_size, headroom));
  }

  bool add_page(size_t size, Headroom headroom) {
    {
      const std::lock_guard locked(owner_.lock_);
      const size_t kept = headroom == Headroom::kept ? owner_.headroom(heap_) : 0;
      if (!owner_.ledger_.admits(sizing::footprint(size), kept)) return false;
    }
    Extent extent;
    const Status status = heap_.page_source().acquire(size, extent);
    return status == Status::ok ? adopt(extent, plan_) : failed(status);
  }

  bool adopt(const Extent& extent, const PagePlan& plan) {
    try {
      const bool served = serve([&]() -> Block* {
        if (!heap_.page_source().still_owns(extent)) return nullptr;
        Block& block = heap_.adopt(extent, plan, bytes_);
        owner_.ledger_.add(*block.page);
        owner_.accounts_.page_added(*block.page);
        if (plan.kind == PoolKind::spill && terms_.refusal == Refusal::done) {
          owner_.spilled_after_refusal_ =
              std::max(owner_.spilled_after_refusal_.value_or(0), owner_.ledger_.spilled().now);
        }
        return &block;
      });
      if (!served) heap_.return_to_source(plan.kind, extent);
      return served;
    } catch (...) {
      heap_.return_to_source(plan.kind, extent);
      throw;
    }
  }

  template <class Take>
  bool serve(Take take) {
    const std::lock_guard locked(owner_.lock_);
    owner_.prepare(terms_.site);
    outcome_.address = owner_.hand_out(take(), stream_, terms_.site, bytes_);
    if (outcome_.address != 0) outcome_.status = Status::ok;
    return outcome_.address != 0;
  }

  /// Running out of memory leads to the next step. Any other error ends the request.
  bool failed(Status status) {
    if (status == Status::ok || status == Status::out_of_memory) return false;
    outcome_.status = status;
    return true;
  }

  Allocator& owner_;
  Heap& heap_;
  StreamUsage& stream_;
  size_t bytes_;
  Terms terms_;
  std::unique_lock<std::mutex> growing_;
  std::uint64_t pages_left_seen_ = 0;
  PagePlan plan_;
  Outcome outcome_;
};

Outcome Allocator::allocate_fresh(Heap& heap, StreamUsage& stream, size_t bytes,
                                  const Terms& terms) {
  collect();
  collect_deferred(heap);
  return Ladder(*this, heap, stream, bytes, terms).descend();
}

Status Allocator::quote_free_bytes(Heap& heap, size_t& bytes) {
  collect();
  collect_deferred(heap);
  const std::lock_guard growing(growth_);
  if (const Status status = observe(heap); status != Status::ok) return status;
  const std::lock_guard locked(lock_);
  bytes = round_down(ledger_.room(headroom(heap), occupancy_.idle), sizing::granule);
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

Status Allocator::observe(Heap& heap) {
  const std::uint64_t pages_left_before = pages_left_;
  size_t free_bytes = 0;
  const Status status = heap.page_source().free_bytes(free_bytes);
  const std::lock_guard locked(lock_);
  // If a page left meanwhile, there is no telling whether the figure counts it.
  if (status == Status::ok && pages_leaving_ == 0 && pages_left_ == pages_left_before) {
    ledger_.observe(free_bytes);
  }
  return status;
}

}  // namespace spillway
