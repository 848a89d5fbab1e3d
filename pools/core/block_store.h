// Allocates and recycles `Block` records, so that a request that is served from the cache makes no
// host allocation. A record is never moved or freed while the store lives, which `BlockRef` relies
// on.
#pragma once

#include <algorithm>
#include <span>

#include "pools/base/huge_pages.h"
#include "pools/core/block.h"

namespace spillway {

class BlockStore {
 public:
  /// Makes sure that there are enough spare records for one request. No other method throws.
  void prepare() {
    if (spare_count_ < 3) [[unlikely]] {
      grow();
    }
  }

  /// Returns the record of a new free block with no neighbours. `prepare` must have been called.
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

  /// `set_aside` hides spare records from `prepare`, to reserve them for a later operation that
  /// must not throw. `put_back` makes them available again.
  void set_aside(size_t records) noexcept { spare_count_ -= records; }
  void put_back(size_t records) noexcept { spare_count_ += records; }

  struct Cursor {
    size_t chunk = 0;
    size_t record = 0;
  };

  /// Returns up to `most` records, spare ones included, and advances `cursor`. Returns an empty
  /// span at the end. A cursor stays valid while the store changes, so the caller may release its
  /// lock between batches.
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
