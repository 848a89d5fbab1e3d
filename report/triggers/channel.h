// The Unix socket through which `spillway snapshot` asks a running process for a report, and
// `spillway limit` changes its limit. docs/reports.md describes the protocol.
#pragma once

#include "report/output/reporter.h"

namespace spillway {

/// Takes the text of a new device limit, or an empty text to change nothing, and returns the answer
/// for the command. It must not call the driver.
using ChangeLimit = std::string (*)(std::string_view size);

/// Opens the socket, and has the report thread answer its requests. Call this at most once.
/// `reporter` must never be destroyed.
void report_on_request(Reporter& reporter, ChangeLimit change_limit);

/// Closes the socket. Call this in a forked child, which has no report thread to answer requests.
void stop_reporting_on_request() noexcept;

}  // namespace spillway
