// Reports on a signal. The handler only wakes the background thread, which does the writing.
#pragma once

#include <csignal>

#include "report/output/reporter.h"

namespace spillway {

/// Called at most once. The reporter must never be destroyed.
void report_on_signal(int signal, Reporter& reporter);

void on_report_signal(int signal, siginfo_t* info, void* context);

/// Replaces a `sigaction` that holds that handler with the program's own, if it had one.
void show_replaced_handler(struct sigaction& ours) noexcept;

/// For a forked child, which has no such thread: puts back what the signal did before.
void stop_reporting_on_signal() noexcept;

}  // namespace spillway
