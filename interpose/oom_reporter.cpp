#include "interpose/oom_reporter.h"

#include "report/base/log.h"
#include "report/base/text.h"

namespace spillway {

static std::string request_of(const OomEvent& oom, Call call) {
  return "a request for " + readable_size(oom.request) +
         (call == Call::plain ? "" : std::string(" by ") + name_of(call));
}

void OomReporter::report(const Outcome& outcome, size_t bytes,
                         const AllocOptions& options) noexcept {
  log(LogLevel::debug, "device %d: %zu bytes not cached: status %d, address 0x%lx, %zu on the host",
      device_, bytes, static_cast<int>(outcome.status), outcome.address, outcome.host_bytes);
  const OomEvent oom{bytes, outcome.lacking, outcome.host_bytes, has_stacks()};
  try {
    if (outcome.initial_shortfall > 0) {
      log(LogLevel::warn,
          "device %d lacks %s of the room for SPILLWAY_INITIAL_POOL_SIZE, so less is reserved",
          device_, readable_size(outcome.initial_shortfall).c_str());
    }
    if (outcome.refused_first) {
      log(LogLevel::info,
          "device %d is full, so %s is refused until the caller has emptied its cache", device_,
          readable_size(bytes).c_str());
    } else if (outcome.status == Status::out_of_memory && options.is_probe) {
      log(LogLevel::info, "device %d is full, so %s is refused in a resident window", device_,
          readable_size(bytes).c_str());
    } else if (outcome.status == Status::out_of_memory) {
      report_refusal(oom, options, outcome.why_not_spilled);
    } else if (outcome.host_bytes > 0 && !has_spilled_.exchange(true)) {
      report_first_spill(oom, options);
    }
  } catch (const std::exception&) {
    // The request's own answer matters more than the message.
  }
}

void OomReporter::report_first_spill(const OomEvent& oom, const AllocOptions& options) {
  const char* tier = options.call == Call::physical ? "pinned" : tiers_.expected_name();
  const DeviceUsage usage = allocator_.usage();
  Event spill = event("spill", oom.request, options.site,
                      "device " + std::to_string(device_) + " is full (" + state(usage) + "), so " +
                          request_of(oom, options.call) + " spills to " + tier +
                          " memory on the host" + note_on_stranding(0));
  spill.diagnosis = diagnose(oom, usage, options_);
  publish(spill, Reason::spill,
          "; work on spilled memory can be many times slower, and a search for the largest size "
          "that fits takes a spill for success; SPILLWAY_SPILL=off refuses instead, as does a "
          "resident window");
}

void OomReporter::report_refusal(const OomEvent& oom, const AllocOptions& options,
                                 const std::string& why_not_spilled) {
  const SiteId site = options.site;
  const std::string what = request_of(oom, options.call) + " can't spill: " + why_not_spilled;
  const std::string full = "device " + std::to_string(device_) + " is out of memory";
  if (const LockGuard locked(quota_mutex_); !quota_.admits(reporter_.process().seconds()))
    return reporter_.record(event("refusal", oom.request, site, full + ", and " + what));

  const DeviceUsage usage = allocator_.usage();
  Event refusal =
      event("oom", oom.request, site,
            full + " (" + state(usage) + "), and " + what + note_on_stranding(oom.request));
  refusal.diagnosis = diagnose(oom, usage, options_);
  publish(refusal, Reason::oom);
}

void OomReporter::report_failed_call(const std::string& message, bool observed) {
  const DeviceUsage usage = allocator_.usage();
  // It doesn't say how much it wanted, and is believed if the device is nearly full.
  const size_t lacking = observed ? saturating_sub(usage.bytes_total / 20, usage.bytes_free) : 0;
  const OomEvent oom{0, lacking, 0, has_stacks()};
  AllocatorOptions options = options_;
  options.limit = unlimited;  // Neither it nor the headroom holds such a call back.
  options.headroom = 0;
  Event failure = event("oom", 0, reporter_.call_sites().here(),
                        message + (oom.lacking > 0 ? note_on_stranding(sizing::granule) : ""));
  failure.diagnosis = diagnose(oom, usage, options);
  publish(failure, Reason::oom);
}

const char* OomReporter::note_on_stranding(size_t unserved_bytes) {
  return allocator_.is_short_only_by_stranding(unserved_bytes)
             ? "; it would have fitted but for space stranded around live blocks, which "
               "SPILLWAY_POOL=off avoids"
             : "";
}

Event OomReporter::event(const char* kind, size_t bytes, SiteId site, std::string message) {
  return {.kind = kind,
          .device = device_,
          .bytes = bytes,
          .message = std::move(message),
          .stack = reporter_.call_sites().stack_of(site)};
}

void OomReporter::publish(const Event& event, Reason reason, const char* more) {
  reporter_.record(event);
  const std::string report = reporter_.write(reason);
  log(LogLevel::warn, "%s%s%s%s", event.message.c_str(), more, report.empty() ? "" : "; see ",
      report.c_str());
  for (const std::string& line : event.diagnosis.lines) log(LogLevel::warn, "  %s", line.c_str());
}

std::string OomReporter::state(const DeviceUsage& usage) const {
  std::string text =
      readable_size(usage.bytes_reserved.now) + " of " + readable_size(usage.bytes_total) + " held";
  if (usage.bytes_native > 0) {
    text += ", " + readable_size(usage.bytes_native) + " in async, array or virtual memory";
  }
  if (usage.bytes_outside > 0) text += ", " + readable_size(usage.bytes_outside) + " used outside";
  if (options_.limit != unlimited)
    text += ", SPILLWAY_DEVICE_LIMIT " + readable_size(options_.limit);
  if (options_.headroom) text += ", SPILLWAY_HEADROOM " + readable_size(*options_.headroom);
  return text;
}

}  // namespace spillway
