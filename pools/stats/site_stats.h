// What each call site holds on one device, or in one ledger, and how it came to hold it.
//
// This is evidence only. The `spillway` command judges it, and docs/reports.md defines it.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "pools/stats/usage.h"

namespace spillway {

class SiteStats {
 public:
  /// An interpreter frees the program's variables when the program has ended. While this function
  /// returns false, a free is taken for such a one, and its block counts as kept to the end.
  static inline std::atomic<int (*)()> is_interpreter_running{nullptr};

  SiteStats() = default;

  /// For counting that begins in the middle of a run. What is live so far belongs to `no_site`.
  SiteStats(Gauge bytes_in_use, std::uint64_t allocations);

  /// Makes room for a site. Only this call and the constructor can throw.
  void prepare(SiteId site) {
    if (site >= entries_.size() || entries_[site] == nullptr) [[unlikely]] {
      add_entry(site);
    }
  }

  void allocated(SiteId site, size_t bytes) noexcept;
  void freed(SiteId site, size_t bytes) noexcept;
  void refused(SiteId site) noexcept { ++entries_[site]->usage.requests; }
  void leaked(SiteId site, size_t bytes) noexcept { entries_[site]->usage.bytes_leaked += bytes; }

  /// The sites that have made a request or hold memory, and the periods of their histories.
  void describe(std::vector<SiteUsage>& sites, std::vector<Period>& periods);

 private:
  /// The kinds of moment at which each site's figures are noted. Each is the latest of its kind.
  struct Moments {
    std::uint64_t peak = 0;         ///< The total was at its highest.
    std::uint64_t near_peak = 0;    ///< The total was within a hundredth of that.
    std::uint64_t period_peak = 0;  ///< The total was at its highest within the open period.
    std::uint64_t any = 0;
  };

  /// A stretch in which a site's bytes rise. It ends when the site has freed most of its gain.
  struct Climb {
    size_t base = 0;
    size_t top = 0;
    std::uint64_t start = 0;  ///< The allocation with which it began.
    size_t rises = 0;         ///< The requests that have raised `top`.
  };

  struct Entry {
    SiteUsage usage;
    Moments noted;
    Climb climb;
    std::uint64_t request_before_last = 0;
    size_t freed_after_the_end = 0;
  };

  void add_entry(SiteId site);
  void note_moments(Entry& entry) const noexcept {
    if (entry.noted.any != moments_.any) note_new_moments(entry);
  }
  void note_new_moments(Entry& entry) const noexcept;
  void end_period() noexcept;
  void merge_periods() noexcept;

  std::vector<std::unique_ptr<Entry>> entries_;
  Gauge total_;
  Moments moments_;  ///< Each is the number of an allocation, counted from 1.
  std::uint64_t allocations_ = 0;

  std::array<Period, most_periods> periods_{};
  size_t open_ = 0;  ///< The period that is running.
  std::uint64_t period_length_ = 1;
  std::uint64_t left_in_period_ = 1;
};

}  // namespace spillway
