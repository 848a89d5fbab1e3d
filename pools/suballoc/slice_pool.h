// A pool that cuts segments into slices: best fit by size class, with eager coalescing.
#pragma once

#include "pools/suballoc/pool.h"

namespace spillway {

class SlicePool final : public Pool {
 public:
  /// Slices are multiples of `alignment`, and so must the segments' bases and sizes be.
  SlicePool(BlockStore& store, Backend& backend, PoolTraits traits, size_t alignment)
      : Pool(store, backend, traits), alignment_(alignment) {}

  Block* take(size_t request, FreeIndex::Search search = FreeIndex::Search::quick) noexcept {
    Block* block = free_.find(round_up(request, alignment_), unlimited, search);
    if (block == nullptr) return nullptr;
    free_.erase(*block);
    return cut_to(*block, request);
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
  Block* cut_to(Block& block, size_t request) noexcept {
    const size_t size = round_up(request, alignment_);
    if (block.size > size) free_.insert(split(block, size));
    return &block;
  }

  size_t alignment_;
};

}  // namespace spillway
