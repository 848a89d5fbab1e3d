#include "pools/residency/shares.h"

#include <algorithm>
#include <vector>

#include "pools/residency/unexplained_fall.h"

namespace spillway {
namespace {

/// A job gets at least `least` bytes, and has no use for more than `most`.
struct Range {
  size_t least = 0;
  size_t most = 0;
};

size_t demand_of(const ShareFigures& job) {
  return std::max(job.is_busy ? job.wanted : job.held, job.fixed);
}

/// Returns the highest equal part at which the jobs fit in `bytes`, if each job's part is then cut
/// or raised to its range.
size_t fair_level(std::span<const Range> jobs, size_t bytes) {
  size_t low = 0;
  for (size_t high = bytes; low < high;) {
    const size_t level = high - (high - low) / 2;
    size_t sum = 0;
    for (const Range& job : jobs) sum += std::clamp(level, job.least, job.most);
    if (sum <= bytes) {
      low = level;
    } else {
      high = level - 1;
    }
  }
  return low;
}

size_t share_of_idle_job(std::span<const ShareFigures> jobs, size_t own, SharedRoom room) {
  std::vector<Range> idle;
  size_t left = saturating_sub(room.total, room.headroom);
  for (const ShareFigures& job : jobs) {
    if (job.is_busy) {
      left = saturating_sub(left, demand_of(job));
    } else {
      idle.push_back({job.fixed, demand_of(job)});
    }
  }
  return std::clamp(fair_level(idle, left), jobs[own].fixed, demand_of(jobs[own]));
}

}  // namespace

size_t entitlement_of(std::span<const ShareFigures> jobs, size_t own, SharedRoom room) {
  std::vector<Range> ranges;
  for (const ShareFigures& job : jobs) {
    ranges.push_back({job.fixed, job.is_busy ? demand_of(job) : job.fixed});
  }
  ranges[own].most = unlimited;
  return std::max(fair_level(ranges, saturating_sub(room.total, room.headroom)), jobs[own].fixed);
}

size_t share_of(std::span<const ShareFigures> jobs, size_t own, SharedRoom room) {
  size_t demand = 0;
  size_t held = 0;
  bool is_another_busy = false;
  bool is_another_short = false;
  for (size_t at = 0; at < jobs.size(); ++at) {
    demand += demand_of(jobs[at]);
    held += jobs[at].held;
    is_another_busy |= at != own && jobs[at].is_busy;
    is_another_short |= at != own && jobs[at].is_busy && jobs[at].wanted > jobs[at].held;
  }
  // Two jobs can take the same room at the same moment. Neither then knows that it is short, as the
  // driver has evicted pages without a word.
  const bool must_yield = (is_another_short && demand > room.total) || held > room.total;
  const ShareFigures& job = jobs[own];
  if (job.is_busy) return must_yield ? entitlement_of(jobs, own, room) : unlimited;
  if (must_yield) return share_of_idle_job(jobs, own, room);
  // An idle job doesn't bring its memory back into room that a busy one has left for a moment.
  return is_another_busy && job.wanted > job.held ? job.held : unlimited;
}

void UnsharedEstimate::restart(size_t guess, const Reading& reading) noexcept {
  bytes_ = std::clamp(guess, reading.least(), saturating_sub(reading.used, reading.held));
  last_ = reading;
}

void UnsharedEstimate::update(const Reading& reading, size_t noise) noexcept {
  // Leftovers can hide a program's exit from the bounds, but not from the driver's figure.
  const size_t fall = unexplained_fall(last_, reading, reading.demoted);
  if (fall > noise) bytes_ = saturating_sub(bytes_, fall);
  bytes_ = std::clamp(bytes_, std::min(reading.least(), last_.least()),
                      std::max(reading.most(), last_.most()));
  last_ = reading;
}

}  // namespace spillway
