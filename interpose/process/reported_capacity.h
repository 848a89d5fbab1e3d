// The size that `cuMemGetInfo` and `cuDeviceTotalMem` report for a device: its true size, cut to
// SPILLWAY_DEVICE_LIMIT, plus what SPILLWAY_OVERSUBSCRIBE adds.
#pragma once

#include "interpose/settings/settings.h"
#include "interpose/spill/host_memory.h"
#include "interpose/spill/tier_choice.h"
#include "pools/core/sizing.h"
#include "report/base/text.h"

namespace spillway {

struct ReportedCapacity {
  ReportedCapacity(const Settings& settings, CUdevice device, size_t true_bytes)
      : on_device(std::min(true_bytes, settings.options_for(true_bytes).limit)) {
    if (!settings.oversubscribe) return;
    const size_t wanted = settings.oversubscribe->of(on_device);
    if (wanted < on_device) {
      WARN_ONCE(
          "SPILLWAY_OVERSUBSCRIBE is ignored, as %s is less than the %s of device %d; it is the "
          "whole size, such as 150%%, and SPILLWAY_DEVICE_LIMIT makes a device smaller",
          readable_size(wanted).c_str(), readable_size(on_device).c_str(), device);
      return;
    }
    // The added size has to be backed by spills, so it is cut to the spill limit.
    TierChoice tiers(device, settings.spill);
    const size_t backed =
        tiers.expected() == nullptr
            ? 0
            : settings.spill_limit.of(HostMemory::read().total / ranks_on_this_host());
    on_host = round_down(std::min(wanted - on_device, backed), sizing::granule);
    if (backed >= wanted - on_device) return;
    WARN_ONCE("SPILLWAY_OVERSUBSCRIBE is cut from %s to %s, as %s", readable_size(wanted).c_str(),
              readable_size(total()).c_str(),
              tiers.expected() != nullptr
                  ? ("SPILLWAY_SPILL_LIMIT is " + readable_size(backed)).c_str()
                  : ("nothing can spill (" + tiers.obstacles() + ')').c_str());
  }

  size_t total() const noexcept { return on_device + on_host; }

  size_t on_device;    ///< The true size or the device limit, whichever is less.
  size_t on_host = 0;  ///< Added by oversubscription, in whole granules.
};

}  // namespace spillway
