#include "interpose/process/oom_reporter.h"

#include "interpose/callers/test_meter.h"
#include "interpose/process/holder_search.h"
#include "interpose/process/library.h"
#include "report/base/log.h"
#include "report/base/text.h"

namespace spillway {

static std::string request_of(const OomEvent& oom, Call call) {
  return "a request for " + readable_size(oom.request) +
         (call == Call::plain ? "" : std::string(" by ") + name_of(call));
}

static std::string spills_to(std::string_view tier) {
  return " spills to host memory (" + std::string(tier == "sam" ? "system-allocated" : tier) + ')';
}

/// Whether the request has spilled, or has been refused for good and against its expectation.
static bool has_run_short(const Outcome& outcome, const AllocOptions& options) {
  const bool is_refused =
      outcome.status == Status::out_of_memory && !outcome.refused_first && !options.expects_refusal;
  return is_refused || outcome.host_bytes + outcome.demoted > 0;
}

SiteId OomReporter::start_stacks_if_short(const Outcome& outcome, AllocOptions& options) noexcept {
  if (options.site != no_site || !has_run_short(outcome, options)) return no_site;
  try {
    reporter_.call_sites().start_if_automatic();
    return options.site = reporter_.call_sites().here();
  } catch (const std::exception&) {
    return no_site;  // A failure to record the stack must not fail the request.
  }
}

void OomReporter::report(const Outcome& outcome, size_t bytes,
                         const AllocOptions& options) noexcept {
  log(LogLevel::debug,
      "device %d: a request for %zu bytes missed the cache: status %d, address 0x%lx, %zu bytes on "
      "the host",
      device_, bytes, static_cast<int>(outcome.status), outcome.address, outcome.host_bytes);
  const OomEvent oom{bytes, outcome.host_bytes};
  try {
    if (outcome.initial_shortfall > 0) {
      log(LogLevel::warn,
          "device %d has %s less room than SPILLWAY_INITIAL_POOL_SIZE asks for, so the initial "
          "pool is smaller",
          device_, readable_size(outcome.initial_shortfall).c_str());
    }
    if (outcome.refused_first) {
      log(LogLevel::info,
          "device %d is full, so a request for %s is refused until the caller has emptied its "
          "cache",
          device_, readable_size(bytes).c_str());
    } else if (outcome.status == Status::out_of_memory && options.expects_refusal) {
      log(LogLevel::info,
          "device %d is full, so a request for %s is refused, because nothing spills in a resident "
          "mode scope",
          device_, readable_size(bytes).c_str());
    } else if (outcome.status == Status::out_of_memory) {
      report_refusal(oom, options, outcome.why_not_spilled);
    } else if (outcome.host_bytes > 0 && !has_spilled_.exchange(true)) {
      const char* tier = options.call == Call::physical ? "pinned" : tiers_.expected_name();
      report_first_spill(oom, options.site, request_of(oom, options.call) + spills_to(tier));
      if (options.may_settle_for_less) {
        log(LogLevel::warn,
            "  the caller was growing its own memory arena, and might have retried with a smaller "
            "size after a refusal; run with SPILLWAY_SPILL=off to see whether the program fits "
            "that way");
      }
    }
    if (outcome.demoted > 0 && !has_spilled_.exchange(true)) {
      report_first_demotion({bytes, outcome.demoted}, options.site, request_of(oom, options.call));
    }
    if (has_run_short(outcome, options)) {
      if (TestMeter* meter = TestMeter::in_use())
        meter->note_spilled(bytes_spilled_by_all_devices());
      search_for_holders_if_due();
    }
  } catch (const std::exception&) {
    // A failure to report must not change the request's result.
  }
}

void OomReporter::report_room_made_for(const char* call) {
  const size_t demoted = allocator_.totals().bytes_spilled.now;
  if (demoted == 0 || has_spilled_.exchange(true)) return;
  reporter_.call_sites().start_if_automatic();
  report_first_demotion({0, demoted}, reporter_.call_sites().here(), call);
}

void OomReporter::report_yield(size_t bytes, size_t share) {
  if (has_yielded_.exchange(true)) return;
  const DeviceUsage usage = allocator_.usage();
  Event yield =
      event("spill", 0, no_site,
            "device " + std::to_string(device_) + " is shared, so " + readable_size(bytes) +
                " has moved to host memory to make room for a busy process");
  // The neighbours have yet to fill the room, which is theirs all the same.
  Shortage shortage = Shortage::of({}, usage, tensors_.describe(), allocator_.options());
  shortage.outside = std::max(shortage.outside, saturating_sub(usage.bytes_total, share));
  add_figures(yield, shortage, unlimited);
  reporter_.record(yield);
  log(LogLevel::warn, "%s", yield.message.c_str());
}

void OomReporter::report_lowered_limit(size_t bytes) {
  reporter_.call_sites().start_if_automatic();
  Event spill = event("spill", 0, no_site,
                      "the limit of device " + std::to_string(device_) + " is now " +
                          readable_size(allocator_.limit()) + ", so " + readable_size(bytes) +
                          " has moved to host memory");
  add_figures(spill,
              Shortage::of({}, allocator_.usage(), tensors_.describe(), allocator_.options()),
              unlimited);
  reporter_.record(spill);
  log(LogLevel::warn, "%s", spill.message.c_str());
}

void OomReporter::report_first_demotion(const OomEvent& oom, SiteId site,
                                        const std::string& purpose) {
  report_first_spill(oom, site,
                     readable_size(oom.spilled) +
                         " of other memory spills to the host, to make room for " + purpose);
}

void OomReporter::report_first_spill(const OomEvent& oom, SiteId site, const std::string& what) {
  const DeviceUsage usage = allocator_.usage();
  const std::string full = "device " + std::to_string(device_) + " is full";
  const std::string so = ", so " + what;
  Event spill = event("spill", oom.request, site, full + " (" + state(usage) + ')' + so);
  add_figures(spill, Shortage::of(oom, usage, tensors_.describe(), allocator_.options()), 0);
  reporter_.record(spill);
  const std::string report = reporter_.write(Reason::spill);

  const std::string fact = spill.shortage->fits_without_pools
                               ? "SPILLWAY_POOL=off would have avoided this particular spill"
                               : readable_size(spill.shortage->live) + " was live";
  log(LogLevel::warn, "%s%s", full.c_str(), so.c_str());
  log(LogLevel::warn,
      "  work on that memory can be many times slower; SPILLWAY_SPILL=off refuses instead");
  if (report.empty()) return log(LogLevel::warn, "  %s", fact.c_str());
  log(LogLevel::warn, "  %s; next: spillway show %s", fact.c_str(), report.c_str());
}

void OomReporter::report_refusal(const OomEvent& oom, const AllocOptions& options,
                                 const std::string& why_not_spilled) {
  const SiteId site = options.site;
  const std::string what = request_of(oom, options.call) + " can't spill: " + why_not_spilled;
  const std::string full = "device " + std::to_string(device_) + " is out of memory";
  // Beyond the quota, a refusal is only recorded as an event, with no message and no report file.
  if (const LockGuard locked(quota_mutex_); !quota_.admits(reporter_.process().seconds()))
    return reporter_.record(event("refusal", oom.request, site, full + ", and " + what));

  const DeviceUsage usage = allocator_.usage();
  Event refusal = event("oom", oom.request, site, full + " (" + state(usage) + "), and " + what);
  add_figures(refusal, Shortage::of(oom, usage, tensors_.describe(), allocator_.options()),
              oom.request);
  publish_failure(refusal);
}

void OomReporter::report_failed_call(const std::string& message, bool observed) {
  reporter_.call_sites().start_if_automatic();
  const DeviceUsage usage = allocator_.usage();
  AllocatorOptions options = allocator_.options();
  options.limit = unlimited;  // The limit and the headroom don't apply to such a call.
  options.headroom = 0;
  Event failure = event("oom", 0, reporter_.call_sites().here(), message);
  // The call doesn't say how much memory it wanted. So gaps in the pools are blamed only if the
  // device is nearly full, and the call is then taken to have wanted one granule.
  const bool is_full = observed && usage.bytes_free < usage.bytes_total / 20;
  add_figures(failure, Shortage::of({}, usage, tensors_.describe(), options),
              is_full ? sizing::granule : unlimited);
  publish_failure(failure);
}

void OomReporter::add_figures(Event& event, Shortage shortage, size_t unserved_bytes) {
  shortage.fits_without_pools = allocator_.is_short_only_by_stranding(unserved_bytes);
  if (shortage.fits_without_pools) {
    event.message +=
        "; it would have fitted without the free space that is stranded between live blocks, and "
        "SPILLWAY_POOL=off would have avoided those gaps";
  }
  event.shortage = shortage;
  // The search is slow, and less than this is most likely the process's own context.
  if (shortage.outside >= allocator_.options().device_bytes / 20)
    event.neighbours = find_neighbours_();
}

Event OomReporter::event(const char* kind, size_t bytes, SiteId site, std::string message) {
  return {.kind = kind,
          .device = device_,
          .bytes = bytes,
          .message = std::move(message),
          .stack = reporter_.call_sites().stack_of(site)};
}

void OomReporter::publish_failure(const Event& event) {
  reporter_.record(event);
  const std::string report = reporter_.write(Reason::oom);
  log(LogLevel::warn, "%s%s%s", event.message.c_str(), report.empty() ? "" : "; see ",
      report.c_str());
  log(LogLevel::warn, "  %s", event.shortage->in_words().c_str());
  if (!report.empty()) log(LogLevel::warn, "  next: spillway show %s", report.c_str());
}

std::string OomReporter::state(const DeviceUsage& usage) const {
  const AllocatorOptions options = allocator_.options();
  std::string text = readable_size(usage.bytes_reserved.now) + " of " +
                     readable_size(usage.bytes_total) + " held for the program";
  if (usage.bytes_native > 0) {
    text += ", " + readable_size(usage.bytes_native) + " in async, array or virtual memory";
  }
  if (usage.bytes_outside > 0) {
    text += ", " + readable_size(usage.bytes_outside) + " used outside Spillway's pools";
  }
  if (options.limit != unlimited) text += ", SPILLWAY_DEVICE_LIMIT " + readable_size(options.limit);
  if (options.headroom) text += ", SPILLWAY_HEADROOM " + readable_size(*options.headroom);
  return text;
}

}  // namespace spillway
