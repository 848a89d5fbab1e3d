// Which parts of a device's segments are in use, for the picture of fragmentation in a report.
#pragma once

#include <string>
#include <vector>

#include "pools/core/block.h"

namespace spillway {

struct SegmentUse {
  Extent extent;
  PoolKind kind = PoolKind::small;
  size_t bytes_used = 0;  ///< In live and pending blocks, with their padding.

  /// A digit for each of some equal parts of the segment: 0 if it is free, 9 if it is full, and
  /// otherwise 1 to 8.
  std::string map;
};

/// Segments are read first and blocks later, in batches, so the two may differ slightly.
class FragmentationMap {
 public:
  static constexpr size_t most_segments = 512;
  static constexpr size_t parts_of_a_shared_segment = 64;

  struct SegmentFacts {
    Extent extent;
    PoolKind kind = PoolKind::small;
    bool shared = false;
    bool idle = false;
  };

  struct Range {
    Address start = 0;
    size_t size = 0;
  };

  explicit FragmentationMap(std::vector<SegmentFacts> segments);

  /// Notes a block that is in use. One that lies in no shared segment is ignored.
  void mark(Range block) noexcept;

  /// By address. If there are too many, it keeps the most stranded, and then the largest.
  std::vector<SegmentUse> segments() const;

 private:
  using Parts = std::array<size_t, parts_of_a_shared_segment>;

  static void mark(Range block, const Extent& segment, Parts& used) noexcept;

  std::vector<SegmentFacts> whole_;
  std::vector<SegmentFacts> shared_;  ///< By address.
  std::vector<Parts> used_;           ///< The bytes in use in each part of those.
};

}  // namespace spillway
