// Recycles block records, so that a warm request makes no heap allocation.
#pragma once

#include <deque>

#include "pools/block.h"

namespace spillway {

class BlockStore {
 public:
  /// Makes sure of the two records that one request can need. Only this call can throw.
  void prepare() {
    while (spare_count_ < 2) [[unlikely]] {
        recycle(records_.emplace_back());
      }
  }

  /// A free block with no neighbours.
  Block& make(Page& page, Address address, size_t size) noexcept {
    Block& block = *spare_;
    spare_ = block.next_free;
    --spare_count_;
    block.address = address;
    block.size = size;
    block.page = &page;
    block.below = block.above = nullptr;
    block.state = Block::State::free;
    return block;
  }

  void recycle(Block& block) noexcept {
    block.next_free = spare_;
    spare_ = &block;
    ++spare_count_;
  }

 private:
  std::deque<Block> records_;
  Block* spare_ = nullptr;
  size_t spare_count_ = 0;
};

}  // namespace spillway
