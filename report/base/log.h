// Spillway's messages on stderr. Each is one line that starts with "spillway:".
#pragma once

#include <atomic>
#include <cstdint>

namespace spillway {

enum class LogLevel : std::uint8_t { off, warn, info, debug };

void set_log_level(LogLevel level) noexcept;

/// Prints a message, unless `level` is more verbose than the level that is set. The line is cut to
/// 1,024 bytes and written in one piece, so that lines of different threads don't mix. Allocates no
/// memory.
[[gnu::format(printf, 2, 3)]] void log(LogLevel level, const char* format, ...) noexcept;

}  // namespace spillway

/// Logs a warning only the first time that this place in the code is reached.
#define WARN_ONCE(...)                                                              \
  do {                                                                              \
    static std::atomic<bool> said{false};                                           \
    if (!said.exchange(true)) spillway::log(spillway::LogLevel::warn, __VA_ARGS__); \
  } while (false)
