// Writes a report when the process receives SPILLWAY_SIGNAL. The signal handler only wakes the
// report thread, which does the writing.
#pragma once

#include <csignal>

#include "report/output/reporter.h"

namespace spillway {

/// Installs the handler for `signal`. Call this at most once. `reporter` must never be destroyed.
void report_on_signal(int signal, Reporter& reporter);

/// The handler. It also calls the handler that the program had installed before, if there was one.
/// It is declared here so that the `sigaction` and `signal` hooks can recognize it.
void on_report_signal(int signal, siginfo_t* info, void* context);

/// Hides Spillway's handler from a program that queries the signal's action. `ours` is an action
/// that holds `on_report_signal`, and is overwritten with the program's earlier handler if there
/// was one.
void show_replaced_handler(struct sigaction& ours) noexcept;

/// Restores the signal's earlier action. Call this in a forked child, which has no report thread.
void stop_reporting_on_signal() noexcept;

}  // namespace spillway
