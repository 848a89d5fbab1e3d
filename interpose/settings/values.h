// The kinds of value that settings take. Case and surrounding spaces don't matter.
#pragma once

#include <chrono>
#include <optional>
#include <string_view>

#include "pools/base/sizes.h"

namespace spillway {

/// A number of bytes, or a share of something that is known only later.
struct Size {
  size_t bytes = 0;
  double percent = 0;

  size_t of(size_t whole) const {
    return bytes + static_cast<size_t>(static_cast<double>(whole) * percent / 100);
  }
};

/// Such as "4096", "512M", "1.5GiB", "4Gi", "2 gb" or "50%". Units are powers of 1024.
std::optional<Size> parse_size(std::string_view text);

/// The same with percentages of up to a million, and not just 100.
std::optional<Size> parse_oversize(std::string_view text);

/// Such as "30", "500ms", "1.5 min" or "2h", from 10 ms to a year. A bare number is in seconds.
std::optional<std::chrono::milliseconds> parse_duration(std::string_view text);

/// Such as "USR1", "SIGHUP", "RTMIN+3" or "12". Refuses signals that a program can't survive.
std::optional<int> parse_signal(std::string_view text);

}  // namespace spillway
