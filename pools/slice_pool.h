// A pool that cuts pages into slices: best fit by size class, and freed neighbours merge at once.
#pragma once

#include "pools/pool.h"

namespace spillway {

class SlicePool final : public Pool {
 public:
  /// Slices are multiples of `alignment`, and so must the pages' bases and sizes be.
  SlicePool(BlockStore& store, size_t alignment) : Pool(store), alignment_(alignment) {}

  Block* take(size_t request, FreeIndex::Search search = FreeIndex::Search::quick) noexcept {
    Block* block = free_.find(round_up(request, alignment_), unlimited, search);
    if (block == nullptr) return nullptr;
    free_.erase(*block);
    return &occupy(*block, request);
  }

  void release(Block& block) noexcept override {
    Block* merged = &block;
    if (is_free(block.above)) {
      free_.erase(*block.above);
      absorb_above(block);
    }
    if (is_free(block.below)) {
      merged = block.below;
      free_.erase(*merged);
      absorb_above(*merged);
    }
    merged->state = Block::State::free;
    free_.insert(*merged);
  }

  /// Moves a page, live slices and all, to a pool of the same alignment.
  void hand_over(Page& page, SlicePool& heir) noexcept {
    for (Block* block = page.first; block != nullptr; block = block->above) {
      if (!is_free(block)) continue;
      free_.erase(*block);
      heir.free_.insert(*block);
    }
    page.pool = &heir;
  }

 private:
  static bool is_free(const Block* block) noexcept {
    return block != nullptr && block->state == Block::State::free;
  }

  Block& occupy(Block& block, size_t request) noexcept override {
    const size_t size = round_up(request, alignment_);
    if (block.size > size) {
      Block& rest = store_.make(*block.page, block.address + size, block.size - size);
      rest.below = &block;
      rest.above = block.above;
      if (rest.above != nullptr) rest.above->below = &rest;
      block.above = &rest;
      block.size = size;
      free_.insert(rest);
    }
    block.state = Block::State::held;
    return block;
  }

  void absorb_above(Block& block) noexcept {
    Block& gone = *block.above;
    block.size += gone.size;
    block.above = gone.above;
    if (block.above != nullptr) block.above->below = &block;
    store_.recycle(gone);
  }

  size_t alignment_;
};

}  // namespace spillway
