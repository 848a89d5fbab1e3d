// The names of report files.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "report/process.h"

namespace spillway {

inline constexpr std::string_view default_report_pattern = "spillway-%h-%p.json";

/// Fills in %h, %p, %r, %j and %%. Empty if the pattern has any other %.
std::optional<std::string> expand_pattern(std::string_view pattern, const Process& process);

/// The absolute path for a valid pattern. One that names a folder gets the default file name.
std::string report_path(std::string_view pattern, const Process& process);

/// Puts `infix` before the file name's extension, or at its end if it has none.
std::string before_extension(std::string path, const std::string& infix);

}  // namespace spillway
