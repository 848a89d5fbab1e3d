// One device's figures over time, in a fixed number of samples. Samples merge as the run grows, and
// each keeps its extremes, so that no peak is lost.
#pragma once

#include <array>

#include "pools/stats/usage.h"

namespace spillway {

class Timeline {
 public:
  static constexpr size_t most_samples = 256;

  /// Reading the clock would cost a third of a request, so only one that ends a sample does.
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

  /// With the peak of the whole run.
  Gauge bytes_in_use() const noexcept {
    return {open_.bytes_in_use.now, std::max(open_.bytes_in_use.peak, earlier_peak_)};
  }

  /// For a new segment `before` is empty, and for a released one `after` is.
  void segment_changed(Split before, Split after) noexcept;

  /// Each sweep calls this too, so that a stretch without requests still gets samples.
  void end_sample(Sample::Clock::time_point now) noexcept;

  /// The last one ends `now`.
  std::vector<Sample> samples(Sample::Clock::time_point now) const;

 private:
  void merge_the_closest() noexcept;

  Sample open_;
  std::uint64_t due_ = 1;
  size_t earlier_peak_ = 0;
  size_t count_ = 0;
  std::array<Sample, most_samples> ended_{};  ///< One is spare, for the sample that is open.
};

}  // namespace spillway
