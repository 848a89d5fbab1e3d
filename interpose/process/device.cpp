#include "interpose/process/device.h"

#include <array>

#include "interpose/backends/vmm_backend.h"
#include "interpose/sharing/other_processes.h"
#include "pools/heap/inspect.h"
#include "report/base/text.h"

namespace spillway {
namespace {

constinit std::atomic<Clock*> chosen_clock{nullptr};

/// Returns null without SPILLWAY_TRACE. `further_device` is the ordinal of any device but the first
/// that the process uses.
std::unique_ptr<TraceFile> open_trace(const Settings& settings, const Process& process,
                                      std::optional<int> further_device) {
  if (!settings.trace) return nullptr;
  return std::make_unique<TraceFile>(*settings.trace, process, further_device);
}

/// Returns the device's UUID as nvidia-smi prints it, or an empty string on an error.
std::string uuid_of(CUdevice device) {
  CUuuid uuid{};
  if (driver().cuDeviceGetUuid_v2(&uuid, device) != CUDA_SUCCESS) return {};
  std::string text = hexadecimal({uuid.bytes, sizeof uuid.bytes});
  for (const size_t at : {20, 16, 12, 8}) text.insert(at, 1, '-');
  return "GPU-" + text;
}

/// Returns why the device can't place memory by use, or an empty string if it can.
std::string obstacle_to_placing(CUdevice device, const Settings& settings) {
  if (driver().cuFuncGetParamInfo.address == nullptr) {
    return "this driver lacks cuFuncGetParamInfo, which was added in CUDA 12.4";
  }
  TierChoice tiers(device, settings.spill);
  if (tiers.expected() != nullptr && tiers.expected()->splits) return {};
  return tiers.expected() != nullptr
             ? "the device can spill only to pinned host memory, which can't move"
             : tiers.obstacles();
}

DeviceIdentity identify(CUdevice device) {
  const auto ask = [device](const auto& call) -> std::string {
    std::array<char, 256> text{};
    return call(text.data(), int{text.size() - 1}, device) == CUDA_SUCCESS ? text.data() : "";
  };
  return {device, ask(driver().cuDeviceGetName), uuid_of(device),
          ask(driver().cuDeviceGetPCIBusId)};
}

}  // namespace

void set_device_clock(Clock& clock) noexcept { chosen_clock = &clock; }

Device::Device(CUdevice ordinal, size_t total_bytes, const Settings& settings, Reporter& reporter,
               Device* next)
    : trace_(open_trace(settings, reporter.process(),
                        next != nullptr ? std::optional(ordinal) : std::nullopt)),
      metered_requests_(ordinal, trace_.get()),
      options_(choose_options(ordinal, total_bytes, settings)),
      reported_capacity_(settings, ordinal, total_bytes),
      program_pools_(ordinal),
      clock_(chosen_clock != nullptr ? *chosen_clock : real_clock_),
      tensors_(uses_.log),
      allocator_(options_, metered_requests_.sink(), &program_pools_, &uses_),
      identity_(identify(ordinal)),
      tiers_(ordinal, settings.spill, options_.limit != unlimited),
      managed_segments_(ordinal),
      host_handles_(ordinal, settings.spill),
      exchange_(
          identity_.uuid, total_bytes, [this] { return allocator_.share_figures(); }, alarm_),
      call_sites_(reporter.call_sites()),
      oom_reporter_(
          ordinal, allocator_, tensors_, tiers_, reporter,
          [this] { return find_other_processes(identity_.uuid, exchange_.demands_by_pid()); }),
      next_(next) {
  log(LogLevel::info, "device %d is %s with %s; spill tier: %s", ordinal, identity_.name.c_str(),
      readable_size(total_bytes).c_str(), tiers_.expected_name());
  const bool named = settings.spill != SpillChoice::automatic && settings.spill != SpillChoice::off;
  if (named && tiers_.expected() == nullptr) {
    log(LogLevel::warn,
        "device %d can't spill (%s); set SPILLWAY_SPILL=auto to use any kind of host memory that "
        "works",
        ordinal, tiers_.obstacles().c_str());
  }
}

AllocatorOptions Device::choose_options(CUdevice ordinal, size_t total_bytes,
                                        const Settings& settings) {
  AllocatorOptions options = settings.options_for(total_bytes);
  if (settings.placement == Placement::use) {
    if (const std::string why = obstacle_to_placing(ordinal, settings); why.empty()) {
      options.placement = Placement::use;
    } else if (settings.shares) {
      WARN_ONCE(
          "device %d can't move its memory (%s), so under SPILLWAY_SHARE=on this process gives "
          "only its cached memory to other processes",
          ordinal, why.c_str());
    } else {
      WARN_ONCE(
          "device %d can't use SPILLWAY_PLACEMENT=use (%s), so it falls back to "
          "SPILLWAY_PLACEMENT=order",
          ordinal, why.c_str());
    }
  } else if (settings.placement == Placement::automatic && options.pooling != Pooling::mapped &&
             options.pooling != Pooling::async && obstacle_to_placing(ordinal, settings).empty()) {
    options.placement = Placement::automatic;
  }
  std::string obstacle;
  if (options.placement == Placement::use &&
      (options.pooling == Pooling::mapped || options.pooling == Pooling::async)) {
    obstacle =
        settings.shares
            ? "that pool's memory can't move, and SPILLWAY_SHARE=on needs movable memory"
            : "that pool's memory can't move, and SPILLWAY_PLACEMENT=use needs movable memory";
  } else if (options.pooling == Pooling::mapped) {
    obstacle = VmmBackend::obstacle(ordinal);
  } else if (options.pooling == Pooling::async) {
    async_pool_ =
        AsyncPool::create(ordinal, settings.export_handle, options.release_threshold, obstacle);
  }
  if (!obstacle.empty()) {
    log(LogLevel::warn,
        "device %d can't use SPILLWAY_POOL=%s (%s), so it falls back to SPILLWAY_POOL=adaptive",
        ordinal, options.pooling == Pooling::async ? "async" : "mapped", obstacle.c_str());
    options.pooling = Pooling::adaptive;
  }
  return options;
}

void Device::set_limit(const std::optional<Size>& limit) {
  allocator_.set_limit(limit ? limit->of(options_.device_bytes) : unlimited);
  alarm_.ring();
}

void Device::start_sharing() {
  const std::string why_not =
      uuid().empty() ? "the driver reports no UUID for the device" : exchange_.join();
  if (why_not.empty()) return allocator_.join(exchange_);
  log(LogLevel::warn,
      "device %d can't use SPILLWAY_SHARE=on (%s), so this process won't give up memory for other "
      "processes",
      ordinal(), why_not.c_str());
}

DeviceSnapshot Device::snapshot(Detail detail, std::uint64_t wanted_account) {
  DeviceSnapshot snapshot{identity_, tiers_.expected_name(), allocator_.limit(),
                          allocator_.usage(wanted_account), tensors_.describe()};
  if (detail == Detail::full) snapshot.segments = map_fragmentation(allocator_.arena());
  if (snapshot.usage.bytes_spilled.peak > 0) snapshot.traffic = uses_.traffic();
  snapshot.would_use_help = snapshot.traffic && would_use_help(*snapshot.traffic);
  return snapshot;
}

bool Device::would_use_help(const Traffic& traffic) const noexcept {
  return placement() == Placement::automatic && traffic.on_host_when_settled >= 0.05 &&
         traffic.on_host_by_use <= traffic.on_host_when_settled / 2;
}

void Device::suggest_placement() {
  const Traffic traffic = uses_.traffic().value_or(Traffic{});
  if (!would_use_help(traffic)) return;
  log(LogLevel::warn,
      "an estimated %.0f%% of the bytes that device %d accessed were in host memory; `spillway run "
      "--placement use` (SPILLWAY_PLACEMENT=use) would lower that to about %.0f%%",
      100 * traffic.on_host, ordinal(), 100 * traffic.on_host_by_use);
}

}  // namespace spillway
