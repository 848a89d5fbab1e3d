// A pool that gives each block a segment of its own. After the block is freed, the idle segment can
// serve a later request of about the same size.
#pragma once

#include "pools/suballoc/pool.h"

namespace spillway {

class ExclusivePool final : public Pool {
 public:
  using Pool::Pool;

  /// Returns the block of an idle segment that fits `request` without too much padding, or null.
  Block* take(size_t request, const sizing::Pressure& device) noexcept {
    const size_t most = sizing::largest_exclusive_segment(request, device);
    return remove_from_index(
        free_.find(sizing::footprint(request), most, FreeIndex::Search::quick));
  }

  /// Like `take`, but accepts only a segment of exactly the size that a new one would have.
  Block* take_exact(size_t request) noexcept {
    const size_t size = sizing::footprint(request);
    return remove_from_index(free_.find(size, size, FreeIndex::Search::thorough));
  }

  Block* take_at(Segment& segment, Address /*start*/, size_t /*request*/) noexcept override {
    return segment.cached ? remove_from_index(segment.first) : segment.first;
  }

  /// A segment that isn't cached stays out of the free index, so that no other request takes it
  /// while it waits to be returned to the driver.
  void release(Block& block) noexcept override {
    block.state = Block::State::free;
    if (block.segment->cached) free_.insert(block);
  }

 private:
  /// Removes `block`, which may be null, from the free index and returns it.
  Block* remove_from_index(Block* block) noexcept {
    if (block != nullptr) free_.erase(*block);
    return block;
  }
};

}  // namespace spillway
