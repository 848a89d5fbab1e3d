#include "report/base/log.h"

#include <algorithm>
#include <array>
#include <cstdarg>
#include <cstdio>
#include <string_view>

#include "report/base/files.h"

namespace spillway {

static std::atomic<LogLevel> threshold{LogLevel::warn};

void set_log_level(LogLevel level) noexcept { threshold.store(level, std::memory_order_relaxed); }

void log(LogLevel level, const char* format, ...) noexcept {
  if (level > threshold.load(std::memory_order_relaxed)) return;
  constexpr std::string_view prefix = "spillway: ";
  std::array<char, 1024> line{};
  char* const text = std::ranges::copy(prefix, line.data()).out;
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(text, line.size() - prefix.size(), format, arguments);
  va_end(arguments);

  // Replace control characters, so that a value or a path in the message can't break the line or
  // send escape sequences to the terminal.
  char* end = text;
  for (; *end != '\0'; ++end) {
    const auto byte = static_cast<unsigned char>(*end);
    if (byte < ' ' || byte == 0x7F) *end = '?';
    // The C1 control characters, U+0080 to U+009F, take two bytes in UTF-8.
    if (byte == 0xC2 && (static_cast<unsigned char>(end[1]) & 0xE0) == 0x80) end[0] = end[1] = '?';
  }
  *end++ = '\n';
  write_all(STDERR_FILENO, {line.data(), end});
}

}  // namespace spillway
