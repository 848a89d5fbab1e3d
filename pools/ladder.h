// One request's way down the steps that it takes when no cached memory can serve it. ladder.cpp and
// headroom.cpp have the steps, and growing.cpp the ways in which one can get device memory.
#pragma once

#include "pools/allocator.h"

namespace spillway {

/// Each step says whether it has settled the outcome.
class Allocator::Ladder {
 public:
  Ladder(Allocator& allocator, Heap& heap, StreamUsage& stream, size_t bytes, const Terms& terms)
      : owner_(allocator),
        heap_(heap),
        stream_(stream),
        bytes_(bytes),
        terms_(terms),
        growing_(owner_.growth_) {}

  Outcome descend();

 private:
  enum class Headroom {
    kept,
    as_if_nothing_spilled,  ///< An automatic one is smaller then.
    given_up
  };

  bool look_again();
  bool reserve_initial_size();
  bool grow();
  bool make_way();
  bool lacks_permission();
  bool wait_for_frees();
  bool go_anywhere();
  bool stay_on_the_device();
  bool grow_after_trimming();
  bool trim(size_t wanted);
  bool scavenge();
  bool use_headroom();
  bool refuse_first();
  bool take_back_lent_room(Headroom headroom);
  bool spill(Headroom headroom);
  bool give_up_headroom();

  bool add_planned(Headroom headroom);
  bool add_shrunken_page(Headroom headroom);
  bool add_page(const PagePlan& plan, size_t size, Headroom headroom);
  bool acquire_page(const PagePlan& plan, size_t size);
  bool add_evictable_page();
  bool make_up_for_evictable_pages(bool is_small);
  bool draw(Headroom headroom);
  bool add_granules(size_t ahead, Headroom headroom);
  bool adopt(const Extent& extent, const PagePlan& plan);

  /// These make no block, and say what went wrong.
  Status prime(size_t size);
  Status draw_extent(size_t size, Headroom headroom, Extent& extent);
  Status map_for(size_t request, size_t ahead, Headroom headroom, Address& start);
  Status adopt_granules(MappedPool& pool, std::span<const Extent> granules);

  size_t lacking(Headroom headroom = Headroom::kept);

  /// Needs the lock.
  size_t bytes_of(Headroom headroom) const noexcept;

  /// For a step that waits for the device.
  template <class Step>
  std::invoke_result_t<Step> while_others_grow(Step step) {
    growing_.unlock();
    const auto result = step();
    growing_.lock();
    return result;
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

}  // namespace spillway
