#include "pools/stats/growth.h"

namespace spillway {
namespace {

using Verdict = Growth::Verdict;

/// Loading rarely takes so long, so a steady rise that has is a leak whatever it keeps.
constexpr std::chrono::minutes longest_loading{5};

/// Less is a list of losses or the like, which does no harm.
constexpr size_t smallest_leak = MiB;

/// With fewer, the parts of the run hold too little to compare.
constexpr std::uint64_t fewest_allocations = 32;

/// A first pass through a model keeps something at many sites, and a leak mostly at one or two.
constexpr size_t most_sites_of_a_fast_leak = 4;

size_t gained(const SiteUsage& sum) noexcept {
  return saturating_sub(sum.lows.back().bytes, sum.lows.front().bytes);
}

/// The time that the stretch between two shares of the run's allocations took.
Sample::Clock::duration time_between(std::span<const Sample> timeline, double from, double to) {
  const auto at = [&](double share) {
    const auto made = share * static_cast<double>(timeline.back().allocations);
    return std::ranges::lower_bound(timeline, static_cast<std::uint64_t>(made), {},
                                    &Sample::allocations)
        ->end;
  };
  return at(to) - at(from);
}

/// Whether the last half of the run has needed hardly more than the first.
bool has_level_peaks(std::span<const Sample> timeline) {
  std::array<size_t, 2> peaks{};
  for (const Sample& sample : timeline) {
    size_t& peak = peaks[sample.allocations > timeline.back().allocations / 2 ? 1 : 0];
    peak = std::max(peak, sample.bytes_in_use.peak);
  }
  return peaks[1] < peaks[0] + smallest_leak;
}

Growth judge_sites(std::span<const SiteUsage> sites, std::span<const Sample> timeline) {
  const std::uint64_t allocations = timeline.empty() ? 0 : timeline.back().allocations;
  if (allocations < fewest_allocations) return {};
  if (sites.empty()) return {has_level_peaks(timeline) ? Verdict::level : Verdict::too_short};
  SiteUsage all;
  SiteUsage growing;
  size_t growing_sites = 0;
  const SiteUsage* worst = nullptr;
  for (const SiteUsage& site : sites) {
    all += site;
    if (bytes_grown(site) == 0) continue;
    growing += site;
    ++growing_sites;
    if (worst == nullptr || bytes_grown(site) > bytes_grown(*worst)) worst = &site;
  }
  // One site may only be taking over from another.
  if (worst == nullptr || gained(growing) < smallest_leak || 2 * gained(all) < gained(growing))
    return {gained(all) < smallest_leak ? Verdict::level : Verdict::too_short};
  size_t rises = 0;
  for (size_t part = 1; part < growing.lows.size(); ++part) {
    rises += growing.lows[part].bytes > growing.lows[part - 1].bytes ? 1 : 0;
  }
  if (rises < 3) return {};

  const size_t kept = saturating_sub(growing.lows.back().blocks, growing.lows.front().blocks);
  const std::uint64_t made = allocations / 2;
  const bool is_at_few_sites = worst->site != no_site && growing_sites <= most_sites_of_a_fast_leak;
  const bool is_leak = kept <= made / 8 || (is_at_few_sites && kept <= made * 2 / 3) ||
                       time_between(timeline, 3.0 / 8, 7.0 / 8) >= longest_loading;
  return {is_leak ? Verdict::leak : Verdict::growing, gained(growing), worst->site};
}

}  // namespace

size_t bytes_grown(const SiteUsage& site) noexcept {
  return std::ranges::is_sorted(site.lows, {}, &Low::bytes)
             ? site.lows.back().bytes - site.lows.front().bytes
             : 0;
}

Growth judge_growth(std::span<const SiteUsage> sites, std::span<const Sample> timeline) {
  const Rise rise = steady_rise(timeline);
  Growth growth = judge_sites(sites, timeline);
  if (rise.leaked() >= smallest_leak && growth.verdict != Verdict::leak) {
    growth = {Verdict::leak, rise.bytes, growth.site};
  } else if (sites.empty() && rise.bytes >= smallest_leak) {
    growth = {Verdict::growing, rise.bytes};
  }
  return growth;
}

/// The run is cut into parts of equally many allocations. The first is the program's start.
Rise steady_rise(std::span<const Sample> timeline) {
  constexpr size_t count = 8;
  constexpr size_t fewest_rises = 4;
  if (timeline.empty() || timeline.back().allocations < 2 * count) return {};
  struct Part {
    size_t low = unlimited;
    const Sample* last = nullptr;
  };
  std::array<Part, count> parts{};
  for (const Sample& sample : timeline) {
    Part& part = parts[saturating_sub(sample.allocations, 1) * count / timeline.back().allocations];
    part = {std::min(part.low, sample.bytes_in_use_low), &sample};
  }
  size_t first = count - 1;
  while (first > 1 && parts[first].last != nullptr && parts[first - 1].low < parts[first].low)
    --first;
  if (count - 1 - first < fewest_rises) return {};

  // A part's low is at its start, so the rise ends where the last part begins.
  const Sample& from = parts[first - 1].last != nullptr ? *parts[first - 1].last : timeline.front();
  const Sample& to = *parts[count - 2].last;
  const size_t bytes = parts.back().low - parts[first].low;
  const size_t allocated = std::max(to.bytes_allocated - from.bytes_allocated, bytes);
  return {bytes,
          static_cast<unsigned>(100 * static_cast<double>(bytes) / static_cast<double>(allocated)),
          bytes <= allocated / 8 || to.end - from.end >= longest_loading};
}

}  // namespace spillway
