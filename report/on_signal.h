// Reports on a signal. The handler only wakes a thread, which then does the writing.
#pragma once

#include "report/reporter.h"

namespace spillway {

/// Called at most once. The reporter must never be destroyed.
void report_on_signal(int signal, Reporter& reporter);

/// For a forked child, which has no such thread: puts back what the signal did before.
void stop_reporting_on_signal() noexcept;

}  // namespace spillway
