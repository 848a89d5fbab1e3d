// A pool with one segment for each block. An idle segment serves a later request of about its size.
#pragma once

#include "pools/suballoc/pool.h"

namespace spillway {

class ExclusivePool final : public Pool {
 public:
  using Pool::Pool;

  Block* take(size_t request, const sizing::Pressure& device) noexcept {
    const size_t most = sizing::largest_exclusive_segment(request, device);
    return unlisted(free_.find(sizing::footprint(request), most, FreeIndex::Search::quick));
  }

  /// Takes only a segment that would have been made for this request.
  Block* take_exact(size_t request) noexcept {
    const size_t size = sizing::footprint(request);
    return unlisted(free_.find(size, size, FreeIndex::Search::thorough));
  }

  Block* take_at(Segment& segment, Address /*start*/, size_t /*request*/) noexcept override {
    return segment.cached ? unlisted(segment.first) : segment.first;
  }

  /// A segment that isn't cached serves no other block while it waits to be released.
  void release(Block& block) noexcept override {
    block.state = Block::State::free;
    if (block.segment->cached) free_.insert(block);
  }

 private:
  Block* unlisted(Block* block) noexcept {
    if (block != nullptr) free_.erase(*block);
    return block;
  }
};

}  // namespace spillway
