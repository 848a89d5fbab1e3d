#include "interpose/device.h"

#include <array>

#include "interpose/backends/vmm_backend.h"
#include "pools/heap/inspect.h"
#include "report/base/text.h"

namespace spillway {
namespace {

std::unique_ptr<TraceFile> open_trace(const Settings& settings, const Process& process,
                                      std::optional<int> further_device) {
  if (!settings.trace) return nullptr;
  return std::make_unique<TraceFile>(*settings.trace, process, further_device);
}

/// As nvidia-smi prints it.
std::string uuid_of(CUdevice device) {
  CUuuid uuid{};
  if (driver().cuDeviceGetUuid_v2(&uuid, device) != CUDA_SUCCESS) return {};
  std::string text = hexadecimal({uuid.bytes, sizeof uuid.bytes});
  for (const size_t at : {20, 16, 12, 8}) text.insert(at, 1, '-');
  return "GPU-" + text;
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

Device::Device(CUdevice ordinal, size_t total_bytes, const Settings& settings, Reporter& reporter,
               Device* next)
    : trace_(open_trace(settings, reporter.process(),
                        next != nullptr ? std::optional(ordinal) : std::nullopt)),
      options_(choose_options(ordinal, total_bytes, settings)),
      told_size_(settings, ordinal, total_bytes),
      program_pools_(ordinal),
      allocator_(options_, trace_.get(), &program_pools_),
      identity_(identify(ordinal)),
      tiers_(ordinal, settings.spill),
      host_handles_(ordinal, settings.spill),
      call_sites_(reporter.call_sites()),
      oom_reporter_(ordinal, allocator_, options_, tiers_, reporter),
      next_(next) {
  log(LogLevel::info, "device %d is %s with %s; spill tier: %s", ordinal, identity_.name.c_str(),
      readable_size(total_bytes).c_str(), tiers_.expected_name());
  const bool named = settings.spill != SpillChoice::automatic && settings.spill != SpillChoice::off;
  if (named && tiers_.expected() == nullptr) {
    log(LogLevel::warn, "device %d can't spill (%s); SPILLWAY_SPILL=auto takes any tier that works",
        ordinal, tiers_.obstacles().c_str());
  }
}

AllocatorOptions Device::choose_options(CUdevice ordinal, size_t total_bytes,
                                        const Settings& settings) {
  AllocatorOptions options = settings.options_for(total_bytes);
  std::string obstacle;
  if (options.pooling == Pooling::mapped) obstacle = VmmBackend::obstacle(ordinal);
  if (options.pooling == Pooling::async) {
    async_pool_ =
        AsyncPool::create(ordinal, settings.export_handle, options.release_threshold, obstacle);
  }
  if (!obstacle.empty()) {
    log(LogLevel::warn, "device %d can't have SPILLWAY_POOL=%s (%s), so it uses adaptive", ordinal,
        options.pooling == Pooling::async ? "async" : "mapped", obstacle.c_str());
    options.pooling = Pooling::adaptive;
  }
  return options;
}

DeviceSnapshot Device::snapshot(Detail detail, std::uint64_t wanted_stream) {
  DeviceSnapshot snapshot{identity_, tiers_.expected_name(), allocator_.usage(wanted_stream)};
  if (detail == Detail::full) snapshot.segments = map_fragmentation(allocator_.arena());
  return snapshot;
}

}  // namespace spillway
