// The size that `cuMemGetInfo` and `cuDeviceTotalMem` report for a device: its true size, cut to
// the device limit, plus what SPILLWAY_OVERSUBSCRIBE adds.
#pragma once

#include "interpose/settings/settings.h"
#include "interpose/spill/host_memory.h"
#include "interpose/spill/tier_choice.h"
#include "pools/core/sizing.h"
#include "report/base/text.h"

namespace spillway {

struct ReportedCapacity {
  /// `device` is empty if CUDA may not have started. Any tier is then assumed to work, and the
  /// warnings are left for when it has.
  ReportedCapacity(const Settings& settings, std::optional<CUdevice> device, size_t true_bytes)
      : true_bytes(true_bytes) {
    if (!settings.oversubscribe) return;
    const size_t on_device = total(settings.device_limit);
    const size_t wanted = settings.oversubscribe->of(on_device);
    if (wanted < on_device) {
      if (!device) return;
      WARN_ONCE(
          "SPILLWAY_OVERSUBSCRIBE is ignored, because %s is less than the %s of device %d; give "
          "the total size that the program should see, such as 150%%, or set SPILLWAY_DEVICE_LIMIT "
          "to make the device look smaller",
          readable_size(wanted).c_str(), readable_size(on_device).c_str(), *device);
      return;
    }
    // The added size has to be backed by spills, so it is cut to the spill limit.
    std::optional<TierChoice> tiers;
    if (device) tiers.emplace(*device, settings.spill);
    const bool can_spill =
        tiers ? tiers->expected() != nullptr : settings.spill != SpillChoice::off;
    const size_t backed =
        can_spill ? settings.spill_limit.of(HostMemory::read().total / ranks_on_this_host()) : 0;
    on_host = round_down(std::min(wanted - on_device, backed), sizing::granule);
    if (backed >= wanted - on_device || !tiers) return;
    WARN_ONCE("SPILLWAY_OVERSUBSCRIBE is reduced from %s to %s, because %s",
              readable_size(wanted).c_str(), readable_size(on_device + on_host).c_str(),
              can_spill ? ("SPILLWAY_SPILL_LIMIT is " + readable_size(backed)).c_str()
                        : ("nothing can spill (" + tiers->obstacles() + ')').c_str());
  }

  /// The limit may have changed since the start. What oversubscription adds stays the same.
  size_t total(const std::optional<Size>& limit) const noexcept {
    return std::min(true_bytes, limit ? limit->of(true_bytes) : unlimited) + on_host;
  }

  size_t true_bytes;
  size_t on_host = 0;  ///< Added by oversubscription, in whole granules.
};

}  // namespace spillway
