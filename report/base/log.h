// Lines on stderr, each starting "spillway:".
#pragma once

#include <atomic>
#include <cstdint>

namespace spillway {

enum class LogLevel : std::uint8_t { off, warn, info, debug };

void set_log_level(LogLevel level) noexcept;

/// Writes one line in one piece, and allocates nothing.
[[gnu::format(printf, 2, 3)]] void log(LogLevel level, const char* format, ...) noexcept;

}  // namespace spillway

/// For something that may happen many times. Each place in the code warns only the first time.
#define WARN_ONCE(...)                                                              \
  do {                                                                              \
    static std::atomic<bool> said{false};                                           \
    if (!said.exchange(true)) spillway::log(spillway::LogLevel::warn, __VA_ARGS__); \
  } while (false)
