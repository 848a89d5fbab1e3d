// A pool with one page for one allocation. Idle pages wait in exponentially spaced size classes.
#pragma once

#include "pools/pool.h"
#include "pools/sizing.h"

namespace spillway {

class ExclusivePool final : public Pool {
 public:
  using Pool::Pool;

  Block* take(size_t request, const sizing::Pressure& device = {}) noexcept {
    return take_up_to(sizing::largest_exclusive_page(request, device), request,
                      FreeIndex::Search::quick);
  }

  /// Only a page that would have been made for this request.
  Block* take_exact(size_t request) noexcept {
    return take_up_to(sizing::footprint(request), request, FreeIndex::Search::thorough);
  }

  void release(Block& block) noexcept override {
    block.state = Block::State::free;
    free_.insert(block);
  }

 private:
  Block* take_up_to(size_t most, size_t request, FreeIndex::Search search) noexcept {
    Block* block = free_.find(sizing::footprint(request), most, search);
    if (block == nullptr) return nullptr;
    free_.erase(*block);
    return &occupy(*block, request);
  }

  Block& occupy(Block& block, size_t /*request*/) noexcept override {
    block.state = Block::State::held;
    return block;
  }
};

}  // namespace spillway
