#include "pools/stats/site_stats.h"

#include <utility>

namespace spillway {

static Low lower_of(Low one, Low other) noexcept {
  return {std::min(one.bytes, other.bytes), std::min(one.blocks, other.blocks)};
}

void SiteStats::grow_to(SiteId site) { entries_.resize(size_t{site} + 1); }

void SiteStats::allocated(SiteId site, size_t bytes, size_t device_peak) noexcept {
  SiteUsage& usage = entries_[site].updated(device_peak);
  ++usage.requests;
  ++usage.number_allocs;
  usage.bytes_in_use.add(bytes);
  if (--left_in_window_ == 0) end_window();
}

void SiteStats::freed(SiteId site, size_t bytes, size_t device_peak) noexcept {
  Entry& entry = entries_[site];
  SiteUsage& usage = entry.updated(device_peak);
  --usage.number_allocs;
  usage.bytes_in_use.subtract(bytes);
  entry.in_open_window = lower_of(entry.in_open_window, entry.now());
}

/// It visits every site, but only eight times for each doubling of the run.
[[gnu::noinline]] void SiteStats::end_window() noexcept {
  for (Entry& entry : entries_) {
    entry.in_window[windows_] = std::exchange(entry.in_open_window, entry.now());
  }
  if (++windows_ == most_windows) {
    windows_ /= 2;
    window_length_ *= 2;
    for (Entry& entry : entries_) {
      for (size_t at = 0; at < windows_; ++at) {
        entry.in_window[at] = lower_of(entry.in_window[2 * at], entry.in_window[2 * at + 1]);
      }
    }
  }
  left_in_window_ = window_length_;
}

Lows SiteStats::lows_of(const Entry& entry) const noexcept {
  constexpr size_t eighths = 8;
  Lows lows{};
  for (size_t part = 0; part < lows.size() && windows_ >= eighths; ++part) {
    const size_t eighth = eighths - lows.size() + part;
    lows[part] = {unlimited, unlimited};
    for (size_t at = eighth * windows_ / eighths; at < (eighth + 1) * windows_ / eighths; ++at) {
      lows[part] = lower_of(lows[part], entry.in_window[at]);
    }
  }
  return lows;
}

std::vector<SiteUsage> SiteStats::describe(size_t device_peak) {
  std::vector<SiteUsage> sites;
  sites.reserve(entries_.size());
  for (size_t site = 0; site < entries_.size(); ++site) {
    if (entries_[site].usage.requests == 0) continue;
    sites.push_back(entries_[site].updated(device_peak));
    sites.back().site = static_cast<SiteId>(site);
    sites.back().lows = lows_of(entries_[site]);
  }
  return sites;
}

}  // namespace spillway
