// Which parts of a device's pages are in use, for the picture of fragmentation in a report.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "pools/block.h"

namespace spillway {

struct PageUse {
  Extent extent;
  PoolKind kind = PoolKind::small;
  size_t bytes_used = 0;  ///< In live and bound blocks, with their padding.

  /// A digit for each of some equal parts of the page: 0 if it is free, 9 if it is full, and
  /// otherwise 1 to 8.
  std::string map;
};

/// Pages come first and blocks after them, in batches, so the two needn't quite agree.
class PageMap {
 public:
  static constexpr size_t most_pages = 512;
  static constexpr size_t parts_of_a_shared_page = 64;

  struct PageFacts {
    Extent extent;
    PoolKind kind = PoolKind::small;
    bool shared = false;
    bool idle = false;
  };

  struct Range {
    Address start = 0;
    size_t size = 0;
  };

  explicit PageMap(std::vector<PageFacts> pages);

  /// Notes a block that is in use. One that lies in no shared page is ignored.
  void mark(Range block) noexcept;

  /// By address. Of too many, those with the most stranded bytes stay, and then the largest.
  std::vector<PageUse> pages() const;

 private:
  using Parts = std::array<size_t, parts_of_a_shared_page>;

  static void mark(Range block, const Extent& page, Parts& used) noexcept;

  std::vector<PageFacts> whole_;
  std::vector<PageFacts> shared_;  ///< By address.
  std::vector<Parts> used_;        ///< The bytes in use in each part of those.
};

}  // namespace spillway
