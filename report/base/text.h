// Small string helpers. None of them depends on the program's locale.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace spillway {

inline std::string_view trimmed(std::string_view text) {
  constexpr std::string_view spaces = " \t\r\n";
  const std::size_t first = text.find_first_not_of(spaces);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(spaces) - first + 1);
}

/// The part of a path after its last slash.
inline std::string_view file_name(std::string_view path) {
  return path.substr(path.rfind('/') + 1);
}

inline std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return lower;
}

inline std::string hexadecimal(std::string_view bytes) {
  constexpr std::string_view digits = "0123456789abcdef";
  std::string text;
  for (const unsigned char byte : bytes) text += {digits[byte / 16], digits[byte % 16]};
  return text;
}

/// Appends the code point `letter` in UTF-8. An invalid code point gives invalid UTF-8, which is
/// replaced when a report is written as JSON.
inline void append_utf8(std::string& text, char32_t letter) {
  const int more = letter < 0x80 ? 0 : letter < 0x800 ? 1 : letter < 0x10000 ? 2 : 3;
  text += static_cast<char>((more > 0 ? 0xFF80U >> more : 0) | letter >> 6 * more);
  for (int left = more - 1; left >= 0; --left) {
    text += static_cast<char>(0x80 | (letter >> 6 * left & 0x3F));
  }
}

/// Formats a size for people, such as "512 B" or "1.5 GiB".
inline std::string readable_size(std::size_t bytes) {
  if (bytes < 1024) return std::to_string(bytes) + " B";
  constexpr std::string_view prefixes = "KMGTPE";
  std::size_t unit = 0;
  while (bytes / 1024 >= 1024) {
    bytes /= 1024;
    ++unit;
  }
  const std::size_t tenths = (bytes * 10 + 512) / 1024;
  return std::to_string(tenths / 10) + '.' + std::to_string(tenths % 10) + ' ' + prefixes[unit] +
         "iB";
}

/// Returns the pieces of `text` between separators. A trailing separator doesn't add an empty
/// piece.
inline std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  while (!text.empty()) {
    pieces.push_back(text.substr(0, text.find(separator)));
    text.remove_prefix(std::min(text.size(), pieces.back().size() + 1));
  }
  return pieces;
}

/// Parses the decimal number at the start of `text`, and ignores what follows it.
inline std::optional<std::uint64_t> leading_number(std::string_view text) {
  std::uint64_t number = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc{}) return {};
  return number;
}

/// Parses `text` as a decimal number. Returns nothing if it contains anything but digits.
inline std::optional<std::uint64_t> whole_number(std::string_view text) {
  if (text.find_first_not_of("0123456789") != std::string_view::npos) return {};
  return leading_number(text);
}

}  // namespace spillway
