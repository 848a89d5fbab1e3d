// Turns a trace's rows into the steps of `what_if`. `spillway replay` reads any unusual row itself,
// and leaves the rest to these, which are ten times as quick.
#pragma once

#include <span>
#include <string_view>

#include "pools/replay/what_if.h"

namespace spillway {

struct TraceRow {
  std::uint64_t pointer;
  std::uint64_t bytes;  ///< 0 for a free.
  std::uint64_t line;
};

/// Reads lines while they are just as Spillway and RMM write them and `rows` has room, and takes
/// them off `text`. Returns how many.
size_t read_usual_rows(std::string_view& text, std::uint64_t first_line,
                       std::span<TraceRow> rows) noexcept;

struct Pairing {
  std::uint64_t steps = 0;
  std::uint64_t peak_live = 0;
  std::uint64_t stray_frees = 0;  ///< Of pointers that aren't live. They get no step.
  std::uint64_t first_stray_line = 0;

  /// If `again.bytes` isn't 0, that row allocates what `before` has, and the pairing ended there.
  TraceRow before{};
  TraceRow again{};
};

/// `steps` has room for two for each allocation, as what is live at the end is freed there.
Pairing pair_rows(std::span<const TraceRow> rows, Step* steps);

}  // namespace spillway
