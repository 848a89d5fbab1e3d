// Tells a job whose steps all use the same memory from a job whose steps vary, as when batches
// differ in length. If the steps repeat, the last step predicts the next. If they vary, only an
// average over several steps does.
#pragma once

#include <algorithm>
#include <cstdint>

namespace spillway {

/// An epoch is the period over which `HeatMap` counts uses of memory, normally a whole number of
/// the job's steps. Its `difference`, from 0 to 1, is the share of its uses that fell on other
/// granules than in the previous epoch.
class RepetitionDetector {
 public:
  using Time = std::uint64_t;  ///< In launches.

  static bool is_repeat(float difference) noexcept { return difference < most_for_a_repeat; }

  /// Returns the weight that earlier epochs keep beside this one: 0 if this epoch is an exact
  /// repeat, and approaching 1 as the difference grows.
  static float weight_of_the_past(float difference) noexcept {
    const float squared = difference * difference;
    return squared / (squared + most_for_a_repeat * most_for_a_repeat);
  }

  /// Records an epoch of `length` launches, in a job whose step takes `step` launches. Varying
  /// steps may be alike by chance, so a repeat only lowers `unrepeated_` and doesn't reset it.
  void note_epoch(float difference, Time length, Time step) noexcept {
    is_steady_ = difference < most_for_a_repeat / 3;
    unrepeated_ = is_repeat(difference) ? unrepeated_ - std::min(unrepeated_, 2 * length)
                                        : unrepeated_ + length;
    unrepeated_ = std::min(unrepeated_, 2 * steps_to_settle * step);
  }

  /// Whether the last epoch was almost identical to the one before it.
  bool is_steady() const noexcept { return is_steady_; }

  bool steps_vary(Time step) const noexcept { return unrepeated_ > steps_to_settle * step; }

 private:
  static constexpr float most_for_a_repeat = 0.15F;

  /// The first steps of any job differ, as its allocator's cache fills.
  static constexpr Time steps_to_settle = 6;

  Time unrepeated_ = 0;  ///< Launches in epochs that were not repeats. Repeats lower it.
  bool is_steady_ = false;
};

}  // namespace spillway
