#include "pools/stats/timeline.h"

namespace spillway {

void Timeline::segment_changed(Split before, Split after) noexcept {
  open_.bytes_reserved.replace(before.device, after.device);
  open_.bytes_spilled.replace(before.host, after.host);
}

[[gnu::noinline]] void Timeline::end_sample(Sample::Clock::time_point now) noexcept {
  open_.end = now;
  earlier_peak_ = bytes_in_use().peak;
  ended_[count_++] = open_;
  if (count_ == most_samples) merge_the_closest();
  for (Gauge* gauge : {&open_.bytes_in_use, &open_.bytes_reserved, &open_.bytes_spilled}) {
    gauge->peak = gauge->now;
  }
  open_.bytes_in_use_low = open_.bytes_in_use.now;
  // Samples take more allocations as the run grows, so that reading the clock stays rare.
  due_ = open_.allocations + 1 + open_.allocations / most_samples;
}

/// Merges the two neighbouring samples that together span the least of the run. Time and
/// allocations have equal weight in that span, so that neither a burst nor a long pause loses all
/// its detail. The first sample is never merged, as it marks the start.
void Timeline::merge_the_closest() noexcept {
  const auto ticks = [](const Sample& from, const Sample& to) {
    return static_cast<double>((to.end - from.end).count());
  };
  const auto allocations = [](const Sample& from, const Sample& to) {
    return static_cast<double>(to.allocations - from.allocations);
  };
  const double ticks_per_allocation =
      (ticks(ended_.front(), ended_.back()) + 1) / (allocations(ended_.front(), ended_.back()) + 1);
  size_t closest = 0;
  double least = std::numeric_limits<double>::infinity();
  for (size_t at = 1; at + 1 < count_; ++at) {
    const Sample& before = ended_[at - 1];
    const Sample& next = ended_[at + 1];
    const double span = ticks(before, next) + allocations(before, next) * ticks_per_allocation;
    if (span < least) {
      least = span;
      closest = at;
    }
  }
  const Sample& gone = ended_[closest];
  Sample& kept = ended_[closest + 1];
  for (const auto gauge :
       {&Sample::bytes_in_use, &Sample::bytes_reserved, &Sample::bytes_spilled}) {
    (kept.*gauge).peak = std::max((kept.*gauge).peak, (gone.*gauge).peak);
  }
  kept.bytes_in_use_low = std::min(kept.bytes_in_use_low, gone.bytes_in_use_low);
  std::copy(ended_.begin() + closest + 1, ended_.end(), ended_.begin() + closest);
  --count_;
}

std::vector<Sample> Timeline::samples(Sample::Clock::time_point now) const {
  std::vector<Sample> samples(count_ + 1, open_);
  std::copy_n(ended_.begin(), count_, samples.begin());
  samples.back().end = now;
  return samples;
}

}  // namespace spillway
