// Tracks one context's segments that are smaller than a granule (2 MiB). The driver packs such
// allocations side by side into granules, so a new one costs the device either a whole granule or,
// if it fits in a gap, nothing. The addresses of the existing segments show where the gaps are.
#pragma once

#include <map>

#include "pools/core/sizing.h"

namespace spillway {

class PackedSegments {
 public:
  /// Changes nothing if it throws.
  void add(const Extent& segment) {
    const bool starts_a_granule = !has_segment_in_granule_of(segment.base);
    segments_.emplace(segment.base, segment.size);
    if (starts_a_granule) {
      slack_ += sizing::granule;
      note_new_gap(segment.base);
    }
    slack_ -= segment.size;
  }

  /// Does nothing for a segment that was never added.
  void remove(const Extent& segment) noexcept {
    if (segments_.erase(segment.base) == 0) return;
    slack_ += segment.size;
    if (!has_segment_in_granule_of(segment.base)) slack_ -= sizing::granule;
    note_new_gap(segment.base);
  }

  /// Returns the bytes in these segments' granules that no segment covers.
  size_t slack() const noexcept { return slack_; }

  /// Whether a new segment of `size` bytes fits in a gap in one of these granules.
  bool has_gap_for(size_t size) noexcept {
    if (size > largest_gap_bound_) return false;
    const auto likeliest = segments_.lower_bound(likeliest_granule_);
    if (find_gap(likeliest, segments_.end(), size) ||
        find_gap(segments_.begin(), likeliest, size)) {
      return true;
    }
    largest_gap_bound_ = size - 1;
    return false;
  }

 private:
  using Sizes = std::map<Address, size_t>;

  bool has_segment_in_granule_of(Address address) const noexcept {
    const Address granule = round_down(address, sizing::granule);
    const auto next = segments_.lower_bound(granule);
    return next != segments_.end() && next->first < granule + sizing::granule;
  }

  void note_new_gap(Address near) noexcept {
    likeliest_granule_ = round_down(near, sizing::granule);
    largest_gap_bound_ = sizing::granule;
  }

  /// Searches the granules of the segments from `segment` up to `last` for a gap of `size` bytes.
  /// `segment` must be the first segment in its granule.
  bool find_gap(Sizes::const_iterator segment, Sizes::const_iterator last, size_t size) noexcept {
    while (segment != last) {
      const Address granule = round_down(segment->first, sizing::granule);
      size_t largest = 0;
      Address end = granule;
      for (; segment != last && segment->first < granule + sizing::granule; ++segment) {
        largest = std::max(largest, segment->first - end);
        end = segment->first + segment->second;
      }
      if (std::max(largest, saturating_sub(granule + sizing::granule, end)) >= size) {
        likeliest_granule_ = granule;
        return true;
      }
    }
    return false;
  }

  Sizes segments_;
  size_t slack_ = 0;

  // These two keep most searches short. A search starts at the granule where a gap last appeared or
  // was found, and is skipped if the size exceeds the upper bound on all gaps.
  Address likeliest_granule_ = 0;
  size_t largest_gap_bound_ = 0;
};

}  // namespace spillway
