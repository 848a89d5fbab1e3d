// Statistics for each call site on one device or in one ledger: how much memory the site holds, and
// how that has changed over the run.
//
// The library only records this evidence. The `spillway` command draws conclusions from it, and
// docs/reports.md defines each figure.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "pools/stats/usage.h"

namespace spillway {

class SiteStats {
 public:
  /// Points to Python's `Py_IsInitialized`, if the process has one. Python frees the program's
  /// variables when it shuts down, which would hide leaks. So a block that is freed while this
  /// function returns 0 counts as kept to the end of the run.
  static inline std::atomic<int (*)()> is_interpreter_running{nullptr};

  SiteStats() = default;

  /// Starts counting in the middle of a run. The memory that is already live is charged to
  /// `no_site`.
  SiteStats(Gauge bytes_in_use, std::uint64_t allocations);

  /// Makes room for a site, and must come before the site's first event. Only this method,
  /// `describe` and the constructor can throw.
  void prepare(SiteId site) {
    if (site >= entries_.size() || entries_[site] == nullptr) [[unlikely]] {
      add_entry(site);
    }
  }

  void allocated(SiteId site, size_t bytes) noexcept;
  void freed(SiteId site, size_t bytes) noexcept;
  void refused(SiteId site) noexcept { ++entries_[site]->usage.requests; }
  void leaked(SiteId site, size_t bytes) noexcept { entries_[site]->usage.bytes_leaked += bytes; }

  /// Appends the sites that have made a request or held memory to `sites`. Sets `periods` to the
  /// periods of the run that their histories refer to.
  void describe(std::vector<SiteUsage>& sites, std::vector<Period>& periods);

 private:
  /// The moments at which every site's figures are sampled. Each field is the number of the latest
  /// allocation, counted from 1, at which its condition held.
  struct Moments {
    std::uint64_t peak = 0;         ///< The total was at its highest.
    std::uint64_t near_peak = 0;    ///< The total was within 1% of its highest.
    std::uint64_t period_peak = 0;  ///< The total was at its highest within the open period.
    std::uint64_t any = 0;          ///< The latest of the three.
  };

  /// A stretch of the run in which a site's bytes rise from `base` to `top`. It ends when the site
  /// has freed three quarters of that gain.
  struct Climb {
    size_t base = 0;
    size_t top = 0;
    std::uint64_t start = 0;  ///< The number of the allocation that began the climb.
    size_t rises = 0;         ///< How many requests have raised `top`.
  };

  struct Entry {
    SiteUsage usage;
    Moments noted;  ///< The moments for which `usage` has been sampled.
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

  Moments moments_;
  std::uint64_t allocations_ = 0;

  std::array<Period, most_periods> periods_{};
  size_t open_ = 0;                  ///< The index of the current period.
  std::uint64_t period_length_ = 1;  ///< In allocations.
  std::uint64_t left_in_period_ = 1;
};

}  // namespace spillway
