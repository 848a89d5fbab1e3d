#include "pools/stats/site_stats.h"

#include <utility>

namespace spillway {

static PeriodUsage start_of_period(const SiteUsage& usage) noexcept {
  return {usage.bytes_in_use.now, usage.number_allocs, usage.bytes_in_use.now};
}

SiteStats::SiteStats(Gauge bytes_in_use, std::uint64_t allocations)
    : total_(bytes_in_use), allocations_(allocations) {
  add_entry(no_site);
  SiteUsage& earlier = entries_[no_site]->usage;
  earlier.bytes_in_use = bytes_in_use;
  earlier.bytes_at_peak = earlier.near_peak.bytes = bytes_in_use.peak;
  earlier.periods.front() = start_of_period(earlier);
}

void SiteStats::add_entry(SiteId site) {
  if (site >= entries_.size()) entries_.resize(size_t{site} + 1);
  entries_[site] = std::make_unique<Entry>();
}

/// Samples a site's figures for the moments that have passed since it was last sampled. Visiting
/// every site at each new peak would be slow. But a site that hasn't changed since a moment still
/// holds what it held then, so it is enough to sample the site just before its next change.
void SiteStats::note_new_moments(Entry& entry) const noexcept {
  SiteUsage& usage = entry.usage;
  const size_t bytes = usage.bytes_in_use.now;
  if (entry.noted.peak != moments_.peak) usage.bytes_at_peak = bytes;
  if (entry.noted.period_peak != moments_.period_peak) usage.periods[open_].bytes_at_peak = bytes;
  if (entry.noted.near_peak != moments_.near_peak) {
    const auto since = [this](std::uint64_t allocation) {
      return allocation == 0 ? 0 : moments_.near_peak - allocation + 1;
    };
    usage.near_peak = {bytes, usage.number_allocs, entry.climb.rises, since(entry.climb.start),
                       since(entry.request_before_last)};
  }
  entry.noted = moments_;
}

void SiteStats::allocated(SiteId site, size_t bytes) noexcept {
  Entry& entry = *entries_[site];
  note_moments(entry);
  SiteUsage& usage = entry.usage;
  ++allocations_;
  ++usage.requests;
  ++usage.number_allocs;
  usage.bytes_in_use.add(bytes);
  entry.request_before_last = std::exchange(usage.last_request, allocations_);
  if (Climb& climb = entry.climb; usage.bytes_in_use.now > climb.top) {
    if (climb.rises++ == 0) climb.start = allocations_;
    climb.top = usage.bytes_in_use.now;
  }

  total_.add(bytes);
  if (total_.now == total_.peak) moments_.peak = allocations_;
  if (total_.now >= total_.peak - total_.peak / 100)
    moments_.any = moments_.near_peak = allocations_;
  if (Period& period = periods_[open_]; total_.now >= period.bytes_peak) {
    period.bytes_peak = total_.now;
    moments_.any = moments_.period_peak = allocations_;
  }
  if (--left_in_period_ == 0) end_period();
}

void SiteStats::freed(SiteId site, size_t bytes) noexcept {
  Entry& entry = *entries_[site];
  note_moments(entry);
  SiteUsage& usage = entry.usage;
  // Blocks from before counting began are not in `number_allocs`, so it must not wrap around.
  usage.number_allocs = saturating_sub(usage.number_allocs, 1);
  usage.bytes_in_use.subtract(bytes);
  total_.subtract(bytes);

  const size_t now = usage.bytes_in_use.now;
  if (Climb& climb = entry.climb; now <= climb.base + (climb.top - climb.base) / 4) {
    climb = {now, now};
  }
  PeriodUsage& period = usage.periods[open_];
  period.bytes_low = std::min(period.bytes_low, now);
  period.blocks_low = std::min(period.blocks_low, usage.number_allocs);
  const auto is_running = is_interpreter_running.load(std::memory_order_relaxed);
  const bool has_ended = is_running != nullptr && is_running() == 0;
  entry.freed_after_the_end = has_ended ? entry.freed_after_the_end + bytes : 0;
}

/// This visits every site, but periods double in length as the run grows, so it runs only sixteen
/// times for each doubling of the number of allocations.
[[gnu::noinline]] void SiteStats::end_period() noexcept {
  periods_[open_].allocations = allocations_;
  periods_[open_].end = Sample::Clock::now();
  for (const auto& entry : entries_) {
    if (entry != nullptr) note_moments(*entry);
  }
  if (++open_ == most_periods) merge_periods();
  periods_[open_] = {.bytes_peak = total_.now};
  for (const auto& entry : entries_) {
    if (entry != nullptr) entry->usage.periods[open_] = start_of_period(entry->usage);
  }
  left_in_period_ = period_length_;
}

/// Merges neighbouring periods in pairs, which halves their number and doubles their length.
void SiteStats::merge_periods() noexcept {
  open_ /= 2;
  period_length_ *= 2;
  for (size_t at = 0; at < open_; ++at) {
    const size_t first = 2 * at;
    const size_t second = first + 1;
    const size_t fuller = periods_[first].bytes_peak > periods_[second].bytes_peak ? first : second;
    for (const auto& entry : entries_) {
      if (entry == nullptr) continue;
      auto& held = entry->usage.periods;
      held[at] = {std::min(held[first].bytes_low, held[second].bytes_low),
                  std::min(held[first].blocks_low, held[second].blocks_low),
                  held[fuller].bytes_at_peak};
    }
    periods_[at] = {periods_[second].allocations, periods_[fuller].bytes_peak,
                    periods_[second].end};
  }
}

void SiteStats::describe(std::vector<SiteUsage>& sites, std::vector<Period>& periods) {
  periods.assign(periods_.begin(), periods_.begin() + static_cast<long>(open_) + 1);
  periods.back().allocations = allocations_;
  periods.back().end = Sample::Clock::now();
  sites.reserve(entries_.size());
  for (size_t site = 0; site < entries_.size(); ++site) {
    Entry* entry = entries_[site].get();
    if (entry == nullptr || entry->usage.requests + entry->usage.bytes_in_use.peak == 0) continue;
    note_moments(*entry);
    SiteUsage& usage = sites.emplace_back(entry->usage);
    usage.site = static_cast<SiteId>(site);
    usage.bytes_kept = usage.bytes_in_use.now + usage.bytes_leaked + entry->freed_after_the_end;
  }
}

}  // namespace spillway
