// One device's figures over time, in a fixed number of samples. Samples merge as the run grows, and
// each keeps its extremes, so that no peak is lost.
#pragma once

#include <array>

#include "pools/stats/usage.h"

namespace spillway {

class Timeline {
 public:
  static constexpr size_t most_samples = 256;

  /// Reading the clock would cost a third as much as a whole request, so only a request that ends a
  /// sample reads it.
  void allocated(size_t bytes) noexcept {
    open_.bytes_in_use.add(bytes);
    open_.bytes_allocated += bytes;
    if (++open_.allocations == due_) [[unlikely]] {
      end_sample(Sample::Clock::now());
    }
  }

  void freed(size_t bytes) noexcept {
    open_.bytes_in_use.subtract(bytes);
    open_.bytes_in_use_low = std::min(open_.bytes_in_use_low, open_.bytes_in_use.now);
  }

  std::uint64_t allocations() const noexcept { return open_.allocations; }

  /// Returns the live bytes, with their peak over the whole run.
  Gauge bytes_in_use() const noexcept {
    return {open_.bytes_in_use.now, std::max(open_.bytes_in_use.peak, earlier_peak_)};
  }

  /// For a new segment `before` is empty, and for a released one `after` is.
  void segment_changed(Split before, Split after) noexcept;

  /// Ends the open sample and starts the next. Each sweep calls this too, so that a time without
  /// requests still gets samples.
  void end_sample(Sample::Clock::time_point now) noexcept;

  /// Returns all samples, oldest first. The last is the open sample, which ends at `now`.
  std::vector<Sample> samples(Sample::Clock::time_point now) const;

 private:
  void merge_the_closest() noexcept;

  Sample open_;
  std::uint64_t due_ = 1;    ///< The count of allocations at which the open sample ends.
  size_t earlier_peak_ = 0;  ///< The peak of the live bytes in the ended samples.
  size_t count_ = 0;

  /// At most `most_samples - 1` of these stay in use, which leaves room for the open sample in a
  /// report.
  std::array<Sample, most_samples> ended_{};
};

}  // namespace spillway
