// The figures that `spillway top` and `spillway metrics` read, in a page of shared memory.
//
// The page is a memfd, which a reader finds in /proc/PID/fd. So only the same user can read it, and
// it goes with the process however that ends. docs/reports.md gives its layout.
#pragma once

#include <functional>

#include "report/output/snapshot.h"

namespace spillway {

/// The background thread rewrites the page four times a second. `devices` may leave out all lists.
void publish_live_page(const Process& process,
                       std::function<std::vector<DeviceSnapshot>()> devices);

/// For a forked child, which would otherwise seem to be its parent.
void close_live_page() noexcept;

}  // namespace spillway
