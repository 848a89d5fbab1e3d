// A pool that cuts each segment into several blocks, called slices. A request takes the best fit by
// size class, and a freed slice merges with its free neighbours at once.
#pragma once

#include "pools/suballoc/pool.h"

namespace spillway {

class SlicePool final : public Pool {
 public:
  /// Every slice's size is a multiple of `alignment`. The base address and the size of every
  /// segment must be multiples of it too.
  SlicePool(BlockStore& store, Backend& backend, PoolTraits traits, size_t alignment)
      : Pool(store, backend, traits), alignment_(alignment) {}

  /// Serves `request` from a free block, or returns null.
  Block* take(size_t request, FreeIndex::Search search = FreeIndex::Search::quick) noexcept {
    Block* block = free_.find(round_up(request, alignment_), unlimited, search);
    if (block == nullptr) return nullptr;
    free_.erase(*block);
    return cut_to(*block, request);
  }

  /// Like `take`, for a request that needs a stricter alignment than the pool's. The bytes that are
  /// skipped to reach an aligned address stay free.
  Block* take_aligned(size_t request, size_t alignment) noexcept {
    const size_t size = round_up(request, alignment_);
    const auto skipped = [&](const Block& gap) { return -gap.address % alignment; };
    Block* block = free_.find(size, unlimited, FreeIndex::Search::quick);
    if (block != nullptr && skipped(*block) + size > block->size) {
      block = free_.find(size + alignment, unlimited, FreeIndex::Search::quick);
    }
    if (block == nullptr) return nullptr;
    free_.erase(*block);
    if (skipped(*block) == 0) return cut_to(*block, request);
    Block& aligned = split(*block, skipped(*block));
    free_.insert(*block);
    return cut_to(aligned, request);
  }

  Block* take_at(Segment& segment, Address /*start*/, size_t request) noexcept override {
    free_.erase(*segment.first);
    return cut_to(*segment.first, request);
  }

  void release(Block& block) noexcept override {
    coalesce(block, [this](Block& lower) { absorb_above(lower); });
  }

 private:
  /// Shrinks `block`, which must not be in the free index, to fit `request`. The rest stays free.
  Block* cut_to(Block& block, size_t request) noexcept {
    const size_t size = round_up(request, alignment_);
    if (block.size > size) free_.insert(split(block, size));
    return &block;
  }

  size_t alignment_;
};

}  // namespace spillway
