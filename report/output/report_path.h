// Turns the patterns in SPILLWAY_REPORT and SPILLWAY_TRACE into file names.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "report/base/process.h"

namespace spillway {

inline constexpr std::string_view default_report_pattern = "spillway-%h-%p.json";

/// Replaces %h (host), %p (pid), %r (rank), %j (job) and %% in `pattern`. Returns nothing if the
/// pattern has any other use of %.
std::optional<std::string> expand_pattern(std::string_view pattern, const Process& process);

/// Returns the absolute path for `pattern`, which must be valid. A relative pattern starts from the
/// folder in which the program started. If the pattern names a folder, the file's name comes from
/// the pattern `name_in_folder`.
std::string report_path(std::string_view pattern, const Process& process,
                        std::string_view name_in_folder = default_report_pattern);

/// Returns whether the path for `pattern` depends on the pid. Such a name is meant for one process
/// alone. So an existing file of that name comes from another container or an earlier boot, and
/// must not be replaced.
bool path_depends_on_pid(std::string_view pattern, const Process& process);

/// Returns the suffix that makes a file name unique at each attempt: nothing for attempt 0, then
/// "-PID", "-PID-2", "-PID-3" and so on. The pid alone isn't enough, because processes on other
/// hosts or in other containers can have the same pid.
std::string unique_name_suffix(const Process& process, int attempt);
inline constexpr int most_attempts_at_a_name = 100'000;

/// Puts `infix` before the file name's extension, or at its end if it has none.
std::string before_extension(std::string path, const std::string& infix);

}  // namespace spillway
