// Recycles block records, so that a warm request makes no heap allocation. A record stays where it
// is for as long as the store lives, which `BlockRef` relies on.
#pragma once

#include <algorithm>
#include <span>

#include "pools/base/huge_pages.h"
#include "pools/core/block.h"

namespace spillway {

class BlockStore {
 public:
  /// Makes sure that the records for one request are there. Only this call can throw.
  void prepare() {
    if (spare_count_ < 3) [[unlikely]] {
      grow();
    }
  }

  /// A free block with no neighbours.
  Block& make(Segment& segment, Address address, size_t size) noexcept {
    Block& block = *spare_;
    spare_ = block.next_free;
    --spare_count_;
    block.address = address;
    block.size = size;
    block.segment = &segment;
    block.below = block.above = nullptr;
    return block;
  }

  void recycle(Block& block) noexcept {
    block.state = Block::State::free;
    block.next_free = spare_;
    spare_ = &block;
    ++spare_count_;
  }

  /// Keeps some of the prepared records for later, when nothing may throw.
  void set_aside(size_t records) noexcept { spare_count_ -= records; }
  void put_back(size_t records) noexcept { spare_count_ += records; }

  struct Cursor {
    size_t chunk = 0;
    size_t record = 0;
  };

  /// The next records, spare ones included, or none at the end. A cursor is never invalidated.
  std::span<const Block> next_records(Cursor& cursor, size_t most) const noexcept {
    if (cursor.chunk == chunks_.size()) return {};
    const auto rest = std::span(chunks_[cursor.chunk]).subspan(cursor.record);
    cursor =
        rest.size() > most ? Cursor{cursor.chunk, cursor.record + most} : Cursor{cursor.chunk + 1};
    return rest.first(std::min(most, rest.size()));
  }

 private:
  [[gnu::noinline]] void grow() {
    const size_t count = chunks_.empty() ? 256 : 2 * chunks_.back().size();
    auto& chunk = chunks_.emplace_back(std::min(count, huge_page / sizeof(Block)));
    for (auto each = chunk.rbegin(); each != chunk.rend(); ++each) recycle(*each);
  }

  Block* spare_ = nullptr;
  size_t spare_count_ = 0;
  std::vector<HugePageVector<Block>> chunks_;
};

}  // namespace spillway
