// Reports at SPILLWAY_INTERVAL.
#pragma once

#include <chrono>

#include "report/reporter.h"

namespace spillway {

/// Called at most once. The reporter must never be destroyed.
void report_periodically(std::chrono::milliseconds interval, Reporter& reporter);

}  // namespace spillway
