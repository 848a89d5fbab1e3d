// Parsers for the values of settings: sizes, durations and signals. Each ignores case and
// surrounding spaces, and returns nothing for invalid text.
#pragma once

#include <chrono>
#include <optional>
#include <string_view>

#include "pools/base/sizes.h"

namespace spillway {

/// Either a number of bytes, or a percentage of a total that isn't known when the setting is
/// parsed, such as a device's memory. `of(total)` converts it to bytes.
struct Size {
  size_t bytes = 0;
  double percent = 0;

  size_t of(size_t whole) const {
    return bytes + static_cast<size_t>(static_cast<double>(whole) * percent / 100);
  }
};

/// Parses a size such as "4096", "512M", "1.5GiB", "4Gi", "2 gb" or "50%". All units are powers of
/// 1024, and a percentage may be at most 100.
std::optional<Size> parse_size(std::string_view text);

/// Like `parse_size`, but accepts percentages up to a million, for SPILLWAY_OVERSUBSCRIBE.
std::optional<Size> parse_oversize(std::string_view text);

/// Parses a duration such as "30", "500ms", "1.5 min" or "2h", between 10 ms and a year. A bare
/// number is in seconds.
std::optional<std::chrono::milliseconds> parse_duration(std::string_view text);

/// Parses a signal such as "USR1", "SIGHUP", "RTMIN+3" or "12" into its number. Signals that can't
/// be used to ask for a report, such as SIGKILL and SIGSEGV, are invalid.
std::optional<int> parse_signal(std::string_view text);

}  // namespace spillway
