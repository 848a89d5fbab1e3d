// How far the memory behind a pointer reaches. A launch shows only where each operand starts.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "pools/base/sizes.h"

namespace spillway {

/// How much a use counts for the first and the last byte of a stretch, and evenly in between.
struct Weight {
  float first = 1;
  float last = 1;

  float at(float share_of_stretch) const noexcept {
    return first + (last - first) * share_of_stretch;
  }
  void scale(float factor) noexcept { *this = {first * factor, last * factor}; }
};

class Extents {
 public:
  using Time = std::uint64_t;

  /// A framework's own word on its tensors, which makes an extent exact.
  void add_tensor(Address base, size_t bytes) { tensors_[base] = base + bytes; }
  void remove_tensor(Address base) noexcept { tensors_.erase(base); }
  void forget_tensors() noexcept { tensors_.clear(); }

  /// For every pointer of a launch, before any is followed.
  void note(Address pointer, Time now) {
    if (end_of_tensor(pointer) != 0) return;
    seen_[pointer] = now;
    if (seen_.size() <= most_pointers) return;
    std::vector<Time> times;
    times.reserve(seen_.size());
    for (const auto& [address, time] : seen_) times.push_back(time);
    const auto middle = times.begin() + std::ssize(times) / 2;
    std::ranges::nth_element(times, middle);
    std::erase_if(seen_, [&](const auto& each) { return each.second <= *middle; });
  }

  void forget(Address from, Address to) noexcept {
    seen_.erase(seen_.lower_bound(from), seen_.lower_bound(to));
  }

  /// Calls `cover(from, to, for_heat, for_estimate)` for each stretch that the pointer may reach.
  ///
  /// Without a tensor this is a guess. A pointer above it that was used just now marks another
  /// buffer. One from long ago is more likely a buffer that has since been freed and covered.
  /// A doubtful use is worth guarding against, so the heat gives it more weight than the estimate
  /// of traffic does. The weights are fitted to recorded jobs (docs/placement.md).
  void follow(Address pointer, Address region_base, Address region_end, Time now,
              auto cover) const {
    if (const Address end = end_of_tensor(pointer)) {
      return cover(pointer, std::min(end, region_end), Weight{}, Weight{});
    }
    // A region is often made for the buffer that starts it. Any other may end before the next.
    Weight for_heat = pointer == region_base ? Weight{} : Weight{1, 0.4F};
    Weight for_estimate = pointer == region_base ? Weight{0.48F, 0.48F} : Weight{1, 0};
    auto next = seen_.upper_bound(pointer);
    for (Address from = pointer; for_heat.first >= 0.05F; from = next++->first) {
      const bool is_last = next == seen_.end() || next->first >= region_end;
      // No pointer bounds the last stretch. Its start counts more, and its end may be empty.
      if (is_last) for_estimate = {1.75F * for_estimate.first, 0};
      cover(from, is_last ? region_end : next->first, for_heat, for_estimate);
      if (is_last) return;
      const Time age = now - next->second;
      for_heat.scale(age <= 30 ? 0 : age <= 200 ? 0.3F : 0.95F);
      for_estimate.scale(age <= 200 ? 0 : 0.93F);
    }
  }

 private:
  static constexpr size_t most_pointers = 65536;

  Address end_of_tensor(Address pointer) const noexcept {
    const auto above = tensors_.upper_bound(pointer);
    return above != tensors_.begin() && pointer < std::prev(above)->second
               ? std::prev(above)->second
               : 0;
  }

  std::map<Address, Address> tensors_;  ///< From the base to the end.
  std::map<Address, Time> seen_;
};

}  // namespace spillway
