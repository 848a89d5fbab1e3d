// The SPILLWAY_ variables. One table drives parsing, `spillway run --help`, reports and the docs.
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

/// One part of SPILLWAY_RULES.
struct Rule {
  std::optional<Mode> mode;  ///< Empty for `resident`.
  std::string pattern;
};

struct Settings {
  Pooling pool{};
  bool pool_yields_to_sanitizer = false;  ///< It is off, although the user hasn't said so.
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
  Placement placement{};
  RefuseFirst refuse_first{};

  /// Only if the variable is set, as `spillway run` sees to. A bare LD_PRELOAD changes no
  /// allocator.
  bool selects_framework_allocator = false;
  Fill fill{};
  std::optional<std::string> report;
  std::optional<int> signal;
  std::optional<std::chrono::milliseconds> interval;
  std::optional<unsigned> stacks;  ///< Empty for `auto`.
  std::optional<std::string> trace;
  LogLevel log{};

  /// Each variable, with the text that applies.
  std::vector<std::pair<std::string, std::string>> in_force;

  /// A variable that is unknown, or whose value was refused.
  struct Problem {
    std::string what;
    std::string consequence;
  };
  std::vector<Problem> problems;

  bool can_have_initial_size() const { return pool != Pooling::exclusive && pool != Pooling::off; }

  /// What these settings mean on a device of this size.
  AllocatorOptions options_for(size_t device_bytes) const;

  /// `environment` is shaped like `environ`.
  static Settings read(const char* const* environment);
};

struct Setting {
  std::string_view variable;
  std::string_view fallback;
  std::string_view accepts;
  std::string_view meaning;
  bool (*apply)(std::string_view value, Settings& settings);
};

std::span<const Setting> settings_table();

}  // namespace spillway
