// The Unix socket through which `spillway snapshot` asks a running process for a report.
// docs/reports.md describes the protocol.
#pragma once

#include "report/output/reporter.h"

namespace spillway {

/// Opens the socket, and has the report thread answer its requests. Call this at most once.
/// `reporter` must never be destroyed.
void report_on_request(Reporter& reporter);

/// Closes the socket. Call this in a forked child, which has no report thread to answer requests.
void stop_reporting_on_request() noexcept;

}  // namespace spillway
