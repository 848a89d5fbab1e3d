// Finds out which other processes hold a device's memory, so that the verdict can name them.
#pragma once

#include <map>

#include "report/output/events.h"

namespace spillway {

/// Returns the processes that hold the most of the device with that UUID, largest first. It asks
/// NVML and this user's live pages, and adds `known`, which has bytes by pid.
///
/// Loading NVML takes the dynamic loader's lock, which a thread inside PyTorch's allocator must not
/// wait for. So the search runs in a thread of its own, and after a second this returns nothing.
std::vector<OtherProcess> find_other_processes(const std::string& uuid,
                                               std::map<int, size_t> known);

}  // namespace spillway
