// Estimates how many launches make one step of a job, such as a training iteration. The evidence is
// the gap after which a kernel gets the same pointer again. Each such recurrence votes for its gap,
// and the step is the longest gap that has enough votes.
//
// A step may take a millisecond or a minute. If the use of memory were measured over less than a
// whole step, it would follow the step's phases, and memory would be moved back and forth.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

namespace spillway {

class StepLength {
 public:
  using Time = std::uint64_t;  ///< Counted in launches, so it stops while the job pauses.

  /// Records a use of `signature`, which is a hash of a kernel, one of its parameters and the
  /// pointer passed there. Returns the time since the signature's previous use, or 0 if that gap
  /// can't be a step. A signature that was frequent and returns after an unusually long gap gives
  /// 0, because it belongs to a phase that the job has resumed.
  Time recurrence(std::uint64_t signature, Time now) {
    constexpr std::uint8_t often = 4;
    seen_.resize(size_t{1} << table_bits);
    Seen& seen = seen_[signature >> (64 - table_bits)];
    const auto check = static_cast<std::uint16_t>(signature >> 24);
    if (seen.check != check || seen.time == 0) seen = {now, 0, check};
    const Time gap = now - std::exchange(seen.time, now);
    const bool may_be_a_step = seen.times <= often || gap < Time{2} * seen.longest_gap;
    seen.longest_gap = std::max(seen.longest_gap, static_cast<std::uint32_t>(gap));
    seen.times = std::min<std::uint8_t>(seen.times, often) + 1;
    return may_be_a_step ? gap : 0;
  }

  /// Votes for `gap` as the step's length, on behalf of a pointer that has recurred after that
  /// time. `weight` is how much of the pointer's memory was idle for most of the gap, in granules.
  /// That is the memory which a shorter step would mistake for cold.
  void vote(Time gap, double weight, Time now) {
    Votes& votes = votes_[class_of(gap)];
    if (has_lapsed(votes, now)) votes = {};
    if (weight >= votes.heaviest || now - votes.heaviest_at > gap) {
      votes.gap = gap;
      votes.heaviest = weight;
      votes.heaviest_at = now;
    }
    votes.weight *= static_cast<double>(gap) / static_cast<double>(gap + now - votes.time);
    votes.weight += weight;
    votes.time = now;
  }

  /// Returns the estimated step: the longest gap whose recent votes weigh at least `least_weight`,
  /// or 0 if there is none.
  Time length(double least_weight, Time now) const {
    for (auto each = votes_.rbegin(); each != votes_.rend(); ++each) {
      if (each->second.weight >= least_weight && !has_lapsed(each->second, now)) {
        return each->second.gap;
      }
    }
    return 0;
  }

 private:
  static constexpr unsigned table_bits = 17;

  struct Seen {
    Time time = 0;
    std::uint32_t longest_gap = 0;
    std::uint16_t check = 0;  ///< More bits of the signature, to detect collisions.
    std::uint8_t times = 0;
  };

  /// The votes for one class of gaps, which are equal to within about a tenth. `gap` is the exact
  /// gap of the heaviest recent vote.
  struct Votes {
    Time gap = 0;
    Time time = 0;
    Time heaviest_at = 0;
    double heaviest = 0;
    double weight = 0;
  };

  /// Returns the gap with all but its four most significant bits cleared.
  static Time class_of(Time gap) { return gap & ~(std::bit_floor(gap | 8) / 8 - 1); }
  static bool has_lapsed(const Votes& votes, Time now) { return now - votes.time > 2 * votes.gap; }

  std::vector<Seen> seen_;
  std::map<Time, Votes> votes_;
};

}  // namespace spillway
