// An index of one device's movable segments. It finds those with granules on the host, or with
// promoted ones, without a visit to the others, as a job may have many thousands.
#pragma once

#include <array>
#include <set>

#include "pools/heap/arena.h"
#include "pools/residency/planners.h"

namespace spillway {

class MovableSegments {
 public:
  /// `with_host_granules` and `with_promoted_granules` leave out idle segments, which are about to
  /// be released.
  enum class Selection : std::uint8_t { all, with_host_granules, with_promoted_granules };

  explicit MovableSegments(Arena& arena) : arena_(arena) {}

  void add(const Segment& segment) ARENA_LOCKED {
    bases(Selection::all).insert(segment.extent.base);
    if (segment.split().host > 0) bases(Selection::with_host_granules).insert(segment.extent.base);
  }

  void remove(const Segment& segment) noexcept ARENA_LOCKED {
    for (std::set<Address>& each : bases_) each.erase(segment.extent.base);
    promoted_bytes_ -= segment.granules->promoted_bytes();
  }

  /// Lists the segment wherever a move might put it. It comes before the move starts, since nothing
  /// may throw after that. `select` drops the entries that prove needless.
  void prepare_to_move(const Segment& segment) ARENA_LOCKED {
    for (std::set<Address>& each : bases_) each.insert(segment.extent.base);
  }

  /// Calls `change(map)` on the segment's granule map, and keeps the total of promoted bytes.
  void change_map(Segment& segment, auto change) noexcept ARENA_LOCKED {
    promoted_bytes_ -= segment.granules->promoted_bytes();
    change(*segment.granules);
    promoted_bytes_ += segment.granules->promoted_bytes();
  }

  size_t promoted_bytes() const noexcept ARENA_LOCKED { return promoted_bytes_; }

  /// The lowest segments of a selection, until they hold `enough` bytes of the selected kind. It
  /// leaves out `skipped`, and the segments whose context has ended, as those can't move. No move
  /// may be under way to the host.
  std::vector<MovableSegment> select(Selection which, size_t enough = unlimited,
                                     const std::set<Address>& skipped = {}) ARENA_LOCKED {
    std::vector<MovableSegment> chosen;
    std::set<Address>& listed = bases(which);
    size_t found = 0;
    for (auto base = listed.begin(); base != listed.end() && found < enough;) {
      const Segment& segment = *arena_.segments.find(*base);
      const size_t bytes = selected_bytes(segment, which);
      base = bytes == 0 ? listed.erase(base) : std::next(base);
      if (bytes > 0 && (which == Selection::all || segment.blocks_in_use > 0) &&
          segment.heap->backends.context.is_live() && !skipped.contains(segment.extent.base)) {
        chosen.push_back({segment.extent.base, segment.extent.serial, segment.granules});
        found += bytes;
      }
    }
    return chosen;
  }

 private:
  static size_t selected_bytes(const Segment& segment, Selection which) noexcept {
    if (which == Selection::all) return segment.extent.size;
    return which == Selection::with_host_granules ? segment.granules->host_bytes()
                                                  : segment.granules->promoted_bytes();
  }

  std::set<Address>& bases(Selection which) noexcept ARENA_LOCKED {
    return bases_[static_cast<size_t>(which)];
  }

  Arena& arena_;
  std::array<std::set<Address>, 3> bases_ ARENA_GUARDED;  ///< One set for each selection.
  size_t promoted_bytes_ ARENA_GUARDED = 0;
};

}  // namespace spillway
