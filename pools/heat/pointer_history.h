// Records when each pointer was passed to a launch, to tell which pointers probably still start a
// live buffer. Spillway doesn't see frees inside a framework's own cache, so a pointer that has
// gone unused for long enough counts as freed. `BufferEndEstimator` takes the next live pointer
// above a buffer as a likely end of that buffer.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <vector>

#include "pools/base/sizes.h"

namespace spillway {

class PointerHistory {
 public:
  using Time = std::uint64_t;  ///< In launches.

  struct Live {
    Address address = 0;
    Time idle = 0;  ///< Since the pointer was last used.
  };

  void note(Address pointer, Time now) {
    seen_[pointer].use(now);
    if (seen_.size() > most_pointers) forget_older_half();
  }

  /// Sets the length of the job's step, such as one training iteration. A live pointer may be used
  /// only once in a step, so it may stay idle for that long. Short steps, as in decoding, get a
  /// fixed time instead: their buffers tend to move at every step, and the previous step's pointers
  /// would make the new buffers look too short.
  void set_step(Time step) noexcept {
    patience_ = step > 2 * least_patience ? step : least_patience;
  }

  void forget(Address from, Address to) noexcept {
    seen_.erase(seen_.lower_bound(from), seen_.lower_bound(to));
  }

  bool has_any(Address from, Address to) const noexcept {
    return seen_.lower_bound(from) != seen_.lower_bound(to);
  }

  /// Returns the time between the pointer's last two uses. For a pointer that has been used only
  /// once, the time is counted from when watching began.
  Time last_gap(Address pointer, Time now) const noexcept {
    const auto found = seen_.find(pointer);
    return found != seen_.end() ? found->second.last_gap : now;
  }

  /// Returns the lowest pointer in [`from`, `to`) that is still in use. If there is none, the
  /// result's address is `to`.
  Live first_live(Address from, Address to, Time now) noexcept {
    auto each = seen_.lower_bound(from);
    for (size_t passed = 0; each != seen_.end() && each->first < to; ++passed) {
      if (!each->second.has_lapsed(now, patience_))
        return {each->first, now - each->second.last_use};
      // A buffer that grows at every step leaves many stale pointers close together. Erase some of
      // them, so that later searches stay fast.
      if (passed >= 64 && each->first < from + MiB / 4) {
        each = seen_.erase(each);
      } else {
        from = each++->first;
      }
    }
    return {to};
  }

 private:
  static constexpr size_t most_pointers = 65536;
  static constexpr Time least_patience = 150;

  struct Seen {
    Time last_use = 0;
    std::uint32_t last_gap = 0;
    std::uint32_t longest_gap = 0;

    void use(Time now) noexcept {
      if (now == last_use) return;
      last_gap = static_cast<std::uint32_t>(std::min<Time>(now - last_use, UINT32_MAX));
      if (last_use != 0) longest_gap = std::max(longest_gap, last_gap);
      last_use = now;
    }

    /// Whether the pointer has been idle for much longer than ever before, which suggests that its
    /// buffer has been freed.
    bool has_lapsed(Time now, Time patience) const noexcept {
      return now - last_use > std::max(Time{2} * longest_gap, patience);
    }
  };

  void forget_older_half() {
    std::vector<Time> times;
    times.reserve(seen_.size());
    for (const auto& [address, seen] : seen_) times.push_back(seen.last_use);
    const auto middle = times.begin() + std::ssize(times) / 2;
    std::ranges::nth_element(times, middle);
    std::erase_if(seen_, [&](const auto& each) { return each.second.last_use <= *middle; });
  }

  std::map<Address, Seen> seen_;

  /// Any pointer counts as live for at least this long after its last use.
  Time patience_ = least_patience;
};

}  // namespace spillway
