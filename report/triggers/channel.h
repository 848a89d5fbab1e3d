// The socket through which `spillway snapshot` asks for a report. docs/reports.md has the protocol.
#pragma once

#include "report/output/reporter.h"

namespace spillway {

/// Called at most once. The reporter must never be destroyed.
void report_on_request(Reporter& reporter);

/// For a forked child, which has no thread to answer.
void stop_reporting_on_request() noexcept;

}  // namespace spillway
