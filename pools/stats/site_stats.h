// What each call site holds on one device, or in one ledger.
#pragma once

#include <vector>

#include "pools/stats/usage.h"

namespace spillway {

/// `device_peak` is always the most that the device has had in use before the change.
class SiteStats {
 public:
  /// Makes room for a site. Only this call can throw.
  void prepare(SiteId site) {
    if (site >= entries_.size()) [[unlikely]] {
      grow_to(site);
    }
  }

  void allocated(SiteId site, size_t bytes, size_t device_peak) noexcept;
  void freed(SiteId site, size_t bytes, size_t device_peak) noexcept;
  void refused(SiteId site) noexcept { ++entries_[site].usage.requests; }
  void leaked(SiteId site, size_t bytes) noexcept { entries_[site].usage.bytes_leaked += bytes; }

  /// Those that have made a request.
  std::vector<SiteUsage> describe(size_t device_peak);

 private:
  /// The run is cut into windows of equally many allocations, which merge in pairs at this number.
  /// The open window is never reported, so what a program frees at its end hides no growth.
  static constexpr size_t most_windows = 16;

  struct Entry {
    /// Updates `bytes_at_peak` lazily, so that a new peak needn't visit every site: a site that
    /// hasn't changed since the peak still holds what it held then.
    SiteUsage& updated(size_t device_peak) noexcept {
      if (peak_seen != device_peak) usage.bytes_at_peak = usage.bytes_in_use.now;
      peak_seen = device_peak;
      return usage;
    }
    Low now() const noexcept { return {usage.bytes_in_use.now, usage.number_allocs}; }

    SiteUsage usage;
    size_t peak_seen = 0;
    Low in_open_window;
    std::array<Low, most_windows> in_window{};
  };

  void grow_to(SiteId site);
  void end_window() noexcept;
  Lows lows_of(const Entry& entry) const noexcept;

  std::vector<Entry> entries_;
  size_t windows_ = 0;
  std::uint64_t window_length_ = 1;
  std::uint64_t left_in_window_ = 1;
};

}  // namespace spillway
