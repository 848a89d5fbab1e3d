// An index of a pool's free blocks by size, as in the TLSF (two-level segregated fit) allocator.
// Each size class has a linked list, and two levels of bitmaps find the next class that has a block
// in constant time. The classes form a table: a row covers one doubling of the size, and is divided
// into columns of equal width.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "pools/core/block.h"
#include "pools/core/sizing.h"

namespace spillway {

class FreeIndex {
 public:
  /// How many blocks of the request's own size class `find` examines. That class covers a range of
  /// sizes, so some of its blocks may be too small.
  enum class Search : unsigned { quick = 4, thorough = ~0U };

  void insert(Block& block) noexcept {
    const unsigned list = class_of(block.size);
    block.size_class = static_cast<std::uint16_t>(list);
    block.previous_free = nullptr;
    block.next_free = heads_[list];
    if (block.next_free != nullptr) block.next_free->previous_free = &block;
    heads_[list] = &block;
    columns_[list / classes_per_row] |= 1U << (list % classes_per_row);
    rows_ |= std::uint64_t{1} << (list / classes_per_row);
  }

  void erase(Block& block) noexcept {
    if (block.next_free != nullptr) block.next_free->previous_free = block.previous_free;
    if (block.previous_free != nullptr) {
      block.previous_free->next_free = block.next_free;
      return;
    }
    const unsigned list = block.size_class;
    heads_[list] = block.next_free;
    if (block.next_free != nullptr) return;
    columns_[list / classes_per_row] &= ~(1U << (list % classes_per_row));
    if (columns_[list / classes_per_row] == 0)
      rows_ &= ~(std::uint64_t{1} << (list / classes_per_row));
  }

  /// Returns a free block of `least` to `most` bytes, or null. The block stays in the index. If the
  /// search of the class of `least` fails, only the first block of the next non-empty class is
  /// tried.
  Block* find(size_t least, size_t most, Search search) const noexcept {
    const unsigned list = class_of(least);
    auto tries = static_cast<unsigned>(search);
    for (Block* block = heads_[list]; block != nullptr && tries-- > 0; block = block->next_free) {
      if (block->size >= least && block->size <= most) return block;
    }
    Block* larger = first_above(list);
    return larger != nullptr && larger->size <= most ? larger : nullptr;
  }

  /// Returns the size of the largest free block. The result can be slightly low: only 1,024 blocks
  /// of the largest class are examined, so that a report doesn't hold up allocations.
  size_t largest() const noexcept {
    if (rows_ == 0) return 0;
    const unsigned row = highest_bit(rows_);
    size_t size = 0;
    const Block* block = heads_[row * classes_per_row + highest_bit(columns_[row])];
    for (unsigned seen = 0; block != nullptr && seen < 1024; block = block->next_free, ++seen) {
      size = std::max(size, block->size);
    }
    return size;
  }

 private:
  static constexpr unsigned column_bits = 5;
  static constexpr unsigned classes_per_row = 1U << column_bits;

  /// The largest block that the table must hold. Free blocks merge, so they can be far larger than
  /// any request, but no machine has a larger address space than this.
  static constexpr size_t largest_gap = size_t{1} << 57;
  static constexpr unsigned row_count =
      std::bit_width(largest_gap / sizing::small_alignment / classes_per_row) + 1;

  static unsigned highest_bit(std::uint64_t bits) noexcept { return 63 - std::countl_zero(bits); }

  static unsigned class_of(size_t size) noexcept {
    const size_t units = size / sizing::small_alignment;
    const unsigned shift = highest_bit(units | classes_per_row) - column_bits;
    return shift * classes_per_row + static_cast<unsigned>(units >> shift);
  }

  /// Returns the first block of the smallest non-empty class above `list`, or null.
  Block* first_above(unsigned list) const noexcept {
    unsigned row = list / classes_per_row;
    std::uint32_t columns = columns_[row] & (~1U << (list % classes_per_row));
    if (columns == 0) {
      const std::uint64_t rows = rows_ & (~std::uint64_t{1} << row);
      if (rows == 0) return nullptr;
      row = std::countr_zero(rows);
      columns = columns_[row];
    }
    return heads_[row * classes_per_row + std::countr_zero(columns)];
  }

  /// A bit for each row that has a free block.
  std::uint64_t rows_ = 0;

  /// For each row, a bit for each class that has a free block.
  std::array<std::uint32_t, row_count> columns_{};

  /// The first block of each class.
  std::array<Block*, size_t{row_count} * classes_per_row> heads_{};
};

}  // namespace spillway
