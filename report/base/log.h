// Lines on stderr, each starting "spillway:".
#pragma once

#include <atomic>
#include <cstdint>

namespace spillway {

enum class LogLevel : std::uint8_t { off, warn, info, debug };

void set_log_level(LogLevel level) noexcept;

/// Writes one line in one piece, and allocates nothing.
[[gnu::format(printf, 2, 3)]] void log(LogLevel level, const char* format, ...) noexcept;

/// A warning about something that may happen many times.
class Once {
 public:
  [[gnu::format(printf, 2, 3)]] void warn(const char* format, ...) noexcept;

 private:
  std::atomic<bool> said_{false};
};

}  // namespace spillway
