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

  /// For a request that needs a stricter alignment than the pool's.
  Block* take_aligned(size_t request, size_t alignment) noexcept {
    const size_t size = round_up(request, alignment_);
    const auto skipped = [&](const Block& gap) { return -gap.address % alignment; };
    Block* block = free_.find(size, unlimited, FreeIndex::Search::quick);
    if (block != nullptr && skipped(*block) + size > block->size) {
      block = free_.find(size + alignment, unlimited, FreeIndex::Search::quick);
    }
    if (block == nullptr) return nullptr;
    free_.erase(*block);
    if (skipped(*block) == 0) return &occupy(*block, request);
    Block& aligned = split(*block, skipped(*block));
    free_.insert(*block);
    return &occupy(aligned, request);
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

 private:
  static bool is_free(const Block* block) noexcept {
    return block != nullptr && block->state == Block::State::free;
  }

  Block& occupy(Block& block, size_t request) noexcept override {
    const size_t size = round_up(request, alignment_);
    if (block.size > size) free_.insert(split(block, size));
    block.state = Block::State::held;
    return block;
  }

  /// Leaves `block` with `size` bytes, and returns the rest.
  Block& split(Block& block, size_t size) noexcept {
    Block& rest = store_.make(*block.page, block.address + size, block.size - size);
    rest.below = &block;
    rest.above = block.above;
    if (rest.above != nullptr) rest.above->below = &rest;
    block.above = &rest;
    block.size = size;
    return rest;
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
