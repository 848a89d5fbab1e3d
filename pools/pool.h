// What every pool does. A pool only divides the pages that it is given: it takes no lock, calls no
// source and never throws. `BlockStore::prepare` comes before each request.
#pragma once

#include "pools/block.h"
#include "pools/block_store.h"
#include "pools/free_index.h"

namespace spillway {

class Pool {
 public:
  explicit Pool(BlockStore& store) : store_(store) {}
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  virtual ~Pool() = default;

  /// Takes over a new page, and serves `request` from it.
  Block& adopt(Page& page, size_t request) noexcept {
    page.pool = this;
    page.first = &store_.make(page, page.extent.base, page.extent.size);
    return occupy(*page.first, request);
  }

  /// Makes a block free for reuse.
  virtual void release(Block& block) noexcept = 0;

  /// Forgets a page and all its blocks, free or not.
  virtual void evict(Page& page) noexcept {
    for (Block* block = page.first; block != nullptr; block = block->above) {
      if (block->state == Block::State::free) free_.erase(*block);
      store_.recycle(*block);
    }
  }

  /// A block from which the one that holds `address` can be found by going up.
  virtual const Block* block_up_to(const Page& page, Address /*address*/) const noexcept {
    return page.first;
  }

  /// Whether the block above is where it should be, and the two shouldn't have merged.
  static bool adjoins(const Block& block) noexcept {
    return block.above->address == block.end() && block.above->below == &block &&
           !(is_free(&block) && is_free(block.above));
  }

  size_t largest_free_block() const noexcept { return free_.largest(); }

 protected:
  /// Puts a free block that is in no list to use for `request`.
  virtual Block& occupy(Block& block, size_t request) noexcept = 0;

  static bool is_free(const Block* block) noexcept {
    return block != nullptr && block->state == Block::State::free;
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

  /// Frees a block. `merge` has a block absorb the one above it.
  void coalesce(Block& block, auto merge) noexcept {
    Block* merged = &block;
    if (is_free(block.above)) {
      free_.erase(*block.above);
      merge(block);
    }
    if (is_free(block.below)) {
      merged = block.below;
      free_.erase(*merged);
      merge(*merged);
    }
    merged->state = Block::State::free;
    free_.insert(*merged);
  }

  BlockStore& store_;
  FreeIndex free_;
};

}  // namespace spillway
