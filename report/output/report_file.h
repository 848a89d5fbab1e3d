// Writes a report file atomically: a reader sees the whole report or none of it. A report never
// replaces another report of the same run (see `Process::run`).
#pragma once

#include <string>
#include <string_view>

#include "report/base/process.h"

namespace spillway {

/// Writes `text` to `path`, with `.number` before the extension unless `number` is 0. If a file
/// that must be kept has that name, the pid is added to the name. A report of an earlier run is
/// replaced, unless `keeps_earlier_runs` is set. A pipe or a device is written in place.
///
/// Returns the path that was used. Throws `std::system_error` if the report can't be written.
std::string write_report_file(const std::string& path, unsigned number, std::string_view text,
                              const Process& process, bool keeps_earlier_runs = false);

/// Replaces a report that this process has written to `path`, unless the user has since removed or
/// replaced it. Throws `std::system_error` if the new text can't be written.
void rewrite_report_file(const std::string& path, std::string_view text, const Process& process);

}  // namespace spillway
