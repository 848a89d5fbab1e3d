// One context's segments that are smaller than a granule. The driver packs those side by side, so
// a new one costs the device either a whole granule or nothing. Their addresses show which.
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

  /// What the driver holds in these segments' granules beyond the segments themselves.
  size_t slack() const noexcept { return slack_; }

  /// Whether a segment of this size fits between the others.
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

  /// `segment` is the first of its granule.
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

  // These two save most searches from visiting every segment.
  Address likeliest_granule_ = 0;
  size_t largest_gap_bound_ = 0;
};

}  // namespace spillway
