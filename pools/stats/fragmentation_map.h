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

  /// One digit for each equal part of the segment: 0 if the part is free, 9 if it is full, and
  /// otherwise 1 to 8. A segment that is idle or holds only one block by design has a single digit.
  std::string map;
};

/// Builds the map from a list of segments, and then from their blocks. The program keeps running
/// while those are read, so the blocks may not match the segments exactly.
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

  /// Records a block that is in use. A block that lies in no shared segment is ignored.
  void mark(Range block) noexcept;

  /// Returns the segments in order of address. If there are more than `most_segments`, it keeps
  /// those with the most free space around their blocks, and then the largest.
  std::vector<SegmentUse> segments() const;

 private:
  using Parts = std::array<size_t, parts_of_a_shared_segment>;

  static void mark(Range block, const Extent& segment, Parts& used) noexcept;

  std::vector<SegmentFacts> whole_;   ///< Segments that are wholly free or wholly used.
  std::vector<SegmentFacts> shared_;  ///< Busy shared segments, in order of address.
  std::vector<Parts> used_;           ///< The bytes in use in each part of `shared_`.
};

}  // namespace spillway
