#include "interpose/device.h"

#include <array>

namespace spillway {
namespace {

/// Some programs probe for memory by asking until they are refused.
constexpr unsigned most_explained_refusals = 3;

std::unique_ptr<TraceFile> open_trace(const Settings& settings, const Process& process,
                                      std::optional<int> further_device) {
  if (!settings.trace) return nullptr;
  return std::make_unique<TraceFile>(*settings.trace, process, further_device);
}

AllocatorOptions with_journal(AllocatorOptions options, Journal* journal) {
  options.journal = journal;
  return options;
}

/// As nvidia-smi prints it.
std::string uuid_of(CUdevice device) {
  CUuuid uuid{};
  if (driver().cuDeviceGetUuid_v2(&uuid, device) != CUDA_SUCCESS) return {};
  constexpr std::string_view digits = "0123456789abcdef";
  std::string text = "GPU";
  for (size_t at = 0; at < sizeof uuid.bytes; ++at) {
    if (at == 0 || at == 4 || at == 6 || at == 8 || at == 10) text += '-';
    const auto byte = static_cast<unsigned char>(uuid.bytes[at]);
    text += {digits[byte / 16], digits[byte % 16]};
  }
  return text;
}

DeviceIdentity identify(CUdevice device) {
  const auto ask = [device](const auto& call) -> std::string {
    std::array<char, 256> text{};
    return call(text.data(), int{text.size() - 1}, device) == CUDA_SUCCESS ? text.data() : "";
  };
  return {device, ask(driver().cuDeviceGetName), uuid_of(device),
          ask(driver().cuDeviceGetPCIBusId)};
}

const char* name_of(const SpillTier* tier) { return tier != nullptr ? tier->name : "none"; }

}  // namespace

std::uint64_t new_stream_id() noexcept {
  static std::atomic<std::uint64_t> last{0};
  return ++last;
}

Device::Device(CUdevice ordinal, size_t total_bytes, const Settings& settings, Reporter& reporter,
               Device* next)
    : trace_(open_trace(settings, reporter.process(),
                        next != nullptr ? std::optional(ordinal) : std::nullopt)),
      options_(with_journal(settings.options_for(total_bytes), trace_.get())),
      allocator_(options_),
      identity_(identify(ordinal)),
      tiers_(ordinal, settings.spill),
      reporter_(reporter),
      next_(next) {
  log(LogLevel::info, "device %d is %s with %s; spill tier: %s", ordinal, identity_.name.c_str(),
      readable_size(total_bytes).c_str(), name_of(tiers_.expected()));
  const bool named = settings.spill != SpillChoice::automatic && settings.spill != SpillChoice::off;
  if (named && tiers_.expected() == nullptr) {
    log(LogLevel::warn, "device %d can't spill (%s); SPILLWAY_SPILL=auto takes any tier that works",
        ordinal, tiers_.obstacles().c_str());
  }
}

void Device::announce(const Outcome& outcome, size_t bytes) noexcept {
  log(LogLevel::debug, "device %d: %zu bytes not cached: status %d, address 0x%lx, %zu on the host",
      ordinal(), bytes, static_cast<int>(outcome.status), outcome.address, outcome.host_bytes);
  try {
    if (outcome.initial_shortfall > 0) {
      log(LogLevel::warn,
          "device %d lacks %s of the room for SPILLWAY_INITIAL_POOL_SIZE, so less is reserved",
          ordinal(), readable_size(outcome.initial_shortfall).c_str());
    }
    if (outcome.refused_first) {
      log(LogLevel::info,
          "device %d is full, so %s is refused until the caller has emptied its cache", ordinal(),
          readable_size(bytes).c_str());
    } else if (outcome.status == Status::out_of_memory) {
      if (refusals_++ < most_explained_refusals) announce_refusal(bytes, outcome.why_not_spilled);
    } else if (outcome.host_bytes > 0 && !has_spilled_.exchange(true)) {
      announce_first_spill(bytes);
    }
  } catch (const std::bad_alloc&) {
    // The request's own answer matters more than the message.
  }
}

void Device::announce_first_spill(size_t bytes) {
  const std::string message = "device " + std::to_string(ordinal()) + " is full (" + state() +
                              "), so a request for " + readable_size(bytes) + " spills to " +
                              name_of(tiers_.expected()) + " memory on the host";
  reporter_.record({.kind = "spill", .device = ordinal(), .bytes = bytes, .message = message});
  log(LogLevel::warn,
      "%s; work on spilled memory can be many times slower; SPILLWAY_SPILL=off refuses instead",
      message.c_str());
}

void Device::announce_refusal(size_t bytes, const std::string& why_not_spilled) {
  const std::string message = "device " + std::to_string(ordinal()) + " is out of memory (" +
                              state() + "), and a request for " + readable_size(bytes) +
                              " can't spill: " + why_not_spilled;
  reporter_.record({.kind = "oom", .device = ordinal(), .bytes = bytes, .message = message});
  const std::string report = reporter_.write(Reason::oom);
  log(LogLevel::warn, "%s%s%s", message.c_str(), report.empty() ? "" : "; see ", report.c_str());
}

std::string Device::state() {
  const DeviceUsage usage = allocator_.usage();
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

DeviceSnapshot Device::snapshot() {
  return {identity_, name_of(tiers_.expected()), allocator_.usage()};
}

}  // namespace spillway
