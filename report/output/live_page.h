// The live page: shared memory in which the process publishes its current figures for `spillway
// top` and `spillway metrics`.
//
// The page is a memfd, which a reader opens through /proc/PID/fd. So other users can't read it, and
// it disappears with the process, however the process ends. docs/reports.md gives the layout.
#pragma once

#include <functional>

#include "report/output/snapshot.h"

namespace spillway {

/// Creates the page, and has the report thread update it four times a second. Each update calls
/// `devices`, which need only fill in the totals, and not lists such as sites or accounts.
/// `process` must never be destroyed.
void publish_live_page(const Process& process,
                       std::function<std::vector<DeviceSnapshot>()> devices);

/// Returns what this user's other processes hold on the device with that UUID, by their pids. It
/// visits every descriptor of every process, so it is slow.
std::map<int, size_t> bytes_in_live_pages(const std::string& uuid);

/// Call this in a forked child. Through the inherited descriptor, readers would otherwise see the
/// parent's figures as the child's.
void close_live_page() noexcept;

}  // namespace spillway
