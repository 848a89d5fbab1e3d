// How far the memory behind a pointer reaches. A launch shows only where each operand starts.
#pragma once

#include <algorithm>
#include <cstdint>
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
    seen_[pointer].use(now);
    if (seen_.size() <= most_pointers) return;
    std::vector<Time> times;
    times.reserve(seen_.size());
    for (const auto& [address, seen] : seen_) times.push_back(seen.last_use);
    const auto middle = times.begin() + std::ssize(times) / 2;
    std::ranges::nth_element(times, middle);
    std::erase_if(seen_, [&](const auto& each) { return each.second.last_use <= *middle; });
  }

  void forget(Address from, Address to) noexcept {
    seen_.erase(seen_.lower_bound(from), seen_.lower_bound(to));
  }

  /// Calls `cover(from, to, weight)` for each stretch that the pointer may reach.
  ///
  /// Without a tensor, the weight is the chance that it does. Each pointer above it may start
  /// another buffer, or be left over from one that has since been freed and covered. The chances
  /// start from counts in recorded jobs, and are tuned on them (docs/placement.md).
  void follow(Address pointer, Address region_base, Address region_end, Time now, auto cover) {
    if (const Address end = end_of_tensor(pointer)) {
      return cover(pointer, std::min(end, region_end), Weight{});
    }
    auto next = seen_.lower_bound(pointer);
    Time since_own_use = now;
    if (next != seen_.end() && next->first == pointer) since_own_use = next++->second.last_gap;
    const auto end_of_stretch = [&] {
      return next == seen_.end() ? region_end : std::min(next->first, region_end);
    };
    float chance = 1;
    for (size_t from = pointer, passed = 0; chance >= 0.05F; ++passed) {
      // A buffer that grows step by step leaves a crowd of pointers, which is thinned here.
      while (passed >= 64 && end_of_stretch() < std::min(from + MiB / 4, region_end) &&
             next->second.has_lapsed(now)) {
        next = seen_.erase(next);
      }
      const Address to = end_of_stretch();
      // A region's end may be empty, though seldom if one buffer has it all.
      if (to == region_end) {
        return cover(from, to, Weight{chance, chance * (from == region_base ? 0.8F : 0.3F)});
      }
      cover(from, to, Weight{chance, chance});
      const Seen& above = next++->second;
      chance *= above.chance_to_be_covered(now, since_own_use, end_of_stretch() - to);
      from = to;
    }
  }

 private:
  static constexpr size_t most_pointers = 65536;

  /// The history of one pointer. Its gaps are in launches.
  struct Seen {
    Time last_use = 0;
    std::uint32_t last_gap = 0;  ///< Before its second use, since the watching began.
    std::uint32_t longest_gap = 0;

    void use(Time now) noexcept {
      if (now == last_use) return;
      last_gap = static_cast<std::uint32_t>(std::min<Time>(now - last_use, UINT32_MAX));
      if (last_use != 0) longest_gap = std::max(longest_gap, last_gap);
      last_use = now;
    }

    /// Whether it has been unused for much longer than ever before.
    bool has_lapsed(Time now) const noexcept {
      return now - last_use > std::max<Time>(Time{2} * longest_gap, 150);
    }

    /// By a buffer below it that is used now, and was last `since_its_use` ago. `room` is the most
    /// that a buffer of its own could have: a sliver is no sign of one.
    float chance_to_be_covered(Time now, Time since_its_use, size_t room) const noexcept {
      if (has_lapsed(now)) return 1 - 0.075F * static_cast<float>(std::min(room, MiB)) / MiB;
      const Time age = now - last_use;
      if (age <= 3) return age == 0 ? 0 : 0.15F;
      return age < since_its_use ? 0 : 0.55F;  // Two that are used in turn are two buffers.
    }
  };

  Address end_of_tensor(Address pointer) const noexcept {
    const auto above = tensors_.upper_bound(pointer);
    return above != tensors_.begin() && pointer < std::prev(above)->second
               ? std::prev(above)->second
               : 0;
  }

  std::map<Address, Address> tensors_;  ///< From the base to the end.
  std::map<Address, Seen> seen_;
};

}  // namespace spillway
