// Spillway's settings, which come from SPILLWAY_ environment variables. One table, in settings.cpp,
// drives the parsing, `spillway run --help`, the settings in reports and the documentation.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "interpose/settings/values.h"
#include "pools/core/options.h"
#include "report/base/log.h"

namespace spillway {

enum class SpillChoice : std::uint8_t { automatic, sam, managed, pinned, off };
enum class RefuseFirst : std::uint8_t { automatic, on, off };
enum class Fill : std::uint8_t { off, zero, poison };
enum class ExportHandle : std::uint8_t { none, posix_fd, fabric };

/// One MODE:PATTERN entry of SPILLWAY_RULES. It applies to requests from libraries whose file name
/// matches the glob `pattern`, or whose path does if the pattern contains a slash.
struct Rule {
  std::optional<Mode> mode;  ///< Empty for `resident`.
  std::string pattern;
};

/// The parsed settings. The table in settings.cpp says what each means. An empty optional stands
/// for "off" or "none", unless its comment says otherwise.
struct Settings {
  Pooling pool{};

  /// Whether pooling was turned off because the program runs under compute-sanitizer, and not by
  /// the user.
  bool pool_yields_to_sanitizer = false;
  Freeing free{};
  Mode mode{};
  std::vector<Rule> rules;
  Size initial_pool_size;
  std::optional<Size> release_threshold;  ///< Automatic if empty.
  std::optional<Size> device_limit;
  std::optional<Size> oversubscribe;
  std::optional<Size> headroom;  ///< Automatic if empty.
  Size spill_limit;
  ExportHandle export_handle{};
  SpillChoice spill{};
  Placement placement{};  ///< Always `use` if `shares` is set.
  bool shares = false;
  RefuseFirst refuse_first{};

  /// Whether Spillway may switch JAX and TensorFlow to their on-demand allocators. This is true
  /// only if SPILLWAY_FRAMEWORK_ALLOCATOR is explicitly "auto", which `spillway run` arranges by
  /// default. So a bare LD_PRELOAD never changes a framework's allocator.
  bool selects_framework_allocator = false;
  Fill fill{};
  std::optional<std::string> report;
  std::optional<int> signal;
  std::optional<std::chrono::milliseconds> interval;
  std::optional<unsigned> stacks;  ///< Empty for `auto`.
  std::optional<std::string> trace;
  LogLevel log{};

  /// The name of each setting and the text of the value in effect, which is the default if the
  /// variable was unset or invalid.
  std::vector<std::pair<std::string, std::string>> in_force;

  /// A SPILLWAY_ variable that is unknown or has an invalid value, described for the user.
  struct Problem {
    std::string what;
    std::string consequence;
  };
  std::vector<Problem> problems;

  bool can_have_initial_size() const { return pool != Pooling::exclusive && pool != Pooling::off; }

  /// Returns the allocator's options for a device of `device_bytes`, with percentages converted to
  /// bytes.
  AllocatorOptions options_for(size_t device_bytes) const;

  /// Parses `environment`, a null-terminated array of NAME=VALUE strings like `environ`. An invalid
  /// value is replaced by the default and listed in `problems`.
  static Settings read(const char* const* environment);
};

/// One row of the table of settings. `fallback` is the default value, and `accepts` and `meaning`
/// are help text.
struct Setting {
  std::string_view variable;
  std::string_view fallback;
  std::string_view accepts;
  std::string_view meaning;

  /// Parses `value` into its field of `settings`. Returns false if the value is invalid.
  bool (*apply)(std::string_view value, Settings& settings);
};

std::span<const Setting> settings_table();

}  // namespace spillway
