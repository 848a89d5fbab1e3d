// Finds how many launches make one step of a job, from how soon a kernel gets a pointer again.
//
// A step may take a millisecond or a minute. Heat that is measured over less than a whole one
// follows its phases, and would have memory moved to and fro.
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
  using Time = std::uint64_t;  ///< In launches, so that a pause takes none.

  /// A signature stands for one pointer in one parameter of one kernel. Returns how long ago it
  /// came last, if that may be a step. Else 0: one that came often before belongs to a resumed
  /// phase.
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

  /// For a pointer that has come again after `gap`. Its `weight` is how much memory it reaches that
  /// has lain idle for most of that time, which a shorter step would take for cold.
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

  /// The longest gap that still has `least_weight` behind it, or 0.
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
    std::uint16_t check = 0;
    std::uint8_t times = 0;
  };

  /// For gaps that are alike within about a tenth. The heaviest recent vote says which is meant.
  struct Votes {
    Time gap = 0;
    Time time = 0;
    Time heaviest_at = 0;
    double heaviest = 0;
    double weight = 0;
  };

  /// The gap with all but its four highest bits cleared.
  static Time class_of(Time gap) { return gap & ~(std::bit_floor(gap | 8) / 8 - 1); }
  static bool has_lapsed(const Votes& votes, Time now) { return now - votes.time > 2 * votes.gap; }

  std::vector<Seen> seen_;
  std::map<Time, Votes> votes_;
};

}  // namespace spillway
