// A pool with one page for one allocation. Idle pages wait in exponentially spaced size classes.
#pragma once

#include "pools/pool.h"
#include "pools/sizing.h"

namespace spillway {

class ExclusivePool final : public Pool {
 public:
  using Pool::Pool;

  Block* take(size_t request, const sizing::Pressure& device = {}) noexcept {
    Block* block =
        free_.find(sizing::footprint(request), sizing::largest_exclusive_page(request, device),
                   FreeIndex::Search::quick);
    if (block == nullptr) return nullptr;
    free_.erase(*block);
    return &occupy(*block, request);
  }

  void release(Block& block) noexcept override {
    block.state = Block::State::free;
    free_.insert(block);
  }

 private:
  Block& occupy(Block& block, size_t /*request*/) noexcept override {
    block.state = Block::State::held;
    return block;
  }
};

}  // namespace spillway
