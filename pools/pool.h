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
  void evict(Page& page) noexcept {
    for (Block* block = page.first; block != nullptr; block = block->above) {
      if (block->state == Block::State::free) free_.erase(*block);
      store_.recycle(*block);
    }
  }

  size_t largest_free_block() const noexcept { return free_.largest(); }

 protected:
  /// Puts a free block that is in no list to use for `request`.
  virtual Block& occupy(Block& block, size_t request) noexcept = 0;

  BlockStore& store_;
  FreeIndex free_;
};

}  // namespace spillway
