#include "interpose/announcer.h"

#include "report/log.h"
#include "report/text.h"

namespace spillway {

void Announcer::announce(const Outcome& outcome, size_t bytes, SiteId site) noexcept {
  log(LogLevel::debug, "device %d: %zu bytes not cached: status %d, address 0x%lx, %zu on the host",
      device_, bytes, static_cast<int>(outcome.status), outcome.address, outcome.host_bytes);
  const Shortage shortage{bytes, outcome.lacking, outcome.host_bytes, has_stacks()};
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
    } else if (outcome.status == Status::out_of_memory) {
      announce_refusal(shortage, site, outcome.why_not_spilled);
    } else if (outcome.host_bytes > 0 && !has_spilled_.exchange(true)) {
      announce_first_spill(shortage, site);
    }
  } catch (const std::exception&) {
    // The request's own answer matters more than the message.
  }
}

void Announcer::announce_first_spill(const Shortage& shortage, SiteId site) {
  const DeviceUsage usage = allocator_.usage();
  Event spill = event("spill", shortage.request, site,
                      "device " + std::to_string(device_) + " is full (" + state(usage) +
                          "), so a request for " + readable_size(shortage.request) + " spills to " +
                          tiers_.expected_name() + " memory on the host" + note_on_stranding(0));
  spill.diagnosis = diagnose(shortage, usage, options_);
  publish(spill, Reason::spill,
          "; work on spilled memory can be many times slower; SPILLWAY_SPILL=off refuses instead");
}

void Announcer::announce_refusal(const Shortage& shortage, SiteId site,
                                 const std::string& why_not_spilled) {
  const std::string what =
      "a request for " + readable_size(shortage.request) + " can't spill: " + why_not_spilled;
  const std::string full = "device " + std::to_string(device_) + " is out of memory";
  std::unique_lock locked(quota_mutex_);
  const bool explained = quota_.admits(reporter_.process().seconds());
  locked.unlock();
  if (!explained)
    return reporter_.record(event("refusal", shortage.request, site, full + ", and " + what));

  const DeviceUsage usage = allocator_.usage();
  Event refusal =
      event("oom", shortage.request, site,
            full + " (" + state(usage) + "), and " + what + note_on_stranding(shortage.request));
  refusal.diagnosis = diagnose(shortage, usage, options_);
  publish(refusal, Reason::oom);
}

void Announcer::announce_failed_call(const std::string& message, size_t bytes, bool observed) {
  const DeviceUsage usage = allocator_.usage();
  // A call that doesn't say how much it wanted is believed if the device is nearly full.
  const size_t wanted = bytes > 0
                            ? round_up(std::min(bytes, sizing::largest_request), sizing::granule)
                            : usage.bytes_total / 20;
  const Shortage shortage{bytes, observed ? left_after(wanted, usage.bytes_free) : 0, 0,
                          has_stacks()};
  AllocatorOptions options = options_;
  options.limit = unlimited;  // Neither it nor the headroom holds such a call back.
  options.headroom = 0;
  Event failure = event(
      "oom", bytes, reporter_.call_sites().here(),
      message + (shortage.lacking > 0 ? note_on_stranding(std::max(bytes, sizing::granule)) : ""));
  failure.diagnosis = diagnose(shortage, usage, options);
  publish(failure, Reason::oom);
}

const char* Announcer::note_on_stranding(size_t unserved_bytes) {
  return allocator_.is_short_only_by_stranding(unserved_bytes)
             ? "; it would have fitted but for space stranded around live blocks, which "
               "SPILLWAY_POOL=off avoids"
             : "";
}

Event Announcer::event(const char* kind, size_t bytes, SiteId site, std::string message) {
  return {.kind = kind,
          .device = device_,
          .bytes = bytes,
          .message = std::move(message),
          .stack = reporter_.call_sites().stack_of(site)};
}

void Announcer::publish(const Event& event, Reason reason, const char* more) {
  reporter_.record(event);
  const std::string report = reporter_.write(reason);
  log(LogLevel::warn, "%s%s%s%s", event.message.c_str(), more, report.empty() ? "" : "; see ",
      report.c_str());
  for (const std::string& line : event.diagnosis.lines) log(LogLevel::warn, "  %s", line.c_str());
}

std::string Announcer::state(const DeviceUsage& usage) const {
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
