// Tells a job whose steps repeat from one whose steps vary, as where batches differ in length.
//
// The last step of the first kind foretells the next. Of the second kind only an average does.
#pragma once

#include <algorithm>
#include <cstdint>

namespace spillway {

/// An epoch's `difference` is the share of its uses that fell elsewhere than the last epoch's.
class RepetitionDetector {
 public:
  using Time = std::uint64_t;  ///< In launches.

  static bool is_repeat(float difference) noexcept { return difference < most_for_a_repeat; }

  /// How much earlier epochs still say beside this one, from 0 for an exact repeat towards 1.
  static float weight_of_the_past(float difference) noexcept {
    const float squared = difference * difference;
    return squared / (squared + most_for_a_repeat * most_for_a_repeat);
  }

  /// Steps that vary may be alike by chance, so a repeat only takes some of the count away.
  void note_epoch(float difference, Time length, Time step) noexcept {
    is_steady_ = difference < most_for_a_repeat / 3;
    unrepeated_ = is_repeat(difference) ? unrepeated_ - std::min(unrepeated_, 2 * length)
                                        : unrepeated_ + length;
    unrepeated_ = std::min(unrepeated_, 2 * steps_to_settle * step);
  }

  /// Whether the last epoch was all but the same as the one before it.
  bool is_steady() const noexcept { return is_steady_; }

  bool steps_vary(Time step) const noexcept { return unrepeated_ > steps_to_settle * step; }

 private:
  static constexpr float most_for_a_repeat = 0.15F;

  /// The first steps of any job differ, as its allocator's cache fills.
  static constexpr Time steps_to_settle = 6;

  Time unrepeated_ = 0;
  bool is_steady_ = false;
};

}  // namespace spillway
