// Each device has a thread for the work that goes on between the program's requests: it releases
// idle segments, reads the log of uses, and moves memory. It makes every background call to the
// driver, so a driver that blocks holds up no report, no signal and no other device.
#pragma once

#include "interpose/process/device.h"
#include "interpose/spill/host_budget.h"

namespace spillway {

/// Must come after the driver has been initialised, so that at exit the thread stops before the
/// driver does. The thread refreshes `host_budget` each second, unless that is null.
void start_device_thread(Device& device, HostBudget* host_budget);

}  // namespace spillway
