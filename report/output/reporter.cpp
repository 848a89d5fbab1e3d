#include "report/output/reporter.h"

#include <system_error>
#include <utility>

#include "report/base/files.h"
#include "report/base/log.h"
#include "report/output/history.h"
#include "report/output/report_file.h"
#include "report/output/report_path.h"
#include "report/stacks/given_names.h"

namespace spillway {
namespace {

/// No search may ever follow, so only the first few reports wait for one.
constexpr size_t most_reports_lacking_holders = 8;

/// Reads the names of the live threads' accounts again, because a program often names a thread only
/// after the thread has started work.
void update_names(std::vector<Account>& accounts) {
  for (Account& account : accounts) {
    if (account.ended || account.is_cuda_stream()) continue;
    if (std::string name = name_of_thread(account.thread_id); !name.empty())
      account.name = std::move(name);
  }
}

/// Sorts `sites` with the largest first, and sums any beyond `Reporter::most_sites` into the last
/// entry. A site's size is the greatest of what it holds or has leaked, what it held at the
/// device's peak, and its growth.
void rank_sites(std::vector<SiteUsage>& sites, std::span<const Period> periods) {
  std::vector<std::pair<std::tuple<bool, size_t, size_t>, const SiteUsage*>> ranked;
  for (const SiteUsage& site : sites) {
    const size_t most = std::max({site.bytes_in_use.now + site.bytes_leaked, site.bytes_at_peak,
                                  bytes_grown(site, periods)});
    ranked.push_back({{site.site != CallSites::other_sites, most, site.bytes_in_use.peak}, &site});
  }
  std::ranges::stable_sort(ranked, std::greater(), [](const auto& each) { return each.first; });
  std::vector<SiteUsage> kept;
  for (const auto& [weight, site] : ranked) {
    kept.push_back(*site);
    fold_the_rest(kept, Reporter::most_sites);
  }
  sites = std::move(kept);
}

}  // namespace

Reporter::Reporter(const std::optional<std::string>& pattern, std::optional<unsigned> stack_depth,
                   Describe describe)
    : describe_(std::move(describe)), call_sites_(stack_depth) {
  if (!pattern) return;
  path_ = report_path(*pattern, process_);
  keeps_earlier_runs_ = path_depends_on_pid(*pattern, process_);
}

void Reporter::record(Event event) {
  event.seconds = process_.seconds();
  const LockGuard locked(events_mutex_);
  events_.add(std::move(event));
}

bool Reporter::has_events() {
  const LockGuard locked(events_mutex_);
  return !events_.kept.empty();
}

void Reporter::add_holders(std::string json) {
  const Holders holders{std::move(json), process_.seconds()};
  const LockGuard writing(writing_);
  {
    const LockGuard locked(events_mutex_);
    holders_ = holders;
  }
  for (auto& [path, snapshot] : std::exchange(reports_lacking_holders_, {})) {
    snapshot.holders = holders;
    try {
      rewrite_report_file(path, to_json(snapshot), process_);
    } catch (const std::system_error& error) {
      log(LogLevel::info, "can't add the holders to %s: %s", path.c_str(), error.what());
    }
  }
}

Snapshot Reporter::snapshot(Reason reason, Detail detail, std::uint64_t account) {
  Snapshot snapshot{
      .reason = reason, .detail = detail, .wanted_account = account, .process = process_};
  describe_(snapshot);
  snapshot.time = Sample::Clock::now();
  snapshot.seconds = process_.seconds();
  const auto choose_sites = [&](auto& usage, std::vector<SiteUsage>& history) {
    if (detail == Detail::brief) return;
    for (SiteUsage& site : usage.sites) {
      if (site.site == no_site) site.site = CallSites::unrecorded;
    }
    history = heaviest_stacks(usage.sites, usage.periods, call_sites_);
    if (!call_sites_.is_recording()) usage.sites.clear();
    rank_sites(usage.sites, usage.periods);
    for (const std::vector<SiteUsage>* sites : {&usage.sites, &history}) {
      for (const SiteUsage& site : *sites) {
        snapshot.stacks[site.site] = call_sites_.stack_of(site.site);
      }
    }
  };
  for (DeviceSnapshot& device : snapshot.devices) {
    update_names(device.usage.accounts);
    choose_sites(device.usage, device.history);
    if (device.tensors) choose_sites(*device.tensors, device.history_of_tensors);
  }
  if (snapshot.pinned) choose_sites(*snapshot.pinned, snapshot.history_of_pinned);
  if (std::string why = call_sites_.why_no_python(); !why.empty()) {
    snapshot.notes.push_back(std::move(why));
  }
  if (const std::string why = call_sites_.walker.why_slow(); !why.empty()) {
    snapshot.notes.push_back("stacks were walked by the compiler's slower unwinder, as " + why);
  }
  const LockGuard locked(events_mutex_);
  snapshot.events = events_;
  snapshot.holders = holders_;
  return snapshot;
}

std::string Reporter::write(const Ending& ending) noexcept {
  const LockGuard locked(writing_);
  std::string path = write_file(ending.reason, ending.cause);
  finished_ |= !ending.can_fail;
  return path;
}

std::string Reporter::write_file(Reason reason, const char* ended_by) noexcept {
  const LockGuard locked(writing_);
  if (!path_ || finished_) return {};
  try {
    const unsigned number = reason == Reason::exit ? 0 : ++numbered_reports_;
    Snapshot taken = snapshot(reason);
    taken.ended_by = ended_by;
    std::string path =
        write_report_file(*path_, number, to_json(taken), process_, keeps_earlier_runs_);
    log(LogLevel::info, "wrote %s", path.c_str());
    if (reason == Reason::interval && !is_special_file(path)) rotate_interval_reports(path);
    if ((reason == Reason::spill || reason == Reason::oom) && !taken.holders &&
        !taken.frameworks.empty() && !is_special_file(path) &&
        reports_lacking_holders_.size() < most_reports_lacking_holders) {
      reports_lacking_holders_.emplace_back(path, std::move(taken));
    }
    return path;
  } catch (const std::exception& error) {
    if (!std::exchange(warned_, true)) {
      log(LogLevel::warn, "can't write the report %s: %s; SPILLWAY_REPORT sets another path",
          path_->c_str(), error.what());
    }
    return {};
  }
}

void Reporter::rotate_interval_reports(std::string interval_report) {
  interval_reports_.push_back(std::move(interval_report));
  if (interval_reports_.size() <= most_interval_reports) return;
  unlink(interval_reports_.front().c_str());
  interval_reports_.pop_front();
}

}  // namespace spillway
