// A report when SIGTERM would end the process by its default action, after which it does.
#pragma once

#include <csignal>

#include "report/reporter.h"

namespace spillway {

/// Called at most once. It does nothing if the program handles or ignores the signal. The reporter
/// must never be destroyed.
void report_on_termination(Reporter& reporter);

/// Never returns once the signal has come, so that the process can't end in another way.
void wait_if_terminating() noexcept;

/// The program must be shown the default action in the place of this.
void on_termination(int signal);

}  // namespace spillway
