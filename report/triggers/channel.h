// The Unix socket through which `spillway snapshot` asks a running process for a report, and
// `spillway limit` changes its limit. docs/reports.md describes the protocol.
#pragma once

#include "report/output/reporter.h"

namespace spillway {

/// The requests that the layers above answer. Each function returns the answer for the command, and
/// must neither block nor call the driver.
struct RequestHandlers {
  /// Takes the text of a new device limit, or an empty text to change nothing.
  std::string (*change_limit)(std::string_view size);

  /// Says how the search for holders stands, after starting one if `starts` is set.
  std::string (*search_for_holders)(bool starts);
};

/// Opens the socket, and has the report thread answer its requests. Call this at most once.
/// `reporter` must never be destroyed.
void report_on_request(Reporter& reporter, RequestHandlers handlers);

/// Closes the socket. Call this in a forked child, which has no report thread to answer requests.
void stop_reporting_on_request() noexcept;

}  // namespace spillway
