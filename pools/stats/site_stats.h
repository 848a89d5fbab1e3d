// What each call site holds on one device.
#pragma once

#include <vector>

#include "pools/stats/usage.h"

namespace spillway {

/// `device_peak` is always the most that the device has had in use before the change.
class SiteStats {
 public:
  /// Makes room for a site. Only this call can throw.
  [[gnu::noinline]] void prepare(SiteId site) {
    if (site >= entries_.size()) entries_.resize(size_t{site} + 1);
  }

  [[gnu::noinline]] void allocated(SiteId site, size_t bytes, size_t device_peak) noexcept {
    SiteUsage& usage = entries_[site].updated(device_peak);
    ++usage.requests;
    ++usage.number_allocs;
    usage.bytes_in_use.add(bytes);
  }

  [[gnu::noinline]] void freed(SiteId site, size_t bytes, size_t device_peak) noexcept {
    SiteUsage& usage = entries_[site].updated(device_peak);
    --usage.number_allocs;
    usage.bytes_in_use.subtract(bytes);
  }

  void refused(SiteId site) noexcept { ++entries_[site].usage.requests; }
  void leaked(SiteId site, size_t bytes) noexcept { entries_[site].usage.bytes_leaked += bytes; }

  /// Those that have made a request.
  std::vector<SiteUsage> describe(size_t device_peak) {
    std::vector<SiteUsage> sites;
    sites.reserve(entries_.size());
    for (size_t site = 0; site < entries_.size(); ++site) {
      if (entries_[site].usage.requests == 0) continue;
      sites.push_back(entries_[site].updated(device_peak));
      sites.back().site = static_cast<SiteId>(site);
    }
    return sites;
  }

 private:
  struct Entry {
    /// Updates `bytes_at_peak` lazily, so that a new peak needn't visit every site: a site that
    /// hasn't changed since the peak still holds what it held then.
    SiteUsage& updated(size_t device_peak) noexcept {
      if (peak_seen != device_peak) usage.bytes_at_peak = usage.bytes_in_use.now;
      peak_seen = device_peak;
      return usage;
    }

    SiteUsage usage;
    size_t peak_seen = 0;
  };

  std::vector<Entry> entries_;
};

}  // namespace spillway
